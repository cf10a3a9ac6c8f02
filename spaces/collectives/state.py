"""What lasts on a rank from one collective call to the next."""

from __future__ import annotations

import weakref

from spaces.collectives.eager import EagerLog
from spaces.collectives.task_queue import TaskQueue
from spaces.job.rank import Rank
from spaces.publish.position import PositionLog
from spaces.space import Spaces, rank_of
from spaces_core.host.buffers import BufferPool

_READS_AT_ONCE = 4
_IDLE_BYTES = 512 << 20


class CollectiveState:
    def __init__(self, rank: Rank) -> None:
        submit, members = rank.client.workers.submit, rank.roster.members
        self.reads, self.releases = TaskQueue(submit, _READS_AT_ONCE), TaskQueue(submit, 1)
        self.log, self.pool = rank.call_log("collective"), BufferPool(_IDLE_BYTES)
        self.positions, self.eager = PositionLog(), EagerLog(rank)
        # The ranks on this host.
        self.near = [one.rank for one in members if one.host == members[rank.roster.rank].host]
        rank.on_close.append(self.pool.close)


_states: weakref.WeakKeyDictionary[Spaces, CollectiveState] = weakref.WeakKeyDictionary()


def state_of(space: Spaces) -> CollectiveState:
    return _states.get(space) or _states.setdefault(space, CollectiveState(rank_of(space)))
