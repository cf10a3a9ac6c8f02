"""The planner, with no socket: its copies are carried out on NumPy arrays."""

from collections import Counter
from itertools import count
from math import prod

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spaces_client.directory.coverage import held_elements
from spaces_client.plan.copies import TargetLayout
from spaces_client.plan.planner import plan_copies
from spaces_client.plan.sharding import Holders, Replica, Sharding
from spaces_client.plan.tiling import ReplicaSelector, box_in_view, tile_part
from spaces_client.plan.views import View, cat
from spaces_core.geometry.arrays import ints
from spaces_core.geometry.boxes import Box, row_major
from spaces_core.manifest import Geometry, TensorInfo
from tests import strategies
from tests.client.plan import oracle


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


def sharding_of(info, boxes):
    return Sharding(Replica(rank, Geometry(*info[1:], box)) for rank, box in enumerate(boxes))


def strides_for(shape, order):
    """Of a dense tensor whose dimensions lie in this order."""
    strides = row_major([shape[dim] for dim in order])
    return tuple(strides[order.index(dim)] for dim in range(len(shape)))


def plan(views, layouts, holders, selector):
    def cover(part):
        found = holders[part.info.name]
        return found, tile_part(part, found.sharding, selector)

    return plan_copies(views, layouts, holders.__getitem__, cover, selector)


def offsets(side):
    """Of the elements of one side of a copy, in the order in which they travel."""
    cells = np.indices(side.shape).reshape(len(side.shape), prod(side.shape))
    return ((side.offset + ints(side.strides) @ cells) // side.itemsize).tolist()


@given(st.lists(scenes(), min_size=1, max_size=2), st.data())
def test_a_batch_is_planned_as_the_oracle_plans_each_of_its_tensors(kinds, data):
    distances = data.draw(st.lists(st.integers(0, 2), min_size=4, max_size=4))
    seed, entries = data.draw(st.integers(0, 2**32)), count(1)
    ours, theirs, geometries, views = {}, {}, {}, []
    for shape, key, boxes in kinds:
        dims = st.permutations(range(len(shape)))
        held = [Geometry(shape, "int16", b, strides_for(b.length, data.draw(dims))) for b in boxes]
        sharding = Sharding(map(Replica, range(len(held)), held))
        for _ in range(data.draw(st.integers(1, 3))):
            info = TensorInfo(f"t{len(ours)}", shape, "int16")
            own = {next(entries): geometry for geometry in held}
            geometries |= own
            ours[info.name] = Holders(info.name, sharding, ints(list(own)).tobytes())
            theirs[info.name] = oracle.Holders.of(
                oracle.Replica(rank, oracle.Piece(entry, info, geometry.box))
                for rank, (entry, geometry) in enumerate(own.items())
            )
            view = View.whole(info).subscript(key if data.draw(st.booleans()) else ...)
            views.append(cat([view, view], 0) if view.shape and data.draw(st.booleans()) else view)
    views = data.draw(st.permutations(views))
    backwards = data.draw(st.booleans())
    layouts = [
        TargetLayout(strides_for(v.shape, sorted(range(len(v.shape)), reverse=backwards)), 2, True)
        for v in views
    ]

    def distance(replica):
        return distances[replica.rank % 4]

    expected, selector = Counter(), oracle.ReplicaSelector(distance, seed)
    for slot, (view, layout) in enumerate(zip(views, layouts)):
        for part in view.parts:
            for copy in oracle.plan_part(part, theirs[part.info.name], selector)[0]:
                entry, start, step, length = copy.region
                for cell in np.ndindex(*length):
                    source, place = ints(start) + ints(step) * cell, list(copy.origin)
                    for axis, at in zip(copy.axes, cell):
                        if axis >= 0:
                            place[axis] += at
                    ends = source @ ints(geometries[entry].strides), ints(place) @ layout.strides
                    expected[part.info.name, copy.rank, entry, slot, tuple(map(int, ends))] += 1

    found, made = Counter(), plan(views, layouts, ours, ReplicaSelector(distance, seed))
    limit = data.draw(st.integers(2, 64))
    for task in made.copies.divide(data.draw(st.integers(1, 5))) if len(made.copies) else ():
        for step in task.steps(lambda pattern: (pattern.source.nbytes,), (limit,)):
            assert step.nbytes <= limit
            for at, (piece, slot) in enumerate(zip(step.pieces, step.dest_indices)):
                pattern, entry = step.patterns[step.which[at]], made.entries[piece]
                assert offsets(geometries[entry].locate(pattern.region)) == offsets(pattern.source)
                for ends in zip(offsets(pattern.source), offsets(pattern.target)):
                    found[step.name(at), made.ranks[piece], entry, slot, ends] += 1
    assert found == expected


def test_tensors_that_are_held_and_wanted_alike_are_tiled_once():
    rows = [Box((row, 0), (1, 4)) for row in range(8)]
    sharding = Sharding(
        Replica(r, Geometry((8, 4), "uint8", b, (4, 1))) for r, b in enumerate(rows)
    )
    holders = {str(n): Holders(str(n), sharding, ints([n] * 8).tobytes()) for n in range(100)}
    views = [View.whole(TensorInfo(name, (8, 4), "uint8")) for name in holders]
    copies = plan(views, [TargetLayout((4, 1), 1, True)] * 100, holders, ReplicaSelector()).copies
    assert (len(copies), len(copies.patterns)) == (800, 8)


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
        tiles, holes, _ = tile_part(part, sharding_of(info, boxes), selector)
        for tile in tiles:
            place = slices(box_in_view(part, tile.box))
            for replica in tile.nearest:
                assert np.isin(expected[place], whole[slices(replica.geometry.box)]).all()
                assert np.all(nearest.flat[expected[place]] == distances[replica.rank])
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
        counted += held_elements(part, sharding_of(info, boxes))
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
    found = tile_part(part, sharding_of(info, [Box(*b) for b in boxes])).holes
    assert list(map(str, found)) == holes


def suppliers(tensors, seed):
    """The rank that supplies each tensor of one plan, given its size and the ranks that hold it."""
    views, holders = [], {}
    for name, (size, ranks) in enumerate(tensors):
        geometry = Geometry((size,), "uint8", Box.whole((size,)), (1,))
        sharding = Sharding(Replica(rank, geometry) for rank in ranks)
        holders[str(name)] = Holders(str(name), sharding, bytes(8 * len(ranks)))
        views.append(View.whole(TensorInfo(str(name), (size,), "uint8")))
    layouts = [TargetLayout((1,), 1, True)] * len(views)
    made = plan(views, layouts, holders, ReplicaSelector(seed=seed))
    return made.ranks[made.copies.dest_indices.argsort()].tolist()


@given(st.lists(st.integers(1, 1000), min_size=1), st.integers(1, 9), st.integers(0, 2**32))
def test_one_plan_loads_equal_replicas_to_within_one_tensor(sizes, replicas, seed):
    loads = np.bincount(suppliers([(n, range(replicas)) for n in sizes], seed), sizes, replicas)
    assert max(loads) - min(loads) <= max(sizes)


@given(st.integers(0, 2**32))
def test_a_sole_holder_is_spared_what_others_can_supply(seed):
    assert suppliers([(10, [1]), (5, [1, 2]), (4, [1, 2])], seed) == [1, 2, 2]


@pytest.mark.parametrize("stride", [1, 2, 4, 8, 16])
@pytest.mark.parametrize("replicas", [2, 3, 4, 8, 16])
def test_readers_spread_evenly_whatever_the_stride_of_their_ranks(stride, replicas):
    readers = range(5, 5 + 16 * replicas * stride, stride)
    chosen = Counter(suppliers([(1, range(replicas))], rank)[0] for rank in readers)
    assert len(chosen) == replicas and max(chosen.values()) <= 20
