"""One collective call on one rank: how the ranks meet, and when a buffer may be let go.

Calls are numbered in the order in which a rank makes them. For each, a rank publishes, in one step:

    <number>/<rank>               its mark, under a name that the others can look up
    <number>/<rank>/=<signature>  its offer: the data, named for what all ranks must agree on

It waits for every offer, reads, and adds <number>/<rank>/done. Once each of the others is done too,
or has withdrawn its offer, it withdraws everything. So an offer outlasts all its readers and cannot
be missed, nothing is left behind, and a call takes two one-way signals. All pieces are frozen at
version 0: the ranks' own versions, updates and pins play no part.

A mark without the expected offer shows a disagreement. A rank whose call fails keeps its mark and
swaps its offers for a note, <number>/<rank>/!<error>, so that the others fail at once and know why.
A later call that succeeds shows that all have moved on, and clears the notes.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from types import TracebackType
from typing import TypeVar

import torch

from spaces.adapters.shards import LocalShards
from spaces.collectives.state import state_of
from spaces.collectives.task_queue import Pending
from spaces.publish.publisher import shards_of
from spaces.space import Spaces, rank_of
from spaces_client.locate.peer import Peer
from spaces_client.plan.views import View
from spaces_client.read.engine import Batch
from spaces_client.runtime.operation import Operation
from spaces_core import errors
from spaces_core.errors import SettingError
from spaces_core.limits import INTERNAL_PREFIX
from spaces_core.system.settings import CORES
from spaces_core.system.tensors import await_kernels, devices_of
from spaces_core.wording import list_ranks
from spaces_server.store.pieces import Shard

Result = TypeVar("Result")

_NOTHING = LocalShards((0,), torch.uint8, [])

_NOTE_CHARACTERS = 700
# That a rank is closing does not show in its manifest, so a wait has to look up now and then.
_POLL_SECONDS = 0.25


class _Guarded(Operation):
    """Ends a read's own waits as soon as the call can no longer succeed."""

    guard: Callable[[], None] | None = None

    def check(self) -> None:
        super().check()
        if (guard := self.guard) is not None:
            guard()


class CollectiveCall:
    """`open`, `meet`, then any reads, inside `with`. It belongs to one thread at a time.

    A call that follows from an earlier one, as a backward pass does, gives that one's number and a
    `suffix`. It then needs no place in the order of calls.
    """

    def __init__(
        self, space: Spaces, kind: str, timeout: float | None, number: int = 0, suffix: str = ""
    ) -> None:
        if not isinstance(space, Spaces):
            raise SettingError(
                f"{kind} takes a Spaces first, not a {type(space).__name__}. Only the ranks of a "
                "space take part in its collectives."
            )
        self.space, self._client, self._table = (
            space,
            rank_of(space).client,
            rank_of(space).store.table,
        )
        self._directory = self._client.directory
        self._op = _Guarded(self._client.lifetime, self._client.timeout)
        self._state = state_of(space)
        self.allocate = self._state.pool.allocate
        self.number = number or self._state.next_number()
        self._key = f"{INTERNAL_PREFIX}{self.number}{suffix}/"
        self._signature, self._label = kind, f"collective {self.number} ({kind})"
        self._others = [peer for peer in self._directory.peers if peer.own is None]
        self._offered: list[str] = []
        self._seen: set[Peer] = set()
        self._sources: set[int] = set()
        self._checked = -1
        if timeout is not None:
            # Last, so that a call with a bad timeout still counts, and the other ranks hear of it.
            with self.reporting():
                self._op = _Guarded(self._client.lifetime, timeout)

    def __enter__(self) -> CollectiveCall:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is not None:
            self._give_up(error)
            return
        with self.reporting():
            self._stop_reading()
            self._release()

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Tell the other ranks if the block fails. Unlike `with call`, it leaves the call open."""
        try:
            yield
        except BaseException as error:
            self._give_up(error)
            raise

    def open(self, terms: str, data: LocalShards = _NOTHING, flag: str | None = None) -> None:
        """Offer data on terms that all ranks share. A flag is an empty offer, made with it."""
        self._signature += f"({terms})"
        shards = self._shards("", _NOTHING) + self._shards(f"/={self._signature}", data)
        self._publish(shards + (self._shards(f"/{flag}", _NOTHING) if flag else []))

    def offer(self, stage: str, data: LocalShards) -> None:
        """Offer more data, which stays until the call ends."""
        self._publish(self._shards(f"/{stage}", data))

    def meet(self) -> list[View]:
        """Wait for all ranks. Gives the data of each, in rank order."""
        self._op.guard = self._check_all
        self._wait(self._has_arrived, "to make the same call", self._others)
        return [self._view(peer, f"={self._signature}") for peer in self._directory.peers]

    def flagged(self, flag: str) -> bool:
        """Whether any rank opened the call with this flag."""
        return any(self._holds(peer, f"/{flag}") for peer in self._directory.peers)

    def stage(self, stage: str, ranks: Sequence[int]) -> list[View]:
        """Wait for these ranks' further offers."""
        peers = [self._directory.peers[rank] for rank in ranks]
        self._wait(lambda peer: self._holds(peer, f"/{stage}"), "to pass on its part", peers)
        return [self._view(peer, stage) for peer in peers]

    def read(self, reads: Sequence[tuple[int, View, torch.Tensor]]) -> None:
        """Fill tensors from views of the given ranks' offers, as one batch."""
        if reads := [read for read in reads if read[1].numel]:
            ranks, views, tensors = zip(*reads)
            self._sources.update(ranks)
            # All ranks of this host are reading now.
            hosts, batch = self.hosts(), Batch(views, tensors, new=True)
            cores = max(1, CORES // hosts.count(hosts[self.space.rank]))
            self._client.engine.read(batch, self._op, once=True, cores=cores)

    def in_background(self, work: Callable[[], Result]) -> Future[Result]:
        """Carry out the rest of an open call on another thread.

        The result does not wait for the other ranks' reads, so the offer must be a private copy.
        """
        outcome: Pending[Result] = Pending()
        state = self._state

        def run() -> None:
            outcome.hurry = None
            try:
                with self.reporting():
                    result = work()
                    self._stop_reading()
                    state.releases.add(release)
            except BaseException as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(result)

        def release() -> None:
            with suppress(Exception), self.reporting():
                self._release()

        outcome.hurry = partial(state.reads.hurry, run)
        state.reads.add(run)
        return outcome

    def hosts(self) -> list[str]:
        return [member.host for member in self._directory.roster.members]

    def disagreement(self, rank: int, did: str, other: int, other_did: str) -> errors.SpacesError:
        return errors.LayoutError(
            f"The ranks disagree in {self._label}: rank {rank} {did}, but rank {other} "
            f"{other_did}. All ranks must make the same calls in the same order, on tensors that "
            "fit together."
        )

    def _name(self, rank: int, part: str = "") -> str:
        return f"{self._key}{rank}{part}"

    def _shards(self, part: str, data: LocalShards) -> list[Shard]:
        await_kernels(devices_of(tensor for _, tensor in data.boxes))
        self._offered.append(name := self._name(self.space.rank, part))
        return shards_of(name, data)

    def _publish(self, shards: list[Shard], instead_of: Sequence[str] = ()) -> None:
        self._client.lifetime.check()
        drop = [(name, piece.box) for name in instead_of for piece in self._table.pieces(name)]
        self._table.publish(shards, drop, frozen_version=0)

    def _holds(self, peer: Peer, part: str = "") -> bool:
        return bool(self._directory.holders(self._name(peer.rank, part)).claims)

    def _view(self, peer: Peer, part: str) -> View:
        for info in self._directory.holders(self._name(peer.rank, f"/{part}")).claims:
            return View.whole(info)
        raise self._explain(peer)

    def _wait(self, ready: Callable[[Peer], bool], what: str, peers: Sequence[Peer]) -> None:
        def any_ready(peers: list[Peer]) -> bool:
            return any(map(ready, peers))

        self._directory.sync_own()
        slow = False
        while peers := [peer for peer in peers if not ready(peer)]:
            if not self._op.remaining():
                raise errors.PeerUnavailableError(
                    f"Rank {self.space.rank} waited {self._op.timeout:g} s in {self._label} for "
                    f"{list_ranks([peer.rank for peer in peers])} {what}. Check that all ranks "
                    "are running and make the same calls, or allow a longer timeout."
                )
            # In a long wait, a rank that has already come may know why another never will.
            progress, watched = partial(any_ready, peers), self._others if slow else peers
            if not self._directory.wait_for(progress, self._op, _POLL_SECONDS, watched):
                slow = True
                self._client.locator.raise_refusal()
                self._check_leavers([peer for peer in peers if peer not in self._seen])

    def _has_arrived(self, peer: Peer) -> bool:
        """Raises if the rank's offer will never come, or has gone before this rank is done."""
        # In this order: the mark comes no earlier than the offer.
        expected = peer in self._seen or self._holds(peer)
        if self._holds(peer, f"/={self._signature}") and not _is_dead(peer):
            self._seen.add(peer)
            return True
        if expected or _is_dead(peer):
            raise self._explain(peer)
        return False

    def _check_all(self) -> None:
        if (event_count := self._directory.event_count) != self._checked:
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
        stem = self._name(peer.rank, "/")
        for piece in list(peer.pieces.values()):
            if (name := piece.info.name).startswith(f"{stem}!"):
                kind, _, text = name.removeprefix(f"{stem}!").partition(":")
                return errors.error_named(kind, f"Rank {peer.rank} gave up {self._label}: {text}")
            if name.startswith(f"{stem}=") and name != f"{stem}={self._signature}":
                ours, theirs = f"called {self._signature}", f"called {name[len(stem) + 1 :]}"
                return self.disagreement(self.space.rank, ours, peer.rank, theirs)
        return peer.unavailable(peer.last_error or "it has given up", f"{self._label} needs it.")

    def _stop_reading(self) -> None:
        # A rank that gives up lets its caller change the buffer. Only an offer that is still there
        # after the read vouches for the bytes, and the network routes do not check that.
        if doubtful := [p for p in self._others if p.rank in self._sources and _may_have_let_go(p)]:
            since = time.monotonic()
            self._directory.ask(doubtful, since)
            self._wait(lambda p: p.answered >= since and not p.last_error, "to answer", doubtful)
        self._check_all()
        self._op.guard = None
        self.offer("done", _NOTHING)

    def _release(self) -> None:
        self._wait(self._has_read, "to finish reading", self._others)
        self._table.withdraw(self._offered + self._state.succeeded(self.number))

    def _has_read(self, peer: Peer) -> bool:
        gone = not self._holds(peer, f"/={self._signature}")
        return gone or self._holds(peer, "/done") or _is_dead(peer)

    def _give_up(self, error: BaseException) -> None:
        self._op.guard = None
        if self._client.lifetime.closed:
            return
        kind, text = type(error).__name__, str(error)
        if not isinstance(error, errors.SpacesError):
            kind, text = errors.PeerUnavailableError.__name__, repr(error)
        text = text.encode(errors="replace").decode()[:_NOTE_CHARACTERS]
        offered, self._offered = self._offered, []
        left = self._shards("", _NOTHING) + self._shards(f"/!{kind}:{text}", _NOTHING)
        self._publish(left, instead_of=offered)
        self._table.withdraw(self._state.failed(self.number, self._offered))


def _is_dead(peer: Peer) -> bool:
    """Silence may be a pause. Only a closed or reused port shows that a rank is gone."""
    return isinstance(peer.last_error, errors.WrongPeerError)


def _may_have_let_go(peer: Peer) -> bool:
    seen = peer.peek_state()
    return seen is None or seen.free_count != peer.state.free_count
