"""The planner, with no socket: its copies are carried out on NumPy arrays."""

from collections import Counter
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
from tests.client.plan.oracle import slices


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
def test_a_batch_gets_each_element_once_from_one_of_its_nearest_holders(kinds, data):
    distances = data.draw(st.lists(st.integers(0, 2), min_size=4, max_size=4))
    # Each piece, by its layout id: its name, its rank, its geometry and its memory.
    pieces, holders, nearest, wanted = {}, {}, {}, []
    for shape, key, boxes in kinds:
        whole, dims = oracle.arange(shape), st.permutations(range(len(shape)))
        held = [Geometry(shape, "int16", b, strides_for(b.length, data.draw(dims))) for b in boxes]
        memories = [oracle.memory_of(whole[slices(g.box)], g.strides) for g in held]
        sharding = Sharding(map(Replica, range(len(held)), held))
        best = oracle.nearest_holders(shape, boxes, distances * len(boxes))
        for _ in range(data.draw(st.integers(1, 3))):
            name, ids = f"t{len(holders)}", range(len(pieces), len(pieces) + len(held))
            pieces |= {
                ids[rank]: (name, rank, held[rank], memories[rank]) for rank in range(len(ids))
            }
            holders[name], nearest[name] = Holders(name, sharding, ints(ids).tobytes()), best
            index = key if data.draw(st.booleans()) else ...
            view, values = (
                View.whole(TensorInfo(name, shape, "int16")).subscript(index),
                whole[index],
            )
            if view.shape and data.draw(st.booleans()):
                view, values = cat([view, view], 0), np.concatenate([values, values])
            wanted.append((name, view, np.asarray(values)))
    names, views, values = zip(*data.draw(st.permutations(wanted)))
    backwards = data.draw(st.booleans())
    layouts = [
        TargetLayout(strides_for(v.shape, sorted(range(len(v.shape)), reverse=backwards)), 2, True)
        for v in views
    ]

    selector = ReplicaSelector(lambda r: distances[r.rank % 4], data.draw(st.integers(0, 2**32)))
    made, written = plan(views, layouts, holders, selector), [Counter() for _ in views]
    limit = data.draw(st.integers(2, 64))
    tasks = made.copies.divide(data.draw(st.integers(1, 5))) if len(made.copies) else ()
    for step in (s for task in tasks for s in task.steps(lambda p: (p.nbytes,), (limit,))):
        assert step.nbytes <= limit
        for at, (pattern, dest_index) in enumerate(step.listed()):
            name, rank, geometry, memory = pieces[made.layout_ids[step.pieces[at]]]
            assert (name, rank) == (names[dest_index], made.ranks[step.pieces[at]])
            assert step.name(at) == name
            assert offsets(geometry.locate(pattern.region)) == offsets(pattern.source)
            elements = memory[offsets(pattern.source)].tolist()
            assert all(rank in nearest[name][element] for element in elements)
            written[dest_index].update(zip(offsets(pattern.target), elements))
    for name, expected, layout, found in zip(names, values, layouts, written):
        assert found == oracle.deliveries(expected, layout.strides, nearest[name])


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
