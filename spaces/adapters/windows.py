"""A tensor without memory of its own, whose boxes lie inside a framework's tensors.

It lets a plug-in show fused, padded or flattened weights as the parameters of an ordinary module.
The memory is looked up at each use, so the framework may move or replace it at any time.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from spaces.adapters.shards import FlatBox, LocalShards, boxes_in
from spaces_core.errors import LayoutError
from spaces_core.geometry.boxes import Shape

# A function that gives a contiguous tensor, and the boxes that lie in that tensor.
Part = tuple[Callable[[], torch.Tensor], Sequence[FlatBox]]


class WindowedTensor(torch.Tensor):
    """It can be published, saved and loaded, but takes part in no computation."""

    _parts: Sequence[Part]
    _kind: tuple[Shape, torch.dtype]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, shape: Shape, dtype: torch.dtype, parts: Sequence[Part]) -> Any:
        tensor: Any = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype)
        tensor._parts, tensor._kind = parts, (shape, dtype)
        return tensor

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.ops.aten.detach.default:
            return type(args[0])(*args[0]._kind, args[0]._parts)
        raise LayoutError(f"{args[0]!r} only points into a framework's memory, and has no {func}.")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"WindowedTensor({list(self._kind[0])}, {self._kind[1]})"

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        boxes = (window.box for _, windows in self._parts for window in windows)
        return [ChunkStorageMetadata(*map(torch.Size, box)) for box in boxes]

    def is_elsewhere(self) -> bool:
        return not any(windows for _, windows in self._parts)

    def local_shards(self, label: str) -> LocalShards:
        boxes = []
        for memory, windows in self._parts:
            boxes += boxes_in(memory(), windows, label)
        return LocalShards(*self._kind, boxes)


def with_weights(root: nn.Module, weights: Mapping[str, torch.Tensor]) -> nn.Module:
    """Make each weight the parameter of its name, and add the modules on the way to it."""
    for name, weight in weights.items():
        *path, last = name.split(".")
        module: Any = root
        for step in path:
            if step not in module._modules:
                module._modules[step] = nn.Module()
            module = module._modules[step]
        module._parameters[last] = weight
    return root
