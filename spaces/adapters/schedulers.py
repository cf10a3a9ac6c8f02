"""Puts a learning rate scheduler at a step, for a checkpoint that has no state that suits it."""

from __future__ import annotations

import copy
import inspect
import warnings
from typing import Any

from spaces_core.errors import LayoutError


def is_scheduled(optimizer: Any) -> bool:
    """Whether one of torch's schedulers was made for an optimizer, or for one inside it."""
    while optimizer is not None and not hasattr(optimizer.step, "_wrapped_by_lr_sched"):
        optimizer = vars(optimizer).get("optimizer")
    return optimizer is not None


def needs_metrics(scheduler: Any) -> bool:
    """Such a scheduler's rates depend on past evaluations, and so cannot be computed again."""
    return "metrics" in inspect.signature(scheduler.step).parameters


def advance(scheduler: Any, count: int) -> None:
    """Step a scheduler until it has taken `count` steps in all."""
    # DeepSpeed's schedulers count from -1.
    taken = getattr(scheduler, "last_epoch", getattr(scheduler, "last_batch_iteration", -1) + 1)
    if taken > count:
        raise LayoutError(
            f"The checkpoint has no state for this {type(scheduler).__name__}, which has taken "
            f"{taken} steps and cannot go back to {count}. Restore into a new scheduler."
        )
    # Many schedulers compute each rate from the one before, which a load may have replaced.
    for name, key in ("base_lrs", "initial_lr"), ("_last_lr", "lr"):
        for group, rate in zip(scheduler.optimizer.param_groups, getattr(scheduler, name, ())):
            if key in group:
                group[key] = copy.copy(rate)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of")
        for _ in range(count - taken):
            scheduler.step()
