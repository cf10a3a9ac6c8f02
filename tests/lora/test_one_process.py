"""Loads, exports and snapshots of whole PEFT models, compared with PEFT's own results."""

import copy
import json
import warnings

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import spaces
from spaces.adapters import merging
from spaces.checkpoint.save import batches
from spaces_core.faults import inject
from tests.lora.models import (
    CASES,
    TOKENS,
    adapt,
    assert_same,
    assert_same_files,
    base,
    config,
    logits,
    merged,
    new,
    perturb,
    save_pretrained,
    trained,
)

peft = pytest.importorskip("peft")


@pytest.fixture
def space():
    with spaces.Spaces(world_size=1) as space:
        yield space


def published(space, prefix=""):
    names = (name for name in space.names() if name.startswith(prefix))
    return {name.removeprefix(prefix): space.get_tensor(name).local_copy() for name in names}


def exported(model, folder):
    from transformers import AutoModelForCausalLM

    spaces.save(model, folder, format="hf", lora="merge")
    return AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")


@pytest.mark.parametrize("case", CASES)
def test_exports_and_snapshots_are_what_peft_makes(case, space, tmp_path):
    model = trained(case, dtype=torch.bfloat16)
    before, plain = copy.deepcopy(model.state_dict()), merged(model)
    for mode, oracle in ((None, model), ("merge", plain)):
        spaces.save(model, tmp_path / f"ours {mode}", format="hf", lora=mode)
        assert_same_files(tmp_path / f"ours {mode}", save_pretrained(oracle, tmp_path / str(mode)))
    space.snapshot(model, "merged/", lora="merge")
    assert_same(published(space, "merged/"), plain.state_dict())
    space.snapshot(model, "adapter/", lora="adapter")
    adapter = published(space, "adapter/")
    assert (
        adapter.pop("adapter_config.json")
        == (tmp_path / "ours None/adapter_config.json").read_text()
    )
    assert_same(adapter, load_file(tmp_path / "None/adapter_model.safetensors"))
    assert_same(model.state_dict(), before)


@pytest.mark.parametrize("case", ["copies", "embeddings", "experts"])
def test_add_adapter_exports_what_save_pretrained_does(case, tmp_path):
    model = trained(case, in_place=True)
    spaces.save(model, tmp_path / "ours", format="hf")
    assert_same_files(tmp_path / "ours", save_pretrained(model, tmp_path / "theirs"))
    torch.testing.assert_close(logits(exported(model, tmp_path / "merged")), logits(model))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "in_place"), [*((case, False) for case in CASES), ("copies", True), ("tied", True)]
)
def test_a_base_folder_and_an_adapters_load_in_either_order(case, in_place, tmp_path):
    start, end = base(CASES[case][0]), trained(case)
    folders = save_pretrained(start, tmp_path / "base"), save_pretrained(end, tmp_path / "adapter")
    model = new(case, seed=3, in_place=in_place)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        report = spaces.load(model, folders[0])
        assert (report.missing, report.unused) == ([], [])
        torch.testing.assert_close(logits(model), logits(new(case)))
        # The base folder also has the biases that `bias="all"` trains.
        for folder in folders[1:] if case == "biases" else folders[::-1]:
            report = spaces.load(model, folder)
            assert (report.missing, report.unused) == ([], [])
            assert torch.equal(logits(model), logits(end))


@pytest.mark.parametrize("garbage", [0.0, torch.nan, 3e20])
def test_a_base_folder_starts_an_adapter_that_has_no_values(garbage, tmp_path):
    settings = {"modules_to_save": ["lm_head"], "use_dora": True}
    start = base("llama")
    start.generation_config.eos_token_id = [2, 7]
    with torch.device("meta"):
        model = adapt(base("llama"), config(target_modules="all-linear", **settings))
    for tensor in model.to_empty(device="cpu").state_dict().values():
        tensor.fill_(garbage)
    spaces.load(model, save_pretrained(start, tmp_path))
    torch.testing.assert_close(logits(model), logits(start))
    assert model.generation_config.eos_token_id == [2, 7]
    factors = [tensor for key, tensor in model.state_dict().items() if "lora_A" in key]
    assert all(factor.abs().min() > 0 and factor.abs().max() < 0.3 for factor in factors)


def test_an_adapter_with_the_names_of_an_older_transformers_loads(tmp_path):
    from safetensors.torch import save_file

    end = perturb(adapt(base("neox"), config(target_modules=["lm_head", "dense"])))
    file = save_pretrained(end, tmp_path) / "adapter_model.safetensors"
    saved = {key: tensor for key, tensor in load_file(file).items() if "base_layer" not in key}
    save_file({key.replace("lm_head", "embed_out"): t for key, t in saved.items()}, file)
    model = adapt(base("neox"), config(target_modules=["lm_head", "dense"]))
    spaces.load(model, tmp_path)
    assert torch.equal(logits(model), logits(end))


def test_a_folder_that_would_give_another_model_is_refused(tmp_path):
    start = save_pretrained(base("llama"), tmp_path / "base")
    adapter = save_pretrained(trained("tied"), tmp_path / "adapter")
    already_merged, shorter = trained("patterns"), base("llama")
    del shorter.model.layers[1]
    already_merged.merge_adapter()
    for model, folder, cause in (
        (adapt(base("tied"), config(lora_alpha=9)), adapter, "lora_alpha is 5 there, but 9 here"),
        (adapt(base("tied"), config(use_rslora=True)), adapter, "use_rslora"),
        (adapt(base("tied"), config(r=3)), adapter, "lora_A"),
        (adapt(base("tied"), config(target_modules="all-linear")), adapter, "nothing was saved"),
        (adapt(base("llama"), config(init_lora_weights="pissa")), start, "pissa"),
        (adapt(base("tied"), config(target_modules=["q_proj"])), adapter, "v_proj.lora_A"),
        (adapt(base("tied"), config(target_modules=["q_proj"]), True), adapter, "v_proj.lora_A"),
        (adapt(shorter, config()), start, "layers.1"),
        (already_merged, start, "unmerge_adapter"),
    ):
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(spaces.SpacesError, match=cause):
            spaces.load(model, folder)
        assert_same(model.state_dict(), before)


def test_a_reader_with_a_peft_model_pulls_the_adapter_and_checks_its_config(space):
    model, follower = trained("copies"), new("copies", seed=2)
    space.snapshot(base("llama"))
    space.pull(follower)
    assert torch.equal(logits(follower), logits(base("llama")))
    for seed, prefix in enumerate(["", "adapter/", "adapter/"]):
        space.snapshot(perturb(model, seed), prefix, lora="adapter")
        space.pull(follower, prefix)
        assert torch.equal(logits(follower), logits(model))
    fields = json.loads(space.get_tensor("adapter_config.json").local_copy())
    other = adapt(base("llama"), peft.LoraConfig.from_peft_type(**fields | {"lora_alpha": 1}))
    with pytest.raises(spaces.SpacesError, match="lora_alpha"):
        spaces.load(other, space, prefix="adapter/")


@pytest.mark.parametrize(
    ("settings", "stays_tied"),
    [
        ({"target_modules": ["lm_head"]}, False),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
    ],
)
def test_an_adapter_on_a_tied_weight_merges_into_the_same_outputs(
    settings, stays_tied, space, tmp_path
):
    """PEFT's own merge would add to the shared weight, and so change the outputs."""
    model = perturb(adapt(base("tied"), config(**settings)))
    plain = exported(model, tmp_path)
    torch.testing.assert_close(logits(plain), logits(model))
    assert plain.config.tie_word_embeddings == stays_tied and model.config.tie_word_embeddings
    space.snapshot(model, lora="merge")
    torch.testing.assert_close(published(space), dict(plain.state_dict()))


def test_several_disabled_and_merged_adapters(space, tmp_path):
    model = trained("plain")
    model.add_adapter("second", config(r=3))
    model.base_model.set_adapter(["default", "second"])
    perturb(model)
    spaces.save(model, tmp_path / "ours", format="hf")
    assert_same_files(tmp_path / "ours", save_pretrained(model, tmp_path / "theirs"))
    with pytest.raises(spaces.LayoutError, match="set_adapter"):
        space.snapshot(model, lora="adapter")

    def snapshot():
        space.snapshot(model, lora="merge")
        return published(space)

    wanted = merged(model).state_dict()
    assert_same(snapshot(), wanted)
    with model.disable_adapter():
        assert_same(snapshot(), base("llama").state_dict())
    model.base_model.set_adapter(["default", "second"])
    model.merge_adapter(["default"])
    assert_same(snapshot(), wanted)
    model.base_model.disable_adapter_layers()
    torch.testing.assert_close(snapshot(), dict(base("llama").state_dict()))
    model.base_model.enable_adapter_layers()
    model.unmerge_adapter()
    model.set_adapter("second")
    spaces.save(model, tmp_path / "second", format="hf", lora="adapter")
    assert_same_files(tmp_path / "second", tmp_path / "theirs/second")


@pytest.mark.parametrize("case", ["biases", "tokens", "transposed", "experts"])
def test_small_blocks_and_another_dtype_change_only_the_dtype(case, space, tmp_path, monkeypatch):
    monkeypatch.setattr(merging, "_HOST_ELEMENTS", 40)
    monkeypatch.setattr(batches, "BATCH_BYTES", 192)
    model = trained(case)
    plain = merged(model).bfloat16()
    with torch.autocast("cpu"):
        space.snapshot(model, dtype=torch.bfloat16, lora="merge")
    torch.testing.assert_close(published(space), dict(plain.state_dict()))
    saving = spaces.save_async(
        model, tmp_path / "a", format="hf", dtype=torch.bfloat16, lora="merge"
    )
    perturb(model)
    saving.result()
    folders = tmp_path / "a", save_pretrained(plain, tmp_path / "b")
    torch.testing.assert_close(*(load_file(one / "model.safetensors") for one in folders))


def test_an_encoder_decoder_keeps_its_scale_when_its_head_is_parted(tmp_path):
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = T5Config(vocab_size=33, d_model=16, d_kv=8, d_ff=8, num_layers=1, num_heads=2)
    model = perturb(adapt(T5ForConditionalGeneration(sizes), config(target_modules=["lm_head"])))
    spaces.save(model, tmp_path, format="hf", lora="merge")
    both = model, T5ForConditionalGeneration.from_pretrained(tmp_path)
    outputs = (one(input_ids=TOKENS, decoder_input_ids=TOKENS).logits for one in both)
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize("settings", [{"init_lora_weights": "mica"}, {"velora_config": {}}])
def test_a_variant_that_only_trains_differently_merges(settings, space):
    space.snapshot(model := perturb(adapt(base("llama"), config(**settings))), lora="merge")
    assert_same(published(space), merged(model).state_dict())


def test_convolutions_in_a_module_around_the_peft_model_merge(space):
    layers = nn.Sequential(nn.Conv1d(3, 4, 2), nn.Conv2d(3, 4, (2, 3)), nn.Conv3d(2, 3, 2))
    inner = perturb(adapt(layers, config(target_modules=["0", "1", "2"])))
    space.snapshot(
        nn.ModuleDict({"actor": inner, "value": (head := nn.Linear(2, 1))}), lora="merge"
    )
    wanted = nn.ModuleDict({"actor": merged(inner), "value": head}).state_dict()
    torch.testing.assert_close(published(space), dict(wanted))


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: config(use_dora=True), "DoRA"),
        (lambda: config(alora_invocation_tokens=[5], task_type="CAUSAL_LM"), "aLoRA"),
        (lambda: peft.IA3Config(), "IA3"),
        (lambda: peft.LoHaConfig(target_modules=["q_proj"]), "LOHA"),
    ],
)
def test_another_method_is_exported_and_loaded_but_not_merged(make, name, space, tmp_path):
    model = perturb(adapt(base("llama"), make()))
    with pytest.raises(spaces.LayoutError, match=name):
        spaces.save(model, tmp_path / "ours", format="hf", lora="merge")
    with pytest.raises(spaces.LayoutError, match=name):
        space.snapshot(model, lora="merge")
    assert not space.names() and not (tmp_path / "ours").exists()
    spaces.save(model, tmp_path / "ours", format="hf")
    assert_same_files(tmp_path / "ours", save_pretrained(model, tmp_path / "theirs"))
    spaces.load(again := adapt(base("llama"), make()), tmp_path / "theirs")
    assert torch.equal(logits(again), logits(model))


def test_what_cannot_be_done_is_refused_by_name(space, tmp_path):
    model = trained("plain")
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    narrow = trained("plain")
    layer = narrow.base_model.model.model.layers[0].mlp.up_proj.base_layer
    layer.weight = nn.Parameter(layer.weight.to(torch.float8_e4m3fn), requires_grad=False)
    for state, mode, cause in (
        (model, "merged", "`lora` is 'merged'"),
        (model.state_dict(), "merge", "the model itself"),
        (base("llama"), "adapter", "no PEFT adapter"),
        (narrow, "merge", "quantized.*up_proj"),
        (adapt(base("llama"), prompt), "merge", "PROMPT_TUNING"),
        (adapt(base("llama"), prompt), "adapter", "PROMPT_TUNING"),
    ):
        with pytest.raises(spaces.SpacesError, match=cause):
            space.snapshot(state, lora=mode)
        with pytest.raises(spaces.SpacesError, match=cause):
            spaces.save(state, tmp_path, format="hf", lora=mode)
    with pytest.raises(spaces.SettingError, match='format="hf"'):
        spaces.save(model, tmp_path, lora="merge")
    assert not list(tmp_path.iterdir())
    spaces.save(model, tmp_path, format="hf")
    with pytest.raises(spaces.CheckpointError, match="already holds"):
        spaces.save(model, tmp_path, format="hf")


def test_an_adapter_takes_resized_embeddings_along(tmp_path):
    start = base("llama")
    model = type(start).from_pretrained(save_pretrained(start, tmp_path / "base"))
    model.resize_token_embeddings(36, mean_resizing=False)
    model = perturb(adapt(model, config()))
    spaces.save(model, tmp_path / "ours", format="hf")
    assert_same_files(tmp_path / "ours", save_pretrained(model, tmp_path / "theirs"))
    start.resize_token_embeddings(36, mean_resizing=False)
    spaces.load(again := adapt(start, config()), tmp_path / "theirs")
    assert torch.equal(logits(again), logits(model))


def test_a_failed_export_of_an_adapter_leaves_nothing_in_the_way(tmp_path):
    def fail():
        raise OSError("The disk is gone")

    with inject("save.commit", fail), pytest.raises(spaces.CheckpointError, match="is gone"):
        spaces.save(model := trained("plain"), tmp_path / "ours", format="hf")
    spaces.save(model, tmp_path / "ours", format="hf")
    assert_same_files(tmp_path / "ours", save_pretrained(model, tmp_path / "theirs"))


def test_a_merged_export_takes_the_base_folders_tokenizer_along(tmp_path):
    start = save_pretrained(base("tied"), tmp_path / "base")
    (start / "tokenizer_config.json").write_text("{}")
    spaces.load(model := new("tied copy"), start)
    spaces.save(model, tmp_path / "merged", format="hf", lora="merge")
    assert (tmp_path / "merged/tokenizer_config.json").read_text() == "{}"
