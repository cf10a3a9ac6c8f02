"""The framing of the stream route. docs/reference/protocol.md describes the exchange."""

import struct

from spaces_core.errors import SpacesError
from spaces_core.seqlock import State

MAGIC = b"TSPC"
# From the reader: the magic and the length of the msgpack body that follows.
FRAME = struct.Struct("<4sI")
# From the holder: the magic, the length of the error text that follows (0 if none), and a State.
STATUS = struct.Struct("<4sI3Q")
# From a relay: whether the next part follows, how many relays have waited for it, and its CRC-32.
PART = struct.Struct("<?HI")
MAX_HELLO_BYTES = 8192
MAX_ERROR_BYTES = 8192


def frame(body: bytes) -> bytes:
    return FRAME.pack(MAGIC, len(body)) + body


def accepted(state: State) -> bytes:
    return STATUS.pack(MAGIC, 0, *state)


def refused(error: SpacesError) -> bytes:
    text = f"{type(error).__name__}:{error}".encode()[:MAX_ERROR_BYTES]
    return STATUS.pack(MAGIC, len(text), 0, 0, 0) + text
