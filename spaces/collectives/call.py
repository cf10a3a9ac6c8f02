"""One collective call on one rank: how the ranks meet, and when a buffer may be let go.

A rank greets the others with its offer, which is the data under a label made of all that the ranks
must agree on. It waits for every offer, reads, and posts `done`. Once each of the others is done
too, or has withdrawn its offer, it withdraws everything. So an offer outlasts all its readers and
cannot be missed, nothing is left behind, and a call takes two one-way signals.

A rank that is here without the expected offer disagrees. One that fails withdraws its offer.

A small call first tries the eager protocol, and greets only if that does not end it at once.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from functools import partial
from typing import TypeVar

import torch

from spaces.adapters.shards import LocalShards
from spaces.collectives.eager import EagerCall
from spaces.collectives.state import state_of
from spaces.publish.mailbox import Mailbox
from spaces.publish.position import CounterRange, Position, read_clocks
from spaces.space import Spaces, rank_of
from spaces_client.directory.peer import Peer
from spaces_client.plan.views import View
from spaces_core import errors
from spaces_core.device import devices
from spaces_core.faults import fault_point
from spaces_core.settings import CORES
from spaces_core.threads.future import SpacesFuture
from spaces_core.wording import list_ranks

Result = TypeVar("Result")

_OFFER, _DONE = "=", "done"
# That a rank is closing does not show in its manifest, so a wait has to look up now and then.
_POLL_SECONDS = 0.25
# About what it costs to hand a call to another thread and take its result back.
_HANDOVER_SECONDS = 0.0005


class CollectiveCall:
    """`run` a function that opens the call, meets and reads. One thread uses it at a time.

    `number` and `suffix` are as for a `Mailbox`. By default the call gets the next number.
    """

    def __init__(
        self, space: Spaces, kind: str, timeout: float | None, number: int = 0, suffix: str = ""
    ) -> None:
        if not isinstance(space, Spaces):
            raise errors.SettingError(
                f"{kind} takes a Spaces first, not a {type(space).__name__}. Only the ranks of a "
                "space take part in its collectives."
            )
        self.space, self.timeout, self.state = space, timeout, state_of(space)
        self.number, self._suffix = number, suffix
        self.allocate = self.state.pool.allocate
        self._kind = self._signature = kind
        self._directory = self.state.log.client.directory
        self._others = [peer for peer in self._directory.peers if peer.own is None]
        self._mailbox_or_none: Mailbox | None = None
        self._opening: dict[str, LocalShards | None] = {}
        self._eager: EagerCall | None = None
        self._seen: set[Peer] = set()
        self._sources: set[int] = set()
        self._guarding = self._in_background = self._given_up = False
        self._checked = -1

    def run(self, work: Callable[..., Result], *args: object) -> Result:
        """Call `work(self, *args)`. Whatever it raises, the call counts and the others hear."""
        try:
            self._op = self._mailbox.begin(self.timeout, self._check_peers)
            result = work(self, *args)
            if not self._in_background:
                self._stop_reading()
                self._release()
            return result
        except BaseException as error:
            self.give_up(error)
            raise

    def open(self, terms: str, data: LocalShards | None = None, flag: str | None = None) -> None:
        """Offer data on terms that all ranks share. A flag is an empty offer, made with it."""
        self._signature += f"({terms})"
        self._opening = {_OFFER + self._signature: data} | ({flag: None} if flag else {})
        if not self._suffix:
            agreed = self._signature, self._mailbox.position.counters
            self._eager = self.state.eager.open(self.number, agreed, data, flag)
        if self._eager is None:
            self._await_writes(data)
            self._mailbox.greet(self._opening)

    def offer(self, stage: str, data: LocalShards) -> None:
        """Offer more data, which stays until the call ends."""
        self._await_writes(data)
        self._mailbox.post({stage: data})

    def meet(self, check: Callable[[list[View]], object] = lambda _: None) -> list[View]:
        """Wait for all ranks. Gives the data of each, in rank order, unless `check` refuses it."""
        if (eager := self._eager) is not None:
            eager.wait(eager.poll, self._op.remaining())
            if not eager.met:
                self._mailbox.greet(self._opening)
        while not self._met_eagerly():
            self._guarding = True
            try:
                if met := self._meet_in_mailbox(check):
                    return self._succeed(*met)
            except errors.SpacesError as error:
                # A rank that has met the others eagerly withdraws its greeting.
                if not self._met_eagerly() and not self._try_again(error):
                    raise
        assert eager is not None
        self._guarding = False
        check(offers := eager.views())
        return self._succeed(offers, CounterRange.of([self._mailbox.position.counters]))

    def _met_eagerly(self) -> bool:
        if (eager := self._eager) is not None and eager.poll() and eager.off:
            self._eager = None
        return eager is not None and eager.met

    def _meet_in_mailbox(
        self, check: Callable[[list[View]], object]
    ) -> tuple[list[View], CounterRange] | None:
        """None if the ranks have met eagerly meanwhile."""
        what = "to make the same call"
        self._wait(lambda peer: self._met_eagerly() or self._has_arrived(peer), what, self._others)
        # A rank posts before it greets, so an offer that is not on its board by now never will be.
        if self._met_eagerly():
            return None
        self._leave_board()
        offers = [self._view(peer, _OFFER + self._signature) for peer in self._directory.peers]
        check(offers)
        if self._mailbox.position.is_past((spread := self._mailbox.spread()).earliest):
            # These may be cached offers, of a call that the others have given up since.
            self._directory.refresh(self._others, self._op)
            self._check_peers()
        if clocks := self._mailbox.position.parted_by(spread):
            raise errors.VersionConflictError(
                f"The ranks would mix two steps in {self._label}: they differ in {clocks}, so one "
                "of them has missed a call. All ranks must make the same updates and collectives."
            )
        return offers, spread

    def _await_writes(self, data: LocalShards | None) -> None:
        found = devices.devices_of(tensor for _, tensor in data.boxes) if data else ()
        devices.wait(devices.record(found, all_streams=True), self._op.remaining())

    def _leave_board(self) -> None:
        if not self._suffix:
            self.state.eager.decline(self._mailbox.number)
            self._eager = None

    def _succeed(self, offers: list[View], spread: CounterRange) -> list[View]:
        # This object lasts until the collector runs, and a pooled buffer must come back sooner.
        self._opening = {}
        self.state.positions.succeeded(spread)
        return offers

    def flagged(self, flag: str) -> bool:
        """Whether any rank opened the call with this flag."""
        if self._eager is not None:
            return self._eager.flagged(flag)
        return any(self._mailbox.has(peer, flag) for peer in self._directory.peers)

    def stage(self, stage: str, ranks: Sequence[int]) -> list[View]:
        """Wait for these ranks' further offers."""
        peers = [self._directory.peers[rank] for rank in ranks]
        self._wait(lambda peer: self._mailbox.has(peer, stage), "to pass on its part", peers)
        return [self._view(peer, stage) for peer in peers]

    def read(self, reads: Sequence[tuple[int, View, torch.Tensor]]) -> None:
        """Fill tensors from views of the given ranks' offers, as one batch."""
        if reads := [read for read in reads if read[1].numel]:
            ranks, views, tensors = zip(*reads)
            self._sources.update(ranks)
            fault_point("collective.read")
            if self._eager is not None:
                for rank, view, tensor in reads:
                    self._eager.read(rank, view, tensor)
                    self.state.log.client.engine.count("direct", rank, tensor.nbytes)
                return
            # All ranks of this host are reading now.
            self._mailbox.read(views, tensors, self._op, max(1, CORES // len(self.state.near)))

    def in_background(self, work: Callable[[], Result]) -> SpacesFuture[Result]:
        """Carry out the rest of an open call on another thread.

        The result does not wait for the other ranks' reads, so the offer must be a private copy.
        """

        def finish() -> Result:
            try:
                result = work()
                self._stop_reading()
                if self._eager is None:
                    self.state.releases.add(release)
                else:
                    self._mailbox.close(succeeded=True)
                return result
            except BaseException as error:
                self.give_up(error)
                raise

        def release() -> None:
            try:
                self._release()
            except Exception as error:
                self.give_up(error)

        self._in_background = True
        eager = self._eager
        if eager is not None and eager.wait(eager.poll, _HANDOVER_SECONDS) and eager.met:
            # All that is left is a few small copies, which take less than a change of threads.
            future = SpacesFuture[Result]()
            try:
                future.set_result(finish())
            except Exception as error:
                future.set_exception(error)
            return future
        streams = devices.CallerStreams()

        def finish_aside() -> Result:
            streams.adopt()
            return finish()

        return self.state.reads.add(finish_aside)

    def disagreement(self, rank: int, did: str, other: int, other_did: str) -> errors.SpacesError:
        return errors.LayoutError(
            f"The ranks disagree in {self._label}: rank {rank} {did}, but rank {other} "
            f"{other_did}. All ranks must make the same calls in the same order, on tensors that "
            "fit together."
        )

    @property
    def _label(self) -> str:
        return f"collective {self.number} ({self._kind})"

    @property
    def _mailbox(self) -> Mailbox:
        if self._mailbox_or_none is None:
            log = self.state.log
            if not self.number:
                # No call comes between the two stores, so no interrupt can.
                self.number = log.count = log.count + 1
            position = Position({})
            if not self._suffix:
                position = self.state.positions.advance(read_clocks(self.space.version))
            self._mailbox_or_none = Mailbox(log, self.number, position, self._suffix)
        return self._mailbox_or_none

    def _try_again(self, error: BaseException) -> bool:
        """Take the next number, if this one is of a call that this rank missed."""
        mailbox, log = self._mailbox, self.state.log
        if not mailbox.was_missed() or log.count != self.number:
            return False
        self._leave_board()
        self.number = log.count = log.count + 1
        self._mailbox_or_none = Mailbox(log, self.number, mailbox.position)
        self._seen.clear()
        self._checked = -1
        try:
            mailbox.fail(error)
        finally:
            mailbox.close()
        self._mailbox.greet(self._opening)
        return True

    def _view(self, peer: Peer, label: str) -> View:
        if (view := self._mailbox.view(peer, label)) is None:
            raise self._explain(peer)
        return view

    def _wait(self, ready: Callable[[Peer], bool], what: str, peers: Sequence[Peer]) -> None:
        def any_ready(peers: list[Peer]) -> bool:
            return any(map(ready, peers))

        self._directory.sync_own()
        slow, look_up_at = False, time.monotonic() + _POLL_SECONDS
        while peers := [peer for peer in peers if not ready(peer)]:
            if not self._op.remaining():
                raise errors.PeerUnavailableError(
                    f"Rank {self.space.rank} waited {self._op.timeout:g} s in {self._label} for "
                    f"{list_ranks([peer.rank for peer in peers])} {what}. Check that all ranks "
                    "are running and make the same calls, or allow a longer timeout."
                )
            # In a long wait, a rank that has already come may know why another never will.
            watched = self._others if slow else peers
            pause = _POLL_SECONDS if self._eager is None else self._eager.pause()
            moved = self._mailbox.wait(partial(any_ready, peers), self._op, watched, pause)
            if not moved and (time.monotonic() >= look_up_at or not self._op.remaining()):
                slow, look_up_at = True, time.monotonic() + _POLL_SECONDS
                self.state.log.client.locator.raise_refusal()
                self._check_leavers([peer for peer in peers if peer not in self._seen])

    def _has_arrived(self, peer: Peer) -> bool:
        """Raises if the rank's offer will never come, or has gone before this rank is done."""
        mailbox = self._mailbox
        # In this order: the greeting comes no earlier than the offer.
        expected = peer in self._seen or mailbox.is_here(peer) or mailbox.has_failed(peer)
        if mailbox.has(peer, _OFFER + self._signature) and not peer.is_dead:
            self._seen.add(peer)
            return True
        if expected or peer.is_dead:
            raise self._explain(peer)
        return False

    def _check_peers(self) -> None:
        if self._given_up:
            raise CancelledError
        if self._guarding and (event_count := self._directory.event_count) != self._checked:
            for peer in self._others:
                self._has_arrived(peer)
            self._checked = event_count

    def _check_leavers(self, absent: list[Peer]) -> None:
        for peer in absent:
            # Asked afresh: it may have opened this call just before it began to close.
            if rank_of(self.space).server.has_heard_leave(peer.rank):
                answered = self._directory.refresh([peer], self._op) and peer.last_error is None
                if answered and not self._has_arrived(peer):
                    raise errors.PeerUnavailableError(
                        f"Rank {peer.rank} is closing its space, and never made {self._label}. "
                        "All ranks must make the same number of calls."
                    )

    def _explain(self, peer: Peer) -> errors.SpacesError:
        """Why a rank does not have the offer that was expected."""
        lead = f"Rank {peer.rank} gave up {self._label}: "
        if failure := self._mailbox.failure(peer, lambda text: lead + text):
            # Another rank's bad timeout is no fault in this rank's arguments.
            foreign = isinstance(failure, errors.SettingError)
            return errors.PeerUnavailableError(str(failure)) if foreign else failure
        if (theirs := self._mailbox.find(peer, _OFFER)) not in (None, self._signature):
            ours = f"called {self._signature}"
            return self.disagreement(self.space.rank, ours, peer.rank, f"called {theirs}")
        return peer.unavailable(peer.last_error or "it has given up", f"{self._label} needs it.")

    def _stop_reading(self) -> None:
        if self._eager is not None:
            return
        # A rank that gives up lets its caller change the buffer. Only an offer that is still there
        # after the read vouches for the bytes, and the network routes do not check that.
        if doubtful := [p for p in self._others if p.rank in self._sources and _may_have_let_go(p)]:
            since = time.monotonic()
            self._directory.ask(doubtful, since)
            self._wait(lambda p: p.answered >= since and not p.last_error, "to answer", doubtful)
        self._check_peers()
        self._guarding = False
        self._mailbox.post({_DONE: None})

    def _release(self) -> None:
        has_read = self._has_read
        if self._eager is not None:
            # It may exit once this returns, and its board with it.
            has_read = self._eager.has_been_read_by
            self._eager.wait(lambda: all(map(has_read, self._others)), self._op.remaining())
        self._wait(has_read, "to finish reading", self._others)
        self._mailbox.close(succeeded=True)

    def _has_read(self, peer: Peer) -> bool:
        gone = not self._mailbox.has(peer, _OFFER + self._signature)
        return gone or self._mailbox.has(peer, _DONE) or peer.is_dead

    def give_up(self, error: BaseException) -> None:
        """Count the call and tell the others. This also ends its part in the background."""
        self._given_up, self._opening = True, {}
        self._leave_board()
        self._mailbox.fail(error)
        self._mailbox.close()


def give_up(call: CollectiveCall | None, space: object, error: BaseException) -> None:
    """Count a call that was interrupted before it could do so itself, or even be made.

    Each public function catches all exceptions from its first line on, and calls this.
    """
    if call is None and isinstance(space, Spaces) and not isinstance(error, errors.SpacesError):
        call = CollectiveCall(space, "a collective", None)
    if call is not None and not call.number:
        call.give_up(error)


def _may_have_let_go(peer: Peer) -> bool:
    seen = peer.peek_state()
    return seen is None or seen.free_count != peer.state.free_count
