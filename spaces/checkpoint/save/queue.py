"""Which ranks take part in a save, and the order of their saves."""

from __future__ import annotations

import logging
import math
import os
import time
import weakref
from collections.abc import Callable, Collection, Hashable
from itertools import takewhile

import torch.distributed as dist

from spaces.checkpoint.save.failures import FailureLog
from spaces.checkpoint.save.rounds import GroupRounds, Rounds, next_call
from spaces.checkpoint.save.task import SaveTask, Verb
from spaces.job import lifecycle
from spaces.job.environment import find_launch
from spaces.job.identity import find_job
from spaces.job.join import Listening
from spaces.job.rank import Rank
from spaces.publish.mailbox import CallLog, Mailbox
from spaces.publish.position import Counters, Position, PositionLog, read_clocks
from spaces.reader import Reader, client_of_reader
from spaces_client.client import Client
from spaces_core.errors import ClosedError, SettingError, SpacesError

_log = logging.getLogger("spaces")

_TIMEOUT = 60.0
# How long a program that is failing waits for its saves.
_LAST_SECONDS = 30.0


class SaveQueue:
    """The saves of one set of ranks, which run one at a time and in the order of the calls.

    Without a `client`, the first save opens a space of the queue's own, which later ones reuse.
    """

    def __init__(
        self, size: int, client: Client | None = None, group: dist.ProcessGroup | None = None
    ) -> None:
        self.size, self._group = size, group
        # The ids of the threads that are inside a call.
        self.callers: set[int] = set()
        # The saves that have not ended, oldest first.
        self._tasks: dict[SaveTask, None] = {}
        self.failures = FailureLog()
        self._rank = None if client is None else Rank.of(client)
        self._owns_rank = client is None
        # Only the oldest task uses these.
        self._calls: CallLog | None = None
        self.positions = PositionLog()
        # The saves that failed before there was a space in which to say so.
        self._untold: list[tuple[Position, Verb, SpacesError]] = []
        if self._rank is not None:
            self._rank.before_close.append(self.finish)

    @property
    def rank(self) -> int:
        """This process's rank among the queue's, once a call has succeeded."""
        return 0 if self._rank is None else self._rank.roster.rank

    def side_channel(self, label: str) -> Mailbox:
        """A mailbox for tensors that have to outlast calls. All ranks ask after the same call."""
        assert self._calls is not None, "Only several ranks that have met can need one."
        return Mailbox(self._calls, self._calls.count, f"/{label}")

    @property
    def client(self) -> Client:
        assert self._rank is not None, "Only several ranks that have met have one."
        return self._rank.client

    def read_clocks(self) -> Counters:
        return read_clocks(0 if self._rank is None else self._rank.store.state().version)

    def await_saves(self) -> None:
        for task in self._pending():
            task.wait()

    def start(self, task: SaveTask, counters: Counters, save: Callable[[Rounds], object]) -> None:
        """Have the task run `save` in its turn. It does no harm to repeat this."""

        def work() -> object:
            for earlier in takewhile(lambda other: other is not task, self._pending()):
                earlier.wait()
            return self._run(task, counters, save)

        if not task.ended:
            self._tasks[task] = None
            task.start(work)

    def _pending(self) -> list[SaveTask]:
        for task in list(self._tasks):
            if task.ended:
                self._tasks.pop(task, None)
        return list(self._tasks)

    def _run(self, task: SaveTask, counters: Counters, save: Callable[[Rounds], object]) -> object:
        if self.size == 1:
            return save(Rounds(task))
        position = self.positions.advance(counters)
        try:
            calls = self._open()
        except SpacesError as error:
            self._untold.append((position, task.verb, type(error)(str(error))))
            raise
        group = next_call(calls, position, task.verb)
        while True:
            try:
                outcome = GroupRounds(task, group).run(save)
            except SpacesError as error:
                if task.stopped_by is not None or not group.rejoin(error):
                    raise
            else:
                self.positions.succeeded(group.known_spread())
                return outcome

    def _open(self) -> CallLog:
        if self._rank is None:
            # This space is not the user's: no tool lists it, and the queue closes it.
            job = find_job(self._group, None, None, None, _TIMEOUT)
            self._rank = Rank("spaces.save", job, Listening.for_second_space(), _TIMEOUT)
        if self._calls is None:
            self._calls = self._rank.call_log("save")
            self._rank.before_close.append(self._calls.linger)
            for position, verb, error in self._untold:
                next_call(self._calls, position, verb).fail(error)
        return self._calls

    def is_over(self) -> bool:
        if self._rank is not None and self._rank.client.lifetime.closed:
            return not self._pending()
        return self._group not in (None, dist.group.WORLD) and not self._pending()

    def finish(self, wait: bool) -> None:
        """Let the saves end. Without `wait` the program is failing, so they get a limited time."""
        tasks = [task for task in self._pending() if task.stopped_by is None]
        deadline = time.monotonic() + (math.inf if wait else _LAST_SECONDS)
        try:
            for task in tasks:
                if not wait:
                    _log.warning("Waiting up to %g s for the %s.", _LAST_SECONDS, task)
                task.wait(deadline - time.monotonic())
        finally:
            for task in tasks:
                if not task.ended:
                    _log.error("The %s is lost: the program did not wait.", task)
                    task.stop(ClosedError(f"The program ended before the {task.verb} did."))

    def announce_closing(self) -> None:
        """The other ranks need no notice, since a save ends only when they are done with it."""

    def abandon(self) -> None:
        if self._owns_rank and self._rank is not None:
            self._rank.abandon()

    def close(self, *, wait: bool) -> None:
        self.finish(wait)
        lifecycle.closed(self)
        if self._owns_rank and self._rank is not None:
            self._rank.close(wait=False)


_queues: dict[Hashable, SaveQueue] = {}
os.register_at_fork(after_in_child=_queues.clear)
_last_viewed: list[weakref.ref[Client]] = []


def queue_for(space: Reader | None, viewed: Collection[Client] | None) -> SaveQueue:
    """The queue of the ranks that save together.

    Those are the ranks of `space`, or else of the process group, of the space whose views are being
    saved (`viewed` has its client), or of the launcher. A call that has failed before its views
    were known passes None, and is taken to have the views of the call before it.
    """
    if viewed is None:
        alive = filter(None, (reference() for reference in _last_viewed))
        viewed = [client for client in alive if not client.lifetime.closed]
    _last_viewed[:] = map(weakref.ref, viewed)
    if space is not None and not isinstance(space, Reader):
        raise SettingError(f"`space` is a {type(space).__name__}. Pass a Spaces, or None.")
    for key, known in list(_queues.items()):
        if known.is_over():
            _queues.pop(key, known).close(wait=False)
    group = dist.group.WORLD if space is None and dist.is_initialized() else None
    client = None if space is None else client_of_reader(space)
    if client is None and group is None:
        client = min(viewed, key=lambda one: one.rank is None, default=None)
    if client is not None:
        client.lifetime.check()
        size = 1 if client.rank is None else len(client.directory.peers)
    else:
        size = group.size() if group is not None else find_launch().world_size or 1
    if size == 1:
        client = group = None
    key = size, client, group
    queue = _queues.get(key) or _queues.setdefault(key, SaveQueue(size, client, group))
    # Listing the queue last has it closed first at exit, while the spaces still serve.
    lifecycle.closed(queue)
    lifecycle.opened(queue)
    return queue
