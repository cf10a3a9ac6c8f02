"""The version words, and why a read that checks them is safe.

A rank maps four 64-bit words: incarnation, stamp, epoch and revision.

The stamp is twice the last published version, plus one while live pieces may be changing. The
owner makes it odd before the first write of an update, and makes it even again, at a higher
version, after the last. Versions only rise, so an even stamp never comes back. A reader that sees
the same even stamp before and after its copy has therefore copied one version. "Equal before and
after" alone would not do: a whole copy fits inside one update.

The epoch rises before the owner lets go of a piece's memory. A reader that sees a new epoch asks
for the manifest. Piece ids are never reused, so a piece that is still listed after the copy was
there throughout.

The incarnation is random, and is wiped when the rank closes and in a forked child. It tells the
owner from another process with the same PID.
"""

import struct
from typing import NamedTuple

WORDS = struct.Struct("=4Q")
INCARNATION, STAMP, EPOCH, REVISION = range(4)


class State(NamedTuple):
    """The words that change."""

    stamp: int = 0
    epoch: int = 0
    revision: int = 0

    @property
    def version(self) -> int:
        """The last version that was published."""
        return self.stamp >> 1

    @property
    def writing(self) -> bool:
        return bool(self.stamp & 1)


def stamp_of(version: int, *, writing: bool) -> int:
    return version << 1 | writing


def undisturbed(before: State, after: State) -> bool:
    """Whether live memory held one version between the two looks."""
    return before.stamp == after.stamp and not before.stamp & 1
