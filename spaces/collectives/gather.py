"""all_gather, which takes uneven lengths and moves each byte into a host only once."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch

from spaces.collectives.call import CollectiveCall, collective
from spaces.collectives.inputs import checked, ranges, slabs, whole, with_length
from spaces.collectives.ranks import balanced_split
from spaces.space import Spaces
from spaces_client.plan.views import View
from spaces_core.errors import IndexingError
from spaces_core.host.tensors import allocate


@collective
def all_gather(
    space: Spaces,
    tensor: torch.Tensor,
    dim: int = 0,
    *,
    hierarchical: bool = True,
    timeout: float | None = None,
) -> torch.Tensor:
    """Join all ranks' tensors along `dim`, in rank order, into a new tensor.

    Every rank of `space` calls this. The tensors' lengths along `dim` may differ, and `tensor` may
    be changed once the call returns. Backward gives each rank its own slice of the gradient, and
    communicates nothing. With `hierarchical`, the ranks of a host divide the other hosts' bytes
    among them and share them locally. `timeout` is in seconds, and is the space's by default.
    """
    call = CollectiveCall(space, "all_gather", timeout)
    own = checked(tensor, "The tensor of all_gather")
    if not -own.ndim <= operator.index(dim) < own.ndim:
        raise IndexingError(
            f"all_gather got dim={dim} for a tensor of shape {list(own.shape)}. Pass one of "
            "its dimensions, or add one with unsqueeze."
        )
    axis = operator.index(dim) % own.ndim
    sizes = ", ".join("*" if d == axis else str(n) for d, n in enumerate(own.shape))
    call.open(f"{own.dtype} [{sizes}]{'' if hierarchical else ', flat'}", whole(own))
    inputs = call.meet()
    places = ranges(view.shape[axis] for view in inputs)
    out = allocate(with_length(own.shape, axis, places[-1].stop), own.dtype, own.device)
    mine = places[call.space.rank]
    out.narrow(axis, mine.start, len(mine)).copy_(own)
    _fill(call, out, axis, inputs, places, hierarchical)
    tied: torch.Tensor = _Tie.apply(tensor, [out], axis, mine)  # type: ignore[no-untyped-call]
    call.finish()
    return tied


def _fill(
    call: CollectiveCall,
    out: torch.Tensor,
    axis: int,
    inputs: list[View],
    places: list[range],
    hierarchical: bool,
) -> None:
    def part(span: range) -> torch.Tensor:
        return out.narrow(axis, span.start, len(span))

    def read(rank: int, view: View, start: int, span: range) -> tuple[int, View, torch.Tensor]:
        return rank, view.take(axis, span.start - start, len(span)), part(span)

    me, near = call.space.rank, call.state.near
    if not hierarchical or len(near) in (1, len(places)):
        call.read([(r, inputs[r], part(span)) for r, span in enumerate(places) if r != me])
        return
    shares = divide_remote(places, near)
    mine = shares.pop(me)
    call.read([read(rank, inputs[rank], places[rank].start, span) for rank, span in mine])
    fetched = ((span.start, part(span)) for _, span in mine)
    call.contribute("relay", slabs(tuple(out.shape), out.dtype, axis, fetched))
    call.read([(rank, inputs[rank], part(places[rank])) for rank in shares])
    relays = zip(shares, call.await_stage("relay", list(shares)))
    call.read([read(rank, relay, 0, span) for rank, relay in relays for _, span in shares[rank]])


def divide_remote(
    places: Sequence[range], near: Sequence[int]
) -> dict[int, list[tuple[int, range]]]:
    """For each rank of one host, the (holder, range) pairs that it fetches from the others."""
    far = sorted(set(range(len(places))) - set(near))
    packed = ranges(len(places[rank]) for rank in far)
    quotas = ranges(balanced_split(sum(map(len, packed)), len(near)))
    return {
        fetcher: [
            (rank, places[rank][max(quota.start - span.start, 0) : quota.stop - span.start])
            for rank, span in zip(far, packed)
            if max(quota.start, span.start) < min(quota.stop, span.stop)
        ]
        for fetcher, quota in zip(near, quotas)
    }


class _Tie(torch.autograd.Function):
    """Ties a result to its input. The result comes in a list, where autograd does not see it."""

    @staticmethod
    def forward(
        ctx: Any, tensor: torch.Tensor, result: list[torch.Tensor], axis: int, mine: range
    ) -> torch.Tensor:
        ctx.slice = axis, mine.start, len(mine)
        return result[0]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return grad.narrow(*ctx.slice), None, None, None
