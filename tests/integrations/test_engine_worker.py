"""How an engine's worker reads a space. The real engines have test folders of their own."""

import threading
from types import SimpleNamespace

import torch

import spaces
from spaces.integrations._engines.feed import Feed
from spaces.integrations._engines.filling import Filling
from spaces.integrations._engines.model import Place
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

    stepping, rows = threading.Thread(target=step), torch.zeros(2, 2, dtype=torch.bfloat16)
    with spaces.connect(space.address) as reader:
        feed = Feed({name: reader.get_tensor(name) for name in weights})
        filling = Filling(feed, {"sliced": [Place((slice(2, 4), slice(0, 2)), rows, "rows")]})
        model = SimpleNamespace(group=None, load=loaded.update)
        with inject("update.held", is_held.set), inject("read.attempt", start_step):
            report = filling.run(model, reader, None, {}).report
        stepping.join()
    assert (report.version, rows.tolist()) == (8, [[4, 5], [6, 7]])
    assert list(loaded) == ["first", "second"]
    assert torch.equal(loaded["first"], arange(3))
    assert weights["first"][0] == 100
