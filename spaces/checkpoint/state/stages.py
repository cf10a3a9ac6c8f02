"""Weights that a config ties, but that lie in different pipeline stages.

`save_pretrained` writes a tied weight once. No rank has both copies here, so the ranks compare
checksums. A copy that was trained apart, or is sharded in another way, is written too.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from spaces.checkpoint.assignment import LocalTensorMeta
from spaces_client.plan.views import View


def split_ties(
    ties: Mapping[str, str], held: Collection[str], files: Mapping[str, View]
) -> dict[str, tuple[str, bool]]:
    """The keys of `files` that are tied to a key which is not `held` here.

    Each has the model's key that its tie leads to, and whether it is that weight itself.
    """
    split = {root for key, root in ties.items() if key not in held or root not in held}
    found = {}
    for key, view in files.items() if split else ():
        name = view.parts[0].info.name if len(view.parts) == 1 else ""
        if ties.get(name, name) in split:
            found[key] = ties.get(name, name), name not in ties
    return found


def repeated_keys(
    ties: Sequence[Mapping[str, Any]], metas: Sequence[Mapping[str, LocalTensorMeta]]
) -> list[str]:
    """The keys that only repeat the weight to which they are tied.

    For each rank, `ties` has its `split_ties`, each with the checksum of the rank's part added.
    """
    parts: dict[tuple[str, str, bool], set[object]] = {}
    for rank_ties, rank_metas in zip(ties, metas):
        for key, (root, is_root, checksum) in rank_ties.items():
            shape, dtype, boxes = rank_metas[key][:3]
            parts.setdefault((key, root, is_root), set()).add((shape, dtype, *boxes, checksum))
    roots = {root: found for (_, root, is_root), found in parts.items() if is_root}
    return [
        key
        for (key, root, is_root), found in parts.items()
        if not is_root and found == roots.get(root)
    ]
