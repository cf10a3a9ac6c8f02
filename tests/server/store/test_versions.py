"""The pin rules of one rank, with no socket."""

import threading

import pytest

from spaces_core import limits
from spaces_core.errors import LimitError, VersionConflictError
from spaces_server.store.store import RankStore


class Update(threading.Thread):
    def __init__(self, store, version=None):
        super().__init__(daemon=True)
        self.store, self.version = store, version
        self.start()

    def run(self):
        self.store.versions.begin(self.version)
        self.store.versions.end(done=True)

    def is_held(self):
        self.join(0.2)
        return self.is_alive()


@pytest.fixture
def store():
    return RankStore(0)


def test_a_pin_on_a_coming_version_lets_the_rank_get_there(store):
    assert store.pin(1, 2, 60, False) == 2
    Update(store).join()
    Update(store).join()
    third = Update(store)
    assert third.is_held() and store.state().version == 2 and not store.state().writing
    store.unpin(1)
    third.join()
    assert store.state().version == 3


def test_a_rank_that_is_past_the_version_or_leaving_it_says_so(store):
    Update(store, 5).join()
    assert store.pin(1, 3, 60, False) == 5
    store.unpin(1)
    store.versions.begin(9)
    assert store.pin(1, 5, 60, False) == 9


def test_new_pins_queue_behind_a_waiting_update_and_old_ones_keep_their_place(store):
    store.pin(1, 0, 60, False)
    update = Update(store)
    while store.pin(2, 0, 60, False) == 0:
        store.unpin(2)
    assert store.pin(1, 0, 60, False) == store.pin(1, 0, 60, True) == 0
    assert update.is_held()
    assert store.pin(1, 1, 60, False) == 1
    update.join()
    assert Update(store).is_held()
    store.close()


def test_a_lease_runs_out_and_a_late_renewal_does_not_bring_it_back(store):
    store.pin(1, 0, 0.05, False)
    Update(store).join()
    store.pin(1, 1, 60, True)
    Update(store).join()
    assert store.state().version == 2


def test_limits(store, monkeypatch):
    for seconds in (0, -1, 61, float("nan")):
        with pytest.raises(LimitError, match="at most 60"):
            store.pin(1, 0, seconds, False)
    monkeypatch.setattr(limits, "MAX_LEASES", 1)
    store.pin(1, 9, 60, False)
    with pytest.raises(LimitError, match="already has 1 pins"):
        store.pin(2, 9, 60, False)
    for version in (0, -3, 1 << 62):
        with pytest.raises(VersionConflictError, match="only rise"):
            store.versions.begin(version)
