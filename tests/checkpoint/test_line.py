"""A run has one line of checkpoints, whatever goes back, starts again, dies or reads beside it."""

import errno
import os
import shutil
import signal
import time
import warnings
from unittest import mock

import pytest
import torch

import spaces
from spaces.reader import client_of_reader
from spaces_core.faults import inject
from tests.checkpoint.stock import stock_load
from tests.checkpoint.test_ranges import flip
from tests.checkpoint.test_series import at, filled
from tests.checkpoint.test_storage import RANK_BYTES, mount, small_disk  # noqa: F401


def resumed(root):
    """The step that a new job gets, and the value that was saved in it."""
    step = spaces.Checkpoints(root).restore(state := at(-1))
    assert state["w"].unique().tolist() == [state["step"]]
    return step, state["step"]


def gone_back(root, step, **options):
    checkpoints = spaces.Checkpoints(root, **options)
    assert checkpoints.restore(at(0), step) == step
    return checkpoints


def kill(*_):
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("step", [100, 150, 200, 300, 400])
def test_a_save_after_going_back_sets_the_later_steps_aside(tmp_path, step):
    filled(tmp_path, [100, 200, 300])
    (tmp_path / "step-200" / "metrics.json").write_text("old")
    checkpoints = gone_back(tmp_path, 100)
    checkpoints.save(at(7), step)
    assert resumed(tmp_path) == (step, 7) and checkpoints.steps() == sorted({100, step})
    for later in range(500, 504):
        checkpoints.save(at(later), later)
    for old in (200, 300):
        assert stock_load(tmp_path / f"abandoned-step-{old}")["step"] == old
    assert (tmp_path / "abandoned-step-200" / "metrics.json").read_text() == "old"


def test_going_back_twice_keeps_both_abandoned_steps(tmp_path):
    filled(tmp_path, [1, 2])
    for value in (20, 21):
        gone_back(tmp_path, 1).save(at(value), 2)
    found = [stock_load(path)["step"] for path in sorted(tmp_path.glob("*step-2*"))]
    assert found == [2, 20, 21]


def test_a_look_at_an_old_step_abandons_nothing(tmp_path):
    trainer = filled(tmp_path, [1, 2, 3], keep=None)
    evaluator = gone_back(tmp_path, 1)
    trainer.save(at(4), 4)
    spaces.save(at(5), tmp_path / "step-5")
    # It has not seen the steps that came after its restore, so it cannot mean to abandon them.
    with pytest.raises(spaces.CheckpointError, match="already has step 4, 5"):
        evaluator.save(at(0), 2)
    assert evaluator.restore(at(0)) == 5
    evaluator.save(at(6), 6)
    assert not list(tmp_path.glob("abandoned*")) and evaluator.steps() == [4, 5, 6]


def test_a_state_that_cannot_be_saved_abandons_nothing(tmp_path):
    filled(tmp_path, [1, 2])
    with pytest.raises(spaces.SpacesError, match=r"a\.b"):
        gone_back(tmp_path, 1).save({"a.b": 1, "a": {"b": 2}}, 2)
    assert resumed(tmp_path) == (2, 2)


@pytest.mark.filterwarnings("ignore:.*has not finished")
@pytest.mark.parametrize(("point", "expected"), [(200, 300), (300, 300), ("write", 100)])
def test_a_crash_while_going_back_leaves_the_end_of_one_line(lab, tmp_path, point, expected):
    def die(me):
        with (
            inject("line.setting_aside", lambda step: step == point and kill()),
            inject("storage.wrote", kill),
        ):
            gone_back(tmp_path, 100).save(at(7), 200)

    filled(tmp_path, [100, 200, 300])
    with pytest.raises(EOFError):
        lab.process().run(die)
    assert resumed(tmp_path) == (expected, expected)
    gone_back(tmp_path, 100).save(at(7), 150)
    assert resumed(tmp_path) == (150, 7)
    assert [stock_load(path)["step"] for path in sorted(tmp_path.glob("aband*"))] == [200, 300]


def test_all_ranks_go_back_together(group, tmp_path):
    def run(me):
        filled(tmp_path, [1, 2, 3])
        with pytest.raises(spaces.CheckpointError, match="already has step 1, 2, 3"):
            spaces.Checkpoints(tmp_path).save_async(at(0), 1)
        gone_back(tmp_path, 1).save_async(at(7), 2).result()
        return resumed(tmp_path)

    assert group(2).run(run) == [(2, 7)] * 2


def test_a_run_may_save_its_steps_with_plain_save(tmp_path):
    for step in (100, 200, 300):
        spaces.save(at(step), tmp_path / f"step-{step}")
    checkpoints = gone_back(tmp_path, 100)
    spaces.save(at(7), tmp_path / "step-200")
    assert resumed(tmp_path) == (200, 7)
    checkpoints.save(at(8), 250)
    assert checkpoints.steps() == [100, 200, 250]
    assert stock_load(tmp_path / "abandoned-step-200")["step"] == 200


@pytest.mark.parametrize("save", ["save", "save_async"])
@pytest.mark.parametrize("step", [0, 1, 3])
def test_a_second_run_that_never_restores_is_refused(tmp_path, save, step):
    filled(tmp_path, [1, 2, 3])
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(spaces.CheckpointError, match="call `restore`.*root of its own"):
        getattr(spaces.Checkpoints(tmp_path), save)(at(0), step)
    assert sorted(tmp_path.rglob("*")) == before
    assert filled(tmp_path, [4]).steps() == [2, 3, 4]


def test_of_two_runs_that_found_the_root_empty_the_second_is_refused(tmp_path):
    first, second = spaces.Checkpoints(tmp_path), spaces.Checkpoints(tmp_path)
    assert first.restore(at(0)) is None and second.restore(at(0)) is None
    first.save(at(1), 1)
    with pytest.raises(spaces.CheckpointError, match="already has step 1"):
        second.save(at(0), 1)


def test_only_the_newest_own_step_may_be_saved_again(tmp_path):
    checkpoints = filled(tmp_path, [5, 9])
    checkpoints.save(at(10), 9)
    assert resumed(tmp_path) == (9, 10)
    gone_back(tmp_path, 9).save(at(11), 9)
    for step in (5, 7):
        with pytest.raises(spaces.CheckpointError, match="already has step"):
            checkpoints.save(at(0), step)
    assert resumed(tmp_path) == (9, 11) and checkpoints.steps() == [5, 9]


def test_a_damaged_step_is_set_aside_and_its_number_is_free_again(tmp_path):
    filled(tmp_path, [1, 2])
    flip(tmp_path / "step-2", 2000)
    checkpoints = spaces.Checkpoints(tmp_path)
    with pytest.warns(UserWarning, match="Step 2 is passed over"):
        assert checkpoints.restore(at(0)) == 1
    checkpoints.save(at(7), 2)
    assert resumed(tmp_path) == (2, 7) and (tmp_path / "abandoned-step-2" / ".metadata").exists()


def test_a_copy_without_its_index_does_not_start_the_run_afresh(tmp_path):
    filled(tmp_path, [1])
    (tmp_path / "step-1" / ".metadata").unlink()
    with pytest.warns(UserWarning), pytest.raises(spaces.CheckpointError, match="hidden file"):
        resumed(tmp_path)


@pytest.mark.filterwarnings("ignore:.*has not finished")
@pytest.mark.parametrize(
    ("point", "steps"), [("storage.wrote", [17, 24, 31]), ("storage.renamed", [24, 31])]
)
def test_a_killed_save_leaves_room_for_the_next(small_disk, lab, point, steps):  # noqa: F811
    def state():
        return {"w": torch.zeros(RANK_BYTES // 2)}

    def die(me):
        (checkpoints := spaces.Checkpoints(small_disk, keep=1)).save(state(), 10)
        with inject(point, kill):
            checkpoints.save(state(), 20)

    with pytest.raises(EOFError):
        lab.process().run(die)
    (checkpoints := spaces.Checkpoints(small_disk, keep=1)).restore(state())
    for step in steps:
        checkpoints.save(state(), step)
    assert os.listdir(small_disk) == ["step-31"]


def overtake_restores(trainer, root, point):
    """Another process saves a step and deletes the old one, each time that a restore is there."""
    steps = [4, 3, 2]

    def save_next(*_):
        if steps:
            trainer.run(lambda me, step: filled(root, [step], keep=1).steps(), steps.pop())

    filled(root, [1], keep=1)
    with inject(point, save_next), warnings.catch_warnings():
        warnings.simplefilter("error")
        return resumed(root)


@pytest.mark.parametrize("point", ["restore.listed", "restore.chosen"])
def test_an_evaluator_gets_a_whole_step_beside_a_trainer_that_keeps_one(lab, tmp_path, point):
    assert overtake_restores(lab.process(), tmp_path, point) == (4, 4)


def test_ranks_do_not_restore_two_saves_of_one_step(group, tmp_path):
    def swap(*_):
        if (tmp_path / "new").exists():
            (tmp_path / "step-1").rename(tmp_path / "old")
            (tmp_path / "new").rename(tmp_path / "step-1")

    def run(me):
        from torch.distributed import barrier

        meetings = [barrier]

        def read_in_turn(*_):
            """Rank 1 has the old save open by the time that rank 0 finds the new one."""
            if meetings:
                meetings.pop()()
                if me.rank == 0:
                    swap()

        with inject("load.fill" if me.rank else "restore.chosen", read_in_turn):
            return resumed(tmp_path)

    filled(tmp_path, [1])
    spaces.save(at(7), tmp_path / "new")
    assert group(2).run(run) == [(1, 7)] * 2


def test_a_step_folder_that_cannot_be_listed_is_ignored(tmp_path, monkeypatch):
    def listdir(path, real=os.listdir):
        if str(path).endswith(("step-0", "step-50")):
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path)

    for name in ("step-0", "step-50"):
        (tmp_path / name).mkdir()
    (tmp_path / "step-60").symlink_to("step-60")
    monkeypatch.setattr(os, "listdir", listdir)
    assert filled(tmp_path, [1, 2, 3], keep=1).steps() == [3]
    with pytest.warns(UserWarning, match="Step [56]0 is passed over"):
        assert resumed(tmp_path) == (3, 3)
    shutil.rmtree(tmp_path / "step-3")
    with pytest.warns(UserWarning), pytest.raises(spaces.CheckpointError, match="permissions"):
        resumed(tmp_path)


@pytest.mark.slow
def test_the_other_ranks_wait_while_large_steps_are_set_aside(lab, tmp_path):
    def run(me):
        checkpoints = filled(tmp_path, [1, 2], space=me.space)
        checkpoints.restore(at(0), 1)
        client_of_reader(me.space).timeout = 1
        with (
            mock.patch("spaces.checkpoint.series.SLOWEST_BYTES_PER_SECOND", 100),
            # Longer than the timeout and the grace that the other ranks add to it.
            inject("line.setting_aside", lambda _: time.sleep(6.5)),
        ):
            checkpoints.save({}, 2)
        return checkpoints.steps()

    assert lab.job(2).run(run) == [[1, 2]] * 2


def test_a_later_step_that_has_lost_its_index_is_set_aside_too(tmp_path):
    checkpoints = filled(tmp_path, [100, 200], keep=2)
    (tmp_path / "step-200" / ".metadata").unlink()
    checkpoints.restore(at(0), 100)
    for step in 150, 250:
        checkpoints.save(at(step), step)
    assert sorted(os.listdir(tmp_path)) == ["abandoned-step-200", "step-150", "step-250"]


def test_after_a_rollback_a_skipped_save_still_costs_only_that_save(lab, tmp_path):
    def run(me):
        checkpoints = filled(tmp_path, [1, 2, 3], space=me.space, keep=None)
        checkpoints.restore(at(0), 1)
        for step in range(2, 6):
            if (me.rank, step) != (1, 3):
                saving = checkpoints.save_async(at(step), step)
                saving.add_done_callback(lambda done: done.exception())
        checkpoints.wait()
        return checkpoints.steps()

    assert lab.job(2).run(run) == [[1, 2, 4, 5]] * 2
