"""Quantized folders, compared with what `from_pretrained` makes of them."""

import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import spaces
from benchmarks.harness import reset_peak_mib, resident_mib
from spaces import DtypeError
from spaces.adapters.shards import BoxShard
from spaces.sources.quantized import decoding
from spaces.sources.quantized import source as quantized_source
from spaces_core.faults import inject
from spaces_core.geometry.boxes import Box
from tests.caps import capped
from tests.checkpoint.test_safetensors import load_folder
from tests.data import same_bits
from tests.sources.quantized_folders import (
    FP8,
    build,
    fp8_folder,
    from_pretrained,
    mxfp4_folder,
    random_codes,
    write,
)

pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")

FOLDERS = {
    "blocks": ("llama", (16, 32)),
    "one scale": ("llama", None),
    "fused experts": ("qwen3_moe", (16, 16), "bfloat16"),
    "renamed experts": ("mixtral", (32, 16)),
    "exponents": ("llama", (1, 32), "uint8"),
    "packed": ("qwen3_moe", (1, 32), "fp4"),
    "mxfp4": ("gpt_oss",),
}
IN_BLOCKS = {"quant_method": "fp8", "weight_block_size": [4, 8]}


def make(name, folder, **sizes):
    torch.manual_seed(0)
    if name == "mxfp4":
        return mxfp4_folder(folder, **sizes)
    return fp8_folder(folder, *FOLDERS[name], **sizes)


def assert_same(found, wanted):
    assert found.keys() == wanted.keys()
    assert [key for key in wanted if not same_bits(found[key], wanted[key])] == []


def small(folder, quantization=IN_BLOCKS):
    """Gives the stored tensors of one weight, and that weight in float32."""
    codes, scale = random_codes(8, 16), torch.rand(2, 2)
    tensors = {"a.weight": codes, "a.weight_scale_inv": scale, "a.bias": torch.rand(8)}
    write(folder, tensors, quantization)
    return tensors, codes.float() * scale.repeat_interleave(4, 0).repeat_interleave(8, 1)


@pytest.mark.parametrize("name", FOLDERS)
def test_a_load_and_a_pull_give_what_from_pretrained_gives(tmp_path, name):
    make(name, tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        report = spaces.load(model := build(FOLDERS[name][0]), tmp_path)
    assert (report.unused, report.missing) == ([], [])
    assert_same(model.state_dict(), from_pretrained(tmp_path).state_dict())
    model = build(FOLDERS[name][0], torch.float32)
    with spaces.open_checkpoint(tmp_path) as saved:
        assert saved.pull(model, cast=True).unused == []
    assert_same(model.state_dict(), from_pretrained(tmp_path, torch.float32).state_dict())


def test_a_dequantized_model_is_not_saved_as_a_quantized_one(tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    folder = make("blocks", tmp_path / "folder")
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    spaces.load(model, folder)
    model.register_buffer("table", torch.zeros(2, 2, dtype=torch.int32))
    spaces.save(model, tmp_path / "out", format="hf")
    assert "quantization_config" not in (tmp_path / "out" / "config.json").read_text()
    assert_same(
        from_pretrained(tmp_path / "out").state_dict(), from_pretrained(folder).state_dict()
    )


def test_a_model_that_transformers_has_dequantized_keeps_its_tokenizer(tmp_path):
    folder = make("blocks", tmp_path / "folder")
    (folder / "tokenizer.json").write_text("{}")
    spaces.save(from_pretrained(folder), tmp_path / "out", format="hf")
    assert (tmp_path / "out" / "tokenizer.json").read_text() == "{}"


def test_a_model_with_too_few_layers_is_refused(tmp_path):
    with pytest.raises(spaces.LayoutError, match="'model.layers.1.*no place"):
        spaces.load(build("llama"), make("blocks", tmp_path, num_hidden_layers=2))


@pytest.mark.parametrize(("kind", "block"), [("llama", (16, 32)), ("mixtral", (32, 16))])
def test_a_model_in_fp8_loads_and_exports_the_codes_and_scales(tmp_path, kind, block):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

    folder, model = fp8_folder(tmp_path / "folder", kind, block), build(kind)
    model.config.quantization_config = settings = FineGrainedFP8Config(weight_block_size=block)
    replace_with_fp8_linear(model, ["lm_head"], settings, pre_quantized=True).to_empty(device="cpu")
    assert spaces.load(model, folder).unused == []
    spaces.save(model, tmp_path / "out", format="hf")
    assert_same(load_folder(tmp_path / "out"), load_folder(folder))
    assert "quantization_config" in (tmp_path / "out" / "config.json").read_text()


@pytest.mark.slow
def test_a_model_with_adapters_gets_its_base_dequantized(tmp_path):
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(build("llama"), LoraConfig(target_modules=["q_proj"]))
    spaces.load(model, make("blocks", tmp_path))
    assert_same(model.unload().state_dict(), from_pretrained(tmp_path).state_dict())


@pytest.mark.slow
def test_three_ranks_each_read_only_their_part(group, tmp_path):
    names = ["blocks", "fused experts", "packed", "mxfp4"]
    # A read goes through gaps of a few KiB, which are all that tiny tensors would leave.
    sizes = {"hidden_size": 1024, "intermediate_size": 128}
    wanted = {n: from_pretrained(make(n, tmp_path / n, **sizes)).state_dict() for n in names}

    def run(me):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        nbytes = []
        for name in names:
            with torch.device("meta"):
                model = build(FOLDERS[name][0], **sizes)
            fully_shard(model, mesh=init_device_mesh("cpu", (3,)))
            report = spaces.load(model.to_empty(device="cpu"), tmp_path / name, cast=True)
            assert_same({k: t.full_tensor() for k, t in model.state_dict().items()}, wanted[name])
            nbytes.append(report.bytes_read)
        return nbytes

    for name, *nbytes in zip(names, *group(3).run(run)):
        assert max(nbytes) < 0.6 * (tmp_path / name / "model.safetensors").stat().st_size


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.data())
def test_any_box_of_any_grid_is_exact(tmp_path_factory, data):
    """The last blocks are cut short, and the edges of boxes, tasks and steps cut through blocks."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def number(low, high):
        return data.draw(st.integers(low, high))

    torch.manual_seed(0)
    if data.draw(st.booleans()):
        grid = number(1, 3), number(1, 9), number(1, 3)
        codes = torch.randint(256, (*grid, 16), dtype=torch.uint8)
        scale = torch.randint(1, 250, grid, dtype=torch.uint8)
        tensors, config = (
            {"w_proj_blocks": codes, "w_proj_scales": scale},
            {"quant_method": "mxfp4"},
        )
        whole = convert_moe_packed_tensors(codes, scale, dtype=torch.float32)
    else:
        shape = *[number(1, 3)] * number(0, 1), number(1, 20), number(1, 20)
        rows, columns = number(1, 7), number(1, 7)
        dtype = data.draw(st.sampled_from([FP8, torch.float8_e5m2, torch.float8_e4m3fnuz]))
        codes = torch.randint(256, shape, dtype=torch.uint8).view(dtype)
        scale = torch.rand(*shape[:-2], -(-shape[-2] // rows), -(-shape[-1] // columns))
        tensors = {"w_proj": codes, "w_proj_scale_inv": scale}
        config = {"quant_method": "fp8", "weight_block_size": [rows, columns]}
        spread = scale.repeat_interleave(rows, -2).repeat_interleave(columns, -1)
        whole = codes.float() * spread[..., : shape[-2], : shape[-1]]
    starts = [number(0, n - 1) for n in whole.shape]
    lengths = [number(1, n - start) for n, start in zip(whole.shape, starts)]
    wanted = whole[tuple(slice(at, at + n) for at, n in zip(starts, lengths))].bfloat16()
    box = Box(tuple(starts), tuple(lengths))
    out = torch.zeros(lengths[::-1]).bfloat16().permute(*range(whole.ndim)[::-1])
    out = out.contiguous() if data.draw(st.booleans()) else out
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(quantized_source, "_TASK_BYTES", data.draw(st.sampled_from([100, 10**6])))
        patch.setattr(decoding, "STEP_ELEMENTS", number(1, 300))
        folder = write(tmp_path_factory.mktemp("box"), tensors, config)
        spaces.load({"w_proj": BoxShard(tuple(whole.shape), box, out)}, folder)
    torch.testing.assert_close(out, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("grid", [(), (1,), (1, 1), (6,), (6, 1)])
def test_a_scale_for_the_tensor_or_for_each_row(tmp_path, grid):
    codes, scale = random_codes(6, 5), torch.rand(grid)
    tensors = {"a.weight": codes, "a.weight_scale": scale, "a.input_scale": torch.ones(())}
    write(tmp_path, tensors, {"quant_method": "fp8"})
    shard = BoxShard((6, 5), Box((2, 1), (3, 4)), torch.zeros(3, 4))
    assert spaces.load({"a.weight": shard}, tmp_path, cast=True).unused == []
    assert torch.equal(shard.tensor, (codes.float() * scale.reshape(-1, 1))[2:5, 1:])


def test_a_quantized_target_and_apply_get_what_is_stored(tmp_path):
    tensors, weight = small(tmp_path)
    spaces.load(everything := {}, tmp_path)
    spaces.load(same := {key: torch.zeros_like(t) for key, t in tensors.items()}, tmp_path)
    assert_same(everything, tensors)
    assert_same(same, tensors)
    with spaces.open_checkpoint(tmp_path) as saved:
        codes, scale = map(saved.get_tensor, ("a.weight", "a.weight_scale_inv"))
        by_hand = spaces.apply(lambda c, s: c.float()[:4, :8] * s[0, 0], codes, scale)
        saved.pull(target := {"w": torch.zeros(4, 8)}, mapping={"w": by_hand})
        assert torch.equal(target["w"], weight[:4, :8])
        for _ in range(2):
            saved.pull(target := {"w": torch.zeros(5, 4)}, "", {"w": codes[::2, 3:8].T}, cast=True)
            assert torch.equal(target["w"], weight[::2, 3:8].T)


def test_a_checkpoint_of_a_quantized_state_is_dequantized_too(tmp_path):
    tensors, weight = small(tmp_path / "folder")
    spaces.save({"model": tensors}, tmp_path / "dcp")
    spaces.load({"model": (state := {"a.weight": torch.zeros(8, 16)})}, tmp_path / "dcp", cast=True)
    assert torch.equal(state["a.weight"], weight)


@pytest.mark.parametrize(
    ("method", "stored"),
    [
        ("gptq", {"qweight": torch.int32, "scales": torch.float16}),
        ("awq", {"qweight": torch.int32, "scales": torch.float16}),
        ("bitsandbytes", {"weight": torch.int8, "SCB": torch.float32}),
        ("compressed-tensors", {"weight": FP8, "weight_scale": torch.float32}),
        ("compressed-tensors", {"weight_packed": torch.int32, "weight_scale": torch.float32}),
    ],
)
def test_any_other_scheme_is_refused_before_any_write(tmp_path, method, stored):
    tensors = {f"a.{key}": torch.ones(8, 16).to(dtype) for key, dtype in stored.items()}
    tensors["a.bias"] = torch.ones(8)
    write(tmp_path, tensors, {"quant_method": method})
    model = torch.nn.ModuleDict({"a": torch.nn.Linear(16, 8)})
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    with pytest.raises(DtypeError, match=f"quantized with '{method}'"):
        spaces.load(model, tmp_path, cast=True, allow_missing=True)
    with spaces.open_checkpoint(tmp_path) as saved, pytest.raises(DtypeError, match=method):
        saved.pull(model, cast=True)
    assert_same(model.state_dict(), before)
    spaces.load(same := {key: torch.zeros_like(t) for key, t in tensors.items()}, tmp_path)
    assert_same(same, tensors)
    spaces.load({"a.bias": model.a.bias}, tmp_path)
    assert model.a.bias.eq(1).all()


@pytest.mark.parametrize(
    ("scales", "config", "cause"),
    [
        ({}, IN_BLOCKS, "has no scale"),
        ({"w_scale_inv": torch.ones(5, 5)}, IN_BLOCKS, "tell how its scale"),
        ({"w_scale_inv": torch.ones(3, 3, dtype=torch.int64)}, IN_BLOCKS, "tell how its scale"),
        # Both 6 and 8 rows to a block would fit.
        ({"w_scale_inv": torch.ones(2, 1)}, None, "tell how its scale"),
        ({"w_scale": torch.ones(())}, None, "without 'w_scale'"),
    ],
)
def test_a_scale_that_is_not_understood_is_refused(tmp_path, scales, config, cause):
    write(tmp_path, {"w": random_codes(12, 24), **scales}, config)
    with pytest.raises(DtypeError, match=cause):
        spaces.load({"w": torch.zeros(12, 24)}, tmp_path, cast=True)


def test_a_cast_from_a_space_does_not_strip_a_scale(space, tmp_path):
    tensors, _ = small(tmp_path)
    space.snapshot(tensors | {"b.weight": random_codes(2, 2)}, dtype=torch.bfloat16)
    space.pull(found := {})
    assert_same({key: found[key] for key in tensors}, tensors | {"a.bias": found["a.bias"]})
    assert found["a.bias"].dtype is torch.bfloat16
    target = {"a.weight": torch.zeros(8, 16)}
    for read in (space.pull, lambda state, cast: spaces.load(state, space, cast=cast)):
        with pytest.raises(DtypeError, match="without 'a.weight_scale_inv'"):
            read(target, cast=True)
    assert not target["a.weight"].any()
    space.pull(target | {"a.weight_scale_inv": torch.zeros(2, 2)}, cast=True)
    space.pull({"b.weight": torch.zeros(2, 2)}, cast=True)


@pytest.mark.parametrize("format", ["dcp", "safetensors"])
def test_a_save_with_a_dtype_keeps_codes_and_scales(tmp_path, format):
    tensors, _ = small(tmp_path / "folder")
    spaces.save(tensors, tmp_path / "out", dtype=torch.bfloat16, format=format)
    spaces.load(found := {}, tmp_path / "out")
    assert_same(found, tensors | {"a.bias": tensors["a.bias"].bfloat16()})


def test_an_interrupt_ends_the_load_and_the_next_one_works(tmp_path):
    _, weight = small(tmp_path)
    state = {"a.weight": torch.zeros(8, 16)}

    def interrupt():
        raise KeyboardInterrupt

    with inject("load.dequantize", interrupt), pytest.raises(KeyboardInterrupt):
        spaces.load(state, tmp_path, cast=True)
    spaces.load(state, tmp_path, cast=True)
    assert torch.equal(state["a.weight"], weight)


@pytest.mark.parametrize("scheme", ["fp8", "mxfp4"])
def test_a_large_weight_needs_little_memory(tmp_path, scheme):
    """The codes alone have 96 MiB."""
    if scheme == "fp8":
        shape = 1, 12288, 8192
        codes = torch.full(shape, 0x38, dtype=torch.uint8).view(FP8)
        write(tmp_path, {"w_proj": codes, "w_proj_scale_inv": torch.full((1, 96, 64), 4.0)})
    else:
        shape, grid = (1, 16384, 12288), (1, 12288, 512)
        codes = torch.full((*grid, 16), 0x22, dtype=torch.uint8)
        scales = torch.full(grid, 129, dtype=torch.uint8)
        write(tmp_path, {"w_proj_blocks": codes, "w_proj_scales": scales})

    def run():
        from spaces.storage.local import LocalPath

        LocalPath.threads = 16
        out = torch.ones(shape, dtype=torch.bfloat16)
        # The first load imports modules.
        row = BoxShard(shape, Box((0, 0, 0), (1, 1, shape[2])), out[:, :1])
        spaces.load({"w_proj": row}, tmp_path)
        before = reset_peak_mib()
        spaces.load({"w_proj": out}, tmp_path)
        return resident_mib("VmHWM") - before, out.min().item(), out.max().item()

    extra, *values = capped(run, memory=2 << 30, seconds=20)
    assert values == [4, 4] and extra < 64


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fused experts", "mxfp4"])
def test_a_model_on_a_gpu_is_filled(tmp_path, name):
    wanted = from_pretrained(make(name, tmp_path)).state_dict()
    spaces.load(model := build(FOLDERS[name][0]).cuda(), tmp_path)
    assert_same({key: tensor.cpu() for key, tensor in model.state_dict().items()}, wanted)
