"""Reads ranges of a checkpoint's files on several threads, checked, and in bounded memory.

Only the blocks that hold wanted bytes are read. A slab that is contiguous in its target goes
straight there, and any other through a staging buffer. Reads that lie close together in a file
share one request.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from operator import mul
from typing import NamedTuple

import torch

from spaces.sources.checksums import block_bytes, crc32
from spaces.storage.base import Location, OpenFiles, Stream, damaged
from spaces_client.client import Progress
from spaces_core.device.copy_threads import Pipeline
from spaces_core.device.copying import queue_copies
from spaces_core.device.staging import staging_buffer
from spaces_core.errors import CheckpointError
from spaces_core.faults import fault_point
from spaces_core.geometry.boxes import Box, Shape, row_major
from spaces_core.geometry.strided import blocks
from spaces_core.host import libc, slabs
from spaces_core.host.tensors import is_plain_bytes, part_of
from spaces_core.threads.workers import map_aside

REQUEST_BYTES = 16 << 20
SLAB_BYTES = 1 << 20
# A step this small is still in the CPU's cache when its CRC is computed.
_STEP_BYTES = 512 << 10
# Reading this many unwanted bytes costs less than making another request.
_GAP_BYTES = 4096


class Extent(NamedTuple):
    """Where some bytes are stored, such as a chunk's elements in row-major order."""

    file: Location
    start: int
    size: int
    # The CRC at the end of each block, as `checksums.py` describes them. There may be none.
    crcs: Sequence[int] = ()


class Frame(NamedTuple):
    """How many bytes of a record lie before and after its data, and the CRC of those together."""

    head: int
    tail: int
    crc: int


class _Staged(NamedTuple):
    """A box that is read into a staging buffer, and copied from there into these pieces."""

    box: Box
    dtype: torch.dtype
    pieces: slabs.Pieces
    # In elements. None if the box is stored in row-major order.
    strides: Shape | None = None


class _ByteRange(NamedTuple):
    start: int
    stop: int
    # Where the bytes go. None if they are only checked.
    target: memoryview | _Staged | None


class _Span(NamedTuple):
    """Bytes of a file that one thread reads, and checks as one."""

    key: str
    file: Location
    start: int
    stop: int
    # The extent's CRC up to `start`, and its CRC up to `stop`.
    crcs: tuple[int, int] | None
    slabs: list[_ByteRange]
    # Set if the span is a whole record. `start` and `stop` include the frame, and `crcs` do not.
    frame: Frame | None = None


class RangeReader:
    """One read: add all that is wanted, and then `run` it once. It keeps the targets alive."""

    def __init__(self, files: OpenFiles) -> None:
        self._files, self._spans = files, list[_Span]()
        self._is_stopped = False
        self._pipeline = Pipeline()
        # The frames whose two ends different spans read: each one's key, file, bytes and CRC.
        self._frames: list[tuple[str, Location, memoryview, int]] = []

    def add_chunk(
        self, key: str, extent: Extent, chunk: Box, dtype: torch.dtype, pieces: slabs.Pieces
    ) -> None:
        """Read boxes of a chunk, which `extent` holds in row-major order, into their tensors."""
        box, tensor = pieces[0]
        if len(pieces) == 1 and box == chunk and tensor.dtype is dtype and is_plain_bytes(tensor):
            self.add_bytes(key, extent, libc.memory_at(tensor.data_ptr(), tensor.nbytes))
            return
        strides, found = row_major(chunk.length, dtype.itemsize), list[_ByteRange]()
        first = sum(map(mul, chunk.offset, strides))
        for box, own, memory in slabs.cut(slabs.narrowed(chunk, pieces), pieces, dtype, SLAB_BYTES):
            if own:
                box = box if memory else slabs.narrowed(box, own)
                start = sum(map(mul, box.offset, strides)) - first
                stop = start + box.volume * dtype.itemsize
                found.append(_ByteRange(start, stop, memory or _Staged(box, dtype, own)))
        self._spans += _spans(key, extent, found)

    def add_strided(
        self, key: str, extent: Extent, strides: Shape, dtype: torch.dtype, pieces: slabs.Pieces
    ) -> None:
        """`add_chunk` for a whole tensor with any strides. It reads the gaps within a slab too."""
        order = sorted(range(len(strides)), key=strides.__getitem__, reverse=True)
        steps = tuple(strides[dim] for dim in order)

        def nbytes_of(box: Box) -> int:
            return (sum(map(mul, box.length, steps)) - sum(steps) + 1) * dtype.itemsize

        for (offset, length), tensor in pieces:
            whole = Box.whole(tuple(length[dim] for dim in order))
            own, first = [(whole, tensor.detach().permute(order))], sum(map(mul, offset, strides))
            for box in blocks(whole.length, lambda box: nbytes_of(box) <= SLAB_BYTES):
                start = (first + sum(map(mul, box.offset, steps))) * dtype.itemsize
                slab = _ByteRange(start, start + nbytes_of(box), _Staged(box, dtype, own, steps))
                self._spans += _spans(key, extent, [slab])

    def add_bytes(self, key: str, extent: Extent, memory: memoryview | None) -> None:
        """Read all of an extent into `memory`. With no memory, the bytes are only checked."""
        file, start, size, crcs = extent
        if 0 < size <= REQUEST_BYTES:
            slab, ends = _ByteRange(start, start + size, memory), (0, crcs[-1]) if crcs else None
            self._spans.append(_Span(key, file, start, start + size, ends, [slab]))
        else:
            self._spans += _spans(key, extent, [_ByteRange(0, size, memory)])

    def add_frame(self, key: str, extent: Extent, frame: Frame) -> None:
        """Also check the bytes around the extent that was added last."""
        file, start, stop = extent.file, extent.start, extent.start + extent.size
        last = self._spans[-1] if self._spans else None
        if last is not None and (last.file, last.start, last.stop) == (file, start, stop):
            wider = start - frame.head, stop + frame.tail
            self._spans[-1] = _Span(key, file, *wider, last.crcs, last.slabs, frame)
            return
        memory = memoryview(bytearray(frame.head + frame.tail))
        self.add_bytes(key, Extent(file, start - frame.head, frame.head), memory[: frame.head])
        self.add_bytes(key, Extent(file, stop, frame.tail), memory[frame.head :])
        self._frames.append((key, file, memory, frame.crc))

    def files(self) -> set[Location]:
        return {span.file for span in self._spans}

    def run(self, threads: int, progress: Progress | None = None) -> int:
        """Gives the number of bytes that were read."""
        requests = self._requests()
        total, done = sum(spans[-1].stop - spans[0].start for spans in requests), list[int]()

        def read(spans: list[_Span]) -> None:
            self._read(spans)
            if progress is not None:
                done.append(spans[-1].stop - spans[0].start)
                progress(sum(done), total)

        self._pipeline.run(partial(map_aside, read, requests, threads, self._stop))
        for key, file, memory, crc in self._frames:
            if crc32(memory) != crc:
                raise self._mismatch(key, file)
        return total

    def _mismatch(self, key: str, file: Location) -> CheckpointError:
        self._files.check_unchanged(file)
        return damaged(file, f"the checksum of {key!r} does not match")

    def _stop(self) -> None:
        self._is_stopped = True

    def _check(self) -> None:
        """A thread that a failed read has left behind must not write to the caller's memory."""
        if self._is_stopped:
            raise CheckpointError("The read was stopped.")

    def _requests(self) -> list[list[_Span]]:
        """Group neighbouring spans into requests.

        Files that could not be kept open come first, before a save has time to remove them.
        """
        by_file: dict[Location, list[_Span]] = {}
        for span in self._spans:
            by_file.setdefault(span.file, []).append(span)
        requests: list[list[_Span]] = []
        for file in sorted(by_file, key=self._files.is_open):
            request: list[_Span] = []
            for span in sorted(by_file[file], key=lambda span: span.start):
                follows = request and 0 <= span.start - request[-1].stop <= _GAP_BYTES
                if not follows or span.start - request[0].start >= REQUEST_BYTES:
                    request = []
                    requests.append(request)
                request.append(span)
        return requests

    def _read(self, spans: list[_Span]) -> None:
        file, at = spans[0].file, spans[0].start
        memories = _only_memories(spans) if len(spans) > 1 else None
        if memories is not None:
            fault_point("load.span")
            if self._files.scatter(file, at, memories, self._check):
                return
        stream = self._files.stream(file, at, spans[-1].stop, self._check)
        for span in spans:
            fault_point("load.span")
            try:
                _skip(stream, span.start - at, None)
                is_intact, at = self._read_span(stream, span), span.stop
            except EOFError:
                self._files.check_unchanged(file)
                raise damaged(file, f"it ends inside {span.key!r}") from None
            if not is_intact:
                raise self._mismatch(span.key, file)

    def _read_span(self, stream: Stream, span: _Span) -> bool:
        """Gives whether the span's checksums match."""
        head, tail, expected = span.frame or (0, 0, 0)
        around = _skip(stream, head, 0)
        crc = self._read_slabs(stream, span, span.start + head, span.stop - tail)
        return _skip(stream, tail, around) == expected and (not span.crcs or crc == span.crcs[1])

    def _read_slabs(self, stream: Stream, span: _Span, at: int, end: int) -> int | None:
        crc = span.crcs[0] if span.crcs else None
        for start, stop, target in span.slabs:
            if target is None:
                continue
            crc, at = _skip(stream, start - at, crc), stop
            if isinstance(target, memoryview):
                crc = _fill(stream, target, crc)
                continue
            box, dtype, pieces, strides = target
            buffer = staging_buffer(pieces[0][1].device)[: stop - start]
            crc = _fill(stream, buffer.numpy().data, crc)
            data = buffer.view(dtype).as_strided(box.length, strides or row_major(box.length))
            pairs = [
                (part_of(tensor, held, common), part_of(data, box, common))
                for held, tensor in pieces
                if (common := held.intersect(box))
            ]
            self._check()
            queue_copies(pairs, self._pipeline)
        return _skip(stream, end - at, crc)


def _only_memories(spans: Sequence[_Span]) -> list[memoryview] | None:
    """The spans' targets, if all of their bytes go straight there and have no checksum."""
    memories, at = [], spans[0].start
    for span in spans:
        if span.crcs or span.frame:
            return None
        for start, stop, target in span.slabs:
            if start != at or not isinstance(target, memoryview):
                return None
            memories.append(target)
            at = stop
    return memories


def _fill(stream: Stream, memory: memoryview, crc: int | None) -> int | None:
    if crc is None:
        stream(memory)
        return None
    for at in range(0, len(memory), _STEP_BYTES):
        step = memory[at : at + _STEP_BYTES]
        stream(step)
        crc = crc32(step, crc)
    return crc


def _skip(stream: Stream, count: int, crc: int | None) -> int | None:
    if not count:
        return crc
    scratch = memoryview(bytearray(min(count, _STEP_BYTES)))
    for left in range(count, 0, -_STEP_BYTES):
        crc = _fill(stream, scratch[:left], crc)
    return crc


def _spans(key: str, extent: Extent, wanted: Sequence[_ByteRange]) -> Iterator[_Span]:
    """Widen the slabs to whole blocks, and group them. Their offsets are within the extent."""
    file, base, size, crcs = extent
    if not size:
        return
    block = block_bytes(size, len(crcs)) if crcs else 1
    groups: list[list[_ByteRange]] = []
    for slab in (part for whole in wanted for part in _divided(whole, block)):
        follows = groups and slab.start // block * block - groups[-1][-1].stop <= _GAP_BYTES
        # Two spans may share a block, which both then read. So a span has several blocks at least.
        is_long = groups and slab.start - groups[-1][0].start >= max(REQUEST_BYTES, 8 * block)
        if not follows or is_long:
            groups.append([])
        groups[-1].append(slab)
    for group in groups:
        first, last = group[0].start // block, (group[-1].stop - 1) // block
        ends = (crcs[first - 1] if first else 0, crcs[last]) if crcs else None
        placed = [_ByteRange(base + start, base + stop, target) for start, stop, target in group]
        stop = min(size, (last + 1) * block)
        yield _Span(key, file, base + first * block, base + stop, ends, placed)


def _divided(slab: _ByteRange, block: int) -> Iterator[_ByteRange]:
    """Cut a long slab at the edges of blocks, so that several threads can read it."""
    start, stop, target = slab
    if isinstance(target, _Staged) or stop - start <= REQUEST_BYTES:
        yield slab
        return
    step = -(-REQUEST_BYTES // block) * block
    for edge in range(start - start % block, stop, step):
        low, high = max(edge, start), min(edge + step, stop)
        yield _ByteRange(low, high, target and target[low - start : high - start])
