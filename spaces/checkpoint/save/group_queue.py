"""The saves of several ranks, and the space in which those ranks meet."""

from __future__ import annotations

from collections.abc import Callable

import torch.distributed as dist

from spaces.checkpoint.save.group_rounds import GroupRounds, next_call
from spaces.checkpoint.save.queue import SaveQueue
from spaces.checkpoint.save.rounds import Rounds
from spaces.checkpoint.save.task import SaveTask, Verb
from spaces.job.identity import find_job
from spaces.job.join import Listening
from spaces.job.rank import Rank
from spaces.publish.mailbox import CallLog, Mailbox
from spaces.publish.position import Counters, Position, read_clocks
from spaces_client.client import Client
from spaces_core.errors import SpacesError

_TIMEOUT = 60.0


class GroupQueue(SaveQueue):
    """Without a `client`, the first save opens a space of the queue's own, for later ones too."""

    def __init__(self, size: int, client: Client | None, group: dist.ProcessGroup | None) -> None:
        super().__init__()
        self.size, self._group = size, group
        self._rank = None if client is None else Rank.of(client)
        self._owns_rank = client is None
        # Only the oldest task uses these.
        self._calls: CallLog | None = None
        # The saves that failed before there was a space in which to say so.
        self._untold: list[tuple[Position, Verb, SpacesError]] = []
        if self._rank is not None:
            self._rank.before_close.append(self.finish)

    @property
    def rank(self) -> int:
        return 0 if self._rank is None else self._rank.roster.rank

    def side_channel(self, label: str) -> Mailbox:
        assert self._calls is not None, "Only ranks that have met can need one."
        return Mailbox(self._calls, self._calls.count, f"/{label}")

    @property
    def client(self) -> Client:
        assert self._rank is not None, "Only ranks that have met have one."
        return self._rank.client

    def read_clocks(self) -> Counters:
        return read_clocks(0 if self._rank is None else self._rank.store.state().version)

    def _run(self, task: SaveTask, counters: Counters, save: Callable[[Rounds], object]) -> object:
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

    def abandon(self) -> None:
        if self._owns_rank and self._rank is not None:
            self._rank.abandon()

    def close(self, *, wait: bool) -> None:
        super().close(wait=wait)
        if self._owns_rank and self._rank is not None:
            self._rank.close(wait=False)
