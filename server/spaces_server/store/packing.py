"""Copies blocks of pieces into packed bytes, without crashing if their memory is gone."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, lru_cache, partial
from itertools import groupby
from typing import NamedTuple, TypeVar

import torch

from spaces_core.device.copy_threads import CopyJob, Pipeline, Work, finish_queued
from spaces_core.device.copying import download_rows
from spaces_core.device.staging import (
    SOCKET_STAGING_BYTES,
    STAGING_BYTES,
    Stage,
    spans_of,
    stageable_blocks,
    staging_buffer,
)
from spaces_core.dtypes import CARRIERS
from spaces_core.geometry.boxes import row_major
from spaces_core.geometry.strided import Runs, Strided
from spaces_core.host import libc
from spaces_core.host.iovec import (
    MAX_VECTORS,
    MIN_RUN,
    StepCache,
    VectorList,
    Vectors,
    vectored_blocks,
)
from spaces_core.host.openmp import without_team
from spaces_core.host.tensors import strided_view, torch_dtype
from spaces_server.store.pieces import StoredPiece

Other = TypeVar("Other")
PieceBytes = tuple[StoredPiece, Strided]
# Runs a copy from these pieces that would crash the process if their memory were freed meanwhile.
# It gives False if it has left the copy out.
Guard = Callable[[Iterable[StoredPiece], Work], bool]

# This many batches are on their way from a device while an earlier batch is being sent.
_AHEAD = 2
# A device copies rows of at least this width one by one. Narrower rows come with their gaps.
_ROW_BYTES = 64
_SEND_BYTES = 1 << 30
_CUTS_KEPT = 64


class Alike(NamedTuple):
    """The same bytes of several pieces, which have one geometry and are all on the host or not."""

    pieces: list[StoredPiece]
    source: Strided


def parts_of(groups: Iterable[Alike]) -> list[PieceBytes]:
    return [(stored, source) for pieces, source in groups for stored in pieces]


def view_of(stored: StoredPiece, block: Strided) -> torch.Tensor:
    """A block of a piece, as a tensor of integers.

    The piece must be in place, or torch would give its storage new memory.
    """
    layout = block._replace(offset=stored.offset + block.offset)
    return strided_view(stored.storage, layout, torch_dtype(CARRIERS[block.itemsize]))


class _Stages:
    """The buffers that the batches of one answer use in turn. Each is borrowed on first use."""

    @cached_property
    def packed(self) -> Stage:
        return Stage()

    @cached_property
    def cast(self) -> Stage:
        return Stage()


class PackBatch:
    """Blocks on one device that fit a staging buffer together, and so share one trip."""

    def __init__(self, blocks: list[PieceBytes], dtype: str) -> None:
        """With a `dtype` to be sent as, the blocks must all have the same dtype of their own."""
        self._blocks, self._dtype, self.device = blocks, dtype, blocks[0][0].storage.device
        kinds = {block: block.nbytes for block in {block for _, block in blocks}}
        self._sizes = [kinds[block] for _, block in blocks]
        self.nbytes = sum(self._sizes)
        self.by_kernel = self.device.type == "cpu" and libc.can_read_self()
        self._spans: list[tuple[torch.Tensor, Strided | None]] | None = None
        # The blocks' memory, if each is one run, so that one system call reads them all.
        self._runs: Vectors | None = None
        if self.by_kernel and all(block.runs().number == 1 for block in kinds):
            starts = [stored.address + block.offset for stored, block in blocks]
            self._runs = Vectors.of(starts, self._sizes)

    def __len__(self) -> int:
        return len(self._blocks)

    def read_into(self, address: int) -> None:
        """Have the kernel copy the bytes to an address. The batch must be `by_kernel`."""
        if self._runs is not None:
            libc.gather(address, self._runs)
            return
        for (stored, block), nbytes in zip(self._blocks, self._sizes):
            _read_own(stored, block, address)
            address += nbytes

    def read(self, stages: _Stages) -> torch.Tensor:
        """Give the bytes as they are sent. The batch must be `by_kernel`."""
        stored, _ = self._blocks[0]
        if self._dtype and (self._runs is None or (_cannot_be_freed(stored) and len(self) == 1)):
            return without_team(partial(self._cast_each, stages))
        self.read_into(stages.packed.address)
        dtype = torch_dtype(stored.geometry.dtype) if self._dtype else torch.uint8
        return self.as_sent(stages.packed.view(dtype, (self.nbytes // dtype.itemsize,)), stages)

    def _cast_each(self, stages: _Stages) -> torch.Tensor:
        """Cast block after block, which packs the elements in the same pass."""
        dtype, sent = torch_dtype(self._blocks[0][0].geometry.dtype), torch_dtype(self._dtype)
        count = 0
        for stored, block in self._blocks:
            if _cannot_be_freed(stored):
                values = view_of(stored, block).view(dtype)
            else:
                layout = _read_spans(stored, block, stages.packed.address)
                strides = tuple([stride // block.itemsize for stride in layout.strides])
                values = stages.packed.view(dtype, block.shape, strides)
            start = count * sent.itemsize
            stages.cast.view(sent, block.shape, row_major(block.shape), start).copy_(values)
            count += values.numel()
        return stages.cast.view(sent, (count,))

    def start(self, guard: Guard, pipeline: Pipeline) -> tuple[torch.Tensor, CopyJob | None]:
        """Have torch pack. Gives the buffer, and the job after which it has the bytes, if any."""
        packed = staging_buffer(self.device, self.nbytes)[: self.nbytes]
        pieces = [stored for stored, _ in self._blocks]

        def copy() -> None:
            if not guard(pieces, partial(self._copy, packed)):
                # The buffer may hold bytes of another space.
                packed.zero_()

        return packed, pipeline.add(self.device, copy)

    def as_sent(self, packed: torch.Tensor, stages: _Stages) -> torch.Tensor:
        """The packed elements, cast if the request asks for that."""
        if not self._dtype:
            return packed
        dtype = torch_dtype(self._blocks[0][0].geometry.dtype)
        values = packed if packed.dtype is dtype else packed.view(dtype)
        sent = stages.cast.view(torch_dtype(self._dtype), (values.numel(),))
        return without_team(partial(sent.copy_, values))

    def _copy(self, packed: torch.Tensor) -> None:
        if self._spans is None:
            self._spans = [_spans_view(stored, block) for stored, block in self._blocks]
        for target, (spans, layout) in zip(packed.split(self._sizes), self._spans):
            if layout is None:
                download_rows(target, spans)
                continue
            gathered = staging_buffer(self.device, spans.nbytes)
            download_rows(gathered[: spans.nbytes], spans)
            finish_queued()
            _pack(gathered, layout, target.data_ptr())


def _cannot_be_freed(stored: StoredPiece) -> bool:
    """Whether torch may read a piece where it lies, as no user has a tensor on its memory.

    That holds for a snapshot. Version 0 is left out: messages have it, and may be a user's tensors.
    """
    return bool(stored.frozen_version)


def _spans_view(stored: StoredPiece, block: Strided) -> tuple[torch.Tensor, Strided | None]:
    """The bytes to fetch for a block, and its layout in them, or None if it is packed there."""
    spans, layout = spans_of(block, gap=0) if block.runs().reach(_ROW_BYTES) else spans_of(block)
    rows = Strided(spans.offset, (*spans.shape, spans.size), (*spans.strides, 1), 1)
    return view_of(stored, rows), layout if layout.runs().number > 1 else None


def pack_batches(
    parts: Iterable[PieceBytes], most_bytes: int = SOCKET_STAGING_BYTES, dtype: str = ""
) -> Iterator[PackBatch]:
    """Group the parts into batches, keeping their order."""
    blocks: list[PieceBytes] = []
    nbytes, kind = 0, None
    # The parts of a model's layers are alike, so most are cut as an earlier one was.
    cuts = lru_cache(_CUTS_KEPT)(_cut)
    for stored, source in parts:
        its_kind = stored.is_cpu or stored.storage.device, dtype and stored.geometry.dtype
        # The CPU packs and casts in buffers that are small enough to stay in its cache.
        max_bytes = min(most_bytes, STAGING_BYTES) if stored.is_cpu or dtype else most_bytes
        for block, size in cuts(source, max_bytes):
            full = nbytes + size > max_bytes or len(blocks) == MAX_VECTORS
            if blocks and (full or its_kind != kind):
                yield PackBatch(blocks, dtype)
                blocks, nbytes = [], 0
            blocks.append((stored, block))
            nbytes, kind = nbytes + size, its_kind
    if blocks:
        yield PackBatch(blocks, dtype)


def _cut(source: Strided, max_bytes: int) -> StepCache[tuple[Strided, int]]:
    """The blocks of a part, each with its number of bytes."""

    def blocks() -> Iterator[tuple[tuple[Strided, int], int]]:
        for block in map(source.block, stageable_blocks(source, max_bytes)):
            yield (block, block.nbytes), 1

    return StepCache(blocks, keep=2)


def send_steps(
    groups: Iterable[Alike], dtype: str = "", *, vectored: bool
) -> Iterator[Vectors | PackBatch]:
    """Yield the steps that send the groups' bytes to a socket.

    If the socket takes `vectored` memory, long runs of host memory are sent from where they lie.
    """

    def is_sent_as_it_lies(group: Alike) -> bool:
        may = vectored and not dtype and group.pieces[0].is_cpu
        return may and group.source.runs().reach(MIN_RUN)

    for as_it_lies, run in groupby(groups, is_sent_as_it_lies):
        if as_it_lies:
            yield from _vectored(run)
        else:
            yield from pack_batches(parts_of(run), dtype=dtype)


def _vectored(groups: Iterable[Alike]) -> Iterator[Vectors]:
    pending = VectorList()
    for runs, bases in _fitting_runs(groups):
        while bases:
            room = pending.room_for(runs, _SEND_BYTES)
            if room:
                pending.add(runs, bases[:room])
                bases = bases[room:]
            else:
                yield pending.build()
                pending = VectorList()
    yield pending.build()


def _fitting_runs(groups: Iterable[Alike]) -> Iterator[tuple[Runs, list[int]]]:
    """Yield runs that fit one system call, and the addresses from which to send them in turn."""
    for pieces, source in groups:
        runs, addresses = source.runs(), [stored.address for stored in pieces]
        if runs.number <= MAX_VECTORS and source.nbytes <= _SEND_BYTES:
            yield runs, addresses
            continue
        for address in addresses:
            for box in vectored_blocks(source, _SEND_BYTES):
                yield source.block(box).runs(), [address]


def packed_ahead(
    steps: Iterable[PackBatch | Other], guard: Guard, pipeline: Pipeline
) -> Iterator[torch.Tensor | Other]:
    """Yield the steps, with each batch replaced by its bytes. Devices work a few batches ahead.

    The bytes of a batch are valid only until the next step is asked for.
    """
    stages = _Stages()
    started: deque[tuple[CopyJob | None, Callable[[], torch.Tensor | Other]]] = deque()

    def oldest() -> torch.Tensor | Other:
        job, result = started.popleft()
        pipeline.wait_for(job)
        return result()

    for step in steps:
        if not isinstance(step, PackBatch):
            started.append((None, partial(_itself, step)))
        elif step.by_kernel:
            started.append((None, partial(step.read, stages)))
        else:
            packed, job = step.start(guard, pipeline)
            started.append((job, partial(step.as_sent, packed, stages)))
        while started and (started[0][0] is None or len(started) > _AHEAD):
            yield oldest()
    while started:
        yield oldest()


def _itself(step: Other) -> Other:
    return step


def _read_own(stored: StoredPiece, block: Strided, address: int) -> None:
    if block.runs().number == 1:
        remote = Vectors.one(stored.address + block.offset, block.nbytes)
        libc.read_process(os.getpid(), Vectors.one(address, block.nbytes), remote)
        return
    gathered = staging_buffer()
    layout = _read_spans(stored, block, gathered.data_ptr())
    without_team(partial(_pack, gathered, layout, address))


def _read_spans(stored: StoredPiece, block: Strided, address: int) -> Strided:
    """Copy a block with its short gaps to a staging buffer, and give its layout there."""
    (spans, layout), wanted = spans_of(block), VectorList()
    wanted.add(spans, [stored.address])
    libc.gather(address, wanted.build())
    return layout


def _pack(gathered: torch.Tensor, layout: Strided, address: int) -> None:
    """Copy a block's elements out of its spans, to one run of host memory."""
    carrier = torch_dtype(CARRIERS[layout.itemsize])
    values = strided_view(gathered.untyped_storage(), layout, carrier)
    if address % layout.itemsize:
        # torch crashes on elements that are not aligned.
        values = values.contiguous()
        libc.copy_memory(address, values.data_ptr(), layout.nbytes)
    else:
        packed = torch.frombuffer(libc.memory_at(address, layout.nbytes), dtype=carrier)
        packed.view(values.shape).copy_(values)
