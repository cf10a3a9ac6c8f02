"""A rank's side of `Follow`: who follows the rank, and whether the rank has finished.

- A follower keeps a call open, so one that dies is forgotten as soon as its connection breaks.
- A rank that finishes answers those calls, and from then on each call is short. A follower that is
  frozen makes no new call, and is forgotten after a lease.
- Only a normal end is announced. So no kind of crash, however sudden, can be taken for one.
"""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable

from spaces_core import limits
from spaces_core.faults import fault_point
from spaces_core.seqlock import State
from spaces_core.threads.wakeups import Wakeups
from spaces_protos import codec
from spaces_protos import spaces_pb2 as pb
from spaces_server.store.usage import reader_name

_LEASE_SECONDS = limits.PIN_TTL
# Nothing announces that a lease has run out, so a closing rank looks again after this long.
_LOOK_SECONDS = 0.2


class Followers:
    """Only the server loop changes the list. Other threads call `finish` and `await_gone`."""

    def __init__(
        self,
        state: Callable[[], State],
        wait_until: Callable[[Callable[[], bool], float], Awaitable[None]],
        wake: Callable[[], None],
    ) -> None:
        self._state, self._wait_until, self._wake = state, wait_until, wake
        # Each follower's name, and the time at which its lease runs out.
        self._leases: dict[int, tuple[str, float]] = {}
        # The followers that have left lately. A call that their leave has overtaken does not count.
        self._left: deque[int] = deque(maxlen=limits.MAX_CONNECTIONS)
        self._departures = Wakeups()
        self._is_finishing = False

    def names(self) -> list[str]:
        """The readers that follow the rank now."""
        now = time.monotonic()
        return sorted(name for name, expires in list(self._leases.values()) if expires > now)

    def finish(self) -> None:
        """Tell the followers, now and from now on, that the rank has published its last version."""
        self._is_finishing = True
        self._wake()

    def await_gone(self, seconds: float) -> list[str]:
        """Wait until all followers have left, and give the names of those that have not."""
        deadline = time.monotonic() + seconds
        while (names := self.names()) and time.monotonic() < deadline:
            fault_point("followers.awaited")
            pause = min(_LOOK_SECONDS, deadline - time.monotonic())
            self._departures.wait_until(lambda: not self.names(), pause)
        return names

    async def answer(self, request: pb.FollowRequest) -> pb.FollowReply:
        follower = request.follower_id
        wait = min(request.wait_seconds, limits.MAX_WAIT_SECONDS) if request.wait_seconds > 0 else 0

        def has_news() -> bool:
            has_left = bool(follower) and follower not in self._leases
            return has_left or (self._has_finished() and not request.knows_end)

        if request.leave:
            self._left.append(follower)
            self._forget(follower)
        else:
            if follower and follower not in self._left:
                self._admit(follower, reader_name(request.reader), wait)
            try:
                await self._wait_until(has_news, wait)
            except asyncio.CancelledError:
                self._forget(follower)
                raise
            if follower in self._leases:
                self._admit(follower, reader_name(request.reader), 0)
        finished = self._has_finished()
        return pb.FollowReply(finished=finished, state=codec.encode_state(self._state()))

    def _has_finished(self) -> bool:
        # The kernels of the last update may still be running.
        return self._is_finishing and not self._state().writing

    def _admit(self, follower: int, name: str, wait: float) -> None:
        now = time.monotonic()
        if follower not in self._leases and len(self._leases) >= limits.MAX_CONNECTIONS:
            self._leases = {key: lease for key, lease in self._leases.items() if lease[1] > now}
            count = len(self._leases) + 1
            limits.check_amount(count, limits.MAX_CONNECTIONS, "The rank", "followers")
        self._leases[follower] = name, now + wait + _LEASE_SECONDS

    def _forget(self, follower: int) -> None:
        if self._leases.pop(follower, None) is not None:
            self._wake()
            self._departures.notify()
