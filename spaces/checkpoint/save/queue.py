"""Which ranks take part in a save, and the order of their saves."""

from __future__ import annotations

import logging
import math
import os
import time
import weakref
from collections.abc import Callable, Collection, Hashable
from itertools import takewhile
from typing import TYPE_CHECKING

import torch.distributed as dist

from spaces.checkpoint.readers import client_if_reader
from spaces.checkpoint.save.failures import FailureLog
from spaces.checkpoint.save.rounds import Rounds
from spaces.checkpoint.save.task import SaveTask
from spaces.job import lifecycle
from spaces.job.environment import find_launch
from spaces.publish.position import Counters, PositionLog, read_clocks
from spaces_core.errors import ClosedError, SettingError
from spaces_core.threads.collector import import_without_collector

if TYPE_CHECKING:
    from spaces.publish.mailbox import Mailbox
    from spaces.reader import Reader
    from spaces_client.client import Client


_log = logging.getLogger("spaces")

# How long a program that is failing waits for its saves.
_LAST_SECONDS = 30.0


class SaveQueue:
    """The saves of a single rank, which run one at a time and in the order of the calls."""

    size = 1

    def __init__(self) -> None:
        # The ids of the threads that are inside a call.
        self.callers: set[int] = set()
        # The saves that have not ended, oldest first.
        self._tasks: dict[SaveTask, None] = {}
        self.failures = FailureLog()
        # Only the oldest task uses it.
        self.positions = PositionLog()

    @property
    def rank(self) -> int:
        """This process's rank among the queue's, once a call has succeeded."""
        return 0

    def side_channel(self, label: str) -> Mailbox:
        """A mailbox for tensors that have to outlast calls. All ranks ask after the same call."""
        raise NotImplementedError("Only several ranks can need one.")

    @property
    def client(self) -> Client:
        raise NotImplementedError("Only several ranks have one.")

    def read_clocks(self) -> Counters:
        return read_clocks(0)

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
        return save(Rounds(task))

    def is_over(self) -> bool:
        return False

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
        """A single rank has no space that a forked child must let go of."""

    def close(self, *, wait: bool) -> None:
        self.finish(wait)
        lifecycle.closed(self)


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
    client = client_if_reader(space)
    if space is not None and client is None:
        raise SettingError(f"`space` is a {type(space).__name__}. Pass a Spaces, or None.")
    for key, known in list(_queues.items()):
        if known.is_over():
            _queues.pop(key, known).close(wait=False)
    group = dist.group.WORLD if space is None and dist.is_initialized() else None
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
    queue = _queues.get(key) or _queues.setdefault(key, _new_queue(size, client, group))
    # Listing the queue last has it closed first at exit, while the spaces still serve.
    lifecycle.closed(queue)
    lifecycle.opened(queue)
    return queue


def _new_queue(size: int, client: Client | None, group: dist.ProcessGroup | None) -> SaveQueue:
    if size == 1:
        return SaveQueue()
    # Only several ranks need gRPC. A save's thread must not import it, as the job may fork or exit.
    module = import_without_collector("spaces.checkpoint.save.group_queue")
    queue: SaveQueue = module.GroupQueue(size, client, group)
    return queue
