"""The cached manifests of a space's ranks, and the calls that keep them current."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from spaces_client.directory.bootstrap import BootstrapAddress
from spaces_client.directory.channel import RankChannel
from spaces_client.directory.index import ManifestIndex
from spaces_client.directory.peer import OwnRank, Peer
from spaces_client.plan.sharding import Holders
from spaces_core.documents import malformed
from spaces_core.errors import LimitError, PeerUnavailableError, ProtocolError, SpacesError
from spaces_core.faults import fault_point
from spaces_core.geometry.arrays import Ints
from spaces_core.limits import STALL_SECONDS
from spaces_core.manifest import Manifest, Roster
from spaces_core.net.credentials import Credentials
from spaces_core.net.network import host_id
from spaces_core.seqlock import State
from spaces_core.threads import workers
from spaces_core.threads.haste import Haste
from spaces_core.threads.interrupts import retry_on_interrupt
from spaces_core.threads.operation import Operation
from spaces_core.threads.wakeups import Wakeups
from spaces_protos import spaces_pb2 as pb
from spaces_protos.codec import decode_manifest, decode_roster, encode_state

_log = logging.getLogger("spaces.client")

_WATCH_SECONDS = 10.0
# Pings find a dead rank much sooner, so this timeout only has to outlast the largest manifest.
_CALL_SECONDS = 120.0
# How often a rank that has failed is tried again while somebody waits.
RETRY_SECONDS = 0.1
_CHECK_SECONDS = 2.0


class Directory:
    """What one reader knows of a space. The lock guards all fields and the peers.

    No call is made while the lock is held. A member of the space has its `own` rank. An outside
    reader has a `bootstrap` address, through which it finds a job that has restarted.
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
        # Rises when any piece's address or version changes.
        self.revision = 0
        # Rises when a layout id comes or goes.
        self.layout = 0
        # Rises when a rank or a route fails or recovers, so that a plan could choose better.
        self.route_generation = 0
        self._enrol(roster)
        self.me: Peer | None = None
        if own is not None:
            self.me = self.peers[roster.rank]
            self.me.own = own
            own.subscribe(self.wake)

    @property
    def event_count(self) -> int:
        """Rises with every answer, failure and change."""
        return self._wakeups.count

    def _enrol(self, roster: Roster) -> None:
        """Forget all that is known, and start with the ranks of this roster."""
        self.roster = roster
        self._index = ManifestIndex()
        peers = []
        for member in roster.members:
            # The address that the user gave is known to work, even if it is a tunnel or a mapped
            # port.
            address = member.address
            if self._bootstrap is not None and member.rank == roster.rank:
                address = self._bootstrap.address
            channel = RankChannel(address, self._credentials, member.incarnation, member.encrypted)
            peers.append(Peer(member, channel))
        self.peers: list[Peer] = peers
        self.revision, self.layout = self.revision + 1, self.layout + 1
        self.route_generation += 1

    def holders(self, name: str) -> Holders:
        """Who holds a name. It is the same object for as long as the name's layout ids stay."""
        if (holders := self._index.cached.get(name)) is not None:
            return holders
        with self._lock:
            return self._index.holders(name)

    def records(self, peer: Peer, layout_ids: Ints) -> Ints | None:
        """The records that a peer has now for these layout ids, or None if any of them is gone."""
        with self._lock:
            return self._index.records(peer.rank, layout_ids) if self._is_enrolled(peer) else None

    def names(self, prefix: str = "") -> list[str]:
        """The public names under a prefix that a rank which answers has, in order."""
        with self._lock:
            names = self._index.public_names(prefix)
            live = {peer.rank for peer in self.peers if peer.last_error is None}
            if len(live) == len(self.peers):
                return names
            return [n for n in names if not live.isdisjoint(self.holders(n).sharding.ranks)]

    def known_names(self, prefix: str = "") -> list[str]:
        """The public names under a prefix that any rank had when it last answered, in order."""
        with self._lock:
            return self._index.public_names(prefix)

    def names_of(self, peer: Peer) -> list[str]:
        """The names of one peer's pieces, including the library's internal names."""
        with self._lock:
            return self._index.names(peer.rank)

    def is_current(self) -> bool:
        """Whether every rank is seen to hold what it is known to hold. It makes no call.

        Only a rank whose memory this process can read shows that.
        """
        self.sync_own()
        for peer in self.peers:
            if peer.own is None:
                peer.read_news()
                now = None if peer.last_error else peer.peek_state()
                if now is None or now.manifest_version != peer.state.manifest_version:
                    return False
        return True

    def sync_own(self) -> None:
        """Take in the changes to this process's own rank, if it has one."""
        me = self.me
        if me is None or me.own is None or (me.own.state() == me.state and not self._half_applied):
            return
        with self._lock:
            retry_on_interrupt(partial(self._apply_own, me, me.own))

    def _apply_own(self, me: Peer, own: OwnRank) -> None:
        """This may run on the main thread, so after an interrupt it starts from nothing."""
        if self._half_applied:
            self._index.forget(me.rank)
            me.state = me.state._replace(manifest_version=0)
            self.layout += 1
        manifest = own.manifest(me.state.manifest_version)
        self._half_applied = True
        self._apply(me, manifest)
        self._half_applied = False

    def ask(self, peers: Iterable[Peer], since: float) -> None:
        """Start to fetch the peers' manifests, unless a call was sent at `since` or later."""
        self.sync_own()
        for peer in peers:
            if peer.own is None and peer.asked < since:
                self._request(peer, 0.0)

    def check_on_failed(self) -> None:
        """Now and then, ask the peers that have failed, or plans would avoid them for ever."""
        if (now := time.monotonic()) > self._check_at:
            self._check_at = now + _CHECK_SECONDS
            self.ask([peer for peer in self.peers if peer.last_error is not None], now)

    def refresh(self, peers: Iterable[Peer], op: Operation, seconds: float | None = None) -> bool:
        """Fetch the peers' manifests. Gives False if one neither answered nor failed in time."""
        since, peers = time.monotonic(), list(peers)
        with Haste():
            self.ask(peers, since)
            return self.wait_for(lambda: all(p.has_answered(since) for p in peers), op, seconds)

    def gather(
        self, peers: list[Peer], send: Callable[[Peer, Callable[[Any], None]], None], op: Operation
    ) -> dict[Peer, Any]:
        """Call `send` with each peer and a function that takes its answer, and await the answers.

        A peer that does not answer in time gets an error in place of its answer.
        """
        answers: dict[Peer, Any] = {}

        def done(peer: Peer, answer: object) -> None:
            answers[peer] = answer
            self.wake()

        with Haste():
            for peer in peers:
                send(peer, partial(done, peer))
            self.wait_for(lambda: len(answers) == len(peers), op)
        silence = PeerUnavailableError("it did not answer in time")
        return {peer: answers.get(peer, silence) for peer in peers}

    def call_all(
        self, peers: list[Peer], method: str, request: object, op: Operation
    ) -> dict[Peer, Any]:
        """Make the same call to each peer. Gives the replies, or the errors in their place."""
        return self.gather(
            peers, lambda peer, done: peer.channel.send(method, request, _CALL_SECONDS, done), op
        )

    def call(self, peer: Peer, method: str, request: object, op: Operation) -> Any:
        """Make a call to one peer, and give its reply or raise its error."""
        reply = self.call_all([peer], method, request, op)[peer]
        if isinstance(reply, SpacesError):
            raise type(reply)(str(reply))
        return reply

    def catch_up(self, peer: Peer, free_count: int, op: Operation) -> None:
        """Bring a peer's manifest up to a free count that the peer was seen at.

        If another thread's call is already under way, this waits for that call first.
        """
        peer.read_news()
        asked = peer.asked
        if peer.state.free_count < free_count and peer.answered < asked:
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
        """Wait until `ready`, and give False if `seconds` or the operation's time run out first.

        Meanwhile, the peers in `watching` report any change.
        """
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
        """Take in a state that came with a read or a pin, and start to fetch any newer manifest."""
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
        """Start a GetManifest call, which waits up to `wait` seconds for a change."""
        sent = time.monotonic()
        # A peer's first answer, or one that ends a failure, is news even if its state is as before.
        at_once = not wait or peer.last_error is not None or peer.answered < 0

        def done(outcome: pb.Manifest | SpacesError) -> None:
            error = outcome if isinstance(outcome, SpacesError) else self._take_in(peer, outcome)
            with self._lock:
                if wait:
                    peer.watched_until = sent
                peer.answered = max(peer.answered, sent)
                self.report(peer, error)
            if error is not None:
                self._rejoin()

        request = pb.ManifestRequest(
            known=encode_state(peer.state),
            wait_seconds=0 if at_once else wait,
            without_guards=peer.member.host != self.host,
        )
        asked = peer.asked
        try:
            with self._lock:
                if wait:
                    if peer.watched_until > sent:
                        return
                    peer.watched_until = sent + wait + STALL_SECONDS
                peer.asked = sent if at_once else peer.asked
            peer.channel.send("GetManifest", request, _CALL_SECONDS, done)
        except BaseException:
            # This call's answer may never come, so nobody must wait for it in place of asking
            # again.
            peer.asked, peer.watched_until = asked, sent
            raise

    def _take_in(self, peer: Peer, message: pb.Manifest) -> SpacesError | None:
        """Apply a peer's answer, or change nothing and give the reason."""
        try:
            if message.HasField("guards") != (peer.member.host == self.host):
                raise malformed("A manifest", "it does not have the tables that were asked for")
            self._apply(peer, decode_manifest(message))
        except (ProtocolError, LimitError) as error:
            return type(error)(
                f"Rank {peer.rank} at {peer.channel.address} cannot be read. {error}"
            )
        return None

    def take_records(self, peer: Peer, changes: Manifest) -> None:
        """Apply changes from a peer's board, unless layout ids come or go in them.

        An interrupt could leave such a change half done, so it is left to a call.
        """
        with self._lock:
            if self._index.keeps_layout_ids(peer.rank, changes):
                retry_on_interrupt(lambda: self._apply(peer, changes._replace(access=peer.access)))

    def _is_enrolled(self, peer: Peer) -> bool:
        """Whether the peer is a rank of the current job, and not of one before a restart."""
        return self.peers[peer.rank : peer.rank + 1] == [peer]

    def _apply(self, peer: Peer, manifest: Manifest) -> None:
        """Take in a manifest.

        Answers may overlap and come in any order, since each starts at a version that is already
        known.
        """
        with self._lock:
            if not self._is_enrolled(peer):
                return
            peer.access, state = manifest.access, peer.state
            if manifest.state.manifest_version > state.manifest_version:
                if peer.own is None:
                    self._index.check(peer.rank, manifest)
                # The old snapshots come first, so that a piece that is replaced never seems to be
                # gone.
                peer.old_snapshots = manifest.old_snapshots
                self.layout += self._index.apply(peer.rank, manifest)
                self.revision += 1
                state, peer.numbering = manifest.state, manifest.numbering
            peer.state = state._replace(sequence=max(manifest.state.sequence, peer.state.sequence))
            self.wake()

    def _rejoin(self) -> None:
        """If another job has come up at the bootstrap address, forget the old one."""
        bootstrap, now = self._bootstrap, time.monotonic()
        with self._lock:
            if bootstrap is None or now < self._rejoin_at:
                return
            # This is a time and not a flag, in case an interrupt keeps the answer from coming.
            self._rejoin_at = now + STALL_SECONDS

        def done(reply: pb.Roster | SpacesError) -> None:
            try:
                outcome = reply if isinstance(reply, SpacesError) else decode_roster(reply)
            except SpacesError as error:
                outcome = error
            with self._lock:
                self._rejoin_at, old = now + RETRY_SECONDS / 2, self.peers
                if isinstance(outcome, SpacesError):
                    self.bootstrap_error = outcome
                    return
                self.bootstrap_error = None
                if outcome.id == self.roster.id or self._closed:
                    return
                self._credentials = bootstrap.credentials
                self._enrol(outcome)
                self.wake()
            for peer in old:
                peer.channel.close()

        bootstrap.send("Describe", pb.DescribeRequest(), _CALL_SECONDS, done)
