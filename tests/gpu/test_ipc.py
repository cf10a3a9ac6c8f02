"""Device memory on the mapped route. test_mapped.py has all that host memory shares with it."""

import multiprocessing
import threading
import time

import pytest
import torch

import spaces
from spaces_client.routes.storage_checks import StorageChecks
from spaces_core.device import cuda
from tests.data import arange
from tests.gpu import needs_gpu
from tests.gpu.kernels import Stall, before_next_copy
from tests.ranks import Job

pytestmark = needs_gpu

SIZE = 4 << 20
_IPC = {"SPACES_CUDA_IPC": "1"}


def _pair(lab, owner=None, reader=None):
    environments = (_IPC | (more or {}) for more in (owner, reader))
    return lab.open(Job(lab.process(**environment) for environment in environments))


def _values(shift=0):
    return arange(SIZE, dtype=torch.int32).cuda() + shift


def _pull(me, name="w", shift=0):
    report = me.space.pull(target := {name: torch.zeros_like(_values())}, timeout=20)
    assert torch.equal(target[name], _values(shift))
    return list(report.bytes_by_route)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_snapshots_are_mapped_wherever_they_lie(lab, device):
    owner, reader = _pair(lab)
    for shift in range(4):
        owner.run(lambda me, n: me.space.snapshot({"w": _values(n)}, device=device), shift)
        assert reader.run(_pull, "w", shift) == ["mapped"]


@pytest.mark.parametrize("setting", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_memory_that_cannot_be_exported_is_streamed_and_its_snapshot_mapped(
    lab, monkeypatch, setting
):
    def publish(me):
        me.space.register("w", _values())
        me.space.snapshot({"frozen": _values()}, device="cuda")

    monkeypatch.setenv("SPACES_CUDA_IPC", "1")
    reader = lab.process()
    # torch chooses its allocator as it is imported.
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", setting)
    owner, _ = lab.open(Job([lab.process(multiprocessing.get_context("spawn")), reader]))
    owner.run(publish)
    assert reader.run(_pull) == ["stream"]
    assert reader.run(_pull, "frozen") == ["mapped"]


@pytest.mark.parametrize("side", ["owner", "reader"])
def test_both_sides_must_opt_in(lab, side):
    owner, reader = _pair(lab, **{side: {"SPACES_CUDA_IPC": "0"}})
    owner.run(lambda me: me.space.register("w", _values()))
    assert reader.run(_pull) == ["stream"]


def test_a_read_into_the_host_makes_no_context(lab):
    def read(me):
        return me.space.get_tensor("w")[:3].local_copy().tolist(), torch.cuda.is_initialized()

    owner, reader = _pair(lab)
    owner.run(lambda me: me.space.register("w", _values()))
    assert reader.run(read) == ([0, 1, 2], False)


def test_an_idle_reader_lets_go_of_withdrawn_memory(lab):
    def withdraw(me):
        me.space.unregister("w")
        while torch.cuda.memory_allocated():
            time.sleep(0.01)

    owner, reader = _pair(lab)
    owner.run(lambda me: me.space.register("w", _values()))
    assert reader.run(_pull) == ["mapped"]
    owner.run(withdraw)


def test_an_owners_death_is_an_error_and_the_readers_gpu_works_on(lab):
    owner, reader = _pair(lab)
    owner.run(lambda me: me.space.register("w", _values()))
    reader.run(_pull)
    owner.kill()
    with pytest.raises(spaces.PeerUnavailableError):
        reader.run(_pull)
    assert reader.run(lambda me: _values()[:3].tolist()) == [0, 1, 2]


def test_storages_that_only_seem_to_have_moved_fail_no_read(lab):
    """They seem so in an owner that is dying, whose error must be that it is unavailable."""
    owner, reader = _pair(lab)
    owner.run(lambda me: me.space.register("w", _values()))
    reader.run(lambda me: setattr(StorageChecks, "moved", lambda *_: 0))
    assert reader.run(_pull) == ["mapped"]


@pytest.mark.parametrize("closing", ["owner", "reader"])
def test_a_snapshot_is_freed_only_after_a_reader_has_stopped_copying_from_it(lab, closing):
    def publish(me):
        me.freed, free = threading.Event(), cuda.free
        cuda.free = lambda address: (free(address), me.freed.set())
        me.space.snapshot({"w": _values()}, device="cuda")
        return me.space.address, me.space.token

    def start_late_copy(me, access):
        me.space, reached = spaces.connect(*access), threading.Event()
        assert _pull(me) == ["mapped"]
        target = {"w": _values()}
        with before_next_copy(lambda: (setattr(me, "stall", Stall()), reached.set())):
            me.pull = me.space.pull_async(target, timeout=2)
            assert reached.wait(20)

    def finish(me):
        me.stall.release()
        me.pull.exception()
        torch.cuda.synchronize()
        return _values()[:3].tolist()

    (owner,), reader = lab.open(Job([lab.process(**_IPC)])), lab.process(**_IPC)
    reader.run(start_late_copy, owner.run(publish))
    if closing == "reader":
        reader.run(lambda me: me.space.close())
    owner.run(lambda me: me.space.close() if closing == "owner" else me.space.unregister("w"))
    assert not owner.run(lambda me: me.freed.wait(0.3))
    assert reader.run(finish) == [0, 1, 2]
    assert owner.run(lambda me: me.freed.wait(20))


def test_staging_is_bounded_whatever_the_size(lab):
    def read(me):
        out = torch.zeros(1 << 14, 1 << 14, dtype=torch.bfloat16, device="cuda").T
        me.space.get_tensor("w").local_copy(out, dtype=out.dtype)
        return torch.cuda.max_memory_reserved() - out.nbytes, out.min().item(), out.max().item()

    owner, reader = _pair(lab, reader={"SPACES_CUDA_IPC": "0"})
    owner.run(lambda me: me.space.register("w", torch.ones(1 << 14, 1 << 14, device="cuda").T))
    extra, *values = reader.run(read)
    assert values == [1, 1] and extra <= 64 << 20
    assert owner.run(lambda me: torch.cuda.max_memory_reserved() - (1 << 30)) <= 64 << 20
