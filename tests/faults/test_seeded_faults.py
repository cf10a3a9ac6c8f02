"""Kills, freezes, Ctrl-Cs and lapses at random moments. A call gives one step or a typed error.

TEST_FAULTS sets the number of faults and TEST_SEED the seed. Run with -s to see the tally.
"""

import faulthandler
import json
import os
import random
import shutil
import signal
import sys
import threading
import time
from collections import Counter, defaultdict
from contextlib import contextmanager

import pytest
import torch

import spaces
from spaces import SpacesError
from spaces.space import rank_of
from tests.client.routes import needs_ipc
from tests.faults import lapses
from tests.ranks import Job, Lab

PART, TIMEOUT, LEASE, WINDOW, HANG = 100_000, 0.8, 0.3, 0.15, 30
NAMES = ("lonely", "replicated")
# The calls that a worker makes before a fault, and the Ctrl-Cs that make up one fault.
LEAD_IN, INTERRUPTS = 4, 5
# Of the calls of each kind that were not themselves interrupted, this share must succeed.
FAIR_SHARE = 0.5
# Every combination comes up once before any comes up again.
TRIALS = [
    *(
        (work, victim, fault)
        for work in ("read", "pull", "save")
        for victim in ("owner", "reader")
        for fault in ("kill", "freeze")
    ),
    ("read", "reader", "interrupt"),
    ("pull", "reader", "interrupt"),
    ("update", "owner", "interrupt"),
    ("save", "owner", "interrupt"),
    ("save_async", "owner", "interrupt"),
    ("update", "owner", "lapse"),
    ("save_async", "owner", "lapse"),
]
# A save reads into host memory, which the mapped route does not do from a GPU.
GPU_TRIALS = [trial for trial in TRIALS if not trial[0].startswith("save") and trial[2] != "lapse"]
FAULTS = int(os.environ.get("TEST_FAULTS", 0))
SEED = int(os.environ.get("TEST_SEED", 0))


def values(step, start=0, stop=3 * PART):
    """Each element shows both its index and its step."""
    return (torch.arange(start, stop) << 32) + step


def step_of(*tensors):
    step = tensors[0][0].item()
    assert all(torch.equal(tensor.cpu(), values(step)) for tensor in tensors), "steps are mixed"
    return step


def saved_step(path):
    spaces.load(loaded := {}, path)
    plain = torch.cat([loaded.pop(f"plain{rank}") for rank in range(3)])
    return step_of(plain, *loaded.values())


def use_device(me, device):
    """A GPU takes longer to start than any call here may."""
    me.device = device
    torch.zeros(1, device=device).item()


def publish(me):
    """Each third of "replicated" is on two ranks, and each third of "lonely" on one."""
    me.parts = []
    for name, third in [
        ("lonely", me.rank),
        ("replicated", me.rank),
        ("replicated", (me.rank + 1) % 3),
    ]:
        first = values(0, third * PART, (third + 1) * PART).to(me.device)
        me.parts.append((part := first.clone(), first))
        me.space.register_shard(name, 3 * PART, third * PART, PART, part)


def set_timeout(me, seconds):
    """Start-up had the default, which a loaded machine may need."""
    me.timeout = seconds
    if hasattr(me, "space"):
        rank_of(me.space).client.timeout = seconds


def heed_ctrl_c(me):
    """SIGINT raises inside `exposed`, and nowhere in the test's own bookkeeping."""

    def handler(*_):
        if me.exposed:
            me.exposed, me.interrupted = False, True
            raise KeyboardInterrupt

    me.exposed = me.interrupted = False
    signal.signal(signal.SIGINT, handler)
    faulthandler.register(signal.SIGUSR1, sys.__stderr__)
    # Python itself drops an interrupt that lands in a finaliser.
    sys.unraisablehook = lambda _: setattr(me, "interrupted", False)


def exposed(me, call):
    try:
        me.exposed = True
        return call()
    finally:
        me.exposed = False


def step(me):
    version = me.space.version + 1
    # The number tells readers that an update which was interrupted has been repeated.
    with me.space.update(version):
        for part, first in me.parts:
            torch.add(first, version, out=part)


def keep_pace(me):
    time.sleep(max(0.0, me.epoch + me.space.version / 50 - time.monotonic()))


def train(me):
    def loop():
        while True:
            step(me)
            keep_pace(me)

    threading.Thread(target=loop, daemon=True).start()


def update(me):
    keep_pace(me)
    before = me.space.version
    exposed(me, lambda: step(me))
    assert me.space.version == before + 1


def read(me):
    def call():
        return me.reader.get_tensor("replicated").local_copy(device=me.device, timeout=me.timeout)

    step_of(exposed(me, call))


def pull(me, min_version=None):
    target = {name: torch.empty(3 * PART, dtype=torch.int64, device=me.device) for name in NAMES}
    report = exposed(me, lambda: me.reader.pull(target, "", None, min_version, timeout=me.timeout))
    assert step_of(*target.values()) == report.version


def save(me, how=spaces.save):
    """Versions vouch for the views' step, and nothing for that of the plain tensors."""
    step(me)
    state = {name: me.space.get_tensor(name) for name in me.views}
    state[f"plain{me.rank}"] = me.parts[0][0]
    path = me.path.format(step=me.space.version)
    return exposed(me, lambda: how(state, path, me.space))


def save_async(me):
    save(me, spaces.save_async).result()


def attempt(me, work):
    """Gives the work's name, its outcome and its seconds."""
    me.interrupted, started = False, time.monotonic()
    try:
        work(me)
        outcome = "exact"
    except KeyboardInterrupt:
        outcome = "interrupted"
    except SpacesError as error:
        assert "spaces/save" not in str(error)
        outcome = type(error).__name__
    assert outcome == "interrupted" or not me.interrupted, f"A Ctrl-C came out as {outcome}."
    return work.__name__, outcome, time.monotonic() - started


def attempts(me, work, count):
    return [attempt(me, work) for _ in range(count)]


def repeat(me, work, struck):
    """Work until a call that began after the fault has ended."""
    calls, last = [], False
    while not last:
        last = os.path.exists(struck)
        calls.append(attempt(me, work))
        last |= work is save and calls[-1][1] != "exact"
    return calls


def finish(*processes):
    calls = []
    for process in processes:
        if process.busy(2 * HANG):
            os.kill(process.pid, signal.SIGUSR1)
            process.busy(1)
            pytest.fail("An operation hangs. Its stacks are on stderr.")
        calls += process.result()
    return calls


def together(workers, *call):
    for worker in workers:
        worker.start(*call)
    return finish(*workers)


@contextmanager
def patient(job):
    job.run(set_timeout, HANG)
    yield
    job.run(set_timeout, TIMEOUT)


def interrupt(rng, process, seconds):
    time.sleep(rng.uniform(0, seconds))
    os.kill(process.pid, signal.SIGINT)


def strike(rng, process, fault):
    if fault == "interrupt":
        for _ in range(INTERRUPTS * 4):
            interrupt(rng, process, WINDOW / INTERRUPTS)
    else:
        time.sleep(rng.uniform(0, WINDOW))
        getattr(process, fault)()


def run_reads(lab, owners, folder, rng, work, victim, fault):
    """Two outside readers race three ranks that train, and any of the five is struck."""
    address, device = owners[0].run(lambda me: (me.space.address, me.device))
    readers = Job(lab.process(SPACES_LEASE=str(LEASE)) for _ in range(2))
    readers.run(lambda me: setattr(me, "reader", spaces.connect(address)))
    readers.run(use_device, device)
    readers.run(heed_ctrl_c)
    readers.run(set_timeout, TIMEOUT)
    target = readers[0] if victim == "reader" else rng.choice(owners)
    works = dict.fromkeys(readers, reading := read if work is read else pull)
    if work is update:
        works[target] = update
    owners.run(setattr, "epoch", time.monotonic())
    Job(owner for owner in owners if owner not in works).run(train)
    if work is update:
        target.start(repeat, update, folder / "struck")
    calls = together(readers, attempts, reading, LEAD_IN)
    for reader in readers:
        reader.start(repeat, reading, folder / "struck")
    strike(rng, target, fault)
    (folder / "struck").touch()
    calls += finish(*(one for one in works if one is not target or fault == "interrupt"))
    if work is update:
        target.run(train)
    if fault == "freeze":
        target.thaw()
        # Its seconds include those of the freeze.
        calls += [(*call[:2], 0.0) for call in finish(target)] if target in works else []

    # Whoever is left goes on: the ranks make new versions, and the readers get them.
    if fault == "kill":
        (readers if victim == "reader" else owners).remove(target)
    readers.run(set_timeout, HANG)
    if len(owners) == 3:
        readers.run(pull, max(owners.run(lambda me: me.space.version)) + 2)
    else:
        readers.run(read)
    return calls


def run_saves(owners, folder, rng, victim, fault):
    """Every rank of a save both serves and reads. Rank 0 also commits it."""
    target = owners[0 if victim == "reader" else rng.randint(1, 2)]
    owners.run(lambda me: vars(me).update(path=str(folder / "latest"), views=NAMES))
    with patient(owners):
        calls = together(owners, attempts, save, LEAD_IN)
    for owner in owners:
        owner.start(repeat, save, folder / "struck")
    strike(rng, target, fault)
    (folder / "struck").touch()
    calls += finish(*(owner for owner in owners if owner is not target))
    if fault == "freeze":
        target.thaw()
        calls += [(*call[:2], 0.0) for call in finish(target)]
    succeeded = sum(outcome == "exact" for _, outcome, _ in calls)
    assert 3 * saved_step(folder / "latest") >= succeeded
    return calls


def run_interrupted_saves(owners, folder, rng, work):
    """One rank catches a Ctrl-C and goes on to the next step, whose save must be whole."""
    path, views = str(folder / rng.choice(["latest", "step-{step}"])), rng.choice([NAMES, ()])
    owners.run(lambda me: vars(me).update(path=path, views=views))
    owners.run(set_timeout, HANG)
    calls = together(owners, attempts, work, 2)
    seconds = calls[-1][2] if work is save else calls[-1][2] / 4

    def twice(me):
        first = attempt(me, work)
        with_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        work(me)
        signal.signal(signal.SIGINT, with_handler)
        return [first, (work.__name__, "exact", 0.0)]

    for _ in range(INTERRUPTS):
        for owner in owners:
            owner.start(twice)
        interrupt(rng, rng.choice(owners), seconds)
        calls += (made := finish(*owners))
        version = owners[0].run(lambda me: me.space.version)
        assert saved_step(path.format(step=version)) == version
        if "{step}" in path and any(outcome == "exact" for _, outcome, _ in made[::2]):
            assert saved_step(path.format(step=version - 1)) == version - 1
    return calls


def run_trial(lab, folder, rng, device, work, victim, fault):
    if fault == "lapse" and work is update:
        return lapses.skip_an_update(lab, rng)
    if fault == "lapse":
        return lapses.skip_a_save(lab, folder / "latest", rng)
    routes = ["mapped"] if device == "cuda" else rng.choice([None, ["stream"], ["grpc"]])
    owners = lab.job(3, routes=routes)
    owners.run(use_device, device)
    owners.run(publish)
    owners.run(heed_ctrl_c)
    owners.run(set_timeout, TIMEOUT)
    if work not in (save, save_async):
        return run_reads(lab, owners, folder, rng, work, victim, fault)
    if fault == "interrupt":
        return run_interrupted_saves(owners, folder, rng, work)
    return run_saves(owners, folder, rng, victim, fault)


@pytest.mark.slow
@pytest.mark.timeout(120 + 20 * (FAULTS or len(TRIALS)))
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_ipc)])
def test_every_operation_ends_exact_or_typed_and_most_succeed(tmp_path, device):
    trials = GPU_TRIALS if device == "cuda" else TRIALS
    faults = FAULTS or len(trials)
    tally, longest = defaultdict(Counter), Counter()
    for number in range(faults):
        (work, *fault), lab = trials[number % len(trials)], Lab()
        (folder := tmp_path / str(number)).mkdir()
        try:
            calls = run_trial(
                lab, folder, random.Random(f"{SEED}/{number}"), device, globals()[work], *fault
            )
        except BaseException:
            print(f"seed {SEED}, fault {number}: {work}, {fault}")
            raise
        finally:
            lab.close()
        shutil.rmtree(folder)
        for name, outcome, seconds in calls:
            tally[name][outcome] += 1
            longest[name] = max(longest[name], round(seconds, 2))
    print("TALLY", json.dumps({"faults": faults, "outcomes": tally, "longest seconds": longest}))
    for name, outcomes in tally.items():
        assert outcomes["exact"] >= FAIR_SHARE * (outcomes.total() - outcomes["interrupted"]), name
    everything = sum(tally.values(), Counter())
    if len(trials) <= faults:
        assert everything["PeerUnavailableError"] and everything["interrupted"]
