"""Device memory as source and destination. The layouts also run on the CPU, in the same code."""

import pytest
import torch

import spaces
from spaces_core.device.staging import SOCKET_STAGING_BYTES
from tests.data import arange, same_bits
from tests.gpu import DEVICES, needs_gpu
from tests.memory import refuse_kernel_copies
from tests.ranks import Job

# Live host memory is never mapped.
ON_THE_HOST = [("cpu", route) for route in ("local", "stream", "grpc")]
GPU_ROUTES = ["local", "mapped", "stream", "grpc"]


def _sources():
    large = arange(3, SOCKET_STAGING_BYTES // 4 + 1)
    return {
        "large": (large, lambda t: t),
        "columns": (large, lambda t: t[1:, 5::3]),
        "transposed": (arange(5, 7, dtype=torch.bfloat16), lambda t: t.T),
        "conjugate": (arange(4) * (1 + 2j), lambda t: t.conj()),
        "expanded": (arange(1, 3, dtype=torch.int64), lambda t: t.expand(4, 3)),
        "flags": (arange(9) % 2 == 0, lambda t: t[1:]),
        "scalar": (torch.tensor(3.5, dtype=torch.float64), lambda t: t),
    }


def _job(lab, device, route, by_kernel=False):
    """Gives the owner and the reader."""
    job = Job(lab.process(SPACES_CUDA_IPC="1") for _ in range(1 if route == "local" else 2))
    if device == "cpu" and not by_kernel:
        job.run(refuse_kernel_copies)
    # Only a GPU reads a GPU's memory by mapping it.
    lab.open(job, routes=[route, "stream"] if route == "mapped" else [route])
    return job[0], job[-1]


@pytest.mark.parametrize(
    ("device", "route"),
    [*ON_THE_HOST, *(pytest.param("cuda", route, marks=needs_gpu) for route in GPU_ROUTES)],
)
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
        out = torch.zeros(SOCKET_STAGING_BYTES // 4 + 1, 3, dtype=torch.float64, device=device).T
        me.space.get_tensor("large").local_copy(out=out, dtype=torch.float64)
        assert torch.equal(out.cpu(), _sources()["large"][0].double())
        return set(me.space.stats())

    owner, reader = _job(lab, device, route)
    owner.run(publish)
    assert route in (used := reader.run(read)) and used <= {route, "stream"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "route", "by_kernel"),
    [
        *((device, route, False) for device, route in ON_THE_HOST),
        *(("cpu", route, True) for route in ("direct", "stream", "grpc")),
        *(pytest.param("cuda", route, True, marks=needs_gpu) for route in GPU_ROUTES),
    ],
)
def test_many_small_tensors_of_mixed_kinds_are_pulled_twice(lab, device, route, by_kernel):
    """They share staging buffers, so odd lengths put wide dtypes after unaligned ends."""
    dtypes = [torch.uint8, torch.complex128, torch.bfloat16, torch.float8_e4m3fn, torch.float32]

    def noise(index, turn):
        dtype, generator = dtypes[index % 5], torch.Generator().manual_seed(2 * index + turn)
        shape = 1 + index % 3, (1 + index % 700) * dtype.itemsize
        return torch.randint(256, shape, generator=generator, dtype=torch.uint8).view(dtype)

    def view(tensor, index):
        return {0: tensor[:, ::2].T, 1: tensor[:, :5]}.get(index % 7, tensor)

    def publish(me):
        me.held = [noise(i, 0).to("cpu" if i % 97 == 0 else device) for i in range(1500)]
        me.space.register_state_dict({str(i): view(t, i) for i, t in enumerate(me.held)})

    def change(me):
        with me.space.update():
            for index, tensor in enumerate(me.held):
                tensor.view(torch.uint8).copy_(noise(index, 1).view(torch.uint8))

    def pull(me, turn):
        expected = {str(i): view(noise(i, turn), i) for i in range(1500)}
        targets = {
            name: torch.empty_like(tensor, device="cpu" if int(name) % 89 == 0 else device)
            for name, tensor in expected.items()
        }
        me.space.pull(targets)
        return [name for name in expected if not same_bits(targets[name].cpu(), expected[name])]

    owner, reader = _job(lab, device, route, by_kernel)
    owner.run(publish)
    assert reader.run(pull, 0) == []
    owner.run(change)
    assert reader.run(pull, 1) == []


@pytest.mark.parametrize("device", DEVICES)
def test_a_copy_onto_its_own_source_is_refused(lab, device):
    def read(me):
        me.space.register("x", x := arange(9).to(device))
        with pytest.raises(spaces.LayoutError, match="its own source"):
            me.space.get_tensor("x")[:-1].local_copy(out=x[1:])
        return x.tolist()

    assert _job(lab, device, "local")[0].run(read) == list(range(9))


@pytest.mark.parametrize("device", DEVICES)
def test_any_layout_is_snapshotted_saved_and_loaded(lab, tmp_path, device):
    def run(me):
        state = {name: view(base.to(device)) for name, (base, view) in _sources().items()}
        spaces.save(state, tmp_path / "now", me.space)
        spaces.save_async(state, tmp_path / "later", me.space).result()
        me.space.snapshot(state)
        me.space.snapshot(state, "there.", device=device)
        for fill in (
            lambda target: spaces.load(target, tmp_path / "now"),
            lambda target: spaces.load(target, tmp_path / "later"),
            me.space.pull,
            lambda target: me.space.pull(target, prefix="there."),
        ):
            fill(target := {name: torch.zeros_like(t.resolve_conj()) for name, t in state.items()})
            assert all(same_bits(target[name], state[name]) for name in state)

    _job(lab, device, "local")[0].run(run)
