"""Small things that every multi-rank script needs."""

from __future__ import annotations

import operator
from typing import Any

import torch.distributed as dist

from spaces.collectives.call import CollectiveCall, collective
from spaces.job.environment import find_launch
from spaces.space import Spaces
from spaces_core.errors import LayoutError, SettingError


def balanced_split(n: int, world_size: int) -> list[int]:
    """How many of `n` items each of `world_size` ranks gets, as `all_to_all` cuts a batch.

    The first `n % world_size` ranks get one more than the others. It involves no other rank.
    """
    if operator.index(n) < 0 or operator.index(world_size) < 1:
        raise LayoutError(
            f"{n} items cannot be split over {world_size} ranks. Give 0 or more items and 1 or "
            "more ranks."
        )
    each, extra = divmod(n, world_size)
    return [each + (rank < extra) for rank in range(world_size)]


@collective
def barrier(space: Spaces | None = None, timeout: float | None = None) -> None:
    """Wait until all ranks have come here.

    Every rank of `space` calls this. Without a space, every rank of the default process group does.
    `timeout` is in seconds, needs a space, and is the space's own by default.
    """
    if space is not None:
        call = CollectiveCall(space, "barrier", timeout)
        call.open("")
        call.meet()
        call.finish()
    elif timeout is not None:
        raise SettingError("A process group has its own timeout. Pass a space, or no timeout.")
    elif dist.is_initialized():
        dist.barrier()
    elif (find_launch().world_size or 1) > 1:
        raise SettingError(
            f"This job's {find_launch().world_size} ranks have no process group to wait in. Pass a "
            "space, or call spaces.init_distributed() first."
        )


def rank0_print(*values: object, **options: Any) -> None:
    """`print` on rank 0 only. The rank is that in the process group, or else the launcher's."""
    if not (dist.get_rank() if dist.is_initialized() else find_launch().rank):
        print(*values, **options)
