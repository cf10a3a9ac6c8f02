"""The reader's rules against the holder's, in every order of updates, pins, deaths and timeouts.

Hypothesis chooses which of the model's trainers and reads goes on, and which call arrives next.
"""

import itertools
from contextlib import ExitStack
from unittest import mock

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from spaces_client.read.batch import ANY, VersionConstraint
from spaces_client.read.rules import Goal, ReadRules, Step
from spaces_client.read.schedule import REUSABLE
from spaces_core.errors import PeerUnavailableError, PieceGoneError, WrongPeerError
from spaces_server.store import store, table
from tests.client.read.model import REPLICAS, TIMEOUT, TTL, Holder, Read, peer_of, plan_of

ranks, choices, turns = st.integers(0, 2), st.integers(0, 5), st.integers(1, 6)
# What a read asks for, counted from rank 0's version, and whether only that version will do.
wishes = st.sampled_from([None, None, (1, False), (-2, True), (-1, True), (0, True), (1, True)])
goals = st.sampled_from([Goal.COPIED, Goal.COPIED, Goal.HELD])


class World(RuleBasedStateMachine):
    """The ranks publish live tensors if `keep` is 0, and otherwise snapshots."""

    def __init__(self):
        super().__init__()
        self.now, self.reads, self.in_flight, self.holders = 0.0, [], [], []
        self.ids, self.clocks = itertools.count(1), ExitStack()
        for module in (store, table):
            self.clocks.enter_context(mock.patch.object(module, "time", self))

    def monotonic(self):
        return self.now

    def running(self):
        return [read for read in self.reads if read.outcome is None]

    @initialize(keep=st.sampled_from([0, 0, 1, 1, 2]), wish=wishes, goal=goals)
    def start(self, keep, wish, goal):
        self.keep = keep
        self.holders = [Holder(self, rank) for rank in range(3)]
        self.start_read(wish, goal)

    @rule(wish=wishes, goal=goals)
    def start_read(self, wish, goal):
        wanted = ANY
        if wish is not None:
            wanted = VersionConstraint(max(0, self.holders[0].rules.version + wish[0]), wish[1])
        if len(self.running()) < 3:
            self.reads.append(Read(self, wanted, goal))

    @rule(wish=wishes, count=turns, stall=st.sampled_from([0, 0, TTL]))
    def start_read_that_is_slower_than_a_step(self, wish, count, stall):
        self.start_read(wish, Goal.COPIED)
        for _ in range(count):
            self.read(-1)
            while self.in_flight:
                self.deliver(0)
        self.wait(stall)
        for rank in [0, 1, 2] * 5:
            self.train(rank)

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

    @rule(seconds=st.sampled_from([1, 4, 4, TTL, TIMEOUT]))
    def wait(self, seconds):
        self.now += seconds

    @rule(rank=ranks)
    def raise_in_update_and_retry(self, rank):
        holder = self.holders[rank]
        holder.rules.end("step", self.now, done=False)
        holder.training = holder.train()

    @rule(rank=st.sampled_from([1, 1, 1, 2, 0]))
    def kill_rank(self, rank):
        self.holders[rank].alive = False

    @rule(which=choices, killed=st.booleans())
    def stop_read(self, which, killed):
        if reads := self.running():
            read = reads[which % len(reads)]
            if killed:
                read.outcome = "killed"
            else:
                read.end("cancelled")

    def train(self, which):
        if (holder := self.holders[which % 3]).alive:
            next(holder.training)

    def read(self, which):
        if reads := self.running():
            next(reads[which % len(reads)].steps, None)

    def deliver(self, which):
        if self.in_flight:
            self.in_flight.pop(which % len(self.in_flight))()

    @invariant()
    def no_pin_outlives_its_read(self):
        ended = (read for read in self.reads if read.outcome not in (None, "killed"))
        pin_ids = {pin_id for read in ended for pin_id in read.pin_ids}
        if not self.in_flight:
            assert not any(pin_ids & h.rules.pins.keys() for h in self.holders if h.alive)

    def teardown(self):
        with self.clocks:
            if self.holders:
                self.check_that_all_goes_on()

    def check_that_all_goes_on(self):
        """From any state, reads end and training goes on, with no pin having to run out."""
        if any(read.outcome == "killed" for read in self.reads):
            # The dead reader's last pins arrive, come into force, and run out.
            for _ in range(4):
                self.take_turns(12)
                self.wait(TTL)
        if not all(any(self.holders[rank].alive for rank in ranks) for ranks in REPLICAS):
            self.wait(TIMEOUT)
        for _ in range(300):
            if self.running() or self.in_flight:
                self.take_turns(1)
        assert not self.running()
        self.no_pin_outlives_its_read()
        before = [holder.rules.version for holder in self.holders]
        self.take_turns(20)
        for holder, version in zip(self.holders, before):
            if holder.alive:
                assert holder.rules.version > version
                assert not any(copy.past_keep for copy in holder.table.old_copies)


TestBriefly = World.TestCase
TestBriefly.settings = settings(max_examples=40, stateful_step_count=25)


@pytest.mark.slow
class TestAtLength(World.TestCase):
    settings = settings(max_examples=500, stateful_step_count=40)


def test_a_holder_that_outruns_a_reader_is_asked_to_keep_its_snapshot():
    peer, rules = peer_of(0), ReadRules(ANY, REUSABLE, TIMEOUT, TTL)
    for version, step in enumerate([Step.COPY, Step.COPY, Step.PIN]):
        assert rules.planned(plan_of(frozen={version: {peer}}), 0) is step
        assert rules.failed(peer, PieceGoneError(), "w", 0) is Step.REFRESH
        assert rules.refreshed(0) is Step.PLAN
    with pytest.raises(PeerUnavailableError, match="kept replacing"):
        rules.refreshed(TIMEOUT)


def test_a_member_gives_up_on_a_dead_rank_once_the_others_have_been_asked():
    dead, other = members = [peer_of(0), peer_of(1)]
    rules = ReadRules(ANY, REUSABLE, TIMEOUT, TTL, members)
    rules.planned(plan_of([dead]), 0)
    for now in (1, 2):
        assert rules.failed(dead, WrongPeerError("gone"), "w", now) is Step.FAIL_OVER
    dead.answered = other.answered = 1
    with pytest.raises(PeerUnavailableError, match="No other rank offers"):
        rules.failed(dead, WrongPeerError("gone"), "w", 3)


def test_a_pin_from_an_earlier_plan_moves_up_with_the_others():
    old, new, rules = peer_of(0), peer_of(1), ReadRules(ANY, REUSABLE, TIMEOUT, TTL)
    rules.planned(plan_of([old]), 0)
    rules.raced(0)
    rules.pinned(dict.fromkeys(rules.start_pinning(0), 0), 0)
    assert rules.planned(plan_of([new]), 0) is Step.PIN
    rules.start_pinning(0)
    assert rules.pinned({new: 1, old: 0}, 0) is Step.PIN
    assert rules.start_pinning(0) == [old] and rules.target == 1
