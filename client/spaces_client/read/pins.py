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
from spaces_client.read.turns import Turn
from spaces_client.routes.base import ReadAttempt
from spaces_core import limits
from spaces_core.errors import RacedError, SpacesError, held_too_long
from spaces_core.manifest import DROPPED, MAX_HOLD, PinTerms
from spaces_core.net.network import process_name
from spaces_core.threads.operation import Operation
from spaces_core.threads.wakeups import Wakeups
from spaces_protos import spaces_pb2 as pb
from spaces_protos.codec import decode_state

_RELEASE_SECONDS = 1.0
_WATCH_SECONDS = 24 * 3600.0

# The version that a holder has pinned, or why it has not.
PinAnswer = int | SpacesError


class Pins:
    """The pins of one read, which all have one id.

    It belongs to the reading thread. Only `renew` is called from others.
    """

    def __init__(self, directory: Directory, rules: ReadRules, op: Operation) -> None:
        self._directory, self._rules, self._op = directory, rules, op
        # Each release ends an id. The next pin gets a new one, which a late call cannot disturb.
        self._pin_id = 0
        # The peers whose live pieces have been pinned, and those whose pins are being watched.
        self._live: set[Peer] = set()
        self._watched: set[Peer] = set()
        # The answers of those watches, which say why a holder has ended its pin.
        self._causes: dict[Peer, str] = {}

    def place(self) -> dict[Peer, PinAnswer]:
        """Place or move the pins that the rules ask for, and wait for the holders' answers."""
        send = partial(self._send, renew=False, old=self._rules.has_chosen)
        return self._directory.gather(self._rules.start_pinning(monotonic()), send, self._op)

    def renew(self, attempt: ReadAttempt | None = None) -> None:
        """Keep the pins from running out, and pin a copy that has become long. It never waits.

        Call this as work goes on. It raises RacedError once `attempt` is known to be spoiled.
        """
        plan = self._rules.plan
        peers, renew = self._rules.progressed(monotonic())

        def heard(peer: Peer, answer: PinAnswer) -> None:
            if attempt is not None and isinstance(answer, int):
                if peer in plan.live:
                    attempt.versions.update((answer, peer.state.version))
                elif peer in plan.snapshot_holders and not renew:
                    attempt.versions.add(answer)

        for peer in peers:
            self._send(peer, partial(heard, peer), renew=renew, old=True)
        if attempt is not None and self._rules.pins:
            attempt.old = True
            if len(attempt.versions) > 1 or self.ended_by(MAX_HOLD, DROPPED):
                raise RacedError

    def ended_by(self, *causes: str) -> list[Peer]:
        """The holders that have ended this read's pin for one of these causes."""
        me, known = self._directory.me, dict(self._causes)
        if me is not None and me.own is not None and me in self._rules.pins:
            known[me] = me.own.why_ended(self._pin_id)
        return [peer for peer, cause in known.items() if cause in causes]

    def raise_if_broken(self) -> None:
        """Raise if a holder has gone on training, because this read outlasted its max_hold."""
        for peer in self.ended_by(MAX_HOLD):
            raise held_too_long(peer.rank)

    def await_turn(self, turn: Turn) -> bool:
        """If a holder has dropped the snapshot, release the pins and wait until it can keep one.

        Gives whether any holder had dropped it.
        """
        peers = self.ended_by(DROPPED)
        if not peers:
            return False
        self.release()
        self._directory.refresh(peers, self._op)
        if not self._rules.wanted.exact:
            turn.wait(peers)
        return True

    def release(self) -> None:
        """Release the pins, and wait a moment for that, as the process may be about to exit."""
        if not self._rules.pins:
            return
        awaited, wakeups = set[Peer](), Wakeups()

        def done(peer: Peer, _: object) -> None:
            awaited.discard(peer)
            wakeups.notify()

        for peer in self._rules.pins:
            if peer.last_error is None:
                awaited.add(peer)
            _unpin(peer, self._pin_id, partial(done, peer))
        self._rules.pins = {}
        self._pin_id, self._watched, self._causes = 0, set(), {}
        wakeups.wait_until(lambda: not awaited, _RELEASE_SECONDS)

    def _send(
        self, peer: Peer, heard: Callable[[PinAnswer], None], *, renew: bool, old: bool
    ) -> None:
        """Pin a peer at the rules' target. `heard` gets the answer, on any thread."""
        rules, plan = self._rules, self._rules.plan
        pin_id = self._pin_id = self._pin_id or secrets.randbits(63) | 1
        if peer in plan.live:
            self._live.add(peer)
        live = peer in self._live
        terms = PinTerms(pin_id, rules.target, rules.pin_ttl, renew, process_name(), live)
        if peer in plan.snapshot_holders and not renew:
            share = plan.shares[peer]
            layout_ids = share.layout_ids[share.frozen].tolist()
            terms = terms._replace(
                layout_ids=layout_ids, snapshot=plan.snapshot_holders[peer], old=old
            )
        if peer.own is not None:
            heard(peer.own.pin(terms))
            return

        def done(outcome: pb.PinReply | SpacesError) -> None:
            if not isinstance(outcome, SpacesError):
                self._directory.observe(peer, decode_state(outcome.state))
            heard(outcome if isinstance(outcome, SpacesError) else outcome.version)
            if renew:
                return
            if pin_id != self._pin_id or peer not in rules.pins:
                # The read has ended, and its release may have overtaken this call.
                _unpin(peer, pin_id, lambda _: None)
            elif not isinstance(outcome, SpacesError):
                self._watch(peer, pin_id)

        peer.channel.send("Pin", pb.PinRequest(**terms._asdict()), limits.MAX_WAIT_SECONDS, done)

    def _watch(self, peer: Peer, pin_id: int) -> None:
        """Wait for the end of a pin. It runs on the thread of the call that has placed the pin."""
        watched, causes = self._watched, self._causes
        if peer in watched or not peer.watches.acquire(blocking=False):
            return
        watched.add(peer)
        with suppress(SpacesError):
            request = pb.WatchPinRequest(pin_id=pin_id)
            causes[peer] = peer.channel.call("WatchPin", request, _WATCH_SECONDS).cause
        watched.discard(peer)
        peer.watches.release()


def _unpin(peer: Peer, pin_id: int, done: Callable[[object], None]) -> None:
    if peer.own is not None:
        done(peer.own.pin(PinTerms(pin_id, 0, ttl=0)))
    else:
        peer.channel.send("Pin", pb.PinRequest(pin_id=pin_id, ttl=0), limits.PIN_TTL, done)
