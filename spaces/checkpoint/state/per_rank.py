"""`PerRank`, and the keys under which each rank's own state is saved."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from spaces.launch.environment import find_launch
from spaces.reader import Reader, client_of_reader

RANK_KEY = re.compile(r"rank_\d+_of_\d+")


@dataclass
class PerRank:
    """Marks state that differs by rank, such as a data loader or a random generator's state.

    Each rank gets its own back. At another world size, all keep what they have, with a warning.
    """

    value: Any


def own_rank(space: object = None) -> tuple[int, int]:
    """The rank and world size by the process group, the launcher or the space, in that order."""
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if (launch := find_launch()).world_size not in (None, 1):
        return launch.rank or 0, launch.world_size or 1
    if isinstance(space, Reader) and (rank := client_of_reader(space).rank) is not None:
        return rank, space.world_size
    return 0, 1


def rank_key(space: object) -> str:
    return "rank_{}_of_{}".format(*own_rank(space))
