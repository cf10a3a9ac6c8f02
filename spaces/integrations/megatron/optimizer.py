"""Megatron's optimizers as one plain AdamW, whose state points into theirs.

The distributed optimizer keeps a range of each flattened parameter, so its state needs no gather.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from megatron.core.optimizer import (
    ChainedOptimizer,
    DistributedOptimizer,
    Float16OptimizerWithFloat16Params,
    FP32Optimizer,
)

import spaces
from spaces.adapters.windows import Part, WindowedTensor
from spaces.integrations.megatron.layout import Piece, grouped

MOMENTS = ("exp_avg", "exp_avg_sq")
_SETTINGS = ("lr", "betas", "eps", "weight_decay")
# If these were saved, they would turn off the fused kernels of a torch optimizer that loads them.
_EXECUTION = ("foreach", "fused", "capturable")
_UNSUPPORTED = ("optimizer_cpu_offload", "use_precision_aware_optimizer")


class _Share(NamedTuple):
    """What this rank optimizes of one parameter."""

    # The float32 tensor that is stepped, and where it begins in the flattened parameter.
    master: torch.Tensor
    start: int
    # The torch optimizer that steps it, and its group's number there.
    inner: Any
    group: int

    def memory(self, key: str | None) -> torch.Tensor:
        """The master, or one of its moments. Before the first step, those are zeros."""
        if key is None:
            return self.master
        state = self.inner.state[self.master]
        if not state:
            state.update({name: torch.zeros_like(self.master) for name in MOMENTS})
            if _counts_by_parameter(self.inner):
                state["step"] = torch.zeros(())
        moment: torch.Tensor = state[key]
        return moment


def _counts_by_parameter(inner: object) -> bool:
    """The fused Adam of Transformer Engine and of Apex counts its steps in each group instead."""
    return isinstance(inner, torch.optim.Adam)


def _unchained(optimizer: Any) -> Iterator[Any]:
    if isinstance(optimizer, ChainedOptimizer):
        for one in optimizer.chained_optimizers:
            yield from _unchained(one)
        return
    kinds = DistributedOptimizer, Float16OptimizerWithFloat16Params, FP32Optimizer
    if not isinstance(optimizer, kinds):
        raise spaces.ArgumentError(
            f"`optimizer` is a {type(optimizer).__name__}. Pass what get_megatron_optimizer gave."
        )
    config = optimizer.config
    refused = [name for name in _UNSUPPORTED if getattr(config, name)]
    if refused or config.optimizer != "adam":
        what = refused[0] if refused else f"optimizer={config.optimizer!r}"
        raise spaces.SettingError(
            f"MegatronState cannot handle {what}. It takes Adam, with its state in float32 beside "
            "the model."
        )
    yield optimizer


class Masters:
    """Finds the memory in which this rank keeps each piece's exact values, and their moments."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizers = [] if optimizer is None else list(_unchained(optimizer))
        # None stands for a parameter of which other ranks optimize everything.
        self._shares: dict[torch.Tensor, _Share | None] = {}
        for one in self.optimizers:
            if not one.is_stub_optimizer:
                self._add(one)

    def _add(self, optimizer: Any) -> None:
        inner, groups = optimizer.optimizer, optimizer.optimizer.param_groups
        numbers = {master: at for at, group in enumerate(groups) for master in group["params"]}
        starts: dict[torch.Tensor, int] = {}
        if isinstance(optimizer, DistributedOptimizer):
            for by_dtype in optimizer.gbuf_ranges:
                for bucket in chain(*by_dtype.values()):
                    starts |= {p: own["param"].start for p, own in bucket["param_map"].items()}
            self._shares |= {param: None for one in optimizer.buffers for param in one.params}
            params = optimizer.model_float16_groups + optimizer.model_fp32_groups
            masters = optimizer.shard_fp32_from_float16_groups + optimizer.shard_fp32_groups
        elif isinstance(optimizer, Float16OptimizerWithFloat16Params):
            params = optimizer.float16_groups + optimizer.fp32_from_fp32_groups
            masters = optimizer.fp32_from_float16_groups + optimizer.fp32_from_fp32_groups
        else:
            params = masters = [group["params"] for group in groups]
        for some_params, some_masters in zip(params, masters, strict=True):
            for param, master in zip(some_params, some_masters, strict=True):
                self._shares[param] = _Share(master, starts.get(param, 0), inner, numbers[master])

    def shares(self, pieces: Iterable[Piece]) -> list[_Share]:
        tensors = dict.fromkeys(piece.tensor for piece in pieces)
        return [share for share in map(self._shares.get, tensors) if share is not None]

    def tensor(self, pieces: Sequence[Piece], key: str | None = None) -> WindowedTensor:
        """The global tensor of one name's pieces, or the moment `key` of that tensor."""
        parts: list[Part] = []
        for tensor, own in grouped(pieces, lambda piece: piece.tensor).items():
            share = self._shares.get(tensor)
            if share is not None:
                span = share.start, share.start + share.master.numel()
                windows = [window for piece in own for window in piece.windows(*span)]
                parts.append((partial(share.memory, key), windows))
            elif tensor not in self._shares and key is None:
                windows = [window for piece in own for window in piece.windows(0, tensor.numel())]
                parts.append((tensor.detach, windows))
        kinds = {torch.float32 if p.tensor in self._shares else p.tensor.dtype for p in pieces}
        if len(kinds) > 1:
            raise _mixed(pieces[0].name, "Only some are frozen")
        whole: WindowedTensor = WindowedTensor(pieces[0].shape, kinds.pop(), parts)
        return whole

    @torch.no_grad()
    def copy_to_model(self) -> None:
        """Do what a step does after it has changed the masters, short of the all-gather."""
        for param, share in self._shares.items():
            if share is not None and param.dtype != share.master.dtype:
                own = param.view(-1)[share.start : share.start + share.master.numel()]
                own.copy_(share.master.view(-1))


def _mixed(name: str, problem: str) -> spaces.LayoutError:
    return spaces.LayoutError(
        f"Megatron stacks several layers' parameters as {name!r}. {problem}, which one tensor "
        "cannot express. Set hetereogenous_dist_checkpoint=True in the TransformerConfig."
    )


class OptimizerState:
    """Stands in a state for Megatron's optimizer, and hands out the plain one that mirrors it."""

    def __init__(
        self,
        masters: Masters,
        pieces: Mapping[str, Sequence[Piece]],
        weights: Mapping[str, torch.Tensor],
    ) -> None:
        # For each weight of which this rank optimizes a part, its shares and its moments.
        self._own: dict[torch.Tensor, tuple[list[_Share], dict[str, WindowedTensor]]] = {}
        # The count of steps that the last load has brought.
        self.loaded_steps = 0
        members: dict[tuple[Any, int], list[torch.Tensor]] = {}
        for name, own in pieces.items():
            shares = masters.shares(own)
            if len({(share.inner, share.group) for share in shares}) > 1:
                raise _mixed(name, "They are in different parameter groups")
            if shares:
                weights[name].requires_grad_()
                members.setdefault((shares[0].inner, shares[0].group), []).append(weights[name])
                self._own[weights[name]] = shares, {k: masters.tensor(own, k) for k in MOMENTS}
        self._groups = sorted(members, key=lambda group: group[1])
        self._inners = [one.optimizer for one in masters.optimizers if not one.is_stub_optimizer]
        is_decoupled = all(one.config.decoupled_weight_decay for one in masters.optimizers)
        kind = torch.optim.AdamW if is_decoupled else torch.optim.Adam
        self._plain = kind([{"params": members[at]} for at in self._groups] or [{"params": []}])

    def state_dict(self) -> Any:
        for (inner, number), group in zip(self._groups, self._plain.param_groups):
            group.update({key: inner.param_groups[number][key] for key in _SETTINGS})
            for key in _EXECUTION:
                group.pop(key, None)
        # Megatron steps all parameters together, so one tensor serves as the count of each.
        step = torch.tensor(float(max(map(_steps_of, self._inners), default=0)))
        for weight, (_, moments) in self._own.items():
            self._plain.state[weight] = {"step": step, **moments}
        return self._plain

    def load_state_dict(self, plain: Any) -> None:
        """The moments have been filled in place. This passes on the settings and the count."""
        for (inner, number), group in zip(self._groups, plain.param_groups):
            if group["maximize"]:
                raise spaces.SettingError("The saved optimizer has maximize=True, unlike Megatron.")
            inner.param_groups[number].update({key: group[key] for key in _SETTINGS})
        step = next((float(state["step"]) for state in plain.state.values() if state), 0.0)
        self.loaded_steps = int(step)
        for weight, (shares, _) in self._own.items():
            for share in shares:
                if not plain.state.get(weight):
                    for key in MOMENTS:
                        share.memory(key).zero_()
                if _counts_by_parameter(share.inner):
                    share.inner.state[share.master]["step"] = torch.tensor(step)
                else:
                    share.inner.param_groups[share.group]["step"] = int(step)


def _steps_of(inner: Any) -> float:
    counters = inner.state.values() if _counts_by_parameter(inner) else inner.param_groups
    return next((float(one["step"]) for one in counters if "step" in one), 0.0)
