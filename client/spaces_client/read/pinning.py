"""How one read gets all its holders to one version.

The first attempt disturbs nobody. If it races an update or meets two versions, the reader pins its
holders at the highest version that it has seen, and moves the pins up whenever a rank answers that
it is past it. spaces_server.store.versions says why that neither deadlocks nor starves.

Leases are renewed only while bytes move. A reader that waits for a rank that never catches up
therefore holds the others back once, for one lease.
"""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Collection
from functools import partial

from spaces_client.locate.directory import Directory
from spaces_client.locate.peer import Peer, PeerFailedError
from spaces_client.read.schedule import ReadPlan
from spaces_client.runtime.operation import Operation
from spaces_core import limits
from spaces_core.errors import PeerUnavailableError, SpacesError, VersionConflictError
from spaces_core.wording import list_ranks
from spaces_protos import spaces_pb2 as pb
from spaces_protos.codec import decode_state

# How long a rank that is behind is waited for before the plan looks for a replica that is not.
_CATCH_UP_SECONDS = 0.25
_RELEASE_SECONDS = 1.0


class VersionPinner:
    """Belongs to the reading thread. Only `progress` is called from others."""

    def __init__(
        self,
        directory: Directory,
        op: Operation,
        lease: float,
        floor: int,
        within: VersionPinner | None = None,
    ) -> None:
        self._within = within
        self._directory, self._op, self._seconds = directory, op, lease
        self._floor = self.version = floor
        self._lease = 0
        # The version at which each peer is pinned, or -1 if that is no longer sure.
        self._pins: dict[Peer, int] = {}
        self._renew_at = float("inf")

    def settle(self, plan: ReadPlan) -> bool:
        """Whether the plan's holders are all at `version`. If not, plan again."""
        if plan.frozen:
            self.version = max(self.version, *plan.frozen)
        if not self._lease and not self.version:
            return True
        if self._lease and min(plan.frozen, default=self.version) == self.version:
            self._pin(plan.live)
        directory, layout = self._directory, self._directory.layout
        for peer in self._behind(plan):
            if (state := peer.peek_state()) is not None:
                directory.observe(peer, state)
        if behind := self._behind(plan):
            directory.wait_for(
                lambda: not self._behind(plan) or directory.layout != layout,
                self._op,
                _CATCH_UP_SECONDS,
                watching={*behind, *self._alternatives(plan)},
            )
        return not self._behind(plan)

    def accepts(self, versions: Collection[int]) -> bool:
        return len(versions) <= 1 and min(versions, default=self._floor) >= self._floor

    def missed(self, plan: ReadPlan) -> None:
        """An attempt raced an update or met two versions: pin from now on."""
        self._lease = self._lease or secrets.randbits(63) | 1
        self.version = max([self.version, *(peer.state.version for peer in plan.live)])
        self._pins = dict.fromkeys(self._pins, -1)

    def lower(self) -> None:
        """Forget the versions seen so far, since the rank or the job that had them may be gone."""
        self.version = self._floor
        self._pins = dict.fromkeys(self._pins, -1)

    def has_pinned(self, plan: ReadPlan) -> bool:
        """Whether all the plan's holders are held at `version`, so that no read can race."""
        return all(self._pins.get(peer) == self.version == peer.state.version for peer in plan.live)

    def progress(self) -> None:
        if self._within is not None:
            self._within.progress()
        if self._lease and time.monotonic() > self._renew_at:
            self._renew_at = time.monotonic() + self._seconds / 3
            for peer in self._pins:
                self._send(peer, {}, renew=True)

    def release(self) -> None:
        """Unpin, and wait a moment for that, as the process may be about to exit."""
        if not self._pins:
            return
        done = threading.Semaphore(0)
        awaited = 0
        for peer in self._pins:
            if peer.own is not None:
                peer.own.unpin(self._lease)
                continue
            request = pb.UnpinRequest(lease=self._lease)
            peer.channel.send("Unpin", request, self._seconds, lambda _: done.release())
            awaited += peer.last_error is None
        deadline = time.monotonic() + _RELEASE_SECONDS
        for _ in range(awaited):
            done.acquire(timeout=max(0.0, deadline - time.monotonic()))

    def failure(self, plan: ReadPlan) -> SpacesError:
        name, behind = next(iter(plan.holders)), self._behind(plan)
        for peer in behind:
            if peer.last_error is not None:
                return peer.unavailable(peer.last_error, f"It holds part of {name!r}.")
        found: dict[str, list[int]] = {}
        for peer in sorted(plan.live, key=lambda peer: peer.rank):
            note = ", inside an update() that has not ended or that raised" * peer.state.writing
            found.setdefault(f"version {peer.state.version}{note}", []).append(peer.rank)
        for version, peers in plan.frozen.items():
            found[f"a snapshot of version {version}"] = sorted(peer.rank for peer in peers)
        states = "; ".join(f"{list_ranks(ranks)}: {state}" for state, ranks in found.items())
        if self.version == self._floor and len(found) == 1 and not self._lease:
            return VersionConflictError(
                f"{name!r} did not reach version {self._floor} within {self._op.timeout:g} s "
                f"({states}). Check that the trainer publishes versions, with update(), track() "
                "or snapshot(), or allow a longer timeout."
            )
        return VersionConflictError(
            f"The holders of {name!r}{' and the rest of the batch' * (len(plan.holders) > 1)} "
            f"did not meet at version {self.version} within {self._op.timeout:g} s ({states}). "
            "Every rank must make the same updates, and ranks on separate schedules belong in "
            "separate spaces."
        )

    def _behind(self, plan: ReadPlan) -> list[Peer]:
        behind = [peer for peer in plan.live if peer.state.version < self.version]
        for version, peers in plan.frozen.items():
            behind += peers if version < self.version else ()
        return behind

    def _alternatives(self, plan: ReadPlan) -> list[Peer]:
        """Every holder of the plan's names: a replica may be where the planned holder is not."""
        ranks = {rank for holders in plan.holders.values() for rank in holders.ranks()}
        ranks -= {peer.rank for peer in plan.live if peer.state.version >= self.version}
        return [peer for peer in self._directory.peers if peer.rank in ranks]

    def _pin(self, peers: Collection[Peer]) -> None:
        while due := [peer for peer in peers if self._pins.get(peer, -1) != self.version]:
            answers: dict[Peer, int | SpacesError] = {}
            # Pins from an earlier plan move up too: left behind, they could block a collective.
            due += [p for p in self._pins if p not in peers and p.last_error is None]
            self._renew_at = min(self._renew_at, time.monotonic() + self._seconds / 3)
            for peer in due:
                self._pins[peer] = -1
                self._send(peer, answers, renew=False)
            self._directory.wait_for(partial(_all_in, answers, len(due)), self._op)
            for peer in due:
                answer = answers.get(peer, PeerUnavailableError("it did not answer in time"))
                if isinstance(answer, int):
                    self._pins[peer] = answer
                    self.version = max(self.version, answer)
                elif peer in peers:
                    raise PeerFailedError(peer, answer)
            if not self._op.remaining():
                return

    def _send(self, peer: Peer, answers: dict[Peer, int | SpacesError], renew: bool) -> None:
        if peer.own is not None:
            answers[peer] = peer.own.pin(self._lease, self.version, self._seconds, renew)
            return

        def done(outcome: pb.PinReply | SpacesError) -> None:
            if isinstance(outcome, SpacesError):
                answers[peer] = outcome
            else:
                self._directory.observe(peer, decode_state(outcome.state))
                answers[peer] = outcome.version
            self._directory.wake()

        request = pb.PinRequest(
            lease=self._lease, version=self.version, seconds=self._seconds, renew=renew
        )
        peer.channel.send("Pin", request, limits.MAX_WAIT_SECONDS, done)


def _all_in(answers: Collection[Peer], expected: int) -> bool:
    return len(answers) == expected
