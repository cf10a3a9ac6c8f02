import itertools
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import spaces
from benchmarks.harness import reset_peak_mib, resident_mib
from spaces.pulling import comparison
from spaces_core import faults
from spaces_core.dtypes import ITEMSIZE, VALUE
from tests import interrupts
from tests.data import arange


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(comparison, "BLOCK_ELEMENTS", 5)


@settings(max_examples=60)
@given(st.lists(st.integers(1, 5), max_size=3), st.integers(0, 1000))
def test_agrees_with_torch_across_blocks(small_blocks, shape, seed):
    torch.manual_seed(seed)
    a = torch.randn(shape, dtype=torch.float64)
    b = torch.where(torch.rand(shape) < 0.3, torch.randn(shape, dtype=torch.float64), a)
    found, where = spaces.compare(a, b), (a != b).nonzero().tolist()
    assert bool(found) == found.equal == found.identical == (not where)
    assert (found.numel, found.differing) == (a.numel(), len(where))
    assert found.first_index == (tuple(where[0]) if where else None)
    assert (found.min_error, found.max_error) == ((a - b).min(), (a - b).max())
    assert found.norm == pytest.approx(float((a - b).norm()))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("name", sorted(ITEMSIZE.keys() - {VALUE}))
def test_finds_one_changed_bit_in_every_dtype(name):
    raw = torch.zeros(3, ITEMSIZE[name], dtype=torch.uint8)
    other = raw.clone()
    other[1, 0] = 1
    a, b = raw.view(getattr(torch, name)), other.view(getattr(torch, name))
    assert spaces.compare(a, a.clone()).identical
    found = spaces.compare(a, b)
    assert (found.equal, found.differing, found.first_index) == (False, 1, (1, 0))
    assert found.norm > 0


@pytest.mark.parametrize(
    ("a", "b", "error"),
    [
        (torch.tensor([2**62 + 1]), torch.tensor([2**62]), 1),
        (torch.tensor([2**62 + 1]), torch.tensor([2.0**62]), 1),
        (torch.tensor([-(2**63)]), torch.tensor([2**63 - 1]), -(2.0**64)),
        (torch.tensor([2**64 - 1], dtype=torch.uint64), torch.tensor([-1]), 2.0**64),
        (torch.tensor([0], dtype=torch.uint8), torch.tensor([255], dtype=torch.uint8), -255),
        (torch.tensor([1e200], dtype=torch.float64), torch.zeros(1), 1e200),
        (torch.tensor([3 + 4j]), torch.zeros(1), 5),
        (torch.tensor([math.inf]), torch.tensor([-math.inf]), math.inf),
    ],
)
def test_errors_neither_wrap_nor_round_away(a, b, error):
    found = spaces.compare(a, b)
    assert (found.min_error, found.max_error, found.norm) == (error, error, abs(error))


def test_equal_values_need_not_be_identical():
    special = torch.tensor([math.nan, math.inf, 0.0])
    assert str(spaces.compare(special, special.clone())) == "identical"
    for other in (special.bfloat16(), torch.tensor([math.nan, math.inf, -0.0])):
        assert str(spaces.compare(special, other)) == "equal in value"
    assert spaces.compare(torch.tensor([4097, -1]), torch.tensor([4097.0, -1.0])).equal
    assert spaces.compare(torch.tensor([1 + 2j]).conj(), torch.tensor([1 - 2j])).identical
    assert spaces.compare(torch.zeros(0, 3), torch.zeros(0, 3)).identical


@pytest.mark.parametrize("at", [0, 19])
def test_a_nan_on_one_side_shows_in_every_figure(small_blocks, at):
    a = arange(20) + 1
    a[at] = math.nan
    found = spaces.compare(a, arange(20))
    assert found.differing == 20
    assert all(map(math.isnan, (found.min_error, found.max_error, found.norm)))


def test_refuses_other_shapes_and_other_things():
    with pytest.raises(spaces.LayoutError, match=r"\[2, 3\] and \[3, 2\]"):
        spaces.compare(arange(2, 3), arange(3, 2))
    with pytest.raises(spaces.SpacesError, match="second argument"):
        spaces.compare(arange(2), [0, 1])


def test_views_of_sharded_tensors(lab, small_blocks):
    space, others = lab.space(2)
    space.register_shard("x", (4, 6), (0, 0), (2, 6), arange(4, 6)[:2])
    others.run(lambda me: me.space.register_shard("x", (4, 6), (2, 0), (2, 6), arange(4, 6)[2:]))
    view, changed = space.get_tensor("x"), arange(4, 6)
    changed[3, 2] += 2
    assert spaces.compare(view.T, arange(4, 6).T).identical
    assert str(spaces.compare(changed, view)) == (
        "1 of 24 elements differ, first at [3, 2]; errors from 0 to 2, norm 2"
    )
    assert spaces.compare(view[:2], view[2:]).max_error == -12


def test_a_snapshot_compares_with_a_later_live_version(space, small_blocks):
    space.register("x", x := arange(12))
    space.snapshot({"x": x}, prefix="old.")
    with space.update():
        x += 1
    found = spaces.compare(space.get_tensor("x"), space.get_tensor("old.x"), timeout=5)
    assert (found.min_error, found.max_error) == (1, 1)


def test_sees_one_version_while_the_owner_updates(lab, small_blocks):
    def train(me):
        me.space.register("x", x := torch.zeros(100))
        me.space.register("y", y := torch.zeros(100))

        def steps():
            while True:
                with me.space.update():
                    x.add_(1)
                    y.add_(1)
                threading.Event().wait(0.001)

        threading.Thread(target=steps, daemon=True).start()

    space, others = lab.space(2)
    others.run(train)
    for _ in range(3):
        found = spaces.compare(space.get_tensor("x"), torch.zeros(100))
        assert found.min_error == found.max_error
        assert spaces.compare(space.get_tensor("x"), space.get_tensor("y")).identical


def test_a_nan_in_one_part_does_not_hide_the_other():
    a, b = (torch.tensor([complex("nan+1j"), complex(f"nan+{n}j")]) for n in (1, 3))
    found = spaces.compare(a, b)
    assert (found.differing, found.first_index, found.max_error) == (1, (1,), 2)


def test_memory_stays_bounded(lab):
    def peak_mib(me):
        me.space.register("x", torch.ones(1 << 10).expand(1 << 16, -1))
        other = torch.ones(1 << 16, 1)
        other[-1] = 0
        before = reset_peak_mib()
        found = spaces.compare(me.space.get_tensor("x"), other.expand(-1, 1 << 10))
        return found.first_index, resident_mib("VmHWM") - before

    [(index, mib)] = lab.job(1).run(peak_mib)
    assert index == ((1 << 16) - 1, 0)
    assert mib < 100, "each side has 256 MiB"


@pytest.mark.slow
def test_an_interrupt_at_any_point_leaves_no_pin(space, small_blocks):
    space.register("x", arange(6))
    view, other, kept, held = space.get_tensor("x"), arange(6), [], []

    def update():
        with space.update():
            pass

    def compare():
        attempts = itertools.count()

        def overtake(_):
            """An update before the second block makes it start over, with a pin."""
            if next(attempts) == 1:
                updater.submit(update).result()

        with faults.inject("read.attempt", overtake):
            try:
                spaces.compare(view, other, timeout=5)
            except KeyboardInterrupt as error:
                # A notebook keeps the last traceback, and so all that its frames refer to.
                kept.append(error)
                raise

    with ThreadPoolExecutor(1) as updater:
        for place in interrupts.everywhere(compare):
            with faults.inject("update.held", partial(held.append, place)):
                update()
            assert held == []
            kept.clear()
