"""How a vLLM worker reads a space. It needs no vLLM, whose own tests are in tests/vllm."""

import threading

import torch

from spaces.integrations.vllm.connection import TrainerConnection
from spaces_core.faults import inject
from tests.data import arange


def test_slices_and_whole_tensors_are_of_one_version_while_an_update_waits(space):
    weights = {"sliced": arange(4, 2), "first": arange(3), "second": arange(5)}
    space.register_state_dict(weights)
    # An excluded name at another version must not keep the worker waiting.
    space.snapshot({"optim.step": torch.ones(1)}, version=7)
    with space.update():
        pass
    is_held, loaded = threading.Event(), {}

    def step():
        with space.update():
            torch._foreach_add_(list(weights.values()), 100)

    def start_step(_):
        if stepping.ident is None:
            stepping.start()
            is_held.wait()

    trainer, stepping = TrainerConnection(), threading.Thread(target=step)
    trainer.configure({"address": space.address})
    try:
        view = trainer.reader().get_tensor
        rows = torch.zeros(2, 2, dtype=torch.bfloat16)
        whole = {name: view(name) for name in ("second", "first")}
        with inject("update.held", is_held.set), inject("read.attempt", start_step):
            report = trainer.pull({"sliced#0": (rows, view("sliced")[2:])}, whole, loaded.update)
        stepping.join()
    finally:
        trainer.close()
    assert (report.version, rows.tolist()) == (8, [[4, 5], [6, 7]])
    assert list(loaded) == ["second", "first"]
    assert torch.equal(loaded["first"], arange(3))
    assert weights["first"][0] == 100
