"""What cannot be saved rightly is refused by name."""

import pytest
import torch
from torch import nn

import spaces
from tests.frameworks.deepspeed import jobs
from tests.frameworks.deepspeed.cpu import deepspeed
from tests.frameworks.deepspeed.jobs import make_engine, train


def refused(call, *arguments, match):
    with pytest.raises(spaces.LayoutError, match=match):
        call(*arguments)


def test_the_empty_tensors_of_zero_3_are_never_taken_for_weights(group, tmp_path):
    def run(me):
        model = jobs.Net(0)
        model.register_buffer("really_empty", torch.empty(0))
        engine = make_engine(3, model=model)
        train(engine, 1)
        spaces.save(model, tmp_path / "right")
        with spaces.Spaces(timeout=20) as space:
            for state in (model.state_dict(), dict(model.named_parameters())):
                refused(spaces.save, state, tmp_path / "wrong", match="ZeRO-3")
                refused(spaces.load, state, tmp_path / "right", match="ZeRO-3")
                refused(space.snapshot, state, match="ZeRO-3")
                refused(space.register_state_dict, state, match="ZeRO-3")
            refused(space.register, "weight", model.head.weight, match="ZeRO-3")

    group(2).run(run)


def test_states_that_do_not_fit(group, tmp_path):
    def run(me):
        engine, path = make_engine(3), tmp_path / "wrong"
        train(engine, 1)
        refused(spaces.save, {"optimizer": engine.optimizer}, path, match="no module of the state")
        refused(spaces.save, {"model": engine, "scheduler": 1}, path, match="another key")
        spaces.save(engine, tmp_path / "right")
        other = make_engine(3, optimizer=lambda model: jobs.adamw(model, torch.optim.Adam))
        refused(spaces.load, other, tmp_path / "right", match="saved by AdamW, and this Adam")
        engine.module.register_load_state_dict_pre_hook(lambda *_: None)
        refused(spaces.save, engine, path, match="own code or hooks")

    group(2).run(run)


def test_modes_that_are_not_supported(group, tmp_path):
    def pipeline():
        layers = [nn.Linear(4, 4), nn.Linear(4, 4)]
        return make_engine(0, model=deepspeed.PipelineModule(layers, num_stages=2), optimizer=plain)

    def experts():
        layer = deepspeed.moe.layer.MoE(4, nn.Linear(4, 4), num_experts=2, ep_size=2)
        return make_engine(0, "fp32", model=nn.Sequential(layer), optimizer=plain)

    def plain(model):
        return torch.optim.AdamW(model.parameters())

    def run(me):
        # NVMe offload needs an extension that this test cannot build, so only its marks are set.
        swapped, on_disk, old = make_engine(3), make_engine(3), make_engine(2)
        swapped.optimizer.swap_optimizer = True
        on_disk.module.gain.ds_tensor.final_location = "nvme"
        refused(spaces.save, swapped, tmp_path / "a", match="NVMe offload")
        refused(spaces.save, on_disk.module, tmp_path / "a", match="NVMe offload")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(deepspeed, "__version__", "0.16.9")
            refused(spaces.save, old, tmp_path / "a", match="version 0.16.9")
        with spaces.Spaces(timeout=20) as space:
            for make, mode in ((experts, "expert"), (pipeline, "pipeline")):
                engine = make()
                refused(spaces.save, engine, tmp_path / "a", match=f"{mode} parallelism")
                refused(space.snapshot, engine.module, match=f"{mode} parallelism")

    group(2).run(run)
