"""A save that fails or is killed leaves the old checkpoint or the new one, and never a mixture."""

import errno
import os
import resource
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import spaces
from spaces_core.errors import CheckpointError
from tests.checkpoint.stock import stock_load
from tests.data import arange
from tests.ranks import inject_for_good


def save_step(me, path, step, how=spaces.save, **options):
    if not hasattr(me, "mesh"):
        me.mesh = init_device_mesh("cpu", (me.world_size,))
    rows = (arange(me.world_size, 4096) + step)[me.rank : me.rank + 1]
    state = {key: DTensor.from_local(rows.clone(), me.mesh, [Shard(0)]) for key in "abc"}
    return how(state | {"step": step}, path, **options)


def saved_step(path):
    """The one step that all of the checkpoint is from, by both loaders."""
    spaces.load(ours := {}, path)
    for state in (ours, stock_load(path)):
        for key in "abc":
            assert torch.equal(state[key], arange(*state[key].shape) + ours["step"])
    return ours["step"]


def in_background(*args, **options):
    return spaces.save_async(*args, **options).result()


def die_at(me, place):
    """The place is a fault point, or before or after a function of `os`."""
    when, _, name = place.partition(" ")

    def die(*args, **options):
        if when == "after":
            original(*args, **options)
        os.kill(os.getpid(), signal.SIGKILL)

    if name:
        original = getattr(os, name)
        setattr(os, name, die)
    else:
        inject_for_good(me, place, die)


# Who dies, where, and the step that the path then has.
PHASES = {
    "describe": (1, "save.describe", 1),
    "assign": (0, "save.assigned", 1),
    "before writing": (1, "save.write", 1),
    "mid-file": (1, "after writev", 1),
    "rank 0 mid-file": (0, "after writev", 1),
    "synced, not reported": (1, "save.written", 1),
    "before the commit": (0, "save.commit", 1),
    "metadata written": (0, "before replace", 1),
    "committed": (0, "after replace", 2),
    "removing old files": (0, "after unlink", 2),
    "reported": (1, "save.done", 2),
}


@pytest.mark.parametrize("phase", PHASES)
def test_a_rank_is_killed(lab, tmp_path, phase):
    victim, place, step = PHASES[phase]
    job = lab.group(2)
    job.run(save_step, tmp_path, 1)
    job[victim].run(die_at, place)
    for process in job:
        process.start(save_step, tmp_path, 2, in_background if len(phase) % 2 else spaces.save)
    with pytest.raises(EOFError):
        job[victim].result()
    if phase == "reported":
        job[1 - victim].result()
    else:
        with pytest.raises(spaces.PeerUnavailableError, match=f"Rank {victim} "):
            job[1 - victim].result()
    assert saved_step(tmp_path) == step

    (tmp_path / "notes.txt").write_text("mine")
    spaces.save({"x": 1}, tmp_path)
    assert sorted(path.suffix for path in tmp_path.iterdir()) == ["", ".distcp", ".txt"]


@pytest.mark.parametrize("full", [0, 1])
@pytest.mark.parametrize("how", [spaces.save, in_background])
def test_a_full_disk_fails_every_rank_and_the_next_save_works(ranks, tmp_path, how, full):
    def run(me):
        save_step(me, tmp_path, 1, how)
        before, limits = sorted(tmp_path.iterdir()), resource.getrlimit(resource.RLIMIT_FSIZE)
        dist.barrier()
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]) if me.rank == full else limits)
        try:
            with pytest.raises(CheckpointError, match=rf"Rank {full} .*large.*__{full}_") as caught:
                save_step(me, tmp_path, 2, how)
            assert caught.value.errno == errno.EFBIG
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert sorted(tmp_path.iterdir()) == before

    ranks.run(run)
    assert saved_step(tmp_path) == 1
    ranks.run(save_step, tmp_path, 3, how)
    assert saved_step(tmp_path) == 3


def test_a_state_that_fails_on_one_rank_fails_on_all(ranks, tmp_path):
    class Broken:
        def state_dict(self):
            raise ZeroDivisionError("in user code")

        load_state_dict = print

    def run(me):
        with pytest.raises(spaces.SpacesError, match="Rank 2 .*ZeroDivisionError: in user code"):
            spaces.save({"x": Broken() if me.rank == 2 else 0}, tmp_path / "new")
        with pytest.raises(ValueError, match="Ranks 0 and 3 must save with the same policy"):
            spaces.save({}, tmp_path / "new", policy="in_place" if me.rank == 3 else "majority")

    ranks.run(run)
    assert not list(tmp_path.iterdir())


def test_ranks_that_do_not_share_the_folder_commit_nothing(ranks, tmp_path):
    def run(me):
        (folder := tmp_path / str(me.rank)).mkdir()
        with pytest.raises(CheckpointError, match=r"Rank \d saves to .* but rank 0 to .*/0\. All"):
            save_step(me, folder, 1)
        # Even if rank 0 could write all of it.
        with pytest.raises(CheckpointError, match="shared file system"):
            spaces.save({"x": 1}, folder)

    ranks.run(run)
    assert not list(tmp_path.glob("*/*"))


def test_one_folder_may_have_another_name_on_each_rank(ranks, tmp_path):
    (tmp_path / "real").mkdir()

    def run(me):
        (mount := tmp_path / f"mount{me.rank}").symlink_to("real")
        for step in range(3):
            save_step(me, mount / "ck", step)

    ranks.run(run)
    assert saved_step(tmp_path / "real" / "ck") == 2


def test_a_rank_that_never_comes_or_hangs_is_named(lab, tmp_path):
    job = lab.job(2, timeout=1)

    def run(me, step):
        spaces.save({"step": step, str(me.rank): arange(2)}, tmp_path, me.space)

    job.run(run, 1)
    job[1].run(lambda me: setattr(os, "fsync", lambda fd: time.sleep(60)))
    job[1].start(run, 2)
    with pytest.raises(spaces.PeerUnavailableError, match="rank 1 to finish the save"):
        job[0].run(run, 2)
    with pytest.raises(spaces.PeerUnavailableError, match="rank 1 to join the save"):
        job[0].run(run, 3)
    assert stock_load(tmp_path)["step"] == 1


def test_an_interrupted_rank_does_not_keep_the_others_waiting(lab, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    job = lab.job(2, timeout=1000)
    job[1].run(lambda me: setattr(os, "fsync", interrupt))
    for process in job:
        process.start(lambda me: spaces.save({str(me.rank): arange(2)}, tmp_path, me.space))
    with pytest.raises(spaces.PeerUnavailableError, match="Rank 1 "):
        job[0].result()
    assert not list(tmp_path.iterdir())


def test_a_path_that_is_a_file_is_named(tmp_path):
    (path := tmp_path / "file").write_text("mine")
    with pytest.raises(CheckpointError, match=str(path)):
        spaces.save({"x": 1}, path)
    assert path.read_text() == "mine"


def test_all_is_on_the_disk_before_the_commit_and_the_old_files_go_last(tmp_path, monkeypatch):
    spaces.save({"x": 1}, tmp_path)
    calls = []

    def spy(name, describe):
        original = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *a: (calls.append(describe(*a)), original(*a))[1])

    spy("fsync", lambda fd: "sync" + os.path.splitext(os.readlink(f"/proc/self/fd/{fd}"))[1])
    spy("replace", lambda *_: "replace")
    spy("unlink", lambda *_: "unlink")
    spaces.save({"x": 2}, tmp_path)
    assert calls == ["sync.distcp", "sync.tmp", "sync", "replace", "sync", "unlink"]


def test_short_writes_are_continued(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "writev", lambda fd, parts: os.write(fd, b"".join(parts)[:100]))
    spaces.save({"x": arange(99), "y": arange(3)}, tmp_path)
    assert torch.equal(stock_load(tmp_path)["x"], arange(99))
