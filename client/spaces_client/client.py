"""One process's means of reading one space."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import TypeVar

from spaces_client.locate.channel import BootstrapAddress, Credentials
from spaces_client.locate.directory import RETRY_SECONDS, Directory
from spaces_client.locate.locator import Locator
from spaces_client.locate.peer import OwnRank
from spaces_client.read.engine import Engine
from spaces_client.routes.router import Router
from spaces_client.runtime.future import Transfer
from spaces_client.runtime.operation import Lifetime, Operation
from spaces_client.runtime.workers import Workers
from spaces_core import limits
from spaces_core.errors import LayoutError
from spaces_core.manifest import Roster, TensorInfo

Result = TypeVar("Result")


class Client:
    """A member has its `own` rank. An outside reader has the address that it came in by."""

    def __init__(
        self,
        roster: Roster,
        credentials: Credentials,
        routes: Collection[str],
        timeout: float,
        lease: float,
        own: OwnRank | None = None,
        bootstrap: BootstrapAddress | None = None,
    ) -> None:
        self.timeout = timeout
        self.rank = None if own is None else roster.rank
        self.lifetime = Lifetime()
        # Makes this rank's pieces follow tensors that were replaced. A save calls it first.
        self.refresh_own: Callable[[], None] = lambda: None
        self.directory = Directory(roster, credentials, own, bootstrap)
        self.locator = Locator(self.directory)
        self.router = Router(self.directory, routes)
        self.workers = Workers()
        spread = secrets.randbits(32) if self.rank is None else self.rank
        self.engine = Engine(self.directory, self.locator, self.router, self.workers, spread, lease)
        # It does not refer to the client, so that it can outlive it as its finaliser.
        self.close = partial(
            _close, self.lifetime, self.directory, self.workers, self.router, self.engine
        )

    def begin(self, timeout: float | None = None) -> Operation:
        return Operation(self.lifetime, self.timeout if timeout is None else timeout)

    def start(self, work: Callable[[Operation], Result], timeout: float | None) -> Transfer[Result]:
        """Run `work` in the background. Its time starts now."""
        op = self.begin(timeout)
        return Transfer(lambda: work(op), op, self.workers)

    def with_infos(
        self, names: Iterable[str], op: Operation, action: Callable[[list[TensorInfo]], Result]
    ) -> Result:
        """Act on cached shapes and dtypes, which costs no call, and again if they were stale."""
        names = list(names)
        infos = [self.locator.describe(name, op) for name in names]
        while True:
            try:
                return action(infos)
            except LayoutError:
                self.locator.confirm(names, op)
                stale, infos = infos, [self.locator.describe(n, op) for n in names]
                if infos == stale or not op.remaining():
                    raise

    def names(self, op: Operation) -> list[str]:
        self.locator.survey(op)
        return self.directory.names()


def _close(
    lifetime: Lifetime, directory: Directory, workers: Workers, router: Router, engine: Engine
) -> None:
    """End the reads that are still running, and wait until they have stopped writing."""
    lifetime.closed = True
    directory.wake()
    workers.close(RETRY_SECONDS)
    directory.close()
    workers.close(2 * limits.STALL_SECONDS)
    router.close()
    engine.plans.clear()
