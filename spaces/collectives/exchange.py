"""all_to_all: from whole batches of a few tables to a few rows of every table, and back.

Two autograd nodes bracket the exchange. Forward, the call starts it and `wait` ends it. Backward
they swap roles, so whatever ran between them overlaps the reverse exchange as well.
"""

from __future__ import annotations

import operator
import zlib
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from spaces.collectives.call import CollectiveCall, collective
from spaces.collectives.inputs import ranges, slabs
from spaces.collectives.ranks import balanced_split
from spaces.space import Spaces
from spaces_client.plan.views import View
from spaces_core.arguments import expect
from spaces_core.errors import LayoutError
from spaces_core.host.tensors import check_dense, torch_dtype
from spaces_core.threads.future import SpacesFuture

_SHOWN_COUNTS = 64


class Request:
    """An `all_to_all` that is under way. Ranks may wait for their requests in any order."""

    def __init__(
        self, shared: _AllToAll, arrival: SpacesFuture[list[torch.Tensor]], token: torch.Tensor
    ) -> None:
        self._shared, self._arrival, self._token = shared, arrival, token
        self._outputs: list[torch.Tensor] | None = None

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return self._shared.hurry(self._arrival).done()

    def wait(self) -> list[torch.Tensor]:
        """Wait for a `[local_batch, tables_of_that_rank * dim]` tensor from each rank, by rank."""
        if self._outputs is None:
            outputs = self._shared.hurry(self._arrival).result()
            if self._shared.differentiable:
                # The mode at the call decides. A first look under no_grad must not cut the graph.
                with torch.inference_mode(False), torch.enable_grad():
                    outputs = _Receive.apply(self._shared, outputs, self._token)  # type: ignore[no-untyped-call]
            self._outputs = list(outputs)
        return list(self._outputs)


@collective
def all_to_all(
    space: Spaces,
    tables: Sequence[torch.Tensor],
    tables_per_rank: Sequence[int] | None,
    *,
    timeout: float | None = None,
) -> Request:
    """Start sending each rank its rows of this rank's `[batch, dim]` tables, and return at once.

    Every rank of `space` calls this. `tables_per_rank` lists every rank's number of tables, and
    None says that all have equally many. The batch is cut by `balanced_split`. The tables are
    copied, so they may be changed at once. If any rank's tables require grad, all ranks must run
    backward through their results. `timeout` is in seconds, and is the space's by default.
    """
    call = CollectiveCall(space, "all_to_all", timeout)
    tables = list(tables)
    shared = _AllToAll(call, _check(space, tables, tables_per_rank))
    # The anchor keeps this rank in the backward pass even if it has no table that requires grad.
    anchor = torch.empty(0, device="cpu", requires_grad=True)
    token = _Send.apply(shared, anchor, *tables)  # type: ignore[no-untyped-call]
    return Request(shared, shared.send(call, tables), token)


def _check(space: Spaces, tables: list[torch.Tensor], given: Sequence[int] | None) -> list[int]:
    expect(given, Iterable, "tables_per_rank", optional=True)
    counts = [len(tables)] * space.world_size if given is None else list(map(operator.index, given))
    if len(counts) != space.world_size or min(counts) < 0 or not any(counts):
        raise LayoutError(
            f"all_to_all got tables_per_rank={counts}. Give a count of 0 or more for each of the "
            f"{space.world_size} ranks, with at least one table in all."
        )
    if counts[space.rank] != len(tables):
        raise LayoutError(
            f"Rank {space.rank} brought {len(tables)} tables to all_to_all, but tables_per_rank "
            f"gives it {counts[space.rank]}. Make them agree."
        )
    for index, table in enumerate(tables):
        check_dense(table, f"Table {index} of all_to_all")
    kinds = {(tuple(table.shape), table.dtype, table.device) for table in tables}
    if len(kinds) > 1 or any(table.ndim != 2 for table in tables):
        found = ", ".join(sorted(f"{dtype} {list(shape)} on {at}" for shape, dtype, at in kinds))
        raise LayoutError(
            f"Rank {space.rank} brought {found} to all_to_all. All tables must be [batch, dim], "
            "with one shape, dtype and device."
        )
    return counts


class _AllToAll:
    """What forward and backward share. It keeps no result, since that would make a cycle."""

    def __init__(self, call: CollectiveCall, counts: list[int]) -> None:
        self._space, self._timeout, self.hurry = call.space, call.timeout, call.state.reads.hurry
        self._counts, self._me = counts, call.space.rank
        self._passes = 0
        self.gradients: SpacesFuture[list[torch.Tensor]] | None = None
        # These are known once the ranks have met.
        self.differentiable = False
        self._number = self._batch = self._dim = 0

    def send(
        self, call: CollectiveCall, tables: list[torch.Tensor]
    ) -> SpacesFuture[list[torch.Tensor]]:
        counts, me = self._counts, self._me
        terms = f"tables_per_rank={counts[:_SHOWN_COUNTS]}"
        if len(counts) > _SHOWN_COUNTS:
            terms += f" and more, with checksum {zlib.crc32(str(counts).encode())}"
        if not tables:
            call.open(terms)
            device = torch.get_default_device()
            return call.finish_in_background(lambda: self._receive(call, None, device))
        wanted = torch.is_grad_enabled() and any(table.requires_grad for table in tables)
        tables = [table.detach() for table in tables]
        (batch, dim), dtype = tables[0].shape, tables[0].dtype
        mine, width = ranges(balanced_split(batch, len(counts)))[me], len(tables) * dim

        def blank(rows: range) -> torch.Tensor:
            return call.allocate((len(rows), width), dtype, tables[0].device)

        def pack(rows: range, out: torch.Tensor) -> torch.Tensor:
            """Put the tables side by side, so that each reader's rows are one run of bytes."""
            return torch.cat([table[rows.start : rows.stop] for table in tables], 1, out=out)

        theirs = range(mine.start), range(mine.stop, batch)
        parts = [(rows.start, pack(rows, blank(rows))) for rows in theirs if rows]
        call.open(terms, slabs((batch, width), dtype, 0, parts), "grad" if wanted else None)
        own = blank(mine)
        arrival = call.finish_in_background(lambda: self._receive(call, own, own.device))
        # This rank's own rows come last, so that the ranks can meet meanwhile.
        pack(mine, own)
        return arrival

    def _receive(
        self, call: CollectiveCall, own: torch.Tensor | None, device: torch.device
    ) -> list[torch.Tensor]:
        views, counts, me = call.meet(partial(self._agree, call)), self._counts, self._me
        self._number, self.differentiable = call.meeting.mailbox.number, call.flagged("grad")
        rows = ranges(balanced_split(self._batch, len(counts)))[me]
        outputs = [
            own
            if rank == me and own is not None
            else call.allocate((len(rows), count * self._dim), self._dtype, device)
            for rank, count in enumerate(counts)
        ]
        sources = [rank for rank, count in enumerate(counts) if count and rank != me]
        call.read([(r, views[r].take(0, rows.start, len(rows)), outputs[r]) for r in sources])
        return outputs

    def _agree(self, call: CollectiveCall, views: list[View]) -> None:
        """Learn the batch, dim and dtype. They are not in the terms: a rank may have no table."""
        kinds: dict[tuple[int, int, str], int] = {}
        for rank, (view, count) in enumerate(zip(views, self._counts)):
            if count:
                kinds.setdefault((view.shape[0], view.shape[1] // count, view.dtype), rank)
        if len(kinds) > 1:
            found = [(r, f"has {t} tables of {[b, d]}") for (b, d, t), r in kinds.items()]
            raise call.meeting.disagreement(*found[0], *found[1])
        self._batch, self._dim, dtype = next(iter(kinds))
        self._dtype = torch_dtype(dtype)

    @collective
    def send_back(self, grads: Sequence[torch.Tensor]) -> None:
        """Send the gradients of this rank's rows end to end, and fetch those of its tables."""
        self._passes += 1
        follows = self._number, f".{self._passes}"
        call = CollectiveCall(self._space, "all_to_all backward", self._timeout, *follows)
        counts, me = self._counts, self._me
        grads = [grad.to_dense() for grad in grads]
        dtype, device = grads[me].dtype, grads[me].device
        # These are copies, because the rest of the backward pass may write into the gradients.
        spans = ranges(grad.numel() for grad in grads)
        parts = [
            (span.start, call.allocate(tuple(grad.shape), dtype, device).copy_(grad).view(-1))
            for rank, (span, grad) in enumerate(zip(spans, grads))
            if rank != me
        ]
        call.open("", slabs((spans[-1].stop,), dtype, 0, parts))
        out = call.allocate((self._batch, counts[me] * self._dim), dtype, device)
        rows = out.split(balanced_split(self._batch, len(counts)))
        rows[me].copy_(grads[me])

        def fetch() -> list[torch.Tensor]:
            columns = sum(counts[:me]) * self._dim
            views, reads = call.meet(), []
            for rank in call.state.others:
                part = rows[rank].view(-1)
                reads.append(
                    (rank, views[rank].take(0, len(rows[rank]) * columns, len(part)), part)
                )
            call.read(reads)
            return list(out.view(self._batch, counts[me], self._dim).unbind(1))

        self.gradients = call.finish_in_background(fetch)


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, shared: _AllToAll, anchor: torch.Tensor, *_: torch.Tensor
    ) -> torch.Tensor:
        ctx.shared = shared
        return torch.empty_like(anchor)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, ctx.shared.gradients = ctx.shared.gradients, None
        return None, None, *ctx.shared.hurry(gradients).result()


class _Receive(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, shared: _AllToAll, outputs: list[torch.Tensor], token: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.shared = shared
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[None, None, torch.Tensor]:
        ctx.shared.send_back(grads)
        return None, None, torch.empty(0, device="cpu")
