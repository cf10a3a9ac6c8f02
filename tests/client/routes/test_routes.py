"""Which route a read takes, what it costs, and how it falls back."""

import ctypes
import platform
import socket
import struct
from unittest import mock

import pytest
import torch

import spaces
from benchmarks.harness import reset_peak_mib, resident_mib
from spaces import PeerUnavailableError
from spaces_client.routes import lowering
from spaces_client.routes.network.stream import StreamConnections, StreamRoute
from spaces_core.faults import inject
from spaces_core.host.iovec import MAX_GAP
from spaces_server.store.storage_probe import storage_layout
from tests.client.routes import REMOTE_ROUTES, live
from tests.client.routes.steps import steps_of_at_most
from tests.data import arange
from tests.events import after_each_step
from tests.ranks import Job


def forbid_process_vm_readv():
    """A real seccomp filter, as container runtimes install, on all threads of this process."""
    seccomp, readv = {"x86_64": (317, 310), "aarch64": (277, 270)}[platform.machine()]
    load_number, if_equal, give, eperm, allow = 0x20, 0x15, 0x06, 0x50001, 0x7FFF0000
    rules = [
        (load_number, 0, 0, 0),
        (if_equal, 0, 1, readv),
        (give, 0, 0, eperm),
        (give, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    libc = ctypes.CDLL(None)
    assert libc.prctl(38, 1, 0, 0, 0) == 0
    assert libc.syscall(seccomp, 1, 1, struct.pack("HP", len(rules), ctypes.addressof(code))) == 0


def pull_x(space, device="cpu"):
    target = {"x": torch.empty(700, 300, device=device)}
    routes = set(space.pull(target).bytes_by_route)
    assert torch.equal(target["x"].cpu(), arange(700, 600)[:, ::2])
    return routes


def register_x(me, device="cpu"):
    me.space.register("x", arange(700, 600).to(device)[:, ::2])


def misstate(me, field, value):
    """Have the rank's manifests give a wrong way to it. Gives its address."""
    me.fault = inject("server.manifest", lambda manifest: setattr(manifest.access, field, value))
    me.fault.__enter__()
    return me.space.address


def test_torch_keeps_a_storages_pointer_where_the_probe_finds_it():
    assert storage_layout() is not None


def test_the_fastest_open_route_is_chosen(lab, monkeypatch):
    (owner,) = lab.job(1)
    owner.run(register_x)
    address = owner.run(lambda me: me.space.address)
    assert owner.run(lambda me: pull_x(me.space)) == {"local"}
    assert pull_x(lab.keep(spaces.connect(address))) == {"direct"}
    monkeypatch.setenv("SPACES_HOST_ID", "elsewhere")
    assert pull_x(lab.keep(spaces.connect(address, owner.run(lambda me: me.space.token)))) == {
        "stream"
    }


def test_an_owner_opens_only_the_routes_that_it_lists(lab):
    (owner,) = lab.job(1, routes=["grpc"])
    owner.run(register_x)
    address = owner.run(lambda me: me.space.address)
    assert pull_x(lab.keep(spaces.connect(address))) == {"grpc"}
    with pytest.raises(PeerUnavailableError, match="direct: the rank does not offer it"):
        pull_x(lab.keep(spaces.connect(address, routes=["direct"], timeout=1)))


@pytest.mark.parametrize("when", ["from the start", "after a read"])
def test_reads_fall_back_where_the_kernel_refuses(lab, when):
    job = lab.job(2) if when == "after a read" else Job([lab.process(), lab.process()])
    if when == "from the start":
        job.run(lambda me: forbid_process_vm_readv())
        lab.open(job)
    job[0].run(register_x)
    if when == "after a read":
        assert job.run(lambda me: pull_x(me.space)) == [{"local"}, {"direct"}]
        job.run(lambda me: forbid_process_vm_readv())
    assert job.run(lambda me: pull_x(me.space)) == [{"local"}, {"stream"}]


def test_reads_fall_back_when_the_pid_is_another_processs(lab):
    owner, stranger = lab.job(1)[0], lab.job(1)[0]
    owner.run(register_x)

    assert pull_x(lab.keep(spaces.connect(owner.run(misstate, "pid", stranger.pid)))) == {"stream"}


def test_reads_fall_back_when_only_the_grpc_port_is_open(lab):
    (owner,) = lab.job(1)
    owner.run(register_x)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = owner.run(misstate, "stream_port", deaf.getsockname()[1])
        assert pull_x(lab.keep(spaces.connect(address, routes=["stream", "grpc"]))) == {"grpc"}


def test_a_stopped_owner_still_serves_the_direct_route(lab):
    space, (owner,) = lab.space(2)
    owner.run(register_x)
    pull_x(space)
    owner.freeze()
    assert pull_x(space) == {"direct"}
    assert space.get_tensor("x")[1, :2].local_copy().tolist() == [600, 602]


def test_a_reader_prefers_its_own_memory_and_then_its_own_host(lab):
    job = Job(lab.process(SPACES_HOST_ID=host) for host in "abab")
    lab.open(job, host="127.0.0.1")
    job[0].run(lambda me: me.space.register_shard("x", 10, 0, 3, arange(3)))
    job[1].run(lambda me: me.space.register("x", arange(10)))
    job[2].run(lambda me: me.space.register_shard("x", 10, 1, 7, arange(10)[1:8]))

    def read(me):
        me.space.names()
        return me.space.get_tensor("x").local_copy().tolist(), me.space.stats()

    assert job[0].run(read) == (
        list(range(10)),
        {"local": {0: 12}, "direct": {2: 20}, "stream": {1: 8}},
    )


@pytest.mark.parametrize(
    ("route", "device"), live(route for route in REMOTE_ROUTES if route != "nixl")
)
def test_a_warm_read_makes_no_metadata_call(lab, route, device):
    space, (owner,) = lab.space(2, routes=[route])
    owner.run(register_x, device)
    pull_x(space, device)
    view = space.get_tensor("x")[3:]
    with inject("channel.call", lambda method: pytest.fail(f"{method} was called")):
        pull_x(space, device)
        assert (
            space.get_tensor("x")
            .local_copy(device=device)[3:]
            .equal(view.local_copy(device=device))
        )
        assert view[0, 1].local_copy(device=device).item() == 1802


def mixed_model():
    """Tensors that take many trips through a buffer, and some that share one."""
    torch.manual_seed(0)
    shapes = [(1 << 12, 1025), (3,), (), (700, 300), (700, 300), (1 << 12, 1025), (5, 7)]
    return {str(at): torch.rand(shape) for at, shape in enumerate(shapes)}


def publish_mixed_model(me):
    me.space.register_state_dict(mixed_model(), "live.")
    me.space.snapshot(mixed_model(), "frozen.")


@pytest.mark.parametrize("route", ["direct", "stream", "grpc"])
def test_a_warm_pull_with_casts_makes_no_step_again(lab, route):
    space, (owner,) = lab.space(2, routes=[route])
    owner.run(publish_mixed_model)
    expected = {name: tensor.bfloat16() for name, tensor in mixed_model().items()}
    for prefix in "live.", "frozen.":
        target = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
        with steps_of_at_most(1 << 18):
            space.pull(target, prefix, cast=True)
        torch._foreach_zero_(list(target.values()))
        with mock.patch.object(lowering, "_within", side_effect=AssertionError):
            space.pull(target, prefix, cast=True)
        assert all(target[name].equal(expected[name]) for name in expected)


@pytest.mark.parametrize("route", ["stream", "grpc"])
@pytest.mark.parametrize("prefix", ["live.", "frozen."])
def test_a_holder_casts_columns_beside_whole_tensors(lab, route, prefix):
    space, (owner,) = lab.space(2, routes=[route])
    owner.run(publish_mixed_model)
    model = mixed_model()
    keys = {"0": (..., slice(513, None)), "1": ..., "3": (..., slice(1, 200, 3)), "6": (..., 2)}
    views = {name: space.get_tensor(prefix + name)[key] for name, key in keys.items()}
    target = {name: torch.zeros(view.shape, dtype=torch.bfloat16) for name, view in views.items()}
    space.pull(target, mapping=views, cast=True)
    assert all(target[name].equal(model[name][key].bfloat16()) for name, key in keys.items())
    space.verify(target, mapping=views, cast=True)


def small_model(step=0):
    dtypes = torch.float32, torch.bfloat16, torch.int16
    shapes = [(6, 6), (), (1, 5), (3, 4), (7,)] * 4
    return {
        str(at): (arange(*shape) + at + step).to(dtypes[at % 3]) for at, shape in enumerate(shapes)
    }


def snapshot_small_model(me, step):
    me.space.snapshot(small_model(step))


@pytest.mark.parametrize("route", ["mapped", "direct", "stream"])
def test_small_casts_share_a_trip_whatever_their_targets(lab, route):
    space, (owner,) = lab.space(2, routes=[route])
    makers = [
        lambda shape: torch.nn.Parameter(torch.zeros(shape, dtype=torch.float16)),
        lambda shape: torch.zeros(shape[::-1], dtype=torch.float64).t(),
        lambda shape: torch.zeros((*shape, 2), dtype=torch.float8_e4m3fn)[..., 1],
        torch.inference_mode()(lambda shape: torch.zeros(shape, dtype=torch.float32)),
    ]
    target = {name: makers[int(name) % 4](one.shape) for name, one in small_model().items()}
    for step in range(3):
        owner.run(snapshot_small_model, step)
        assert set(space.pull(target, cast=True).bytes_by_route) == {route}
        for name, source in small_model(step).items():
            assert target[name].double().equal(source.to(target[name].dtype).double())


def test_a_new_snapshot_costs_the_stream_route_no_connection(lab):
    """Every task of the first attempt is refused, and the first refusal ends the attempt."""
    space, (owner,) = lab.space(2, routes=["stream"])
    target, tasks = small_model(), 3
    dials = mock.patch.object(
        StreamConnections, "_dial", autospec=True, side_effect=StreamConnections._dial
    )
    # With this tick, no task gives up on a holder that is slow to refuse.
    patience = mock.patch("spaces_client.routes.network.stream._TICK_SECONDS", 5.0)
    with dials as dial, patience, mock.patch.object(StreamRoute, "task_count", lambda *_: tasks):
        for step in range(40):
            owner.run(snapshot_small_model, step)
            space.pull(target)
    assert target["0"].equal(small_model(39)["0"]) and dial.call_count <= tasks


@pytest.mark.parametrize(("route", "device"), live(REMOTE_ROUTES))
@steps_of_at_most(1 << 16)
def test_an_error_between_two_steps_never_passes_for_the_end_of_the_copy(lab, route, device):
    """A group's check may raise this error there. It is an OSError, as the kernel's are."""
    errors = [PeerUnavailableError("the group's store is gone")]

    def fail_once(attempt):
        if errors:
            raise errors.pop()

    space, (owner,) = lab.space(2, routes=[route])
    owner.run(register_x, device)
    with after_each_step(fail_once):
        report = space.pull(target := {"x": torch.zeros(700, 300, device=device)})
    assert torch.equal(target["x"].cpu(), arange(700, 600)[:, ::2])
    assert (report.attempts, list(report.bytes_by_route)) == (2, [route])


@pytest.mark.parametrize("route", ["stream", "grpc"])
def test_a_proxy_is_never_used(lab, route):
    (owner,) = lab.job(1)
    owner.run(register_x)
    address = owner.run(lambda me: me.space.address)
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        names = ("http_proxy", "https_proxy", "grpc_proxy")
        reader = lab.process(**dict.fromkeys(names, url), no_proxy="", no_grpc_proxy="")
        assert reader.run(lambda me: pull_x(spaces.connect(address, routes=[route]))) == {route}
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


def reset_peak(me, device):
    if device == "cuda":
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    me.before = reset_peak_mib()


@pytest.mark.slow
@pytest.mark.parametrize(("route", "device"), live(REMOTE_ROUTES))
def test_extra_memory_does_not_grow_with_the_tensor(lab, route, device):
    job = lab.job(2, routes=[route])
    job[1].run(lambda me: me.space.register("x", torch.ones(1 << 19, 256, device=device)))
    job[0].run(lambda me: setattr(me, "out", torch.zeros(1 << 19, 256, device=device)))
    job.run(reset_peak, device)

    def read(me):
        view = me.space.get_tensor("x")
        view.local_copy(me.out)
        view[:, :128].local_copy(me.out[:, 128:])
        view[:, ::4].local_copy(me.out.view(torch.int32)[:, :64], dtype=torch.int32)

    job[0].run(read)
    reader, owner = job.run(lambda me: resident_mib("VmHWM") - me.before)
    # The owner's own pages count as the reader's too, once it has mapped them.
    assert max(reader - 512 * (route == "mapped"), owner) < 64
    if device == "cuda":
        assert max(job.run(lambda me: torch.cuda.max_memory_reserved() >> 20)) < 512 + 64


@pytest.mark.parametrize("gap", [0, 1, MAX_GAP, MAX_GAP + 1])
def test_neighbours_in_the_owners_memory_arrive_without_the_bytes_between(lab, gap):
    count, size = 1500, 300

    def sources():
        generator = torch.Generator().manual_seed(0)
        rows = torch.randint(1, 256, (count, size + gap), generator=generator, dtype=torch.uint8)
        return {str(index): rows[index * 7 % count, :size] for index in range(count)}

    def pull(me):
        frame = torch.zeros(count, size + 5, dtype=torch.uint8)
        for _ in range(2):
            report = me.space.pull({str(index): frame[index, :size] for index in range(count)})
        assert report.bytes_by_route == {"direct": count * size}
        assert torch.equal(frame[:, :size], torch.stack(list(sources().values())))
        assert not frame[:, size:].any()

    job = lab.job(2)
    job[0].run(lambda me: me.space.register_state_dict(sources()) and None)
    job[1].run(pull)


@pytest.mark.parametrize("freed", [0, 1234, 2499])
def test_one_freed_storage_among_many_is_named(space, freed):
    sources = {f"w{index}": torch.ones(2) for index in range(2500)}
    space.register_state_dict(sources)
    space.pull(targets := {name: torch.zeros(2) for name in sources})
    sources[f"w{freed}"].untyped_storage().resize_(0)
    with pytest.raises(spaces.SpacesError, match=f"'w{freed}'"):
        space.pull(targets)
