"""How to tell the formats apart, so that opening a checkpoint imports only its own reader."""

import re

DCP_INDEX = ".metadata"
# In a stock save with `use_collectives=False`, each rank writes such a file in place of DCP_INDEX.
DCP_RANK_INDEX = re.compile(r"__(\d+)\.metadata")
ZIP = b"PK\x03\x04"

# The number that the first of the five pickles holds in the older format of `torch.save`.
_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")


def is_torch_save(start: bytes) -> bool:
    """Whether a file that begins with these 23 bytes, or more, was written by `torch.save`."""
    # A safetensors file starts with any eight bytes, and then a brace.
    is_zip = start.startswith(ZIP) and start[8:9] != b"{"
    return is_zip or (start.startswith(b"\x80") and _MAGIC in start)
