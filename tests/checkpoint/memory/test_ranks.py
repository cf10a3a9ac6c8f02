"""Several ranks, with a folder in place of each host's memory."""

import copy
import shutil
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import spaces
from spaces.checkpoint.memory.parts import Chunk
from spaces.checkpoint.memory.placement import place
from spaces_core.faults import inject
from spaces_core.geometry.boxes import Box
from tests.checkpoint.memory import jobs
from tests.checkpoint.memory.jobs import file_of, flip, restored, save, start, state_of, steps_in
from tests.events import eventually
from tests.ranks import inject_for_good


@pytest.fixture
def hosts(tmp_path):
    return [tmp_path / name for name in "abcd"]


def test_a_step_outlives_its_job_and_a_host_and_fits_any_layout(lab, root, hosts):
    a, b, c, d = hosts
    job = start(lab, root, [a, a, b, c])
    job.run(save, 1, 2, 3)
    jobs.kill(job)
    assert steps_in(a) == [2, 2, 3, 3] and steps_in(b, replicas=True) == [2, 3]
    shutil.rmtree(a)
    job = start(lab, root, [c, d, b])
    assert restored(job, 1) == (3, "memory")
    assert job.run(lambda me: me.checkpoints.persist()) == [3] * 3
    job.run(save, 4, 5)
    assert steps_in(b) + steps_in(b, replicas=True) == [4, 5, 4, 5]
    spaces.load(state := state_of(-1), root / "step-3")
    jobs.check(state, 3)
    with pytest.warns(UserWarning, match="Step 4, 5 is passed over.*more hosts were lost"):
        assert spaces.Checkpoints(root, memory=b).restore(state) == 3


def test_a_replica_stands_in_for_damaged_bytes(lab, root, hosts):
    def restore(me):
        with pytest.warns(UserWarning, match="checksum of 'sharded' does not match"):
            return jobs.restore(me)

    job = start(lab, root, hosts[:2])
    job.run(save, 1, 2)
    flip(file_of(hosts[0], 2).path, 9000)
    assert job.run(restore) == [(2, "memory")] * 2
    flip(file_of(hosts[1], 2, replica=True).path, 9000)
    assert job.run(restore) == [(1, "memory")] * 2


def test_a_rank_that_is_a_step_ahead_leaves_the_last_step_whole(lab, root, hosts):
    job = start(lab, root, hosts[:1] * 2)
    job.run(save, 1)
    job[1].run(inject_for_good, "memory.committed", lambda: threading.Event().wait())
    job[1].start(save, 2)
    # Rank 0 would wait for rank 1 to leave the call.
    job[0].run(lambda me: setattr(me.checkpoints._ranks.queue().client, "timeout", 0.5))
    job[0].run(save, 2)
    job[0].run(jobs.die_at, "memory.copied")
    job[0].start(save, 3)
    with pytest.raises(EOFError):
        job[0].result()
    jobs.kill(job)
    assert steps_in(hosts[0]) == [1, 2, 2]
    assert restored(start(lab, root, hosts[:1])) == (2, "memory")


def test_a_rank_that_has_missed_a_commit_keeps_that_step(lab, root, hosts):
    def miss_the_commit(me):
        with inject("memory.committed", lambda: 1 / 0), pytest.raises(ZeroDivisionError):
            save(me, 2)

    job = start(lab, root, hosts[:1] * 2)
    job.run(save, 1)
    job[1].start(miss_the_commit)
    job[0].run(save, 2)
    job[1].result()
    # Rank 0 reuses its file of step 1, so rank 1 must not reuse its file of step 2.
    job[1].run(jobs.die_at, "memory.unsealed")
    job[1].start(save, 3)
    with pytest.raises(spaces.PeerUnavailableError):
        job[0].run(save, 3)
    jobs.kill(job)
    assert restored(start(lab, root, hosts[:1])) == (2, "memory")


def test_a_save_that_the_ranks_disagree_on_fails_and_is_never_restored(lab, root, hosts):
    def disagree(me):
        def refused(error, match, state, step=2, persist=False):
            with pytest.raises(error, match=match):
                me.checkpoints.save_async(state, step, persist=persist).result()

        state = state_of(2, me.rank, 2)
        refused(spaces.LayoutError, "different values", state | {"x": torch.tensor([me.rank])})
        refused(spaces.LayoutError, "must mean the same", state | {"x": me.rank})
        refused(spaces.SettingError, "persist=False.*persist=True", state, persist=bool(me.rank))
        refused(spaces.IncompleteTensorError, "no holder", state_of(2, me.rank, 3))

    job = start(lab, root, hosts[:2])
    job.run(save, 1)
    job.run(disagree)
    assert restored(job) == (1, "memory")
    job.run(save, 2)
    assert restored(job) == (2, "memory")
    job.run(lambda me: me.checkpoints.close())
    assert not any(list(host.iterdir()) for host in hosts[:2])


def test_a_plan_is_reused_only_while_the_layouts_and_the_likeness_of_copies_stay(lab, root, hosts):
    def run(me):
        model, plans = nn.Linear(8, 8), []
        model.register_buffer("seen", torch.zeros(1))
        nn.init.constant_(model.weight, 1), nn.init.constant_(model.bias, 1)
        extra, steps = {}, iter(range(99))

        def save_and_restore(**more):
            step = next(steps)
            state = state_of(step, me.rank, 2) | {"model": model} | extra | more
            me.checkpoints.save_async(state, step, persist=False).result()
            plans.append(me.checkpoints._plans.duty.plan_id)
            # The first host alone has the step.
            other = spaces.Checkpoints(root, space=me.space, memory=hosts[0])
            loaded = state_of(-1, me.rank, 2) | {"model": copy.deepcopy(model).apply(wipe)} | extra
            assert other.restore(loaded) == step and loaded["model"].seen == model.seen
            jobs.check(loaded, step, me.rank, 2)

        def wipe(module):
            module.seen.fill_(-1)

        save_and_restore(), save_and_restore()
        for _ in range(2):
            model.seen += me.rank
            model.weight.data += 0.001 * me.rank
            save_and_restore()
        if me.rank:
            extra["new"] = torch.ones(2)
        save_and_restore(), save_and_restore()
        assert [plans.index(plan) for plan in plans] == [0, 0, 2, 2, 4, 4]
        for wrong in {"step": me.rank}, {"copied": torch.full((7,), me.rank, dtype=torch.int16)}:
            with pytest.raises(spaces.LayoutError, match="PerRank"):
                save_and_restore(**wrong)
            save_and_restore(), save_and_restore()
        model.weight.data += 5 * me.rank
        with pytest.raises(spaces.LayoutError, match=r"different values for 'model\.weight'"):
            save_and_restore()

    start(lab, root, hosts[:2]).run(run)


def test_a_rank_that_skips_a_save_costs_only_that_step(lab, root, hosts):
    def save_all_but(me, skipped):
        failed = []
        for step in {1, 2, 3, 4} - {skipped[me.rank]}:
            try:
                save(me, step)
            except spaces.SpacesError:
                failed.append(step)
        return failed

    job = start(lab, root, hosts[:2])
    assert job.run(save_all_but, [None, 3]) == [[3], []]
    assert restored(job) == (4, "memory") and restored(job, 0, 2) == (2, "memory")


def test_a_step_that_another_host_loses_during_the_read_is_not_restored(lab, root, hosts):
    def restore(me):
        def wait_for_the_trainer():
            (root / f"reading {me.rank}").touch()
            assert eventually((root / "moved on").exists)

        with inject("memory.reading", wait_for_the_trainer):
            return jobs.restore(me, 1)

    trainer = start(lab, root, hosts[:2])
    trainer.run(save, 1)
    evaluator = start(lab, root, hosts[:2])
    for process in evaluator:
        process.start(restore)
    assert eventually(lambda: len(list(root.glob("reading*"))) == 2)
    trainer.run(save, 2, 3)
    (root / "moved on").touch()
    assert [process.result() for process in evaluator] == [(3, "memory")] * 2


def _trained(layout, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 5), nn.BatchNorm1d(5))
    if layout == "fsdp2":
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    elif layout == "tp":
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        parallelize_module(model, init_device_mesh("cpu", (dist.get_world_size(),)), plan)
    elif layout == "fsdp1":
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    elif layout == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, foreach=False)
    return {"model": model, "optim": optimizer, "rng": spaces.RandomState()}


def _step(state):
    loss = state["model"](torch.arange(24.0).view(4, 6).sin()).square().mul(torch.arange(5)).sum()
    loss.backward()
    state["optim"].step()
    state["optim"].zero_grad()
    return loss.item()


@pytest.mark.parametrize(
    ("saved", "loaded"), [("fsdp2", "tp"), ("fsdp1", "fsdp2"), ("tp", "ddp"), ("ddp", "fsdp1")]
)
def test_training_goes_on_under_another_layout(group, root, hosts, saved, loaded):
    def train(me):
        state = _trained(saved, 0)
        checkpoints = spaces.Checkpoints(root, memory=hosts[me.rank])
        for step in 1, 2:
            _step(state)
            checkpoints.save_async(state, step, persist=False, overlap=True)
        losses = [_step(state), _step(state)]
        checkpoints.wait()
        return losses

    def resume(me):
        state = _trained(loaded, 1)
        checkpoints = spaces.Checkpoints(root, memory=hosts[1 + me.rank])
        assert checkpoints.restore(state) == 2
        return [_step(state), _step(state)]

    losses = group(2).run(train)[0]
    assert group(2).run(resume)[0] == pytest.approx(losses, rel=1e-3)


def test_each_rank_gets_its_own_buffers_back(group, root, hosts):
    def run(me):
        def model(value):
            made = nn.Module()
            made.register_buffer("seen", torch.tensor([value]))
            made.register_buffer("running_mean", torch.tensor([value]))
            return made

        checkpoints = spaces.Checkpoints(root, memory=hosts[me.rank])
        checkpoints.save_async(model(me.rank + 5.0), 1, persist=False)
        checkpoints.persist()
        spaces.Checkpoints(root, memory=hosts[1]).restore(from_memory := model(0.0))
        spaces.load(from_root := model(0.0), root / "step-1")
        return [(one.seen.item(), one.running_mean.item()) for one in (from_memory, from_root)]

    assert group(2).run(run) == [[(5, 5)] * 2, [(6, 5)] * 2]


@pytest.mark.parametrize(
    ("hosts", "shards", "replicas", "senders"),
    [
        ("aabb", [0, 1, 2, 3], 1, [[2], [3], [0], [1]]),
        ("aabb", [0, 1, 0, 1], 1, [[], [], [], []]),
        ("aabb", [0, 0, 1, 1], 1, [[2], [], [0], []]),
        ("abc", [0, 1, 2], 2, [[1, 2], [0, 2], [0, 1]]),
        ("abc", [0, 0, 1], 2, [[2], [2], [0]]),
        ("aab", [0, 1, 2], 5, [[2], [], [0, 1]]),
        ("ab", [0, 1], 0, [[], []]),
        ("aa", [0, 1], 1, [[], []]),
    ],
)
def test_a_chunk_goes_only_to_as_many_hosts_as_it_lacks(hosts, shards, replicas, senders):
    held = [[Chunk("x", Box((shard,), (1,)), 0, 4, shard)] for shard in shards]
    placed = place(held, hosts, replicas, {})
    assert [[sender for sender, _ in fetched] for fetched in placed.fetched] == senders
    assert placed.distinct == len(set(shards))
