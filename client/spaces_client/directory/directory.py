"""The cached manifests of a space's ranks, and the calls that keep them current."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from spaces_client.directory.channel import BootstrapAddress, Credentials, RankChannel
from spaces_client.directory.index import ManifestIndex
from spaces_client.directory.peer import OwnRank, Peer
from spaces_client.plan.sharding import Holders
from spaces_core.errors import PeerUnavailableError, SpacesError
from spaces_core.faults import fault_point
from spaces_core.geometry.arrays import Ints
from spaces_core.limits import INTERNAL_PREFIX, STALL_SECONDS
from spaces_core.manifest import Manifest, Roster
from spaces_core.net.network import host_id
from spaces_core.seqlock import State
from spaces_core.threads import workers
from spaces_core.threads.interrupts import retry_on_interrupt
from spaces_core.threads.operation import Operation
from spaces_core.threads.wakeups import Wakeups
from spaces_protos import spaces_pb2 as pb
from spaces_protos.codec import decode_manifest, decode_roster, encode_state

_log = logging.getLogger("spaces.client")

_WATCH_SECONDS = 10.0
# Pings find a dead rank much sooner. This only has to outlast the largest manifest.
_CALL_SECONDS = 120.0
# How often a rank that has failed is tried again while somebody waits.
RETRY_SECONDS = 0.1
_CHECK_SECONDS = 2.0


def _public(names: Iterable[str]) -> set[str]:
    return {name for name in names if not name.startswith(INTERNAL_PREFIX)}


class Directory:
    """The lock guards all fields and the peers. No call is made while it is held.

    An outside reader has a `bootstrap`: the address through which it finds a job that came back.
    """

    def __init__(
        self,
        roster: Roster,
        credentials: Credentials,
        own: OwnRank | None,
        bootstrap: BootstrapAddress | None,
    ) -> None:
        self._credentials, self._bootstrap = credentials, bootstrap
        self._lock, self._wakeups = threading.RLock(), Wakeups()
        self._rejoin_at = float("-inf")
        self._closed = self._half_applied = False
        self._check_at = 0.0
        self.bootstrap_error: SpacesError | None = None
        self.host = host_id()
        # They rise when any piece changes, when an entry comes or goes, and when a plan could
        # choose better.
        self.revision = self.layout = self.route_generation = 0
        self._enrol(roster)
        self.me = None if own is None else self.peers[roster.rank]
        if self.me is not None and own is not None:
            self.me.own = own
            own.subscribe(self.wake)

    @property
    def event_count(self) -> int:
        """Rises with every answer, failure and change."""
        return self._wakeups.count

    def _enrol(self, roster: Roster) -> None:
        self.roster = roster
        self._index = ManifestIndex()
        peers = []
        for member in roster.members:
            # The address that the user gave works, also where it is a tunnel or a mapped port.
            address = member.address
            if self._bootstrap is not None and member.rank == roster.rank:
                address = self._bootstrap.address
            peers.append(Peer(member, RankChannel(address, self._credentials, member.incarnation)))
        self.peers: list[Peer] = peers
        self.revision, self.layout = self.revision + 1, self.layout + 1
        self.route_generation += 1

    def holders(self, name: str) -> Holders:
        """The same object for as long as the name has the same entries."""
        if (holders := self._index.cached.get(name)) is not None:
            return holders
        with self._lock:
            return self._index.holders(name)

    def records(self, peer: Peer, entries: Ints) -> Ints | None:
        """The records that a peer's entries have now, or None if any of those is gone."""
        with self._lock:
            return self._index.records(peer.rank, entries) if self._is_enrolled(peer) else None

    def names(self) -> list[str]:
        """Of the ranks that answer."""
        with self._lock:
            live = [peer.rank for peer in self.peers if peer.last_error is None]
            if len(live) == len(self.peers):
                return sorted(self.known_names())
            return sorted(_public(set().union(*map(self._index.names, live))))

    def known_names(self) -> set[str]:
        """Of all ranks, as last heard."""
        with self._lock:
            return _public(self._index.names())

    def names_of(self, peer: Peer) -> list[str]:
        """Also the internal ones."""
        with self._lock:
            return self._index.names(peer.rank)

    def newest_under(self, peer: Peer, prefix: str) -> int | None:
        """The highest version among a peer's pieces whose names start so, if it has any."""
        with self._lock:
            pieces = self._index.pieces(peer.rank) if self._is_enrolled(peer) else ()
            found = (
                version if replica.geometry.frozen else peer.state.version
                for name, replica, version in pieces
                if name.startswith(prefix) and not name.startswith(INTERNAL_PREFIX)
            )
            return max(found, default=None)

    def sync_own(self) -> None:
        me = self.me
        if me is None or me.own is None or (me.own.state() == me.state and not self._half_applied):
            return
        with self._lock:
            try:
                self._apply_own(me, me.own)
            except BaseException:
                self._apply_own(me, me.own)
                raise

    def _apply_own(self, me: Peer, own: OwnRank) -> None:
        """It may run on the main thread. After an interrupt, it starts from nothing."""
        if self._half_applied:
            self._index.forget(me.rank)
            me.state = me.state._replace(manifest_version=0)
            self.layout += 1
        manifest = own.manifest(me.state.manifest_version)
        self._half_applied = True
        self._apply(me, manifest)
        self._half_applied = False

    def ask(self, peers: Iterable[Peer], since: float) -> None:
        """Have the peers' manifests fetched, by calls sent no earlier than `since`."""
        self.sync_own()
        for peer in peers:
            if peer.own is None and peer.asked < since:
                self._request(peer, 0.0)

    def check_on_failed(self) -> None:
        """Now and then ask after the peers that plans avoid, or they would be avoided for ever."""
        if (now := time.monotonic()) > self._check_at:
            self._check_at = now + _CHECK_SECONDS
            self.ask([peer for peer in self.peers if peer.last_error is not None], now)

    def refresh(self, peers: Iterable[Peer], op: Operation, seconds: float | None = None) -> bool:
        """Ask the peers afresh. False if some neither answered nor failed in time."""
        since, peers = time.monotonic(), list(peers)
        self.ask(peers, since)
        return self.wait_for(lambda: all(p.has_answered(since) for p in peers), op, seconds)

    def call_all(
        self, peers: list[Peer], method: str, request: object, op: Operation
    ) -> dict[Peer, Any]:
        """Make one call to each. Gives the replies, or the errors that came in their place."""
        answers: dict[Peer, Any] = {}

        def done(peer: Peer, outcome: object) -> None:
            answers[peer] = outcome
            self.wake()

        for peer in peers:
            peer.channel.send(method, request, _CALL_SECONDS, partial(done, peer))
        self.wait_for(lambda: len(answers) == len(peers), op)
        silence = PeerUnavailableError("it did not answer in time")
        return {peer: answers.get(peer, silence) for peer in peers}

    def call(self, peer: Peer, method: str, request: object, op: Operation) -> Any:
        """`call_all` for one peer, which raises the error."""
        if isinstance(reply := self.call_all([peer], method, request, op)[peer], SpacesError):
            raise type(reply)(str(reply))
        return reply

    def catch_up(self, peer: Peer, free_count: int, op: Operation) -> None:
        """Have a peer's manifest reach a free count that it was seen at. Threads share the call."""
        peer.read_news()
        if peer.state.free_count < free_count and peer.answered < (asked := peer.asked):
            self.wait_for(lambda: peer.has_answered(asked), op, op.stall_timeout)
        if peer.state.free_count < free_count:
            self.refresh([peer], op)

    def wait_for(
        self,
        ready: Callable[[], bool],
        op: Operation,
        seconds: float | None = None,
        watching: Iterable[Peer] = (),
    ) -> bool:
        """Wait until `ready`, at most `seconds`, and have the watched peers report any change."""
        until = op.deadline if seconds is None else min(op.deadline, time.monotonic() + seconds)
        watching = list(watching)
        with op.interrupted_by(self.wake):
            while True:
                event_count = self.event_count
                self.sync_own()
                op.check()
                if ready():
                    return True
                if (pause := until - time.monotonic()) <= 0:
                    return False
                self.watch(watching)
                if any(peer.last_error is not None for peer in watching):
                    pause = min(pause, RETRY_SECONDS)
                fault_point("directory.waiting")
                with workers.parked():
                    self._wakeups.wait(event_count, pause)

    def wake(self) -> None:
        self._wakeups.notify()

    def observe(self, peer: Peer, state: State) -> None:
        """Take in a state that came with a read or a pin. New pieces are fetched meanwhile."""
        if state.sequence > peer.state.sequence:
            with self._lock:
                peer.state = peer.state._replace(sequence=max(state.sequence, peer.state.sequence))
                self.wake()
        peer.newest_manifest = max(peer.newest_manifest, state.manifest_version)
        if state.manifest_version > peer.state.manifest_version and peer.asked <= peer.answered:
            self.ask([peer], time.monotonic())

    def report(self, peer: Peer, last_error: SpacesError | None) -> None:
        """Record how the last contact with a peer went."""
        with self._lock:
            if (peer.last_error is None) != (last_error is None):
                self.route_generation += 1
                _log.debug("Rank %d: %s", peer.rank, last_error or "answers again")
            peer.last_error = last_error and type(last_error)(str(last_error))
            self.wake()

    def routes_changed(self) -> None:
        with self._lock:
            self.route_generation += 1

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self.wake()
        for channel in (self._bootstrap, *(peer.channel for peer in self.peers)):
            if channel is not None:
                channel.close()

    def watch(self, peers: Iterable[Peer]) -> None:
        """Have the peers report their next change. It is cheap to repeat."""
        now = time.monotonic()
        for peer in peers:
            resting = peer.last_error is not None and now - peer.asked < RETRY_SECONDS
            if peer.own is None and peer.watched_until <= now and not resting:
                self._request(peer, _WATCH_SECONDS)

    def _request(self, peer: Peer, wait: float) -> None:
        sent = time.monotonic()
        # A first answer, or one that ends a failure, counts even if the state is as before.
        prompt = not wait or peer.last_error is not None or peer.answered < 0

        def done(outcome: pb.Manifest | SpacesError) -> None:
            error = outcome if isinstance(outcome, SpacesError) else None
            if not isinstance(outcome, SpacesError):
                self._apply(peer, decode_manifest(outcome))
            with self._lock:
                if wait:
                    peer.watched_until = sent
                peer.answered = max(peer.answered, sent)
                self.report(peer, error)
            if error is not None:
                self._rejoin()

        request = pb.ManifestRequest(
            known=encode_state(peer.state),
            wait_seconds=0 if prompt else wait,
            without_guards=peer.member.host != self.host,
        )
        asked = peer.asked
        try:
            with self._lock:
                if wait:
                    if peer.watched_until > sent:
                        return
                    peer.watched_until = sent + wait + STALL_SECONDS
                peer.asked = sent if prompt else peer.asked
            peer.channel.send("GetManifest", request, _CALL_SECONDS, done)
        except BaseException:
            # Its answer may never come, so nobody must wait for it instead of asking again.
            peer.asked, peer.watched_until = asked, sent
            raise

    def take_records(self, peer: Peer, changes: Manifest) -> None:
        """Apply changes unless entries come or go, which an interrupt could leave half done."""
        with self._lock:
            if self._index.keeps_entries(peer.rank, changes):
                retry_on_interrupt(lambda: self._apply(peer, changes._replace(access=peer.access)))

    def _is_enrolled(self, peer: Peer) -> bool:
        return self.peers[peer.rank : peer.rank + 1] == [peer]

    def _apply(self, peer: Peer, manifest: Manifest) -> None:
        """Answers may overlap and come in any order: each starts at a version already held."""
        with self._lock:
            if not self._is_enrolled(peer):
                return
            peer.access, state = manifest.access, peer.state
            if manifest.state.manifest_version > state.manifest_version:
                # First, so that a piece that is replaced never seems to be gone.
                peer.old_snapshots = manifest.old_snapshots
                self.layout += self._index.apply(peer.rank, manifest)
                self.revision += 1
                state, peer.numbering = manifest.state, manifest.numbering
            peer.state = state._replace(sequence=max(manifest.state.sequence, peer.state.sequence))
            self.wake()

    def _rejoin(self) -> None:
        """If another job has come up at the bootstrap address, forget the old one."""
        with self._lock:
            now = time.monotonic()
            if self._bootstrap is None or now < self._rejoin_at:
                return
            # A time and not a flag, in case an interrupt keeps the answer from coming.
            self._rejoin_at = now + STALL_SECONDS
        channel = self._bootstrap.channel()

        def done(outcome: pb.Roster | SpacesError) -> None:
            with self._lock:
                self._rejoin_at, old = now + RETRY_SECONDS / 2, self.peers
                if isinstance(outcome, SpacesError):
                    self.bootstrap_error = outcome
                    return
                self.bootstrap_error = None
                if outcome.id == self.roster.id or self._closed:
                    return
                self._credentials = channel.credentials
                self._enrol(decode_roster(outcome))
                self.wake()
            for peer in old:
                peer.channel.close()

        channel.send("Describe", pb.DescribeRequest(), _CALL_SECONDS, done)
