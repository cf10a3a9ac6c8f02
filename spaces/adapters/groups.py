"""What torch's process groups know and do not make public."""

from contextlib import suppress

import torch.distributed as dist


def collectives_so_far() -> int:
    """How many collectives the default group has begun, or 0 if it cannot say."""
    if (group := dist.group.WORLD) is not None:
        # Only some backends count.
        with suppress(RuntimeError):
            return int(group._get_sequence_number_for_group())  # type: ignore[attr-defined]
    return 0
