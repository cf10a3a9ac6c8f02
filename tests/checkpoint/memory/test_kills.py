"""One run that is killed again and again at seeded moments, and restarts on other ranks and hosts.

The test makes 50 kills. For more, run `KILLS=200 pytest tests/checkpoint/memory/test_kills.py`.
"""

import itertools
import os
import random
import shutil
import signal
import time
import warnings
from collections import Counter

import pytest
import torch

from tests.checkpoint.memory import jobs
from tests.checkpoint.memory.jobs import files_in, state_of
from tests.events import eventually
from tests.ranks import inject_for_good

KILLS = int(os.environ.get("KILLS", 50))
SHAPE = (600, 240)
# Each rank comes to these points in every save. Only rank 0 comes to the others.
EVERY_RANK = ["memory.unsealed", "memory.copied", "memory.sealing", "memory.sealed"]
EVERY_RANK += ["memory.committed", "overlap.copying"]
RANK_0 = ["memory.assigned", "memory.commit", "save.assigned", "save.commit", "storage.renamed"]


def code(step, attempt):
    """The state's values tell which attempt saved a step."""
    return 8 * step + attempt % 8


def restore(me, dim):
    state = state_of(-1, me.rank, me.world_size, dim, SHAPE) | {"model": torch.nn.Linear(9, 9)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        step = me.checkpoints.restore(state)
    jobs.check(state, state["step"], me.rank, me.world_size, dim, SHAPE)
    assert step is None or (state["model"].weight == state["step"]).all()
    return step or 0, state["step"], me.checkpoints.restored_from


def train(me, first, attempt, dim, log):
    """Each line of the log is a step whose call has returned on some rank."""
    model = torch.nn.Linear(9, 9)
    optimizer = torch.optim.SGD(model.parameters())
    for step in itertools.count(first):
        optimizer.step()
        torch.nn.init.constant_(model.weight, code(step, attempt))
        state = state_of(code(step, attempt), me.rank, me.world_size, dim, SHAPE)
        me.checkpoints.save_async(
            state | {"model": model}, step, persist=step % 3 == 0, overlap=True
        )
        with open(log, "a") as file:
            file.write(f"{step}\n")


def die_at_visit(me, point, visit):
    visits = itertools.count(1)
    inject_for_good(
        me, point, lambda *_: next(visits) == visit and signal.raise_signal(signal.SIGKILL)
    )


@pytest.mark.slow
@pytest.mark.timeout(60 + 15 * KILLS)
def test_every_kill_leaves_a_whole_step_of_the_runs_line(lab, root, cluster, tmp_path):
    hosts, draw = cluster(3), random.Random(29)
    # The hosts that the next job needs, and the least and the greatest step that it may get.
    needed, least, most = set(), 0, 0
    # The values that each step may have, and how the restores went.
    allowed, sources = {(0, -1)}, Counter()
    for attempt in range(KILLS + 1):
        chosen = [*needed, *draw.choices(range(3), k=draw.randint(not needed, 4 - len(needed)))]
        chosen, dim = draw.sample(chosen, len(chosen)), draw.randrange(2)
        job = jobs.start(lab, root, [hosts[index] for index in chosen], keep=2)
        ((step, value, source),) = set(job.run(restore, dim))
        assert least <= step <= most and (step, value) in allowed, f"after kill {attempt}"
        sources[source] += 1
        if attempt == KILLS:
            break

        log, victim = tmp_path / f"log-{attempt}", draw.randrange(len(job))
        log.touch()
        point = draw.choice([None] * 4 + EVERY_RANK + RANK_0 * (victim == 0))
        if point is not None:
            job[victim].run(die_at_visit, point, draw.randint(1, 4 if point in EVERY_RANK else 2))
        for process in job:
            process.start(train, step + 1, attempt, dim, log)
        if point is None:
            assert eventually(log.read_text)
            time.sleep(draw.uniform(0, 0.15))
            os.kill(job[victim].pid, signal.SIGKILL)
        with pytest.raises((EOFError, ConnectionError)):
            job[victim].result()
        # The other ranks go on for a moment, as they do until a launcher stops them.
        time.sleep(draw.choice([0, 0, 0.02]))
        jobs.kill(job)

        returned = max(map(int, log.read_text().split()), default=step)
        least, most = max(step, returned - 1), max(most, returned + 1)
        own = {(later, code(later, attempt)) for later in range(step + 1, returned + 2)}
        if returned < step + 2:
            # The job may have died before its first save, which would have ended the old line.
            needed |= set(chosen)
            allowed |= own
            continue
        needed, allowed, most = set(chosen), own, returned + 1
        for index in needed:
            # A host has two steps of its own ranks and two of replicas, and one may be changing.
            assert len({found.save for found in files_in(hosts[index].shm) if found.save}) <= 3
        if len(needed) > 1 and draw.random() < 0.4:
            # A host is lost with its memory, or is only away and may come back with old steps.
            lost = draw.choice(sorted(needed))
            needed.remove(lost)
            if draw.random() < 0.5:
                shutil.rmtree(next(hosts[lost].shm.glob("tensor-spaces*")))
    assert sources["memory"] > 0.8 * KILLS
