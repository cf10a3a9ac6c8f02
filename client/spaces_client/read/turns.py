"""How a slow reader whose snapshot was dropped gets its turn.

A holder keeps one extra snapshot for slow readers, and drops those of the others. A reader that
only waited for that place to be free would have to race all others for it, and could lose every
time. So it also takes its turn by joining the readers of the kept snapshot, once that is recent
enough.

- A snapshot is recent enough if it is no older than the holder was at the reader's first loss. So a
  call never delivers a version that was already replaced when the call began.
- The next snapshot that the holder keeps is such a one. So a reader waits for one group of readers
  to finish, however many others there are and however often snapshots are taken.
- No group grows without end, since a call that begins later cannot join it.
"""

from __future__ import annotations

from collections.abc import Sequence

from spaces_client.directory.directory import Directory
from spaces_client.directory.peer import Peer
from spaces_core.errors import VersionConflictError
from spaces_core.threads.operation import Operation


class Turn:
    """One call's place among the slow readers. It lasts through all of the call's attempts."""

    def __init__(self, directory: Directory, op: Operation) -> None:
        self._directory, self._op = directory, op
        # The oldest snapshot that the call may join, once it has lost one.
        self._least: int | None = None
        # The kept snapshot that the next attempt should read, or None for the newest.
        self._version: int | None = None

    def take(self) -> int | None:
        """Give the snapshot to join, only once: a later attempt may meet a restarted job."""
        version, self._version = self._version, None
        return version

    def wait(self, peers: Sequence[Peer]) -> None:
        """Wait until the holders that have dropped the call's snapshot can keep one for it.

        Their manifests must be from after the loss.
        """
        op, self._version = self._op, None
        least = self._least
        if least is None:
            # The next snapshot may be a long time coming, so the first loss is worth another try.
            self._least = max(peer.state.version for peer in peers)
            return

        def has_come() -> bool:
            kept = [version for peer in peers for version in peer.kept_for_slow_readers]
            self._version = min(kept, default=None)
            return self._version is None or self._version >= least

        # The slower readers keep their snapshot only while their bytes move, so this wait ends.
        while not self._directory.wait_for(has_come, op, 0.25, watching=peers):
            if not op.remaining():
                raise VersionConflictError(
                    f"Rank {peers[0].rank} replaces its snapshot before this read can end, and "
                    "keeps an older one for slower readers. Allow a longer timeout, or have it "
                    "keep more with snapshot(keep=)."
                )
            op.progressed()
        if self._version is not None:
            # Another holder may lack that snapshot, and then a second try would fail as well.
            self._least = self._version + 1
