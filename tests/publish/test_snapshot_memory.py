"""How much memory snapshots take, and that reusing it changes nothing that was published."""

import threading
from unittest import mock

import pytest
import torch

import spaces
from spaces.space import rank_of
from spaces_core.faults import inject
from tests.events import eventually
from tests.memory import shared_mappings

MIB = 1 << 20


def filled(value, names="abcd"):
    return {name: torch.full((MIB,), value, dtype=torch.int16) for name in names}


def values(space, names="abcd"):
    return [space.get_tensor(name).local_copy().unique().item() for name in names]


def settles_at(*mib):
    """Memory is let go in the background."""
    return eventually(lambda: sorted(size // MIB for size, _ in shared_mappings()) == list(mib))


def in_a_rank(test):
    """In a process of its own, where all shared memory is this space's."""
    return lambda lab: lab.job(1)[0].run(lambda me: test(me.space))


@in_a_rank
def test_snapshots_take_turns_in_two_buffers(space):
    addresses = set()
    for value in range(6):
        space.snapshot(filled(value))
        addresses.add(rank_of(space).server.store.table.pieces("a")[0].address)
        assert values(space) == [value] * 4
    assert len(addresses) == 2 and settles_at(8, 8)


@in_a_rank
def test_what_was_read_does_not_change_with_the_buffer(space):
    space.snapshot(filled(1))
    copy = space.get_tensor("a").local_copy()
    for value in (2, 3):
        space.snapshot(filled(value))
    assert copy.unique().tolist() == [1]


@in_a_rank
def test_two_snapshots_of_one_size_keep_their_own_values(space):
    for value in range(4):
        space.snapshot(filled(value, "ab"))
        space.snapshot(filled(-value, "cd"))
        space.snapshot(filled(-value, "cd"))
        assert values(space) == [value, value, -value, -value]
    assert settles_at(4, 4, 4)


@in_a_rank
def test_a_name_that_is_left_behind_does_not_keep_a_whole_buffer(space):
    space.snapshot(filled(1))
    space.snapshot(filled(2, "abc"))
    assert values(space) == [2, 2, 2, 1] and settles_at(2, 6)
    assert space.pull(filled(0, "d")).version == 0
    for name in "ab":
        space.unregister(name)
    assert values(space, "cd") == [2, 1] and settles_at(2, 2)


def test_an_empty_piece_may_be_left_behind(space):
    space.snapshot(filled(1) | {"empty": torch.empty(0, 3), "tiny": torch.ones(1)})
    space.snapshot(filled(2))
    assert space.get_tensor("empty").local_copy().shape == (0, 3) and values(space, ["tiny"]) == [1]


def test_a_piece_that_is_being_moved_does_not_undo_a_newer_snapshot(space):
    space.snapshot(filled(1, "a") | {"tiny": torch.ones(1)})
    newer = threading.Thread(target=space.snapshot, args=({"tiny": torch.zeros(1)},))
    with inject("snapshot.moving", lambda: newer.ident or (newer.start(), newer.join(0.2))):
        space.unregister("a")
    newer.join()
    assert values(space, ["tiny"]) == [0]


def test_unregister_needs_no_memory(space):
    space.snapshot(filled(1))
    with mock.patch("spaces_core.host.libc.map_pages", side_effect=OSError(12, "no memory")):
        for name in "abc":
            space.unregister(name)
    assert values(space, "d") == [1]


def test_a_snapshot_into_integers_warns(space):
    with pytest.warns(UserWarning, match="fractions"):
        space.snapshot({"w": torch.ones(1)}, dtype=torch.int8)


@in_a_rank
def test_a_snapshot_that_raises_leaves_the_last_one_whole(space):
    for value in (1, 2):
        space.snapshot(filled(value))
    with pytest.raises(spaces.SpacesError):
        space.snapshot(filled(3) | {"e": object()})
    assert values(space) == [2] * 4


@pytest.mark.parametrize(
    ("device", "error"),
    [
        ("gpu", spaces.DeviceError),
        ("meta", spaces.DeviceError),
        ("cuda:99", spaces.DeviceError),
        (None, TypeError),
        (torch.float32, TypeError),
    ],
    ids=str,
)
def test_a_device_that_cannot_hold_a_snapshot_is_refused(space, device, error):
    with pytest.raises(error, match="`device`") as caught:
        space.snapshot(filled(1), device=device)
    assert isinstance(caught.value, spaces.SpacesError) and not space.names()
