"""The limits on input from outside, and the protocol's intervals. See docs/reference/limits.md."""

import operator
import reprlib
import resource
import sys
from collections.abc import Sequence
from typing import Any

from spaces_core.arguments import integer
from spaces_core.errors import LayoutError, LimitError, ProtocolError, SettingError

PROTOCOL = 2

# Starts the names of the library's own buffers, which no listing shows.
INTERNAL_PREFIX = "\0spaces/"

MAX_NAME_BYTES = 4096
MAX_DIMS = 64
MAX_ELEMENTS = (1 << 62) - 1
# The names in a checkpoint, or the pieces on a rank.
MAX_TENSORS = 1 << 22
# The levels of lists and dicts in a document, a message or a state.
MAX_DEPTH = 100
# A file that describes many tensors, such as an index, and one that holds settings.
MAX_INDEX_BYTES = 256 << 20
MAX_CONFIG_BYTES = 64 << 20
# The values in one JSON document. Three bytes of text can become eighty in memory.
MAX_JSON_VALUES = 1 << 23

MAX_RANKS = 1 << 20
MAX_REGIONS = 65536
MAX_REQUEST_BYTES = 16 << 20
MAX_REQUEST_VALUES = 1 << 22
MAX_REPLY_BYTES = 256 << 20
# The bytes that one request may have a rank compute checksums of.
MAX_CHECKSUM_BYTES = 128 << 20
# A published plain value, or what one rank tells another in a save, a pull or a collective.
MAX_MESSAGE_BYTES = 1 << 30
MAX_MESSAGE_VALUES = 1 << 25
MAX_CONNECTIONS = 4096
# In a save, every rank has a connection to rank 0.
MAX_GRPC_CONNECTIONS = 1 << 17
MAX_STREAM_CONNECTIONS = 1024
MAX_REPORT_BYTES = 8192
MAX_PINS = 65536
MAX_PIN_TTL = 60.0
MAX_WAIT_SECONDS = 60.0
MAX_VERSION = (1 << 62) - 1

# The ttl of a pin, unless SPACES_LEASE gives a reader another.
PIN_TTL = 10.0
# A peer that is silent for this long is passed over in favour of a replica.
STALL_SECONDS = 3.0
# A reader that has nothing new to say repeats its report after this long.
REPORT_SECONDS = 10.0
# The longest wait for a device in a call that has no timeout. It is NCCL's default in torch.
DEVICE_SECONDS = 600.0


def descriptor_share(parts: int) -> int:
    """This process's `ulimit -n`, divided by `parts`."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit // parts


def relay_part_bytes(nbytes: int) -> int:
    """The size of the parts in which relays pass so many bytes on.

    Each relay in a chain adds the time of one part, but each part costs some time in Python.
    """
    return min(max(nbytes // 256, 256 << 10), 8 << 20)


def check_name(name: str) -> None:
    """Refuse a name that the protocol cannot carry."""
    if not isinstance(name, str):
        raise LayoutError(f"A name must be a str, not {type(name).__name__}: {name!r}.")
    try:
        size = len(name.encode())
    except UnicodeEncodeError:
        raise LayoutError(f"The name {name!r} is not valid Unicode text.") from None
    if size > MAX_NAME_BYTES:
        raise LimitError(
            f"The name {name[:40]!r}... has {size} bytes, and the limit is {MAX_NAME_BYTES}. "
            "Use a shorter name."
        )


def check_amount(amount: int, most: int, what: str, unit: str) -> None:
    """Refuse `what` if it has more than `most` of some `unit`, such as "bytes" or "tensors"."""
    if amount > most:
        raise LimitError(
            f"{what} has {amount:,} {unit}, and the limit is {most:,}. Check that it is what you "
            "meant to pass, and that it is not damaged."
        )


def check_shape(shape: Sequence[Any], what: str) -> tuple[int, ...]:
    """Give the shape of `what` as a tuple of ints, or raise if no tensor can have that shape."""
    try:
        check_amount(len(shape), MAX_DIMS, what, "dimensions")
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise LayoutError(
            f"The shape of {what} must be a list of integers, not {reprlib.repr(shape)}."
        ) from None
    # Even an empty tensor has strides, which are products of its other sizes.
    elements = 1
    for size in sizes:
        if size < 0:
            raise LayoutError(f"The shape of {what} has a negative size. Sizes are 0 or more.")
        elements *= size or 1
        if elements > MAX_ELEMENTS:
            raise LimitError(
                f"The shape of {what} is too large: its sizes, without any zeros, multiply to "
                "2**62 or more, which is past the limit. Check the shape."
            )
    return sizes


def check_version(version: object) -> int:
    """Give a version that a user has passed as an int, or raise if it cannot be one."""
    number = integer(version, "version")
    if not 0 <= number <= MAX_VERSION:
        raise SettingError(f"`version` is {number}, but versions are 0 or more, and below 2**62.")
    return number


def check_protocol(version: object) -> None:
    """Refuse a peer that speaks another version of the protocol."""
    if str(version) != str(PROTOCOL):
        raise ProtocolError(
            f"One side speaks protocol {str(version)[:20]} and the other protocol {PROTOCOL}. "
            "Install the same release of tensor-spaces on both."
        )
