"""The rules of a group pull, in every order of updates, deaths, restarts and timeouts.

Nothing here has a socket, a thread or a clock. Each member is two generators, its caller and its
thread at the store, which pause wherever another process could act. Hypothesis chooses who goes on.
"""

import json

import pytest
import torch.distributed as dist
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from spaces.group.agreement_rules import AgreementRules, Move, Proposal
from spaces.group.base import Failure
from spaces.group.store_group import Seat
from spaces.group.verdict_rules import DONE, SILENT_SECONDS, GroupVerdict, VerdictRules
from spaces_client.client import VersionConstraint
from spaces_core.errors import PeerUnavailableError, SpacesError, VersionGoneError

SIZE = 3
RANKS = st.integers(0, SIZE - 1)
SNAPSHOTS_KEPT = 2


class Holder:
    """A live holder stops at the lowest pin. One of snapshots goes on, and keeps what is pinned."""

    def __init__(self, is_live):
        self.is_live, self.run_id, self.version, self.pins = is_live, "a", 0, {}

    def step(self):
        if not self.is_live or all(self.version < pin for pin in self.pins.values()):
            self.version += 1

    def has(self, version, member):
        if self.is_live:
            return version == self.version
        return self.pins.get(member) == version or version > self.version - SNAPSHOTS_KEPT


class Member:
    """One process. It takes the place of Agreement, of StoreGroup and of the pin."""

    def __init__(self, world, rank):
        self.world, self.rank, self.seat = world, rank, Seat(world.store, rank, SIZE)
        # The last member reads nothing, if the world says so.
        self.holder = world.holders[rank % 2]
        self.is_empty = world.has_idle_member and rank == SIZE - 1
        self.caller = self.poller = None

    def start(self, least):
        self.verdicts = VerdictRules(self.seat.next_number(), SIZE, beat=next(self.world.beats))
        self.sent, self.failure, self.outcome, self.has_time = [], None, [], True
        self.caller, self.poller = self.call(least), self.poll()

    def poll(self):
        verdicts, store = self.verdicts, self.seat.store
        while True:
            post = verdicts.post_due(list(self.sent), self.world.now)
            if post is not None:
                store.set(str(self.rank), json.dumps(post))
                yield
            posts, text = self.seat.read()
            verdict = GroupVerdict(*json.loads(text))
            if verdict.call >= verdicts.call:
                self.outcome.append(verdicts.failure_in(verdict))
                return
            now, has_timed_out = self.world.now, not self.has_time
            proposal = verdicts.observed(posts, verdict, self.failure, now, has_timed_out)
            yield
            if proposal is not None:
                store.compare_set("verdict", text.decode(), json.dumps(proposal))

    def exchange(self, message):
        self.sent.append(message)
        this_round = self.world.rounds.setdefault((self.verdicts.call, len(self.sent)), [])
        this_round.append(json.dumps(message))
        while True:
            yield
            self.check()
            messages = self.verdicts.messages(len(self.sent))
            assert all(json.dumps(theirs) in this_round for theirs in messages or ())
            if self.outcome or messages not in (None, [DONE] * SIZE):
                return None if self.outcome else messages
            if messages is None and not self.has_time:
                yield from self.fail(PeerUnavailableError("Timed out."))
                self.check()

    def check(self):
        if self.outcome and self.outcome[0] is not None:
            raise self.outcome[0].as_error()

    def fail(self, error):
        self.failure = self.failure or Failure.of(error)
        while not self.outcome:
            yield

    def call(self, least):
        try:
            result = yield from self.pull(VersionConstraint(least))
            assert result[1] >= least
        except SpacesError as error:
            result = None
            yield from self.fail(error)
        self.world.results.setdefault(self.verdicts.call, []).append(result)
        self.caller = None

    def pull(self, wanted):
        rules = AgreementRules()
        while True:
            common = rules.met((yield from self.exchange(rules.ready(wanted))))
            if common is None:
                continue
            try:
                chosen = yield from self.choose(rules, common.least)
                yield from self.read(chosen)
            except VersionGoneError:
                if not self.has_time:
                    raise
                continue
            finally:
                self.holder.pins.pop(self, None)
            if (yield from self.exchange(DONE)) is None:
                return chosen.run_id, chosen.version

    def choose(self, rules, floor):
        holder, version = self.holder, floor
        while True:
            if not self.is_empty:
                if not holder.has(version, self):
                    version = max(version, holder.version)
                holder.pins[self] = version
            own = Proposal(version, holder.run_id, floor, not holder.is_live, self.is_empty)
            messages = yield from self.exchange(rules.pinned(own))
            move, chosen = rules.compared(messages, has_time=self.has_time)
            if move is Move.READ:
                return chosen
            version = chosen.version
            if move is Move.FALL_BACK and not (self.is_empty or holder.has(version, self)):
                raise VersionGoneError

    def read(self, chosen):
        """It reads what this member has pinned, so only the agreement makes that the same."""
        holder = self.holder
        if self.is_empty:
            return
        pinned = holder.pins.get(self)
        while pinned is not None and holder.version < pinned and self.has_time:
            yield
            self.check()
        yield
        if pinned is None or holder.run_id != chosen.run_id:
            raise VersionGoneError
        if holder.version < pinned or not holder.has(pinned, self):
            raise VersionGoneError
        assert pinned == chosen.version, "A member has read another version than it reports."

    def has_posted(self, rounds):
        post = self.seat.read()[0][self.rank]
        return post.call == self.verdicts.call and post.rounds >= rounds

    def advance(self, *, caller=True, poller=True):
        if self.caller is not None and poller:
            next(self.poller, None)
        if self.caller is not None and caller:
            next(self.caller, None)


class World(RuleBasedStateMachine):
    @initialize(is_live=st.booleans(), has_idle_member=st.booleans(), ahead=st.integers(0, 2))
    def begin(self, is_live, has_idle_member, ahead):
        self.store, self.now, self.beats = dist.HashStore(), 0.0, iter(range(0, 10**9, 10**4))
        self.holders, self.has_idle_member = [Holder(is_live), Holder(is_live)], has_idle_member
        self.holders[0].version = ahead
        self.members = [Member(self, rank) for rank in range(SIZE)]
        # For each call, what its members have returned. None stands for an error.
        self.results = {}
        # All that has been sent in each round of each call.
        self.rounds = {}

    @rule(leasts=st.lists(st.integers(0, 3), min_size=SIZE, max_size=SIZE))
    def all_idle_members_start(self, leasts):
        for member, least in zip(self.members, leasts):
            if member.caller is None:
                member.start(least)

    @rule(rank=RANKS, steps=st.integers(0, 8), has_time=st.booleans())
    def one_member_starts(self, rank, steps, has_time):
        member = self.members[rank]
        if member.caller is None:
            member.start(0)
            member.has_time = has_time
        for _ in range(steps):
            member.advance()

    @rule(rank=RANKS, rounds=st.integers(1, 4))
    def all_run_until_one_has_sent(self, rank, rounds):
        """That member then lags, while the others go on as far as they can."""
        laggard = self.members[rank]
        for _ in range(40):
            self.serve_pins()
            for member in self.members:
                is_lagging = member is laggard and member.caller and member.has_posted(rounds)
                if not is_lagging:
                    member.advance()

    @rule(rank=RANKS, part=st.sampled_from(["caller", "poller"]), steps=st.integers(1, 3))
    def one_thread_runs(self, rank, part, steps):
        for _ in range(steps):
            self.members[rank].advance(caller=part == "caller", poller=part == "poller")

    @rule(ranks=st.sets(RANKS, min_size=2), steps=st.integers(1, 12))
    def members_run(self, ranks, steps):
        for _ in range(steps):
            for rank in ranks:
                self.members[rank].advance()

    @rule(index=st.integers(0, 1), steps=st.integers(1, 3), pins_lapse=st.booleans())
    def a_holder_moves_on(self, index, steps, pins_lapse):
        if pins_lapse:
            self.holders[index].pins.clear()
        for _ in range(steps):
            self.holders[index].step()

    @rule(rank=RANKS, mishap=st.sampled_from(["dies", "times out", "is cut off", "new run"]))
    def a_mishap_comes(self, rank, mishap):
        member = self.members[rank]
        if mishap == "dies":
            member.holder.pins.pop(member, None)
            self.members[rank] = Member(self, rank)
        elif mishap == "times out":
            member.has_time = False
        elif mishap == "is cut off":
            self.now += SILENT_SECONDS + 1
        else:
            for holder in self.holders:
                holder.run_id, holder.version, holder.pins = holder.run_id + "a", 0, {}

    @invariant()
    def all_get_one_version_or_all_raise(self):
        for results in self.results.values():
            assert len(set(results)) == 1

    def teardown(self):
        """Whatever has happened, every call ends, and the group can then pull again."""
        if not hasattr(self, "members"):
            return
        self.run_until_idle(steps_until_timeout=60)
        # A member that has missed calls needs two failures in a row to find that out.
        for _ in range(4):
            for member in self.members:
                member.start(0)
            numbers = {member.verdicts.call for member in self.members}
            self.run_until_idle(steps_until_timeout=200 if len(numbers) == 1 else 5)
            self.all_get_one_version_or_all_raise()
            if len(numbers) == 1:
                assert self.results[numbers.pop()][0] is not None
                return
        raise AssertionError("The members stay out of step.")

    def serve_pins(self):
        for holder in self.holders:
            if any(pin > holder.version for pin in holder.pins.values()):
                holder.step()

    def run_until_idle(self, steps_until_timeout):
        for step in range(steps_until_timeout + 20):
            running = [member for member in self.members if member.caller is not None]
            if not running:
                return
            self.now += 0.1
            self.serve_pins()
            for member in running:
                member.has_time = member.has_time and step < steps_until_timeout
                member.advance()
        raise AssertionError("A member hangs.")


TestWorld = World.TestCase
TestWorld.settings = settings(max_examples=150, stateful_step_count=40)


@pytest.mark.slow
class TestAtLength(World.TestCase):
    settings = settings(max_examples=600, stateful_step_count=60)
