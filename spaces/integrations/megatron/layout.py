"""Where each element of a Megatron model lies in the global tensors, by `sharded_state_dict()`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import (
    ShardedObject,
    ShardedTensor,
    ShardedTensorFactory,
    is_main_replica,
)

import spaces
from spaces.adapters.shards import FlatBox
from spaces_core.geometry.boxes import Box, Shape, linear_boxes, row_major


@dataclass(frozen=True, eq=False)
class Piece:
    """A box of the global tensor `name`, which lies in `tensor` from the element `start` on."""

    name: str
    shape: Shape
    box: Box
    # A parameter or a buffer of the model.
    tensor: torch.Tensor
    start: int
    # Whether the rows are a vocabulary, which Megatron pads.
    is_vocabulary: bool

    def rows(self, first: int, count: int, name: str, total: int, at: int) -> Iterator[Piece]:
        """This piece's part of some global rows, as the rows from `at` on of another tensor."""
        (own, *offset), (length, *rest) = self.box.offset, self.box.length
        low, high = max(first, own), min(first + count, own + length)
        if low < high:
            box = Box((at + low - first, *offset), (high - low, *rest))
            start = self.start + (low - own) * (self.box.volume // length)
            yield replace(self, name=name, shape=(total, *self.shape[1:]), box=box, start=start)

    def windows(self, start: int, end: int) -> Iterator[FlatBox]:
        """The piece's boxes in a tensor that holds this range of the flattened `tensor`."""
        low, high = max(start, self.start), min(end, self.start + self.box.volume)
        if low >= high:
            return
        at = low - start
        for box in linear_boxes(self.box.length, low - self.start, high - self.start):
            offset = tuple(map(sum, zip(self.box.offset, box.offset)))
            yield FlatBox(Box(offset, box.length), at, row_major(box.length))
            at += box.volume


class _Extra(NamedTuple):
    module: Any
    # Whether this rank's replica is the one to save.
    is_main: bool


class ExtraStates:
    """The modules' extra state, such as the scales of fp8 layers, by its global keys."""

    def __init__(self) -> None:
        self.modules: dict[str, _Extra] = {}

    def state_dict(self) -> dict[str, Any]:
        """A tuple makes each state one value, whose size the loading job need not know."""
        mains = {key: extra.module for key, extra in self.modules.items() if extra.is_main}
        states = {key: module.get_extra_state() for key, module in mains.items()}
        return {key: (state,) for key, state in states.items() if not _is_empty(state)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key in self.modules.keys() & state.keys():
            self.modules[key].module.set_extra_state(state[key][0])


def _is_empty(state: object) -> bool:
    return state is None or (isinstance(state, torch.Tensor) and not state.numel())


def describe(chunks: Iterable[Any]) -> tuple[list[Piece], ExtraStates]:
    """The pieces and the extra state of a rank's unwrapped model chunks."""
    pieces, extras = list[Piece](), ExtraStates()
    for chunk in chunks:
        # This comes first, because it moves a router's bias to new memory in float32.
        entries = chunk.sharded_state_dict()
        tensors = {one.data_ptr(): one for one in chain(chunk.parameters(), chunk.buffers())}
        for key, entry in entries.items():
            if isinstance(entry, ShardedObject) and key.endswith("_extra_state"):
                module = chunk.get_submodule(key.rpartition(".")[0])
                extras.modules[entry.unique_key] = _Extra(module, is_main_replica(entry.replica_id))
            elif isinstance(entry, (ShardedTensor, ShardedTensorFactory)):
                built = entry.build() if isinstance(entry, ShardedTensorFactory) else entry
                tensor = tensors.get(entry.data.data_ptr())
                pieces += (_piece(key, shard, tensor) for shard in nested_values([built]))
            else:
                raise spaces.LayoutError(
                    f"The model's sharded_state_dict() has a {type(entry).__name__} under {key!r}, "
                    "which is neither a tensor nor a module's extra state. Take it out of there, "
                    "and give it a key of its own in the state."
                )
    return pieces, extras


def _piece(key: str, shard: Any, tensor: torch.Tensor | None) -> Piece:
    data = shard.data
    if tensor is not None and isinstance(shard, ShardedTensor) and data.dtype == tensor.dtype:
        start = (data.data_ptr() - tensor.data_ptr()) // tensor.itemsize
        is_inside = 0 <= start <= tensor.numel() - data.numel()
        if is_inside and data.is_contiguous() and tensor.is_contiguous():
            box = Box(tuple(shard.global_offset), (1,) * shard.prepend_axis_num + tuple(data.shape))
            shape, is_vocabulary = tuple(shard.global_shape), shard.allow_shape_mismatch
            return Piece(shard.key, shape, box, tensor, start, is_vocabulary)
    raise spaces.LayoutError(
        f"The model's sharded_state_dict() gives a copy or a rearranged view of {key!r}, so a load "
        "could not reach the parameter. Use a layer that gives its own memory, such as "
        "SequentialMLP in place of the legacy GroupedMLP."
    )


def unpadded(pieces: Sequence[Piece], vocab_size: int | None) -> tuple[list[Piece], list[Piece]]:
    """The pieces without the vocabulary's padding, and the padding as tensors of its own."""
    kept, padding = list[Piece](), list[Piece]()
    for piece in pieces:
        if vocab_size is None or not piece.is_vocabulary:
            kept.append(piece)
            continue
        extra = piece.shape[0] - vocab_size
        # A rank that has only padding still has to know the tensor.
        nothing = Box((0,) * len(piece.shape), (0, *piece.shape[1:]))
        empty = replace(piece, shape=(vocab_size, *piece.shape[1:]), box=nothing)
        kept += list(piece.rows(0, vocab_size, piece.name, vocab_size, 0)) or [empty]
        padding += piece.rows(vocab_size, extra, f"{piece.name}.{extra}_rows", extra, 0)
    return kept, padding


def grouped(pieces: Iterable[Piece], key: Callable[[Piece], Any]) -> dict[Any, list[Piece]]:
    found: dict[Any, list[Piece]] = {}
    for piece in pieces:
        found.setdefault(key(piece), []).append(piece)
    return found
