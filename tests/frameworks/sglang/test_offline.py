"""An `sglang.Engine`, whose log-probabilities must be the trainer's."""

import asyncio
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import spaces
from spaces.integrations import sglang
from tests.frameworks.sglang import engines
from tests.frameworks.sglang.trainer import PROMPT, Trainer, asked_offline, build, expected

pytestmark = pytest.mark.usefixtures("shared_lab")


def update(me, options=None):
    return sglang.update(me.engine, **options or {})


def verify(me, options=None):
    return sglang.verify(me.engine, **options or {})


def from_space(address):
    settings = json.dumps({"address": address})
    return {"load_format": "tensor_spaces", "model_loader_extra_config": settings}


def nbytes(model):
    return sum(parameter.nbytes for parameter in model.parameters())


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen3_moe", {"tp_size": 2}),
        ("qwen3_moe", {"tp_size": 2, "ep_size": 2}),
        # Its loader joins two tensors, uses threads, and derives other tensors afterwards.
        ("deepseek_v3", {}),
    ],
    ids=["tensor parallel", "expert parallel", "latent attention"],
)
def test_a_start_with_no_weight_files_and_updates_move_only_slices(lab, tmp_path, kind, options):
    trainer, engine, blank = Trainer(lab, kind), lab.process(), build(kind)
    blank.config.save_pretrained(tmp_path)
    engine.run(engines.count_bytes, tmp_path)
    engine.run(engines.start_offline, tmp_path, options | from_space(trainer.address))
    workers, version = options.get("tp_size", 1), 0
    for round in range(3):
        if round:
            version = trainer.step()
            assert engine.run(asked_offline) != trainer.expected()
            with pytest.raises(spaces.WeightsDifferError, match="weight"):
                engine.run(verify)
            assert engine.run(update) == version
        shares = [moved / nbytes(blank) for moved in engines.last_moved(tmp_path)]
        assert shares == pytest.approx([1 / workers] * workers, abs=0.03)
        assert engine.run(asked_offline) == trainer.expected()
        assert engine.run(verify) == version


def test_an_engine_takes_deltas_and_relays_them(lab, tmp_path):
    model = build("qwen3").bfloat16()
    model.config.save_pretrained(tmp_path)
    first, second = pair = [lab.process(SPACES_ROUTES="stream") for _ in range(2)]
    space = lab.keep(spaces.Spaces())
    space.snapshot(model, version=1, delta=True)
    for engine in pair:
        engine.run(engines.start_offline, tmp_path, {"load_format": "dummy", "dtype": "bfloat16"})
        assert engine.run(update, {"address": space.address, "delta": True, "relay": True}) == 1
    assert (served := space.metrics()["bytes_served"]) < 1.5 * nbytes(model)
    before = first.run(asked_offline)
    for parameter in model.parameters():
        parameter.data.view(-1)[::50] += 1
    space.snapshot(model, version=2, delta=True)
    assert first.run(update) == second.run(update, {"version": 2}) == 2
    assert space.metrics()["bytes_served"] - served < nbytes(model) / 10
    assert first.run(verify) == second.run(verify) == 2
    assert first.run(asked_offline) == second.run(asked_offline) != before

    def in_a_loop(me):
        async def job():
            with pytest.raises(spaces.ArgumentError, match="to_thread"):
                sglang.update(me.engine)
            version = await asyncio.to_thread(sglang.update, me.engine)
            answer = await me.engine.async_generate(**engines.question(PROMPT))
            return version, answer["meta_info"]["weight_version"]

        return me.engine.loop.run_until_complete(job())

    space.snapshot(model, version=3)
    assert first.run(in_a_loop) == (3, "3")


def write_fp8(model, folder, block):
    """Write a checkpoint in fp8, and round the model's own weights to the same values."""
    model.save_pretrained(folder)
    tensors, ending = load_file(folder / "model.safetensors"), "_scale_inv" if block else "_scale"
    for name, weight in model.named_parameters():
        if name.endswith("proj.weight"):
            rows, columns = block or weight.shape
            tiles = weight.data.view(len(weight) // rows, rows, -1, columns)
            scales = tiles.abs().amax((1, 3), keepdim=True) / 448
            codes = (tiles / scales).to(torch.float8_e4m3fn)
            tiles.copy_(codes.float() * scales)
            tensors[name] = codes.view(weight.shape)
            tensors[name + ending] = scales[:, 0, :, 0].clone() if block else scales.view(())
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def test_a_wide_trainer_feeds_an_engine_of_fp8_blocks(lab, tmp_path):
    write_fp8(build("qwen3"), tmp_path / "start", [32, 32])
    space, engine = lab.keep(spaces.Spaces()), lab.process()
    lora = {"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": ["q_proj", "o_proj"]}
    engine.run(engines.start_offline, tmp_path / "start", {"tp_size": 2, **lora})
    for version in 1, 2:
        space.snapshot(model := build("qwen3", seed=version), version=version)
        assert engine.run(update, {"address": space.address}) == engine.run(verify) == version
        write_fp8(model, tmp_path / "end", [32, 32])
        assert engine.run(asked_offline) == expected(model)


def test_weights_that_sglang_rebuilds_for_their_kernels_are_updated(lab, tmp_path):
    """It transposes the codes of whole tensors and joins their scales, and cannot reload them."""
    space, updated, oracle = lab.keep(spaces.Spaces()), lab.process(), lab.process()
    write_fp8(build("qwen3", seed=2), tmp_path, None)
    oracle.run(engines.start_offline, tmp_path, {})
    space.snapshot(build("qwen3"), version=0)
    updated.run(engines.start_offline, tmp_path, from_space(space.address))
    for version in 1, 2:
        assert updated.run(asked_offline) != pytest.approx(oracle.run(asked_offline), abs=0.01)
        space.snapshot(build("qwen3", seed=version), version=version)
        assert updated.run(update) == updated.run(verify) == version
    assert updated.run(asked_offline) == oracle.run(asked_offline)


def test_each_replica_is_updated(lab, tmp_path):
    (model := build("qwen3")).config.save_pretrained(tmp_path)
    space, engine = lab.keep(spaces.Spaces()), lab.process()
    space.snapshot(model, version=4)
    engine.run(engines.start_offline, tmp_path, {"load_format": "dummy", "dp_size": 2})
    assert engine.run(update, {"address": space.address}) == engine.run(verify) == 4
    # They take requests in turn.
    assert [engine.run(asked_offline) for _ in range(2)] == [expected(model)] * 2
