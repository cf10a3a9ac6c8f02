"""What `top` and `doctor` say about real readers that are slow, behind, relayed or gone."""

import socket
import threading
from contextlib import closing

import pytest
import torch

import spaces
from spaces.monitoring.overview import survey
from spaces.monitoring.readers import status_of
from spaces.reader import client_of_reader
from spaces.space import rank_of
from spaces_client.read import reports
from spaces_core import limits
from spaces_protos import spaces_pb2 as pb
from spaces_server.store import usage
from tests.client.routes import REMOTE_ROUTES
from tests.events import after_each_step, eventually
from tests.ports import free_port
from tests.sync import jobs, test_relays


def report_often(me):
    reports._PERIOD_SECONDS = 0.02


def watcher(lab, job):
    """Gives a function that waits until the readers' statuses pass a test, and returns them."""
    directory = client_of_reader(lab.keep(spaces.connect(job.address, "t"))).directory

    def statuses(test):
        def look():
            seen[:] = survey(directory).readers.values()
            return test(*seen) if len(seen) == test.__code__.co_argcount else False

        seen = []
        assert eventually(look), seen
        return seen

    return statuses


def top(shell, job, *options):
    return shell("top", job.address, "--token", "t", "--once", "--interval", 0.01, *options)


def doctor(shell, job, *options):
    return shell("doctor", job.address, "--token", "t", *options)


def test_each_route_shows_with_its_lag_and_grpc_is_named_as_a_cause(lab, shell):
    job = jobs.trainer(lab, "snapshot", ranks=2)
    statuses = watcher(lab, job)
    for route in REMOTE_ROUTES:
        with spaces.connect(job.address, "t", routes=[route]) as reader:
            version = reader.pull({"w": torch.empty(job.size)}).version
            job.run(jobs.step, version + 3)
            (status,) = statuses(lambda one: one.reads == 1)
            assert (status.routes, status.version, status.lag) == ([route], version, 3)
            assert status.bytes_by_route == {route: 4 * job.size} and status.speed > 0
            assert status.seconds["moving"] > 0 == status.seconds["computing"] == status.retries
            assert sum(status.shares.values()) == pytest.approx(1)
            assert ("it is on" in str(status.causes)) == (route in ("stream", "grpc"))
            if route == "grpc":
                lines = top(shell, job).lines()
                assert "reader rate route version lag retries moving waiting computing" in lines[5]
                assert f" grpc {version} 3 0 " in lines[6]
                cause = "it is on grpc and not on stream: the reader's routes= or SPACES_ROUTES"
                assert cause in lines[7] and cause in "".join(doctor(shell, job).lines())
        statuses(lambda: True)


def test_lag_counts_snapshots_and_a_rank_reports_to_itself(space):
    space.register("live", torch.ones(2))
    space.snapshot({"w": torch.ones(2)}, version=10)
    space.get_tensor("w").local_copy()
    with space.update(17):
        pass
    directory = client_of_reader(space).directory
    assert eventually(lambda: [s.reads for s in survey(directory).readers.values()] == [1])
    assert [one.lag for one in survey(directory).readers.values()] == [0]
    space.snapshot({"w": torch.ones(2)}, version=20)
    assert [one.lag for one in survey(directory).readers.values()] == [10]


def test_a_blocked_stream_port_is_named(lab):
    job = jobs.trainer(lab, "snapshot")
    with spaces.connect(job.address, "t", routes=["stream", "grpc"]) as reader:
        job.run(lambda me: rank_of(me.space).server._stream.close())
        assert reader.pull({"w": torch.empty(job.size)}).bytes_by_route == {"grpc": 4 * job.size}
        (status,) = watcher(lab, job)(lambda one: one.reads == 1)
    (detour,) = status.causes
    assert detour.reason == "it is on grpc and not on stream: its requests have failed"
    assert "firewall" in detour.fix and status.retries == 2


def test_a_pull_shows_where_it_is_while_it_is_still_there(lab, shell):
    job = jobs.trainer(lab, "snapshot")
    statuses, moved, computed = watcher(lab, job), threading.Event(), threading.Event()

    def quantize(tensor):
        computed.wait(60)
        return tensor

    def has_spent(phase, seconds=0.05):
        return statuses(lambda one: one.seconds[phase] > seconds)[0]

    with (
        pytest.MonkeyPatch.context() as patch,
        spaces.connect(job.address, "t", routes=["mapped"]) as reader,
        after_each_step(lambda _: moved.wait(60)),
    ):
        patch.setattr(reports, "REPORT_SECONDS", 0)
        target, view = {"w": torch.empty(job.size)}, reader.get_tensor("w")
        mapping = {"w": spaces.apply(quantize, view)}
        future = reader.pull_async(target, mapping=mapping, min_version=1)
        assert has_spent("waiting").seconds["moving"] == 0
        job.run(jobs.step)
        moving = has_spent("moving")
        assert moving.routes == ["mapped"] and moving.version is None
        moved.set()
        has_spent("computing", 0.2 + moving.seconds["moving"])
        statuses(lambda one: one.causes)
        cause = "computing, mostly in its apply function quantize"
        assert cause in top(shell, job).lines()[-1] and cause in doctor(shell, job).lines()[-2]
        computed.set()
        assert future.result().attempts == 1
        statuses(lambda one: (one.reads, one.version, one.lag, one.retries) == (1, 1, 0, 0))
        with reader.pin() as pinned:
            pinned.pull(target)
            pinned.read("w")
            statuses(lambda one: "its pin() block" in str(one.causes))
        statuses(lambda one: one.reads == 2)
        with pytest.raises(spaces.LayoutError):
            reader.pull({"w": torch.empty(3)})
        statuses(lambda one: one.failures == 1 and "LayoutError" in one.causes[0].reason)


def test_an_idle_reader_tells_a_restarted_job_that_its_weights_are_old(lab, monkeypatch):
    monkeypatch.setattr(reports, "REPORT_SECONDS", 0)
    port = free_port()
    job = jobs.trainer(lab, "snapshot", port=port)
    with spaces.connect(job.address, "t") as reader:
        reader.pull({"w": torch.empty(job.size)})
        job[0].kill()
        job = jobs.trainer(lab, "snapshot", port=port)
        (status,) = watcher(lab, job)(lambda one: one.old_run)
        assert status.lag is None and "before the job restarted" in status.causes[0].reason
        reader.pull({"w": torch.empty(job.size)})
        (status,) = watcher(lab, job)(lambda one: one.lag == 0 and not one.old_run)
        assert not any("restarted" in cause.reason for cause in status.causes)


def test_relays_are_tried_and_their_followers_show(lab, shell):
    job = test_relays.trainer(lab)
    here = client_of_reader(lab.keep(spaces.connect(job.address, "t"))).directory.host
    fleet, statuses = test_relays.fleet(lab, job, [here, here, "far"]), watcher(lab, job)
    first, second, far = (f"{socket.gethostname()}:{one.pid}" for one in fleet)
    fleet.run(report_often)
    for relay in fleet[:2]:
        relay.run(test_relays.pull)
    statuses(lambda one, other: one.reads == other.reads == 1)
    follower = top(shell, job, "--json").json()["readers"][second]
    assert (follower["routes"], follower["follows"]) == (["relay"], first)
    assert follower["bytes_by_route"] == {"relay": test_relays.NBYTES}
    assert f" relay({first}) 1 0 0 " in "".join(top(shell, job).lines())
    assert all(one["open"] for one in doctor(shell, job, "--json").json()["relays"].values())

    fleet[0].run(lambda me: client_of_reader(me.reader).relay._listener.close(0))
    fleet[2].run(test_relays.pull)
    statuses(lambda a, b, c: a.reads == b.reads == c.reads == 1)
    found = doctor(shell, job, "--json").json()
    relays = {name: (one["open"], one["reason"]) for name, one in found["relays"].items()}
    assert relays == {
        first: (False, "Connection refused"),
        second: (True, "but only to readers on its own host"),
        far: (False, "it listens on the loopback of another host"),
    }
    assert f"given up on the relay {first} at " in found["readers"][far]["causes"][0]["reason"]
    assert "relay address state" in doctor(shell, job).lines()


@pytest.mark.parametrize(
    ("version", "recent", "cause"),
    [
        (5, {"seconds": {"waiting": 9, "moving": 1}}, None),
        (8, {"seconds": {"moving": 9}}, None),
        (9, {"seconds": {"computing": 0.05, "moving": 0.01}}, None),
        (5, {"seconds": {"waiting": 1, "moving": 9}}, "90% of its time on bytes from the ranks"),
        (5, {"seconds": {"elsewhere": 9, "moving": 1}}, "90% of its time outside the library"),
        (9, {"reads": 2, "retries": 5}, "started 5 recent transfers again"),
    ],
)
def test_only_a_reader_that_is_held_up_gets_a_cause(version, recent, cause):
    report = pb.ReaderReport(version=version, run_id="run", recent=recent)
    causes = status_of(report, "run", 9, {}).causes
    assert [cause in one.reason for one in causes] == [True] * bool(cause)


def test_a_rank_keeps_a_bounded_number_of_reports_for_a_bounded_time(space, monkeypatch):
    kept, directory = rank_of(space).store.usage, client_of_reader(space).directory
    for number in range(limits.MAX_CONNECTIONS + 10):
        kept.take_report(pb.ReaderReport(id=number, name="same\n"))
    assert [report.id for report in kept.reports()] == [*range(10, limits.MAX_CONNECTIONS + 10)]
    monkeypatch.setattr(usage, "_REPORT_KEPT_SECONDS", 0)
    kept.take_report(pb.ReaderReport(id=1))
    assert not kept._reports
    monkeypatch.undo()

    def send(**fields):
        request = pb.MetricsRequest(report=pb.ReaderReport(name="same\n", **fields))
        directory.peers[0].channel.call("GetMetrics", request, 30)

    with pytest.raises(spaces.LimitError, match="report"):
        send(error="x" * limits.MAX_REPORT_BYTES)
    send(id=1, total={"seconds": {"moving": float("nan")}})
    send(id=2, tensor="unknown", version=2**64 - 1)
    send(id=3)
    assert list(survey(directory).readers) == ["same", "same#2"]
    kept._reports[3] = kept._reports[3][0], kept._reports[3][1] - 20
    assert "has not reported for 2" in survey(directory).readers["same"].causes[0].reason


def test_the_thread_that_reports_ends_with_its_reader(space):
    def threads():
        return {thread for thread in threading.enumerate() if thread.name == "spaces-report"}

    space.register("w", torch.ones(2))
    before = threads()
    with closing(spaces.connect(space.address)) as reader:
        reader.pull({"w": torch.empty(2)})
        assert eventually(lambda: len(threads() - before) == 1)
    assert eventually(lambda: not threads() - before)
