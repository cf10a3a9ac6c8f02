"""all_reduce and reduce_scatter, which share one sum and so agree bit for bit.

Each element is ((x0 + x1) + x2) + ... in a wide dtype, rounded once. That depends neither on who
computes it nor on how the tensor is cut.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from spaces.collectives.call import CollectiveCall, collective
from spaces.collectives.eager import EAGER_BYTES
from spaces.collectives.inputs import checked, ranges, whole, with_length
from spaces.collectives.ranks import balanced_split
from spaces.space import Spaces
from spaces_client.plan.views import View
from spaces_core.dtypes import dtype_name
from spaces_core.errors import DtypeError, IndexingError
from spaces_core.host.tensors import allocate

# If a rank would read no more than this, summing everything itself beats a second round.
_ONE_ROUND_BYTES = EAGER_BYTES
# The running sum of a block stays in the cache while the ranks are added to it.
_BLOCK_ELEMENTS = 1 << 18


@collective
def all_reduce(
    space: Spaces, tensor: torch.Tensor, *, timeout: float | None = None
) -> torch.Tensor:
    """Add all ranks' tensors, in rank order and in at least float32, into a new tensor.

    Every rank of `space` calls this with one shape and dtype, and may change `tensor` once the call
    returns. The result has that dtype and no autograd history. `timeout` is in seconds, and is the
    space's by default.
    """
    call = CollectiveCall(space, "all_reduce", timeout)
    own, inputs = _meet(call, checked(tensor, "The tensor of all_reduce"))
    out = allocate(tuple(tensor.shape), own.dtype, own.device)
    flat, me, size = out.view(-1), call.space.rank, call.space.world_size
    if size == 1 or own.nbytes * (size - 1) <= _ONE_ROUND_BYTES:
        _sum(call, own, inputs, 0, flat)
    else:
        # Each rank adds one part, and then reads the other parts' sums.
        spans = ranges(balanced_split(len(flat), size))
        parts, others = flat.split(list(map(len, spans))), call.state.others
        _sum(call, own, inputs, spans[me].start, parts[me])
        call.contribute("sum", whole(parts[me]))
        call.read([(r, view, parts[r]) for r, view in zip(others, call.await_stage("sum", others))])
    call.finish()
    return out


@collective
def reduce_scatter(
    space: Spaces, tensor: torch.Tensor, *, timeout: float | None = None
) -> torch.Tensor:
    """Give this rank its `torch.chunk` of what `all_reduce` gives, which is called the same way.

    If there are fewer chunks than ranks, the last ranks get no rows.
    """
    call = CollectiveCall(space, "reduce_scatter", timeout)
    if not checked(tensor, "The tensor of reduce_scatter").ndim:
        raise IndexingError(
            "reduce_scatter splits dimension 0, and a 0-d tensor has none. Use all_reduce."
        )
    own, inputs = _meet(call, tensor.detach())
    each = -(-len(tensor) // call.space.world_size)
    rows = range(len(tensor))[each * call.space.rank : each * (call.space.rank + 1)]
    out = allocate(with_length(tensor.shape, 0, len(rows)), own.dtype, own.device)
    _sum(call, own, inputs, rows.start * math.prod(tensor.shape[1:]), out.view(-1))
    call.finish()
    return out


def _meet(call: CollectiveCall, tensor: torch.Tensor) -> tuple[torch.Tensor, list[View]]:
    if dtype_name(tensor.dtype).startswith("float4"):
        raise DtypeError(f"torch cannot add {tensor.dtype}. Unpack it into a wider dtype first.")
    flat = tensor.reshape(-1)
    call.open(f"{tensor.dtype} {list(tensor.shape)}", whole(flat))
    return flat, call.meet()


def _sum(
    call: CollectiveCall, own: torch.Tensor, inputs: list[View], start: int, out: torch.Tensor
) -> None:
    """Fill `out` with the sums of the elements from `start` on."""
    me, count = call.space.rank, len(out)
    terms = list(call.allocate((len(inputs) - 1, count), own.dtype, own.device))
    terms.insert(me, own.narrow(0, start, count))
    call.read([(r, v.take(0, start, count), terms[r]) for r, v in enumerate(inputs) if r != me])
    for at in range(0, count, _BLOCK_ELEMENTS):
        block = slice(at, at + _BLOCK_ELEMENTS)
        _add_in_order([term[block] for term in terms], out[block])


def _add_in_order(terms: Sequence[torch.Tensor], out: torch.Tensor) -> None:
    if out.is_complex():
        # torch adds complex numbers as a + 1 * b, which turns an infinite part into NaN.
        parts = [torch.view_as_real(term.resolve_conj()) for term in terms]
        _add_in_order(parts, torch.view_as_real(out))
        return
    wide = torch.int64
    if out.is_floating_point():
        wide = torch.float64 if out.dtype == torch.float64 else torch.float32
    total = out.copy_(terms[0]) if out.dtype == wide else terms[0].to(wide)
    for term in terms[1:]:
        total.add_(term.to(wide))
    out.copy_(total)
    # The bits of a NaN depend on whether torch's vector loop or its scalar tail made it.
    if out.is_floating_point() and total.sum().isnan():
        torch.where(total.isnan(), out.new_full((), math.nan), out, out=out)
