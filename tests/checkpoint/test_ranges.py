"""A load reads about what it needs, in little memory, and checks all of it."""

import os
import threading
import time
import zlib

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import spaces
from benchmarks.harness import reset_peak_mib, resident_mib
from spaces.adapters.shards import BoxShard, FlatBox
from spaces.adapters.windows import WindowedTensor
from spaces.sources import checksums, ranges
from spaces_core.faults import inject
from spaces_core.geometry.boxes import Box, row_major
from spaces_core.geometry.strided import blocks
from spaces_core.host.tensors import part_of
from tests.data import arange, same_bits
from tests.gpu import DEVICES, needs_gpu

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

SAVERS = {
    "ours": spaces.save,
    "stock": lambda state, path: dcp.save(state, checkpoint_id=path, no_dist=True),
    "safetensors": lambda state, path: save_file(state, path / "model.safetensors"),
}


def shard(shape, offset, length, **options):
    return BoxShard(shape, Box(offset, length), torch.zeros(length, **options))


def save_in_chunks(state, path):
    whole = Box.whole(tuple(state["x"].shape))
    boxes = blocks(whole.length, lambda box: box.volume <= 10)
    parts = [
        (part_of(state["x"], whole, box).contiguous, [FlatBox(box, 0, row_major(box.length))])
        for box in boxes
    ]
    spaces.save({"x": WindowedTensor(whole.length, state["x"].dtype, parts)}, path)


def save_turned(state, path):
    turned = state["x"].transpose(0, -1).contiguous().transpose(0, -1)
    torch.save({"x": turned}, path / "pytorch_model.bin")


def flip(folder, at):
    (path,) = folder.glob("*.distcp")
    with path.open("r+b") as file:
        file.seek(at)
        byte = file.read(1)[0]
        file.seek(at)
        file.write(bytes([byte ^ 1]))


@given(st.binary(max_size=300), st.integers(1, 40), st.integers(1, 50))
def test_each_blocks_crc_is_that_of_all_bytes_up_to_its_end(data, limit, step):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checksums, "BLOCK_BYTES", limit)
        running = checksums.RunningCrc(len(data))
    for at in range(0, len(data), step):
        running.update(memoryview(data)[at : at + step])
    crcs = checksums.unpack(running.earlier(), running.crc)
    block = checksums.block_bytes(len(data), len(crcs))
    assert block <= limit
    assert crcs == tuple(zlib.crc32(data[: block * (n + 1)]) for n in range(len(crcs)))


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=120)
@given(st.data())
def test_any_box_reaches_any_layout_and_dtype(tmp_path_factory, device, data):
    shape = tuple(data.draw(st.lists(st.integers(1, 9), max_size=3)))
    offset = tuple(data.draw(st.integers(0, n - 1)) for n in shape)
    box = Box(offset, tuple(data.draw(st.integers(1, n - o)) for n, o in zip(shape, offset)))
    dtype = data.draw(st.sampled_from([torch.float32, torch.float64]))
    target = torch.zeros(box.length[::-1], dtype=dtype, device=device)
    target = target.permute(list(range(len(shape)))[::-1])
    target = target.contiguous() if data.draw(st.booleans()) else target
    folder, whole = tmp_path_factory.mktemp("boxes"), arange(*shape) + 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checksums, "BLOCK_BYTES", data.draw(st.sampled_from([7, 64, 1 << 18])))
        for name in ("REQUEST_BYTES", "SLAB_BYTES", "_STEP_BYTES", "_GAP_BYTES"):
            patch.setattr(ranges, name, data.draw(st.sampled_from([8, 100, 1 << 20])))
        SAVERS[data.draw(st.sampled_from(list(SAVERS)))]({"x": whole}, folder)
        spaces.load({"x": BoxShard(shape, box, target)}, folder, cast=True)
    assert torch.equal(target.cpu(), part_of(whole, Box.whole(shape), box).to(dtype))


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=150)
@given(st.data())
def test_any_parts_with_any_steps_reach_their_places(tmp_path_factory, device, data):
    shape = tuple(data.draw(st.lists(st.integers(1, 9), min_size=1, max_size=3)))
    folder, whole = tmp_path_factory.mktemp("steps"), arange(*shape) + 1

    def some_of(length):
        start = data.draw(st.integers(0, length - 1))
        stop = data.draw(st.integers(start + 1, length))
        return slice(start, stop, data.draw(st.sampled_from([1, 1, 2, 3])))

    inner = tuple(some_of(n) if data.draw(st.booleans()) else slice(None) for n in shape[1:])
    keys = [(some_of(shape[0]), *inner) for _ in range(data.draw(st.integers(1, 4)))]
    dtype = data.draw(st.sampled_from([torch.float32, torch.float64]))
    expected = torch.cat([whole[key] for key in keys]).to(dtype)
    target = torch.zeros_like(expected, device=device)
    savers = {**SAVERS, "chunks": save_in_chunks, "turned": save_turned}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checksums, "BLOCK_BYTES", data.draw(st.sampled_from([7, 64, 1 << 18])))
        for name in ("REQUEST_BYTES", "SLAB_BYTES", "_STEP_BYTES", "_GAP_BYTES"):
            patch.setattr(ranges, name, data.draw(st.sampled_from([8, 100, 1 << 20])))
        savers[data.draw(st.sampled_from(list(savers)))]({"x": whole}, folder)
        with spaces.open_checkpoint(folder) as saved:
            view = spaces.cat([saved.get_tensor("x")[key] for key in keys])
            spaces.load({"x": target}, saved, mapping={"x": view}, cast=True)
    assert torch.equal(target.cpu(), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", SAVERS)
def test_thousands_of_parts_are_read_once_and_in_few_calls(tmp_path, monkeypatch, kind, dtype):
    def rotated(tensor):
        return tensor.reshape(32, 32, 2, 256).transpose(1, 2).reshape(2048, 256)

    SAVERS[kind]({"x": (whole := arange(2048, 256))}, tmp_path)
    calls, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: calls.append(None) or preadv(*args))
    with spaces.open_checkpoint(tmp_path) as saved:
        view, target = rotated(saved.get_tensor("x")), torch.zeros(2048, 256, dtype=dtype)
        report = spaces.load({"x": target}, saved, mapping={"x": view}, cast=True)
    assert torch.equal(target, rotated(whole).to(dtype))
    assert report.bytes_read < 1.1 * whole.nbytes and len(calls) < 16


@pytest.mark.parametrize("kind", ["ours", "safetensors"])
def test_a_rank_reads_about_its_own_rows(tmp_path, kind):
    SAVERS[kind]({"x": (whole := arange(3000, 1000))}, tmp_path)
    report = spaces.load({"x": (third := shard((3000, 1000), (1000, 0), (1000, 1000)))}, tmp_path)
    assert torch.equal(third.tensor, whole[1000:2000])
    assert third.tensor.nbytes <= report.bytes_read <= 1.2 * third.tensor.nbytes


def test_damage_is_found_by_the_ranks_whose_blocks_it_is_in(tmp_path):
    spaces.save({"x": (whole := arange(1024, 1024))}, tmp_path)
    flip(tmp_path, 3 << 20)
    spaces.load({"x": (first := shard((1024, 1024), (0, 0), (512, 1024)))}, tmp_path)
    assert torch.equal(first.tensor, whole[:512])
    for offset, length in (((512, 0), (512, 1024)), ((0, 5), (1024, 1))):
        with pytest.raises(spaces.CheckpointError, match="checksum of 'x' does not match"):
            spaces.load({"x": shard((1024, 1024), offset, length)}, tmp_path)


def test_a_part_of_a_stock_chunk_is_checked_with_the_rest(tmp_path):
    SAVERS["stock"]({"x": arange(1024, 1024)}, tmp_path)
    flip(tmp_path, 3 << 20)
    with pytest.raises(spaces.CheckpointError, match="checksum of 'x' does not match"):
        spaces.load({"x": shard((1024, 1024), (0, 0), (1, 1024))}, tmp_path)


def test_stock_records_that_are_not_row_major_load_right(tmp_path):
    state = {"turned": arange(40, 40).T, "conj": arange(600, dtype=torch.complex64).mul(1j).conj()}
    state["narrow"] = arange(5000).to(torch.float8_e4m3fn)
    SAVERS["stock"](state, tmp_path)
    spaces.load(loaded := {}, tmp_path)
    assert all(same_bits(loaded[key], tensor) for key, tensor in state.items())


@pytest.mark.parametrize("kind", [*SAVERS, "bin"])
def test_a_large_tensor_is_cast_and_compared_in_little_memory(lab, tmp_path, kind):
    save = SAVERS.get(kind, lambda state, path: torch.save(state, path / "pytorch_model.bin"))
    save({"x": torch.rand(6000, 1) + torch.rand(6000)}, tmp_path)

    def run(me):
        targets = torch.ones(6000, 6000), torch.ones(6000, 6000, dtype=torch.bfloat16).T
        spaces.load({"x": shard((6000, 6000), (0, 0), (1, 1))}, tmp_path)
        before = reset_peak_mib()
        for target in targets:
            spaces.load({"x": target}, tmp_path, cast=True)
        return resident_mib("VmHWM") - before, torch.equal(targets[0].bfloat16(), targets[1])

    extra, is_right = lab.process().run(run)
    assert extra < 64 and is_right


@needs_gpu
def test_staged_slabs_wait_for_a_copy_thread(lab, tmp_path):
    spaces.save({"x": arange(2000, 2000)}, tmp_path)

    def run(me):
        with inject("device.job", lambda: time.sleep(0.005)):
            spaces.load({"x": (target := torch.zeros(2000, 2000, device="cuda").T)}, tmp_path)
        return torch.equal(target.cpu(), arange(2000, 2000))

    assert lab.process().run(run)


def test_nothing_is_written_after_a_load_has_raised(tmp_path, monkeypatch):
    monkeypatch.setattr(ranges, "REQUEST_BYTES", 1 << 18)
    spaces.save({"x": torch.ones(1 << 21)}, tmp_path)
    target, first = torch.zeros(1 << 21), threading.Lock()

    def fail_once():
        if first.acquire(blocking=False):
            time.sleep(0.05)
            raise KeyboardInterrupt
        time.sleep(0.2)

    with inject("load.span", fail_once), pytest.raises(KeyboardInterrupt):
        spaces.load({"x": target}, tmp_path)
    target.zero_()
    time.sleep(0.3)
    assert not target.any()


@needs_gpu
def test_a_slab_for_the_host_and_a_device_waits_for_the_copy_thread(lab, tmp_path):
    spaces.save({"x": arange(2000, 2000)}, tmp_path)

    def run(me):
        state = {"left": torch.zeros(2000, 1000), "right": torch.zeros(2000, 1000, device="cuda")}
        with spaces.open_checkpoint(tmp_path) as saved:
            mapping = dict(zip(state, saved.get_tensor("x").chunk(2, 1)))
            with inject("device.job", lambda: time.sleep(0.005)):
                spaces.load(state, saved, mapping=mapping)
        loaded = torch.cat([half.cpu() for half in state.values()], 1)
        return torch.equal(loaded, arange(2000, 2000))

    assert lab.process().run(run)
