"""A rank's board: a few messages that direct readers take from its memory, with no call.

The board follows the seqlock's words in their page. A slot is four words: a serial number, a key,
and the address and the length of a message. The rank clears the serial number before it changes a
slot or lets go of the old message. Afterwards it sets a serial number that it has never used. So a
reader that sees the same slot, with a serial number, before and after its copy has the message as
it was posted.
"""

import struct
from typing import NamedTuple

from spaces_core.seqlock import WORDS

SLOT = struct.Struct("=4Q")

# The key is a manifest version, and the message a Manifest of the changes since then.
MANIFEST_SLOT = 0
# The key is the number of the first collective call whose contributions the rank may still read.
READ_SLOT = 1
# Each key is the number of a collective call, and the message is the rank's contribution to it.
CONTRIBUTION_SLOTS = range(2, 18)


class Post(NamedTuple):
    key: int
    message: bytearray


def offset_of(slot: int) -> int:
    return WORDS.size + slot * SLOT.size
