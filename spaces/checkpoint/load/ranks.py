"""Carries each `PerRank` of a state over from a checkpoint that another number of ranks saved."""

from __future__ import annotations

from typing import Any

from spaces.checkpoint.load.naming import KeyMatch
from spaces.checkpoint.load.requests import Requests
from spaces.checkpoint.state.tree import Tree
from spaces.sources.paths import Path, is_inside, key_of, nest, stem_of
from spaces_core.errors import LayoutError


def resize_per_rank(tree: Tree, requests: Requests) -> tuple[dict[Path, Any], list[str]]:
    """Returns this rank's results of the `resize` functions, and the keys that stay as they are."""
    saved, resized, kept = requests.saved, {}, []
    for path, saved_size in saved.other_sizes.items():
        resize, (rank, size) = tree.markers[path].resize, tree.rank_and_size()
        inside = (key for key, entry in tree.entries.items() if is_inside(entry.path, [path]))
        if resize == "keep" or saved.unmapped.issuperset(inside):
            kept.append(key_of(path))
        elif saved_size == size:
            requests.missing.append(stem_of(path) + tree.per_rank[path])
        elif callable(resize):
            resized[path] = resize(_values_of_all_ranks(saved, path), rank, size)
        else:
            raise LayoutError(
                f"{key_of(path)!r} was saved by each of {saved_size} ranks, and this job has "
                f"{size}. The state was not changed. Give its PerRank a function "
                "`resize(saved_values, rank, world_size)` that makes each rank's value, or "
                '`resize="keep"` to go on with the values that the ranks have now.'
            )
    return resized, kept


def _values_of_all_ranks(saved: KeyMatch, path: Path) -> list[Any]:
    """The saved values in the order of their ranks, with None for a rank that had no such key."""
    size, stem, contents = saved.other_sizes[path], saved.prefix + stem_of(path), saved.contents
    keys_by_rank: dict[str, list[str]] = {}
    for key in contents.keys:
        if key.startswith(stem):
            keys_by_rank.setdefault(key[len(stem) :].partition(".")[0], []).append(key)
    ranks = [f"rank_{rank}_of_{size}" for rank in range(size)]
    keys = [key for rank in ranks for key in keys_by_rank.get(rank, ())]
    saved.used.update(filter(contents.__contains__, keys))
    plain = [key for key in keys if key in contents.values]
    found = dict(zip(plain, contents.read_values(plain)))
    found |= {key: contents.read_tensor(key) for key in keys if key in contents.tensors}

    def value_of(rank: str) -> Any:
        items = []
        for key in keys_by_rank[rank]:
            steps = contents.catalog.paths.get(key, ())
            if rank not in steps:
                steps = tuple(key.split("."))
            # A key that is neither a tensor nor a plain value was an empty dict.
            items.append((steps[steps.index(rank) + 1 :], found.get(key, {})))
        return nest(items)

    return [value_of(rank) if rank in keys_by_rank else None for rank in ranks]
