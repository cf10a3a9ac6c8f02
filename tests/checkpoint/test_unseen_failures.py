"""A background save that fails is raised by the next save, unless somebody has looked at it."""

import errno
from concurrent.futures import wait
from contextlib import nullcontext

import pytest

import spaces
from spaces_core.faults import inject
from tests.checkpoint.test_series import at


def fill_disk(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def failed_save(save, step, fails_here=True):
    """Gives the future, whose failure has not been looked at."""
    with inject("save.write", fill_disk) if fails_here else nullcontext():
        wait([future := save(at(step), step)])
    return future


def plain(root, save):
    return lambda state, step: save(state, root / f"step-{step}")


@pytest.mark.parametrize("is_plain", [False, True])
@pytest.mark.parametrize("blocks", [False, True])
def test_the_next_save_raises_on_all_ranks_and_the_one_after_works(
    group, tmp_path, is_plain, blocks
):
    def run(me):
        checkpoints = spaces.Checkpoints(tmp_path)
        first = plain(tmp_path, spaces.save_async) if is_plain else checkpoints.save_async
        blocking = plain(tmp_path, spaces.save) if is_plain else checkpoints.save
        failed_save(first, 1, fails_here=me.rank == 1)
        with pytest.raises(spaces.CheckpointError, match="save to .*step-1 failed.*No space left"):
            (blocking if blocks else first)(at(2), 2)
        checkpoints.wait()
        first(at(3), 3).result()
        return checkpoints.steps()

    assert group(2).run(run) == [[3]] * 2


def test_a_job_whose_saves_all_fail_hears_of_it_again_and_again(tmp_path):
    checkpoints = spaces.Checkpoints(tmp_path)
    for step in (1, 3):
        future = failed_save(checkpoints.save_async, step)
        with pytest.raises(spaces.CheckpointError, match=f"step-{step} failed") as caught:
            checkpoints.save_async(at(0), step + 1)
        assert caught.value.errno == errno.ENOSPC and caught.value.__cause__ is future.exception()


@pytest.mark.parametrize("looker", [0, 1])
def test_one_rank_that_looks_is_enough(group, tmp_path, looker):
    def run(me):
        checkpoints = spaces.Checkpoints(tmp_path)
        future = failed_save(checkpoints.save_async, 1)
        if me.rank == looker:
            assert "No space left" in str(future.exception())
        for step in (2, 3):
            checkpoints.save_async(at(step), step)
        checkpoints.wait()
        return checkpoints.steps()

    assert group(2).run(run) == [[2, 3]] * 2


@pytest.mark.parametrize("look", ["result", "callback", "wait"])
def test_a_failure_that_was_looked_at_is_not_raised_again(tmp_path, look):
    checkpoints, seen = spaces.Checkpoints(tmp_path), []
    future = failed_save(checkpoints.save_async, 1)
    if look == "callback":
        future.add_done_callback(lambda done: seen.append(done.exception()))
    else:
        with pytest.raises(spaces.CheckpointError, match="No space left"):
            future.result() if look == "result" else checkpoints.wait()
    checkpoints.save(at(2), 2)
    assert checkpoints.steps() == [2]


def test_neither_a_restore_nor_a_bad_call_hides_the_failure(tmp_path):
    checkpoints = spaces.Checkpoints(tmp_path)
    failed_save(checkpoints.save_async, 1)
    assert checkpoints.restore(at(0)) is None
    with pytest.raises(spaces.SettingError, match="negative"):
        checkpoints.save(at(0), -1)
    with pytest.raises(spaces.CheckpointError, match="step-1 failed"):
        checkpoints.save(at(2), 2)
