"""Reads and versions follow the job's kernels, and neither side waits for more than it must."""

import threading
from concurrent.futures import wait
from contextlib import suppress
from datetime import timedelta

import pytest
import torch
import torch.distributed.checkpoint as dcp

import spaces
from spaces import collectives
from spaces.pulling.checksums import checksums_of
from spaces_core.device.copy_threads import Pipeline, call_on
from spaces_core.device.copying import Copier, download_rows
from spaces_core.device.devices import CallerStreams
from spaces_core.device.staging import SOCKET_STAGING_BYTES
from spaces_server.store import packing
from tests.data import arange, same_bits
from tests.gpu.kernels import Stall, before_next_copy, slow_kernel
from tests.gpu.pairs import pull, track
from tests.ranks import Job, inject_for_good

pytestmark = pytest.mark.gpu


def _late(tensor, value):
    """Fill a tensor by a kernel that has not run yet when this returns."""
    slow_kernel()
    return tensor.fill_(value)


def _zeros(size=1 << 10):
    zeros = torch.empty(size, device="cuda").fill_(0)
    torch.cuda.synchronize()
    return zeros


def _stalled_step(me):
    me.stalls = [*getattr(me, "stalls", ()), Stall()]
    me.optimizer.step()
    return me.space.version


def test_a_step_returns_at_once_and_readers_see_it_after_its_kernels(on_gpu):
    owner, reader = on_gpu
    assert owner.run(_stalled_step) == 1
    with pytest.raises(spaces.VersionConflictError):
        reader.run(lambda me: pull(me, timeout=0.2))
    reader.start(pull)
    owner.run(lambda me: me.stalls[0].release())
    assert reader.result() == (1, 1)


def test_two_optimizers_on_two_streams_make_one_version(lab):
    def run(me):
        model = torch.nn.ParameterList([_zeros(), _zeros()])
        first, second = (torch.optim.SGD([parameter], lr=1) for parameter in model)
        for parameter in model:
            parameter.grad = _zeros() - 1
        me.space.register_module(model)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            slow_kernel()
            first.step()
        second.step()
        return pull(me, "0"), pull(me, "1")

    assert lab.job(1).run(run) == [((1, 1), (1, 1))]


def test_steps_may_run_ahead_of_the_device(on_gpu):
    owner, reader = on_gpu
    assert [owner.run(_stalled_step) for _ in range(3)] == [1, 2, 3]
    owner.run(lambda me: me.stalls[0].release())
    reader.start(pull)
    assert reader.busy(0.2)
    owner.run(lambda me: [stall.release() for stall in me.stalls])
    assert reader.result() == (3, 3)


@pytest.mark.parametrize("how", ["register", "side stream", "pinned"])
def test_a_read_follows_the_owners_pending_kernels(on_gpu, how):
    def publish(me):
        if how == "register":
            me.space.register("x", _late(_zeros(), 1))
            return
        me.ones = _zeros() + 1
        torch.cuda.synchronize()
        me.space.register(
            "x", tensor := _zeros().cpu().pin_memory() if how == "pinned" else _zeros()
        )
        with me.space.update(), torch.cuda.stream(torch.cuda.Stream()):
            slow_kernel()
            tensor.copy_(me.ones, non_blocking=True)
        me.tensor = tensor

    on_gpu[0].run(publish)
    assert on_gpu[1].run(pull, "x")[1:] == (1,)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_snapshot_follows_the_kernels_that_write_its_source(lab, device):
    def run(me):
        me.space.snapshot({"x": _late(_zeros(), 1)}, device=device)
        return pull(me, "x")

    assert lab.job(1).run(run) == [(0, 1)]


def test_a_snapshot_right_after_a_step_has_that_step(lab):
    def run(me):
        track(me)
        slow_kernel()
        me.optimizer.step()
        me.space.snapshot({"frozen": me.w})
        return pull(me, "frozen")

    assert lab.job(1).run(run) == [(1, 1)]


@pytest.mark.parametrize("background", [False, True])
def test_a_save_follows_the_kernels_on_any_stream(lab, tmp_path, background):
    def save(me):
        state = {"w": _zeros()}
        with torch.cuda.stream(torch.cuda.Stream()):
            _late(state["w"], 1)
        spaces.save_async(state, tmp_path).result() if background else spaces.save(state, tmp_path)

    lab.process().run(save)
    spaces.load(loaded := {"w": torch.zeros(1 << 10)}, tmp_path)
    assert loaded["w"].unique().tolist() == [1]


@pytest.mark.parametrize("writer", ["ours", "safetensors", "stock"])
def test_a_load_follows_the_kernels_that_use_its_target(lab, tmp_path, writer):
    def run(me):
        saved = {"w": torch.ones(1 << 10)}
        if writer == "stock":
            dcp.save(saved, checkpoint_id=tmp_path, no_dist=True)
        else:
            spaces.save(saved, tmp_path, format="dcp" if writer == "ours" else writer)
        spaces.load(state := {"w": _late(_zeros(), 7)}, tmp_path)
        return state["w"].unique().tolist()

    assert lab.process().run(run) == [1]


@pytest.mark.parametrize("background", [False, True])
def test_a_read_follows_the_kernels_that_use_its_target(on_gpu, background):
    def read(me):
        view, out = me.space.get_tensor("w"), _zeros()
        with torch.cuda.stream(torch.cuda.Stream()):
            _late(out, 7)
            view.to_local_async(out).result() if background else view.local_copy(out)
        torch.cuda.synchronize()
        return out.unique().tolist()

    assert on_gpu[1].run(read) == [0]


def test_checksums_follow_the_kernels_that_write_their_tensors(on_gpu):
    def check(me):
        out = _zeros()
        with torch.cuda.stream(torch.cuda.Stream()):
            late = checksums_of([_late(out, 7)])
            return late, me.space.verify({"w": _late(out, 0)})

    assert on_gpu[1].run(check) == (checksums_of([torch.full((1 << 10,), 7.0)]), 0)


@pytest.mark.parametrize("background", [False, True])
def test_a_new_destination_may_be_memory_that_a_kernel_still_writes(on_gpu, background):
    def read(me):
        view = me.space.get_tensor("w")
        with torch.cuda.stream(torch.cuda.Stream()):
            freed = _late(_zeros(), 7).data_ptr()
            copy = (view.to_local_async if background else view.local_copy)(device="cuda")
        copy = copy.result() if background else copy
        torch.cuda.synchronize()
        return copy.data_ptr() == freed, copy.unique().tolist()

    assert on_gpu[1].run(read) == (True, [0])


def test_a_background_read_does_not_wait_for_kernels_that_come_after_the_call(on_gpu):
    def read(me):
        stalled, adopt = threading.Event(), CallerStreams.adopt
        CallerStreams.adopt = lambda streams: (stalled.wait(), adopt(streams))
        read = me.space.get_tensor("w").to_local_async(_zeros().fill_(7), timeout=5)
        stall = Stall()
        stalled.set()
        out = read.result()
        stall.release()
        return out.unique().tolist()

    assert on_gpu[1].run(read) == [0]


def test_a_cancelled_read_waits_for_the_copy_that_it_has_queued(on_gpu):
    def read(me):
        queued, call = threading.Event(), Copier.__call__

        def late_copy(copier):
            me.copy_stream = torch.cuda.current_stream()
            slow_kernel()
            call(copier)
            queued.set()

        Copier.__call__ = late_copy
        read = me.space.get_tensor("w").to_local_async(_zeros())
        assert queued.wait(20)
        read.cancel()
        return me.copy_stream.query()

    assert on_gpu[1].run(read)


def test_only_a_few_copies_queue_up_behind_a_device_that_is_stuck(lab):
    def run(me):
        call_on(gpu := torch.device("cuda", 0), int)
        pipeline, go = Pipeline(seconds=0.1, depth=2), threading.Event()
        for _ in range(2):
            pipeline.add(gpu, go.wait)
        with pytest.raises(spaces.DeviceError, match=r"cuda:0.*0\.1 s"):
            pipeline.add(gpu, go.wait)

    lab.process().run(run)


def test_a_computed_target_gets_its_functions_finished_result(on_gpu):
    def read(me):
        mapping = {"x": spaces.apply(lambda w: _late(w, 3), me.space.get_tensor("w"))}
        me.space.pull(target := {"x": _zeros()}, mapping=mapping)
        return target["x"].unique().tolist()

    assert on_gpu[1].run(read) == [3]


@pytest.mark.parametrize("call", ["snapshot", "load"])
def test_a_call_returns_only_after_its_copies(lab, tmp_path, call):
    def run(me):
        spaces.save({"x": torch.ones(1 << 20)}, tmp_path)
        me.space.snapshot({"x": _zeros(1 << 20)})
        state = {"x": _zeros(1 << 20).fill_(call == "snapshot")}
        with before_next_copy(slow_kernel):
            if call == "load":
                spaces.load(state, tmp_path)
                return state["x"].unique().tolist()
            me.space.snapshot(state)
            return me.space.get_tensor("x").local_copy().unique().tolist()

    assert lab.job(1).run(run) == [[1]]


def test_a_collective_follows_the_kernels_on_any_stream(lab):
    def run(me):
        mine = _zeros()
        with torch.cuda.stream(torch.cuda.Stream()):
            _late(mine, 1 + me.rank)
        return collectives.all_reduce(me.space, mine).unique().tolist()

    assert lab.job(2).run(run) == [[3], [3]]


def test_a_background_collective_allocates_on_the_callers_stream(lab):
    """Any other stream would be handed the result's memory while the caller's still reads it."""

    def run(me):
        with torch.cuda.stream(side := torch.cuda.Stream()):
            table = torch.ones(4, 256, device="cuda")
            theirs = collectives.all_to_all(me.space, [table], None).wait()[1 - me.rank]
            slow_kernel()
            total = theirs.sum()
            del theirs
        reused = [torch.full((512,), 9.0, device="cuda") for _ in range(4)]
        torch.cuda.current_stream().synchronize()
        side.synchronize()
        return total.item(), len(reused)

    assert lab.job(2).run(run) == [(512, 4)] * 2


@pytest.mark.parametrize("route", ["local", "mapped"])
def test_a_copy_that_the_device_makes_late_is_not_taken_for_the_old_version(lab, route):
    def start_pull(me):
        assert pull(me) == (0, 0)
        reached, me.go = threading.Event(), threading.Event()
        with before_next_copy(lambda: (reached.set(), me.go.wait())):
            me.pull = me.space.pull_async(target := {"w": _zeros()})
            assert reached.wait(20)
        # A read that did not wait for its copy would have checked the version by now.
        assert not wait([me.pull], 0.2).done
        me.target = target

    def finish_pull(me):
        me.go.set()
        return me.pull.result().version, *me.target["w"].unique().tolist()

    job = Job(lab.process(SPACES_CUDA_IPC="1") for _ in range(1 if route == "local" else 2))
    owner, reader = lab.open(job, max_hold=0)[0], job[-1]
    owner.run(track)
    reader.run(start_pull)
    owner.run(lambda me: (me.optimizer.step(), torch.cuda.synchronize()))
    assert reader.run(finish_pull) == (1, 1)


def test_an_update_waits_for_a_copy_out_of_the_memory_that_it_may_free(lab):
    def update(me):
        with me.space.update():
            return me.copy_stream.query()

    def delay_the_next_copy(me):
        me.copying = threading.Event()

        def delay():
            me.copy_stream = torch.cuda.current_stream()
            slow_kernel()

        def download_and_tell(*arguments):
            download_rows(*arguments)
            me.copying.set()

        packing.download_rows, me.fault = download_and_tell, before_next_copy(delay)
        me.fault.__enter__()

    owner, reader = lab.job(2, routes=["stream"])
    owner.run(track)
    reader.run(pull)
    owner.run(delay_the_next_copy)
    reader.start(pull)
    assert owner.run(lambda me: me.copying.wait(20) and update(me))
    assert reader.result()[1:] == (0,)


def test_a_read_that_meets_an_update_stays_on_its_route(lab):
    def update_during_the_next_copies(me):
        def update():
            # One read may make several jobs, and blocks that overlap would make one version.
            if (block := blocks.pop(me.space.version, None)) is not None:
                block.__enter__()
                threading.Timer(0.05, block.__exit__, (None,)).start()

        blocks = {version: me.space.update() for version in range(3)}
        inject_for_good(me, "device.job", update)

    owner, reader = lab.job(2, routes=["stream", "grpc"], max_hold=0)
    owner.run(track)
    owner.run(update_during_the_next_copies)
    for _ in range(3):
        with suppress(spaces.VersionConflictError):
            reader.run(pull)
    assert reader.run(pull) == (3, 0)
    assert reader.run(lambda me: list(me.space.stats())) == ["stream"]


def test_a_read_ends_at_its_timeout_if_the_kernels_that_use_its_target_do_not(on_gpu):
    def read(me):
        view, out = me.space.get_tensor("w"), _zeros().fill_(7)
        stall = Stall()
        with pytest.raises(spaces.DeviceError, match="cuda:0"):
            view.local_copy(out, timeout=0.1)
        stall.release()
        return out.unique().tolist()

    assert on_gpu[1].run(read) == [7]


@pytest.mark.parametrize("side", [0, 1], ids=["owner", "reader"])
def test_a_stuck_device_ends_a_read_at_its_timeout_and_nothing_is_written_later(lab, side):
    def get_stuck(me):
        me.go = threading.Event()
        me.fault = before_next_copy(me.go.wait)
        me.fault.__enter__()

    def fail(me):
        me.out = _zeros().fill_(7)
        with pytest.raises((spaces.DeviceError, spaces.PeerUnavailableError)):
            me.space.get_tensor("w").local_copy(me.out, timeout=0.3)

    owner, reader = job = lab.job(2, routes=["stream"])
    owner.run(track)
    reader.run(pull)
    job[side].run(get_stuck)
    reader.run(fail)
    job[side].run(lambda me: me.go.set())
    assert reader.run(pull) == (0, 0)
    assert reader.run(lambda me: me.out.unique().tolist()) == [7]


def test_the_next_block_is_received_while_the_device_takes_the_last(lab):
    def read(me):
        pull(me, "w")
        queued, add = threading.Semaphore(0), Pipeline.add
        Pipeline.add = lambda *args: (add(*args), queued.release())[0]
        with before_next_copy(lambda: [queued.acquire() for _ in range(3)]):
            return pull(me, "w")

    owner, reader = lab.job(2, routes=["stream"])
    owner.run(lambda me: me.space.register("w", torch.ones(SOCKET_STAGING_BYTES)))
    assert reader.run(read) == (0, 1)


_SLICES = {
    "whole": lambda t: t,
    "wide columns": lambda t: t[..., 100:900],
    "narrow gaps": lambda t: t[..., ::3],
    "one column": lambda t: t[..., 7],
    "a box": lambda t: t[1:, 5:20:2, 10:20],
}


@pytest.mark.parametrize("route", ["stream", "grpc"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32])
def test_a_rank_serves_its_first_read_while_a_collective_waits_for_the_reader(lab, route, dtype):
    whole = arange(3, 20, 6000).remainder(251).to(dtype)

    def publish_and_stall(me):
        me.space.register("x", whole.cuda())
        me.space.register("turned", whole.cuda().transpose(0, 2))
        me.stall = Stall()
        return me.space.address, me.space.token

    (owner,) = lab.job(1)
    with spaces.connect(*owner.run(publish_and_stall), routes=[route], timeout=10) as reader:
        for name, take in _SLICES.items():
            assert same_bits(take(reader.get_tensor("x")).local_copy(), take(whole)), name
        assert same_bits(reader.get_tensor("turned")[::2].local_copy(), whole.transpose(0, 2)[::2])
        if dtype == torch.float32:
            narrowed = reader.get_tensor("x").local_copy(dtype=torch.bfloat16)
            assert same_bits(narrowed, whole.bfloat16())


def test_a_torchft_replica_recovers_from_a_peer_whose_all_reduce_waits_for_it(lab):
    pytest.importorskip("torchft")
    timeout = timedelta(seconds=10)

    def open_transport(me):
        from spaces.integrations.torchft import SpacesTransport

        me.transport = SpacesTransport(token="t")
        return me.transport.metadata()

    def send(me):
        weight = arange(300, 500).cuda()
        me.transport.send_checkpoint([1], 3, {"whole": weight, "part": weight[:, 1::2]}, timeout)
        me.stall = Stall()

    def receive(me, address):
        state = me.transport.recv_checkpoint(0, address, 3, timeout)
        return state["part"].is_cuda, state["whole"].cpu(), state["part"].cpu()

    sender, receiver = job = Job(lab.process() for _ in range(2))
    address = job.run(open_transport)[0]
    sender.run(send)
    is_cuda, whole, part = receiver.run(receive, address)
    assert is_cuda and same_bits(whole, arange(300, 500)) and same_bits(part, whole[:, 1::2])


def test_no_read_waits_for_a_blocked_stream_of_the_job(on_gpu):
    def block(me):
        with torch.cuda.stream(torch.cuda.Stream()):
            me.stall = Stall()
        return me.space.address, me.space.token

    def read(me, access):
        # More than the 32 streams that torch hands out in turn.
        for _ in range(33):
            with spaces.connect(*access) as reader:
                assert not reader.get_tensor("w").local_copy().any()

    owner, reader = on_gpu
    reader.run(read, owner.run(block))
    assert not owner.run(lambda me: me.stall.stream.query())
