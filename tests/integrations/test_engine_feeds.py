"""What an engine gets from a PEFT trainer, and from a wide one if its checkpoint is in fp8."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

import spaces
from spaces.integrations._engines.fp8 import quantize
from tests.integrations.toy_engine import toy, update, verify
from tests.lora import models


def files_of(model, folder):
    return load_file(models.save_pretrained(model, folder) / "model.safetensors")


def moved(engine):
    stats = engine.worker.trainer.reader().stats()
    return sum(nbytes for route in stats.values() for nbytes in route.values())


def assert_refused(engine, error, message, *args, **options):
    before = {name: tensor.clone() for name, tensor in engine.weights.items()}, engine.version
    with pytest.raises(error, match=f"is as it was.*{message}"):
        update(engine, *args, **options)
    models.assert_same(engine.weights, before[0])
    assert engine.version == before[1] and not engine.is_paused


@pytest.mark.parametrize("how", ["too few", "too many"])
def test_names_may_be_off_by_the_base_models_prefix(space, tmp_path, how):
    kind = models.CASES["tied"][0]
    models.save_pretrained(models.base(kind), tmp_path / "base")
    model = models.base(kind, seed=1)
    space.snapshot(*([model.base_model] if how == "too few" else [model, "model."]))
    with toy(tmp_path / "base") as engine:
        assert update(engine, space.address) == verify(engine)
        models.assert_same(engine.weights, files_of(model, tmp_path / "trained"))


SLOW = ("patterns", "biases", "embeddings", "copies", "tokens", "transposed", "experts")


@pytest.mark.parametrize("case", ["tied", *(pytest.param(c, marks=pytest.mark.slow) for c in SLOW)])
def test_an_engine_gets_what_peft_merges_however_it_is_published(space, tmp_path, case):
    models.save_pretrained(models.base(models.CASES[case][0]), tmp_path / "base")
    model = models.trained(case, in_place=False)
    for seed, mode in enumerate((None, "adapter", "merge")):
        expected = files_of(models.merged(models.perturb(model, seed)), tmp_path / "merged")
        space.snapshot(model, f"{mode}.", lora=mode, version=seed + 1)
        with toy(tmp_path / "base", has_plan=mode != "merge") as engine:
            assert update(engine, space.address, prefix=f"{mode}.") == verify(engine) == seed + 1
            torch.testing.assert_close(engine.weights, expected, rtol=0, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["adapter", "files", "kept", "live"])
def test_only_the_adapter_moves(space, tmp_path, how):
    models.save_pretrained(models.base("llama", seed=how == "kept"), tmp_path / "base")
    model = models.adapt(models.base("llama"), models.config(r=128, target_modules="all-linear"))
    nbytes = sum(one.nbytes for one in model.parameters() if one.requires_grad)
    if how == "live":
        space.register_module(model)
    with toy(tmp_path / "base", has_lora=how == "kept") as engine:
        engine.worker.trainer.configure({"address": space.address})
        for step in range(3):
            with space.update():
                models.perturb(model, step)
                if step == 2:
                    model.base_model.model.model.layers[0].self_attn.q_proj.scaling["default"] *= 3
            if how != "live":
                space.snapshot(model, lora="adapter" if how == "adapter" else None)
            before = moved(engine)
            update(engine)
            verify(engine)
            # Files of another model cannot stand in for the base, which then moves once.
            if how != "kept" or step == 1:
                assert nbytes <= moved(engine) - before <= 1.1 * nbytes
            expected = files_of(models.merged(model), tmp_path / "merged")
            torch.testing.assert_close(engine.weights, expected, rtol=0, atol=1e-6)


@pytest.mark.slow
def test_a_base_that_changes_is_fetched_again(space, tmp_path):
    models.save_pretrained(models.base("llama"), tmp_path / "base")
    model = models.trained("plain", in_place=True)
    with toy(tmp_path / "base", has_lora=True) as engine:
        for _ in range(3):
            space.snapshot(model)
            update(engine, space.address)
            layer = model.model.layers[0].self_attn.q_proj
            wanted = layer.weight + layer.get_delta_weight("default")
            found = engine.weights["model.layers.0.self_attn.q_proj.weight"]
            torch.testing.assert_close(found, wanted)
            layer.weight.data += 1


@pytest.mark.slow
def test_a_kept_base_is_that_of_the_version_that_is_taken(space, tmp_path):
    models.save_pretrained(models.base("llama"), tmp_path / "base")
    model, expected = models.trained("plain"), []
    for version in range(2):
        model.base_model.model.model.layers[0].self_attn.q_proj.weight.data += 1
        space.snapshot(model, version=version, keep=2)
        expected.append(files_of(models.merged(model), tmp_path / f"merged{version}"))
    with toy(tmp_path / "base", has_lora=True) as engine:
        for version in range(2):
            update(engine, space.address, version=version)
            torch.testing.assert_close(engine.weights, expected[version], rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "case", ["plain", *(pytest.param(c, marks=pytest.mark.slow) for c in ("experts", "renamed"))]
)
def test_an_adapter_alone_is_refused_for_another_base(space, tmp_path, case):
    kind = models.CASES[case][0]
    space.snapshot(models.trained(case), lora="adapter")
    # The second one has the adapter in it already.
    for other in models.base(kind, 1), models.merged(models.trained(case)):
        with toy(models.save_pretrained(other, tmp_path)) as engine:
            assert_refused(engine, spaces.LayoutError, "another base model", space.address)
    with toy(models.save_pretrained(models.base(kind).bfloat16(), tmp_path)) as engine:
        update(engine, space.address)


@pytest.mark.slow
def test_an_adapter_is_merged_once_whatever_the_trainer_merges(space, tmp_path):
    model = models.trained("plain")
    expected = files_of(models.merged(model), tmp_path / "merged")

    def merge_and_publish():
        model.merge_adapter()
        space.snapshot(model, version=3)

    model.merge_adapter()
    space.snapshot(model, version=1, keep=2)
    model.unmerge_adapter()
    space.snapshot(model, version=2, keep=2)
    with toy(models.save_pretrained(models.base("llama"), tmp_path / "base")) as engine:
        assert_refused(engine, spaces.VersionConflictError, "unmerged", space.address, version=1)
        assert update(engine, space.address) == 2
        torch.testing.assert_close(engine.weights, expected, rtol=0, atol=1e-6)
        engine.begin = merge_and_publish
        with pytest.raises(spaces.VersionConflictError, match="incomplete.*version 3"):
            update(engine)
        del engine.begin
        assert update(engine) == verify(engine) == 3
        torch.testing.assert_close(engine.weights, expected, rtol=0, atol=1e-6)


@pytest.mark.slow
def test_an_adapter_that_cannot_be_served_is_refused(space, tmp_path):
    folder = models.save_pretrained(models.base("tied"), tmp_path)
    thawed, other = models.new("tied"), models.base("tied")
    thawed.base_model.model.model.norm.weight.requires_grad = True
    other.model.layers[0].self_attn.q_proj = torch.nn.Linear(3, 3, bias=False)
    with toy(folder) as engine:
        for prefix, (model, mode, message) in enumerate(
            [
                (models.new("tied copy"), None, "tie_word_embeddings=False"),
                (thawed, "adapter", "'model.norm.weight' is trained"),
                (models.adapt(other, models.config()), "adapter", "does not fit"),
                (models.adapt(models.base("tied"), models.config(use_dora=True)), None, "DoRA"),
                (
                    models.adapt(models.base("tied"), models.config(init_lora_weights="pissa")),
                    "adapter",
                    "pissa",
                ),
                (models.new("tied").state_dict(), None, "Publish the PEFT model itself"),
            ]
        ):
            space.snapshot(model, f"{prefix}.", lora=mode)
            assert_refused(engine, spaces.LayoutError, message, space.address, prefix=f"{prefix}.")
        # The adapter must not stand in for a later model under its prefix.
        space.snapshot(models.new("tied"), "both.", lora="adapter")
        space.snapshot(models.base("tied", 1), "both.")
        assert_refused(engine, spaces.LayoutError, "lora_A", space.address, prefix="both.")
        (folder / "model.safetensors").unlink()
        space.snapshot(models.new("tied"), "alone.", lora="adapter")
        assert_refused(engine, spaces.SettingError, "no base model", space.address, prefix="alone.")


def publish_sharded(me):
    from spaces.integrations.transformers import PublishCallback

    model, me.space = models.shard(models.trained("plain")), spaces.Spaces(token="token")
    for mode in None, "adapter":
        callback = PublishCallback(me.space, f"{mode}.", lora=mode)
        callback.on_train_begin(None, SimpleNamespace(global_step=3), None, model=model)
    return me.space.address


@pytest.mark.slow
def test_a_sharded_trainers_callback_feeds_an_engine(lab, tmp_path, monkeypatch):
    monkeypatch.setenv("SPACES_TOKEN", "token")
    address = lab.group(2).run(publish_sharded)[0]
    models.save_pretrained(models.base("llama"), tmp_path / "base")
    expected = files_of(models.merged(models.trained("plain")), tmp_path / "merged")
    for mode in None, "adapter":
        with toy(tmp_path / "base") as engine:
            assert update(engine, address, prefix=f"{mode}.") == verify(engine) == 3
            torch.testing.assert_close(engine.weights, expected, rtol=0, atol=1e-6)
    with toy(tmp_path / "merged") as engine:
        assert_refused(engine, spaces.LayoutError, "another base", address, prefix="adapter.")


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
CHANNELS = {"type": "float", "num_bits": 8, "strategy": "channel"}
COMPRESSED = {"weights": CHANNELS, "input_activations": {"dynamic": True}}
# Each config, the ending of its scales' names, and its block.
SCHEMES = {
    "tensor": (FP8, "_scale", None),
    "block": (FP8 | {"weight_block_size": [5, 7]}, "_scale_inv", (5, 7)),
    "channel": (
        {"quant_method": "compressed-tensors", "config_groups": {"all": COMPRESSED}},
        "_scale",
        (1, 10**6),
    ),
}


def write_fp8(model, folder, settings, ending, block):
    """Quantize one block at a time, and give the checkpoint's tensors."""
    tensors = files_of(model, folder)
    for name in [name for name in tensors if name.endswith(("proj.weight", "w1.weight"))]:
        weight, (height, width) = tensors[name].float(), block or tensors[name].shape
        tiles = [row.split(width, 1) for row in weight.split(height)]
        scales = torch.tensor([[tile.abs().max() / 448 for tile in row] for row in tiles])
        for row, listed in zip(tiles, scales):
            torch._foreach_div_(list(row), list(listed))
        tensors[name] = weight.to(torch.float8_e4m3fn)
        tensors[name + ending] = scales if block else scales.view(())
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    set_quantization(folder, settings)
    return tensors


def set_quantization(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


@pytest.mark.slow
@pytest.mark.parametrize("scheme", SCHEMES)
def test_weights_are_quantized_as_the_config_says(space, tmp_path, scheme):
    write_fp8(models.base("llama"), tmp_path / "start", *SCHEMES[scheme])
    for has_plan, model in (True, models.base("llama", 1)), (False, models.trained("plain")):
        plain = model if has_plan else models.merged(model)
        expected = write_fp8(plain, tmp_path / "end", *SCHEMES[scheme])
        space.snapshot(model, f"{has_plan}.")
        with toy(tmp_path / "start", has_plan=has_plan) as engine:
            assert update(engine, space.address, prefix=f"{has_plan}.") == verify(engine)
            models.assert_same(engine.weights, expected)
    # A trainer's own codes pass as they are.
    space.snapshot(expected, "codes.")
    with toy(tmp_path / "start") as engine:
        lacking = {"prefix": "codes.", "exclude": ["*.1.*"]}
        assert_refused(engine, spaces.TensorNotFoundError, "layers.1", space.address, **lacking)
        update(engine, space.address, prefix="codes.")
        models.assert_same(engine.weights, expected)


@pytest.mark.slow
def test_an_adapter_is_merged_into_fp8_files(space, tmp_path):
    start = write_fp8(models.base("llama"), tmp_path / "start", *SCHEMES["block"])
    wide = models.base("llama")
    spaces.load(wide, tmp_path / "start")
    model = models.perturb(models.adapt(wide, models.config()))
    expected = write_fp8(models.merged(model), tmp_path / "end", *SCHEMES["block"])
    space.snapshot(model, lora="adapter")
    with toy(tmp_path / "start") as engine:
        update(engine, space.address)
        models.assert_same(engine.weights, expected)
    name = "model.layers.0.self_attn.q_proj.weight"
    assert not torch.equal(expected[name].float(), start[name].float())
    # The files of a wide trainer's base differ from it only by their rounding.
    space.snapshot(models.trained("plain"), "wide.", lora="adapter")
    with toy(tmp_path / "start") as engine:
        update(engine, space.address, prefix="wide.")


def test_scales_can_be_powers_of_two_and_a_block_of_zeros_stays_zero():
    weight = torch.tensor([[448.0, -3, 0, 0], [1, 2, 0, 0], [-450, 4, 0.875, 0]])
    codes, scales = quantize(weight, (2, 2), has_powers_of_two=True)
    assert scales.tolist() == [[1, 1], [2, 2**-9]]
    assert codes.float().tolist() == [[448, -3, 0, 0], [1, 2, 0, 0], [-224, 2, 448, 0]]


def test_a_scheme_that_we_lack_is_refused(space, tmp_path):
    write_fp8(models.base("llama"), tmp_path / "fp8", *SCHEMES["tensor"])
    space.snapshot(models.base("llama", 1))
    static = {"all": COMPRESSED | {"input_activations": {"dynamic": False}}}
    for settings, message in [
        ({"quant_method": "awq", "bits": 4}, "'awq'"),
        (FP8 | {"activation_scheme": "static"}, "'static'"),
        (FP8 | {"kv_cache_scheme": "static"}, "kv_cache_scheme"),
        ({"quant_method": "compressed-tensors", "config_groups": static}, "static scales"),
    ]:
        folder = shutil.copytree(tmp_path / "fp8", tmp_path / "other", dirs_exist_ok=True)
        set_quantization(folder, settings)
        with toy(folder) as engine:
            assert_refused(engine, spaces.DtypeError, message, space.address)


@pytest.mark.gpu
@pytest.mark.parametrize("has_plan", [True, False])
def test_an_engine_on_a_gpu_merges_and_quantizes_there(space, tmp_path, has_plan):
    write_fp8(models.base("llama"), tmp_path / "start", *SCHEMES["block"])
    model = models.trained("plain")
    expected = write_fp8(models.merged(model), tmp_path / "end", *SCHEMES["block"])
    space.snapshot(model)
    with toy(tmp_path / "start", has_plan=has_plan, device=torch.device("cuda", 0)) as engine:
        engine.weights = {name: one.to(engine.device) for name, one in engine.weights.items()}
        assert update(engine, space.address) == verify(engine)
        for name, wanted in expected.items():
            # Another order of sums may move a code by one step.
            found = engine.weights[name].cpu().float()
            torch.testing.assert_close(found, wanted.float(), rtol=0.13, atol=1e-2)
