"""The read API, which ranks and outside processes share."""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from types import TracebackType
from typing import Literal, TypeVar

from spaces.adapters.hooks import Loading
from spaces.binding.cache import BindingCache
from spaces.binding.mapping import NameMap, names_in
from spaces.group.agreement import Agreement, in_group
from spaces.group.spec import GroupSpec
from spaces.job import lifecycle
from spaces.job.connect import enter
from spaces.job.relay import check_relay_tls, open_relay
from spaces.pulling.following import Follower, pulls_of
from spaces.pulling.pinned import Pinned, group_for, handed_out, pin_listed, views_to_pin
from spaces.pulling.pull import Pull
from spaces.pulling.report import PullReport
from spaces.pulling.target import Target, TargetItems
from spaces.pulling.verification import verify
from spaces.pulling.waiting import await_version, wanted_versions
from spaces.sources.space import SpacePin, SpaceSource
from spaces_client import handles
from spaces_client.client import WAITING, Client
from spaces_client.tensor import RemoteTensor
from spaces_core import settings
from spaces_core.arguments import expect
from spaces_core.errors import SpacesError, VersionConflictError
from spaces_core.limits import check_name
from spaces_core.net.credentials import check_routes, tls_setting
from spaces_core.net.own_certificates import TLS
from spaces_core.threads.future import SpacesFuture
from spaces_core.threads.haste import Haste
from spaces_core.threads.interrupts import close_aside, retry_on_interrupt
from spaces_core.threads.operation import Operation, check_timeout

Self = TypeVar("Self", bound="Reader")
Result = TypeVar("Result")


class Reader:
    """Reads a space. `connect` gives one to an outside process, and every `Spaces` is one too.

    Any thread may call any method. A call involves no other reader, unless it is given a group.
    """

    def __init__(self, client: Client, own_steps: object = None) -> None:
        self._client, self._own_steps = client, own_steps
        self._source, self._bindings = SpaceSource(client), BindingCache()
        # The trainer's run that the last pull, pin or wait has told the caller of.
        self._known_run: str | None = None
        self._pins: set[SpacePin] = set()

    @property
    def world_size(self) -> int:
        """The number of ranks in the space. An outside reader is not one of them."""
        return len(self._client.directory.peers)

    def get_tensor(self, name: str) -> RemoteTensor:
        """A view of the whole tensor or plain value that is published under `name`.

        It returns at once, even if nobody has registered the name yet. The view holds no data, so
        each read of it gives the values of that moment.
        """
        self._client.lifetime.check()
        check_name(name)
        return RemoteTensor(self._client, name)

    def from_handle(self, handle: bytes) -> RemoteTensor:
        """Rebuild a view from the bytes that its `handle()` gave, in any process of this space."""
        self._client.lifetime.check()
        name, view, follows = handles.decode(handle, self._client.directory.roster)
        return RemoteTensor(self._client, name, view, follows=follows)

    def names(self) -> list[str]:
        """Ask all ranks, and list the names of which a rank that answers holds a piece, sorted."""
        return self._source.catalog().names()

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
        group: GroupSpec | Literal[False] | None = None,
        progress: Callable[[int, int], object] | None = None,
    ) -> PullReport:
        """Fill a state dict or a module in place, with one version of its tensors and values.

        Any process may call it alone, but the ranks that share a sharded target all call it. The
        target then holds copies, which later updates leave alone. If the pull raises, the target
        may be partly filled, and the error says so.

        Args:
            target: A module, or a dict of tensors and plain values. An empty dict takes all that is
                published under `prefix` as new CPU tensors, if there is no mapping and no group.
            prefix: Each item of the target comes from this text plus the item's name. A
                transformers model is also found under the names that its files have.
            mapping: A dict or a function. It gives an item's name the full name of its source, a
                view, the result of `apply`, or None to leave the item as it is.
            min_version: Wait for this version or a later one.
            cast: Whether to convert dtypes as `Tensor.to` does.
            timeout: The most seconds for the whole call. By default, the reader's timeout limits
                only the time that passes with no progress.
            version: Wait for exactly this version.
            newer_than: The report of the pull whose version the target holds now. This pull waits
                for a later version, unless `version` is given, and may fetch only the changes.
            group: All of its members get the same version, or all raise. By default it is the ranks
                that share a sharded target. False pulls alone.
            progress: It is called now and then with the bytes so far, and their total.
        """

        def run(agreement: Agreement | None) -> PullReport:
            op = self._client.begin(timeout)
            pull = Pull(self._source, self._bindings, items, prefix, mapping, cast, op)
            wanted = wanted_versions(min_version, version, newer_than)
            return self._load(partial(pull.run, op, wanted, newer_than, progress, agreement))

        items = TargetItems(target)
        return self._in_group(_pull_group(items, group, version), run)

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
        group: GroupSpec | Literal[False] | None = None,
        progress: Callable[[int, int], object] | None = None,
    ) -> SpacesFuture[PullReport]:
        """Start `pull` in the background. Leave the target alone until the future is done."""

        def start(agreement: Agreement | None) -> SpacesFuture[PullReport]:
            def run(op: Operation) -> PullReport:
                wanted = wanted_versions(min_version, version, newer_than)
                return self._load(partial(pull.run, op, wanted, newer_than, progress, agreement))

            pull = Pull(self._source, self._bindings, items, prefix, mapping, cast)
            future = self._client.start_read(run, timeout)
            if agreement is not None:
                future.add_done_callback(agreement.follow)
            return future

        items = TargetItems(target)
        return in_group(_pull_group(items, group, version), start)

    @contextmanager
    def pin(
        self,
        prefix: str = "",
        version: int | None = None,
        newer_than: PullReport | Pinned | None = None,
        group: GroupSpec | Literal[False] | None = None,
        *,
        min_version: int | None = None,
        views: Mapping[str, RemoteTensor] | None = None,
        timeout: float | None = None,
    ) -> Iterator[Pinned]:
        """Hold one version for the length of a `with` block, to read its tensors one by one.

        A trainer that publishes live tensors waits with its next update until the block ends, and
        one that publishes snapshots goes on. Any process may call it alone. A read in the block
        gives that version or raises. The version can be lost if the trainer dies or reaches its
        `max_hold`, or if the block reads no live tensor for as long as the reader's timeout.

        Args:
            prefix: Pin all that is published under it. The pin's names do not have the prefix.
            version: Wait for exactly this version. By default, any version will do.
            newer_than: Wait for a later version than that of an earlier pin, or of a pull's report.
            group: All of its members must call `pin`. They get the same version, or all raise.
            min_version: Wait for this version or a later one.
            views: Pin only these views, under these names.
            timeout: The most seconds to wait for the version.
        """

        def hold(agreement: Agreement | None) -> Pinned:
            wanted = wanted_versions(min_version, version, _as_report(newer_than))
            op = self._client.begin(timeout)
            list_views = partial(views_to_pin, self._source, prefix, views, op)
            pin, listed = pin_listed(self._source, list_views, op, wanted, agreement, stack)
            stack.callback(self._pins.discard, pin)
            self._pins.add(pin)
            return Pinned(pin, listed, prefix, self._bindings, self._own_steps)

        spec = None if group is False else group
        with ExitStack() as stack, handed_out(self._in_group(spec, hold)) as pinned:
            self._known_run = pinned.run_id
            yield pinned

    def wait(
        self,
        prefix: str = "",
        newer_than: PullReport | Pinned | None = None,
        timeout: float | None = None,
        *,
        min_version: int | None = None,
    ) -> int | None:
        """Wait until the tensors under `prefix` are whole, at a version that `pull` would take.

        It returns their version, or None after `timeout` seconds. It moves no tensor and delays no
        update, so the trainer may be further on by the next call. `newer_than` and `min_version`
        are as for `pull`. If the trainer has restarted since this reader's last pull, the first
        wait returns the new run's version even if that is below `min_version`.
        """
        expect(prefix, str, "prefix")
        wanted = wanted_versions(min_version, newer_than=_as_report(newer_than))
        op = self._client.begin(timeout)
        wait = partial(await_version, self._client, prefix, wanted, self._known_run, op)
        found = self._client.activity.spend(WAITING, wait)
        if found is None:
            return None
        self._known_run = found.run_id
        return found.version

    def versions(self, prefix: str = "", every: int = 1, timeout: float | None = None) -> Follower:
        """Yield the number of each newer version under `prefix`, and move no tensor.

        It is `follow` for callers that read the weights in their own way, and it ends and raises
        as `follow` does. Any process may call it alone. The trainer may be further on by the time
        that the caller reads. If so, tell the iterator with its `took`.
        """
        return Follower(self._client, prefix, every, timeout)

    def follow(
        self,
        target: Target,
        every: int = 1,
        *,
        prefix: str = "",
        mapping: NameMap | None = None,
        min_version: int | None = None,
        cast: bool = False,
        timeout: float | None = None,
        newer_than: PullReport | None = None,
        group: GroupSpec | Literal[False] | None = None,
        progress: Callable[[int, int], object] | None = None,
    ) -> Generator[PullReport, None, None]:
        """Pull each newer version into a target, and yield its report, until the trainer finishes.

        Any process may call it alone, but the ranks that share a sharded target all call it. The
        target changes only when the loop asks for the next report, and then gets the newest
        version. A trainer that restarts is followed on, even if its numbers are lower. One that
        closes normally waits for the loop to take its last version, for at most its own timeout.

        Args:
            target: As for `pull`, and so are the arguments that are not listed here.
            every: Take a version only once the trainer has reached the next multiple of this. The
                first version of each run, and the last version, are taken in any case.
            min_version: The first version is this one or a later one.
            timeout: The most seconds for each pull, and for a trainer that has crashed to come
                back. By default it is the reader's. A trainer that is alive may take any time.
            newer_than: The report of the pull whose version the target holds now.
        """

        def names_of(pull: Pull, op: Operation) -> set[str]:
            kept = pull.match_now(self._source.catalog(op, fresh=False), op)
            origins = () if kept is None else kept.naming.origins.values()
            return {name for origin in origins for name in names_in(origin)}

        def names_now() -> set[str]:
            op, items = self._client.begin(timeout), TargetItems(target)
            try:
                pull = Pull(self._source, self._bindings, items, prefix, mapping, cast, op)
                return names_of(pull, op)
            except SpacesError:
                # The trainer may be late. The first pull raises any error that lasts.
                return set()

        def take(earlier: PullReport | None) -> tuple[PullReport, set[str]]:
            def run(agreement: Agreement | None) -> tuple[PullReport, set[str]]:
                op, items = self._client.begin(timeout), TargetItems(target)
                pull = Pull(self._source, self._bindings, items, prefix, mapping, cast, op)
                wanted = wanted_versions(
                    min_version if earlier is newer_than else None, newer_than=earlier
                )
                report = self._load(partial(pull.run, op, wanted, earlier, progress, agreement))
                return report, names_of(pull, op)

            return self._in_group(spec, run)

        expect(prefix, str, "prefix")
        least = wanted_versions(min_version, newer_than=newer_than).least
        spec = group_for(TargetItems(target), group)
        # A mapping gives full names, which need not have the prefix.
        follower = self.versions(prefix if mapping is None else "", every, timeout)
        return pulls_of(follower, take, names_now, newer_than, least, spec)

    def verify(
        self,
        target: Target,
        mapping: NameMap | None = None,
        prefix: str = "",
        cast: bool = False,
        version: int | None = None,
        *,
        timeout: float | None = None,
    ) -> int:
        """Check that a target holds exactly what `pull` would put into it, and return the version.

        The holders send checksums in place of the weights. Only the inputs of `apply` are fetched.
        It raises `WeightsDifferError`, which names the first entry that differs. Any process may
        call it alone, and each rank of a sharded target checks its own part. Leave the target
        alone during the call. A trainer's live tensors are pinned meanwhile, as in a long pull.

        Args:
            target: As for `pull`, and so are the arguments that are not listed here.
            version: The version to compare with, by default the newest. The trainer must still
                have it.
        """
        wanted, op = wanted_versions(version=version), self._client.begin(timeout)
        work = partial(verify, self._source, self._bindings, target, prefix, mapping, cast, wanted)
        return self._in_group(None, lambda _: work(op))

    def stats(self) -> dict[str, dict[int, int]]:
        """The payload bytes that this process has read so far, as {route: {rank: bytes}}."""
        return self._client.engine.received()

    def close(self) -> None:
        """Leave the space. Reads that are still pending raise, and so do all later calls.

        Every rank calls it. A rank goes on serving until all ranks have closed or died, and its
        followers have taken the last version. If an exception is under way, it waits for neither,
        and its followers see a crash.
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

    def _in_group(
        self, group: GroupSpec | None, work: Callable[[Agreement | None], Result]
    ) -> Result:
        """Run a call that waits for a version. This reader's own pin may be why none comes."""
        try:
            with Haste():
                return in_group(group, work)
        except VersionConflictError as error:
            own = [pin.version for pin in list(self._pins) if pin.delays_updates]
            if not own:
                raise
            raise VersionConflictError(
                f"This reader has version {own[0]} pinned, and the trainer's next update waits for "
                "that pin, so this call got no version. Use the pin's own pull() and read(), or "
                "end its block first."
            ) from error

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


def _pull_group(
    items: TargetItems, group: GroupSpec | Literal[False] | None, version: int | None
) -> GroupSpec | None:
    # Ranks that name their version agree already.
    return None if group is None and version is not None else group_for(items, group)


def _as_report(earlier: PullReport | Pinned | None) -> PullReport | None:
    """A pin only tells a version. `pull` takes no pin, as its report also vouches for a target."""
    if isinstance(earlier, Pinned):
        return PullReport(earlier.version, {}, 0.0, [], earlier.run_id)
    return earlier


def loading_from(reader: Reader) -> Loading:
    return Loading(reader._own_steps)  # noqa: SLF001


def bindings_of(reader: Reader) -> BindingCache:
    return reader._bindings  # noqa: SLF001


def source_of_reader(reader: Reader) -> SpaceSource:
    return reader._source  # noqa: SLF001


def client_of_reader(reader: Reader) -> Client:
    return reader._client  # noqa: SLF001


def connect(
    address: str,
    token: str | None = None,
    tls: TLS | bool | None = None,
    routes: Iterable[str] | None = None,
    timeout: float = 60.0,
    *,
    relay: bool = False,
) -> Reader:
    """Read a space from outside its job. The job does not wait for such readers to come or go.

    Args:
        address: The host:port of any one rank. The reader also finds a job that restarts there.
        token: The space's token, by default SPACES_TOKEN. This user's spaces on this host need
            none if they made up their own.
        tls: The same kind of setting as the space has. By default, the token encrypts the traffic
            between hosts.
        routes: The names of the routes that this reader may use, by default all.
        timeout: The most seconds to wait for the space, and the default timeout of later calls.
        relay: Whether to pass what this reader pulls on to other relays, so that the ranks send it
            only once.
    """
    allowed, pin_ttl = settings.routes(routes), settings.pin_ttl()
    check_routes(allowed, tls_setting(tls))
    timeout = check_timeout(timeout)
    expect(relay, bool, "relay")
    if relay:
        check_relay_tls(tls)
    roster, bootstrap = enter(address, token, tls, timeout)
    try:
        node = open_relay(bootstrap, roster) if relay else None
    except BaseException:
        bootstrap.close()
        raise
    client = Client(
        roster, bootstrap.credentials, allowed, timeout, pin_ttl, bootstrap=bootstrap, relay=node
    )
    lifecycle.connected(client)
    return Reader(client)
