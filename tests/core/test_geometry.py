"""Boxes, strided bytes and I/O vectors, against brute force."""

from itertools import product
from math import prod
from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

from spaces_core.geometry.arrays import batches, expand, ints
from spaces_core.geometry.boxes import Box, carve, cover, linear_boxes, row_major
from spaces_core.geometry.strided import Strided, blocks
from spaces_core.host.iovec import StepCache, Vectors

sizes = st.lists(st.integers(1, 5), max_size=4).map(tuple)


def cells(box):
    return list(product(*(range(a, a + n) for a, n in zip(box.offset, box.length))))


def boxes(ndim):
    numbers = st.tuples(*[st.integers(0, 4)] * ndim)
    return st.builds(Box, numbers, numbers)


@given(sizes, st.data())
def test_a_linear_range_is_a_few_boxes_in_order(shape, data):
    start = data.draw(st.integers(0, prod(shape)))
    stop = data.draw(st.integers(start, prod(shape)))
    found = list(linear_boxes(shape, start, stop))
    assert [cell for box in found for cell in cells(box)] == cells(Box.whole(shape))[start:stop]
    assert len(found) <= max(1, 2 * len(shape) - 1)


@given(st.integers(0, 3).flatmap(lambda ndim: st.tuples(boxes(ndim), boxes(ndim))))
def test_carving_partitions_a_box(pair):
    box, cutter = pair
    inside, outside = ([cell for b in side for cell in cells(b)] for side in carve([box], cutter))
    assert sorted(inside) == sorted(set(cells(box)) & set(cells(cutter)))
    assert sorted(outside) == sorted(set(cells(box)) - set(cells(cutter)))


@given(sizes, st.data())
def test_runs_name_exactly_the_bytes_of_the_elements(shape, data):
    strides = tuple(2 * data.draw(st.integers(0, 12)) for _ in shape)
    layout = Strided(10, shape, data.draw(st.sampled_from([strides, row_major(shape, 2)])), 2)
    expected = [
        10 + sum(i * s for i, s in zip(cell, layout.strides)) + byte
        for cell in cells(Box.whole(shape))
        for byte in range(2)
    ]
    runs = layout.runs()
    assert [start + byte for start in runs.starts() for byte in range(runs.size)] == expected
    spans = layout.runs(gap=6)
    covered = {start + byte for start in spans.starts() for byte in range(spans.size)}
    assert covered >= set(expected)
    assert (min(covered), max(covered)) == (min(expected), max(expected))


@given(sizes, st.integers(1, 30))
def test_blocks_fit_and_keep_row_major_order(shape, limit):
    found = list(blocks(shape, lambda box: box.volume <= limit))
    assert all(box.volume <= limit for box in found)
    assert [cell for box in found for cell in cells(box)] == cells(Box.whole(shape))


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.data())
def test_a_partial_transfer_resumes_at_the_next_byte(lengths, data):
    def addresses(vectors):
        return [start + byte for start, size in vectors.array.tolist() for byte in range(size)]

    vectors = Vectors.of([100 * index for index in range(len(lengths))], lengths)
    done = data.draw(st.integers(0, sum(lengths) - 1))
    assert addresses(vectors.after(done)) == addresses(vectors)[done:]


@given(st.lists(st.integers(0, 3), min_size=1), st.data())
def test_expanding_gives_each_item_the_members_of_its_kind(counts, data):
    which = data.draw(st.lists(st.integers(0, len(counts) - 1)))
    expected = [
        (item, sum(counts[:kind]) + n)
        for item, kind in enumerate(which)
        for n in range(counts[kind])
    ]
    assert list(zip(*expand(counts, ints(which)))) == expected


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1))
def test_batches_are_as_long_as_both_limits_allow(rows):
    costs, limits = ints(rows), (7, 12)
    found = list(batches(costs, limits))
    assert [at for some in found for at in range(len(rows))[some]] == list(range(len(rows)))
    for some in found:
        assert (costs[some].sum(0) <= limits).all() or some.stop - some.start == 1
        assert some.stop == len(rows) or (costs[some.start : some.stop + 1].sum(0) > limits).any()


def test_only_short_programs_are_kept():
    for length, vectors, times_made in (3, 1024, 1), (4, 1024, 2), (100, 1, 1), (3000, 1, 2):
        made, steps = [], [(step, vectors) for step in range(length)]
        program = StepCache(lambda made=made, steps=steps: made.append(1) or steps, keep=3)
        assert list(program) == list(program) == list(range(length))
        assert len(made) == times_made


@given(st.integers(1, 3).flatmap(lambda ndim: st.lists(boxes(ndim), min_size=1, max_size=12)))
def test_a_cover_gives_each_element_to_the_first_box_that_has_it(held):
    wanted = Box.whole((7,) * len(held[0].offset))
    with patch("spaces_core.geometry.boxes._FEW", 0):
        parts, holes = cover(wanted, held)
    first = {cell: at for at, box in reversed(list(enumerate(held))) for cell in cells(box)}
    found = [(cell, at) for at, box in (*parts, *((-1, h) for h in holes)) for cell in cells(box)]
    assert sorted(found) == [(cell, first.get(cell, -1)) for cell in cells(wanted)]
