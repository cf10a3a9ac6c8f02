"""Folders that transformers writes and reads, compared with its own results."""

import json
import warnings

import pytest
import torch
from safetensors.torch import save_file

import spaces
from spaces.adapters import conversions
from spaces_client.plan.views import View
from spaces_core.manifest import TensorInfo
from tests.checkpoint.test_safetensors import load_folder, small_gpt2
from tests.data import arange, same_bits

TOKENS = torch.tensor([[1, 5, 32, 7]])
SIZES = {"vocab_size": 33, "hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1}
KINDS = {
    "llama": {"tie_word_embeddings": True},
    "gpt_neox": {},
    "mixtral": {"num_local_experts": 11},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
}


def build(kind, seed=0):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **SIZES, **KINDS[kind])
    return AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()


def empty_shards(kind):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    with torch.device("meta"):
        model = build(kind)
    for module in (*model.base_model.layers, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    model.to_empty(device="cpu")
    for buffer in model.buffers():
        buffer.zero_()
    return model


def assert_same_folder(ours, theirs):
    found, wanted = load_folder(ours), load_folder(theirs)
    assert found.keys() == wanted.keys()
    assert all(same_bits(found[key], wanted[key]) for key in wanted)
    for name in ("config.json", "generation_config.json"):
        assert json.loads((ours / name).read_text()) == json.loads((theirs / name).read_text())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_a_sharded_folder_goes_into_fsdp2_and_out_again(group, tmp_path, kind):
    (model := build(kind)).save_pretrained(tmp_path / "start", max_shard_size=5000)

    def run(me):
        sharded = empty_shards(kind)
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            report = spaces.load(sharded, tmp_path / "start")
        assert (report.unused, report.missing) == ([], [])
        spaces.save(sharded, tmp_path / "same", format="hf")
        spaces.save_async(sharded, tmp_path / "half", format="hf", dtype=torch.bfloat16).result()
        spaces.save({"model": sharded}, tmp_path / "dcp")
        spaces.load({"model": (resumed := empty_shards(kind))}, tmp_path / "dcp")
        return [one(TOKENS).logits.detach() for one in (sharded, resumed)]

    assert all(torch.equal(logits, model(TOKENS).logits) for logits in group(2).run(run)[1])
    assert_same_folder(tmp_path / "same", tmp_path / "start")
    model.bfloat16().save_pretrained(tmp_path / "expected")
    assert_same_folder(tmp_path / "half", tmp_path / "expected")


def test_from_pretrained_gives_the_float32_that_was_trained(tmp_path):
    build("llama").bfloat16().save_pretrained(tmp_path / "start")
    model = type(build("llama")).from_pretrained(tmp_path / "start").float()
    model.lm_head.weight.data += 1e-5
    spaces.save(torch.compile(model, backend="eager"), tmp_path / "end", format="hf")
    loaded, notes = type(model).from_pretrained(tmp_path / "end", output_loading_info=True)
    assert not any(notes.values()) and same_bits(loaded.lm_head.weight, model.lm_head.weight)
    assert model.config.dtype == torch.bfloat16


def test_weights_that_to_empty_has_untied_are_tied_again(tmp_path):
    (model := build("llama")).save_pretrained(tmp_path)
    with torch.device("meta"):
        empty = build("llama")
    empty.to_empty(device="cpu").model.rotary_emb.inv_freq.fill_(float("nan"))
    spaces.load(empty, tmp_path)
    assert empty.lm_head.weight is empty.model.embed_tokens.weight
    assert torch.equal(empty(TOKENS).logits, model(TOKENS).logits)


def test_a_rotary_table_of_the_users_own_and_the_random_state_stay(tmp_path):
    spaces.save(model := build("llama"), tmp_path)
    model.model.rotary_emb.inv_freq.div_(8)[2:] = 0
    scaled, random = model.model.rotary_emb.inv_freq.clone(), torch.get_rng_state()
    spaces.load(model, tmp_path)
    assert torch.equal(model.model.rotary_emb.inv_freq, scaled)
    assert torch.equal(torch.get_rng_state(), random)


def test_weights_that_no_file_holds_are_computed(tmp_path):
    from transformers import MarianConfig, MarianMTModel

    sizes = {
        f"{side}coder_{what}": 2
        for side in ("en", "de")
        for what in ("layers", "attention_heads", "ffn_dim")
    }
    config = MarianConfig(
        vocab_size=33, d_model=8, pad_token_id=1, decoder_start_token_id=1, **sizes
    )
    (model := MarianMTModel(config)).save_pretrained(tmp_path)
    table = (new := MarianMTModel(config)).model.encoder.embed_positions.weight.data.zero_()
    spaces.load(new, tmp_path)
    assert torch.equal(table, model.model.encoder.embed_positions.weight)
    table.zero_()
    with spaces.open_checkpoint(tmp_path) as saved:
        saved.pull(new)
    assert torch.equal(table, model.model.encoder.embed_positions.weight)


def test_a_base_models_files_fill_one_with_a_head(tmp_path):
    (model := small_gpt2(0)).transformer.save_pretrained(tmp_path)
    spaces.load(new := small_gpt2(1), tmp_path)
    assert torch.equal(new(TOKENS).logits, model(TOKENS).logits)


def test_experts_load_whether_they_were_saved_fused_or_apart(tmp_path):
    spaces.save(model := build("mixtral"), tmp_path / "fused", format="safetensors")
    spaces.load(new := build("mixtral", 1), tmp_path / "fused")
    assert torch.equal(new(TOKENS).logits, model(TOKENS).logits)
    model.save_pretrained(tmp_path / "apart")
    tensors = load_folder(tmp_path / "apart")
    lacking = {key: tensor for key, tensor in tensors.items() if ".experts.3." not in key}
    save_file(lacking, tmp_path / "lacking.safetensors")
    with pytest.raises(spaces.LayoutError, match=r"gate_up_proj' has .* has \[10, 24, 16\]"):
        spaces.load(new, tmp_path / "lacking.safetensors")


@pytest.mark.parametrize(
    "state", [lambda: {"model": build("llama")}, lambda: torch.nn.Linear(1, 1)]
)
def test_the_format_takes_only_a_transformers_model(tmp_path, state):
    with pytest.raises(spaces.LayoutError, match="takes a transformers model itself"):
        spaces.save(state(), tmp_path / "out", format="hf")
    assert not list(tmp_path.iterdir())


def test_a_refused_save_leaves_the_config_alone(tmp_path):
    build("llama").save_pretrained(tmp_path)
    config = (tmp_path / "config.json").read_text()
    with pytest.raises(spaces.CheckpointError, match="already holds"):
        spaces.save(build("mixtral"), tmp_path, format="hf")
    assert (tmp_path / "config.json").read_text() == config


@pytest.mark.parametrize(
    "move",
    [
        lambda x: torch.stack(x.unbind(1)[::-1], 2)[1:, None].squeeze(1),
        lambda x: x.reshape(2, 2, 6, 2).transpose(0, 1).reshape(4, 12).contiguous().t(),
        lambda x: torch.cat(x.chunk(2, 1)[::-1]).permute(2, 0, 1).split([1, 1])[1],
        lambda x: torch.cat([row.squeeze(1) for row in x[1:].chunk(6, 1)[::-2]]),
        lambda x: torch.cat([row.squeeze(0) for row in x.split(1, -1)[::-1]]).transpose(0, 2),
    ],
)
def test_a_traced_conversion_moves_what_torch_moves(move):
    from spaces.adapters.shards import LocalShards
    from spaces_core.geometry.boxes import Box
    from spaces_core.host.tensors import part_of

    x, whole = arange(4, 6, 2), Box.whole((4, 6, 2))
    inputs = {"x": View.whole(TensorInfo("x", (4, 6, 2), "float32"))}
    view = conversions.trace(lambda given: {"y": move(given["x"])}, inputs)["y"]
    read, written = torch.zeros(view.shape), torch.zeros(view.shape)
    for _, box, window in conversions.windows(view, read):
        window.copy_(part_of(x, whole, box))
    halves = [(box, part_of(x, whole, box)) for box in (whole.with_range(1, n, 3) for n in (0, 3))]
    held = conversions.held_of({"y": view}, {"x": LocalShards(x.shape, x.dtype, halves)})
    for box, tensor in held["y"].boxes:
        part_of(written, Box.whole(view.shape), box).copy_(tensor)
    assert torch.equal(read, move(x)) and torch.equal(written, move(x))


def test_a_conversion_that_computes_is_refused():
    inputs = {"x": View.whole(TensorInfo("x", (4,), "float32"))}
    for compute in (lambda x: x * 2, lambda x: x[::2], lambda x: x.view(torch.int32)):
        with pytest.raises(spaces.SpacesError):
            conversions.trace(lambda given: {"y": compute(given["x"])}, inputs)  # noqa: B023
