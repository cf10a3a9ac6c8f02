"""`PerRank`, and the keys under which each rank's own state is saved."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch.distributed as dist

from spaces.checkpoint.readers import client_if_reader
from spaces.job.environment import find_launch
from spaces_core.errors import ArgumentError

RANK_KEY = re.compile(r"rank_\d+_of_\d+")
# The keys `<this>.<rank key>.<key>` hold the buffers that differ from the lowest rank's.
OWN_BUFFERS = "_own_buffers"


@dataclass
class PerRank:
    """Marks state that differs by rank, such as a data loader. Each rank gets its own back.

    Wrap `value` under the same key on every rank, both to save and to load. A load fills `value` in
    place or replaces it, so read it from this object afterwards.

    A load at another world size raises, unless `resize` says what to do. With `"keep"`, every rank
    keeps what it has. A function is called as `resize(saved_values, rank, world_size)`, with a list
    of what each rank saved, and gives this rank's value. For an object with `state_dict()`, those
    values are state dicts.
    """

    value: Any
    resize: Literal["keep"] | Callable[[list[Any], int, int], Any] | None = field(
        default=None, kw_only=True
    )

    def __post_init__(self) -> None:
        if not callable(self.resize) and self.resize not in (None, "keep"):
            raise ArgumentError(
                f'`resize` is {self.resize!r}. Pass "keep", or a function of the saved values, the '
                "rank and the world size."
            )


def own_rank(space: object = None) -> tuple[int, int]:
    """The rank and world size by the process group, the launcher or the space, in that order."""
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    launch = find_launch()
    if launch.world_size not in (None, 1):
        return launch.rank or 0, launch.world_size or 1
    client = client_if_reader(space)
    if client is not None and client.rank is not None:
        return client.rank, len(client.directory.peers)
    return 0, 1


def savers(space: object) -> int | None:
    """How many ranks take part in a save through `space`, or None if no space was given."""
    client = client_if_reader(space)
    if client is None:
        return None
    return 1 if client.rank is None else len(client.directory.peers)
