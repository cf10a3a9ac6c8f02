"""Asking for one version, or for a newer one, also across restarts of the trainer."""

import time

import pytest
import torch

import spaces
from spaces import VersionConflictError
from tests.client.routes import REMOTE_ROUTES
from tests.events import eventually
from tests.memory import shared_mappings
from tests.ports import free_port
from tests.ranks import inject_for_good
from tests.sync.jobs import KINDS, metrics, pull, pulling, readers, step, train, trainer


@pytest.mark.parametrize("route", REMOTE_ROUTES)
def test_the_last_few_snapshots_stay_readable_and_a_plain_pull_takes_the_newest(lab, route):
    job = trainer(lab, "snapshot", ranks=2, keep=3)
    (reader,) = readers(lab, job, route=route)
    for newest in range(1, 6):
        job.run(step)
        assert reader.run(pull).version == newest
        for version in range(max(0, newest - 2), newest + 1):
            assert reader.run(pulling(version=version)).version == version
    with pytest.raises(VersionConflictError, match=r"Version 2 .* snapshot\(keep=\)"):
        reader.run(pulling(version=2, timeout=600))
    assert readers(lab, job, route=route)[0].run(pulling(version=3)).attempts == 1
    assert metrics(job)["old_snapshots"] == 2


def test_a_rank_reads_its_own_old_snapshots_until_it_unregisters_them(space):
    for version in (0, 10, 20):
        space.snapshot({"w": torch.full((2,), version), "step": version}, version=version, keep=2)
        space.snapshot({"w": torch.full((2,), -version)}, "other.", version=version)
    target = {"w": torch.zeros(2, dtype=torch.int64), "step": None}
    assert space.pull(target, version=10).version == target["step"] == target["w"][0] == 10
    with pytest.raises(VersionConflictError):
        space.pull({"w": target["w"]}, "other.", version=10)
    space.unregister("w")
    assert space.metrics()["old_snapshots"] == 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_version_that_is_to_come_does_not_slip_past(lab, monkeypatch, kind):
    monkeypatch.setenv("SPACES_LEASE", "0.6")
    job = trainer(lab, kind, ranks=2)
    (reader,) = readers(lab, job)
    reader.start(pulling(version=7))
    time.sleep(1)
    job.run(train, 0)
    assert reader.result().version == 7
    with pytest.raises(VersionConflictError, match="Version 6"):
        reader.run(pulling(version=6, timeout=600))


@pytest.mark.parametrize("kind", KINDS)
def test_a_version_that_is_skipped_or_never_comes_is_an_error(lab, kind):
    (reader,) = readers(lab, job := trainer(lab, kind))
    with pytest.raises(VersionConflictError, match="did not reach version 5"):
        reader.run(pulling(version=5, timeout=0.3))
    reader.start(pulling(version=5, timeout=600))
    job.run(step, 10)
    with pytest.raises(VersionConflictError, match="Version 5"):
        reader.result()


@pytest.mark.parametrize("how", ["pull", "wait", "version"])
@pytest.mark.parametrize("kind", KINDS)
def test_any_version_of_a_restarted_trainer_is_newer(lab, kind, how):
    job = trainer(lab, kind, version=42, port=(port := free_port()))
    (reader,) = readers(lab, job)
    last = reader.run(pull)
    assert (last.version, last.run_id) == (42, job[0].run(lambda me: me.space.run_id))
    calls = {
        "pull": lambda me: pull(me, newer_than=last).version,
        "wait": lambda me: me.reader.wait(newer_than=last),
        "version": lambda me: pull(me, version=20).version,
    }
    if how != "version":
        reader.start(calls[how])
        assert reader.busy(0.3)
    job[0].kill()
    job = trainer(lab, kind, version=20, port=port)
    assert (reader.run(calls[how]) if how == "version" else reader.result()) == 20
    assert (new := reader.run(pull)).run_id != last.run_id
    job.run(step)
    assert reader.run(pulling(newer_than=new)).version == 21


def test_a_pull_that_a_restart_cuts_in_two_has_only_the_new_run(lab):
    job = trainer(lab, "snapshot", 8, version=5, port=(port := free_port()))
    (reader,) = readers(lab, job, route="stream", speed=16 << 20)
    reader.start(pull)
    assert eventually(lambda: metrics(job)["bytes_served"])
    job[0].kill()
    job = trainer(lab, "snapshot", 8, version=3, port=port)
    report = reader.result()
    assert (report.version == 3) == (report.run_id == job[0].run(lambda me: me.space.run_id))


def test_the_ranks_share_a_run_id_and_come_back_on_their_stream_port(lab):
    ports = {"port": free_port(), "stream_port": free_port()}
    (reader,) = readers(lab, job := trainer(lab, "live", **ports), route="stream")
    for _ in range(2):
        assert list(reader.run(pull).bytes_by_route) == ["stream"]
        stream_port = reader.run(lambda me: me.reader._client.directory.peers[0].access.stream_port)
        assert stream_port == ports["stream_port"]
        job[0].kill()
        job = trainer(lab, "live", **ports)
    assert len(set(lab.job(2).run(lambda me: me.space.run_id))) == 1


def test_wait_needs_all_ranks_and_moves_nothing(lab):
    def publish(me):
        me.space.register_shard("m.w", 2, me.rank, 1, torch.zeros(1))

    def update(me):
        with me.space.update():
            pass

    job = lab.job(2)
    reader = lab.keep(spaces.connect(job[0].run(lambda me: me.space.address)))
    assert reader.wait(timeout=0.1) is None
    job[0].run(publish)
    assert reader.wait("m.", timeout=0.1) is None
    job[1].run(publish)
    assert reader.wait("m.") == 0 and reader.wait("other.", timeout=0.1) is None
    assert not reader.stats()
    report = reader.pull({"m.w": torch.zeros(2)})
    job[0].run(update)
    assert reader.wait("m.", report, timeout=0.1) is None
    job[1].run(update)
    assert reader.wait("m.", report) == reader.wait("m.", min_version=1) == 1
    assert reader.wait("m.", timeout=0.1, min_version=2) is None
    for rank in job:
        rank.start(lambda me: time.sleep(0.2) or update(me))
    assert reader.wait("m.", min_version=2) == 2


def test_a_pull_of_nothing_does_not_make_up_a_version(space):
    space.snapshot({"w": torch.ones(1)}, version=10)
    assert (
        space.pull(
            {"w": torch.ones(1)}, mapping={"w": None}, newer_than=space.pull({"w": torch.ones(1)})
        ).version
        == 10
    )


def test_snapshots_can_be_numbered(space):
    optimizer = torch.optim.SGD([weight := torch.nn.Parameter(torch.ones(1))])
    space.snapshot({"w": weight}, version=0)
    space.track(optimizer, version=lambda: 5)
    optimizer.step()
    for version in (5, 9):
        space.snapshot({"w": weight}, version=version)
        assert space.version == space.pull({"w": torch.zeros(1)}).version == version
    for version in (9, 3):
        with pytest.raises(
            VersionConflictError, match=f"version 9, .* cannot have version {version}"
        ):
            space.snapshot({"w": weight * 2}, version=version)
    assert space.get_tensor("w").local_copy().item() == 1


def test_kept_snapshots_take_one_buffer_each_and_a_spare(lab):
    job = trainer(lab, "snapshot", 2, keep=3)
    for _ in range(8):
        job.run(step)
    assert eventually(lambda: len(shared_mappings(job[0].pid)) == 4)


@pytest.mark.slow
@pytest.mark.parametrize("other", ["live", "snapshot"])
def test_a_snapshot_that_its_rank_has_left_behind_is_named_promptly(space, other):
    space.snapshot({"old": torch.ones(1)})
    space.register("new", torch.ones(1))
    space.snapshot({"new" if other == "snapshot" else "third": torch.ones(1)}, version=4)
    with pytest.raises(VersionConflictError, match="of 'old' has version 0, but 'new' has 4"):
        space.pull({"old": torch.ones(1), "new": torch.ones(1)}, timeout=600)


@pytest.mark.slow
def test_a_snapshot_that_takes_long_is_waited_for(lab):
    job = trainer(lab, "snapshot")
    job.run(lambda me: me.space.register("live", torch.ones(1)))
    (reader,) = readers(lab, job)
    job.run(inject_for_good, "snapshot.copying", lambda: time.sleep(4.5))

    def update_and_snapshot(me):
        with me.space.update():
            pass
        step(me)

    job[0].start(update_and_snapshot)
    assert eventually(lambda: reader.run(lambda me: me.reader.wait()) == 1)
    assert reader.run(lambda me: me.reader.pull(me.target | {"live": torch.ones(1)})).version == 1


@pytest.mark.slow
def test_misspelt_names_are_warned_of_and_all_listed(space):
    space.register_state_dict({f"weight{n}": torch.ones(1) for n in range(5)})
    target = {f"wieght{n}": torch.ones(1) for n in range(5)}
    listed = ", ".join(map(repr, target))
    with (
        pytest.warns(UserWarning, match=listed),
        pytest.raises(KeyError, match=f"{listed}.*'weight4'"),
    ):
        space.pull(target, timeout=5)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda s: s.pull({}, version=1, min_version=1), ValueError, "names one version"),
        (lambda s: s.pull({}, version=-1), ValueError, "0 or more"),
        (lambda s: s.pull({}, newer_than=3), TypeError, "report of a pull"),
        (lambda s: s.pull({}, progress=True), TypeError, "`progress`"),
        (lambda s: s.wait(3), TypeError, "`prefix`"),
        (lambda s: s.snapshot({}, keep=0), ValueError, "`keep`"),
        (lambda s: s.snapshot({}, version=1.5), TypeError, "`version`"),
        (lambda s: spaces.Spaces(version=-1), ValueError, "`version`"),
        (lambda s: spaces.Spaces(max_hold=float("nan")), ValueError, "`max_hold`"),
        (lambda s: spaces.Spaces(stream_port=1 << 16), ValueError, "stream port"),
        (lambda s: spaces.Spaces(port=7400, stream_port=7400), ValueError, "must differ"),
    ],
)
def test_a_wrong_argument_is_named(space, call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call(space)
    assert isinstance(caught.value, spaces.SpacesError)
