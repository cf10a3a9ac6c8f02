"""One process's means of reading one space."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, TypeVar

import torch

from spaces_client.directory.channel import BootstrapAddress, Credentials
from spaces_client.directory.directory import RETRY_SECONDS, Directory
from spaces_client.directory.locator import Locator
from spaces_client.directory.peer import OwnRank
from spaces_client.plan.views import View
from spaces_client.read.engine import Batch, Engine
from spaces_client.read.hold import Hold, key_of
from spaces_client.read.meter import Meter, Progress
from spaces_client.read.rules import ANY, VersionConstraint
from spaces_client.read.schedule import PlanOptions
from spaces_client.routes.relay.buffer import RelayBuffers
from spaces_client.routes.router import Router
from spaces_core import limits
from spaces_core.device.devices import CallerStreams
from spaces_core.errors import LayoutError, VersionConflictError, VersionGoneError
from spaces_core.host.tensors import allocate, torch_dtype
from spaces_core.manifest import Roster, TensorInfo
from spaces_core.threads.future import SpacesFuture
from spaces_core.threads.operation import Lifetime, Operation
from spaces_core.threads.workers import Workers

Result = TypeVar("Result")


class Fetched(NamedTuple):
    version: int
    tensors: Sequence[torch.Tensor]


class Pinned(NamedTuple):
    """A version that is being held. `read(views, out=None)` is `Client.read` at that version."""

    version: int
    read: Callable[..., Fetched]


def _batch(views: Sequence[View], out: Sequence[torch.Tensor] | None) -> Batch:
    if out is None:
        out = [allocate(view.shape, torch_dtype(view.dtype)) for view in views]
    return Batch(views, out, new=True)


class Client:
    """A member has its `own` rank. An outside reader has the address that it came in by, and
    `offers` if it is a relay.
    """

    def __init__(
        self,
        roster: Roster,
        credentials: Credentials,
        routes: Collection[str],
        timeout: float,
        lease: float,
        own: OwnRank | None = None,
        bootstrap: BootstrapAddress | None = None,
        offers: RelayBuffers | None = None,
    ) -> None:
        self.timeout = timeout
        self.rank = None if own is None else roster.rank
        self.lifetime = Lifetime()
        # Makes this rank's pieces follow tensors that were replaced. A save calls it first.
        self.refresh_own: Callable[[], None] = lambda: None
        self.directory = Directory(roster, credentials, own, bootstrap)
        self.locator = Locator(self.directory)
        self.offers, self.router = offers, Router(self.directory, routes, offers)
        self.workers = Workers()
        spread = secrets.randbits(32) if self.rank is None else self.rank
        if offers is not None:
            # Relays must choose alike among replicas, or they would have nothing to share.
            spread = 0
        self.engine = Engine(self.directory, self.locator, self.router, self.workers, spread, lease)
        # It does not refer to the client, so that it can outlive it as its finaliser.
        self.close = partial(
            _close, self.lifetime, self.directory, self.workers, self.router, self.engine, offers
        )

    def begin(
        self, timeout: float | None = None, guard: Callable[[], None] | None = None
    ) -> Operation:
        if timeout is None:
            return Operation(self.lifetime, self.timeout, guard, sliding=True)
        return Operation(self.lifetime, timeout, guard)

    def start(
        self, work: Callable[[Operation], Result], timeout: float | None
    ) -> SpacesFuture[Result]:
        """Run `work` in the background. Its time starts now."""
        op = self.begin(timeout)
        future: SpacesFuture[Result] = SpacesFuture(op.cancel)
        try:
            self.workers.submit(lambda: future.fulfil(lambda: work(op)))
        except BaseException:
            future.cancel()
            raise
        return future

    def start_read(
        self, read: Callable[[Operation], Result], timeout: float | None
    ) -> SpacesFuture[Result]:
        """`start`, for a read that must follow what this thread has queued on its GPUs."""
        streams = CallerStreams()

        def work(op: Operation) -> Result:
            streams.adopt()
            op.events = streams.events
            return read(op)

        return self.start(work, timeout)

    def read(
        self,
        views: Sequence[View],
        out: Sequence[torch.Tensor] | None = None,
        op: Operation | None = None,
        *,
        min_version: int = 0,
        cores: int = 0,
        progress: Progress | None = None,
    ) -> Fetched:
        """Read views at one version, into new CPU tensors or into the library's own buffers.

        It is for reads that are not repeated, so the plan is not kept. `cores` limits its threads.
        """
        batch = _batch(views, out)
        options = PlanOptions(once=True, cores=cores)
        meter = progress and Meter(progress)
        outcome = self.engine.read(
            batch, op or self.begin(), VersionConstraint(min_version), options, meter
        )
        return Fetched(outcome.version, batch.tensors)

    @contextmanager
    def pin(
        self,
        views: Sequence[View],
        timeout: float | None = None,
        guard: Callable[[], None] | None = None,
    ) -> Iterator[Pinned]:
        """Hold the views at one version, to read them in blocks.

        `timeout` bounds each wait. `guard` may end the wait for that version by raising.
        """
        op = self.begin(timeout, guard)
        hold = Hold(self.engine, key_of(views), op, ANY)

        def read(views: Sequence[View], out: Sequence[torch.Tensor] | None = None) -> Fetched:
            batch = _batch(views, out)
            try:
                if any(view.numel for view in views):
                    hold.read(batch, self.begin(timeout))
            except VersionGoneError:
                raise VersionConflictError(
                    f"Version {version} was being read, but its holders have moved on: the reader "
                    "paused for longer than its lease, or slower ones kept an older snapshot. Try "
                    "again, or raise SPACES_LEASE."
                ) from None
            return Fetched(version, batch.tensors)

        try:
            self.locator.survey(op)
            version, op.guard = hold.settle().version, None
            yield Pinned(version, read)
            hold.pins.release()
        except BaseException:
            hold.pins.release()
            raise

    def with_infos(
        self, names: Iterable[str], op: Operation, action: Callable[[list[TensorInfo]], Result]
    ) -> Result:
        """Act on cached shapes and dtypes, which costs no call, and again if they were stale."""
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

    def names(self, op: Operation) -> list[str]:
        self.locator.survey(op)
        return self.directory.names()


def _close(
    lifetime: Lifetime,
    directory: Directory,
    workers: Workers,
    router: Router,
    engine: Engine,
    offers: RelayBuffers | None,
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
    if offers is not None:
        offers.close()
