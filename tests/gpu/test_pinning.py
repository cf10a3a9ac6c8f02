"""The library pins no more host memory than it must, and a forked child gets none of it."""

import os
from pathlib import Path

import pytest
import torch

import spaces
from spaces_core.device import cuda
from tests.data import arange
from tests.events import eventually

pytestmark = pytest.mark.gpu

MIB = 1 << 20
# A snapshot of 64 MiB: eight layers of eight rows, each of 1 MiB.
LAYERS, SHAPE = 8, (8, MIB // 4)


def _count_pins(me):
    """`me.pinned` has the size of each range that is pinned now, and `me.pins` counts the calls."""
    me.pinned, me.pins, pin, unpin = {}, 0, cuda.page_lock, cuda.page_unlock

    def counted_pin(address, nbytes, **options):
        pin(address, nbytes, **options)
        me.pinned[address] = nbytes
        me.pins += 1

    cuda.page_lock, cuda.page_unlock = (
        counted_pin,
        lambda address: (unpin(address), me.pinned.pop(address)),
    )


def _layer(index):
    return arange(*SHAPE) + index


def _read(me, rows, columns=slice(None)):
    """Gives the MiB that are pinned afterwards."""
    views = {str(i): me.space.get_tensor(str(i))[rows, columns] for i in range(LAYERS)}
    target = {name: torch.empty(view.shape, device="cuda") for name, view in views.items()}
    assert list(me.space.pull(target, mapping=views).bytes_by_route) == ["mapped"]
    for name, tensor in target.items():
        assert torch.equal(tensor.cpu(), _layer(int(name))[rows, columns])
    return sum(me.pinned.values()) // MIB


@pytest.fixture
def pair(lab):
    owner, reader = lab.job(2)
    owner.run(lambda me: me.space.snapshot({str(i): _layer(i) for i in range(LAYERS)}))
    reader.run(_count_pins)
    return owner, reader


def test_a_reader_of_an_eighth_pins_an_eighth_once_and_lets_go_with_the_snapshot(pair):
    owner, reader = pair
    assert reader.run(_read, slice(3, 4)) == reader.run(_read, slice(3, 4)) == 8
    assert reader.run(lambda me: me.pins) == LAYERS
    owner.run(lambda me: [me.space.unregister(str(index)) for index in range(LAYERS)])
    assert reader.run(lambda me: eventually(lambda: not me.pinned))


def test_a_whole_snapshot_is_pinned_with_one_call(pair):
    assert pair[1].run(_read, slice(None)) == 64
    assert pair[1].run(lambda me: me.pins) == 1


def test_columns_are_packed_on_the_host_and_pin_nothing(pair):
    assert pair[1].run(_read, slice(None), slice(0, MIB // 32)) == 0


def test_reads_may_overlap_earlier_ones_and_what_stays_pinned_is_bounded(pair):
    for rows in slice(3, 4), slice(2, 6), slice(None), slice(0, 7), slice(1, 8), slice(3, 4):
        pair[1].run(_read, rows)
    assert pair[1].run(lambda me: eventually(lambda: sum(me.pinned.values()) <= 128 * MIB))


def test_a_driver_that_refuses_to_pin_only_slows_the_read(pair):
    def refuse(*_, **__):
        raise cuda.DriverError("cuMemHostRegister_v2 gave CUDA_ERROR_NOT_SUPPORTED")

    pair[1].run(lambda me: setattr(cuda, "page_lock", refuse))
    assert pair[1].run(_read, slice(None)) == 0


def _is_mapped(address):
    ranges = (
        line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines()
    )
    return any(int(start, 16) <= address < int(end, 16) for start, end in ranges)


def test_a_forked_child_gets_no_pinned_memory_and_can_save_on_its_own(lab, tmp_path):
    def child(pinned):
        inherited = any(map(_is_mapped, pinned))
        # Of the parent's size, so that it would take the parent's buffer.
        state = {"w": torch.full((4 * MIB,), 2.0)}
        spaces.save_async(state, tmp_path / "child").result()
        return int(inherited)

    def run(me):
        _count_pins(me)
        state = {"w": torch.ones(4 * MIB, device="cuda")}
        spaces.save_async(state, tmp_path / "parent").result()
        spaces.load(state, tmp_path / "parent")
        assert 16 * MIB in me.pinned.values() and 2 * MIB in me.pinned.values()
        if not (pid := os.fork()):
            status = 2
            try:
                status = child(list(me.pinned))
            finally:
                os._exit(status)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    assert lab.process().run(run) == 0
    spaces.load(loaded := {"w": torch.zeros(4 * MIB)}, tmp_path / "child")
    assert loaded["w"].unique().tolist() == [2]
