"""One read's pins: the calls that place, renew, watch and release them."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic

from spaces_client.directory.directory import Directory
from spaces_client.directory.peer import Peer
from spaces_client.read.rules import ReadRules
from spaces_client.routes.base import ReadAttempt
from spaces_core import limits
from spaces_core.errors import (
    PeerUnavailableError,
    RacedError,
    SpacesError,
    VersionConflictError,
    held_too_long,
)
from spaces_core.manifest import DROPPED, MAX_HOLD, PinTerms
from spaces_core.net.network import process_name
from spaces_core.threads.operation import Operation
from spaces_core.threads.wakeups import Wakeups
from spaces_protos import spaces_pb2 as pb
from spaces_protos.codec import decode_state

_RELEASE_SECONDS = 1.0
_WATCH_SECONDS = 24 * 3600.0

PinAnswers = dict[Peer, int | SpacesError]


class Pins:
    """Belongs to the reading thread. Only `tend` is called from others."""

    def __init__(self, directory: Directory, rules: ReadRules, op: Operation) -> None:
        self._directory, self._rules, self._op = directory, rules, op
        self._lease = 0
        # Those whose live pieces it has pinned, and those whose pins it watches.
        self._live: set[Peer] = set()
        self._watched: set[Peer] = set()
        # Why holders have ended pins of their own accord.
        self._ended: dict[Peer, str] = {}

    def place(self) -> PinAnswers:
        old = self._rules.has_chosen
        peers = self._rules.start_pinning(monotonic())
        answers: PinAnswers = {}
        for peer in peers:
            self._send(peer, answers.__setitem__, renew=False, old=old)
        self._directory.wait_for(lambda: len(answers) == len(peers), self._op)
        silence = PeerUnavailableError("it did not answer in time")
        return {peer: answers.get(peer, silence) for peer in peers}

    def renew(self, attempt: ReadAttempt | None = None) -> None:
        """Call it as work goes on. It raises once the attempt is known to be spoiled."""

        def heard(peer: Peer, answer: int | SpacesError) -> None:
            if attempt is not None and isinstance(answer, int):
                if peer in plan.live:
                    attempt.versions.update((answer, peer.state.version))
                elif peer in plan.keepers and not renew:
                    attempt.versions.add(answer)

        plan, (peers, renew) = self._rules.plan, self._rules.progressed(monotonic())
        for peer in peers:
            self._send(peer, heard, renew=renew, old=True)
        if attempt is not None and self._rules.pins:
            attempt.old = True
            if len(attempt.versions) > 1 or self._causes():
                raise RacedError

    def raise_if_broken(self) -> None:
        for peer, cause in self._causes().items():
            if cause == MAX_HOLD:
                raise held_too_long(peer.rank)

    def dropped_by(self) -> list[Peer]:
        """The holders that could not keep the snapshot."""
        return [peer for peer, cause in self._causes().items() if cause == DROPPED]

    def await_room(self) -> bool:
        """If a holder has dropped the snapshot, wait until it can keep one. Gives whether so."""
        if not (peers := self.dropped_by()):
            return False
        self.release()
        self._directory.refresh(peers, self._op)
        # The next snapshot may be a long time coming, so the first loss is worth another try.
        if self._rules.wanted.exact or self._op.setbacks < 2:
            return True
        # The readers that have the place keep it only while their bytes move.
        while not self._directory.wait_for(
            lambda: not any(peer.is_crowded for peer in peers), self._op, 0.25, watching=peers
        ):
            if not self._op.remaining():
                raise VersionConflictError(
                    f"Rank {peers[0].rank} replaces its snapshot before this read can end, and "
                    "keeps an older one for slower readers. Allow a longer timeout, or have it "
                    "keep more with snapshot(keep=)."
                )
            self._op.progressed()
        return True

    def release(self) -> None:
        """Unpin, and wait a moment for that, as the process may be about to exit."""
        if not self._rules.pins:
            return
        awaited, wakeups = set[Peer](), Wakeups()

        def done(peer: Peer, _: object) -> None:
            awaited.discard(peer)
            wakeups.notify()

        for peer in self._rules.pins:
            if peer.own is not None:
                peer.own.unpin(self._lease)
                continue
            request = pb.UnpinRequest(lease=self._lease)
            if peer.last_error is None:
                awaited.add(peer)
            peer.channel.send("Unpin", request, self._rules.lease_seconds, partial(done, peer))
        self._rules.pins = {}
        self._lease, self._watched, self._ended = 0, set(), {}
        wakeups.wait_until(lambda: not awaited, _RELEASE_SECONDS)

    def _causes(self) -> dict[Peer, str]:
        me, causes = self._directory.me, dict(self._ended)
        if me is not None and me.own is not None and me in self._rules.pins:
            causes[me] = me.own.why_ended(self._lease)
        return {peer: cause for peer, cause in causes.items() if cause}

    def _send(
        self,
        peer: Peer,
        heard: Callable[[Peer, int | SpacesError], None],
        *,
        renew: bool,
        old: bool,
    ) -> None:
        rules, plan = self._rules, self._rules.plan
        lease = self._lease = self._lease or secrets.randbits(63) | 1
        snapshot = plan.keepers.get(peer, "")
        if peer in plan.live:
            self._live.add(peer)
        share = plan.shares[peer] if snapshot and not renew else None
        terms = PinTerms(
            lease,
            rules.target,
            rules.lease_seconds,
            renew,
            process_name(),
            snapshot,
            snapshot_only=peer not in self._live,
            old=old,
            entries=share.entries[share.frozen].tolist() if share else (),
        )
        if peer.own is not None:
            heard(peer, peer.own.pin(terms))
            return

        def done(outcome: pb.PinReply | SpacesError) -> None:
            if not isinstance(outcome, SpacesError):
                self._directory.observe(peer, decode_state(outcome.state))
            heard(peer, outcome if isinstance(outcome, SpacesError) else outcome.version)
            self._directory.wake()
            if not renew and (lease != self._lease or peer not in rules.pins):
                # The read has ended, and its Unpin may have overtaken this call.
                request = pb.UnpinRequest(lease=lease)
                peer.channel.send("Unpin", request, terms.seconds, lambda _: None)
            elif not renew and not isinstance(outcome, SpacesError):
                self._watch(peer, lease)

        peer.channel.send("Pin", pb.PinRequest(**terms._asdict()), limits.MAX_WAIT_SECONDS, done)

    def _watch(self, peer: Peer, lease: int) -> None:
        """On the thread of the call that has placed the pin, for as long as that lasts."""
        watched, ended = self._watched, self._ended
        if not peer.access.keeps_snapshots or peer in watched or not peer.watches.acquire(False):
            return
        watched.add(peer)
        with suppress(SpacesError):
            request = pb.UnpinRequest(lease=lease)
            ended[peer] = peer.channel.call("WatchPin", request, _WATCH_SECONDS).cause
        watched.discard(peer)
        peer.watches.release()
