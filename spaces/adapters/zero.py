"""`ZeroRedundancyOptimizer`, of which each rank has the whole state of some parameters.

That state is in an inner optimizer, and is saved and loaded there under the parameters' names. The
groups are those of the outer optimizer, which are the same on all ranks. So a checkpoint is that
of a plain optimizer, and nothing is gathered.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch.optim import Optimizer

from spaces.adapters.shards import loaded_class
from spaces_core.errors import LayoutError

# Under this key, each rank publishes a note that its share of the state is there.
SHARES = "zero_shares"


def _zero_class() -> Any:
    module = "torch.distributed.optim.zero_redundancy_optimizer"
    return loaded_class(module, "ZeroRedundancyOptimizer")


def is_zero(optimizer: object) -> bool:
    return isinstance(optimizer, _zero_class())


def stepper_of(optimizer: Any) -> Optimizer:
    """The optimizer that has this rank's state. For all but ZeRO, it is the one that was given."""
    if is_zero(optimizer):
        if optimizer._overlap_with_ddp:
            raise LayoutError(
                "A ZeroRedundancyOptimizer with overlap_with_ddp=True has no state that can be "
                "loaded again, even by torch. Build it with overlap_with_ddp=False."
            )
        optimizer = optimizer.optim
    stepper: Optimizer = optimizer
    return stepper


def has_usual_state_dict(optimizer: Optimizer) -> bool:
    """Whether no subclass or hook adds to what ZeRO saves and loads."""
    kind, base = type(optimizer), _zero_class()
    return (
        kind.state_dict is base.state_dict
        and kind.load_state_dict is base.load_state_dict
        and not optimizer._optimizer_state_dict_post_hooks
        and not optimizer._optimizer_load_state_dict_pre_hooks
    )


def refuse_unless_it_gathers(optimizer: Optimizer, key: str) -> None:
    """Call this before using `state_dict`, as ZeRO's gives whatever was last consolidated."""
    if is_zero(optimizer) and type(optimizer).state_dict is _zero_class().state_dict:
        raise LayoutError(
            f"{key!r} is a ZeroRedundancyOptimizer whose state is not only that of its model's "
            "parameters, so it cannot be saved in parts. Put the model in the same state, or call "
            "consolidate_state_dict() and use the optimizer's state_dict()."
        )


@contextmanager
def ungathered(optimizer: Optimizer) -> Iterator[None]:
    """A block in which ZeRO's `state_dict` gives only the groups, and so needs no consolidation."""
    if not is_zero(optimizer):
        yield
        return
    try:
        vars(optimizer)["state_dict"] = partial(Optimizer.state_dict, optimizer)
        yield
    finally:
        vars(optimizer).pop("state_dict", None)


def check_all_ranks_save(optimizer: Any, key: str, savers: int | None) -> None:
    if is_zero(optimizer) and savers is not None and savers < optimizer.world_size:
        raise LayoutError(
            f"The state of {key!r} is spread over {optimizer.world_size} ranks, but the save's "
            f"space has {savers}. Save it from all of those ranks."
        )


def share_of(optimizer: Any) -> dict[str, Any]:
    """The note that this rank publishes beside its share. Other optimizers have none."""
    if not is_zero(optimizer):
        return {}
    return {SHARES: {f"{optimizer.rank}_of_{optimizer.world_size}": True}}


def absent_ranks(notes: Collection[str]) -> list[int]:
    """Given the names of the notes that were found, the first few ranks that have left none."""
    size = next((note.rpartition("_of_")[2] for note in notes), "")
    ranks = range(min(int(size), len(notes) + 8)) if size.isdecimal() else ()
    found = set(notes)
    return [rank for rank in ranks if f"{rank}_of_{size}" not in found]
