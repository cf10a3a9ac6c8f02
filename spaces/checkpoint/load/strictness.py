"""Finds what a checkpoint holds for a module and no rank takes, which one rank cannot tell."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from spaces.checkpoint.load.plan import LoadPlan
from spaces_core.errors import LayoutError
from spaces_core.wording import abbreviate

# Each rank calls the first function. All get what the second function makes of the results.
Agree = Callable[[Callable[[], Any], Callable[[list[Any]], Any]], Any]


def check_all_taken(plan: LoadPlan, agree: Agree, *, strict: bool) -> None:
    """Every rank calls this before the plan's `finish`. All of them raise, or none does."""
    left_out, new = plan.left_out, plan.new_keys
    plan.require(())
    if not strict:
        return
    all_left_out, all_new = agree(lambda: (left_out, new), _unions)
    doubtful = {*all_left_out, *all_new}
    if not doubtful:
        return
    # A rank that passes a new key to an object cannot know yet whether the object takes it.
    used = doubtful & plan.saved.used
    placed, passed_on = agree(lambda: (sorted(used.difference(new)), new), _unions)
    taken = {*placed, *passed_on}
    lost = [repr(key) for key in all_left_out if key not in taken]
    if lost:
        raise LayoutError(
            f"{plan.saved.contents} holds {abbreviate(lost)}, for which no rank's state has a "
            "place. The state is partly loaded. Build the model as it was saved, or pass "
            "strict=False to go on without those keys."
        )
    plan.require(set(new).difference(placed))


def _unions(said: list[Any]) -> list[list[str]]:
    """Join the first lists of all ranks, and their second lists, with each key once."""
    return [list(dict.fromkeys(key for keys in column for key in keys)) for column in zip(*said)]
