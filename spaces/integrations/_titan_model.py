"""A torchtitan model's state, with the keys of its `state_dict` and without its gathers.

torchtitan keeps the query, key and value projections in one parameter, whose rows alternate between
them. Its `state_dict` gathers that parameter on every rank and copies three tensors out of it. Here
each of the three is described as the rows of the live parameter that this rank holds.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint import ChunkStorageMetadata, WriteItem
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torchtitan.components.checkpointer.utils import canonical_fqn
from torchtitan.models.common.attention import FusedQKVLinear

from spaces.adapters.leaves import localize
from spaces.adapters.shards import LocalShards


class Parts(nn.Module):
    """Stands in a state for all of a rank's pipeline stages, or for its whole model.

    It has their parameters under their own names, by which the optimizers' state is keyed.
    """

    def __init__(self, parts: Sequence[nn.Module]) -> None:
        super().__init__()
        self._parts = list(parts)
        for part in parts:
            for name, param in part.named_parameters(remove_duplicate=False):
                *steps, last = canonical_fqn(name).split(".")
                owner: nn.Module = self
                for step in steps:
                    if not hasattr(owner, step):
                        owner.add_module(step, nn.Module())
                    owner = getattr(owner, step)
                owner.register_parameter(last, param)
        self._fused = [m for part in parts for m in part.modules() if isinstance(m, FusedQKVLinear)]

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as hooks, torch.no_grad():
            for module in self._fused:
                # A child's hook runs before its parent's, which then finds nothing to gather.
                hook = partial(_describe_projections, module)
                hooks.enter_context(module.wqkv.register_state_dict_post_hook(hook))
            # A save with `overlap` knows by identity which entries the optimizer trains.
            states = [part.state_dict(keep_vars=True) for part in self._parts]
        return {key: value for state in states for key, value in state.items()}

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Parameters have been filled in place. Any other entry may be a copy that a hook made."""
        rest = {k: v for k, v in state_dict.items() if not isinstance(v, (nn.Parameter, _Rows))}
        for part in self._parts:
            part.load_state_dict(rest, strict=False)


def _describe_projections(
    fused: Any, linear: nn.Module, state: dict[str, Any], prefix: str, metadata: object
) -> None:
    head, queries = fused.head_dim, fused.heads_per_kv * fused.head_dim
    runs = {"wq": (0, queries), "wk": (queries, head), "wv": (queries + head, head)}
    for kind in ("weight", "bias"):
        if prefix + kind in state:
            held = localize(state.pop(prefix + kind), repr(prefix + kind))
            for name, (start, length) in runs.items():
                rows = _Rows(held, start, length, period=queries + 2 * head)
                state[f"{prefix.removesuffix('wqkv.')}{name}.{kind}"] = rows


class _Rows:
    """The tensor made of `length` rows from `start` on, out of every `period` rows of another.

    It lists its shards by DCP's protocol.
    """

    def __init__(self, held: LocalShards, start: int, length: int, period: int) -> None:
        self.shape = torch.Size((held.shape[0] // period * length, *held.shape[1:]))
        self.dtype = held.dtype
        self._chunks: list[ChunkStorageMetadata] = []
        self._shards: list[torch.Tensor] = []
        for box, tensor in held.boxes:
            top, bottom = box.offset[0], box.offset[0] + box.length[0]
            for group in range(top // period, (bottom - 1) // period + 1):
                first = group * period + start
                low, high = max(first, top), min(first + length, bottom)
                if low < high:
                    shard = tensor.detach()[low - top : high - top]
                    offset = torch.Size((group * length + low - first, *box.offset[1:]))
                    self._chunks.append(ChunkStorageMetadata(offset, shard.shape))
                    self._shards.append(shard)

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return self._chunks

    def __get_tensor_shard__(self, index: MetadataIndex) -> torch.Tensor:
        return self._shards[index.index or 0]

    def __create_write_items__(self, key: str, _: object) -> list[WriteItem]:
        properties = TensorProperties(dtype=self.dtype)
        return [
            WriteItem(
                MetadataIndex(key, chunk.offsets, number),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shape),
            )
            for number, chunk in enumerate(self._chunks)
        ]
