"""Reads what every rank saved under a `PerRank`, for a job that has another number of ranks."""

from __future__ import annotations

from typing import Any

from spaces.checkpoint.read.naming import Saved
from spaces.checkpoint.state.paths import Path, nest, stem_of


def values_of_all_ranks(saved: Saved, prefix: str, path: Path) -> list[Any]:
    """By rank, with None for a rank that did not have the key."""
    size, stem = saved.other_sizes[path], prefix + stem_of(path)
    source = saved.source
    keys_by_rank: dict[str, list[str]] = {}
    for key in source.paths or [*source.tensors, *sorted(source.values)]:
        if key.startswith(stem):
            keys_by_rank.setdefault(key[len(stem) :].partition(".")[0], []).append(key)
    names = [f"rank_{rank}_of_{size}" for rank in range(size)]
    keys = [key for name in names for key in keys_by_rank.get(name, ())]
    saved.used.update(keys)
    plain = [key for key in keys if key in source.values]
    found = dict(zip(plain, source.read_values(plain)))
    found |= {key: source.read_tensor(key) for key in keys if key in source.tensors}

    def value_of(name: str) -> Any:
        if name not in keys_by_rank:
            return None
        items = []
        for key in keys_by_rank[name]:
            steps = source.paths.get(key, ())
            if name not in steps:
                steps = tuple(key.split("."))
            # A key that is neither a tensor nor a plain value was an empty dict.
            items.append((steps[steps.index(name) + 1 :], found.get(key, {})))
        return nest(items)

    return [value_of(name) for name in names]
