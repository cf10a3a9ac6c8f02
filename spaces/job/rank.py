"""`Rank`: the parts behind a `Spaces`, for the rest of the library."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from spaces.job import discovery, lifecycle
from spaces.job.exits import ExitWatch
from spaces.job.identity import JobIdentity
from spaces.job.join import Listening, start_rank
from spaces.publish.mailbox import CallLog
from spaces.publish.publisher import Publisher
from spaces.publish.steps import Steps
from spaces.publish.updates import Updates
from spaces_client.client import Client
from spaces_client.lookup import RETRY_SECONDS
from spaces_client.plan.views import View
from spaces_core import settings
from spaces_core.errors import PeerUnavailableError, SpacesError, WrongPeerError
from spaces_core.host import libc
from spaces_core.net import network
from spaces_core.net.credentials import Credentials
from spaces_core.threads.interrupts import close_aside, with_cleanup
from spaces_core.threads.operation import Operation
from spaces_core.wording import abbreviate
from spaces_protos import spaces_pb2 as pb
from spaces_server.server import Server
from spaces_server.store.store import RankStore

_log = logging.getLogger("spaces")

_ranks: dict[Client, Rank] = {}


class Rank:
    """One rank's store, the server that hands out its pieces, and the client that reads the space.

    `_closing` lets one call of `close` in at a time. `_releasing` does the same for the threads on
    which those calls release the rank's resources.
    """

    def __init__(
        self,
        name: str,
        job: JobIdentity,
        wanted: Listening,
        timeout: float,
        version: int = 0,
        max_hold: float = math.inf,
        *,
        has_followers: bool = False,
    ) -> None:
        """Only a rank that `has_followers` watches how the program ends, and tells them of it."""
        pin_ttl = settings.pin_ttl()
        if settings.flag("ALLOW_PTRACE"):
            libc.allow_any_reader()
        network.prepare_grpc()
        self.store = RankStore(job.rank, version, max_hold)
        self.publisher = Publisher(self.store.table, self.store.updating_here)
        self.updates = Updates(self.store.versions, self.publisher, job.world_size)
        self.steps = Steps(self.updates, self.publisher)
        # Called with `close`'s `wait` argument, while the rank still serves.
        self.before_close: list[Callable[[bool], object]] = []
        # Called when the rank closes, and in a forked child. An interrupted close calls them again.
        self.on_close: list[Callable[[], object]] = [self.steps.close, self.updates.close]
        # The training loops that have begun and not ended. A close during one is a crash.
        self.unfinished: set[object] = set()
        self._exits = ExitWatch() if has_followers else None
        self._closing, self._releasing = threading.RLock(), threading.Lock()
        self._inside_close = False
        self._listing: Path | None = None
        self.server = Server(self.store)
        try:
            self.roster, self.token = start_rank(job, name, self.server, wanted, timeout)
            self.address = self.roster.members[job.rank].address
            credentials = Credentials(self.token, wanted.tls)
            client = Client(self.roster, credentials, wanted.routes, timeout, pin_ttl, self.store)
            self.server.join(self.roster, self._answer_locality)
        except BaseException:
            self.server.stop()
            raise
        self.client, _ranks[client] = client, self

    def list_on_host(self, *, with_token: bool) -> None:
        """Let the user's tools on this host find the rank."""
        roster, token = self.roster, self.token if with_token else None
        is_everywhere = self.server.host in ("0.0.0.0", "::")
        self._listing = discovery.announce(
            roster.name,
            roster.id,
            roster.rank,
            self.address,
            token,
            loopback_port=self.server.port if is_everywhere else None,
        )

    @staticmethod
    def of(client: Client) -> Rank:
        """The open rank whose client this is."""
        client.lifetime.check()
        return _ranks[client]

    def call_log(self, topic: str) -> CallLog:
        return CallLog(topic, self.client, self.store.table)

    def announce_closing(self) -> None:
        self.server.announce_closing()

    def abandon(self) -> None:
        """In a forked child: let go of the parent's ports and hooks."""
        self.server.abandon()
        for callback in self.on_close:
            callback()

    def close(self, *, wait: bool) -> None:
        """Release everything.

        With `wait`, first keep serving until the other ranks are closing too, and the followers
        have taken the last version.
        """
        if self.client.lifetime.inherited:
            return
        with self._closing:
            # A signal handler that interrupts a `close` leaves the work to that call.
            if self._inside_close or self.client.lifetime.closed:
                return
            try:
                self._inside_close = True
                with_cleanup(partial(self._finish, wait), partial(close_aside, self._release))
            finally:
                self._inside_close = False

    def refresh_for_save(self) -> None:
        """Publish the steps so far and the present values of buffers, for a save of this space."""
        self.steps.end_round()
        self.publisher.refresh_with_buffers()

    def _finish(self, wait: bool) -> None:
        for finish in self.before_close:
            finish(wait)
        has_finished = wait and self._announce_finish()
        self.announce_closing()
        # The followers' time starts when the last rank closes, as only then do they know the end.
        if wait and self._await_peers() and has_finished:
            self._await_followers()

    def _announce_finish(self) -> bool:
        """Tell the followers that the last version is out, unless the job was cut short."""
        if self._exits is None:
            return False
        self.steps.end_round()
        has_failed_update = self.store.table.rules.writing
        if has_failed_update or self.unfinished or self._exits.is_cut_short():
            return False
        self.server.followers.finish()
        return True

    def _await_followers(self) -> None:
        timeout = self.client.timeout
        if late := self.server.followers.await_gone(timeout):
            message = "Rank %d stops serving after waiting %g s for its followers: %s."
            _log.warning(message, self.store.rank, timeout, abbreviate(late))

    def _await_peers(self) -> bool:
        """Keep serving until every other rank, which may still read, is closing or gone.

        Gives False if the time has run out first.
        """
        peers, rank, timeout = self.client.directory.peers, self.store.rank, self.client.timeout
        deadline = time.monotonic() + timeout
        for peer in peers[rank + 1 :] + peers[:rank]:
            while not self.server.has_heard_leave(peer.rank):
                remaining = deadline - time.monotonic()
                if remaining <= 0:
                    message = "Rank %d stops serving after waiting %g s for rank %d to close."
                    _log.warning(message, rank, timeout, peer.rank)
                    return False
                try:
                    peer.channel.call("Leave", pb.LeaveRequest(rank=rank), remaining)
                    break
                except WrongPeerError:
                    # A closed or reused port shows that the rank is gone.
                    break
                except PeerUnavailableError:
                    # A silent rank may only be paused.
                    time.sleep(RETRY_SECONDS)
                except SpacesError:
                    break
        return True

    def _release(self) -> None:
        with self._releasing:
            if self._listing is not None:
                self._listing.unlink(missing_ok=True)
            self.client.close()
            _ranks.pop(self.client, None)
            lifecycle.closed(self)
            self.server.stop()
            for callback in self.on_close:
                callback()
            self.publisher.close()
            self.store.close()
            self.client.directory.sync_own()

    def _answer_locality(
        self, name: str, slices: Sequence[slice], seconds: float | None
    ) -> Future[pb.LocalityReply]:
        """Answer a `GetLocality` call: which share of a range each rank holds."""
        client = self.client

        def answer(op: Operation) -> pb.LocalityReply:
            live = client.locator.survey(op)
            view = View.whole(client.locator.describe(name, op, wait=False))
            view = view.subscript(tuple(slices))
            shares = client.locator.shares(view, live, op)
            return pb.LocalityReply(shares=shares, shape=view.shape, dtype=view.dtype)

        # Using half the caller's time leaves room to answer without the ranks that stay silent.
        return client.start(answer, min(client.timeout, (seconds or client.timeout) / 2))
