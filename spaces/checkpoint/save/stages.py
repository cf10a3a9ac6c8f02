"""Joins the optimizers that pipeline stages save under one key."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from spaces.checkpoint.assignment import LocalTensorMeta


def renumber_groups(offers: Sequence[dict[str, Any]]) -> list[dict[str, str]]:
    """Give groups of different parameters different numbers, in the ranks' offers.

    Gives each rank's own key for each key that was changed.
    """
    originals: list[dict[str, str]] = [{} for _ in offers]
    for optimizer in dict.fromkeys(key for offer in offers for key in offer["optimizers"]):
        stem = f"{optimizer}.param_groups.".removeprefix(".")
        numbers: dict[tuple[int, str], int] = {}
        for offer, own in zip(offers, originals):
            new: dict[int, int] = {}
            while (meta := offer["metas"].get(f"{stem}{len(new)}.params")) is not None:
                group = len(new), LocalTensorMeta(*meta).identity
                new[group[0]] = numbers.setdefault(group, len(numbers))
            if any(old != number for old, number in new.items()):
                own |= _rename(offer, stem, new)
    return originals


def _rename(offer: dict[str, Any], stem: str, numbers: dict[int, int]) -> dict[str, str]:
    keys: dict[str, str] = {}
    paths = {}
    for key, path in offer["paths"].items():
        if key.startswith(stem):
            old, _, setting = key.removeprefix(stem).partition(".")
            at = path.index("param_groups") + 1
            path = (*path[:at], numbers[int(old)], *path[at + 1 :])
            keys[key] = f"{stem}{numbers[int(old)]}.{setting}"
        paths[keys.get(key, key)] = path
    offer["paths"] = paths
    offer["metas"] = {keys.get(key, key): meta for key, meta in offer["metas"].items()}
    return {new: old for old, new in keys.items()}
