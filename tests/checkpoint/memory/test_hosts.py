"""Hosts that are network namespaces, each with a /dev/shm of its own."""

import errno
import os
import shutil

import pytest
import torch

import spaces
from tests.checkpoint.memory import jobs
from tests.checkpoint.memory.jobs import files_in, restored, save, start, steps_in
from tests.ranks import Job

MB = 1 << 20
# 12 MiB of float64.
LARGE = (1536, 1024)


def used(machine):
    return sum(found.nbytes for found in files_in(machine.shm))


def save_large(me, *steps, **options):
    save(me, *steps, shape=LARGE, **options)


def test_a_host_sends_its_share_once_and_the_step_outlives_it(lab, root, cluster):
    first, second, third = hosts = cluster(3)
    job = start(lab, root, hosts)
    job.run(save_large, 1, 2)
    before = [machine.host.sent_bytes() for machine in hosts]
    job.run(save_large, 3)
    for machine, earlier in zip(hosts, before):
        assert 4 * MB < machine.host.sent_bytes() - earlier < 4.3 * MB
        assert 16 * MB < used(machine) < 16.1 * MB
    jobs.kill(job)
    first.host.set_link("down")
    job = start(lab, root, [third, second, third, second])
    assert restored(job, 1, None, LARGE) == (3, "memory")
    job.run(save_large, 4, 5)
    # Each host has two ranks with 3 MiB, and as much in replicas, and each is there twice.
    assert all(24 * MB < used(machine) < 24.2 * MB for machine in (second, third))
    job.run(lambda me: me.checkpoints.close())
    assert not list(second.shm.glob("tensor-spaces*")) + list(third.shm.glob("tensor-spaces*"))


def test_hosts_that_hold_the_same_pieces_send_nothing(lab, root, cluster):
    def save_whole(me, step):
        me.checkpoints.save_async({"x": jobs.whole(step, LARGE)}, step, persist=False).result()

    hosts = cluster(2)
    job = start(lab, root, hosts)
    job.run(save_whole, 1)
    assert all(machine.host.sent_bytes() < 0.1 * MB for machine in hosts)
    assert not any(steps_in(machine.shm, replicas=True) for machine in hosts)
    jobs.kill(job)
    state = {"x": torch.zeros(LARGE, dtype=torch.float64)}
    (alone,) = start(lab, root, hosts[1:])
    assert alone.run(lambda me: (me.checkpoints.restore(state), state["x"][0, 1])) == (1, 1e7 + 1)


def test_a_small_or_full_tmpfs_is_a_clear_error_and_costs_no_persisted_step(lab, root, cluster):
    def refused(me, step):
        with pytest.raises(spaces.CheckpointError, match=r"/dev/shm has no room.*--shm-size") as it:
            save_large(me, step)
        assert it.value.errno == errno.ENOSPC

    # There is room for one step with its replica, and for a part of the next.
    hosts = cluster(2, 20 * MB)
    job = start(lab, root, hosts)
    job.run(save_large, 1)
    job.run(refused, 2)
    job.run(refused, 3)
    job.run(lambda me: save_large(me, 4, persist=True))
    assert restored(job, 0, 1, LARGE) == (1, "memory")
    job.run(lambda me: me.checkpoints.close())

    # Another program takes all the room that is left between two saves.
    job = start(lab, root.with_name("other"), hosts)
    job.run(save, 1, 2)
    with open(hosts[0].shm / "filler", "wb") as filler:
        os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(hosts[0].shm).free)
    job.run(save, 3, 4)
    job.run(refused, 5)
    assert restored(job) == (4, "memory")


def test_a_job_with_the_defaults_leaves_a_tiny_tmpfs_alone(lab, root, cluster):
    (machine,) = cluster(1, MB)
    job = start(lab, root, [machine] * 2)
    job.run(lambda me: save_large(me, 1, 2, persist=True))
    jobs.kill(job)
    assert not files_in(machine.shm)
    assert restored(Job(start(lab, root, [machine])), 0, None, LARGE) == (2, "storage")
