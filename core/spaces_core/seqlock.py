"""A rank's seqlock, and why a read that checks it is safe.

A rank maps four 64-bit words: its incarnation, sequence, free count and manifest version.

The *sequence* is twice the last published version, plus one while live pieces may be changing. The
holder makes it odd before the first write of an update. After the last write, the holder makes it
even again, at a higher version. Versions only rise, so an even sequence never comes back after a
write. A reader that sees the same even sequence before and after its copy has therefore copied one
version. An equal sequence would not be enough, because a whole copy can fit inside one update.

The *free count* rises before the holder lets go of a piece's memory. A reader that sees a new free
count asks for the manifest. Piece ids are never reused, so a piece that is still listed after the
copy was there throughout.

The *incarnation* is random. It is wiped when the rank closes, and in a forked child. It tells the
holder from another process with the same PID.
"""

import struct
from typing import NamedTuple

WORDS = struct.Struct("=4Q")
INCARNATION, SEQUENCE, FREE_COUNT, MANIFEST_VERSION = range(4)


class State(NamedTuple):
    """The words of a seqlock that change."""

    sequence: int = 0
    free_count: int = 0
    manifest_version: int = 0

    @property
    def version(self) -> int:
        """The last version that was published."""
        return self.sequence >> 1

    @property
    def writing(self) -> bool:
        return bool(self.sequence & 1)


def sequence_of(version: int, *, writing: bool) -> int:
    return version << 1 | writing


def undisturbed(before: State, after: State) -> bool:
    """Whether live memory held one version from the state `before` to the state `after`."""
    return before.sequence == after.sequence and not before.sequence & 1
