"""The private parts of torch that reading and writing its checkpoints needs."""

from __future__ import annotations

import io
from collections.abc import Collection, Sequence
from typing import IO, Any

from torch import nn
from torch.distributed.checkpoint._extension import ExtensionRegistry
from torch.distributed.checkpoint.filesystem import _StorageInfo

# Where a record lies: relative_path, offset, length and transform_descriptors.
StorageInfo = _StorageInfo


def decode(data: bytes, descriptors: Sequence[str]) -> bytes:
    """Undo the stream extensions that torch itself provides. Raises ValueError for others."""
    stream: IO[bytes] = io.BytesIO(data)
    extension: Any
    for extension in ExtensionRegistry().from_descriptor_list(descriptors):
        stream = extension.transform_from(stream)
    return stream.read(-1)


def computed_keys(module: nn.Module, prefix: str, known: Collection[str]) -> list[str]:
    """Keys beyond `known` that this one module adds to a state dict, as quantized ones do."""
    if type(module)._save_to_state_dict is nn.Module._save_to_state_dict:
        return []
    found: dict[str, Any] = {}
    module._save_to_state_dict(found, prefix, True)
    return [key for key in found if key not in known and not key.endswith("_extra_state")]
