"""A sharded state whose every element shows its step and its place, and jobs that save it."""

import os
import signal
from pathlib import Path

import torch

import spaces
from benchmarks.machines import Machine
from spaces.adapters.shards import BoxShard
from spaces.checkpoint.memory import files
from spaces_core.geometry.boxes import Box
from tests.ranks import Job, inject_for_good

SHAPE = (96, 120)


def whole(step, shape=SHAPE):
    return torch.arange(shape[0] * shape[1], dtype=torch.float64).view(shape) + step * 1e7


def state_of(step, rank=0, size=1, dim=0, shape=SHAPE):
    """A tensor that is sharded along `dim`, one that every rank has, and two plain values."""
    start, stop = (shape[dim] * at // size for at in (rank, rank + 1))
    box = Box.whole(shape).with_range(dim, start, stop - start)
    shard = whole(step, shape).narrow(dim, start, stop - start).clone()
    return {
        "sharded": BoxShard(shape, box, shard),
        "copied": torch.full((7,), step, dtype=torch.int16),
        "step": step,
        "own": spaces.PerRank(f"{step} of {rank}", resize=lambda _, rank, __: f"? of {rank}"),
    }


def check(state, step, rank=0, size=1, dim=0, shape=SHAPE):
    expected = state_of(step, rank, size, dim, shape)
    assert torch.equal(state["sharded"].tensor, expected["sharded"].tensor)
    assert torch.equal(state["copied"], expected["copied"]) and state["step"] == step
    assert state["own"].value in (f"{step} of {rank}", f"? of {rank}")


def start(lab, root, places, **options):
    """A job with a rank at each place: a `Machine`, or else a folder that stands for one."""
    job = Job(lab.process() for _ in places)
    for process, place in zip(job, places):
        if isinstance(place, Machine):
            process.run(lambda me, host: host.enter(), place)
    lab.open(job, timeout=30)
    for process, place in zip(job, places):
        process.run(open_checkpoints, root, None if isinstance(place, Machine) else place, options)
    return job


def open_checkpoints(me, root, memory, options):
    me.checkpoints = spaces.Checkpoints(root, space=me.space, memory=memory, **options)


def save(me, *steps, shape=SHAPE, **options):
    for step in steps:
        state = state_of(step, me.rank, me.world_size, shape=shape)
        me.checkpoints.save_async(state, step, **{"persist": False, **options})
    me.checkpoints.wait()


def restore(me, dim=0, step=None, shape=SHAPE):
    """Gives the step and where it came from, once the state is known to be that step's."""
    state = state_of(-1, me.rank, me.world_size, dim, shape)
    step = me.checkpoints.restore(state, step)
    check(state, -1 if step is None else step, me.rank, me.world_size, dim, shape)
    return step, me.checkpoints.restored_from


def restored(job, *arguments):
    (outcome,) = set(job.run(restore, *arguments))
    return outcome


def kill(job):
    for process in job:
        process.kill()


def die_at(me, point):
    inject_for_good(me, point, lambda *_: os.kill(os.getpid(), signal.SIGKILL))


def files_in(memory):
    return [found for folder in files.folders(Path(memory)) for found in folder.files()]


def steps_in(memory, *, replicas=False):
    labels = [found.label for found in files_in(memory) if found.save]
    return sorted(label.save.step for label in labels if label.is_replica == replicas)


def file_of(memory, step, *, replica=False):
    found = (one for one in files_in(memory) if one.save and one.save.step == step)
    return next(one for one in found if one.label.is_replica == replica)


def flip(path, offset):
    with open(path, "r+b") as file:
        byte = os.pread(file.fileno(), 1, offset)
        os.pwrite(file.fileno(), bytes([byte[0] ^ 1]), offset)
