"""`overlap=True`, on the CPU and on a GPU, and saves that are interrupted."""

import copy
import threading
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import spaces
from spaces import CheckpointError, Checkpoints
from spaces.adapters import hooks
from spaces.checkpoint.state.overlap import LateCopies
from spaces_core.faults import inject
from tests.checkpoint.memory import jobs
from tests.checkpoint.memory.jobs import files_in
from tests.gpu import needs_gpu
from tests.interrupts import everywhere

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def make(seed, device="cpu"):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)).to(device)
    model.register_buffer("seen", torch.zeros(1, device=device))
    average, rate = copy.deepcopy(model), torch.tensor(0.1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, foreach=False)
    return {"model": model, "average": average, "optim": optimizer, "n": torch.zeros(1)}


def step(state):
    for param in state["model"].parameters():
        param.grad = torch.ones_like(param)
    state["optim"].step()


def values(state):
    optimizer = state["optim"].state_dict()
    tree = [state["model"].state_dict(), state["average"].state_dict(), state["n"]]
    return copy.deepcopy([*tree, optimizer["state"], optimizer["param_groups"][0]["lr"]])


def assert_restores(root, memory, expected, device="cpu"):
    state = make(1, device)
    assert Checkpoints(root, memory=memory).restore(state) == 1
    torch.testing.assert_close(values(state), expected, rtol=0, atol=0, check_device=False)


@contextmanager
def slow_background():
    """The save's thread does nothing until the block has ended."""
    go, start = threading.Event(), spaces.checkpoint.save.task.SaveTask.begin
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            spaces.checkpoint.save.task.SaveTask, "begin", lambda *a: go.wait() and start(*a)
        )
        try:
            yield
        finally:
            go.set()


@devices
@pytest.mark.parametrize("persist", [False, True])
@pytest.mark.parametrize("writer", ["step", "load"])
def test_the_call_leaves_the_large_copies_and_the_next_writer_waits(
    root, memory, device, persist, writer
):
    state, copied = make(0, device), []
    step(state)
    expected, checkpoints = values(state), Checkpoints(root, memory=None if persist else memory)
    with slow_background(), inject("overlap.copying", lambda: copied.append(True)):
        checkpoints.save_async(state, 1, persist=persist, overlap=True)
        # None of these is an optimizer's to change, so the call has copied them.
        state["n"] += 1
        state["model"].seen += 1
        state["optim"].param_groups[0]["lr"].fill_(0.5)
        state["average"][0].weight.data.add_(1)
        assert not copied
        if writer == "step":
            step(state)
        else:
            state["model"].load_state_dict(make(2)["model"].state_dict())
        assert copied
    checkpoints.wait()
    assert not any(isinstance(one, LateCopies) for one in hooks._listeners)
    assert_restores(root, memory, expected, device)


@devices
def test_a_step_waits_for_a_copy_that_is_under_way(root, memory, device):
    state, began, stepped = make(0, device), threading.Event(), threading.Event()
    step(state)
    expected, checkpoints = values(state), Checkpoints(root, memory=memory)
    with inject("overlap.copying", lambda: began.set() or stepped.wait(0.2)):
        checkpoints.save_async(state, 1, persist=False, overlap=True)
        began.wait()
        step(state)
        stepped.set()
        checkpoints.wait()
    assert_restores(root, memory, expected, device)


def test_a_change_by_hand_fails_the_save_and_is_never_restored(root, memory):
    state, checkpoints = make(0), Checkpoints(root, memory=memory)
    step(state)
    checkpoints.save_async(state, 1, persist=False, overlap=True).result()
    expected = values(state)
    with slow_background(), torch.no_grad():
        checkpoints.save_async(state, 2, persist=False, overlap=True)
        state["model"][1].bias.clamp_(-0.1, 0.1)
    with pytest.raises(CheckpointError, match=r"'model\.1\.bias' changed outside.*overlap=False"):
        checkpoints.wait()
    assert_restores(root, memory, expected)


def test_an_average_is_copied_at_once_even_if_the_optimizer_is_not_saved(root, memory):
    state, checkpoints = make(0), Checkpoints(root, memory=memory)
    models, weight = {key: state[key] for key in ("model", "average")}, state["average"][0].weight
    expected = weight.detach().clone()
    with slow_background():
        checkpoints.save_async(models, 1, persist=False, overlap=True)
        weight.data.add_(1)
    assert checkpoints.restore(models) == 1 and torch.equal(weight, expected)


def test_a_call_whose_copy_fails_leaves_no_copy_for_the_next_step(root, memory):
    state, checkpoints = make(0), Checkpoints(root, memory=memory)
    with inject("memory.copied", lambda: 1 / 0):
        assert checkpoints.save_async(state, 1, persist=False, overlap=True).exception()
    assert not any(isinstance(one, LateCopies) for one in hooks._listeners)


def test_an_embedding_that_renormalises_is_copied_at_once(root, memory):
    model, checkpoints = nn.Embedding(3, 4, max_norm=0.1), Checkpoints(root, memory=memory)
    expected = model.weight.detach().clone()
    with slow_background():
        checkpoints.save_async(model, 1, persist=False, overlap=True)
        model(torch.arange(3))
    assert checkpoints.restore(model) == 1 and torch.equal(model.weight, expected)


@pytest.mark.parametrize("stride", [41, pytest.param(5, marks=pytest.mark.slow)])
def test_an_interrupt_at_any_point_loses_no_step_and_leaks_no_file(root, memory, stride):
    checkpoints, model, last = Checkpoints(root, memory=memory), nn.Linear(2, 2), [0]

    def save():
        last[0] += 1
        state = jobs.state_of(last[0]) | {"model": model}
        checkpoints.save_async(state, last[0], persist=False, overlap=True).result()

    def restore():
        state = jobs.state_of(-1) | {"model": model}
        restored = checkpoints.restore(state)
        jobs.check(state, restored)
        return restored

    save()
    for place in everywhere(save, stride):
        assert restore() >= last[0] - 1, place
        save()
        assert len(files_in(memory)) == 2, place
    for place in everywhere(restore, 3 * stride):
        assert restore() == last[0], place
