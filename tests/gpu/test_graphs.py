"""The library breaks no capture of a CUDA graph, and a replayed step is an update."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import pytest
import torch

import spaces
from spaces.publish.replays import COMPARED_REPLAYS
from spaces_core.device import cuda, devices
from tests.gpu.kernels import Stall, slow_kernel
from tests.gpu.pairs import pull, track

pytestmark = pytest.mark.gpu


@contextmanager
def _capturing():
    """Captures a graph on this thread, and afterwards checks that it works."""
    graph, counter = torch.cuda.CUDAGraph(), torch.zeros(4, device="cuda")
    with torch.cuda.graph(graph):
        counter += 1
        yield
    graph.replay()
    assert counter.tolist() == [1] * 4


def _captured(work):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return graph


def test_a_read_and_the_owners_capture_both_succeed(on_gpu):
    def begin(me):
        me.capture = _capturing()
        me.capture.__enter__()

    owner, reader = on_gpu
    owner.run(begin)
    assert reader.run(pull) == (0, 0)
    assert not reader.run(lambda me: me.space.get_tensor("w")[::3].local_copy().any())
    owner.run(lambda me: me.capture.__exit__(None, None, None))


def test_a_background_read_may_allocate_its_result_during_a_capture(on_gpu):
    def run(me):
        view = me.space.get_tensor("large")
        with ThreadPoolExecutor(1) as other_thread, _capturing():
            copy = other_thread.submit(view.to_local_async, device="cuda").result().result()
        return copy.unique().tolist()

    on_gpu[0].run(lambda me: me.space.register("large", torch.ones(1 << 20, device="cuda")))
    assert on_gpu[1].run(run) == [1]


def test_the_capturing_thread_cannot_read_snapshot_or_save(lab, tmp_path):
    def run(me):
        track(me)
        me.space.register("host", torch.ones(1))
        out = torch.ones_like(me.w)
        calls = [
            lambda: me.space.get_tensor("w").local_copy(out),
            lambda: me.space.snapshot({"frozen": me.w}),
            lambda: me.space.register("out", out),
            lambda: spaces.save({"w": me.w}, tmp_path),
        ]
        with _capturing():
            for call in calls:
                with pytest.raises(spaces.DeviceError, match="capturing a CUDA graph"):
                    call()
            assert me.space.get_tensor("host").to_local_async().result().tolist() == [1]
        return me.space.names(), out.unique().tolist()

    assert lab.job(1).run(run) == [(["host", "w"], [1])]


def test_the_jobs_threads_keep_their_capture_mode(lab):
    def run(me):
        track(me)
        return cuda.relax_capture()

    assert lab.job(1).run(run) == [0]


def test_an_update_on_another_thread_returns_during_a_capture_and_is_seen_after_it(on_gpu):
    def run(me):
        side = torch.cuda.Stream()

        def update():
            with me.space.update(), torch.cuda.stream(side):
                slow_kernel()
                me.w.data.fill_(5)

        with ThreadPoolExecutor(1) as other_thread, _capturing():
            other_thread.submit(update).result()

    on_gpu[0].run(run)
    assert on_gpu[1].run(pull) == (1, 5)


def test_a_wait_for_earlier_kernels_breaks_no_other_threads_capture(lab):
    def run(me):
        events = devices.record([torch.zeros(1, device="cuda").device])
        with ThreadPoolExecutor(1) as other_thread, _capturing():
            other_thread.submit(devices.wait, events).result()
        return [event.has_passed() for event in events]

    assert lab.process().run(run) == [True]


def test_an_update_is_seen_between_two_captures(on_gpu):
    def run(me):
        def update():
            with me.space.update():
                me.w.data.fill_(5)

        with ThreadPoolExecutor(1) as other_thread, _capturing():
            other_thread.submit(update).result()
        me.capture = _capturing()
        me.capture.__enter__()

    on_gpu[0].run(run)
    assert on_gpu[1].run(pull) == (1, 5)


@pytest.mark.parametrize("background", [False, True])
def test_a_processs_first_save_waits_for_a_capture_that_has_begun(lab, tmp_path, background):
    def save(state):
        spaces.save_async(state, tmp_path).result() if background else spaces.save(state, tmp_path)

    def run(me):
        state = {"w": torch.ones(1 << 20, device="cuda")}
        with ThreadPoolExecutor(1) as other_thread:
            with _capturing():
                saved = other_thread.submit(save, state)
                assert not wait([saved], 0.5).done
            saved.result()

    lab.process().run(run)
    spaces.load(loaded := {"w": torch.zeros(1 << 20)}, tmp_path)
    assert loaded["w"].unique().tolist() == [1]


def test_a_capture_may_begin_in_the_middle_of_a_save(lab, tmp_path):
    def run(me):
        from spaces.checkpoint.state.local import LocalState

        started, go, samples = threading.Event(), threading.Event(), LocalState.samples
        LocalState.samples = lambda self: (started.set(), go.wait(), samples(self))[-1]
        state = {"w": torch.nn.Parameter(torch.ones(1 << 20, device="cuda"))}
        with ThreadPoolExecutor(1) as other_thread:
            saved = other_thread.submit(spaces.save, state, tmp_path, me.space)
            assert started.wait(20)
            with _capturing():
                go.set()
                saved.result()

    lab.job(2).run(run)
    spaces.load(loaded := {"w": torch.zeros(1 << 20)}, tmp_path)
    assert loaded["w"].unique().tolist() == [1]


@pytest.mark.parametrize("what", ["step", "update"])
def test_a_capture_publishes_nothing_and_each_replay_publishes_a_version(on_gpu, what):
    def capture(me):
        by_hand = me.space.update()(lambda: me.w.data.add_(1))
        me.graph = _captured(me.optimizer.step if what == "step" else by_hand)

    def stalled_replay(me):
        me.stall = Stall()
        me.graph.replay()

    owner, reader = on_gpu
    owner.run(capture)
    assert reader.run(pull) == (0, 0)
    for step in 1, 2:
        owner.run(stalled_replay)
        reader.start(pull)
        assert reader.busy(0.1)
        owner.run(lambda me: me.stall.release())
        assert reader.result() == (step, step)


def test_a_replay_takes_its_number_from_track_or_from_the_update_around_it(lab):
    def run(me):
        track(me)
        me.space.track(me.optimizer, version=lambda: 10)
        graph = _captured(me.optimizer.step)
        graph.replay()
        first = pull(me)
        with me.space.update(version=20):
            graph.replay()
        return first, pull(me)

    assert lab.job(1).run(run) == [((10, 1), (20, 2))]


@pytest.mark.parametrize("first_gradient", [0, -1], ids=["first step skipped", "all steps made"])
def test_a_step_that_was_captured_before_the_weights_were_registered_is_published_too(
    lab, first_gradient
):
    def run(me):
        w = torch.nn.Parameter(torch.zeros(1 << 10, device="cuda"))
        w.grad, optimizer = torch.full_like(w, first_gradient), torch.optim.SGD([w], lr=1)
        forward, step = _captured(lambda: w.detach() * 2), _captured(optimizer.step)
        bound_early = step.replay
        me.space.register("w", w)
        seen = []
        for _ in range(3):
            forward.replay()
            bound_early()
            w.grad.fill_(-1)
            seen.append(pull(me))
        for _ in range(COMPARED_REPLAYS):
            forward.replay()
        # Both graphs are known by now, so neither replay waits for the GPU.
        stall = Stall()
        forward.replay()
        step.replay()
        stall.release()
        return seen

    steps = [1, 2, 3] if first_gradient else [0, 1, 2]
    assert lab.job(1).run(run) == [[(step, step) for step in steps]]


def test_an_older_graph_is_compared_only_with_an_optimizer_that_can_be_captured(lab):
    def run(me):
        w = torch.nn.Parameter(torch.zeros(4, device="cuda"))
        forward = _captured(lambda: w.detach() * 2)
        me.space.register("w", w)
        me.space.track(torch.optim.AdamW([w]))
        stall = Stall()
        forward.replay()
        stall.release()
        return pull(me)

    assert lab.job(1).run(run) == [(0, 0)]


def test_a_replay_that_raises_leaves_the_next_one_to_publish(lab):
    def run(me):
        track(me)
        me.space.track(me.optimizer, version=iter([1, 1, 3]).__next__)
        graph = _captured(me.optimizer.step)
        graph.replay()
        with pytest.raises(spaces.VersionConflictError):
            graph.replay()
        graph.replay()
        return pull(me)

    assert lab.job(1).run(run) == [(3, 3)]


def test_a_numbered_update_cannot_be_captured_and_a_new_capture_forgets_the_old(lab):
    def run(me):
        track(me)
        graph = _captured(me.optimizer.step)
        graph.reset()
        with torch.cuda.graph(graph):
            me.w.detach() * 2
            with pytest.raises(spaces.SettingError, match="version 10"), me.space.update(10):
                pass
        graph.replay()
        return pull(me)

    assert lab.job(1).run(run) == [(0, 0)]


def test_a_graph_that_torch_refuses_to_capture_again_still_publishes_its_replays(lab):
    def run(me):
        track(me)
        graph = _captured(me.optimizer.step)
        with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(RuntimeError, match="already"):
            graph.capture_begin()
        graph.replay()
        return pull(me)

    assert lab.job(1).run(run) == [(1, 1)]


def test_a_graph_that_holds_no_update_publishes_nothing_and_nor_does_any_after_close(lab):
    def run(me):
        track(me)
        step, forward = _captured(me.optimizer.step), _captured(lambda: me.w.detach() * 2)
        forward.replay()
        before = pull(me)
        me.space.close()
        step.replay()
        return before, me.space.version, me.w.unique().tolist()

    assert lab.job(1).run(run) == [((0, 0), 0, [1])]


def test_a_graph_that_was_captured_on_a_target_sees_the_pulled_weights(on_gpu):
    def run(me):
        target, out = (
            {"w": torch.zeros(1 << 10, device="cuda")},
            torch.zeros(1 << 10, device="cuda"),
        )
        graph = _captured(lambda: out.copy_(target["w"] * 2))
        me.space.pull(target, min_version=1)
        graph.replay()
        return out.unique().tolist()

    on_gpu[0].run(lambda me: me.optimizer.step())
    assert on_gpu[1].run(run) == [2]
