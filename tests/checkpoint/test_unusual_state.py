"""State that is easy to lose or mix: it comes back right, or the save says why not."""

import signal
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, fully_shard

import spaces
from spaces import LayoutError, SpacesError
from spaces_core.faults import inject


def trained(make_optimizer):
    model = nn.Linear(8, 6)
    optimizer = make_optimizer(model.parameters())

    def closure():
        optimizer.zero_grad()
        (loss := model(torch.ones(8)).square().sum()).backward()
        return loss

    optimizer.step(closure)
    return {"model": model, "optim": optimizer}


def resumed(state, make_optimizer, path):
    spaces.save(state, path)
    model = nn.Linear(8, 6)
    spaces.load(fresh := {"model": model, "optim": make_optimizer(model.parameters())}, path)
    return fresh


@pytest.mark.parametrize("kind", ["sharded", "channels last"])
def test_pipeline_stages_under_one_key_are_refused(ranks, tmp_path, kind):
    def save(me):
        model = nn.Conv2d(2, 2, 2, bias=False)
        nn.init.constant_(model.weight, 1.0 + me.rank // 2)
        if kind == "sharded":
            fully_shard(
                model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))["dp"]
            )
        else:
            model.to(memory_format=torch.channels_last)
        with pytest.raises(LayoutError, match="different values for 'weight'"):
            spaces.save(model, tmp_path)

    ranks.run(save)


def test_buffers_come_from_the_lowest_rank(ranks, tmp_path):
    def save(me):
        model = nn.BatchNorm1d(4)
        model.running_mean.fill_(me.rank), model.running_var.fill_(me.rank)
        spaces.save(model, tmp_path)

    ranks.run(save)
    spaces.load(loaded := {}, tmp_path)
    assert not loaded["running_mean"].any() and not loaded["running_var"].any()


def test_fsdp1_buffers_resume_before_and_after_their_conversion(ranks, tmp_path):
    def resume(me):
        def build(value, forward):
            model = nn.Linear(4, 4)
            model.register_buffer("scale", torch.full((4,), value))
            precision = MixedPrecision(buffer_dtype=torch.bfloat16)
            model = FullyShardedDataParallel(
                model, device_id=torch.device("cpu"), mixed_precision=precision
            )
            if forward:
                model(torch.ones(4)).sum().backward()
            return model

        spaces.save(build(3.0, forward=True), tmp_path)
        models = [build(0.0, forward) for forward in (False, True)]
        for model in models:
            spaces.load(model, tmp_path)
        return [(model.scale.dtype, model.scale.tolist()) for model in models]

    assert ranks.run(resume) == [[(torch.float32, [3] * 4), (torch.bfloat16, [3] * 4)]] * 4


def test_optimizer_state_of_no_parameter_is_refused(tmp_path):
    state = trained(torch.optim.SGD)
    state["optim"].state["k"] = 3
    with pytest.raises(LayoutError, match=r"\['k'\], which belongs to no parameter"):
        spaces.save(state, tmp_path)


def test_nested_hyperparameters_and_low_rank_state(tmp_path):
    def make(parameters):
        return torch.optim.SGD([{"params": parameters, "schedule": {"n": 0}}])

    state = trained(make)
    state["optim"].param_groups[0]["schedule"]["n"] = 7
    state["optim"].state[state["model"].weight]["projection"] = torch.ones(2, 8)
    fresh = resumed(state, make, tmp_path)
    assert (
        fresh["optim"].state_dict()["param_groups"] == state["optim"].state_dict()["param_groups"]
    )
    assert torch.equal(fresh["optim"].state[fresh["model"].weight]["projection"], torch.ones(2, 8))


def test_lbfgs_resumes(tmp_path):
    state = trained(torch.optim.LBFGS)
    found, expected = (
        one["optim"].state_dict()["state"][0]
        for one in (resumed(state, torch.optim.LBFGS, tmp_path), state)
    )
    assert found.keys() == expected.keys() and found["n_iter"] == expected["n_iter"]
    assert torch.equal(torch.stack(found["old_dirs"]), torch.stack(expected["old_dirs"]))


def test_what_hooks_add_is_saved_and_numpy_keys_stay_numbers(tmp_path):
    state = trained(torch.optim.SGD) | {"counts": {np.int64(3): 1}}
    state["model"]._register_state_dict_hook(lambda _, found, *__: found.update(extra=5))
    state["optim"].register_state_dict_post_hook(lambda _, found: found | {"extra": 6})
    spaces.save(state, tmp_path)
    spaces.load(loaded := {}, tmp_path)
    assert (loaded["model"]["extra"], loaded["optim"]["extra"], loaded["counts"]) == (5, 6, {3: 1})


@pytest.mark.parametrize("inner", [spaces.save, spaces.save_async])
def test_a_save_from_a_signal_handler_inside_a_save_raises(tmp_path, inner):
    handled = threading.Event()

    def handler(*_):
        with pytest.raises(SpacesError, match="already inside a save"):
            inner({"step": 2}, tmp_path)
        handled.set()

    def interrupt():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        assert handled.wait(30)

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with inject("storage.renaming", interrupt):
            spaces.save({"step": 1}, tmp_path)
    finally:
        signal.signal(signal.SIGUSR1, before)
    spaces.load(loaded := {}, tmp_path)
    assert loaded == {"step": 1}
