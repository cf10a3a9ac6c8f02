"""The pin rules of one rank, with no socket."""

import threading

import pytest

from spaces_core import limits
from spaces_core.errors import LimitError, VersionConflictError
from spaces_server.store.store import Holder


class Update(threading.Thread):
    def __init__(self, holder, version=None):
        super().__init__(daemon=True)
        self.holder, self.version = holder, version
        self.start()

    def run(self):
        self.holder.versions.begin(self.version)
        self.holder.versions.end(done=True)

    def is_held(self):
        self.join(0.2)
        return self.is_alive()


@pytest.fixture
def holder():
    return Holder(0)


def test_a_pin_on_a_coming_version_lets_the_rank_get_there(holder):
    assert holder.pin(1, 2, 60, False) == 2
    Update(holder).join()
    Update(holder).join()
    third = Update(holder)
    assert third.is_held() and holder.state().version == 2 and not holder.state().writing
    holder.unpin(1)
    third.join()
    assert holder.state().version == 3


def test_a_rank_that_is_past_the_version_or_leaving_it_says_so(holder):
    Update(holder, 5).join()
    assert holder.pin(1, 3, 60, False) == 5
    holder.unpin(1)
    holder.versions.begin(9)
    assert holder.pin(1, 5, 60, False) == 9


def test_new_pins_queue_behind_a_waiting_update_and_old_ones_keep_their_place(holder):
    holder.pin(1, 0, 60, False)
    update = Update(holder)
    while holder.pin(2, 0, 60, False) == 0:
        holder.unpin(2)
    assert holder.pin(1, 0, 60, False) == holder.pin(1, 0, 60, True) == 0
    assert update.is_held()
    assert holder.pin(1, 1, 60, False) == 1
    update.join()
    assert Update(holder).is_held()
    holder.close()


def test_a_lease_runs_out_and_a_late_renewal_does_not_bring_it_back(holder):
    holder.pin(1, 0, 0.05, False)
    Update(holder).join()
    holder.pin(1, 1, 60, True)
    Update(holder).join()
    assert holder.state().version == 2


def test_limits(holder, monkeypatch):
    for seconds in (0, -1, 61, float("nan")):
        with pytest.raises(LimitError, match="at most 60"):
            holder.pin(1, 0, seconds, False)
    monkeypatch.setattr(limits, "MAX_LEASES", 1)
    holder.pin(1, 9, 60, False)
    with pytest.raises(LimitError, match="already has 1 pins"):
        holder.pin(2, 9, 60, False)
    for version in (0, -3, 1 << 62):
        with pytest.raises(VersionConflictError, match="only rise"):
            holder.versions.begin(version)
