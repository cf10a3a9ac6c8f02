"""`pull(group=)`: all members get one version of one run, or all raise."""

import os
import random
import threading
import time
from concurrent.futures import CancelledError
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import spaces
from spaces.group.verdict_rules import SILENT_SECONDS
from spaces_core.faults import inject
from tests.events import eventually, slow_link
from tests.ports import free_port
from tests.ranks import Job, inject_for_good
from tests.sync.jobs import EVERY_WAY, KINDS, MIB, metrics, pull, readers, step, train, trainer

PULLS = int(os.environ.get("TEST_PULLS", 25))
STEP = 0.01


def members(lab, job, count=2, **options):
    """On the lab's one store, which outlives them."""

    def join(me, rank):
        me.rank, me.group = rank, (dist.TCPStore("127.0.0.1", port), rank, count)
        me.events = dist.FileStore(path, -1)

    lab.events = dist.FileStore(path := lab.store_path(), -1)
    if not hasattr(lab, "store"):
        lab.store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    port, found = lab.store.port, readers(lab, job, count, **options)
    for rank, process in enumerate(found):
        process.run(join, rank)
    return found


def report_at(me, point, when=lambda *_: True, *, stop=False):
    """Count each time that this member comes to a fault point. With `stop`, wait for `let_go`."""

    def action(*details):
        if when(*details):
            times = me.events.add(f"{me.rank} at {point}", 1)
            while stop and me.events.add(f"{me.rank} past {point}", 0) < times:
                time.sleep(0.005)

    inject_for_good(me, point, action)


def stop_at(me, point):
    report_at(me, point, stop=True)


def report_waiting(me, rounds=1):
    """Once the member's own message of that round is in the store, and it waits for others."""
    report_at(me, "group.waiting", lambda missing, sent: me.rank not in missing and sent == rounds)


def await_at(lab, point, *ranks, times=1):
    for rank in ranks:
        assert eventually(lambda rank=rank: lab.events.add(f"{rank} at {point}", 0) >= times)


def let_go(lab, point, rank, times=1):
    lab.events.add(f"{rank} past {point}", times)


def together(me, **options):
    return pull(me, group=me.group, **options)


def outcome(me, **options):
    try:
        return together(me, **options).version
    except spaces.SpacesError as error:
        return error


@pytest.mark.slow
@pytest.mark.timeout(120 + PULLS)
@pytest.mark.parametrize(("route", "device", "kind"), EVERY_WAY)
def test_members_that_are_up_to_three_steps_apart_never_differ(lab, route, device, kind):
    pull_with_skew(lab, route, device, kind)


@pytest.mark.parametrize(("route", "kind"), [("stream", "live"), ("mapped", "snapshot")])
def test_members_with_a_skew_never_differ(lab, route, kind):
    pull_with_skew(lab, route, "cpu", kind)


def pull_with_skew(lab, route, device, kind):
    def sync(me):
        reports, skew = [None], random.Random(me.rank)
        for _ in range(PULLS):
            time.sleep(skew.uniform(0, 3 * STEP))
            reports.append(together(me, newer_than=reports[-1]))
        assert 1 in [report.attempts for report in reports[1:]]
        return [(r.run_id, r.version) for r in reports[1:]]

    job = trainer(lab, kind, ranks=2, device=device)
    group = members(lab, job, 3, route=route)
    job.run(train, STEP)
    versions, *others = group.run(sync)
    assert others == [versions] * 2 and versions == sorted(set(versions))


@pytest.mark.parametrize("losses", [0, 2])
def test_the_lowest_snapshot_is_taken_however_much_work_one_member_has_lost(lab, losses):
    def lose_versions(me):
        def lose(op):
            if left:
                op.setbacks += left.pop()
                raise spaces.VersionGoneError

        left = [0, 1][:losses]
        inject_for_good(me, "agreement.chosen", lose)

    first, second = group = members(lab, job := trainer(lab, "snapshot"))
    first.run(lose_versions)
    first.run(report_at, "agreement.proposed")
    second.run(stop_at, "agreement.met")
    for member in group:
        member.start(outcome)
    for attempt in range(losses + 1):
        # The second member always pins one version later, so each attempt takes two proposals.
        await_at(lab, "agreement.proposed", 0, times=2 * attempt + 1)
        job.run(step)
        let_go(lab, "agreement.met", 1)
    assert first.result() == second.result() == losses


@pytest.mark.parametrize("kind", KINDS)
def test_a_process_group_and_background_pulls_will_do(lab, kind):
    def sync(me, address, size):
        with spaces.connect(address, "t") as reader:
            targets = [{"w": torch.empty(size)} for _ in range(3)]
            futures = [reader.pull_async(target, group=dist.group.WORLD) for target in targets]
            dist.barrier()
            versions = [future.result().version for future in futures]
        assert [target["w"].unique().item() for target in targets] == versions
        return versions

    (job := trainer(lab, kind)).run(train, STEP)
    first, second = lab.group(2).run(sync, job.address, job.size)
    assert first == second


@pytest.mark.parametrize("kind", KINDS)
def test_members_that_hold_different_ranks_or_nothing_agree(lab, kind):
    def sync(me):
        view = me.reader.get_tensor("w").chunk(2)[me.rank % 2]
        target = {"w": torch.empty(view.shape)} if me.rank < 2 else {}
        versions = []
        for _ in range(10):
            report = me.reader.pull(target, mapping=lambda _: view, group=me.group)
            assert all(tensor.eq(report.version).all() for tensor in target.values())
            versions.append((report.run_id, report.version))
        return versions

    group = members(lab, job := trainer(lab, kind, ranks=2), 3)
    job.run(train, 0.002)
    first, *others = group.run(sync)
    assert others == [first] * 2


def test_a_member_that_is_late_holds_up_no_step(lab):
    first, second = members(lab, job := trainer(lab, "live"))
    first.run(report_waiting)
    first.start(together)
    await_at(lab, "group.waiting", 0)
    job.run(step)
    assert metrics(job)["updates_held"] == 0
    assert second.run(together).version == first.result().version == 1


def test_a_member_that_needs_a_newer_version_has_all_wait(lab):
    first, second = group = members(lab, job := trainer(lab, "live"))
    group.run(report_at, "read.behind")
    first.start(together)
    second.start(lambda me: together(me, min_version=2))
    await_at(lab, "read.behind", 0, 1)
    for _ in range(2):
        job.run(step)
    assert first.result().version == second.result().version == 2
    assert metrics(job)["updates_held"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_if_a_member_dies_the_others_raise_and_the_trainer_goes_on(lab, fault):
    group = members(lab, job := trainer(lab, "live"), 3)
    Job(group[:2]).run(report_waiting, 3)
    group[2].run(stop_at, "read.attempt")
    for member in group:
        member.start(outcome)
    await_at(lab, "read.attempt", 2)
    await_at(lab, "group.waiting", 0, 1)
    assert metrics(job)["pins"]
    getattr(group[2], fault)()
    for error in (group[0].result(), group[1].result()):
        assert isinstance(error, spaces.PeerUnavailableError) and "rank 2" in str(error)
    job.run(step)


@pytest.mark.slow
def test_a_slow_member_is_waited_for_beyond_the_default_timeout(lab):
    def twice(me):
        targets = [{"w": torch.empty_like(me.target["w"])} for _ in range(2)]
        futures = [me.reader.pull_async(target, group=me.group) for target in targets]
        return [future.result().version for future in futures]

    group = members(lab, trainer(lab, "snapshot", 3), timeout=1.5)
    group[1].run(slow_link, MIB)
    assert group.run(twice) == [[0, 0]] * 2


def test_one_members_error_is_everyones_and_the_next_pull_works(lab):
    def wrong(me):
        with pytest.raises(spaces.LayoutError, match="has shape"):
            me.reader.pull({"w": torch.empty(3)}, group=me.group)

    first, second = group = members(lab, trainer(lab, "snapshot"))
    first.start(outcome)
    second.run(wrong)
    assert "Rank 1 gave up the group's pull" in str(first.result())
    assert group.run(outcome) == [0, 0]
    first.start(lambda me: outcome(me, version=0))
    errors = second.run(lambda me: outcome(me, version=1)), first.result()
    assert all("different `version`s: 0, 1" in str(error) for error in errors)


def test_a_member_that_comes_after_the_others_gave_up_raises_too(lab):
    first, second = group = members(lab, trainer(lab, "snapshot"))
    for _ in range(2):
        assert "rank 1 to start" in str(first.run(lambda me: outcome(me, timeout=0.2)))
    assert all(isinstance(second.run(outcome), spaces.PeerUnavailableError) for _ in range(2))
    assert group.run(outcome) == [0, 0]


@pytest.mark.parametrize("skipped", [1, 3])
@pytest.mark.parametrize("call", ["pull", "pin"])
def test_a_member_that_has_skipped_calls_is_back_after_one_more_failure(lab, call, skipped):
    def attempt(me, timeout):
        if call == "pull":
            return outcome(me, timeout=timeout)
        try:
            with me.reader.pin(group=me.group, timeout=timeout) as pinned:
                return pinned.version
        except spaces.SpacesError as error:
            return error

    first, second = group = members(lab, trainer(lab, "snapshot"))
    assert group.run(attempt, 60) == [0, 0]
    for _ in range(skipped):
        assert "rank 1 to start" in str(first.run(attempt, 0.1))
    for member in (second, first):
        assert isinstance(member.run(attempt, 0.1), spaces.PeerUnavailableError)
    for _ in range(2):
        assert group.run(attempt, 20) == [0, 0]


def test_a_member_that_always_comes_after_anothers_error_stays_in_step(lab):
    def wrong(me):
        with pytest.raises(spaces.LayoutError):
            me.reader.pull({"w": torch.empty(3)}, group=me.group)

    first, second = group = members(lab, trainer(lab, "snapshot"))
    for _ in range(3):
        first.run(wrong)
        assert isinstance(second.run(outcome), spaces.LayoutError)
    assert group.run(outcome) == [0, 0]


def test_a_cancelled_pull_fails_on_the_others(lab):
    def cancel(me):
        future = me.reader.pull_async(me.target, min_version=9, group=me.group)
        assert future.cancel()
        with pytest.raises(CancelledError):
            future.result()

    first, second = members(lab, trainer(lab, "live"))
    first.start(outcome)
    second.run(cancel)
    assert "CancelledError" in str(first.result())


def test_a_member_that_is_restarted_joins_the_next_pull(lab):
    job = trainer(lab, "snapshot")
    first, old = group = members(lab, job)
    group.run(together)
    old.kill()
    assert isinstance(first.run(lambda me: outcome(me, timeout=0.2)), spaces.PeerUnavailableError)
    (new,), port = readers(lab, job), lab.store.port
    new.run(lambda me: setattr(me, "group", (dist.TCPStore("127.0.0.1", port), 1, 2)))
    assert Job([first, new]).run(outcome) == [0, 0]


def test_a_group_that_is_killed_while_one_waits_comes_back_in_step(lab):
    old = members(lab, job := trainer(lab, "live"))
    old.run(together)
    old[0].run(report_waiting)
    old[0].start(together)
    await_at(lab, "group.waiting", 0)
    for member in old:
        member.kill()
    first, second = members(lab, job)
    second.run(report_waiting)
    second.start(outcome)
    await_at(lab, "group.waiting", 1)
    job.run(step)
    assert first.run(outcome) == second.result() == 1 and metrics(job)["updates_held"] == 0


def test_each_members_newer_than_holds_whichever_run_the_others_know(lab):
    job = trainer(lab, "snapshot", version=42, port=(port := free_port()))
    first, second = group = members(lab, job)
    old, _ = group.run(together)
    job[0].kill()
    job = trainer(lab, "snapshot", version=20, port=port, keep=3)
    new = second.run(pull)
    group.run(report_at, "read.behind")
    first.start(lambda me: outcome(me, newer_than=old))
    second.start(lambda me: outcome(me, newer_than=new))
    await_at(lab, "read.behind", 0, 1)
    job.run(step)
    assert first.result() == second.result() == 21


@pytest.mark.slow
def test_a_background_pull_is_not_held_up_by_other_waits_on_its_store(lab):
    def sync(me):
        met = threading.Event()
        with inject("agreement.met", met.set):
            future = me.reader.pull_async(me.target, min_version=1, group=me.group)
            met.wait()
        me.events.add(f"{me.rank} at its own wait", 1)
        if me.rank == 0:
            me.group[0].wait(["later"])
        return future.result().version

    group = members(lab, job := trainer(lab, "snapshot"))
    for member in group:
        member.start(sync)
    await_at(lab, "its own wait", 0, 1)
    # A member that could not use the store for this long would be taken for dead.
    time.sleep(SILENT_SECONDS + 1)
    lab.store.set("later", "now")
    job.run(step)
    assert [member.result() for member in group] == [1, 1]


@pytest.mark.slow
def test_a_store_that_freezes_is_an_error(lab):
    def host(me):
        me.store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        return me.store.port

    lab.store = SimpleNamespace(port=(server := lab.process()).run(host))
    group = members(lab, trainer(lab, "snapshot"))
    group.run(report_at, "agreement.met")
    for member in group:
        member.start(lambda me: outcome(me, min_version=1, timeout=600))
    await_at(lab, "agreement.met", 0, 1)
    server.freeze()
    assert all("store does not answer" in str(member.result()) for member in group)


def test_a_store_that_dies_is_an_error(lab):
    group = members(lab, trainer(lab, "snapshot"))
    group.run(together)
    del lab.store
    assert all("store" in str(error) for error in group.run(outcome))


@pytest.mark.parametrize("kind", KINDS)
def test_a_group_that_waits_follows_a_restart(lab, kind):
    job = trainer(lab, kind, version=42, port=(port := free_port()))
    group = members(lab, job)
    last, _ = group.run(together)
    group.run(report_at, "read.behind")
    for member in group:
        member.start(lambda me: together(me, newer_than=last))
    await_at(lab, "read.behind", 0, 1)
    job[0].kill()
    trainer(lab, kind, version=20, port=port)
    first, second = (member.result() for member in group)
    assert first.version == second.version == 20 and last.run_id != first.run_id == second.run_id


def test_a_group_that_a_restart_cuts_in_two_takes_the_new_run(lab):
    job = trainer(lab, "snapshot", version=42, port=(port := free_port()))
    first, second = group = members(lab, job, route="stream")
    first.run(report_waiting, 3)
    second.run(stop_at, "agreement.chosen")
    for member in group:
        member.start(outcome)
    # The first member has read version 42, and the second has read nothing.
    await_at(lab, "group.waiting", 0)
    job[0].kill()
    trainer(lab, "snapshot", version=20, port=port)
    let_go(lab, "agreement.chosen", 1, times=100)
    assert first.result() == second.result() == 20


@pytest.mark.parametrize(
    ("group", "error"),
    [(3, TypeError), ((dist.HashStore(), 2, 2), ValueError), ((None, 0, 1), TypeError)],
)
def test_what_is_no_group_is_refused(space, group, error):
    with pytest.raises(error, match="`group`"):
        space.pull({}, group=group)
