"""A holder and a reader that run the real rules, with no socket, thread or clock.

A holder is a real RankStore, and a read has real ReadRules. Both are generators that pause wherever
another process could act. They assert what the protocol promises as they go.
"""

from functools import partial

import torch

from spaces_client.directory.channel import RankChannel
from spaces_client.directory.peer import Peer, PeerFailedError
from spaces_client.read.rules import Goal, ReadRules, Step
from spaces_client.read.schedule import REUSABLE, ReadPlan
from spaces_core.errors import PeerUnavailableError, PieceGoneError, RacedError, WrongPeerError
from spaces_core.geometry.boxes import Box
from spaces_core.manifest import DROPPED, PIECE_ID, Member, PinTerms, TensorInfo
from spaces_core.net.credentials import Credentials
from spaces_core.seqlock import State, sequence_of, undisturbed
from spaces_server.store.pieces import Shard
from spaces_server.store.store import RankStore

TTL, TIMEOUT = 10.0, 60.0
# The ranks that hold each half of the tensor.
REPLICAS = [[0], [1, 2]]


def peer_of(rank):
    return Peer(Member(rank, "nowhere", 1, ""), RankChannel("nowhere", Credentials("", None), 1))


def plan_of(live=(), frozen=None):
    snapshot_holders = {peer: "w" for peers in (frozen or {}).values() for peer in peers}
    return ReadPlan(
        holders={"w": None}, live=set(live), frozen=frozen or {}, snapshot_holders=snapshot_holders
    )


def by_rank(peers):
    return sorted(peers, key=lambda peer: peer.rank)


class Holder:
    """Each update fills the cells with the version that it will publish.

    In a world with `keep`, the holder publishes a snapshot of the cells after each update.
    """

    def __init__(self, world, rank):
        self.world, self.store = world, RankStore(rank)
        self.rules, self.table = self.store.table.rules, self.store.table
        self.alive, self.is_updating, self.cells = True, False, [0, 0]
        # What readers were told, by pin id: the version that is pinned, and until when.
        self.promises = {}
        # The version of each frozen piece that there has been, by its id.
        self.version_of = {}
        self.snapshot()
        self.training = self.train()

    def state(self):
        return State(sequence_of(self.rules.version, writing=self.rules.writing))

    def newest(self):
        (piece,) = self.table.pieces("w")
        return piece

    def readable(self):
        """The versions that its snapshots can be read at."""
        return {self.newest().frozen_version, *(copy.version for copy in self.table.old_copies)}

    def is_past(self, version):
        if self.world.keep:
            return self.newest().frozen_version > version and version not in self.readable()
        return self.rules.version + self.is_updating > version

    def snapshot(self):
        version = self.rules.version
        if self.world.keep and version not in self.version_of.values():
            shard = Shard(TensorInfo("w", (2,), "float32"), Box.whole((2,)), torch.empty(2))
            self.table.publish([shard], [], version, self.world.keep)
            self.version_of[self.newest().id] = version
            self.check_snapshots()

    def train(self):
        world, rules = self.world, self.rules
        while True:
            self.snapshot()
            rules.request("step")
            self.is_updating = True
            while pause := rules.try_start(world.now):
                assert pause <= TTL and not world.keep, "An update has waited too long."
                yield
            if not world.keep:
                for version, until in self.promises.values():
                    assert rules.version < version or until <= world.now, "A pin did not hold."
            for cell in range(2):
                self.cells[cell] = rules.version + 1
                yield
            rules.end("step", world.now, done=True)
            self.is_updating = False
            for pin_id, (version, until) in self.promises.items():
                if not world.keep and version == rules.version and until > world.now:
                    self.promises[pin_id] = version, world.now + TTL
            yield
            self.snapshot()
            yield
            # A collective, which no rank leaves before all have come.
            while any(h.alive and h.rules.version < rules.version for h in world.holders):
                yield

    def pin(self, terms):
        now, promised = self.world.now, self.promises.get(terms.pin_id, (0, 0))
        version = self.store.pin(terms)
        if not terms.ttl:
            self.promises.pop(terms.pin_id, None)
        elif not terms.renew or promised[1] > now:
            self.promises[terms.pin_id] = version, now + TTL
        if self.world.keep:
            self.check_snapshots()
        return version

    def check_snapshots(self):
        readable, newest = self.readable(), self.newest().frozen_version
        recent = set(sorted(self.version_of.values())[-self.world.keep :])
        assert recent <= readable, "A version within `keep` was dropped."
        assert len(readable - recent) <= 1, "Slow readers cost more than one copy."
        pinned = {pin.version for pin in self.rules.pins.values()}
        assert readable - recent <= pinned, "A version outlasts its last pin."
        for pin_id, (version, until) in list(self.promises.items()):
            if until > self.world.now and version <= newest and version not in readable:
                assert self.store.why_ended(pin_id) == DROPPED, "A reader was not told of a drop."
                assert min(readable) < version, "A version was dropped, and not for an older one."
                del self.promises[pin_id]


class Read:
    """Takes the place of ReadDriver, Pins, the plan cache and the routes."""

    def __init__(self, world, wanted, goal):
        self.world, self.deadline = world, world.now + TIMEOUT
        self.rules = ReadRules(wanted, REUSABLE, self.deadline, TTL, goal=goal)
        self.peers = [peer_of(rank) for rank in range(3)]
        self.pin_ids = [next(world.ids)]
        self.route_generation, self.outcome = 0, None
        # Each rank's newest frozen piece as last heard, and the ids of the plan's pieces.
        self.manifests, self.piece_ids = {}, {}
        for peer in self.peers:
            self.hear_from(peer)
        self.steps = self.run()

    def run(self):
        rules, world, step = self.rules, self.world, Step.PLAN
        try:
            while step not in (Step.DONE, Step.TIME_OUT, Step.GONE):
                try:
                    step = yield from self.take(step)
                    if step is Step.GONE:
                        self.confirm_holders()
                except (RacedError, PeerFailedError) as failure:
                    if self.has_lost_snapshot():
                        self.release()
                        self.ask_everyone()
                        self.join_kept_snapshot()
                        step = rules.raced(world.now)
                    elif isinstance(failure, RacedError):
                        step = rules.raced(world.now)
                    else:
                        step = rules.failed(failure.peer, failure.cause, "w", world.now)
                if step is not Step.DONE:
                    yield
        except PeerUnavailableError:
            step = Step.TIME_OUT
        self.check_outcome(step)
        self.end(step)

    def take(self, step):
        rules, world = self.rules, self.world
        if step is Step.PLAN:
            return rules.planned(self.plan(), world.now)
        if step is Step.PIN:
            return rules.pinned((yield from self.pin()), world.now)
        if step is Step.COPY:
            return rules.copied((yield from self.copy()), world.now)
        self.ask_everyone()
        if step is Step.CATCH_UP:
            return rules.waited(world.now)
        return rules.refreshed(world.now) if step is Step.REFRESH else Step.PLAN

    def confirm_holders(self):
        for peer in [*self.rules.plan.live, *self.rules.plan.snapshot_holders]:
            if not self.world.holders[peer.rank].alive:
                raise PeerFailedError(peer, WrongPeerError("gone"))

    def check_outcome(self, step):
        rules, wanted = self.rules, self.rules.wanted
        if step is Step.TIME_OUT:
            assert self.world.now >= self.deadline
        elif step is Step.GONE:
            assert wanted.exact
            assert any(holder.is_past(wanted.least) for holder in self.world.holders)
        else:
            assert rules.target == wanted.least if wanted.exact else rules.target >= wanted.least
            if rules.goal is Goal.HELD:
                pinned = [*rules.plan.live, *rules.plan.snapshot_holders]
                assert all(rules.pins[peer] == rules.target for peer in pinned)
            else:
                assert self.values == [rules.target] * 4, "A read has mixed two versions."

    def end(self, outcome):
        self.outcome = outcome
        self.release()

    def release(self):
        for peer in by_rank(self.rules.pins):
            self.unpin(peer, self.pin_ids[-1])
        self.rules.pins = {}
        self.pin_ids.append(next(self.world.ids))

    def has_lost_snapshot(self):
        holders = [self.world.holders[peer.rank] for peer in self.rules.pins]
        return any(h.alive and h.store.why_ended(self.pin_ids[-1]) == DROPPED for h in holders)

    def join_kept_snapshot(self):
        """Any version must be safe to join, so this skips the waits and conditions of a `Turn`."""
        copies = [copy for holder in self.world.holders for copy in holder.table.old_copies]
        if not self.rules.wanted.exact:
            self.rules.join(min((copy.version for copy in copies if copy.past_keep), default=None))

    def plan(self):
        rules = self.rules
        wanted = rules.plan_options(self.route_generation).version

        def distance(peer):
            known = self.manifests[peer].frozen_version if self.world.keep else peer.state.version
            return peer.is_dead, known < wanted

        chosen = [min((self.peers[rank] for rank in ranks), key=distance) for ranks in REPLICAS]
        if not self.world.keep:
            return plan_of(chosen)
        frozen = {}
        for peer in chosen:
            holder, piece_id = self.world.holders[peer.rank], self.manifests[peer].id
            if rules.has_chosen and holder.version_of[piece_id] > rules.target and holder.alive:
                old_ids = holder.store.old_records(rules.target)[PIECE_ID].tolist()
                piece_id = next(iter(old_ids), piece_id)
            self.piece_ids[peer] = piece_id
            frozen.setdefault(holder.version_of[piece_id], set()).add(peer)
        return plan_of(frozen=frozen)

    def hear_from(self, peer):
        holder = self.world.holders[peer.rank]
        peer.state = holder.state()
        if self.world.keep:
            self.manifests[peer] = holder.newest()

    def ask_everyone(self):
        for peer, holder in zip(self.peers, self.world.holders):
            if holder.alive:
                self.hear_from(peer)
            elif not peer.is_dead:
                peer.last_error = WrongPeerError("gone")
                self.route_generation += 1

    def copy(self):
        plan = self.rules.plan
        self.values, versions = [], set(plan.frozen)
        for peer in by_rank([*plan.live, *plan.snapshot_holders]):
            holder = self.world.holders[peer.rank]
            before = holder.state()
            self.check_piece(peer, old=self.rules.has_chosen)
            for cell in range(2):
                frozen_value = holder.version_of.get(self.piece_ids.get(peer))
                self.values.append(holder.cells[cell] if peer in plan.live else frozen_value)
                pinned, renew = self.rules.progressed(self.world.now)
                for one in by_rank(pinned):
                    self.send_pin(one, {}, renew=renew, old=True)
                yield
            self.check_piece(peer, old=True)
            if peer in plan.live:
                if not undisturbed(before, holder.state()):
                    raise RacedError
                peer.state = before
                versions.add(before.version)
        return versions

    def check_piece(self, peer, *, old):
        holder = self.world.holders[peer.rank]
        if not holder.alive:
            raise PeerFailedError(peer, WrongPeerError("gone"))
        try:
            holder.table.find_all([self.piece_ids[peer]] if self.world.keep else [], old=old)
        except PieceGoneError as error:
            raise PeerFailedError(peer, error) from None

    def pin(self):
        old, answers = self.rules.has_chosen, {}
        peers = by_rank(self.rules.start_pinning(self.world.now))
        for peer in peers:
            self.send_pin(peer, answers, renew=False, old=old)
        while len(answers) < len(peers) and self.world.now < self.deadline:
            yield
        return {peer: answers.get(peer, PeerUnavailableError("silent")) for peer in peers}

    def send_pin(self, peer, answers, *, renew, old):
        holder, pin_id = self.world.holders[peer.rank], self.pin_ids[-1]
        terms = PinTerms(pin_id, self.rules.target, TTL, renew, live=not self.world.keep)
        if self.world.keep:
            layout_ids = [self.manifests[peer].layout_id]
            terms = terms._replace(layout_ids=layout_ids, snapshot="w", old=old)

        def arrive():
            if not holder.alive:
                answers[peer] = WrongPeerError("gone")
                return
            answers[peer] = holder.pin(terms)
            peer.state = holder.state()
            if not renew and (pin_id != self.pin_ids[-1] or peer not in self.rules.pins):
                self.unpin(peer, pin_id)

        self.world.in_flight.append(arrive)

    def unpin(self, peer, pin_id):
        holder = self.world.holders[peer.rank]
        self.world.in_flight.append(partial(holder.pin, PinTerms(pin_id, 0, ttl=0)))
