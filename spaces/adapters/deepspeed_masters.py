"""The master weights of DeepSpeed's optimizers, as ranges of the model's parameters.

DeepSpeed hands the torch optimizer flat tensors in place of the parameters. Each step changes
those masters, and then overwrites the model's weights with them.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.hooks import RemovableHandle

from spaces.adapters.shards import FlatShard, is_instance
from spaces_core.errors import LayoutError

OLDEST = (0, 20)


def refusal(mode: str, cure: str = "Use DeepSpeed's own save_checkpoint instead.") -> LayoutError:
    return LayoutError(f"tensor spaces does not support DeepSpeed's {mode}. {cure}")


class Master(NamedTuple):
    """A tensor that the torch optimizer steps."""

    group: int
    tensor: torch.Tensor
    # Each parameter, with the range of it that lies in the tensor. Many ranges are empty.
    parts: list[tuple[Any, FlatShard]]


def _cut(
    group: int, tensor: Any, params: Sequence[Any], offsets: Sequence[int] = (), rank: int = 0
) -> Master:
    """The master that is the `rank`-th equal part of some parameters, laid end to end."""
    begin, end, parts = rank * tensor.numel(), (rank + 1) * tensor.numel(), []
    for param, offset in zip(params, offsets or accumulate((p.numel() for p in params), initial=0)):
        low, high = max(begin, offset), min(end, offset + param.numel())
        start, length, at = (low - offset, high - low, low - begin) if low < high else (0, 0, 0)
        parts.append((param, FlatShard(tuple(param.shape), start, length, tensor, at)))
    return Master(group, tensor, parts)


def _stages_1_and_2(zero: Any) -> Iterator[Master]:
    # A parameter's `_hp_mapping` ignores the order that `round_robin_gradients` gives.
    for group, tensor in enumerate(zero.single_partition_of_fp32_groups):
        params, offsets = zero.round_robin_bit16_groups, zero.round_robin_bit16_offsets
        rank = dist.get_rank(zero.real_dp_process_group[group])
        yield _cut(group, tensor, params[group], offsets[group], rank)


def _stage_3(zero: Any) -> Iterator[Master]:
    for number, tensor in enumerate(zero.fp32_partitioned_groups_flat):
        rank, at, parts = dist.get_rank(zero.sub_group_process_groups[number]), 0, []
        for param in zero.fp16_groups[number]:
            size = param.ds_tensor.ds_numel
            start = min(rank * size, param.ds_numel)
            length = min(size, param.ds_numel - start)
            parts.append((param, FlatShard(tuple(param.ds_shape), start, length, tensor, at)))
            at += size
        yield Master(zero.sub_group_to_group_id[number], tensor, parts)


def _bfloat16(zero: Any) -> Iterator[Master]:
    for group, tensor in enumerate(zero.fp32_groups_flat_partition):
        rank = dist.get_rank(zero.real_dp_process_group[group])
        yield _cut(group, tensor, zero.bf16_groups[group], rank=rank)


def _fused(zero: Any) -> Iterator[Master]:
    for group, tensor in enumerate(zero.fp32_groups_flat):
        yield _cut(group, tensor, zero.fp16_groups[group])


def _unfused(zero: Any) -> Iterator[Master]:
    for group, tensors in enumerate(zero.fp32_groups):
        for param, tensor in zip(zero.fp16_groups[group], tensors):
            yield _cut(group, tensor, [param])


# A subclass, as for ZenFlow or SuperOffload, may keep its state elsewhere, so it is not listed.
_LAYOUTS: dict[str, Callable[[Any], Iterator[Master]]] = {
    "DeepSpeedZeroOptimizer": _stages_1_and_2,
    "DeepSpeedZeroOptimizer_Stage3": _stage_3,
    "BF16_Optimizer": _bfloat16,
    "FP16_Optimizer": _fused,
    "FP16_UnfusedOptimizer": _unfused,
}


def masters_of(zero: Any) -> Masters | None:
    """The masters of one of DeepSpeed's optimizers, or None for any other object."""
    if not is_instance(zero, "deepspeed.runtime.base_optimizer", "DeepSpeedOptimizer"):
        return None
    if "_spaces_masters" not in vars(zero):
        zero._spaces_masters = Masters(zero)
    masters: Masters = zero._spaces_masters
    return masters


class Masters:
    """All the masters that one rank has of an optimizer. Only the thread that trains uses it."""

    def __init__(self, zero: Any) -> None:
        self.zero = zero
        # Whether the weights may have been written since the masters last agreed with them.
        self._is_behind = False
        self._hook: RemovableHandle | None = None

    def checked(self) -> list[Master]:
        """The masters, unless DeepSpeed keeps them or their state in a way that is not known."""
        zero, version = self.zero, sys.modules["deepspeed"].__version__
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST:
            raise refusal(f"version {version}", "Install deepspeed {}.{} or later.".format(*OLDEST))
        if type(zero).__name__ not in _LAYOUTS:
            raise refusal(type(zero).__name__)
        if re.search(r"\.(muon|onebit)\.", type(zero.optimizer).__module__):
            raise refusal(type(zero.optimizer).__name__)
        if getattr(zero, "swap_optimizer", False):
            raise refusal("NVMe offload")
        if getattr(zero, "backup_optimizer", None) is not None:
            raise refusal("partial offload", "Set the `ratio` of `offload_optimizer` to 1.")
        if getattr(zero, "offloaded_states", None):
            raise refusal("offload_states()", "Call reload_states() first.")
        return self.tensors

    @cached_property
    def tensors(self) -> list[Master]:
        return list(_LAYOUTS.get(type(self.zero).__name__, lambda _: ())(self.zero))

    def expect_new_weights(self) -> None:
        """Call this before a write to the model's weights, which the next step would undo."""
        self.checked()
        self._is_behind = True
        if self._hook is None:
            before_step = self.zero.optimizer.register_step_pre_hook
            self._hook = before_step(lambda *_: self.take_new_weights())

    def take_new_weights(self) -> None:
        """An element that has not changed keeps the precision that only its master has."""
        if self._is_behind:
            for master, weight in self._pairs():
                weight = weight.to(master.device)
                master.copy_(torch.where(master.to(weight.dtype) == weight, master, weight))
            self._is_behind = False

    def give_to_weights(self) -> None:
        """Overwrite the weights, as a step does. In stages 1 and 2, that ends in an all-gather."""
        if _LAYOUTS[type(self.zero).__name__] in (_stages_1_and_2, _bfloat16):
            self.zero.update_lp_params()
        else:
            for master, weight in self._pairs():
                weight.copy_(master)
        self._is_behind = False

    def _pairs(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each range of a master, with the same range of the model's weight."""
        for _, tensor, parts in self.checked():
            flat = tensor.detach().view(-1)
            for param, (_, start, length, _, at, _) in parts:
                is_whole = getattr(param, "ds_tensor", None) is None
                weight = param.detach().view(-1)[start:] if is_whole else param.ds_tensor.detach()
                yield flat[at:][:length], weight[:length]
