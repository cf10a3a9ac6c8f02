"""Which step a restore takes from memory or from the root, and what becomes of the files."""

import gc
import os
import shutil
import stat
import time
from pathlib import Path

import pytest
import torch

import spaces
from spaces import CheckpointError, Checkpoints
from spaces.checkpoint.memory import files
from spaces.checkpoint.run import line
from spaces.checkpoint.save import task
from spaces_core.faults import inject
from tests.checkpoint.memory.jobs import check, file_of, files_in, flip, state_of, steps_in
from tests.events import eventually


@pytest.fixture
def job(root, memory):
    return lambda **options: Checkpoints(root, memory=memory, **options)


def save(checkpoints, *steps, persist=False):
    for step in steps:
        checkpoints.save_async(state_of(step), step, persist=persist)
    checkpoints.wait()
    return checkpoints


def restore(checkpoints, step=None):
    state = state_of(-1)
    step = checkpoints.restore(state, step)
    check(state, -1 if step is None else step)
    return step, checkpoints.restored_from


def await_death(memory):
    """The locks end with the mappings, which a thread removes once nothing refers to them."""
    gc.collect()
    assert eventually(lambda: not any(found.is_in_use() for found in files_in(memory)))


def test_the_newest_step_wins_wherever_it_is(job, memory):
    assert restore(job()) == (None, None)
    first = save(job(), 1, 2, 3)
    assert first.steps() == [] and steps_in(memory) == [2, 3]
    assert restore(job()) == (3, "memory")
    assert restore(job(), 2) == (2, "memory")
    first.save(state_of(4), 4)
    assert restore(job()) == (4, "storage")
    save(first, 5, persist=True)
    assert first.steps() == [4, 5] and restore(job()) == (5, "memory")
    shutil.rmtree(memory)
    assert restore(job()) == (5, "storage")
    save(first, 6)
    assert restore(job()) == (6, "memory")
    with pytest.raises(CheckpointError, match="has no step 3"):
        restore(job(), 3)


def test_a_persisted_step_is_written_from_the_copy_in_memory(job, root):
    task.copies.clear()
    state = state_of(1)
    report = job().save_async(state, 1).result()
    assert not task.copies.idle and report.bytes == state["sharded"].tensor.nbytes + 14
    spaces.load(loaded := state_of(-1), root / "step-1")
    check(loaded, 1)


def test_a_job_with_the_defaults_uses_no_memory_until_it_asks(root, memory, monkeypatch):
    monkeypatch.setattr(files, "DEFAULT", memory)
    checkpoints = save(Checkpoints(root), 1, 2, persist=True)
    assert not memory.exists() and sorted(os.listdir(root)) == ["step-1", "step-2"]
    save(checkpoints, 3)
    save(checkpoints, 4, persist=True)
    assert steps_in(memory) == [3, 4] and restore(Checkpoints(root)) == (4, "memory")


@pytest.mark.parametrize("in_memory", [False, True])
def test_the_later_of_two_saves_of_one_step_counts(job, in_memory):
    checkpoints = job()
    if in_memory:
        checkpoints.save(state_of(7), 1)
    save_async = checkpoints.save_async
    save_async(state_of(8), 1, persist=False)
    if in_memory:
        save_async(state_of(9), 1, persist=False).result()
    else:
        checkpoints.save(state_of(9), 1)
    state = state_of(-1)
    assert job().restore(state) == 1
    check(state, 9)
    assert checkpoints.persist() == 1
    spaces.load(state := state_of(-1), checkpoints._root.folder(1))
    check(state, 9)


@pytest.mark.parametrize("how", ["to memory", "to the root", "with spaces.save"])
def test_a_step_that_the_run_went_back_from_is_never_restored(job, root, memory, tmp_path, how):
    first = save(job(), 100, 200, persist=True)
    save(first, 300, 301)
    shutil.copytree(memory, tmp_path / "away")
    assert restore(job(), 100) == (100, "storage")
    second = job()
    assert restore(second) == (301, "memory")
    assert restore(second, 100) == (100, "storage")
    if how == "to memory":
        save(second, 150)
    elif how == "to the root":
        second.save(state_of(150), 150)
    else:
        spaces.save(state_of(150), root / "step-150")
    assert restore(job())[0] == 150 and (root / "abandoned-step-200").exists()
    # A host that was away meanwhile still has the old steps.
    away = Checkpoints(root, memory=tmp_path / "away")
    assert restore(away) == (100 if how == "to memory" else 150, "storage")


def test_a_run_may_go_back_within_its_memory(job):
    checkpoints = save(job(), 1, 2, 3)
    assert restore(checkpoints, 2) == (2, "memory")
    assert checkpoints.persist() == 2
    assert restore(job()) == (2, "memory")
    save(checkpoints, 3, 4)
    assert restore(job()) == (4, "memory")


def test_another_runs_steps_are_never_restored(job, root, memory, tmp_path):
    save(job(), 5, 6)
    assert restore(Checkpoints(tmp_path / "other", memory=memory)) == (None, None)
    shutil.copytree(root, tmp_path / "copy")
    assert restore(Checkpoints(tmp_path / "copy", memory=memory)) == (None, None)
    (tmp_path / "link").symlink_to(root)
    assert restore(Checkpoints(tmp_path / "link", memory=memory)) == (6, "memory")
    shutil.rmtree(root)
    assert restore(job()) == (None, None)
    save(job(), 1)
    assert restore(job()) == (1, "memory") and steps_in(memory) == [1]


def test_deleting_the_roots_steps_starts_the_run_afresh(job, root):
    save(save(job(), 1, persist=True), 2, 3)
    shutil.rmtree(root / "step-1")
    assert restore(job()) == (None, None)
    save(job(), 1)
    assert restore(job()) == (1, "memory")


def test_a_step_must_be_later_than_those_in_memory(job):
    first = save(job(), 5, 6)
    for step in 1, 6:
        with pytest.raises(CheckpointError, match=r"already has step (5, )?6 in memory.*restore"):
            job().save_async(state_of(step), step, persist=False)
        with pytest.raises(CheckpointError, match="in memory"):
            job().save(state_of(step), step)
    with pytest.raises(CheckpointError, match="already has step 6"):
        save(first, 4)
    with pytest.raises(CheckpointError, match="already has step 6"):
        first.save(state_of(4), 4)
    assert restore(job()) == (6, "memory")
    save(job(), 7)
    # The first job's line was ended by that save, and it begins another.
    save(first, 8)
    assert restore(job()) == (8, "memory")


@pytest.mark.parametrize("where", ["label", "tensor", "value", "index", "end"])
def test_damage_anywhere_in_a_file_gives_the_step_before(job, memory, where):
    def damage(step):
        path, label, *_ = file_of(memory, step)
        values = files.LABEL_BYTES + label.capacity
        index = values + label.values_bytes
        places = {"label": 30, "tensor": 9000, "value": values + 9, "index": index + 9}
        flip(path, places[where]) if where in places else os.truncate(path, 9000)

    save(job(), 1, 2)
    await_death(memory)
    damage(2)
    with pytest.warns(UserWarning, match="is damaged"):
        assert restore(job()) == (1, "memory")
    damage(1)
    state = state_of(-1)
    with pytest.raises(CheckpointError, match=r"No checkpoint .* is damaged.*spaces memory --free"):
        job().restore(state)
    check(state, -1)


def test_a_damaged_step_in_the_root_gives_way_to_an_older_one_in_memory(job, root):
    checkpoints = job()
    checkpoints.save(state_of(1), 1)
    save(checkpoints, 2)
    checkpoints.save(state_of(3), 3)
    flip(next((root / "step-3").glob("*.distcp")), 9000)
    with pytest.warns(UserWarning, match="Step 3 is passed over"):
        assert restore(job()) == (2, "memory")


def test_a_step_that_is_overwritten_while_it_is_read_is_not_restored(job):
    trainer, steps = save(job(), 1, 2), iter([(3, 4)])
    with inject("memory.reading", lambda: save(trainer, *next(steps, ()))):
        assert restore(job()) == (4, "memory")


def test_persist_writes_the_newest_step_once(job, root, memory):
    assert job().persist() is None
    checkpoints = save(job(keep=1), 1, persist=True)
    save(checkpoints, 2, 3)
    assert checkpoints.persist() == 3 and checkpoints.steps() == [3]
    stamp = (root / "step-3" / ".metadata").stat().st_mtime_ns
    assert checkpoints.persist() == 3
    assert (root / "step-3" / ".metadata").stat().st_mtime_ns == stamp
    save(checkpoints, 4)
    # Another program may rescue the step, and the job's line goes on.
    assert job().persist() == 4
    save(checkpoints, 5)
    assert restore(job()) == (5, "memory")
    shutil.rmtree(memory)
    assert restore(job()) == (4, "storage")
    with pytest.raises(CheckpointError, match="No step in memory can be persisted"):
        checkpoints.persist()


def test_persist_writes_the_step_before_a_failed_save(job):
    checkpoints = save(job(), 1)
    checkpoints.save_async({"f": lambda: 0}, 2, persist=False)
    assert checkpoints.persist() == 1
    with pytest.raises(spaces.LayoutError, match="cannot be pickled"):
        checkpoints.wait()


def test_a_model_comes_back_with_its_ties_its_optimizer_and_odd_tensors(job, root):
    def make(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5, bias=False))
        model[1].weight = model[0].weight
        odd = [torch.randn(3, 4).T, torch.randn(0, 2), torch.randn(()), torch.randn(3).bfloat16()]
        return {"model": model, "optim": torch.optim.AdamW(model.parameters()), "odd": odd, "e": {}}

    saved = make(0)
    saved["model"](torch.tensor([1])).sum().backward()
    saved["optim"].step()
    checkpoints = job()
    checkpoints.save_async(saved, 1, persist=False)
    checkpoints.persist()
    job().restore(from_memory := make(1))
    spaces.load(from_root := make(2), root / "step-1")
    for state in from_memory, from_root:
        for key in "model", "optim":
            ours, theirs = state[key].state_dict(), saved[key].state_dict()
            assert ours.pop("param_groups", None) == theirs.pop("param_groups", None)
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
        torch.testing.assert_close(state["odd"], saved["odd"], rtol=0, atol=0)
    with spaces.open_checkpoint(root / "step-1") as persisted:
        catalog = persisted._source.catalog()
        assert catalog.identity("model.0.weight") == catalog.identity("model.1.weight")


class Custom:
    pass


def test_a_restore_from_memory_runs_no_code_unless_it_is_trusted(job):
    job().save_async({"x": Custom()}, 1, persist=False).result()
    with pytest.raises(CheckpointError, match="Custom.*trust=True"):
        job().restore({"x": None})
    job(trust=True).restore(state := {"x": None})
    assert isinstance(state["x"], Custom)


@pytest.mark.parametrize("text", ["", "[]", '{"line": 1}', "[" * 10**5, " " * 2**21], ids=len)
def test_a_root_whose_marker_is_not_ours_has_no_steps_in_memory(job, root, text):
    save(job(), 1)
    (root / "memory.json").write_text(text)
    assert restore(job()) == (None, None)


def test_views_and_states_without_tensors_are_kept(job, space):
    space.register("x", torch.arange(6.0))
    checkpoints = job()
    checkpoints.save_async({"x": space.get_tensor("x")[2:]}, 1, persist=False).result()
    state, empty = {"x": torch.zeros(4)}, {}
    assert job().restore(state) == 1 and state["x"].tolist() == [2, 3, 4, 5]
    checkpoints.save_async({"n": 5}, 2, persist=False).result()
    assert job().restore(empty) == 2 and empty == {"n": 5}


def test_two_files_serve_all_saves_and_restarts_even_if_the_state_grows(job, memory):
    save(job(), 1, 2, 3)
    paths = {found.path for found in files_in(memory)}
    await_death(memory)
    checkpoints = job()
    restore(checkpoints)
    for step in 4, 5, 6:
        save(checkpoints, step)
        assert {found.path for found in files_in(memory)} == paths
    for step in 7, 8, 9:
        checkpoints.save_async({"x": torch.ones(step << 14)}, step, persist=False).result()
        assert steps_in(memory) == [step - 1, step] and len(files_in(memory)) == 2


def test_the_files_are_private_and_a_shared_folder_is_refused(job, memory):
    save(job(), 1)
    modes = {stat.S_IMODE(path.stat().st_mode) for path in memory.rglob("*")}
    assert modes == {0o700, 0o600}
    next(memory.iterdir()).chmod(0o777)
    checkpoints = job()
    assert restore(checkpoints) == (None, None)
    with pytest.raises(CheckpointError, match="only this user can open"):
        save(checkpoints, 2)


@pytest.mark.parametrize("error", [ZeroDivisionError, SystemExit])
def test_close_frees_the_memory_but_a_failed_block_keeps_it(job, root, memory, error, caplog):
    with pytest.raises(error), job() as checkpoints:
        save(checkpoints, 1, 2)
        raise error
    await_death(memory)
    with job() as checkpoints:
        assert checkpoints.steps() == []
    with job() as checkpoints:
        assert restore(checkpoints) == (2, "memory")
        checkpoints.save_async(state_of(3), 3, persist=False)
    assert "Step 3 was only in memory" in caplog.text
    assert not list(memory.iterdir()) and not list(root.iterdir())
    assert restore(job()) == (None, None)


def test_close_keeps_the_memory_only_for_a_failure_that_nobody_has_seen(job, memory):
    checkpoints = save(job(), 1)
    checkpoints.save_async({"f": lambda: 0}, 2, persist=False)
    with pytest.raises(spaces.LayoutError):
        checkpoints.close()
    assert restore(job()) == (1, "memory")
    assert checkpoints.save_async({"f": lambda: 0}, 2, persist=False).exception()
    checkpoints.close()
    assert not files_in(memory)
    assert eventually(lambda: str(memory) not in Path("/proc/self/maps").read_text())


def test_an_evaluator_that_closes_leaves_a_running_jobs_memory(job):
    trainer = save(job(), 1)
    with job() as evaluator:
        assert restore(evaluator) == (1, "memory")
    assert restore(job()) == (1, "memory")
    trainer.close()


def test_an_evaluator_that_closes_leaves_a_dead_jobs_steps_for_its_restart(job, memory):
    save(job(), 1)
    await_death(memory)
    with job() as evaluator:
        assert restore(evaluator) == (1, "memory")
    with job() as restarted:
        assert restore(restarted) == (1, "memory")
        assert restarted.persist() == 1
    assert not steps_in(memory)


def test_an_evaluator_that_persists_its_step_costs_the_trainer_no_later_one(job, memory):
    trainer = save(job(), 1)
    with job() as evaluator:
        assert restore(evaluator) == (1, "memory") and evaluator.persist() == 1
        # In a process of its own, the trainer would not hear of a new marker.
        line._marked[trainer._root.path] = trainer._line._id
        save(trainer, 2, 3)
        assert restore(job()) == (3, "memory")
        del trainer
        await_death(memory)
    assert restore(job()) == (3, "memory")


def test_jobs_that_go_on_without_a_restore_do_not_pile_up_files(job, memory):
    for step in range(1, 7):
        save(job(), step)
        assert len(files_in(memory)) <= 2
    assert restore(job()) == (6, "memory")


def test_nothing_is_removed_through_a_link_in_place_of_the_users_folder(job, memory, tmp_path):
    empty = tmp_path / "home" / "empty"
    empty.mkdir(parents=True), memory.mkdir()
    (memory / f"tensor-spaces-{os.geteuid()}").symlink_to(empty.parent)
    with pytest.raises(CheckpointError, match="only this user can open"):
        save(job(), 1)
    assert list(empty.parent.iterdir()) == [empty]


def test_a_dead_jobs_files_expire_and_a_living_jobs_do_not(memory, tmp_path):
    def run(name):
        return save(Checkpoints(tmp_path / name, memory=memory), len(name))

    run("d"), run("de")
    await_death(memory)
    living, long_ago = run("liv"), time.time() - files.EXPIRY_SECONDS - 60
    for step in 1, 3:
        os.utime(file_of(memory, step).path, (long_ago, long_ago))
    run("next")
    assert steps_in(memory) == [2, 3, 4]
    living.close()


@pytest.mark.parametrize(
    "options",
    [{"replicas": -1}, {"replicas": "1"}, {"memory": 5}, {"memory": ""}, {"memory": "s3://b/m"}],
)
def test_bad_settings_are_refused(root, options):
    with pytest.raises(spaces.SpacesError, match=next(iter(options))):
        Checkpoints(root, **options)


def test_a_memory_that_is_no_folder_fails_only_saves_that_need_it(job, memory, caplog):
    memory.touch()
    checkpoints = job()
    with pytest.raises(CheckpointError, match="cannot hold a step"):
        save(checkpoints, 1)
    save(checkpoints, 2, 3, persist=True)
    assert restore(job()) == (3, "storage")
    assert caplog.text.count("go to the root alone") == 1


@pytest.mark.parametrize("persisted", [1, 2])
def test_deleting_the_runs_only_step_ends_the_steps_in_memory_too(tmp_path, persisted):
    root, memory, state = tmp_path / "run", tmp_path / "memory", {"w": torch.ones(2)}
    checkpoints = spaces.Checkpoints(root, memory=memory)
    for step in 1, 2:
        checkpoints.save_async(state, step, persist=step == persisted).result()
    assert spaces.Checkpoints(root, memory=memory).restore(state) == 2
    shutil.rmtree(root / f"step-{persisted}")
    assert spaces.Checkpoints(root, memory=memory).restore(state) is None
    checkpoints.close()
