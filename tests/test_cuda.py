"""Device memory as source and destination. The layouts also run on the CPU, in the same code."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import spaces
from spaces import collectives
from spaces_core.system.staging import STAGING_BYTES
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
    from spaces_core.system import libc

    def refuse(*_):
        raise OSError(38, "Function not implemented")

    libc.can_read_self, libc.read_process = (lambda: False), refuse


def _job(lab, device, route, by_kernel=False):
    """Gives the owner and the reader."""
    job = Job(lab.process() for _ in range(1 if route == "local" else 2))
    if device == "cpu" and not by_kernel:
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


@pytest.mark.parametrize(
    ("device", "route", "by_kernel"),
    [
        *(("cpu", route, False) for route in ROUTES),
        *(("cpu", route, True) for route in ("direct", "stream", "grpc")),
        *(pytest.param("cuda", route, True, marks=needs_gpu) for route in ROUTES),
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
        from spaces_client.routes.staged import staging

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


def _model(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(700, 901), torch.nn.Linear(901, 3))


def _train_sharded(me, device):
    me.model = _model(0)
    mesh = DeviceMesh.from_group(dist.group.WORLD, device)
    fully_shard(me.model, mesh=mesh)
    me.optimizer = torch.optim.Adam(me.model.parameters())
    me.space = spaces.Spaces()
    me.space.register_module(me.model)
    me.space.track(me.optimizer)
    # Made-up gradients, since ranks that share a GPU cannot use NCCL.
    for parameter in me.model.parameters():
        parameter.grad = parameter.detach() * 2
    me.optimizer.step()
    return {name: p.to_local().detach().cpu() for name, p in me.model.named_parameters()}


@needs_gpu
@pytest.mark.parametrize("policy", ["majority", "in_place"])
def test_a_sharded_model_is_saved_pulled_and_loaded(lab, tmp_path, policy):
    def save(me):
        state = {"model": me.model, "optimizer": me.optimizer}
        spaces.save(state, tmp_path / "now", policy=policy)
        later = spaces.save_async(state, tmp_path / "later", policy=policy)
        with me.space.update(), torch.no_grad():
            for parameter in me.model.parameters():
                parameter.zero_()
        later.result()

    def pull(me):
        copy = _model(1).cuda()
        assert me.space.pull(copy).version == 1
        return copy.cpu().state_dict()

    def load(me, folder):
        copy = _model(1).cuda()
        optimizer = torch.optim.Adam(copy.parameters())
        spaces.load({"model": copy, "optimizer": optimizer}, tmp_path / folder)
        assert all(optimizer.state[p]["exp_avg"].is_cuda for p in copy.parameters())
        return copy.cpu().state_dict()

    job = lab.group(2)
    shards = job.run(_train_sharded, "cuda")
    copies = job.run(pull)
    job.run(save)
    for copy in (*copies, job[0].run(load, "now"), job[0].run(load, "later")):
        for name, tensor in copy.items():
            assert same_bits(tensor, torch.cat([shard[name] for shard in shards])), name


@needs_gpu
def test_collectives_give_what_they_give_on_the_cpu(lab):
    def run(me, device):
        torch.manual_seed(me.rank)
        table = torch.randn(7, 300_000).bfloat16().to(device).requires_grad_()
        rows = collectives.all_to_all(me.space, [table], None).wait()
        sum((part * (rank + 2)).sum() for rank, part in enumerate(rows)).backward()
        calls = collectives.all_gather, collectives.all_reduce, collectives.reduce_scatter
        results = [*rows, table.grad, *(call(me.space, table) for call in calls)]
        assert {result.device.type for result in results} == {device}
        return [result.detach().cpu() for result in results]

    job = lab.job(3)
    for on_gpu, on_cpu in zip(job.run(run, "cuda"), job.run(run, "cpu")):
        assert all(map(same_bits, on_gpu, on_cpu))


@needs_gpu
def test_init_distributed_picks_the_gpu_and_nccl(lab, tmp_path):
    def run(me):
        place = spaces.init_distributed()
        dist.all_reduce(ones := torch.ones(2, device=place.device))
        collectives.barrier()
        spaces.save({"ones": ones}, tmp_path)
        spaces.load(loaded := {"ones": torch.zeros(2)}, tmp_path)
        return str(place.device), "nccl" in place.backend, loaded["ones"].tolist()

    assert lab.process().run(run) == ("cuda:0", True, [1, 1])
