"""A rank's board: a few messages that direct readers take from its memory, with no call.

The board follows the seqlock's words in their page. A slot is four words: a serial number, a key,
and the address and the length of a message. The owner clears the serial number before it changes a
slot or lets go of the old message, and sets one that was never used afterwards. So a reader that
sees one slot, with a serial number, before and after its copy has the message as it was posted.

The page of a rank that has no board is all zeros there, and reads as an empty one.
"""

import struct
from typing import NamedTuple

from spaces_core.seqlock import WORDS

SLOT = struct.Struct("=4Q")

# The key is a manifest version, and the message a Manifest of the changes since then.
MANIFEST_SLOT = 0
# The key is the number of the first collective call whose offers the rank may still read.
READ_SLOT = 1
# Each key is the number of a collective call, and the message the rank's offer in it.
CONTRIBUTION_SLOTS = OFFER_SLOTS = range(2, 18)


class Post(NamedTuple):
    key: int
    message: bytearray


def offset_of(slot: int) -> int:
    return WORDS.size + slot * SLOT.size
