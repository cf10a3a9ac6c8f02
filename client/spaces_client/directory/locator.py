"""Answers questions about who holds what. Each question waits only for the manifests it needs."""

from __future__ import annotations

import difflib
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import TypeVar
from weakref import WeakKeyDictionary

from spaces_client.directory.coverage import held_elements
from spaces_client.directory.directory import RETRY_SECONDS, Directory
from spaces_client.directory.peer import Peer
from spaces_client.directory.records import versions
from spaces_client.plan.sharding import Holders
from spaces_client.plan.tiling import ReplicaSelector, Tiling, tile_part
from spaces_client.plan.views import View, ViewPart
from spaces_core import errors
from spaces_core.geometry.boxes import Box
from spaces_core.limits import STALL_SECONDS
from spaces_core.manifest import TensorInfo
from spaces_core.threads.operation import Operation
from spaces_core.wording import abbreviate, list_ranks, warn

Result = TypeVar("Result")

# A first read gives slow ranks this long to tell of a nearer replica, or to disagree.
_GRACE_SECONDS = 0.1
_LISTED, _SUGGESTED = 4, 5
# How many steps of about 0.1 ms a call may take past its deadline. They let a small read whose data
# is at hand succeed with any timeout.
_STEPS_OVERDUE = 2000


class _NotYetError(Exception):
    """The manifests that are known do not allow an answer. `explain` makes the user's error.

    If it is `final`, waiting for changes cannot help, though fresh manifests might.
    """

    def __init__(self, explain: Callable[[], errors.SpacesError], final: bool = False) -> None:
        self.explain, self.final = explain, final


class Locator:
    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._overdue: WeakKeyDictionary[Operation, int] = WeakKeyDictionary()
        # For each run, how often `meet_everyone` has been called with `again`.
        self._meetings: Counter[str] = Counter()

    def step(self, op: Operation, count: int = 1) -> None:
        """Raise if a call is cancelled or out of time. Long work that never waits calls this."""
        op.check()
        if not op.remaining():
            done = self._overdue.get(op, 0)
            self._overdue[op] = done + count
            if done > _STEPS_OVERDUE:
                raise errors.PeerUnavailableError(
                    f"The read was still being planned after {op.timeout:g} s. Pass a longer "
                    "timeout: a first read of many tensors takes longer than the later ones."
                )

    def describe(self, name: str, op: Operation, *, wait: bool = True) -> TensorInfo:
        """A name's shape and dtype, from the cache if it is there."""
        self.step(op)
        self._directory.sync_own()
        if len(claims := self._directory.holders(name).claims) == 1:
            return next(iter(claims))
        return self._until(lambda: next(iter(self._agreed(name, op, wait=wait).claims)), op, wait)

    def describe_all(self, names: Iterable[str], op: Operation) -> list[TensorInfo]:
        """The shapes and dtypes of many names, with one wait for all that are missing."""
        names, infos = list(names), []
        self.await_names(
            lambda: [n for n in names if not self._directory.holders(n).sharding.claims], op
        )
        for name, sharding, _ in map(self._directory.holders, names):
            if len(sharding.claims) == 1:
                infos.append(TensorInfo(name, *next(iter(sharding.claims))))
            else:
                infos.append(self.describe(name, op))
        return infos

    def await_names(self, missing: Callable[[], list[str]], op: Operation) -> None:
        """Wait until `missing` gives no name. Warn if that takes long though other names exist."""
        warn_at: float | None = time.monotonic() + STALL_SECONDS

        def attempt() -> None:
            nonlocal warn_at
            names = missing()
            if not names:
                return
            is_late = warn_at is not None and time.monotonic() > warn_at
            if is_late and op.remaining() and self._directory.names():
                warn_at = None
                warn(f"This read is still waiting. {self._not_found(names, ' yet')}")
            raise _NotYetError(lambda: self._not_found(names, _waited(op, True)))

        self._directory.sync_own()
        self._until(attempt, op, patience=STALL_SECONDS / 3)

    def tile(
        self, part: ViewPart, selector: ReplicaSelector, op: Operation, *, wait: bool = True
    ) -> tuple[Holders, Tiling]:
        """Choose the pieces that cover a part. With `wait`, ranks may still register them."""

        def attempt() -> tuple[Holders, Tiling]:
            holders = self._agreed(part.info.name, op, part.info, wait)
            tiling = tile_part(part, holders.sharding, selector)
            if tiling.holes:
                raise _NotYetError(
                    lambda: self._incomplete(part.info, tiling.holes, holders, _waited(op, wait))
                )
            return holders, tiling

        holders, tiling = self._until(attempt, op, wait)
        self.step(op, len(tiling.tiles))
        return holders, tiling

    def cover(self, views: Iterable[View], op: Operation, *, wait: bool = True) -> None:
        """Return once every element of the views has a holder."""
        self._directory.sync_own()
        covered = set()
        for part in (part for view in views for part in view.parts):
            wanted = part.info[1:], part.spans
            if (self._directory.holders(part.info.name).sharding, wanted) not in covered:
                holders, _ = self.tile(part, ReplicaSelector(), op, wait=wait)
                covered.add((holders.sharding, wanted))

    def holders(self, part: ViewPart, op: Operation) -> Holders:
        """A part's holders as far as known. Raises if they give it another shape or dtype."""
        holders = self._directory.holders(part.info.name)
        if holders.sharding.claims.keys() <= {part.info[1:]}:
            return holders
        return self._until(partial(self._agreed, part.info.name, op, part.info), op)

    def held(self, view: View, op: Operation) -> Counter[int]:
        """How many of the view's elements each rank holds, as far as is known."""
        self._directory.sync_own()
        held: Counter[int] = Counter()
        for part in view.parts:
            held += held_elements(part, self.holders(part, op).sharding)
        return held

    def shares(self, view: View, ranks: set[int], op: Operation) -> dict[int, float]:
        """The share of each of `ranks` that holds any. Every rank holds all of an empty view."""
        if not view.numel:
            return dict.fromkeys(sorted(ranks), 1.0)
        held = self.held(view, op)
        return {rank: held[rank] / view.numel for rank in sorted(ranks & held.keys())}

    def survey(self, op: Operation) -> set[int]:
        """Ask every rank afresh. Gives the ranks that answered."""
        directory = self._directory
        while True:
            since, peers = time.monotonic(), directory.peers
            directory.refresh(peers, op)
            self.raise_refusal()
            live = {p.rank for p in peers if p.has_answered(since) and not p.last_error}
            if live and peers is directory.peers:
                return live
            if not op.remaining():
                cause = peers[0].last_error or "it did not answer in time"
                raise peers[0].unavailable(cause, "No other rank of the space answers either.")
            directory.wait_for(lambda: False, op, RETRY_SECONDS)

    def meet_everyone(self, op: Operation, *, again: bool = False) -> None:
        """Fetch the manifests of the ranks that have never been asked. Once done, this is free.

        With `again`, the first, second, fourth and so on of a run's calls ask all ranks, in order
        to find replicas that were registered late.
        """
        directory, run = self._directory, self._directory.roster.id
        directory.sync_own()
        self._meetings[run] += again
        if strangers := [p for p in directory.peers if p.own is None and p.asked < 0]:
            directory.refresh(strangers, op, _GRACE_SECONDS)
        elif again and self._meetings[run].bit_count() == 1:
            # A silent rank that the read does not need must not use up its timeout.
            directory.refresh(directory.peers, op, min(_GRACE_SECONDS, op.remaining() / 10))

    def catch_up(self, op: Operation) -> None:
        """Wait a moment for the manifests that are being fetched because they were stale."""
        directory = self._directory
        directory.sync_own()
        peers = (p for p in directory.peers if p.last_error is None and p.answered >= 0)
        if due := [(p, p.asked) for p in peers if p.answered < p.asked]:
            directory.wait_for(lambda: all(p.answered >= at for p, at in due), op, _GRACE_SECONDS)

    def raise_refusal(self) -> None:
        """Raise a peer's error if it is of a kind that no wait will cure."""
        directory = self._directory
        for error in (directory.bootstrap_error, *(peer.last_error for peer in directory.peers)):
            if error is not None and not isinstance(error, errors.PeerUnavailableError):
                directory.bootstrap_error = None
                raise type(error)(str(error))

    def confirm(self, names: Sequence[str], op: Operation) -> None:
        """Make sure that what is cached about each name is current on at least one holder."""
        directory, since = self._directory, time.monotonic()

        def holders(name: str) -> list[Peer]:
            peers, ranks = directory.peers, directory.holders(name).sharding.ranks
            return [peers[rank] for rank in ranks if rank < len(peers)]

        @cache
        def unchanged(peer: Peer) -> bool:
            seen = peer.state if peer.own is not None else peer.peek_state()
            return seen is not None and seen.free_count == peer.state.free_count

        def is_confirmed(name: str) -> bool:
            answered = [p for p in holders(name) if p.has_answered(since)]
            return answered == holders(name) or any(p.last_error is None for p in answered)

        directory.sync_own()
        doubtful = [name for name in names if not any(map(unchanged, holders(name)))]
        if doubtful:
            directory.ask({peer for name in doubtful for peer in holders(name)}, since)
            directory.wait_for(lambda: all(map(is_confirmed, doubtful)), op, op.stall_timeout)

    def _until(
        self,
        attempt: Callable[[], Result],
        op: Operation,
        wait: bool = True,
        patience: float | None = None,
    ) -> Result:
        """Repeat `attempt` after each event until it has an answer, or raise why it has none.

        Without `wait`, it gives up once every rank has answered. With `patience`, it also repeats
        the attempt after so many seconds with no event.
        """
        directory, since = self._directory, None
        while True:
            event_count, peers = directory.event_count, directory.peers
            settled = since is not None and all(p.has_answered(since) for p in peers)
            try:
                return attempt()
            except _NotYetError as pending:
                if since is not None:
                    self.raise_refusal()
                    if (settled and (pending.final or not wait)) or not op.remaining():
                        raise pending.explain() from None
            if since is None:
                since = time.monotonic()
                directory.refresh(peers, op, _GRACE_SECONDS)
            else:
                directory.wait_for(partial(self._has_events, event_count), op, patience, peers)

    def _has_events(self, since: int) -> bool:
        return self._directory.event_count != since

    def _agreed(
        self, name: str, op: Operation, expected: TensorInfo | None = None, wait: bool = True
    ) -> Holders:
        """The name's holders, if there are any and all say the same about it."""
        holders = self._directory.holders(name)
        if not holders.claims:
            raise _NotYetError(lambda: self._not_found([name], _waited(op, wait)))
        if len(holders.claims) > 1:
            # Ranks may differ for a moment while each replaces its piece or its snapshot.
            peers = self._directory.peers
            sequences = {p.state.sequence for p in peers if p.rank in holders.claims.values()}
            at_rest = len(sequences) == 1 and not max(sequences) & 1
            alike = len(versions(holders, holders.sharding.replicas, self._directory)) == 1
            raise _NotYetError(lambda: _conflict(holders), final=at_rest and alike)
        if expected is not None and expected not in holders.claims:
            raise _NotYetError(lambda: _changed(expected, holders), final=True)
        return holders

    def _blame_silence(self, error: errors.SpacesError) -> errors.SpacesError:
        """Blame a rank that cannot be asked, if there is one, as it may hold what is missing."""
        for peer in self._directory.peers:
            if peer.last_error is not None or (peer.own is None and peer.answered < 0):
                cause = peer.last_error or "it did not answer in time"
                return peer.unavailable(cause, f"It may hold what is missing: {error}")
        return error

    def _not_found(self, names: list[str], waited: str) -> errors.SpacesError:
        known, count = self._directory.names()[:10_000], 3 if len(names) == 1 else 1
        close = (difflib.get_close_matches(name[:200], known, count) for name in names[:_SUGGESTED])
        similar = dict.fromkeys(name for found in close for name in found)
        hint = f"Similar names: {', '.join(map(repr, similar))}." if similar else "See names()."
        listed = abbreviate(list(map(repr, names)))
        return self._blame_silence(
            errors.TensorNotFoundError(f"No rank has registered {listed}{waited}. {hint}")
        )

    def _incomplete(
        self, info: TensorInfo, holes: list[Box], holders: Holders, waited: str
    ) -> errors.SpacesError:
        ranges = ", ".join(map(str, holes[:_LISTED]))
        if len(holes) > _LISTED:
            ranges += " and more"
        ranks = holders.sharding.ranks
        others = [peer.rank for peer in self._directory.peers if peer.rank not in ranks]
        advice = f"this name is registered on {list_ranks(others)}" if others else "they add up"
        return self._blame_silence(
            errors.IncompleteTensorError(
                f"{info.name!r} {list(info.shape)} has no holder for {ranges}{waited}. Pieces of "
                f"it come from {list_ranks(ranks)}. Check that {advice}."
            )
        )


def _waited(op: Operation, wait: bool) -> str:
    return f" after {op.timeout:g} s" if wait else ""


def _kind(one: TensorInfo, other: TensorInfo) -> type[errors.LayoutError]:
    return errors.DtypeError if one.shape == other.shape else errors.LayoutError


def _conflict(holders: Holders) -> errors.SpacesError:
    (one, first), (other, second), *_ = holders.claims.items()
    return _kind(one, other)(
        f"Rank {first} registered {one}, but rank {second} registered {other}. All ranks must "
        "give a name the same shape and dtype; state that differs by rank needs a name per rank."
    )


def _changed(expected: TensorInfo, holders: Holders) -> errors.SpacesError:
    found, rank = next(iter(holders.claims.items()))
    return _kind(expected, found)(
        f"This view is of {expected}, but rank {rank} has since registered {found}. Get a new "
        "view with get_tensor()."
    )
