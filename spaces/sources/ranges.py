"""Reads ranges of a checkpoint's files on several threads, checked, and in bounded memory.

Only the blocks that hold wanted bytes are read, and reads that lie close together in a file share
one request. It needs no torch: `chunks.py` turns boxes of tensors into ranges.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from spaces.sources.checksums import block_bytes, crc32
from spaces.storage.base import Location, OpenFiles, Stream, damaged
from spaces_core.errors import CheckpointError
from spaces_core.faults import fault_point
from spaces_core.threads.workers import map_aside

# Takes the bytes that are done, and their total.
Progress = Callable[[int, int], object]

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


class Staging(Protocol):
    """Takes bytes that cannot be read straight into their place."""

    def receive(self, nbytes: int, read: Callable[[memoryview], None]) -> None:
        """Have `read` fill a buffer of `nbytes`, and pass the bytes on."""


class ByteRange(NamedTuple):
    start: int
    stop: int
    # Where the bytes go. None if they are only checked.
    target: memoryview | Staging | None


class _Span(NamedTuple):
    """Bytes of a file that one thread reads, and checks as one."""

    key: str
    file: Location
    start: int
    stop: int
    # The extent's CRC up to `start`, and its CRC up to `stop`.
    crcs: tuple[int, int] | None
    slabs: list[ByteRange]
    # Set if the span is a whole record. `start` and `stop` include the frame, and `crcs` do not.
    frame: Frame | None = None


class RangeReader:
    """One read: add all that is wanted, and then `run` it once. It keeps the targets alive."""

    def __init__(self, files: OpenFiles) -> None:
        self._files, self._spans = files, list[_Span]()
        self._is_stopped = False
        # The frames whose two ends different spans read: each one's key, file, bytes and CRC.
        self._frames: list[tuple[str, Location, memoryview, int]] = []

    def add_bytes(self, key: str, extent: Extent, memory: memoryview | None) -> None:
        """Read all of an extent into `memory`. With no memory, the bytes are only checked."""
        file, start, size, crcs = extent
        if 0 < size <= REQUEST_BYTES:
            slab, ends = ByteRange(start, start + size, memory), (0, crcs[-1]) if crcs else None
            self._spans.append(_Span(key, file, start, start + size, ends, [slab]))
        else:
            self.add_ranges(key, extent, [ByteRange(0, size, memory)])

    def add_ranges(self, key: str, extent: Extent, wanted: Sequence[ByteRange]) -> None:
        """Read parts of an extent. They are in order, and their offsets count from its start."""
        self._spans += _spans(key, extent, wanted)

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

        map_aside(read, requests, threads, self._stop)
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
            else:
                crc = self._stage(stream, target, stop - start, crc)
        return _skip(stream, end - at, crc)

    def _stage(self, stream: Stream, target: Staging, nbytes: int, crc: int | None) -> int | None:
        def read(buffer: memoryview) -> None:
            nonlocal crc
            crc = _fill(stream, buffer, crc)
            self._check()

        target.receive(nbytes, read)
        return crc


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


def _spans(key: str, extent: Extent, wanted: Sequence[ByteRange]) -> Iterator[_Span]:
    """Widen the slabs to whole blocks, and group them. Their offsets are within the extent."""
    file, base, size, crcs = extent
    if not size:
        return
    block = block_bytes(size, len(crcs)) if crcs else 1
    groups: list[list[ByteRange]] = []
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
        placed = [ByteRange(base + start, base + stop, target) for start, stop, target in group]
        stop = min(size, (last + 1) * block)
        yield _Span(key, file, base + first * block, base + stop, ends, placed)


def _divided(slab: ByteRange, block: int) -> Iterator[ByteRange]:
    """Cut a long slab at the edges of blocks, so that several threads can read it."""
    start, stop, target = slab
    if not isinstance(target, memoryview | None) or stop - start <= REQUEST_BYTES:
        yield slab
        return
    step = -(-REQUEST_BYTES // block) * block
    for edge in range(start - start % block, stop, step):
        low, high = max(edge, start), min(edge + step, stop)
        yield ByteRange(low, high, target and target[low - start : high - start])
