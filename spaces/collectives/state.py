"""What lasts on a rank from one collective call to the next."""

from __future__ import annotations

import weakref

from spaces.collectives.eager import EagerLog
from spaces.job.rank import Rank
from spaces.publish.position import PositionLog
from spaces.space import Spaces, rank_of
from spaces_core.host.buffers import BufferPool
from spaces_core.threads.workers import Lane

# Every change to a manifest wakes every waiting thread, so a thread for each call in flight would
# make their cost quadratic. A call that waits for its turn holds up no other rank, because it has
# made its contribution before it is queued.
_READS_AT_ONCE = 4
_IDLE_BYTES = 512 << 20


class CollectiveState:
    def __init__(self, rank: Rank) -> None:
        workers, members, own = rank.client.workers, rank.roster.members, rank.roster.rank
        self.reads, self.releases = Lane(workers, _READS_AT_ONCE), Lane(workers, 1)
        self.log, self.pool = rank.call_log("collective"), BufferPool(_IDLE_BYTES)
        self.positions, self.eager = PositionLog(), EagerLog(rank)
        self.has_heard_leave = rank.server.has_heard_leave
        self.others = [member.rank for member in members if member.rank != own]
        # The ranks on this host, this one included.
        self.near = [member.rank for member in members if member.host == members[own].host]
        rank.before_close.append(self.log.linger)
        rank.on_close.append(self.pool.close)


_states: weakref.WeakKeyDictionary[Spaces, CollectiveState] = weakref.WeakKeyDictionary()


def state_of(space: Spaces) -> CollectiveState:
    return _states.get(space) or _states.setdefault(space, CollectiveState(rank_of(space)))
