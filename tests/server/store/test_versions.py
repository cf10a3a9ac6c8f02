"""The pin rules of one rank, and the threads that wait on them."""

import threading
import time

import pytest
import torch

from spaces_core import limits
from spaces_core.errors import LimitError, VersionConflictError
from spaces_core.faults import inject
from spaces_core.geometry.boxes import Box
from spaces_core.manifest import PinTerms, ReadTerms, TensorInfo
from spaces_server.store.pieces import Shard
from spaces_server.store.store import RankStore
from spaces_server.store.version_rules import VersionRules


@pytest.fixture
def rules():
    return VersionRules(0)


def pin(rules, pin_id, version, ttl, now, renew=False):
    return rules.pin(PinTerms(pin_id, version, ttl, renew), now)


def update(rules, version=None, now=0):
    """Whether an update got through."""
    rules.request("update", version)
    if rules.try_start(now):
        return False
    rules.end("update", now, done=True)
    return True


def test_a_pin_on_a_coming_version_lets_the_rank_get_there(rules):
    assert pin(rules, 1, 2, 60, 0) == 2
    assert [update(rules) for _ in range(3)] == [True, True, False]
    assert (rules.version, rules.writing) == (2, False)
    pin(rules, 1, 0, 0, 0)
    assert update(rules) and rules.version == 3


def test_a_rank_that_is_past_the_version_or_leaving_it_says_so(rules):
    update(rules, 5)
    assert pin(rules, 1, 3, 60, 0) == 5
    pin(rules, 1, 0, 0, 0)
    rules.request("update", 9)
    assert pin(rules, 1, 5, 60, 0) == 9


def test_new_pins_queue_behind_a_waiting_update_and_old_ones_keep_their_place(rules):
    pin(rules, 1, 0, 60, 0)
    assert not update(rules)
    assert pin(rules, 2, 0, 60, 0) == 1
    assert pin(rules, 1, 0, 60, 0) == pin(rules, 1, 0, 60, 0, renew=True) == 0
    assert not update(rules)
    assert pin(rules, 1, 1, 60, 0) == 1
    assert [update(rules), update(rules)] == [True, False]


def test_a_pin_runs_out_and_a_late_renewal_does_not_bring_it_back(rules):
    pin(rules, 1, 0, 5, 0)
    assert not update(rules, now=4) and update(rules, now=5)
    pin(rules, 1, 1, 60, 5, renew=True)
    assert update(rules, now=5)


def test_a_pin_starts_afresh_after_an_update_that_outlasts_it(rules):
    rules.request("slow")
    rules.try_start(0)
    assert pin(rules, 1, 0, 5, 0) == 1
    rules.pins.expire(50)
    rules.end("slow", 100, done=True)
    assert not update(rules, now=104) and update(rules, now=105)


def test_limits(rules):
    for seconds in (-1, 61, float("nan")):
        with pytest.raises(LimitError, match="at most 60"):
            pin(rules, 1, 0, seconds, 0)
    for pin_id in range(limits.MAX_PINS):
        pin(rules, pin_id, 9, 60, 0)
    with pytest.raises(LimitError, match="already has 65536 pins"):
        pin(rules, -1, 9, 60, 0)
    assert pin(rules, -1, 9, 60, 60) == 9
    for version in (0, -3, 1 << 62):
        with pytest.raises(VersionConflictError, match="only rise"):
            rules.request("update", version)


@pytest.mark.parametrize("release", [lambda store: store.unpin(1), RankStore.close])
def test_a_held_update_goes_on_when_its_pin_does(release):
    store, held = RankStore(0), threading.Event()
    store.pin(PinTerms(1, 0, 60))
    with inject("update.held", held.set):
        (thread := threading.Thread(target=store.versions.begin, args=["update"])).start()
        held.wait()
    assert not store.state().writing
    release(store)
    thread.join()
    assert store.state().writing


@pytest.mark.parametrize(
    ("before", "beside", "outcome"),
    [(None, None, (0, False)), (None, True, (1, False)), (False, None, (0, True))],
    ids=["alone", "beside another", "after a failure"],
)
def test_an_update_that_wrote_nothing_neither_makes_nor_repairs_a_version(before, beside, outcome):
    rules = VersionRules(0)

    def another(done):
        if done is not None:
            rules.request("another")
            rules.try_start(0)
            rules.end("another", 0, done=done)

    another(before)
    rules.request("trial")
    rules.try_start(0)
    another(beside)
    rules.end("trial", 0, done=True, wrote=False)
    assert (rules.version, rules.writing) == outcome


def test_a_stalled_transfer_keeps_no_snapshot_and_is_stopped_once_that_is_dropped(monkeypatch):
    store, stopped = RankStore(0), threading.Event()

    def snapshot(version):
        shard = Shard(TensorInfo("w", (2,), "float32"), Box.whole((2,)), torch.empty(2))
        store.table.publish([shard], frozen_version=version, keep=1)

    snapshot(0)
    monkeypatch.setattr(limits, "PIN_TTL", 0)
    (piece,) = store.table.pieces("w")
    with store.check_request((), ReadTerms(), [piece.id]).pinned(stopped.set):
        # An update clears away the readers' pins that have run out, but not that of a transfer.
        assert update(store.table.rules, now=time.monotonic()) and not stopped.is_set()
        snapshot(1)
        assert stopped.is_set() and not store.table.old_copies
    assert not store.table.pins
