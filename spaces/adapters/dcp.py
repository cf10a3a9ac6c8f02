"""The private parts of torch that reading and writing its checkpoints needs."""

from __future__ import annotations

import io
from collections.abc import Collection, Sequence
from typing import IO, Any

from torch import nn


def decoding(data: bytes, descriptors: Sequence[str]) -> IO[bytes]:
    """Undo the stream extensions that torch provides, such as zstd. Others raise ValueError."""
    # DCP is slow to import, and few checkpoints need this.
    from torch.distributed.checkpoint._extension import ExtensionRegistry

    stream: IO[bytes] = io.BytesIO(data)
    extension: Any
    for extension in ExtensionRegistry().from_descriptor_list(descriptors):
        stream = extension.transform_from(stream)
    return stream


def computes_state(module: nn.Module, prefix: str, known: Collection[str]) -> bool:
    """Whether a module's own state dict may differ from its tensors under the `known` keys."""
    kind = type(module)
    if not kind.state_dict.__module__.startswith("torch."):
        return True
    for hook in module._state_dict_hooks.values():
        # The hooks of torch's wrappers only gather and rename, and are added privately.
        home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
        if getattr(hook, "_from_public_api", False) or not home.startswith("torch."):
            return True
    if kind._save_to_state_dict is nn.Module._save_to_state_dict:
        return False
    found: dict[str, Any] = {}
    module._save_to_state_dict(found, prefix, True)
    return any(key not in known and not key.endswith("_extra_state") for key in found)
