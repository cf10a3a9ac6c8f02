"""Rank: the parts of one rank of a space, as the rest of the library uses them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path

from spaces.launch import lifecycle
from spaces.launch.job import Job
from spaces.membership import discovery
from spaces.membership.join import Listening, start_rank
from spaces.membership.leave import await_peers
from spaces.publish.mailbox import CallLog
from spaces.publish.publisher import Publisher
from spaces.publish.updates import Updates
from spaces_client.client import Client
from spaces_client.locate.channel import Credentials
from spaces_client.plan.views import View
from spaces_client.runtime.operation import Operation
from spaces_core.system import libc, network, settings
from spaces_protos import spaces_pb2 as pb
from spaces_server.store.store import RankStore

_ranks: dict[Client, Rank] = {}


class Rank:
    """A store, the server that hands it out, and the client that reads the space.

    `Spaces` wraps one. The lock is held while it closes.
    """

    def __init__(self, name: str, job: Job, wanted: Listening, timeout: float) -> None:
        lease = settings.lease_seconds()
        if settings.flag("ALLOW_PTRACE"):
            libc.allow_any_reader()
        network.prepare_grpc()
        self.store = RankStore(job.rank)
        self.publisher = Publisher(self.store.table, self.store.updating_here)
        self.updates = Updates(self.store.versions, self.publisher, job.world_size)
        # Called with `wait` while the rank still serves.
        self.before_close: list[Callable[[bool], object]] = []
        # Called when the rank closes, and in a forked child.
        self.on_close: list[Callable[[], object]] = [self.updates.close]
        self._closing = threading.Lock()
        self._listing: Path | None = None
        self.server, self.roster, self.token = start_rank(job, name, self.store, wanted, timeout)
        self.address = self.roster.members[job.rank].address
        credentials = Credentials(self.token, wanted.tls)
        self.client = Client(self.roster, credentials, wanted.routes, timeout, lease, self.store)
        self.client.refresh_own = self.publisher.refresh
        _ranks[self.client] = self
        self.server.join(self.roster, self._answer_locality)

    def list_on_host(self, *, with_token: bool) -> None:
        """Let the user's tools on this host find the rank."""
        roster, token = self.roster, self.token if with_token else None
        self._listing = discovery.announce(roster.name, roster.id, roster.rank, self.address, token)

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
        self.server.abandon()
        for callback in self.on_close:
            callback()

    def close(self, *, wait: bool) -> None:
        """With `wait`, serve on until the other ranks are closing too."""
        client = self.client
        if client.lifetime.inherited:
            return
        with self._closing:
            if client.lifetime.closed:
                return
            try:
                for finish in self.before_close:
                    finish(wait)
                self.announce_closing()
                if wait:
                    await_peers(
                        self.server, client.directory.peers, self.store.rank, client.timeout
                    )
            finally:
                if self._listing is not None:
                    self._listing.unlink(missing_ok=True)
                client.close()
                del _ranks[client]
                lifecycle.closed(self)
                self.server.stop()
                for callback in self.on_close:
                    callback()
                self.publisher.close()
                self.store.close()
                client.directory.sync_own()

    def _answer_locality(
        self, name: str, slices: Sequence[slice], seconds: float | None
    ) -> Future[pb.LocalityReply]:
        client = self.client

        def answer(op: Operation) -> pb.LocalityReply:
            live = client.locator.survey(op)
            view = View.whole(client.locator.describe(name, op, wait=False))
            view = view.subscript(tuple(slices))
            shares = client.locator.shares(view, live, op)
            return pb.LocalityReply(shares=shares, shape=view.shape, dtype=view.dtype)

        # Half the caller's time leaves room to answer without the ranks that stay silent.
        return client.start(answer, min(client.timeout, (seconds or client.timeout) / 2))
