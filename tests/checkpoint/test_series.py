"""`Checkpoints` and `PerRank`."""

import os
import shutil
import signal
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp

import spaces
from spaces_core.faults import inject
from tests.checkpoint.test_ranges import flip


def at(step):
    return {"w": torch.full((1024,), float(step)), "step": step}


def filled(root, steps, **options):
    checkpoints = spaces.Checkpoints(root, **options)
    for step in steps:
        checkpoints.save(at(step), step)
    return checkpoints


def test_it_keeps_the_last_few_and_resumes_from_the_newest(tmp_path):
    state = at(-1)
    assert spaces.Checkpoints(tmp_path / "run").restore(state) is None
    checkpoints = filled(tmp_path / "run", [0, 9, 10, 100])
    assert checkpoints.steps() == [9, 10, 100] and len(os.listdir(tmp_path / "run")) == 3
    assert checkpoints.restore(state) == state["step"] == state["w"][0] == 100
    assert checkpoints.restore(state, 9) == state["step"] == 9
    with pytest.raises(spaces.CheckpointError, match=r"no step 0. It has \[9, 10, 100\]"):
        checkpoints.restore(state, 0)
    assert filled(tmp_path / "all", range(5), keep=None).steps() == list(range(5))


@pytest.mark.parametrize("options", [{"keep": 0}, {"keep": "3"}, {"policy": "x"}, {"root": ""}])
def test_bad_settings_are_refused(tmp_path, options):
    with pytest.raises(spaces.SpacesError):
        spaces.Checkpoints(**{"root": tmp_path, **options})


DAMAGE = {
    "a bit": lambda folder: flip(folder, 2000),
    "a lost file": lambda folder: next(folder.glob("*.distcp")).unlink(),
    "a short index": lambda folder: os.truncate(folder / ".metadata", 100),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_step_is_passed_over_and_never_outlives_a_good_one(tmp_path, damage):
    filled(tmp_path, [10, 30])
    damage(tmp_path / "step-30")
    checkpoints = spaces.Checkpoints(tmp_path, keep=2)
    with pytest.raises(spaces.CheckpointError, match="step-30"):
        checkpoints.restore(state := at(0), 30)
    with pytest.warns(UserWarning, match="Step 30 is passed over.*step-30"):
        assert checkpoints.restore(state) == state["step"] == state["w"].max() == 10
    checkpoints.save(at(20), 20)
    checkpoints.save(at(40), 40)
    assert checkpoints.steps() == [20, 40]


def test_with_nothing_but_damage_it_raises_and_does_not_start_afresh(tmp_path):
    checkpoints = filled(tmp_path, [1])
    flip(tmp_path / "step-1", 2000)
    with pytest.warns(UserWarning), pytest.raises(spaces.CheckpointError, match="No checkpoint in"):
        checkpoints.restore(at(0))


def test_a_state_that_does_not_fit_is_no_reason_to_go_back(tmp_path):
    (checkpoints := filled(tmp_path, [1])).save({"w": torch.zeros(3), "step": 2}, 2)
    with pytest.raises(spaces.LayoutError, match="step-2"):
        checkpoints.restore(at(0))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_only_our_own_files_are_deleted(tmp_path):
    root = tmp_path / "run"
    filled(root, [1, 2], keep=None)
    (root / "step-1" / "notes.txt").write_text("mine")
    shutil.copytree(root / "step-2", root / "step-2-best")
    spaces.save(at(3), tmp_path / "base")
    (root / "step-3").symlink_to(tmp_path / "base")
    dcp.save(at(4), checkpoint_id=root / "step-4", no_dist=True)
    (root / "step-0").write_text("mine")
    (root / "step-5").mkdir()
    (root / "step-5" / ".metadata").write_text("another program's")
    assert filled(root, [6], keep=1).steps() == [3, 4, 5, 6] and (root / "step-0").exists()
    assert os.listdir(root / "step-1") == ["notes.txt"] and not (root / "step-2").exists()
    assert len(os.listdir(root / "step-2-best")) == 2


def test_a_failed_or_killed_save_costs_no_earlier_step(lab, tmp_path):
    checkpoints = filled(tmp_path, [1], keep=1)
    with inject("storage.wrote", lambda *_: 1 / 0):
        checkpoints.save_async(at(2), 2)
        with pytest.raises(spaces.CheckpointError, match="ZeroDivisionError"):
            checkpoints.wait()

    def die(me):
        with inject("storage.renaming", lambda: os.kill(os.getpid(), signal.SIGKILL)):
            filled(tmp_path, [3], keep=1)

    with pytest.raises(EOFError):
        lab.process().run(die)
    with pytest.warns(UserWarning, match="step-3 is passed over, as it has no .metadata"):
        assert checkpoints.restore(at(0)) == 1
    with pytest.raises(spaces.SettingError, match="is itself a checkpoint"):
        spaces.Checkpoints(tmp_path / "step-1").restore(at(0))
    checkpoints.save_async(at(4), 4)
    checkpoints.wait()
    assert os.listdir(tmp_path) == ["step-4"]


def test_all_ranks_go_back_when_one_finds_damage(group, tmp_path):
    def own(me, step):
        return {"w": spaces.PerRank(torch.full((1024,), step + me.rank / 2))}

    def save(me):
        checkpoints = spaces.Checkpoints(tmp_path)
        for step in (1, 2):
            checkpoints.save_async(own(me, step), step)
        checkpoints.wait()

    def restore(me):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            step = spaces.Checkpoints(tmp_path).restore(state := own(me, 0))
        return step, state["w"].value[0].item(), "__1_" in str(caught[0].message)

    def misfit(me):
        with pytest.raises(spaces.TensorNotFoundError, match="'more'"):
            spaces.Checkpoints(tmp_path).restore({"more": 1} if me.rank else {})
        return spaces.Checkpoints(tmp_path).save(own(me, 3), 3).bytes

    (job := group(2)).run(save)
    (path,) = (tmp_path / "step-2").glob("__1_*")
    path.write_bytes(path.read_bytes()[:2000] + b"\xff" + path.read_bytes()[2001:])
    assert job.run(restore) == [(1, 1.0, True), (1, 1.5, True)]
    assert job.run(misfit) == [8192] * 2


def test_the_ranks_may_be_those_of_a_space(lab, tmp_path):
    def run(me):
        checkpoints = spaces.Checkpoints(tmp_path, space=me.space)
        checkpoints.save({"me": spaces.PerRank(me.rank)}, 1)
        return checkpoints.restore(state := {"me": spaces.PerRank(None)}), state["me"].value

    assert lab.job(2).run(run) == [(1, 0), (1, 1)]
