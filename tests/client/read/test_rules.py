"""The reader's rules against the owner's, in every order of updates, pins, deaths and timeouts.

Nothing here has a socket, a thread or a clock. Trainers and reads are generators that pause
wherever another process could act, and Hypothesis chooses who goes on.
"""

from functools import partial

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from spaces_client.directory.channel import Credentials, RankChannel
from spaces_client.directory.peer import Peer, PeerFailedError
from spaces_client.read.rules import ANY, Goal, ReadRules, Step, VersionConstraint
from spaces_client.read.schedule import REUSABLE, ReadPlan
from spaces_core.errors import (
    PeerUnavailableError,
    PieceGoneError,
    RacedError,
    WrongPeerError,
)
from spaces_core.manifest import Member, PinTerms
from spaces_core.seqlock import State, sequence_of, undisturbed
from spaces_server.store.version_rules import VersionRules

LEASE, TIMEOUT = 10.0, 60.0
# The ranks that hold each half of the tensor.
REPLICAS = [[0], [1, 2]]


def peer_of(rank):
    return Peer(Member(rank, "nowhere", 1, ""), RankChannel("nowhere", Credentials("", None), 1))


def plan_of(live=(), frozen=None):
    return ReadPlan(holders={"w": None}, live=set(live), frozen=frozen or {})


class Owner:
    """Each update fills the cells with the number of the version that it will publish."""

    def __init__(self, world, rank):
        self.world, self.rules = world, VersionRules(rank)
        self.alive, self.cells = True, [0, 0]
        # What readers were told, by lease: the version at which the rank stops, and until when.
        self.promises = {}
        self.training = self.train()

    def state(self):
        return State(sequence_of(self.rules.version, writing=self.rules.writing))

    def train(self):
        world, rules = self.world, self.rules
        while True:
            rules.request("step")
            while pause := rules.try_start(world.now):
                assert pause <= LEASE
                yield
            for version, until in self.promises.values():
                assert rules.version < version or until <= world.now, "A pin did not hold."
            for cell in range(2):
                self.cells[cell] = rules.version + 1
                yield
            rules.end("step", world.now, done=True)
            for lease, (version, until) in self.promises.items():
                if version == rules.version and until > world.now:
                    self.promises[lease] = version, world.now + LEASE
            yield
            # A collective, which no rank leaves before all have come.
            while any(o.alive and o.rules.version < rules.version for o in world.owners):
                yield

    def pin(self, lease, version, *, renew):
        version = self.rules.pin(PinTerms(lease, version, LEASE, renew), self.world.now)
        if not renew or self.promises.get(lease, (0, 0))[1] > self.world.now:
            self.promises[lease] = version, self.world.now + LEASE
        return version

    def unpin(self, lease):
        self.rules.pins.release(lease)
        self.promises.pop(lease, None)


class Read:
    """Takes the place of ReadDriver, the plan cache and the routes."""

    def __init__(self, world, floor, hold):
        self.world, self.lease, self.hold = world, len(world.reads) + 1, hold
        self.deadline = world.now + TIMEOUT
        self.rules = ReadRules(
            VersionConstraint(floor),
            REUSABLE,
            self.deadline,
            LEASE,
            goal=Goal.HELD if hold else Goal.COPIED,
        )
        self.peers = [peer_of(rank) for rank in range(3)]
        self.route_generation, self.outcome = 0, None
        self.steps = self.run()

    def run(self):
        rules, world, step = self.rules, self.world, Step.PLAN
        try:
            while step not in (Step.DONE, Step.TIME_OUT):
                try:
                    if step is Step.PLAN:
                        step = rules.planned(self.plan(), world.now)
                    elif step is Step.PIN:
                        step = rules.pinned((yield from self.pin()), world.now)
                    elif step is Step.COPY:
                        step = rules.copied((yield from self.copy()), world.now)
                    elif step is Step.CATCH_UP:
                        self.ask_everyone()
                        step = rules.waited(world.now)
                    else:
                        assert step is Step.FAIL_OVER
                        self.ask_everyone()
                        step = Step.PLAN
                except RacedError:
                    step = rules.raced(world.now)
                except PeerFailedError as failure:
                    step = rules.failed(failure.peer, failure.cause, "w", world.now)
                if step is not Step.DONE:
                    yield
        except PeerUnavailableError:
            step = Step.TIME_OUT
        if step is Step.TIME_OUT:
            assert world.now >= self.deadline
        elif self.hold:
            assert all(rules.pins[peer] == rules.target for peer in rules.plan.live)
        else:
            assert self.values == [rules.target] * 4 and rules.target >= rules.floor
        self.end(step)

    def end(self, outcome):
        self.outcome = outcome
        for peer in self.rules.pins:
            self.unpin(peer)
        self.rules.pins = {}

    def plan(self):
        wanted = self.rules.plan_options(self.route_generation).version

        def distance(peer):
            return peer.is_dead, peer.state.version < wanted

        return plan_of(min((self.peers[r] for r in ranks), key=distance) for ranks in REPLICAS)

    def ask_everyone(self):
        for peer, owner in zip(self.peers, self.world.owners):
            if owner.alive:
                peer.state = owner.state()
            elif not peer.is_dead:
                peer.last_error = WrongPeerError("gone")
                self.route_generation += 1

    def copy(self):
        self.values, versions = [], set()
        for peer in sorted(self.rules.plan.live, key=lambda peer: peer.rank):
            owner = self.world.owners[peer.rank]
            before = owner.state()
            for cell in range(2):
                self.values.append(owner.cells[cell])
                pinned, renew = self.rules.progressed(self.world.now)
                for one in sorted(pinned, key=lambda peer: peer.rank):
                    self.send_pin(one, {}, renew=renew)
                yield
            if not owner.alive:
                raise PeerFailedError(peer, WrongPeerError("gone"))
            if not undisturbed(before, owner.state()):
                raise RacedError
            peer.state = before
            versions.add(before.version)
        return versions

    def pin(self):
        peers, answers = self.rules.start_pinning(self.world.now), {}
        for peer in sorted(peers, key=lambda peer: peer.rank):
            self.send_pin(peer, answers, renew=False)
        while len(answers) < len(peers) and self.world.now < self.deadline:
            yield
        silence = PeerUnavailableError("silent")
        return {peer: answers.get(peer, silence) for peer in sorted(peers, key=lambda p: p.rank)}

    def send_pin(self, peer, answers, *, renew):
        owner, version = self.world.owners[peer.rank], self.rules.target

        def arrive():
            if not owner.alive:
                answers[peer] = WrongPeerError("gone")
                return
            answers[peer] = owner.pin(self.lease, version, renew=renew)
            peer.state = owner.state()
            if not renew and peer not in self.rules.pins:
                self.unpin(peer)

        self.world.in_flight.append(arrive)

    def unpin(self, peer):
        self.world.in_flight.append(partial(self.world.owners[peer.rank].unpin, self.lease))


ranks, choices, turns = st.integers(0, 2), st.integers(0, 5), st.integers(1, 6)


class World(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.now, self.reads, self.in_flight = 0.0, [], []
        self.owners = [Owner(self, rank) for rank in range(3)]

    def running(self):
        return [read for read in self.reads if read.outcome is None]

    @initialize(ahead=st.integers(0, 1), hold=st.booleans())
    def first_read(self, ahead, hold):
        self.start_read(ahead, hold)

    @rule(ahead=st.integers(0, 1), hold=st.booleans())
    def start_read(self, ahead, hold):
        if len(self.running()) < 3:
            self.reads.append(Read(self, ahead and self.owners[0].rules.version + 1, hold))

    @rule(actors=st.lists(st.tuples(st.integers(0, 2), choices, turns), min_size=1, max_size=8))
    def interleave(self, actors):
        for kind, which, count in actors:
            for _ in range(count):
                (self.train, self.read, self.deliver)[kind](which)

    @rule(count=turns)
    def take_turns(self, count):
        for _ in range(count):
            for which in range(3):
                self.train(which)
                self.read(which)
                self.deliver(0)

    @rule(seconds=st.sampled_from([1, 4, 4, LEASE, TIMEOUT]))
    def wait(self, seconds):
        self.now += seconds

    @rule(rank=ranks)
    def raise_in_update_and_retry(self, rank):
        owner = self.owners[rank]
        owner.rules.end("step", self.now, done=False)
        owner.training = owner.train()

    @rule(rank=st.sampled_from([1, 1, 1, 2, 0]))
    def kill_rank(self, rank):
        self.owners[rank].alive = False

    @rule(which=choices, killed=st.booleans())
    def stop_read(self, which, killed):
        if reads := self.running():
            read = reads[which % len(reads)]
            if killed:
                read.outcome = "killed"
            else:
                read.end("cancelled")

    def train(self, which):
        if (owner := self.owners[which % 3]).alive:
            next(owner.training)

    def read(self, which):
        if reads := self.running():
            next(reads[which % len(reads)].steps, None)

    def deliver(self, which):
        if self.in_flight:
            self.in_flight.pop(which % len(self.in_flight))()

    @invariant()
    def no_pin_outlives_its_read(self):
        ended = {read.lease for read in self.reads if read.outcome not in (None, "killed")}
        if not self.in_flight:
            assert not any(ended & o.rules.pins.keys() for o in self.owners if o.alive)

    def teardown(self):
        """From any state, reads end and training goes on, with no lease having to run out."""
        if any(read.outcome == "killed" for read in self.reads):
            # The dead reader's last pins arrive, come into force, and run out.
            for _ in range(4):
                self.take_turns(12)
                self.wait(LEASE)
        if not all(any(self.owners[rank].alive for rank in ranks) for ranks in REPLICAS):
            self.wait(TIMEOUT)
        for _ in range(300):
            if self.running() or self.in_flight:
                self.take_turns(1)
        assert not self.running()
        self.no_pin_outlives_its_read()
        before = [owner.rules.version for owner in self.owners]
        self.take_turns(20)
        assert all(o.rules.version > v for o, v in zip(self.owners, before) if o.alive)


TestBriefly = World.TestCase
TestBriefly.settings = settings(max_examples=30, stateful_step_count=25)


@pytest.mark.slow
class TestAtLength(World.TestCase):
    settings = settings(max_examples=500, stateful_step_count=40)


def test_a_holder_that_outruns_a_reader_is_asked_to_keep_its_snapshot():
    peer, rules = peer_of(0), ReadRules(ANY, REUSABLE, TIMEOUT, LEASE)
    for version, step in enumerate([Step.COPY, Step.COPY, Step.PIN]):
        plan = plan_of(frozen={version: {peer}})
        plan.keepers = {peer: "w"}
        assert rules.planned(plan, 0) is step
        assert rules.failed(peer, PieceGoneError(), "w", 0) is Step.REFRESH
        assert rules.refreshed(0) is Step.PLAN
    with pytest.raises(PeerUnavailableError, match="kept replacing"):
        rules.refreshed(TIMEOUT)


def test_a_member_gives_up_on_a_dead_rank_once_the_others_have_been_asked():
    dead, other = members = [peer_of(0), peer_of(1)]
    rules = ReadRules(ANY, REUSABLE, TIMEOUT, LEASE, members)
    rules.planned(plan_of([dead]), 0)
    for now in (1, 2):
        assert rules.failed(dead, WrongPeerError("gone"), "w", now) is Step.FAIL_OVER
    dead.answered = other.answered = 1
    with pytest.raises(PeerUnavailableError, match="No other rank offers"):
        rules.failed(dead, WrongPeerError("gone"), "w", 3)


def test_a_pin_from_an_earlier_plan_moves_up_with_the_others():
    old, new, rules = peer_of(0), peer_of(1), ReadRules(ANY, REUSABLE, TIMEOUT, LEASE)
    rules.planned(plan_of([old]), 0)
    rules.raced(0)
    rules.pinned(dict.fromkeys(rules.start_pinning(0), 0), 0)
    assert rules.planned(plan_of([new]), 0) is Step.PIN
    rules.start_pinning(0)
    assert rules.pinned({new: 1, old: 0}, 0) is Step.PIN
    assert rules.start_pinning(0) == [old] and rules.target == 1
