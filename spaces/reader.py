"""The read API, which ranks and outside processes share."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from functools import partial
from types import TracebackType
from typing import Literal, TypeVar

from spaces.adapters.hooks import Loading
from spaces.binding.matching import BindingCache
from spaces.group.default_group import group_of
from spaces.group.store import Group, GroupCall, in_group
from spaces.job import lifecycle
from spaces.job.connect import enter
from spaces.job.relay import check_relay_tls, open_relay
from spaces.pulling.pull import NameMap, Pull, Target, TargetItems
from spaces.pulling.report import PullReport
from spaces.pulling.waiting import await_version, wanted_versions
from spaces.sources.space import SpaceSource
from spaces_client import handles
from spaces_client.client import Client
from spaces_client.tensor import RemoteTensor
from spaces_core import settings
from spaces_core.arguments import expect
from spaces_core.limits import check_name
from spaces_core.net import network
from spaces_core.threads.future import SpacesFuture
from spaces_core.threads.interrupts import close_aside, retry_on_interrupt
from spaces_core.threads.operation import Operation, check_timeout

Self = TypeVar("Self", bound="Reader")


class Reader:
    """Reads a space. `connect` gives one to an outside process, and `Spaces` is one too.

    Every method may be called from any thread.
    """

    def __init__(self, client: Client, own_steps: object = None) -> None:
        self._client, self._own_steps = client, own_steps
        self._source, self._bindings = SpaceSource(client), BindingCache()
        # The run of the trainer that this reader's caller last heard of.
        self._known_run: str | None = None

    @property
    def world_size(self) -> int:
        return len(self._client.directory.peers)

    def get_tensor(self, name: str) -> RemoteTensor:
        """A view of a whole tensor. Returns at once, even if nobody has registered it yet."""
        self._client.lifetime.check()
        check_name(name)
        return RemoteTensor(self._client, name)

    def from_handle(self, handle: bytes) -> RemoteTensor:
        """The view whose `handle()` this is. It must have been made in this same space."""
        self._client.lifetime.check()
        name, view, follows = handles.decode(handle, self._client.directory.roster)
        return RemoteTensor(self._client, name, view, follows=follows)

    def names(self) -> list[str]:
        """The names of which any live rank holds a piece right now, sorted."""
        return self._client.names(self._client.begin())

    def pull(
        self,
        target: Target,
        prefix: str = "",
        mapping: NameMap | None = None,
        min_version: int | None = None,
        cast: bool = False,
        timeout: float | None = None,
        *,
        version: int | None = None,
        newer_than: PullReport | None = None,
        group: Group | Literal[False] | None = None,
        progress: Callable[[int, int], object] | None = None,
    ) -> PullReport:
        """Fill a state dict or a module in place, with one version of its tensors and values.

        Each of them comes from `prefix` plus its own name, unless `mapping`, a dict or a function,
        gives it a source's full name, a view, an `apply`, or None to skip it. `cast` converts
        dtypes as `Tensor.to` does. It waits for `min_version` or a later one, for exactly
        `version`, or else for one that is `newer_than` an earlier pull's. That report also says
        what the target holds, which is a delta's base. All members of `group` get the same version,
        or all raise. The ranks that share a sharded target are its group, unless `group` is False.
        `progress` is told the bytes so far, and their total.
        """

        def run(call: GroupCall | None) -> PullReport:
            op = self._client.begin(timeout)
            pull = Pull(self._client, self._bindings, items, prefix, mapping, cast, op)
            wanted = wanted_versions(min_version, version, newer_than)
            return self._load(partial(pull.run, op, wanted, newer_than, progress, call))

        items = TargetItems(target)
        return in_group(_group_for(items, group, version), run)

    def pull_async(
        self,
        target: Target,
        prefix: str = "",
        mapping: NameMap | None = None,
        min_version: int | None = None,
        cast: bool = False,
        timeout: float | None = None,
        *,
        version: int | None = None,
        newer_than: PullReport | None = None,
        group: Group | Literal[False] | None = None,
        progress: Callable[[int, int], object] | None = None,
    ) -> SpacesFuture[PullReport]:
        """Start `pull` in the background. Leave the target alone until it has ended."""

        def start(call: GroupCall | None) -> SpacesFuture[PullReport]:
            def run(op: Operation) -> PullReport:
                wanted = wanted_versions(min_version, version, newer_than)
                return self._load(partial(pull.run, op, wanted, newer_than, progress, call))

            pull = Pull(self._client, self._bindings, items, prefix, mapping, cast)
            future = self._client.start_read(run, timeout)
            if call is not None:
                future.add_done_callback(call.follow)
            return future

        items = TargetItems(target)
        return in_group(_group_for(items, group, version), start)

    def wait(
        self,
        prefix: str = "",
        newer_than: PullReport | None = None,
        timeout: float | None = None,
        *,
        min_version: int | None = None,
    ) -> int | None:
        """Wait until the tensors under `prefix` are there, at a version that `pull` would take.

        Gives their version, or None at the timeout. It moves no tensor and delays no update. If the
        trainer has restarted since this reader's last pull, the first wait gives the new run's
        version even if that is below `min_version`.
        """
        expect(prefix, str, "prefix")
        wanted = wanted_versions(min_version, newer_than=newer_than)
        op = self._client.begin(timeout)
        found = await_version(self._client, prefix, wanted, self._known_run, op)
        if found is None:
            return None
        self._known_run = found.run_id
        return found.version

    def stats(self) -> dict[str, dict[int, int]]:
        """The payload bytes that this process has read so far, as {route: {rank: bytes}}."""
        return self._client.engine.received()

    def close(self) -> None:
        """Leave the space. Reads that are still pending raise.

        A rank first serves until all ranks have closed or died, unless an exception is under way.
        """
        self._close(wait=not lifecycle.is_failure(sys.exc_info()[1]))

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._close(wait=not lifecycle.is_failure(error))

    def _load(self, run_pull: Callable[[Loading], PullReport]) -> PullReport:
        """Run a pull, as an update if its target is published, and remember the trainer's run."""
        with loading_from(self) as loading:
            report = run_pull(loading)
        self._known_run = report.run_id
        return report

    def _close(self, *, wait: bool) -> None:
        if not self._client.lifetime.inherited:
            retry_on_interrupt(lambda: close_aside(self._client.close))
            self._bindings = BindingCache()


def _group_for(
    items: TargetItems, group: Group | Literal[False] | None, version: int | None
) -> Group | None:
    if group is False:
        return None
    # Ranks that name their version agree already.
    if group is None and version is None:
        leaves, module = items.found
        return group_of(leaves.values(), module)
    return group


def loading_from(reader: Reader | None) -> Loading:
    return Loading(None if reader is None else reader._own_steps)  # noqa: SLF001


def source_of_reader(reader: Reader) -> SpaceSource:
    return reader._source  # noqa: SLF001


def client_of_reader(reader: Reader) -> Client:
    return reader._client  # noqa: SLF001


def connect(
    address: str,
    token: str | None = None,
    tls: network.TLS | None = None,
    routes: Iterable[str] | None = None,
    timeout: float = 60.0,
    *,
    relay: bool = False,
) -> Reader:
    """Read a space from outside its job, given the address of any one of its ranks.

    The token may be left out if the space made up its own, and is this user's on this host. Readers
    with `relay` pass what they pull on to each other, so that the ranks send it only once.
    """
    allowed, lease = settings.routes(routes, encrypted=tls is not None), settings.lease_seconds()
    timeout = check_timeout(timeout)
    expect(relay, bool, "relay")
    if relay:
        check_relay_tls(tls)
    roster, bootstrap = enter(address, token, tls, timeout)
    try:
        offers = open_relay(bootstrap, roster) if relay else None
    except BaseException:
        bootstrap.close()
        raise
    client = Client(
        roster, bootstrap.credentials, allowed, timeout, lease, bootstrap=bootstrap, relay=offers
    )
    lifecycle.connected(client)
    return Reader(client)
