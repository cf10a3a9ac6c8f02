"""Reads ranges of a checkpoint's files on several threads, checked, and in bounded memory.

Only the blocks that hold wanted bytes are read, and reads that lie close together in a file share
one request. It needs no torch: `chunks.py` turns boxes of tensors into ranges.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple, Protocol

from spaces.sources.checksums import block_bytes, crc32
from spaces.storage.base import Location, OpenFiles, Stream, damaged
from spaces_core.errors import CheckpointError
from spaces_core.faults import fault_point
from spaces_core.threads.collector import without_collector
from spaces_core.threads.workers import map_aside

# Takes the bytes that are done, and their total.
Progress = Callable[[int, int], object]

REQUEST_BYTES = 16 << 20
# A slab has to fit into a staging buffer.
SLAB_BYTES = 2 << 20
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


@dataclass(slots=True)
class _Checksum:
    """The CRC of the bytes that have been read so far, and what it has to be at their end."""

    key: str
    crc: int
    expected: int


class _Steps:
    """Reads a request's bytes in order. Short ranges wait, and then share one call to storage."""

    def __init__(self, stream: Stream, nbytes: int) -> None:
        self._stream, self._scratch_bytes = stream, min(nbytes, _STEP_BYTES)
        self._scratch = memoryview(b"")
        self._memories: list[memoryview] = []
        self._checked: list[tuple[memoryview, _Checksum]] = []
        # Of the bytes that wait: those that have a checksum, and those that go into the scratch.
        self._checked_bytes = self._skipped_bytes = 0

    def add(self, memory: memoryview, checksum: _Checksum | None) -> None:
        """Have the next bytes go into `memory`, by the next `flush` at the latest."""
        if checksum is None:
            self._memories.append(memory)
            return
        for at in range(0, len(memory), _STEP_BYTES):
            step = memory[at : at + _STEP_BYTES]
            self._memories.append(step)
            self._checked.append((step, checksum))
            self._checked_bytes += len(step)
            if self._checked_bytes >= _STEP_BYTES:
                self.flush()

    def skip(self, count: int, checksum: _Checksum | None) -> None:
        while count:
            self._scratch = self._scratch or memoryview(bytearray(self._scratch_bytes))
            if self._skipped_bytes == self._scratch_bytes:
                self.flush()
            memory = self._scratch[self._skipped_bytes : self._skipped_bytes + count]
            self._skipped_bytes += len(memory)
            count -= len(memory)
            self.add(memory, checksum)

    def flush(self) -> None:
        self._stream(self._memories)
        for memory, checksum in self._checked:
            checksum.crc = crc32(memory, checksum.crc)
        self._memories, self._checked = [], []
        self._checked_bytes = self._skipped_bytes = 0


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
        requests = without_collector(self._requests)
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
        for file, spans in groupby(self._spans, attrgetter("file")):
            by_file.setdefault(file, []).extend(spans)
        requests: list[list[_Span]] = []
        for file in sorted(by_file, key=self._files.is_open):
            request: list[_Span] = []
            for span in sorted(by_file[file], key=attrgetter("start")):
                follows = request and 0 <= span.start - request[-1].stop <= _GAP_BYTES
                if not follows or span.start - request[0].start >= REQUEST_BYTES:
                    request = []
                    requests.append(request)
                request.append(span)
        return requests

    def _read(self, spans: list[_Span]) -> None:
        file, at, end = spans[0].file, spans[0].start, spans[-1].stop
        steps = _Steps(self._files.stream(file, at, end, self._check), end - at)
        checksums: list[_Checksum | None] = []
        try:
            for span in spans:
                fault_point("load.span")
                if span.start > at:
                    steps.skip(span.start - at, None)
                checksums += self._add_span(steps, span)
                at = span.stop
            steps.flush()
        except EOFError as error:
            self._files.check_unchanged(file)
            key = next(span.key for span in spans if span.stop > error.args[0])
            raise damaged(file, f"it ends inside {key!r}") from None
        for checksum in filter(None, checksums):
            if checksum.crc != checksum.expected:
                raise self._mismatch(checksum.key, file)

    def _add_span(self, steps: _Steps, span: _Span) -> tuple[_Checksum | None, _Checksum | None]:
        """Gives the checksums of the span's data and of its frame, which are still running."""
        key, _, at, end, crcs, slabs, frame = span
        of_data = _Checksum(key, *crcs) if crcs else None
        of_frame = _Checksum(key, 0, frame.crc) if frame else None
        if frame:
            steps.skip(frame.head, of_frame)
            at, end = at + frame.head, end - frame.tail
        for start, stop, target in slabs:
            if target is None:
                continue
            if start > at:
                steps.skip(start - at, of_data)
            if isinstance(target, memoryview):
                steps.add(target, of_data)
            else:
                target.receive(stop - start, partial(self._stage, steps, of_data))
            at = stop
        if end > at:
            steps.skip(end - at, of_data)
        if frame:
            steps.skip(frame.tail, of_frame)
        return of_data, of_frame

    def _stage(self, steps: _Steps, checksum: _Checksum | None, buffer: memoryview) -> None:
        steps.add(buffer, checksum)
        steps.flush()
        self._check()


def _spans(key: str, extent: Extent, wanted: Sequence[ByteRange]) -> Iterator[_Span]:
    """Widen the slabs to whole blocks, and group them. Their offsets are within the extent."""
    file, base, size, crcs = extent
    if not size:
        return
    block = block_bytes(size, len(crcs)) if crcs else 1
    groups: list[list[ByteRange]] = []
    for slab in _divided(wanted, block):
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


def _divided(slabs: Sequence[ByteRange], block: int) -> Iterator[ByteRange]:
    """Cut each long slab at the edges of blocks, so that several threads can read it."""
    step = -(-REQUEST_BYTES // block) * block
    for slab in slabs:
        start, stop, target = slab
        if stop - start <= REQUEST_BYTES or not isinstance(target, memoryview | None):
            yield slab
            continue
        for edge in range(start - start % block, stop, step):
            low, high = max(edge, start), min(edge + step, stop)
            yield ByteRange(low, high, target and target[low - start : high - start])
