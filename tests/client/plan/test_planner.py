"""The planner, with no socket: its copies are carried out on NumPy arrays."""

from collections import Counter
from math import prod

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spaces_client.locate.coverage import held_elements
from spaces_client.plan.planner import Holders, Replica, ReplicaSelector, plan_part
from spaces_client.plan.views import NO_AXIS, View
from spaces_core.boxes import Box
from spaces_core.manifest import Piece, TensorInfo
from tests import strategies


def slices(box):
    return (*(slice(start, start + length) for start, length in zip(*box)), ...)


@st.composite
def scenes(draw):
    """A tensor's shape, an index into it, and some boxes of a few tilings, each on its own rank."""
    shape = draw(strategies.shapes)
    tilings = st.lists(strategies.tilings((0,) * len(shape), shape), min_size=1, max_size=3)
    boxes = [Box(*box) for tiling in draw(tilings) for box in tiling]
    if draw(st.booleans()):
        boxes = [box for box in boxes if draw(st.booleans())]
    return shape, draw(strategies.keys(shape)), draw(st.permutations(boxes))


def holders_of(info, boxes):
    return Holders.of(Replica(rank, Piece(rank, info, box)) for rank, box in enumerate(boxes))


def fetch(copy, whole):
    """The copy's values, shaped as its box in the view."""
    _, start, step, length = copy.region
    held = whole[slices(copy.piece.box)]
    values = held[tuple(slice(a, a + (n - 1) * s + 1, s) for a, s, n in zip(start, step, length))]
    assert np.shape(values) == length
    order = sorted(range(len(length)), key=lambda dim: (copy.axes[dim] == NO_AXIS, copy.axes[dim]))
    return np.transpose(values, order).reshape(copy.box_in_view().length)


@given(scenes(), st.data())
def test_each_element_comes_once_from_its_nearest_holder_or_is_reported_missing(scene, data):
    shape, key, boxes = scene
    info, whole = TensorInfo("t", shape, "int64"), np.arange(prod(shape)).reshape(shape)
    distances = [data.draw(st.integers(0, 2)) for _ in boxes]
    nearest = np.full(shape, np.inf)
    for box, distance in zip(boxes, distances):
        nearest[slices(box)] = np.minimum(nearest[slices(box)], distance)
    view = View.whole(info).subscript(key)
    order = data.draw(st.permutations(range(len(view.shape))))
    view, expected = view.permute(order), np.transpose(whole[key], order)

    selector = ReplicaSelector(
        lambda replica: distances[replica.rank], data.draw(st.integers(0, 2**32))
    )
    writes, missing = np.zeros(view.shape, int), np.zeros(shape, bool)
    for part in view.parts:
        copies, holes = plan_part(part, holders_of(info, boxes), selector)
        for copy in copies:
            values, place = fetch(copy, whole), slices(copy.box_in_view())
            assert np.array_equal(values, expected[place])
            assert np.all(nearest.flat[values] == distances[copy.rank])
            writes[place] += 1
        for hole in holes:
            missing[slices(hole)] = True
    assert np.array_equal(writes, np.isfinite(nearest.flat[expected]))
    assert np.array_equal(missing.flat[expected], writes == 0)


@given(scenes())
def test_held_elements_counts_each_ranks_share_of_the_view(scene):
    shape, key, boxes = scene
    info, counted = TensorInfo("t", shape, "int64"), Counter()
    for part in View.whole(info).subscript(key).parts:
        counted += held_elements(part, holders_of(info, boxes))
    for rank, box in enumerate(boxes):
        mask = np.zeros(shape, int)
        mask[slices(box)] = 1
        assert counted[rank] == mask[key].sum()


@pytest.mark.parametrize(
    ("boxes", "holes"),
    [
        ([((0, 0), (2, 2)), ((0, 2), (2, 2)), ((2, 0), (2, 2)), ((2, 2), (2, 2))], []),
        ([((0, 0), (2, 2)), ((2, 2), (2, 2))], ["[2:4, 0:2]", "[0:2, 2:4]"]),
        # Inside the view, the last two are the same box.
        ([((0, 0), (2, 2)), ((0, 2), (2, 2)), ((2, 2), (2, 2)), ((2, 2), (3, 2))], ["[2:4, 0:2]"]),
    ],
)
def test_boxes_that_only_resemble_a_grid_leave_holes(boxes, holes):
    info = TensorInfo("t", (5, 4), "int64")
    (part,) = View.whole(info).take(0, 0, 4).parts
    _, found = plan_part(
        part, holders_of(info, [Box(*b) for b in boxes]), ReplicaSelector(lambda _: 0, 0)
    )
    assert list(map(str, found)) == holes


def read(size, ranks, selector):
    """The rank that supplies a tensor which all these ranks hold."""
    info = TensorInfo("t", (size,), "uint8")
    holders = Holders.of(Replica(rank, Piece(0, info, Box.whole(info.shape))) for rank in ranks)
    (copy,), _ = plan_part(View.whole(info).parts[0], holders, selector)
    return copy.rank


@given(st.lists(st.integers(1, 1000), min_size=1), st.integers(1, 9), st.integers(0, 2**32))
def test_one_plan_loads_equal_replicas_to_within_one_tensor(sizes, replicas, seed):
    selector, loads = ReplicaSelector(lambda _: 0, seed), [0] * replicas
    for size in sizes:
        loads[read(size, range(replicas), selector)] += size
    assert max(loads) - min(loads) <= max(sizes)


@given(st.integers(0, 2**32))
def test_a_sole_holder_is_spared_what_others_can_supply(seed):
    selector = ReplicaSelector(lambda _: 0, seed)
    assert [read(10, [1], selector), read(5, [1, 2], selector), read(4, [1, 2], selector)] == [
        1,
        2,
        2,
    ]


@pytest.mark.parametrize("stride", [1, 2, 4, 8, 16])
@pytest.mark.parametrize("replicas", [2, 3, 4, 8, 16])
def test_readers_spread_evenly_whatever_the_stride_of_their_ranks(stride, replicas):
    readers = range(5, 5 + 16 * replicas * stride, stride)
    chosen = Counter(
        read(1, range(replicas), ReplicaSelector(lambda _: 0, rank)) for rank in readers
    )
    assert len(chosen) == replicas and max(chosen.values()) <= 20
