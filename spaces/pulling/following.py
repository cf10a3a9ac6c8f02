"""`Follower`: the versions of a trainer, one after the other, until the trainer has finished.

A loop ends without an error only if every rank of the trainer has said that it has finished, and
the last version has been handed out. A rank says so only when it closes after a normal end, and it
publishes nothing afterwards. Silence is always a crash, after which a new run may come up.
"""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Collection, Generator
from dataclasses import replace
from functools import partial
from math import inf
from types import TracebackType

from spaces.group.agreement import Agreement, in_group
from spaces.group.spec import GroupSpec
from spaces.pulling.report import PullReport
from spaces.pulling.standing import Standing
from spaces_client.client import WAITING, Client, Outcome
from spaces_client.lookup import Endings, Selection
from spaces_core import errors
from spaces_core.arguments import expect, integer
from spaces_core.faults import fault_point
from spaces_core.limits import STALL_SECONDS, check_version
from spaces_core.threads.operation import Operation, check_timeout


class Follower:
    """What `Reader.versions` returns: an iterator of version numbers, for one thread.

    `run_id` tells which start of the trainer the last number is from. A closing trainer waits until
    the follower has ended, has raised, or is closed or dropped. It is also a context manager.
    """

    run_id: str

    def __init__(self, client: Client, prefix: str, every: int, timeout: float | None) -> None:
        expect(prefix, str, "prefix")
        if integer(every, "every") < 1:
            raise errors.SettingError(f"`every` is {every}. Pass a number of versions above 0.")
        client.lifetime.check()
        self._client, self._prefix, self._every = client, prefix, every
        self._timeout = client.timeout if timeout is None else check_timeout(timeout)
        self._selection = Selection(client.directory, partial(client.directory.known_names, prefix))
        # The names that `_select` has put in place of all those under the prefix.
        self._selected: Collection[str] = ()
        self.run_id = client.directory.roster.id
        # The highest version that the caller has of each run.
        self._taken: dict[str, int] = {}
        # Until the first version has been handed out, none below this one is.
        self._least = 0
        self._is_closed = False
        self._endings = Endings(client.directory, client.lifetime)
        self._finalizer = weakref.finalize(self, self._endings.close)
        self._finalizer.atexit = False
        self._endings.open()

    def __iter__(self) -> Follower:
        return self

    def __next__(self) -> int:
        try:
            found = None if self._is_closed else self._next_version(None)
            if found is None:
                raise StopIteration
        except BaseException:
            self.close()
            raise
        self.took(*found)
        return found.version

    def took(self, version: int, run_id: str | None = None) -> None:
        """Say which version you have got, if it may be later than the one that was yielded.

        The iterator then goes on from there. `run_id` is that of the pull's report or of the pin.
        """
        expect(run_id, str, "run_id", optional=True)
        self.run_id = run_id = run_id or self.run_id
        self._taken[run_id] = max(check_version(version), self._taken.get(run_id, 0))
        self._least = 0

    def close(self) -> None:
        """Stop following. Another thread may call this, to end a loop that is waiting."""
        self._is_closed = True
        self._endings.close()
        # Python would drop a Ctrl-C that lands in a finalizer.
        self._finalizer.detach()
        self._client.directory.wake()

    def __enter__(self) -> Follower:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def _pulls(
        self,
        pull: Callable[[PullReport | None], tuple[PullReport, Collection[str]]],
        names_now: Callable[[], Collection[str]],
        report: PullReport | None,
        least: int,
        group: GroupSpec | None,
    ) -> Generator[PullReport, None, None]:
        """Call `pull` for each version. It also gives the names that it has read.

        `names_now` gives those that it would read, if they are known before the first pull.
        """
        try:
            if report is not None:
                self.took(report.version, report.run_id)
            if report is not None or least:
                self._select(names_now())
            self._least, failure = least, None
            while found := in_group(group, self._agree_on_next):
                try:
                    (report, names), failure = pull(report), None
                except errors.SpacesError as error:
                    if self._client.directory.roster.id == found.run_id:
                        raise
                    # The trainer has come back during the pull, and may take long to publish.
                    failure = error
                    continue
                if group is None and not report.bytes_by_route:
                    # A pull with nothing to move asks no holder for its version.
                    report = replace(report, version=found.version, run_id=found.run_id)
                self.took(report.version, report.run_id)
                self._select(names)
                yield report
            if failure is not None:
                raise failure
        finally:
            self.close()

    def _select(self, names: Collection[str]) -> None:
        """Other tensors under the prefix may have other versions, or other holders."""
        if names and names != self._selected:
            self._selection = Selection(self._client.directory, lambda: names)
            self._selected = names

    def _agree_on_next(self, group: Agreement | None) -> Outcome | None:
        """Wait for a version or the end. All members of a group go on, or all end or raise."""
        found = self._next_version(group)
        if group is None:
            return found
        op = Operation(self._client.lifetime, self._timeout, group.check, sliding=True)
        answers = group.exchange(found is not None, op) or []
        group.finish(op)
        # The members hold the same version. So if it is the last for one, it is for all.
        return found if all(answers) else None

    def _next_version(self, group: Agreement | None) -> Outcome | None:
        """Wait for the next version that is due. Gives None at the end."""
        self._endings.note_thread()
        return self._client.activity.spend(WAITING, lambda: self._await_version(group))

    def _await_version(self, group: Agreement | None) -> Outcome | None:
        client, directory = self._client, self._client.directory
        op = client.begin(inf, None if group is None else group.check)
        directory.refresh(directory.peers, op, STALL_SECONDS)
        # The run and the kind of the present trouble, and the time at which it is raised.
        troubled, deadline = None, inf
        while not self._is_closed:
            events = directory.event_count
            client.locator.raise_refusal()
            now, trouble = Standing(directory, self._endings, self._selection), None
            if now.is_valid:
                if now.readable is not None and self._is_due(now.readable, now):
                    return Outcome(int(now.readable), now.run_id)
                trouble = self._trouble(now)
                if not now.is_running and trouble is None:
                    return None
            if trouble is None:
                troubled, deadline = None, inf
            elif troubled != (now.run_id, type(trouble)):
                troubled, deadline = (now.run_id, type(trouble)), time.monotonic() + self._timeout
            is_over = not now.is_running and all(peer.is_dead for peer in now.lost + now.departed)
            if trouble is not None and is_over:
                if not now.lost:
                    raise trouble
                # A launcher may start the job again only when all of its ranks have gone.
                self._endings.release_finished()
            if trouble is not None and time.monotonic() >= deadline:
                raise trouble
            fault_point("follow.waiting", now)
            directory.wait_for(
                lambda: directory.event_count != events or self._is_closed,  # noqa: B023
                op,
                deadline - time.monotonic(),
                watching=directory.peers,
            )
        return None

    def _is_due(self, version: float, now: Standing) -> bool:
        taken = self._taken.get(now.run_id)
        if version < self._least or taken is None:
            return version >= self._least
        is_last = now.last is not None and version >= now.last
        return version > taken and (is_last or version // self._every > taken // self._every)

    def _trouble(self, now: Standing) -> errors.SpacesError | None:
        """The error to raise if nothing changes, when there is no version to take."""
        if now.lost and (now.readable is None or not now.is_running):
            peer = now.lost[0]
            return errors.PeerUnavailableError(
                f"The trainer has crashed or is cut off: rank {peer.rank} at "
                f"{peer.channel.address} went away before it had finished ({peer.last_error}), and "
                f"the trainer did not come back within {self._timeout:g} s. Start it again at the "
                "same address, or follow with a longer timeout."
            )
        if not now.has_holders:
            if not (names := self._client.directory.known_names()):
                return None
            return errors.TensorNotFoundError(
                f"The trainer has published nothing of what is followed under {self._prefix!r}. It "
                f"has {min(names)!r}, for example. Check the prefix, or allow a longer timeout."
            )
        if now.last is None:
            return errors.IncompleteTensorError(
                f"Some tensors under {self._prefix!r} have parts that no rank holds. Check that "
                "every rank of the trainer publishes them, or allow a longer timeout."
            )
        if not now.is_running and now.last >= max(self._least, self._taken.get(now.run_id, -1) + 1):
            return errors.VersionGoneError(
                f"The trainer has finished at version {now.last}, and has gone before this reader "
                "took that version. A closing trainer waits for its followers only as long as its "
                "timeout, so raise Spaces(timeout=) there, or load its last checkpoint."
            )
        return None


pulls_of = Follower._pulls  # noqa: SLF001
