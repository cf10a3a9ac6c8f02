"""Plain values, such as steps and hyperparameters, as pieces to publish."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from spaces.adapters.leaves import Leaf, is_leaf
from spaces_core.dtypes import VALUE
from spaces_core.geometry.boxes import Box
from spaces_core.host.values import encode
from spaces_core.limits import check_name
from spaces_core.manifest import TensorInfo
from spaces_server.store.pieces import Shard


class Packed(bytes):
    """A plain value as it is published."""

    def shard(self, name: str, memory: bytearray | None = None) -> Shard:
        """A piece that holds these bytes, in `memory` if that is given."""
        check_name(name)
        tensor = torch.frombuffer(memory or bytearray(self), dtype=torch.uint8)
        return Shard(TensorInfo(name, (len(self),), VALUE), Box.whole((len(self),)), tensor)


def pack(value: object, name: str) -> Packed:
    return Packed(encode(value, name))


def pack_values(entries: Mapping[str, Any]) -> dict[str, Leaf | Packed]:
    """A flat state dict with all but its leaves packed."""
    return {name: item if is_leaf(item) else pack(item, name) for name, item in entries.items()}
