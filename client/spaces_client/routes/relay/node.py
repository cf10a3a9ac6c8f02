"""This process as a relay: the parts that it can pass on, and the relays that it cannot reach."""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Protocol

import torch

from spaces_client.routes.deltas import Contents
from spaces_core.errors import PeerUnavailableError
from spaces_core.limits import STALL_SECONDS
from spaces_core.manifest import Relay
from spaces_core.threads.wakeups import Wakeups

_BUFFERS_KEPT = 1024
# A transfer that has shown no sign of life for this long is itself what delays its followers.
_STUCK_SECONDS = 1.0
_MAX_HOPS = 0xFFFF
_BLOCKLIST_SECONDS = 60.0
_SOURCES_KEPT = 4


class RelayBuffer:
    """The parts of one transfer, each of which can be passed on as soon as it has arrived.

    The transfer's thread adds the parts, and the threads that serve followers read them.
    """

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
        """Tell the followers that no more parts will come."""
        self._ended = True
        self._wakeups.notify()

    def mark_alive(self, hops: int) -> None:
        """Note that the transfer is alive, and that `hops` relays ahead of it are waiting too."""
        self._hops, self._alive_at = min(hops + 1, _MAX_HOPS), time.monotonic()

    def hops(self) -> int:
        """How many relays, up to and including this one, are waiting for the next part."""
        return self._hops if time.monotonic() < self._alive_at + _STUCK_SECONDS else 0

    def checksum(self, index: int, seconds: float) -> int | None:
        """Wait for a part and give its checksum, or None if it has not arrived in time."""
        if not self._wakeups.wait_until(lambda: index in self._parts or self._ended, seconds):
            return None
        if index not in self._parts:
            raise PeerUnavailableError("its own pull has ended")
        return self._parts[index][0]

    def tensors(self, index: int) -> Sequence[torch.Tensor]:
        return self._parts[index][1]()


FindBuffer = Callable[[object], RelayBuffer | None]


class RelayListener(Protocol):
    """The port on which followers are served."""

    def close(self, seconds: float, /) -> object: ...

    def abandon(self) -> object: ...


class RelayNode:
    """The state that all of one relay's transfers share. The lock guards the buffers and sources.

    `listen` opens a port that answers from the buffers, and says how other readers reach it.
    """

    def __init__(self, listen: Callable[[FindBuffer], tuple[RelayListener, Relay]]) -> None:
        self._lock = threading.Lock()
        self._buffers: dict[Hashable, RelayBuffer] = {}
        # Until when to skip another host, or a relay on this host, that could not be reached.
        self._blocklist: dict[str, float] = {}
        # The last few relays that it was sent to, each with the time, and what went wrong if any.
        self._sources: dict[str, tuple[float, str]] = {}
        self._listener, self.relay = listen(self._find)

    def open(self, key: Hashable, count: int) -> RelayBuffer:
        """Make a buffer for `count` parts. It replaces the last buffer with the same key."""
        with self._lock:
            self._buffers.pop(key, None)
            self._buffers[key] = buffer = RelayBuffer(count)
            if len(self._buffers) > _BUFFERS_KEPT:
                del self._buffers[next(iter(self._buffers))]
        return buffer

    def note_source(self, other: Relay, problem: str = "") -> None:
        with self._lock:
            self._sources.pop(other.address, None)
            self._sources[other.address] = time.monotonic(), problem
            if len(self._sources) > _SOURCES_KEPT:
                del self._sources[next(iter(self._sources))]

    def sources(self, seconds: float) -> dict[str, str]:
        """The addresses of the relays that it was sent to in the last seconds, and any problems."""
        since = time.monotonic() - seconds
        with self._lock:
            return {address: why for address, (at, why) in self._sources.items() if at >= since}

    def blocklist(self, other: Relay) -> None:
        now = time.monotonic()
        lasting = {place: until for place, until in self._blocklist.items() if until > now}
        self._blocklist = lasting | {self._place_of(other): now + _BLOCKLIST_SECONDS}

    def is_blocklisted(self, other: Relay) -> bool:
        return self._blocklist.get(self._place_of(other), 0) > time.monotonic()

    def is_cut_off_from(self, other: Relay) -> bool:
        """After two failures the fault is likely to be on this side, as with a firewall."""
        failures = sum(until > time.monotonic() for until in self._blocklist.values())
        return failures > 1 and other.host != self.relay.host

    def close(self) -> None:
        """Stop serving. Followers are only a few parts behind, so they get a moment to finish."""
        self._listener.close(STALL_SECONDS)
        with self._lock:
            self._buffers.clear()

    def abandon(self) -> None:
        """In a forked child, give up the port without disturbing the parent's connections."""
        self._listener.abandon()

    def _find(self, buffer_id: object) -> RelayBuffer | None:
        with self._lock:
            return next((one for one in self._buffers.values() if one.id == buffer_id), None)

    def _place_of(self, other: Relay) -> str:
        return other.address if other.host == self.relay.host else other.host
