"""Device memory as source and destination. The layouts also run on the CPU, in the same code."""

import pytest
import torch

from spaces_protos.staging import STAGING_BYTES
from tests.data import arange, same_bits
from tests.ranks import Job

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
ROUTES = ["local", "stream", "grpc"]
_BUSY_CYCLES = 1 << 29


def _sources():
    large = arange(3, STAGING_BYTES // 4 + 1)
    return {
        "large": (large, lambda t: t),
        "columns": (large, lambda t: t[1:, 5::3]),
        "transposed": (arange(5, 7, dtype=torch.bfloat16), lambda t: t.T),
        "conjugate": (arange(4) * (1 + 2j), lambda t: t.conj()),
        "expanded": (arange(1, 3, dtype=torch.int64), lambda t: t.expand(4, 3)),
        "flags": (arange(9) % 2 == 0, lambda t: t[1:]),
        "scalar": (torch.tensor(3.5, dtype=torch.float64), lambda t: t),
    }


def _as_on_a_device(me):
    """Where the kernel cannot copy CPU memory, it is packed as device memory is."""
    from spaces_protos import native

    def refuse(*_):
        raise OSError(38, "Function not implemented")

    native.can_read_self, native.read_process = (lambda: False), refuse


def _job(lab, device, route):
    """Gives the owner and the reader."""
    job = Job(lab.process() for _ in range(1 if route == "local" else 2))
    if device == "cpu":
        job.run(_as_on_a_device)
    lab.open(job, routes=[route])
    return job[0], job[-1]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("device", DEVICES)
def test_any_layout_is_read_exactly(lab, device, route):
    def publish(me):
        for name, (base, view) in _sources().items():
            me.space.register(name, view(base.to(device)))

    def read(me):
        for name, (base, view) in _sources().items():
            remote, expected = me.space.get_tensor(name), view(base)
            assert same_bits(remote.local_copy(), expected), name
            there = remote.local_copy(device=device)
            assert there.device.type == device and same_bits(there.cpu(), expected), name
        out = torch.zeros(STAGING_BYTES // 4 + 1, 3, dtype=torch.float64, device=device).T
        me.space.get_tensor("large").local_copy(out=out, dtype=torch.float64)
        assert torch.equal(out.cpu(), _sources()["large"][0].double())
        return set(me.space.stats())

    owner, reader = _job(lab, device, route)
    owner.run(publish)
    assert reader.run(read) == {route}


@needs_gpu
@pytest.mark.parametrize("inside_update", [False, True])
def test_a_read_follows_the_owners_pending_kernels(lab, inside_update):
    def publish(me):
        tensor = torch.zeros(1 << 20, device="cuda")
        torch.cuda.synchronize()
        if inside_update:
            me.space.register("w", tensor)
            with me.space.update(), torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(_BUSY_CYCLES)
                tensor.fill_(1)
        else:
            torch.cuda._sleep(_BUSY_CYCLES)
            me.space.register("w", tensor.fill_(1))

    owner, reader = _job(lab, "cuda", "stream")
    owner.run(publish)
    assert reader.run(lambda me: me.space.get_tensor("w").local_copy().unique().tolist()) == [1]


@needs_gpu
def test_a_write_follows_the_readers_pending_kernels(lab):
    def read(me):
        from spaces_client.targets import staging

        me.space.register("w", torch.ones(1 << 10))
        out = torch.empty(1 << 10, device="cuda")
        torch.cuda._sleep(_BUSY_CYCLES)
        me.space.get_tensor("w").local_copy(out=out.fill_(7))
        return out.unique().tolist(), torch.from_numpy(staging.array).is_pinned()

    assert lab.job(1).run(read) == [([1], True)]


@needs_gpu
def test_a_read_does_not_wait_for_kernels_queued_after_registration(lab):
    def read(me):
        me.space.register("w", torch.ones(1 << 10, device="cuda"))
        view = me.space.get_tensor("w")
        # The first read pins a buffer and loads kernels, which may wait for the whole device.
        view.local_copy()
        torch.cuda._sleep(32 * _BUSY_CYCLES)
        return view.local_copy().unique().tolist(), torch.cuda.current_stream().query()

    assert lab.job(1).run(read) == [([1], False)]
