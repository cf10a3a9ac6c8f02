"""Thousands of tensors that were registered one by one."""

import pytest
import torch

import spaces
from spaces.publish import publisher
from spaces.space import rank_of

COUNT = 2500


@pytest.fixture
def tensors(space):
    found = {f"w{index}": torch.full((4,), float(index)) for index in range(COUNT)}
    for index, (name, tensor) in enumerate(found.items()):
        if index % 3 == 0:
            space.register(name, tensor)
        else:
            register = space.register_shard if index % 3 == 1 else space.register_linear
            register(name, 4, 0, 4, tensor)
    return found


def pulls_as(space, tensors):
    space.pull(target := {name: torch.zeros(4) for name in tensors})
    return torch.equal(torch.stack(list(target.values())), torch.stack(list(tensors.values())))


def test_an_update_that_moves_nothing_looks_at_no_single_tensor(space, tensors, monkeypatch):
    with space.update():
        pass
    monkeypatch.setattr(publisher, "storage_key", lambda leaf: pytest.fail("It looked at one."))
    with space.update():
        tensors["w7"].fill_(-1)
    assert pulls_as(space, tensors)


def test_only_the_tensors_that_have_moved_are_published_again(space, tensors):
    store = rank_of(space).store
    for moved in (["w0", "w1"], ["w2"], []):
        before = store.state().manifest_version
        with space.update():
            for name in moved:
                tensors[name].data = tensors[name] + 0.5
        assert store.manifest(before).records.shape[1] == len(moved)
        assert pulls_as(space, tensors)


@pytest.mark.parametrize("name", ["w0", "w1200", f"w{COUNT - 1}"])
def test_one_storage_that_was_moved_outside_an_update_is_named(space, tensors, name):
    assert pulls_as(space, tensors)
    tensors[name].untyped_storage().resize_(1 << 12)
    with pytest.raises(spaces.LayoutError, match=f"'{name}'"):
        pulls_as(space, tensors)
