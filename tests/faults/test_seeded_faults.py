"""Kills and freezes at random moments. Every operation ends with exact data or a typed error.

TEST_FAULTS sets the number of faults and TEST_SEED the seed. Run with -s to see the tally.
"""

import json
import os
import random
import shutil
import threading
import time
from collections import Counter

import pytest
import torch

import spaces
from spaces import SpacesError
from tests.ranks import Lab

FAULTS = int(os.environ.get("TEST_FAULTS", 12))
SEED = int(os.environ.get("TEST_SEED", 0))
PART, TIMEOUT, LEASE, WINDOW, HANG = 100_000, 0.8, 0.3, 0.15, 30
# Every combination comes up once before any comes up again.
TRIALS = [
    (work, victim, fault)
    for work in ("read", "pull", "save")
    for victim in ("owner", "reader")
    for fault in ("kill", "freeze")
]


def values(version, start=0, stop=3 * PART):
    """Each element shows both its index and its version."""
    return (torch.arange(start, stop) << 32) + version


def is_exact(*tensors):
    return all(torch.equal(tensor, values(tensors[0][0].item())) for tensor in tensors)


def publish(me):
    """Each third of "replicated" is on two ranks, and each third of "lonely" on one."""
    me.parts = []
    for name, third in [
        ("lonely", me.rank),
        ("replicated", me.rank),
        ("replicated", (me.rank + 1) % 3),
    ]:
        me.parts.append(values(0, third * PART, (third + 1) * PART))
        me.space.register_shard(name, 3 * PART, third * PART, PART, me.parts[-1])
    # Start-up had the default, which a loaded machine may need.
    me.space._client.timeout = TIMEOUT


def step(me):
    with me.space.update():
        for part in me.parts:
            part += 1


def train(me, epoch):
    def loop():
        while True:
            step(me)
            time.sleep(max(0.0, epoch + me.space.version / 50 - time.monotonic()))

    threading.Thread(target=loop, daemon=True).start()


def read(me):
    assert is_exact(me.reader.get_tensor("replicated").local_copy(timeout=TIMEOUT))


def pull(me):
    target = {name: torch.empty(3 * PART, dtype=torch.int64) for name in ("lonely", "replicated")}
    version = me.reader.pull(target, timeout=TIMEOUT).version
    assert is_exact(*target.values()) and target["lonely"][0] == version


def save(me):
    step(me)
    spaces.save(
        {name: me.space.get_tensor(name) for name in ("lonely", "replicated")}, me.path, me.space
    )


def repeat(me, work, struck):
    """Work until a call that began after the fault has ended. Gives outcomes and the top time."""
    outcomes, longest, last = Counter(), 0.0, False
    while not last:
        last, started = os.path.exists(struck), time.monotonic()
        try:
            work(me)
            outcomes["exact"] += 1
        except SpacesError as error:
            assert "spaces/save" not in str(error)
            outcomes[type(error).__name__] += 1
            last |= work is save
        longest = max(longest, time.monotonic() - started)
    return outcomes, longest


def finish(process):
    assert not process.busy(HANG), "an operation hangs"
    return process.result()


def run_trial(lab, folder, rng, work, victim, fault):
    struck, owners = folder / "struck", lab.job(3, routes=rng.choice([None, ["stream"], ["grpc"]]))
    owners.run(publish)
    if work == "save":
        # Every rank of a save both serves and reads. Rank 0 also commits it.
        owners.run(lambda me: setattr(me, "path", folder / "checkpoint"))
        owners.run(lambda me: (setattr(me.space._client, "timeout", HANG), save(me)))
        owners.run(lambda me: setattr(me.space._client, "timeout", TIMEOUT))
        workers, target = list(owners), owners[0 if victim == "reader" else rng.randint(1, 2)]
    else:
        owners.run(train, time.monotonic())
        address = owners[0].run(lambda me: me.space.address)
        workers = [lab.process(SPACES_LEASE=str(LEASE)) for _ in range(2)]
        for worker in workers:
            worker.run(lambda me: setattr(me, "reader", spaces.connect(address)))
        target = workers[0] if victim == "reader" else rng.choice(owners)
    for worker in workers:
        worker.start(repeat, globals()[work], struck)
    time.sleep(rng.uniform(0, WINDOW))
    getattr(target, fault)()
    struck.touch()
    results = [finish(worker) for worker in workers if worker is not target]
    if work != "save" and victim == "reader":
        version = max(owners.run(lambda me: me.space.version))
        workers[1].run(
            lambda me: me.reader.pull({"lonely": values(0)}, min_version=version + 2, timeout=HANG)
        )
    if fault == "freeze":
        target.thaw()
        if target in workers:
            results.append((finish(target)[0], 0.0))
    if work == "save":
        spaces.load(loaded := {}, folder / "checkpoint")
        assert is_exact(loaded["lonely"], loaded["replicated"])
    return sum((outcomes for outcomes, _ in results), Counter()), max(t for _, t in results)


@pytest.mark.timeout(120 + 10 * FAULTS)
def test_every_operation_ends_exact_or_typed(tmp_path):
    rng, tally, longest = random.Random(SEED), Counter(), Counter()
    for number in range(FAULTS):
        trial, lab = TRIALS[number % len(TRIALS)], Lab()
        (folder := tmp_path / str(number)).mkdir()
        try:
            outcomes, seconds = run_trial(lab, folder, rng, *trial)
        except BaseException:
            print(f"seed {SEED}, fault {number}: {trial}")
            raise
        finally:
            lab.close()
        shutil.rmtree(folder)
        tally += outcomes
        longest[trial[0]] = max(longest[trial[0]], round(seconds, 2))
    print("TALLY", json.dumps({"faults": FAULTS, "outcomes": tally, "longest seconds": longest}))
    assert tally["exact"] and tally["PeerUnavailableError"]
