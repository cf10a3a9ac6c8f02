"""Saves, loads, snapshots and pulls keep what transformers keeps, and are compared with it."""

import copy
import json

import pytest
import torch
import torch.distributed.checkpoint as dcp

import spaces
from spaces.adapters import huggingface
from tests.checkpoint.pretrained_models import (
    BIAS,
    Adapted,
    Critic,
    as_pretrained,
    assert_same_state,
    emptied,
    glm,
    unwrapped,
    with_trained_head,
    zeroed,
)
from tests.checkpoint.test_huggingface import TOKENS, build, empty_shards
from tests.checkpoint.test_safetensors import load_folder

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def t5():
    """It keeps some weights in float32 for float16 alone."""
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    return T5ForConditionalGeneration(T5Config(vocab_size=33, **sizes))


def mimi():
    """Its class lists nothing, but its constructor makes a buffer in float32."""
    from transformers import MimiConfig, MimiModel

    sizes = {"hidden_size": 8, "num_filters": 2, "num_hidden_layers": 1, "intermediate_size": 8}
    sizes |= {"codebook_size": 4, "codebook_dim": 4, "vector_quantization_hidden_dimension": 4}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "upsample_groups": 8}
    return MimiModel(MimiConfig(**sizes, num_quantizers=2))


@pytest.mark.parametrize(
    ("make", "dtype", "keeps_some"),
    [
        (glm, torch.bfloat16, True),
        (t5, torch.float16, True),
        (t5, torch.bfloat16, False),
        (mimi, torch.bfloat16, True),
    ],
)
def test_a_dtype_gives_the_tensors_of_from_pretrained(space, tmp_path, make, dtype, keeps_some):
    model = make()
    target = as_pretrained(model, tmp_path / "full", dtype)
    wanted = copy.deepcopy(target.state_dict())
    assert any(tensor.dtype is torch.float32 for tensor in wanted.values()) == keeps_some

    space.snapshot(model, dtype=dtype)
    space.pull(zeroed(target))
    assert_same_state(target.state_dict(), wanted)
    for format in ("dcp", "safetensors", "hf"):
        spaces.save_async(model, tmp_path / format, format=format, dtype=dtype).result()
        spaces.load(zeroed(target), tmp_path / format)
        assert_same_state(target.state_dict(), wanted)
    assert_same_state(type(model).from_pretrained(tmp_path / "hf").state_dict(), wanted)


@pytest.mark.parametrize("wrap", [Critic, Adapted, torch.nn.Module.state_dict])
def test_a_router_stays_exact_inside_a_wrapper_or_a_dict(space, tmp_path, wrap):
    source, inner = wrap(glm()), as_pretrained(glm(), tmp_path / "full")
    wanted, target = copy.deepcopy(inner.state_dict()), wrap(inner)
    if wrap is Critic:
        target.value.bfloat16()
    zeroed(inner)
    space.snapshot(source, "policy.", torch.bfloat16)
    space.pull(target, "policy.")
    assert_same_state(inner.state_dict(), wanted)
    zeroed(inner)
    spaces.save({"model": source}, tmp_path / "saved", dtype=torch.bfloat16)
    spaces.load({"model": target}, tmp_path / "saved")
    assert_same_state(inner.state_dict(), wanted)


def test_a_router_stays_exact_under_fsdp2(group, tmp_path):
    def run(me):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        model = glm()
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
        spaces.save(model, tmp_path / "out", format="hf", dtype=torch.bfloat16)

    group(2).run(run)
    wanted = as_pretrained(glm(), tmp_path / "full")
    spaces.load(found := zeroed(copy.deepcopy(wanted)), tmp_path / "out")
    assert_same_state(found.state_dict(), wanted.state_dict())


def test_a_model_that_has_the_dtype_already_is_saved_as_it_is(tmp_path):
    spaces.save(glm().bfloat16(), tmp_path, format="hf", dtype=torch.bfloat16)
    assert load_folder(tmp_path)[BIAS].dtype is torch.bfloat16


@pytest.mark.parametrize("garbage", [0.0, 1.0, float("nan")])
@pytest.mark.parametrize("wrap", [unwrapped, Critic, Adapted])
def test_an_emptied_model_gives_the_logits_of_its_source(space, tmp_path, wrap, garbage):
    source = wrap(build("llama"))
    spaces.Checkpoints(tmp_path).save({"model": source}, step=1)
    spaces.Checkpoints(tmp_path).restore({"model": (restored := emptied(wrap, garbage))})
    space.snapshot(source)
    space.pull(pulled := emptied(wrap, garbage))
    assert torch.equal(restored(TOKENS), source(TOKENS))
    assert torch.equal(pulled(TOKENS), source(TOKENS))
    assert len(list(restored.parameters())) == len(list(source.parameters()))


def test_a_warm_pull_computes_buffers_only_after_they_have_changed(space, monkeypatch):
    space.snapshot(source := Critic(build("llama")))
    space.pull(target := emptied(Critic, 0.0))
    with monkeypatch.context() as patch:
        patch.setattr(huggingface, "initialise", lambda *_: pytest.fail("computed again"))
        space.pull(target)
    rotary = target.backbone.model.rotary_emb
    rotary.inv_freq.zero_()
    space.pull(target)
    assert torch.equal(target(TOKENS), source(TOKENS))
    rotary.inv_freq = torch.zeros(4)
    space.pull_async(target).result()
    assert torch.equal(target(TOKENS), source(TOKENS))


def test_a_model_that_was_made_for_inference_is_pulled(space):
    space.snapshot(source := Critic(build("llama")))
    with torch.inference_mode():
        space.pull(target := emptied(Critic, 0.0))
        assert torch.equal(target(TOKENS), source(TOKENS))


@pytest.fixture
def chatty(tmp_path):
    """A folder whose generation settings are not in its config."""
    model = build("llama")
    model.generation_config.update(eos_token_id=[2, 7], do_sample=True, temperature=0.5)
    model.save_pretrained(tmp_path / "start")
    return tmp_path / "start"


def test_generation_settings_go_through_loads_and_saves(chatty, tmp_path):
    wanted = type(build("llama")).from_pretrained(chatty).generation_config
    spaces.load(model := build("llama", 1), chatty)
    spaces.save({"critic": Critic(model)}, tmp_path / "saved")
    spaces.load({"critic": Critic(resumed := build("llama", 2))}, tmp_path / "saved")
    spaces.save(resumed, tmp_path / "end", format="hf")
    exported = type(model).from_pretrained(tmp_path / "end").generation_config
    assert wanted.eos_token_id == [2, 7]
    assert model.generation_config == resumed.generation_config == exported == wanted


@pytest.mark.filterwarnings("error::UserWarning")
def test_published_generation_settings_are_loaded(space, chatty):
    space.register_module(build("llama"), "policy.")
    text = (chatty / "generation_config.json").read_text()
    space.register_state_dict({"policy.generation_config.json": text})
    spaces.load(model := build("llama", 1), space, prefix="policy.")
    assert model.generation_config.eos_token_id == [2, 7]


def test_generation_settings_of_the_users_own_stay(chatty):
    (model := build("llama")).generation_config.update(do_sample=True, temperature=0.9)
    spaces.load(model, chatty)
    settings = model.generation_config
    assert (settings.eos_token_id, settings.temperature) == ([2, 7], 0.9)


def test_a_later_source_replaces_settings_unless_it_has_only_defaults(chatty, tmp_path):
    spaces.load(model := build("llama"), chatty)
    spaces.save(other := build("llama"), tmp_path / "defaults")
    spaces.load(model, tmp_path / "defaults")
    assert model.generation_config.eos_token_id == [2, 7]
    other.generation_config.eos_token_id = [2, 9]
    spaces.save(other, tmp_path / "later")
    spaces.load(model, tmp_path / "later")
    assert model.generation_config == other.generation_config


def test_a_few_borrowed_weights_bring_no_settings(chatty):
    spaces.load(model := build("llama"), chatty, mapping=lambda k: k if "embed" in k else None)
    assert model.generation_config.eos_token_id == 2


def test_damaged_settings_are_named_before_anything_changes(chatty):
    (chatty / "generation_config.json").write_text("{")
    with pytest.raises(spaces.CheckpointError, match=r"generation_config\.json .* is damaged"):
        spaces.load(model := build("llama", 1), chatty)
    assert_same_state(model.state_dict(), build("llama", 1).state_dict())


def test_a_head_that_was_trained_apart_is_loaded(space, tmp_path):
    wanted = as_pretrained(source := with_trained_head(), tmp_path / "hf", torch.float32)
    spaces.save(source, tmp_path / "dcp")
    space.snapshot(source)
    for where in (tmp_path / "hf", tmp_path / "dcp", space):
        model = build("llama", 1)
        assert spaces.load(model, where).unused == []
        assert_same_state(model.state_dict(), wanted.state_dict())
        assert model.all_tied_weights_keys == wanted.all_tied_weights_keys
        assert model.lm_head.weight.requires_grad


def test_two_equal_copies_leave_the_head_tied(tmp_path):
    dcp.save((source := build("llama")).state_dict(), checkpoint_id=tmp_path, no_dist=True)
    model = build("llama", 1)
    assert spaces.load(model, tmp_path).unused == []
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_state(model.state_dict(), source.state_dict())


def test_ties_do_not_change_behind_an_optimizer(tmp_path):
    with_trained_head().save_pretrained(tmp_path / "apart")
    build("llama").save_pretrained(tmp_path / "tied")
    for model, folder in ((build("llama", 1), "apart"), (with_trained_head(), "tied")):
        optimizer = torch.optim.SGD(model.parameters())
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(spaces.LayoutError, match="tie_word_embeddings=False"):
            spaces.load(model, tmp_path / folder)
        assert_same_state(model.state_dict(), before)
        assert len(optimizer.param_groups[0]["params"]) == len(list(model.parameters()))


def test_a_sharded_tied_model_refuses_a_head_that_was_trained_apart(group, tmp_path):
    (source := with_trained_head()).lm_head.weight.data[0] += 1
    source.save_pretrained(tmp_path)

    def run(me):
        with pytest.raises(spaces.LayoutError, match="tie_word_embeddings=False"):
            spaces.load(empty_shards("llama"), tmp_path)

    group(2).run(run)


@pytest.mark.parametrize("make", [with_trained_head, lambda: build("llama")])
def test_the_views_have_a_head_if_the_files_do(space, tmp_path, make):
    (model := make()).save_pretrained(tmp_path)
    config = (tmp_path / "config.json").read_text()
    views = spaces.pretrained_views(space.register_module(model), config)
    assert_same_state({k: view.local_copy() for k, view in views.items()}, load_folder(tmp_path))


def test_an_engine_that_ties_the_head_refuses_one_that_is_trained_apart(space):
    from spaces.integrations._engines.heads import check_tied, tied_heads

    model = with_trained_head()
    config = huggingface.config_files(model, None)["config.json"]
    model.lm_head.weight.data.copy_(model.model.embed_tokens.weight)
    views = space.register_module(model)
    assert tied_heads(views, config) == ["lm_head.weight"]
    check_tied(space, views, "lm_head.weight")
    with space.update():
        model.lm_head.weight.data[-1] += 1
    with pytest.raises(spaces.LayoutError, match="tie_word_embeddings=False"):
        check_tied(space, views, "lm_head.weight")
    assert not tied_heads(views, json.dumps(json.loads(config) | {"tie_word_embeddings": False}))


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    "name",
    [
        "pytorch_model.bin",
        "pytorch_model-00001-of-00002.bin",
        "model.fp16.safetensors",
        "adapter_model.safetensors",
        "consolidated.safetensors",
    ],
)
def test_a_folder_with_other_weights_is_refused(tmp_path, name):
    (tmp_path / name).write_bytes(b"weights")
    (tmp_path / "config.json").write_text("{}")
    before = files_in(tmp_path)
    with pytest.raises(spaces.CheckpointError, match=f"holds other weights: {name}"):
        spaces.save(build("llama"), tmp_path, format="hf")
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("format", ["hf", "safetensors"])
def test_a_folder_with_a_dcp_checkpoint_is_refused(tmp_path, format):
    spaces.save(model := build("llama"), tmp_path)
    before = files_in(tmp_path)
    with pytest.raises(spaces.CheckpointError, match=r"holds other weights: \.metadata"):
        spaces.save(model, tmp_path, format=format)
    assert files_in(tmp_path) == before


def test_a_trainers_other_files_are_no_weights(tmp_path):
    for name in ("training_args.bin", "optimizer.pt", "tokenizer.model", "._old.safetensors"):
        (tmp_path / name).touch()
    spaces.save(model := build("llama"), tmp_path, format="hf")
    assert_same_state(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict())
