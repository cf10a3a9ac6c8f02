"""Full disks, shared file systems and rival jobs: a save clears what is dead, and nothing else."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
import torch
import torch.distributed.checkpoint as dcp

import spaces
from spaces.collectives import barrier
from spaces.storage import claim
from spaces.storage.claim import process_state
from spaces_core.errors import CheckpointError
from spaces_core.faults import inject
from tests.checkpoint.stock import stock_load
from tests.checkpoint.test_safetensors import load_folder

FORMATS = ["dcp", "safetensors"]
RANK_BYTES = 1 << 20


@pytest.fixture
def mount(tmp_path):
    """Runs a command that takes a mount point last, and gives that. List it before `lab`."""

    def mount(name, *command, undo):
        (point := tmp_path / name).mkdir()
        if not shutil.which(command[0]):
            pytest.skip(f"needs {command[0]}")
        if (done := subprocess.run([*command, point], capture_output=True, text=True)).returncode:
            pytest.skip(f"cannot mount here: {done.stderr}")
        stack.callback(subprocess.run, [*undo, point], check=True)
        return point

    with ExitStack() as stack:
        yield mount


@pytest.fixture
def small_disk(mount):
    """Has room for 2.4 checkpoints of two ranks."""
    size = f"size={int(2.4 * 2 * RANK_BYTES)}"
    return mount("disk", "mount", "-t", "tmpfs", "-o", size, "tmpfs", undo=["umount", "-l"])


@pytest.fixture
def two_mounts(mount, tmp_path):
    """One folder as two hosts see it: each mount has its own cache and its own locks."""
    (shared := tmp_path / "shared").mkdir()
    command = ["bindfs", "--no-allow-other", "-o", "negative_timeout=30", shared]
    return [mount(name, *command, undo=["fusermount", "-uz"]) for name in "ab"]


@pytest.fixture(params=["one host", "two hosts", "two mounts"])
def rivals(request, tmp_path):
    """One path as another job sees it and as this process does, and that job's variables."""
    other_host = {} if request.param == "one host" else {"SPACES_HOST_ID": "another"}
    roots = request.getfixturevalue("two_mounts") if "mounts" in request.param else [tmp_path] * 2
    return roots[0] / "latest", roots[1] / "latest", other_host


def save_step(me, path, step, format="dcp"):
    """Each rank writes one tensor."""
    state = {f"x{getattr(me, 'rank', 0)}": torch.full((RANK_BYTES // 4,), float(step))}
    spaces.save(state, path, getattr(me, "space", None), format=format)


def saved_steps(path, format="dcp"):
    state = stock_load(path) if format == "dcp" else load_folder(path)
    return [value for key in sorted(state) for value in state[key].unique().tolist()]


def signal_at(me, point, number, times=1):
    """Have the process signal itself once it has reached a fault point so many times."""
    counts = itertools.count(1)
    me.faults = ExitStack()
    me.faults.enter_context(
        inject(f"storage.{point}", lambda *_: next(counts) == times and signal.raise_signal(number))
    )


def kill_in_a_save(job, victim, point, *args, times=1):
    job[victim].run(signal_at, point, signal.SIGKILL, times)
    for process in job:
        process.start(save_step, *args)
    for process in job:
        with pytest.raises(EOFError if process is job[victim] else spaces.SpacesError):
            process.result()


def start_and_pause(me, *args):
    """Leaves a save running that has written its data. `finish` lets it go on."""
    written, me.go = threading.Event(), threading.Event()

    def run():
        with inject("storage.wrote", lambda *_: (written.set(), me.go.wait(60))):
            save_step(me, *args)

    me.saving = ThreadPoolExecutor(1).submit(run)
    assert written.wait(60)


def finish(me):
    me.go.set()
    me.saving.result(60)


def let_the_lease_pass(folder):
    (path,) = folder.glob(".save.*")
    os.utime(path, (time.time() - claim.LEASE_SECONDS,) * 2)


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("format", FORMATS)
def test_the_save_after_a_killed_one_fits_on_a_small_disk(small_disk, lab, format, victim):
    path = small_disk / "latest"
    job = lab.job(2)
    job.run(save_step, path if format == "dcp" else small_disk / "first", 1, format)
    kill_in_a_save(job, victim, "wrote", path, 2, format, times=1 + FORMATS.index(format))
    lab.job(2).run(save_step, path, 3, format)
    assert saved_steps(path, format) == [3, 3] and len(os.listdir(path)) == 3


@pytest.mark.parametrize("point", ["wrote", "renamed"])
def test_orphans_go_before_the_next_save_writes_and_nothing_else_does(lab, tmp_path, point):
    for name in ("notes.tmp", "__0_mine.distcp", "__7_0.distcp", "model-1-of-2.safetensors"):
        (tmp_path / name).write_text("not a save's")
    foreign = set(os.listdir(tmp_path))
    save_step(None, tmp_path, 1)
    (tmp_path / "__7_0.distcp").write_text("a stock save that is running")
    kill_in_a_save([lab.process()], 0, point, tmp_path, 2)

    def look(path, _):
        assert saved_steps(tmp_path) == [1 if point == "wrote" else 2]
        # The checkpoint's two files and this save's two.
        assert len(set(os.listdir(tmp_path)) - foreign) == 4
        assert foreign <= set(os.listdir(tmp_path))

    with inject("storage.wrote", look):
        save_step(None, tmp_path, 3)


def test_orphans_beside_a_stock_checkpoint_go(lab, tmp_path):
    dcp.save({"x0": torch.ones(2)}, checkpoint_id=tmp_path, no_dist=True)
    before = set(os.listdir(tmp_path))
    kill_in_a_save([lab.process()], 0, "wrote", tmp_path, 2)
    with inject("storage.wrote", lambda *_: 1 / 0), pytest.raises(CheckpointError):
        save_step(None, tmp_path, 3)
    assert set(os.listdir(tmp_path)) == before and saved_steps(tmp_path) == [1]


@pytest.mark.parametrize("index", ["damaged", "out of date"])
def test_no_data_is_removed_on_the_word_of_a_doubtful_index(tmp_path, index):
    save_step(None, tmp_path, 1)
    old = (tmp_path / ".metadata").read_bytes()
    save_step(None, tmp_path, 2)
    (tmp_path / ".metadata").write_bytes(old[:-30] if index == "damaged" else old)
    (tmp_path / f"__0_{'a' * 16}.distcp").touch()
    before = set(os.listdir(tmp_path))
    with inject("storage.wrote", lambda *_: 1 / 0), pytest.raises(CheckpointError):
        save_step(None, tmp_path, 3)
    assert set(os.listdir(tmp_path)) == before


@pytest.mark.parametrize("named", [1, 2])
def test_shards_that_a_killed_save_had_named_do_not_block_the_next(lab, tmp_path, named):
    kill_in_a_save(lab.job(2), 0, "renamed", tmp_path, 1, "safetensors", times=named)
    assert len(list(tmp_path.glob("*.safetensors"))) == named
    save_step(None, tmp_path, 2, "safetensors")
    assert os.listdir(tmp_path) == ["model.safetensors"]


@pytest.mark.parametrize("format", FORMATS)
def test_a_second_job_is_refused_and_the_first_commits(rivals, lab, format):
    theirs, ours, variables = rivals
    first = lab.process(**variables)
    first.run(start_and_pause, theirs, 1, format)
    with pytest.raises(CheckpointError, match="Another job is saving"):
        save_step(None, ours, 2, format)
    first.run(finish)
    assert saved_steps(theirs, format) == [1] and not list(theirs.glob("*.tmp"))


def test_a_dead_job_does_not_block_the_next(rivals, lab):
    theirs, ours, variables = rivals
    kill_in_a_save([lab.process(**variables)], 0, "wrote", theirs, 1)
    if variables:
        let_the_lease_pass(theirs)
    save_step(None, ours, 2)
    assert saved_steps(ours) == [2] and len(os.listdir(ours)) == 2


@pytest.mark.slow
def test_a_job_that_has_just_died_on_another_host_is_waited_out(lab, tmp_path):
    kill_in_a_save([lab.process(SPACES_HOST_ID="another")], 0, "wrote", tmp_path, 1)
    save_step(None, tmp_path, 2)
    assert saved_steps(tmp_path) == [2]


@pytest.mark.parametrize("format", FORMATS)
def test_a_frozen_job_keeps_the_folder_or_else_cannot_commit(rivals, lab, format):
    """Only on its own host can it be told from a dead one."""
    theirs, ours, variables = rivals
    first = lab.process(**variables)
    first.run(start_and_pause, theirs, 1, format)
    first.freeze()
    let_the_lease_pass(theirs)
    with suppress(CheckpointError):
        save_step(None, ours, 2, format)
    first.thaw()
    with pytest.raises(CheckpointError, match="Another job took") if variables else ExitStack():
        first.run(finish)
    assert saved_steps(ours, format) == [2 if variables else 1] and not list(ours.glob("*.tmp"))


def test_a_job_that_loses_the_folder_just_before_its_rename_commits_nothing(lab, tmp_path):
    first = lab.process(SPACES_HOST_ID="another")
    first.run(signal_at, "renaming", signal.SIGSTOP)
    first.start(save_step, tmp_path, 1)
    while process_state(first.pid) != "stopped":
        assert first.busy(0.01)
    let_the_lease_pass(tmp_path)
    save_step(None, tmp_path, 2)
    first.thaw()
    with pytest.raises(CheckpointError, match="Another job took"):
        first.result()
    assert saved_steps(tmp_path) == [2] and len(os.listdir(tmp_path)) == 2


def test_of_two_claims_made_at_once_one_holds(tmp_path):
    both, met = threading.Barrier(2, timeout=60), set()

    def meet_once():
        if threading.get_ident() not in met:
            met.add(threading.get_ident())
            both.wait()

    claims = [claim.FolderClaim(tmp_path, digit * 16, "index") for digit in "01"]
    with inject("claim.made", meet_once), ThreadPoolExecutor(2) as pool:
        errors = [taking.exception() for taking in [pool.submit(one.take) for one in claims]]
    for one in claims:
        one.release()
    assert {type(error) for error in errors} == {type(None), CheckpointError}


def test_a_child_that_outlives_a_killed_save_does_not_hold_the_folder(lab, tmp_path):
    def fork(me):
        if not (child := os.fork()):
            time.sleep(120)
            os._exit(0)
        return child

    parent = lab.process()
    parent.run(start_and_pause, tmp_path, 1)
    child = parent.run(fork)
    try:
        parent.kill()
        save_step(None, tmp_path, 2)
    finally:
        os.kill(child, signal.SIGKILL)
    assert saved_steps(tmp_path) == [2] and len(os.listdir(tmp_path)) == 2


@pytest.mark.parametrize("format", FORMATS)
def test_a_cached_miss_does_not_fail_a_save(two_mounts, lab, format):
    def run(me):
        path = two_mounts[me.rank] / "run" / "latest"
        assert not os.path.exists(path)
        barrier(me.space)
        save_step(me, path, 1, format)
        return saved_steps(path, format)

    assert lab.job(2).run(run) == [[1, 1]] * 2


def test_a_file_system_without_renames_is_refused_before_any_data(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(claim, "_renaming_devices", set())
    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, refuse)
    with (
        inject("storage.wrote", lambda *_: 1 / 0),
        pytest.raises(CheckpointError, match="cannot rename.*s3://"),
    ):
        save_step(None, tmp_path, 1)
