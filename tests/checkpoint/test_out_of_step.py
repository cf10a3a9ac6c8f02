"""A save that one rank misses, or is interrupted in, costs that save and no other."""

import itertools
import os
import random
import signal
import sys
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import spaces
from spaces import SpacesError
from spaces.checkpoint.save import group_rounds
from spaces.reader import client_of_reader
from spaces_core.faults import inject
from tests.checkpoint.stock import stock_load
from tests.interrupts import everywhere, interrupt_at

STRIDES = [19, pytest.param(1, marks=pytest.mark.slow)]


@pytest.fixture
def pair(lab):
    return lab.group(2)


def state_at(me, step):
    """Nothing but the values shows the step."""
    return {f"rank{me.rank}": torch.full((8,), step)}


def steps_in(path):
    return [tensor.unique().item() for _, tensor in sorted(stock_load(path).items())]


def outcome(call, *args, **options):
    try:
        result = call(*args, **options)
        return None if isinstance(result, spaces.SaveReport) else result.exception()
    except SpacesError as error:
        return error


def save_threads():
    deadline = time.monotonic() + 20
    while (found := [t for t in threading.enumerate() if t.name.startswith("spaces-save")]) and (
        time.monotonic() < deadline
    ):
        time.sleep(0.001)
    return found


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("name", ["same", "step{}"])
def test_an_interrupted_copy_fails_that_save_on_every_rank(pair, tmp_path, name, victim):
    class Interrupts:
        def __deepcopy__(self, memo):
            raise KeyboardInterrupt

    def run(me):
        paths = [tmp_path / name.format(step) for step in range(4)]
        spaces.save_async(state_at(me, 1), paths[1]).result()
        if me.rank == victim:
            with pytest.raises(KeyboardInterrupt):
                spaces.save_async(state_at(me, 2) | {"v": Interrupts()}, paths[2])
        else:
            error = spaces.save_async(state_at(me, 2), paths[2]).exception()
            assert f"Rank {victim} was stopped by KeyboardInterrupt" in str(error)
        spaces.save_async(state_at(me, 3), paths[3]).result()

    pair.run(run)
    assert steps_in(tmp_path / name.format(3)) == [3, 3]
    assert not (tmp_path / "step2").exists()


@pytest.mark.parametrize("victim", [0, 1])
def test_a_wrong_argument_on_one_rank_fails_that_save_on_every_rank(pair, tmp_path, victim):
    def run(me):
        with pytest.raises(spaces.SettingError, match="The format is 'zip'"):
            spaces.save(state_at(me, 1), tmp_path, format="zip" if me.rank == victim else "dcp")
        spaces.save(state_at(me, 2), tmp_path)

    pair.run(run)
    assert steps_in(tmp_path) == [2, 2]


@pytest.mark.parametrize("victim", [0, 1, 2])
@pytest.mark.parametrize("shown_by", ["path", "state"])
def test_a_rank_that_skips_a_save_rejoins_at_the_next(group, tmp_path, shown_by, victim):
    def run(me):
        futures = {}
        with spaces.Spaces() as space:
            for step in range(1, 5):
                path = tmp_path / (f"step{step}" if shown_by == "path" else "same")
                state = state_at(me, step) | ({"step": step} if shown_by == "state" else {})
                if (me.rank, step) != (victim, 2):
                    futures[step] = spaces.save_async(state, path, space)
                    futures[step].add_done_callback(lambda done: done.exception())
        return [step for step, future in futures.items() if future.exception() is None], path

    (saved, path), *others = group(3).run(run)
    assert saved == [1, 3, 4] and others == [(saved, path)] * 2
    assert [stock_load(path)[f"rank{rank}"][0] for rank in range(3)] == [4, 4, 4]


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("clock", ["group", "version"])
def test_a_rank_rejoins_after_the_others_have_given_up_on_it(pair, tmp_path, clock, victim):
    def run(me):
        saved = []
        with spaces.Spaces() as space, mock.patch.object(group_rounds, "_GRACE_SECONDS", 0.2):
            for step in range(1, 5):
                if clock == "version":
                    with space.update():
                        pass
                if clock == "group" or step == 4:
                    dist.barrier()
                client_of_reader(space).timeout = 0.5 if step == 3 else 60
                if (me.rank, step) != (victim, 3):
                    error = outcome(spaces.save, state_at(me, step), tmp_path, space)
                    saved += [] if error else [step]
        return saved

    assert pair.run(run) == [[1, 2, 4], [1, 2, 4]]
    assert steps_in(tmp_path) == [4, 4]


@pytest.mark.parametrize("disk_fails", [False, True])
def test_a_stage_that_sends_more_than_the_others_has_missed_no_save(group, tmp_path, disk_fails):
    def run(me):
        def write(*_):
            if disk_fails and next(writes) == 1:
                raise OSError

        writes, futures = itertools.count(), []
        dist.barrier()
        with inject("save.write", write):
            for step in range(4):
                futures.append(spaces.save_async(state_at(me, step), tmp_path))
                futures[-1].add_done_callback(lambda done: done.exception())
                if me.rank > 0:
                    dist.recv(torch.ones(1), me.rank - 1)
                if me.rank < 2:
                    dist.send(torch.ones(1), me.rank + 1)
            return [future.exception() is None for future in futures]

    assert group(3).run(run) == [[True, not disk_fails, True, True]] * 3
    assert steps_in(tmp_path) == [3, 3, 3]


def test_a_rank_that_is_only_late_does_not_join_the_next_save(lab, tmp_path):
    job = lab.job(2, timeout=1)

    def run(me, step):
        return outcome(spaces.save, state_at(me, step) | {"step": step}, tmp_path, me.space)

    assert job.run(run, 1) == [None, None]
    assert "for rank 1 to join the save" in str(job[0].run(run, 2))
    assert "for rank 1 to join the save" in str(job[1].run(run, 2))
    assert job.run(run, 3) == [None, None]


@pytest.mark.parametrize("victim", [0, 1, 2])
@pytest.mark.parametrize("skipped", [2, 3])
def test_a_skipped_save_that_only_a_clock_shows_fails_and_no_other(
    group, tmp_path, skipped, victim
):
    def run(me):
        futures = {}
        with spaces.Spaces() as space:
            for step in range(1, skipped + 2):
                dist.all_reduce(torch.ones(1))
                if (me.rank, step) != (victim, skipped):
                    futures[step] = spaces.save_async(state_at(me, step), tmp_path, space)
                    futures[step].add_done_callback(lambda done: done.exception())
        return {step: str(f.exception()) for step, f in futures.items() if f.exception()}

    for rank, failed in enumerate(group(3).run(run)):
        assert list(failed) == ([] if rank == victim else [skipped])
        assert all("would mix two steps" in text for text in failed.values())
    assert steps_in(tmp_path) == [skipped + 1] * 3


@pytest.mark.parametrize("save", [spaces.save, spaces.save_async])
def test_a_step_number_decides_where_the_clocks_differ(pair, tmp_path, save):
    def run(me):
        with spaces.Spaces() as space:
            for step in range(1, 4):
                for _ in range(2 if (me.rank, step) == (0, 2) else 1):
                    with space.update():
                        pass
                assert outcome(save, state_at(me, step) | {"step": step}, tmp_path, space) is None

    pair.run(run)
    assert [stock_load(tmp_path)[f"rank{rank}"][0] for rank in range(2)] == [3, 3]


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("point", ["save.describe", "save.write", "storage.wrote", "save.written"])
def test_state_that_changes_after_an_interrupt_is_never_committed(pair, tmp_path, point, victim):
    def run(me):
        state, changed = state_at(me, 2), threading.Event()

        def interrupt(*_):
            if not changed.is_set():
                os.kill(os.getpid(), signal.SIGINT)
                changed.wait(60)

        spaces.save(state_at(me, 1), tmp_path)
        if me.rank != victim:
            assert "KeyboardInterrupt" in str(outcome(spaces.save, state, tmp_path))
            return []
        with inject(point, interrupt), pytest.raises(KeyboardInterrupt):
            spaces.save(state, tmp_path)
        state[f"rank{me.rank}"] += 1
        changed.set()
        return save_threads()

    assert pair.run(run) == [[], []]
    assert steps_in(tmp_path) == [1, 1]
    pair.run(lambda me: spaces.save(state_at(me, 4), tmp_path))
    assert steps_in(tmp_path) == [4, 4]


@pytest.mark.parametrize("stride", STRIDES)
@pytest.mark.parametrize("save", [spaces.save, spaces.save_async])
def test_an_interrupt_at_any_point_leaves_a_folder_that_works(tmp_path, save, stride):
    steps = itertools.count()

    def state():
        return dict.fromkeys("ab", next(steps)) | {"t": torch.ones(2)}

    spaces.save(state(), tmp_path)
    for place in everywhere(lambda: save(state(), tmp_path), stride):
        spaces.save(last := state(), tmp_path)
        assert stock_load(tmp_path)["a"] == last["a"], place
        assert not save_threads() and len(os.listdir(tmp_path)) == 2, place


@pytest.mark.parametrize("stride", STRIDES)
@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("save", [spaces.save, spaces.save_async])
def test_an_interrupt_at_any_point_of_one_rank_costs_one_save(pair, tmp_path, save, victim, stride):
    def run(me, point):
        place = None
        if me.rank == victim:
            place = interrupt_at(point, lambda: save(state_at(me, -point), tmp_path))
        else:
            outcome(save, state_at(me, -point), tmp_path)
        spaces.save(state_at(me, point), tmp_path)
        return place

    pair.run(lambda me: spaces.save(state_at(me, 0), tmp_path))
    # At point 0 the call has not begun.
    for point in itertools.count(1, stride):
        place = pair.run(run, point)[victim]
        assert steps_in(tmp_path) == [point, point], place
        if place is None:
            break


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("fault", [KeyboardInterrupt, spaces.ArgumentError, RuntimeError])
def test_a_restore_that_fails_on_one_rank_fails_on_all_and_costs_no_other_call(
    pair, tmp_path, fault, victim
):
    def run(me):
        def fail():
            if me.rank == victim:
                raise fault

        checkpoints = spaces.Checkpoints(tmp_path)
        checkpoints.save(state_at(me, 1), 1)
        step = "1" if me.rank == victim and fault is spaces.ArgumentError else 1
        expected = fault if me.rank == victim else SpacesError
        with inject("restore.chosen", fail), pytest.raises(expected) as caught:
            checkpoints.restore(state_at(me, 0), step)
        assert checkpoints.restore(state := state_at(me, 0)) == 1
        assert state[f"rank{me.rank}"].unique() == 1
        return str(caught.value)

    text = pair.run(run)[1 - victim]
    assert text.startswith(f"Rank {victim} ") and "restore" in text and "save" not in text


@pytest.mark.parametrize("victim", [0, 2])
def test_nobody_waits_for_the_version_of_a_rank_that_has_left(lab, tmp_path, victim):
    def run(me):
        space, moved_on, stopped = me.space, tmp_path / "moved on", threading.Event()
        for key in "abc":
            space.register_shard(key, 12, 4 * me.rank, 4, torch.zeros(4))
        state = {key: space.get_tensor(key) for key in "abc"}

        def before_the_pin():
            if me.rank == victim:
                os.kill(os.getpid(), signal.SIGINT)
                stopped.wait(60)
            while me.rank != victim and not moved_on.exists():
                time.sleep(0.01)

        with inject("save.write", before_the_pin), inject("save.stopped", stopped.set):
            try:
                return str(outcome(spaces.save, state, tmp_path / "saved", space))
            except KeyboardInterrupt:
                with space.update():
                    pass
                moved_on.touch()
                return "KeyboardInterrupt"

    assert all("KeyboardInterrupt" in text for text in lab.job(3, timeout=600).run(run))


@pytest.mark.parametrize("presses", [40, pytest.param(300, marks=pytest.mark.slow)])
def test_ctrl_c_at_random_moments_always_comes_out_as_itself(lab, tmp_path, presses):
    def run(me):
        def ctrl_c(*_):
            pressed.append(True)
            raise KeyboardInterrupt

        def dropped_by_python(_):
            """In a weak reference's callback, for example. The user presses it again."""
            pressed.clear()
            signal.setitimer(signal.ITIMER_REAL, 1e-3)

        pressed, sys.unraisablehook = [], dropped_by_python
        signal.signal(signal.SIGALRM, ctrl_c)
        rng, state = random.Random(0), {key: torch.zeros(1 << 14) for key in "abcd"}
        spaces.save(state, tmp_path)
        started = time.monotonic()
        spaces.save(state, tmp_path)
        seconds = time.monotonic() - started
        for _ in range(presses):
            pressed.clear()
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 1e-5 + rng.random() * seconds)
                while not pressed:
                    spaces.save(state, tmp_path)
            for tensor in state.values():
                tensor += 1
            spaces.load(saved := {}, tmp_path)
            assert len(torch.cat(list(saved.values())).unique()) == 1
        spaces.save(state, tmp_path)
        return save_threads()

    assert lab.process().run(run) == []
    assert stock_load(tmp_path)["d"][0] == presses and len(os.listdir(tmp_path)) == 2


def test_a_save_from_a_signal_handler_inside_a_save_is_refused_and_does_not_count(pair, tmp_path):
    def run(me):
        errors, handled = [], threading.Event()

        def handler(*_):
            errors.append(outcome(spaces.save, {}, tmp_path / "nested"))
            handled.set()

        def signal_rank_1():
            if me.rank:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
                handled.wait(60)

        signal.signal(signal.SIGUSR1, handler)
        with inject("save.write", signal_rank_1):
            spaces.save(state_at(me, 1), tmp_path)
        spaces.save(state_at(me, 2), tmp_path)
        return errors

    assert "already inside a save" in str(pair.run(run)[1][0])
    assert steps_in(tmp_path) == [2, 2]
