"""What a relay has to offer: the parts of its transfers, from the moment that each has arrived."""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Callable, Hashable, Sequence

import torch

from spaces_client.routes.network.parts import Contents
from spaces_core.errors import PeerUnavailableError
from spaces_core.manifest import Relay
from spaces_core.threads.wakeups import Wakeups

_OFFERS_KEPT = 1024
# A transfer that has shown no sign of life for so long is itself what holds its followers up.
_STUCK_SECONDS = 1.0
_MAX_HOPS = 0xFFFF
_SHUN_SECONDS = 60.0


class Offer:
    """One transfer adds to it, and the threads that serve followers read it."""

    def __init__(self, count: int) -> None:
        self.id, self._count = secrets.randbits(63) | 1, count
        self._parts: dict[int, tuple[int, Contents]] = {}
        self._wakeups, self._ended = Wakeups(), False
        self._hops, self._alive_at = 0, time.monotonic()

    def __len__(self) -> int:
        return self._count

    def add(self, index: int, checksum: int, contents: Contents) -> None:
        self._parts[index] = checksum, contents
        self._wakeups.notify()

    def end(self) -> None:
        """No more parts will come."""
        self._ended = True
        self._wakeups.notify()

    def is_waiting(self, hops: int) -> None:
        """The transfer is alive, and so many relays ahead of it wait for the next part too."""
        self._hops, self._alive_at = min(hops + 1, _MAX_HOPS), time.monotonic()

    def hops(self) -> int:
        return self._hops if time.monotonic() < self._alive_at + _STUCK_SECONDS else 0

    def checksum(self, index: int, seconds: float) -> int | None:
        """None if the part has not come within that time."""
        if not self._wakeups.wait_until(lambda: index in self._parts or self._ended, seconds):
            return None
        if index not in self._parts:
            raise PeerUnavailableError("its own pull has ended")
        return self._parts[index][0]

    def tensors(self, index: int) -> Sequence[torch.Tensor]:
        return self._parts[index][1]()


class RelayBuffers:
    """All of one relay's. The lock guards which there are."""

    # Set once it listens.
    relay: Relay

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._offers: dict[Hashable, Offer] = {}
        # Until when to pass over the hosts, or the relays on this one, that could not be reached.
        self._shunned: dict[str, float] = {}
        # These stop serving: for good, and in a forked child.
        self.stop: Callable[[], object] = lambda: None
        self.abandon: Callable[[], object] = lambda: None

    def open(self, place: Hashable, count: int) -> Offer:
        """It replaces the last offer for that place."""
        with self._lock:
            self._offers.pop(place, None)
            self._offers[place] = offer = Offer(count)
            if len(self._offers) > _OFFERS_KEPT:
                del self._offers[next(iter(self._offers))]
        return offer

    def find(self, offer_id: object) -> Offer | None:
        with self._lock:
            return next((offer for offer in self._offers.values() if offer.id == offer_id), None)

    def blocklist(self, other: Relay) -> None:
        now = time.monotonic()
        lasting = {place: until for place, until in self._shunned.items() if until > now}
        self._shunned = lasting | {self._place_of(other): now + _SHUN_SECONDS}

    def shuns(self, other: Relay) -> bool:
        return self._shunned.get(self._place_of(other), 0) > time.monotonic()

    def is_cut_off_from(self, other: Relay) -> bool:
        """After two failures the fault is likely to be on this side, as with a firewall."""
        failures = sum(until > time.monotonic() for until in self._shunned.values())
        return failures > 1 and other.host != self.relay.host

    def _place_of(self, other: Relay) -> str:
        return other.address if other.host == self.relay.host else other.host

    def close(self) -> None:
        self.stop()
        with self._lock:
            self._offers.clear()
