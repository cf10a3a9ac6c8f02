"""Joins the optimizers that pipeline stages save under one key, each with its own parameters."""

from __future__ import annotations

from collections.abc import Sequence

from spaces.checkpoint.save.messages import LocalPlan


def renumber_groups(plans: Sequence[LocalPlan]) -> list[dict[str, str]]:
    """Give groups of different parameters different numbers, in the ranks' plans.

    For each rank, it gives a dict from each new key to the key that the rank itself uses.
    """
    own_keys: list[dict[str, str]] = [{} for _ in plans]
    for optimizer in dict.fromkeys(key for plan in plans for key in plan.optimizers):
        stem = f"{optimizer}.param_groups.".removeprefix(".")
        numbers: dict[tuple[int, str], int] = {}
        for plan, own in zip(plans, own_keys):
            new: dict[int, int] = {}
            while f"{stem}{len(new)}.params" in plan.metas:
                old = len(new)
                group = old, plan.metas[f"{stem}{old}.params"].identity
                new[old] = numbers.setdefault(group, len(numbers))
            if any(old != number for old, number in new.items()):
                own |= _rename(plan, stem, new)
    return own_keys


def _rename(plan: LocalPlan, stem: str, numbers: dict[int, int]) -> dict[str, str]:
    keys: dict[str, str] = {}
    paths = {}
    for key, path in plan.paths.items():
        if key.startswith(stem):
            old, _, setting = key.removeprefix(stem).partition(".")
            at = path.index("param_groups") + 1
            path = (*path[:at], numbers[int(old)], *path[at + 1 :])
            keys[key] = f"{stem}{numbers[int(old)]}.{setting}"
        paths[keys.get(key, key)] = path
    metas = {keys.get(key, key): meta for key, meta in plan.metas.items()}
    plan.paths.clear()
    plan.paths.update(paths)
    plan.metas.clear()
    plan.metas.update(metas)
    return {new: old for old, new in keys.items()}
