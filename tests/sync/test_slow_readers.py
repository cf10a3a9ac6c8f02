"""Readers that are slow or die cost the trainer little, and all sides can see what they cost."""

import logging
import logging.handlers
import socket
import threading
import time
from functools import partial

import pytest
import torch

import spaces
from spaces.sources.space import SpaceSource
from spaces.space import rank_of
from spaces_client.read import rules
from spaces_client.tensor import fixed_view
from tests.client.routes import REMOTE_ROUTES, live
from tests.events import eventually
from tests.memory import shared_mappings
from tests.ranks import inject_for_good
from tests.sync.jobs import EVERY_WAY, MIB, metrics, pull, pulling, readers, step, train, trainer


def start_pinned_pull(lab, job, **options):
    """Gives a reader whose pull has placed its pin, and is watching it."""

    def listen(me):
        me.watched = threading.Event()
        inject_for_good(me, "pin.watched", me.watched.set)

    (reader,) = readers(lab, job, **options)
    job.run(listen)
    reader.start(pull)
    assert job[0].run(lambda me: me.watched.wait(60))
    return reader


def has_heard_from(job, reader):
    names = job[0].run(lambda me: list(rank_of(me.space).store.usage.readers()))
    return f"{socket.gethostname()}:{reader.pid}" in names


@pytest.mark.slow
@pytest.mark.parametrize(("route", "device", "kind"), EVERY_WAY)
def test_a_slow_pull_moves_its_bytes_about_once_and_outlasts_the_default_timeout(
    lab, route, device, kind
):
    job = trainer(lab, kind, 24, ranks=2, device=device)
    (reader,) = readers(lab, job, route=route, speed=12 * MIB, timeout=1.5)
    job.run(train, 0.05)
    report = reader.run(pull)
    assert 24 * MIB <= report.wire_bytes <= 1.2 * 24 * MIB
    assert (metrics(job)["updates_held"] > 0) == (kind == "live")


@pytest.mark.parametrize("route", ["stream", "grpc"])
def test_a_timeout_that_is_passed_covers_the_whole_pull(lab, route):
    (reader,) = readers(lab, trainer(lab, "snapshot", 64), route=route, speed=16 * MIB)
    with pytest.raises(spaces.PeerUnavailableError, match="incomplete"):
        reader.run(pulling(timeout=0.3))


def test_the_default_timeout_ends_a_grpc_read_whose_holder_sends_nothing(lab):
    (reader,) = readers(lab, job := trainer(lab, "live"), route="grpc", timeout=1)
    reader.run(pull)
    job.run(inject_for_good, "request.checked", lambda _: time.sleep(600))
    with pytest.raises(spaces.PeerUnavailableError):
        reader.run(pull)


@pytest.mark.slow
@pytest.mark.parametrize(("route", "device"), live(REMOTE_ROUTES))
def test_max_hold_ends_the_read_early_and_the_trainer_goes_on(lab, route, device):
    job = trainer(lab, "live", 32, device=device, max_hold=0.1)
    (reader,) = readers(lab, job, route=route, speed=MIB // 2)
    reader.start(pull)
    assert eventually(lambda: metrics(job)["pins"])
    job.run(step)
    with pytest.raises(spaces.VersionConflictError, match=r"max_hold.*snapshot\(\)"):
        reader.result()
    assert (metrics(job)["holds_broken"], metrics(job)["pins"]) == (1, 0)
    assert readers(lab, job)[0].run(pull).version == 1


def test_a_pin_ends_with_its_readers_connection(lab, monkeypatch):
    monkeypatch.setenv("SPACES_LEASE", "60")
    reader = start_pinned_pull(lab, job := trainer(lab, "live", 32), speed=MIB // 2)
    assert metrics(job)["pins"] == 1
    reader.kill()
    assert eventually(lambda: not metrics(job)["pins"])


def test_a_step_that_is_held_for_a_second_names_the_reader(lab):
    def held_step(me):
        logging.getLogger("spaces").addHandler(handler := logging.handlers.BufferingHandler(9))
        step(me)
        return [record.getMessage() for record in handler.buffer]

    (reader,) = readers(lab, job := trainer(lab, "live", 8), speed=3 * MIB)
    reader.start(pull)
    assert eventually(lambda: metrics(job)["pins"])
    ((message,),) = job.run(held_step)
    assert f"{socket.gethostname()}:{reader.pid}" in message
    assert reader.result().version == 0 and metrics(job)["seconds_held"] > 0


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("route", REMOTE_ROUTES)
def test_16_slow_or_dying_readers_hold_no_step_and_keep_one_copy_alive(lab, route):
    job = trainer(lab, "snapshot", 24, keep=2)
    everyone = readers(lab, job, 16, route=route, speed=8 * MIB, timeout=240)
    job.run(train, 0.3)
    for reader in everyone:
        reader.start(pull)
        assert eventually(partial(has_heard_from, job, reader))
    for reader in everyone[:3]:
        reader.kill()
    for reader in everyone[3:6]:
        reader.freeze()
    old, buffers = [], []
    while any(reader.busy() for reader in everyone[6:]):
        old.append(metrics(job)["old_snapshots"])
        buffers.append(len(shared_mappings(job[0].pid)))
        time.sleep(0.02)
    assert all(reader.result().version >= 0 for reader in everyone[6:])
    # A buffer that is let go may be unmapped a moment after the next is made.
    # On nixl, one that is taken from its readers stays for a second.
    most = 2 + 2 + (4 if route == "nixl" else 0)
    assert max(old) == 2 and sorted(buffers)[-1 - len(buffers) // 20] <= most
    assert metrics(job)["updates_held"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("route", ["stream", "grpc"])
def test_a_request_whose_snapshot_is_dropped_ends_and_starts_again(lab, route):
    def without_pins(me):
        rules._LONG_SECONDS = 600

    slowest = start_pinned_pull(lab, job := trainer(lab, "snapshot", 48), speed=MIB)
    job.run(step)
    (reader,) = readers(lab, job, route=route, speed=48 * MIB)
    reader.run(without_pins)
    served = metrics(job)["bytes_served"]
    reader.start(pull)
    assert eventually(lambda: metrics(job)["bytes_served"] > served + 4 * MIB)
    job.run(step)
    assert reader.result().version >= 1 and slowest.busy()


def test_a_version_that_is_dropped_is_gone_at_once_and_a_plain_pull_tries_again(lab):
    slowest = start_pinned_pull(lab, job := trainer(lab, "snapshot", 32), speed=MIB // 2)
    job.run(step)
    exact, plain = readers(lab, job, 2, speed=24 * MIB)
    exact.start(pulling(version=1))
    plain.start(pull)
    assert eventually(lambda: metrics(job)["readers"] == 3)
    job.run(step)
    with pytest.raises(spaces.VersionGoneError):
        exact.result()
    assert plain.result().version == 2 and slowest.busy()


@pytest.mark.slow
@pytest.mark.parametrize("route", ["stream", "grpc"])
def test_a_frozen_reader_keeps_its_copy_for_one_lease(lab, route):
    start_pinned_pull(lab, job := trainer(lab, "snapshot", 48), route=route, speed=MIB).freeze()
    job.run(step)
    assert metrics(job)["old_snapshots"] == 1
    assert eventually(lambda: job.run(step) and not metrics(job)["old_snapshots"], 25)


@pytest.mark.parametrize("prefixes", [["ref."], ["ref.", "w."], ["w.", "ref."]], ids=str)
def test_a_reader_keeps_only_the_snapshots_that_it_reads(space, prefixes):
    for prefix in ("ref.", "w."):
        space.snapshot({"x": torch.zeros(1)}, prefix)
    views = [fixed_view(space.get_tensor(f"{prefix}x")) for prefix in prefixes]
    with SpaceSource(rank_of(space).client).pin(views) as pinned:
        space.snapshot({"x": torch.ones(1)}, "w.")
        assert space.metrics()["old_snapshots"] == ("w." in prefixes)
        assert not torch.cat(pinned.read(views)).any()
    assert space.metrics()["old_snapshots"] == 0


@pytest.mark.parametrize("route", REMOTE_ROUTES)
def test_the_report_the_callback_and_the_metrics_count_the_same_bytes(lab, tmp_path, route):
    def watched(me):
        inject_for_good(me, "read.behind", waiting.touch)
        seen = []
        report = pull(me, min_version=1, progress=lambda *numbers: seen.append(numbers))
        me.reader.close()
        return report, seen

    job, waiting = trainer(lab, "snapshot", 4), tmp_path / "waiting"
    (reader,) = readers(lab, job, route=route, speed=16 * MIB)
    reader.start(watched)
    assert eventually(waiting.exists)
    job.run(step)
    report, seen = reader.result()
    assert (report.attempts, report.wire_bytes) == (1, 4 * MIB)
    assert 0 < report.waited < report.seconds
    assert len(seen) > 1 and seen == sorted(seen) and seen[-1] == (4 * MIB, 4 * MIB)
    assert eventually(lambda: metrics(job)["bytes_served"] == 4 * MIB)
    assert (metrics(job)["readers"], metrics(job)["version"]) == (1, 1)


def test_a_callback_that_takes_long_does_not_lose_the_snapshot(lab):
    (reader,) = readers(lab, job := trainer(lab, "snapshot", 8), speed=32 * MIB)
    job.run(train, 0.4)
    report = reader.run(pulling(progress=lambda *_: time.sleep(0.5)))
    assert report.wire_bytes < 1.6 * 8 * MIB


def test_a_callback_that_raises_ends_the_pull(lab, space):
    space.snapshot({"w": torch.ones(4 * MIB)})
    reader = lab.keep(spaces.connect(space.address, space.token))
    with pytest.raises(ZeroDivisionError):
        reader.pull({"w": torch.ones(4 * MIB)}, progress=lambda *_: 1 / 0)
    assert reader.pull({"w": torch.ones(4 * MIB)}).attempts == 1
