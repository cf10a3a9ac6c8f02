"""Reads and versions follow the job's kernels, and neither side waits for more than it must.

Without a GPU, a `Kernel` stands for work that is still queued.
"""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch

import spaces
from spaces_core.faults import inject
from spaces_core.system import devices
from spaces_core.system.copy_threads import Pipeline
from tests.client.routes import REMOTE_ROUTES
from tests.devices import Kernel, copy_in_the_background, needs_gpu, refuse_kernel_copies
from tests.ranks import Job, inject_for_good

# About a quarter of a second.
_BUSY_CYCLES = 1 << 29


def _values(me, name="w", **options):
    return me.space.get_tensor(name).local_copy(**options).unique().tolist()


def _track(me, device="cpu"):
    me.w = torch.nn.Parameter(torch.zeros(1 << 10, device=device))
    me.w.grad, me.optimizer = torch.zeros_like(me.w), torch.optim.SGD([me.w], lr=1)
    me.space.register("w", me.w)
    me.space.track(me.optimizer)


def _step_with_a_late_kernel(me, value):
    me.kernel = Kernel(lambda: me.w.data.fill_(value))
    me.optimizer.step()
    me.kernel.leave_behind()
    return me.space.version


@pytest.mark.parametrize("route", REMOTE_ROUTES)
def test_a_step_returns_at_once_and_readers_see_it_after_its_kernels(lab, route):
    space, (owner,) = lab.space(2, routes=[route])
    owner.run(_track)
    target = {"w": torch.ones(1 << 10)}
    assert space.pull(target).version == 0
    assert owner.run(_step_with_a_late_kernel, 7) == 1
    with pytest.raises(spaces.VersionConflictError):
        space.pull(target, timeout=0.2)
    pull = space.pull_async(target)
    owner.run(lambda me: me.kernel.finish())
    assert pull.result().version == 1 and target["w"].unique().tolist() == [7]


def test_steps_may_run_ahead_of_the_device(lab):
    def train(me):
        me.kernels = []
        for value in (1, 2, 3):
            _step_with_a_late_kernel(me, value)
            me.kernels.append(me.kernel)
        me.kernels[0].finish()

    space, (owner,) = lab.space(2)
    owner.run(_track)
    owner.run(train)
    pull = space.pull_async(target := {"w": torch.ones(1 << 10)})
    assert not wait([pull], 0.2).done
    owner.run(lambda me: [kernel.finish() for kernel in me.kernels[1:]])
    assert pull.result().version == 3 and target["w"].unique().tolist() == [3]


@pytest.mark.parametrize("call", ["register", "snapshot", "save", "save_async"])
def test_what_is_published_or_saved_follows_the_kernels_that_write_it(space, tmp_path, call):
    state, copy = {"w": torch.zeros(4)}, {"w": torch.zeros(4)}
    calls = {
        "register": lambda: (space.register_state_dict(state), space.pull(copy)),
        "snapshot": lambda: (space.snapshot(state), space.pull(copy)),
        "save": lambda: spaces.save(state, tmp_path, space),
        "save_async": lambda: spaces.save_async(state, tmp_path, space).result(),
    }
    kernel = Kernel(lambda: state["w"].fill_(1))
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(calls[call])
        awaited = kernel.awaited.wait(20)
        kernel.leave_behind()
        kernel.finish()
    done.result()
    if "save" in call:
        spaces.load(copy, tmp_path)
    assert awaited and copy["w"].tolist() == [1] * 4


def test_a_read_follows_the_kernels_that_use_its_target_or_ends_at_its_timeout(space):
    space.register("w", torch.ones(4))
    view, out = space.get_tensor("w"), torch.zeros(4)
    kernel = Kernel(lambda: out.fill_(7))
    try:
        with pytest.raises(spaces.DeviceError, match="cuda:0"):
            view.local_copy(out, timeout=0.1)
        assert not out.any()
        kernel.awaited.clear()
        read = view.to_local_async(out)
        kernel.awaited.wait()
    finally:
        kernel.leave_behind()
        kernel.finish()
    assert read.result().tolist() == [1] * 4


def _stall_the_device(me):
    me.go = threading.Event()
    inject_for_good(me, "device.job", me.go.wait)


@pytest.mark.parametrize("side", [0, 1], ids=["reader", "owner"])
def test_a_stuck_device_ends_a_read_at_its_timeout_and_nothing_is_written_later(lab, side):
    def fail(me):
        me.out = torch.zeros(8, dtype=torch.float64)
        with pytest.raises((spaces.DeviceError, spaces.PeerUnavailableError)):
            me.space.get_tensor("w").local_copy(me.out, dtype=torch.float64, timeout=0.3)

    job = Job(lab.process() for _ in range(2))
    job.run(refuse_kernel_copies)
    job.run(copy_in_the_background)
    reader, owner = lab.open(job, routes=["stream"])
    owner.run(lambda me: me.space.register("w", torch.ones(8, 2)[:, 0]))
    job[side].run(_stall_the_device)
    reader.run(fail)
    job[side].run(lambda me: me.go.set())
    assert reader.run(lambda me: _values(me, dtype=torch.float64)) == [1]
    assert not reader.run(lambda me: me.out.any())


def test_the_next_block_is_received_while_the_device_takes_the_last(lab):
    def read(me):
        queued, add = threading.Semaphore(0), Pipeline.add
        Pipeline.add = lambda *args: (add(*args), queued.release())[0]
        first = [lambda: [queued.acquire() for _ in range(3)]]
        with inject("device.job", lambda: first and first.pop()()):
            return _values(me, dtype=torch.float64)

    job = lab.job(2, routes=["stream"])
    job[0].run(copy_in_the_background)
    job[1].run(lambda me: me.space.register("w", torch.ones(2 << 20)))
    assert job[0].run(read) == [1]


def test_a_wait_for_a_device_has_a_deadline():
    with pytest.raises(spaces.DeviceError, match=r"cuda:1.*0\.01 s"):
        devices.wait([devices.Event(torch.device("cuda", 1), lambda: False)], 0.01)


@pytest.fixture(params=["mapped", "stream"])
def on_gpu(lab, request):
    """An owner whose "w" is tracked, and a reader. Their first read has loaded every kernel."""
    ipc = str(int(request.param == "mapped"))
    owner, reader = lab.open(Job(lab.process(SPACES_CUDA_IPC=ipc) for _ in range(2)))
    owner.run(_track, "cuda")
    owner.run(lambda me: me.optimizer.step() or torch.cuda._sleep(1))
    assert reader.run(_on_gpu) == [0]
    assert reader.run(lambda me: list(me.space.stats())) == [request.param]
    return owner, reader


def _on_gpu(me, name="w"):
    return _values(me, name, device="cuda")


@needs_gpu
def test_a_tracked_step_does_not_wait_for_the_gpu(on_gpu):
    def step(me):
        me.w.grad.fill_(-1)
        torch.cuda._sleep(4 * _BUSY_CYCLES)
        me.optimizer.step()
        return torch.cuda.current_stream().query()

    assert not on_gpu[0].run(step)
    assert on_gpu[1].run(_on_gpu) == [1]


@needs_gpu
@pytest.mark.parametrize("how", ["register", "side stream", "pinned"])
def test_a_read_follows_the_owners_pending_kernels(on_gpu, how):
    def publish(me):
        zeros, ones = torch.zeros(1 << 20, device="cuda"), torch.ones(1 << 20, device="cuda")
        tensor = zeros.cpu().pin_memory() if how == "pinned" else zeros
        if how == "register":
            torch.cuda._sleep(_BUSY_CYCLES)
            me.space.register("x", tensor.copy_(ones))
            return
        me.space.register("x", tensor)
        with me.space.update(), torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(_BUSY_CYCLES)
            tensor.copy_(ones, non_blocking=True)
        me.ones = ones

    on_gpu[0].run(publish)
    assert on_gpu[1].run(_on_gpu, "x") == [1]


@needs_gpu
@pytest.mark.parametrize("background", [False, True])
def test_a_write_follows_the_readers_pending_kernels(on_gpu, background):
    def read(me):
        view, out = me.space.get_tensor("w"), torch.empty(1 << 10, device="cuda")
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(_BUSY_CYCLES)
            out.fill_(7)
            view.to_local_async(out).result() if background else view.local_copy(out)
        torch.cuda.synchronize()
        return out.unique().tolist()

    assert on_gpu[1].run(read) == [0]


@needs_gpu
def test_no_read_waits_for_a_blocked_stream_of_the_job(on_gpu):
    def block(me):
        me.stream = torch.cuda.Stream()
        with torch.cuda.stream(me.stream):
            torch.cuda._sleep(120 * _BUSY_CYCLES)
        return me.space.address, me.space.token

    def read(me, access):
        # More than the 32 streams that torch hands out in turn.
        for _ in range(33):
            with spaces.connect(*access) as reader:
                assert not reader.get_tensor("w").local_copy().any()

    on_gpu[1].run(read, on_gpu[0].run(block))
    assert not on_gpu[0].run(lambda me: me.stream.query())


@needs_gpu
def test_a_read_and_the_owners_graph_capture_both_succeed(on_gpu):
    def begin(me):
        me.graph, me.x = torch.cuda.CUDAGraph(), torch.zeros(4, device="cuda")
        me.capture = torch.cuda.graph(me.graph)
        me.capture.__enter__()
        me.x += 1

    def end(me):
        me.capture.__exit__(None, None, None)
        me.graph.replay()
        return me.x.tolist()

    on_gpu[0].run(begin)
    assert on_gpu[1].run(_on_gpu) == on_gpu[1].run(_values) == [0]
    assert on_gpu[0].run(end) == [1] * 4


@needs_gpu
def test_a_captured_step_warns_and_its_replay_is_published_by_update(on_gpu):
    def train(me):
        me.w.grad.fill_(-1)
        graph = torch.cuda.CUDAGraph()
        with pytest.warns(UserWarning, match="replay"), torch.cuda.graph(graph):
            me.optimizer.step()
        with me.space.update():
            graph.replay()

    on_gpu[0].run(train)
    assert on_gpu[1].run(_on_gpu) == [1]
