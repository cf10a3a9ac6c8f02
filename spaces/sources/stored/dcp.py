"""The files of a DCP checkpoint, ours or a stock one: where each record lies, and its checks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from spaces.sources import checksums
from spaces.sources.catalog import CheckpointCatalog
from spaces.sources.dcp import stock_records
from spaces.sources.dcp.fields import Check, Place, nbytes_of
from spaces.sources.dcp.metadata import read_index
from spaces.sources.formats import DCP_INDEX
from spaces.sources.pickles.machine import TRUST_ADVICE
from spaces.sources.ranges import Extent, Frame, Progress, RangeReader
from spaces.sources.stored.base import StoredCheckpoint
from spaces.storage.base import Location, OversizeError, check_limit, damaged
from spaces_core.dtypes import VALUE
from spaces_core.errors import CheckpointError
from spaces_core.geometry.boxes import Box
from spaces_core.manifest import TensorInfo

# The plain values that one read takes into memory, unless it trusts the checkpoint.
MAX_VALUE_BYTES = 4 << 30
# What a stock record may hold besides its elements, and how far a plain value may decompress.
_SLACK_BYTES, _MOST_VALUE_COMPRESSION = 64 << 20, 1000


class Record(NamedTuple):
    """One chunk or plain value, which is a `torch.save` archive somewhere in a data file."""

    key: str
    # None for a plain value.
    chunk: Box | None
    whole: Extent
    transforms: Sequence[str]
    check: Check | None


class DcpCatalog(CheckpointCatalog):
    """It also knows where in the files each chunk and each plain value lies."""

    def __init__(self, folder: Location) -> None:
        super().__init__(str(folder))
        self._folder = folder
        entries, self._places, self.paths, self.models, self.files, version = read_index(folder)
        self.is_stock, self.has_block_checksums = version is None, version not in (None, 1)
        for key, (info, chunks) in entries.items():
            if info.dtype == VALUE:
                self.add(TensorInfo(key, (self.locate(key, None).length,), VALUE))
            else:
                self.add(info, chunks)

    def locate(self, key: str, chunk: Box | None) -> Place:
        try:
            return self._places[key, () if chunk is None else chunk.offset]
        except KeyError:
            raise damaged(
                self._folder / DCP_INDEX, f"it names no file for part of {key!r}"
            ) from None
        except ValueError as error:
            raise damaged(self._folder / DCP_INDEX, str(error)) from None

    def place_of(self, name: str, chunk: Box) -> Hashable:
        place = self.locate(name, chunk)
        return place.file, place.offset, chunk

    def writers(self, names: Iterable[str]) -> Counter[str]:
        """The names of one rank's files begin alike."""
        tensors = self.chunks.keys() & names
        places = {self.locate(name, chunk)[:2] for name in tensors for chunk in self.chunks[name]}
        return Counter(file.rpartition("_")[0] for file, _ in places)


class StoredDcp(StoredCheckpoint):
    _catalog: DcpCatalog

    def _open(self) -> DcpCatalog:
        catalog = DcpCatalog(self.path)
        self._has_checksums = not catalog.is_stock
        self._open_files(catalog)
        return catalog

    def _open_files(self, catalog: DcpCatalog) -> None:
        """Raise if any data file is missing or too short. This reads none of them."""
        self.files: dict[str, Location] = {name: self.path / name for name in catalog.files}
        for name, end in catalog.files.items():
            size = self._files.add(self.files[name])
            if size < end:
                raise damaged(self.files[name], f"it has {size} bytes, and needs {end}")

    def _check_value_bytes(self, names: Sequence[str]) -> None:
        sizes = {name: info.shape[0] for name in names if (info := self._catalog.find(name))}
        if sum(sizes.values()) > MAX_VALUE_BYTES and not self._is_trusted():
            raise OversizeError(
                f"The plain values in {self}, such as {max(sizes, key=sizes.__getitem__)!r}, have "
                f"{sum(sizes.values()):,} bytes, and the limit is {MAX_VALUE_BYTES:,}. "
                f"{TRUST_ADVICE}"
            )

    def verify(self, progress: Progress | None = None) -> bool:
        catalog, ranges = self._catalog, RangeReader(self._files)
        saved = ((key, chunk) for key, chunks in catalog.chunks.items() for chunk in chunks)
        distinct = {catalog.place_of(key, chunk): (key, chunk) for key, chunk in saved}
        records = [self._record(key, chunk) for key, chunk in distinct.values()]
        extents = self._extents(records)
        for record, extent in zip(records, extents):
            if extent is None:
                self._load_tensor(record)
            else:
                ranges.add_bytes(record.key, extent, None)
                add_frame(ranges, record, extent)
        for key in catalog.infos.keys() - catalog.chunks:
            value = self._record(key, None)
            if value.check is None:
                self._check_value_bytes([key])
                self._read_whole(value)
            else:
                ranges.add_bytes(key, _checked_data(value) or value.whole, None)
        self._run(ranges, progress)
        return all(extent is None or extent.crcs for extent in extents)

    def _record(self, key: str, chunk: Box | None) -> Record:
        file, offset, length, transforms, check = self._catalog.locate(key, chunk)
        return Record(key, chunk, Extent(self.files[file], offset, length), transforms, check)

    def _extents(self, records: Sequence[Record]) -> list[Extent | None]:
        """Where each chunk's elements lie, or None where only unpickling the record can tell."""
        if self._has_checksums:
            return list(map(_checked_data, records))
        ends, ranges = [], RangeReader(self._files)
        for key, _, (file, start, size, _), _, _ in records:
            count = min(size, stock_records.END_BYTES)
            head, tail = bytearray(count), bytearray(count)
            ends.append((head, tail))
            ranges.add_bytes(key, Extent(file, start, count), memoryview(head))
            ranges.add_bytes(key, Extent(file, start + size - count, count), memoryview(tail))
        self._run(ranges)
        extents: list[Extent | None] = []
        for (key, chunk, whole, transforms, _), (head, tail) in zip(records, ends):
            extent = None
            if chunk is not None and not transforms:
                kind = chunk.length, self._catalog.infos[key].dtype
                extent = stock_records.find_data(whole, bytes(head), bytes(tail), *kind)
            extents.append(extent)
        return extents

    def _read_into(self, buffers: Sequence[tuple[Record, memoryview]]) -> None:
        """Read records as they are stored. Of ours, only a plain value's can be read so."""
        ranges = RangeReader(self._files)
        for record, memory in buffers:
            ranges.add_bytes(record.key, _checked_data(record) or record.whole, memory)
        self._run(ranges)

    def _archive(self, record: Record, stored: bytes) -> bytes:
        """The checked `torch.save` archive in a record's stored bytes."""
        if self._has_checksums:
            return stored
        most = self._most_bytes(record)
        return _check_stock(record, stored, None if self._is_trusted() else most)

    def _most_bytes(self, record: Record) -> int:
        """The size that a stock record may have once it is decompressed."""
        if record.chunk is None:
            return min(_SLACK_BYTES + _MOST_VALUE_COMPRESSION * record.whole.size, MAX_VALUE_BYTES)
        return _SLACK_BYTES + 4 * nbytes_of(record.chunk, self._catalog.infos[record.key].dtype)

    def _read_whole(self, record: Record) -> bytes:
        if not self._is_trusted():
            check_limit(record.whole.size, self._most_bytes(record), named(record), "bytes")
        memory = memoryview(bytearray(record.whole.size))
        self._read_into([(record, memory)])
        return self._archive(record, bytes(memory))

    def _load_tensor(self, record: Record) -> object:
        """Only torch can tell whether a record of an unusual layout is the tensor of the index."""
        from spaces.sources.dcp.reader import load_tensor

        dtype = self._catalog.infos[record.key].dtype
        return load_tensor(record, self._read_whole(record), dtype, None)


def named(record: Record) -> str:
    return f"{record.key!r} in {record.whole.file}"


def add_frame(ranges: RangeReader, record: Record, data: Extent) -> None:
    """Check the archive around the data of one of our records too, since stock DCP needs it."""
    check = record.check
    if check is not None:
        tail = record.whole.size - check.start - check.size
        ranges.add_frame(record.key, data, Frame(check.start, tail, check.frame_crc))


def _checked_data(record: Record) -> Extent | None:
    """Where the data of one of our records lies, with its checksums. None for a stock record."""
    check = record.check
    if check is None:
        return None
    crcs = checksums.unpack(check.earlier, check.crc)
    return Extent(record.whole.file, record.whole.start + check.start, check.size, crcs)


def _check_stock(record: Record, data: bytes, most: int | None) -> bytes:
    """Undo any compression of a stock record, and test the checksums of its archive."""
    key, _, (file, *_), descriptors, _ = record
    if descriptors:
        try:
            data = stock_records.decompress(data, descriptors, most)
        except Exception as error:
            raise CheckpointError(
                f"{key!r} in {file} cannot be decoded with {list(descriptors)}: {error}. If the "
                "file is intact, use torch.distributed.checkpoint with that extension."
            ) from error
        if most is not None and len(data) > most:
            raise OversizeError(
                f"{named(record)} decompresses to more than the limit of {most:,} bytes. "
                f"{TRUST_ADVICE}"
            )
    try:
        stock_records.check(data)
    except Exception as error:
        raise damaged(file, f"{key!r} is not intact ({error})") from error
    return data
