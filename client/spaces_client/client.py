"""One process's means of reading one space, and the types that other packages need to use it."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from spaces_client.directory.bootstrap import BootstrapAddress
from spaces_client.directory.directory import RETRY_SECONDS, Directory
from spaces_client.directory.locator import Locator
from spaces_client.directory.peer import OwnRank, Peer
from spaces_client.plan.views import View
from spaces_client.read import targets as targets
from spaces_client.read.activity import IN_PIN_BLOCK as IN_PIN_BLOCK
from spaces_client.read.activity import WAITING as WAITING
from spaces_client.read.activity import computing as computing
from spaces_client.read.batch import ANY as ANY
from spaces_client.read.batch import Batch as Batch
from spaces_client.read.batch import Outcome as Outcome
from spaces_client.read.batch import VersionConstraint as VersionConstraint
from spaces_client.read.engine import Engine
from spaces_client.read.meter import Meter as Meter
from spaces_client.read.meter import Progress as Progress
from spaces_client.read.reports import Reports
from spaces_client.read.schedule import REUSABLE, PlanOptions
from spaces_client.read.turns import Turn as Turn
from spaces_client.read.version_pin import VersionPin as VersionPin
from spaces_client.read.version_pin import key_of as key_of
from spaces_client.readable import Readable as Readable
from spaces_client.readable import batch_of as batch_of
from spaces_client.routes.board import BoardReader as BoardReader
from spaces_client.routes.relay.node import RelayNode as RelayNode
from spaces_client.routes.router import Router
from spaces_core import limits
from spaces_core.errors import LayoutError
from spaces_core.host.values import unpack
from spaces_core.manifest import Roster, TensorInfo
from spaces_core.net.credentials import Credentials
from spaces_core.threads.operation import Lifetime, Operation
from spaces_core.threads.workers import Workers

Result = TypeVar("Result")


class Fetched(NamedTuple):
    version: int
    tensors: Sequence[torch.Tensor]


class Client(Readable):
    """Reads one space.

    A rank of the space passes its `own` store. An outside reader passes the `bootstrap` address by
    which it came in, and a `relay` if it hands what it pulls on to other readers.
    """

    def __init__(
        self,
        roster: Roster,
        credentials: Credentials,
        routes: Collection[str],
        timeout: float,
        pin_ttl: float,
        own: OwnRank | None = None,
        bootstrap: BootstrapAddress | None = None,
        relay: RelayNode | None = None,
    ) -> None:
        super().__init__(Lifetime(), timeout)
        self.rank = None if own is None else roster.rank
        self.directory = Directory(roster, credentials, own, bootstrap)
        self.locator = Locator(self.directory)
        self.relay = relay
        self.router = Router(self.directory, routes, relay)
        # Readers with different seeds choose different replicas, which spreads the load.
        seed = secrets.randbits(32) if self.rank is None else self.rank
        if relay is not None:
            # Relays must choose alike among replicas, or they would have nothing to share.
            seed = 0
        reports = Reports(self.directory, self.router, bootstrap, relay)
        self.activity = reports.activity
        self.engine = Engine(
            self.directory, self.locator, self.router, self.workers, seed, pin_ttl, reports
        )
        # This function has no reference to the client, so it can be the client's finaliser.
        self.close = partial(
            _close, self.lifetime, self.directory, self.workers, self.router, self.engine, relay
        )

    def fill(
        self,
        batch: Batch,
        op: Operation,
        wanted: VersionConstraint = ANY,
        meter: Meter | None = None,
        *,
        once: bool = False,
    ) -> Outcome:
        options = PlanOptions(once=True) if once else REUSABLE
        return self.engine.read(batch, op, wanted, options, meter)

    def decode(self, name: str, data: torch.Tensor) -> Any:
        return unpack(data, name)

    def as_client(self) -> Client:
        return self

    def board(self, peer: Peer) -> BoardReader | None:
        return self.router.board(peer)

    def read(
        self,
        views: Sequence[View],
        out: Sequence[torch.Tensor] | None = None,
        op: Operation | None = None,
        *,
        min_version: int = 0,
        cores: int = 0,
    ) -> Fetched:
        """Read views at one version, into new CPU tensors or into the library's own buffers.

        It is for reads that are not repeated, so the plan is not kept. `cores` limits its threads.
        """
        batch = batch_of(views, out)
        options = PlanOptions(once=True, cores=cores)
        outcome = self.engine.read(
            batch, op or self.begin(), VersionConstraint(min_version), options
        )
        return Fetched(outcome.version, batch.tensors)

    def with_infos(
        self, names: Iterable[str], op: Operation, action: Callable[[list[TensorInfo]], Result]
    ) -> Result:
        """The first try uses the cached shapes and dtypes, which costs no call to any rank."""
        names = list(names)
        infos = self.locator.describe_all(names, op)
        while True:
            try:
                return action(infos)
            except LayoutError:
                self.locator.confirm(names, op)
                stale, infos = infos, self.locator.describe_all(names, op)
                if infos == stale or not op.remaining():
                    raise


def _close(
    lifetime: Lifetime,
    directory: Directory,
    workers: Workers,
    router: Router,
    engine: Engine,
    relay: RelayNode | None,
) -> None:
    """End the reads that are still running, and wait until they have stopped writing."""
    lifetime.closed = True
    directory.wake()
    workers.close(RETRY_SECONDS)
    engine.reports.close()
    directory.close()
    workers.close(2 * limits.STALL_SECONDS)
    router.close()
    engine.plans.clear()
    if relay is not None:
        relay.close()
