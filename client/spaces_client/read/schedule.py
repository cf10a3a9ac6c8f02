"""Plans made ready to run on their routes, and the cache that keeps them while they hold."""

from __future__ import annotations

import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from spaces_client.locate.directory import Directory
from spaces_client.locate.locator import Locator
from spaces_client.locate.peer import Peer
from spaces_client.plan.moves import Move, TargetLayout
from spaces_client.plan.planner import Chooser, Holders, Holding
from spaces_client.plan.views import View
from spaces_client.routes.base import STEPS_KEPT, Lane, Route
from spaces_client.routes.router import Router
from spaces_client.runtime.operation import Operation
from spaces_core.system.iovec import MAX_VECTORS

# The cache's budget, in moves of about 1 KiB each. So many vectors weigh as much as one move.
_MAX_WEIGHT = 32768
_VECTORS_PER_MOVE = 16
_MAX_THREADS = 16
# Below this, handing a lane to another thread takes longer than copying it.
_THREADED_BYTES = 2 << 20

_OWN, _SAME_HOST, _OTHER_HOST = range(3)
_BEHIND, _UNREACHABLE = 4, 8


class Terms(NamedTuple):
    """What sets a read apart, often learnt from its failed attempts. Such a plan is not kept."""

    # Holders known to be below this version are a last resort.
    version: int = 0
    # Frozen pieces were replaced under the read, so the owner must hold them while they travel.
    served: bool = False
    # The read will not be repeated, so its plan would only push others out of the cache.
    once: bool = False
    # If any, only these ranks are held at that version.
    pinned: frozenset[int] = frozenset()
    # If any, copying is left to so many threads, since other ranks need the host's other cores.
    cores: int = 0


class Leg(NamedTuple):
    route: Route
    lane: Lane
    name: str
    nbytes: int
    live: bool


@dataclass(eq=False)
class Plan:
    layout: int
    health: int
    expires: float = float("inf")
    holders: dict[str, Holders] = field(default_factory=dict)
    legs: list[Leg] = field(default_factory=list)
    # The peers that supply live pieces, and those that supply frozen ones, by version.
    live: set[Peer] = field(default_factory=set)
    frozen: dict[int, set[Peer]] = field(default_factory=dict)
    # Holders that are needed and that no allowed route reaches, with one name of theirs.
    stranded: dict[Peer, str] = field(default_factory=dict)
    own_moves: list[Move] = field(default_factory=list)
    # The addresses of the last destinations that were found not to overlap those moves' sources.
    cleared: list[int] | None = None
    bytes_by_route: Counter[str] = field(default_factory=Counter)
    threads: int = 1
    # An owner holds a frozen piece only from the start of the request, so none may wait its turn.
    at_once: bool = False
    weight: int = 1


PlanKey = tuple[tuple[View, ...], tuple[TargetLayout, ...]]


class Plans:
    """The lock guards the cache and its weight."""

    def __init__(self, directory: Directory, locator: Locator, router: Router, seed: int) -> None:
        self._directory, self._locator, self._router, self._seed = directory, locator, router, seed
        self._lock = threading.Lock()
        self._cache: OrderedDict[PlanKey, Plan] = OrderedDict()
        self._weight = 0

    def get(self, key: PlanKey, terms: Terms, op: Operation) -> Plan:
        """A plan from the views into destinations of those layouts, once they are covered."""
        self._directory.sync_own()
        self._directory.check_on_troubled()
        if any(terms):
            return self._build(*key, terms, op)
        plan = self._cache.get(key)
        if plan is None or not self._holds(plan):
            plan = self._build(*key, terms, op)
            self._keep(key, plan)
        return plan

    def clear(self) -> None:
        with self._lock:
            self._cache.clear()
            self._weight = 0

    def _keep(self, key: PlanKey, plan: Plan) -> None:
        with self._lock:
            if (old := self._cache.pop(key, None)) is not None:
                self._weight -= old.weight
            while self._cache and self._weight + plan.weight > _MAX_WEIGHT:
                self._weight -= self._cache.popitem(last=False)[1].weight
            self._cache[key] = plan
            self._weight += plan.weight

    def _holds(self, plan: Plan) -> bool:
        directory = self._directory
        if plan.health != directory.health or plan.expires < time.monotonic():
            return False
        if plan.layout != (layout := directory.layout):
            if any(directory.holders(name) is not held for name, held in plan.holders.items()):
                return False
            plan.layout = layout
        return True

    def _build(
        self, views: Sequence[View], layouts: Sequence[TargetLayout], terms: Terms, op: Operation
    ) -> Plan:
        directory = self._directory
        while True:
            peers, plan = directory.peers, Plan(directory.layout, directory.health)
            chooser = Chooser(partial(self._distance, peers, terms), self._seed)
            moves: list[tuple[int, Move]] = []
            for slot, (view, layout) in enumerate(zip(views, layouts)):
                for part in view.parts:
                    copies, holders = self._locator.plan(part, chooser, op)
                    plan.holders.setdefault(part.info.name, holders)
                    moves += ((copy.rank, Move.of(copy, slot, layout)) for copy in copies)
            # Ranks and piece ids mean nothing in a job that took the old one's place meanwhile.
            if peers is directory.peers:
                self._route(plan, [(peers[rank], move) for rank, move in moves], terms)
                return plan

    def _distance(self, peers: list[Peer], terms: Terms, holding: Holding) -> int:
        if peers is not self._directory.peers:
            return _UNREACHABLE
        peer, version = peers[holding.rank], holding.piece.frozen_version
        distance = _SAME_HOST if peer.member.host == self._router.host else _OTHER_HOST
        if peer.own is not None:
            distance = _OWN
        elif peer.trouble is not None or self._router.choose(peer, holding.piece) is None:
            distance += _UNREACHABLE
        unpinned = version is None and terms.pinned and peer.rank not in terms.pinned
        if unpinned or (peer.state.version if version is None else version) < terms.version:
            distance += _BEHIND
        return distance

    def _route(self, plan: Plan, moves: list[tuple[Peer, Move]], terms: Terms) -> None:
        by_route: dict[Route, list[Move]] = {}
        for peer, move in moves:
            version = move.piece.frozen_version
            (plan.live if version is None else plan.frozen.setdefault(version, set())).add(peer)
            if peer.own is not None and move.piece.address:
                plan.own_moves.append(move)
            route = self._router.choose(peer, move.piece, served=terms.served)
            if route is None:
                plan.stranded[peer] = move.piece.info.name
            else:
                by_route.setdefault(route, []).append(move)
        now, turns = time.monotonic(), []
        for route, all_moves in by_route.items():
            rests = (r.rests_until for r in self._router.routes(route.peer) if r.rests_until > now)
            plan.expires = min([plan.expires, *rests])
            total = sum(move.source.nbytes for move in all_moves)
            plan.bytes_by_route[route.name] += total
            lanes = 1 if terms.served else route.lanes(total)
            if terms.cores and not route.waits:
                lanes = min(lanes, terms.cores)
            for turn, lane in enumerate(route.split(all_moves, lanes)):
                nbytes = sum(move.source.nbytes for move in lane)
                live = any(move.piece.frozen_version is None for move in lane)
                leg = Leg(route, route.prepare(lane), lane[0].piece.info.name, nbytes, live)
                # Requests go out before copying starts, and readers start at different peers.
                turns.append(((not route.waits, turn, hash((self._seed, route.peer.rank))), leg))
                vectors = sum(max(m.source.runs().number, m.target.runs().number) for m in lane)
                vectors = min(vectors, STEPS_KEPT * MAX_VECTORS)
                plan.weight += 2 + len(lane) + vectors // _VECTORS_PER_MOVE
        plan.legs = [leg for _, leg in sorted(turns, key=lambda turn: turn[0])]
        copied = sum(leg.nbytes for leg in plan.legs if not leg.route.waits)
        kinds: dict[type[Route], list[int]] = {}
        for leg in plan.legs:
            if leg.route.waits or copied >= _THREADED_BYTES:
                kinds.setdefault(type(leg.route), []).append(leg.nbytes)
        threads = 0
        for kind, sizes in kinds.items():
            most = kind.threads(sum(sizes))
            threads += min(len(sizes), most, most if kind.waits else terms.cores or most)
        plan.threads = min(threads, _MAX_THREADS)
        if terms.served:
            plan.threads, plan.at_once = len(plan.legs), True
