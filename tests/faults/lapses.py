"""Trials in which one rank skips a call, in a job that numbers nothing and never calls `track`."""

import torch
import torch.distributed as dist

import spaces
from spaces import SpacesError

RANKS, PART = 3, 1000
# Before the lapse, and again after it.
STEPS = 4


def _start(me):
    """Two optimizers share the published tensors."""
    me.space = spaces.Spaces()
    me.parts = {name: torch.nn.Parameter(torch.zeros(PART)) for name in "ab"}
    me.optimizers = [torch.optim.SGD([part], lr=1) for part in me.parts.values()]
    for name, part in me.parts.items():
        me.space.register_shard(name, RANKS * PART, me.rank * PART, PART, part)
    return me.space.address


def _step(me, step, skipping=None):
    """Every element then shows the step, whichever steps the rank has made before."""
    dist.all_reduce(torch.ones(1))
    if me.rank != skipping:
        for part in me.parts.values():
            part.grad = part.detach() - step
        for optimizer in me.optimizers:
            optimizer.step()


def _pull(reader):
    target = {name: torch.empty(RANKS * PART) for name in "ab"}
    try:
        reader.pull(target, timeout=0.8)
    except SpacesError as error:
        return "pull beside a lapse", type(error).__name__, 0.0
    assert len(torch.cat(list(target.values())).unique()) == 1, "steps are mixed"
    return "pull beside a lapse", "exact", 0.0


def skip_an_update(lab, rng):
    """After the lapse, a pull gives one step or an error, until the job numbers an update."""

    def catch_up(me, victim, step):
        if me.rank == victim:
            with me.space.update(), torch.no_grad():
                for part in me.parts.values():
                    part.fill_(step)

    def numbered(me, step):
        with me.space.update(version=100 + step):
            _step(me, step)

    job, victim, lapse = lab.group(RANKS), rng.randrange(RANKS), rng.randint(2, STEPS + 1)
    reader, calls = lab.keep(spaces.connect(job.run(_start)[0])), []
    for step in range(1, lapse):
        job.run(_step, step)
        calls.append(_pull(reader))
    job.run(_step, lapse, victim)
    # The victim gets to the others' version with the weights of the next step.
    job.run(lambda me: dist.all_reduce(torch.ones(1)))
    job.run(catch_up, victim, lapse + 1)
    calls.append(_pull(reader))
    for step in range(lapse + 2, lapse + 2 + STEPS):
        job.run(numbered, step)
        calls.append(_pull(reader))
    assert [outcome for _, outcome, _ in calls].count("exact") == len(calls) - 1
    return calls


def skip_a_save(lab, folder, rng):
    """Only the skipped save fails, and the folder holds one step throughout."""

    def train(me, victim, lapse):
        failures = {}
        for step in range(1, lapse + STEPS):
            _step(me, step)
            if (me.rank, step) != (victim, lapse):
                state = {f"rank{me.rank}": me.parts["a"]}
                saving = spaces.save_async(state, folder, me.space)
                saving.add_done_callback(
                    lambda done, at=step: failures.update({at: done.exception()})
                )
        saving.result()
        return [step for step, failure in failures.items() if failure is not None]

    job, victim, lapse = lab.group(RANKS), rng.randrange(RANKS), rng.randint(2, STEPS + 1)
    job.run(_start)
    for rank in job:
        rank.start(train, victim, lapse)
    while any(rank.busy(0.01) for rank in job):
        if (folder / ".metadata").exists():
            spaces.load(saved := {}, folder)
            assert len(torch.cat(list(saved.values())).unique()) == 1, "steps are mixed"
    assert [rank.result() for rank in job] == [[] if r == victim else [lapse] for r in range(RANKS)]
    spaces.load(saved := {}, folder)
    assert torch.cat(list(saved.values())).unique().tolist() == [lapse + STEPS - 1]
    outcomes = ["CheckpointError" if step == lapse else "exact" for step in range(1, lapse + STEPS)]
    return [("save beside a lapse", outcome, 0.0) for outcome in outcomes]
