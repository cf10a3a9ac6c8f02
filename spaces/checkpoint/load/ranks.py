"""Reads what the ranks saved for themselves: their own buffers, and their `PerRank` values."""

from __future__ import annotations

from typing import Any

from spaces.checkpoint.load.naming import KeyMatch
from spaces.checkpoint.state.per_rank import OWN_BUFFERS
from spaces.checkpoint.state.tree import Tree
from spaces.sources.paths import Path, key_of, nest, stem_of
from spaces_core.errors import LayoutError


def choose_own_buffers(saved: KeyMatch, tree: Tree) -> None:
    """Take a buffer from this rank's own copy if there is one, and hide all those copies."""
    stem = f"{OWN_BUFFERS}."
    copies = {key for key in saved.source.tensors if key.startswith(stem)}
    if not copies:
        return
    saved.used |= copies
    for key in copies & saved.origins.keys():
        del saved.origins[key], saved.tensors[key], saved.paths[key]
    for key, origin in saved.origins.items():
        own = f"{stem}{tree.rank_key()}.{origin}"
        if key in tree.entries and isinstance(origin, str) and own in copies:
            saved.used.add(origin)
            saved.origins[key] = own


def resized_value(saved: KeyMatch, tree: Tree, prefix: str, path: Path) -> Any:
    """This rank's value for a `PerRank` that another number of ranks has saved."""
    resize, (rank, size) = tree.markers[path].resize, tree.rank_and_size()
    if not callable(resize):
        raise LayoutError(
            f"{key_of(path)!r} was saved by each of {saved.other_sizes[path]} ranks, and this job "
            f"has {size}. The state was not changed. Give its PerRank a function "
            "`resize(saved_values, rank, world_size)` that makes each rank's value, or "
            '`resize="keep"` to go on with the values that the ranks have now.'
        )
    return resize(_values_of_all_ranks(saved, prefix, path), rank, size)


def _values_of_all_ranks(saved: KeyMatch, prefix: str, path: Path) -> list[Any]:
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
