"""Reads a DCP checkpoint, ours or a stock one, and refuses bytes that were damaged."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from spaces.adapters import dcp
from spaces.adapters.subclasses import unwrap
from spaces.sources import checksums
from spaces.sources.base import CheckpointReader, Copy, Stored, by_chunk
from spaces.sources.dcp import stock_records
from spaces.sources.dcp.metadata import NAME, Check, read_index
from spaces.sources.ranges import Extent, Progress, RangeReader
from spaces.storage.base import Location, damaged
from spaces_core.device.copying import copy_all
from spaces_core.errors import CheckpointError
from spaces_core.geometry.boxes import Box, Shape
from spaces_core.host.tensors import part_of


class _Record(NamedTuple):
    key: str
    # None for a plain value.
    chunk: Box | None
    whole: Extent
    info: dcp.StorageInfo
    check: Check | None


class DcpReader(CheckpointReader):
    def _open(self) -> None:
        metadata, checks, self.paths, self.models = read_index(self.path)
        self.is_stock = not checks
        self.reads_parts = any(check.earlier for check in checks)
        for key, entry in metadata.state_dict_metadata.items():
            if isinstance(entry, TensorStorageMetadata):
                boxes = [Box(tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in entry.chunks]
                chunks = [box for box in boxes if box.volume]
                self.tensors[key] = Stored(tuple(entry.size), entry.properties.dtype, chunks)
        self.values = metadata.state_dict_metadata.keys() - self.tensors.keys()
        self._places: dict[tuple[str, Shape], tuple[dcp.StorageInfo, Check | None]] = {
            (index.fqn, tuple(index.offset or ())): (info, checks[at] if checks else None)
            for at, (index, info) in enumerate(metadata.storage_data.items())
        }
        self._open_files()

    def _open_files(self) -> None:
        """Raise if any data file is missing or too short. This reads none of them."""
        ends: dict[str, int] = {}
        for info, _ in self._places.values():
            name = info.relative_path
            ends[name] = max(ends.get(name, 0), info.offset + info.length)
        self.files: dict[str, Location] = {name: self.path / name for name in ends}
        for name, end in ends.items():
            if (size := self._files.add(self.files[name])) < end:
                raise damaged(self.files[name], f"it has {size} bytes, and needs {end}")

    def place_of(self, key: str, chunk: Box) -> Hashable:
        info = self._record(key, chunk).info
        return info.relative_path, info.offset, chunk

    def writers(self, keys: Iterable[str]) -> Counter[str]:
        """The names of a rank's files begin alike."""
        tensors = self.tensors.keys() & keys
        infos = (self._record(key, c).info for key in tensors for c in self.tensors[key].chunks)
        places = {(info.relative_path, info.offset) for info in infos}
        return Counter(name.rpartition("_")[0] for name, _ in places)

    def read(self, copies: Sequence[Copy], progress: Progress | None = None) -> None:
        wanted = by_chunk(copies)
        records, ranges = [self._record(*chunk) for chunk in wanted], RangeReader(self._files)
        extents, entire = self._extents(records), []
        for record, extent, ((key, chunk), pieces) in zip(records, extents, wanted.items()):
            if extent is None:
                data = self._load_tensor(record)
                copy_all((target, part_of(data, chunk, box)) for box, target in pieces)
                continue
            ranges.add_chunk(key, extent, chunk, self.tensors[key].dtype, pieces)
            if sum(box.volume for box, _ in pieces) >= chunk.volume:
                entire.append(record)
        self._run_with_frames(ranges, entire, progress)

    def read_values(self, keys: Sequence[str], *, trusted: bool = True) -> list[Any]:
        records, values = [self._record(key, None) for key in keys], []
        for record, data in zip(records, self._read_whole(records)):
            try:
                values.append(torch.load(io.BytesIO(data), weights_only=not trusted))
            except Exception as error:
                if not trusted:
                    raise CheckpointError(
                        f"{record.key!r} is an object whose unpickling would run code. If you "
                        "trust the checkpoint, use spaces.load."
                    ) from None
                raise CheckpointError(
                    f"{record.key!r} in {record.whole.file} cannot be unpickled: {error}. Make its "
                    "classes importable, or leave the key out."
                ) from error
        return values

    def verify(self, progress: Progress | None = None) -> bool:
        chunks = {self.place_of(k, c): (k, c) for k, t in self.tensors.items() for c in t.chunks}
        records, ranges = [self._record(*one) for one in chunks.values()], RangeReader(self._files)
        extents = self._extents(records)
        for record, extent in zip(records, extents):
            if extent is None:
                self._load_tensor(record)
            else:
                ranges.add_bytes(record.key, extent, None)
        self._run_with_frames(ranges, records, progress)
        self._read_whole([self._record(key, None) for key in self.values])
        return all(extent is None or extent.crcs for extent in extents)

    def _record(self, key: str, chunk: Box | None) -> _Record:
        try:
            info, check = self._places[key, () if chunk is None else chunk.offset]
        except KeyError:
            raise damaged(self.path / NAME, f"it names no file for part of {key!r}") from None
        whole = Extent(self.files[info.relative_path], info.offset, info.length)
        return _Record(key, chunk, whole, info, check)

    def _extents(self, records: Sequence[_Record]) -> list[Extent | None]:
        """Where each chunk's elements lie. None if only `torch.load` can tell."""
        if not self.is_stock:
            return list(map(_checked_data, records))
        ends, ranges = [], RangeReader(self._files)
        for key, _, (file, start, size, _), _, _ in records:
            count = min(size, stock_records.END_BYTES)
            ends.append((head := bytearray(count), tail := bytearray(count)))
            ranges.add_bytes(key, Extent(file, start, count), memoryview(head))
            ranges.add_bytes(key, Extent(file, start + size - count, count), memoryview(tail))
        self._run(ranges)
        return [
            None
            if info.transform_descriptors or chunk is None
            else stock_records.find_data(
                whole, bytes(head), bytes(tail), chunk.length, self.tensors[key].dtype
            )
            for (key, chunk, whole, info, _), (head, tail) in zip(records, ends)
        ]

    def _run_with_frames(
        self, ranges: RangeReader, records: Sequence[_Record], progress: Progress | None
    ) -> None:
        """Also check the bytes around these records' data, which stock DCP would need."""
        frames = []
        for key, _, (file, start, size, _), _, check in records:
            if check is not None:
                frame, head = memoryview(bytearray(size - check.size)), check.start
                ranges.add_bytes(key, Extent(file, start, head), frame[:head])
                after = Extent(file, start + head + check.size, len(frame) - head)
                ranges.add_bytes(key, after, frame[head:])
                frames.append((key, file, frame, check.frame_crc))
        self._run(ranges, progress)
        for key, file, frame, crc in frames:
            if checksums.crc32(frame) != crc:
                raise damaged(file, f"the checksum of {key!r} does not match")

    def _read_whole(self, records: Sequence[_Record]) -> list[bytes]:
        """Checked archives. Of ours, only a plain value's can be read so."""
        found, ranges = [bytearray(one.whole.size) for one in records], RangeReader(self._files)
        for record, data in zip(records, found):
            ranges.add_bytes(record.key, _checked_data(record) or record.whole, memoryview(data))
        self._run(ranges)
        archives = map(bytes, found)
        return list(map(_check_stock, records, archives) if self.is_stock else archives)

    def _load_tensor(self, record: _Record) -> torch.Tensor:
        key, chunk, (file, *_), _, _ = record
        (archive,) = self._read_whole([record])
        try:
            tensor = torch.load(io.BytesIO(archive), "cpu", weights_only=True)
        except Exception as error:
            raise damaged(file, f"{key!r} does not load ({error})") from error
        expected = chunk and chunk.length, self.tensors[key].dtype
        if not isinstance(tensor, torch.Tensor) or (tensor.shape, tensor.dtype) != expected:
            raise damaged(file, f"its {key!r} is not the tensor that {NAME} describes")
        return unwrap(tensor).detach()


def _checked_data(record: _Record) -> Extent | None:
    if (check := record.check) is None:
        return None
    crcs = checksums.unpack(check.earlier, check.crc)
    return Extent(record.whole.file, record.whole.start + check.start, check.size, crcs)


def _check_stock(record: _Record, data: bytes) -> bytes:
    key, _, (file, *_), info, _ = record
    if descriptors := info.transform_descriptors:
        try:
            data = dcp.decode(data, descriptors)
        except Exception as error:
            raise CheckpointError(
                f"{key!r} in {file} cannot be decoded with {list(descriptors)}: {error}. If the "
                "file is intact, use torch.distributed.checkpoint with that extension."
            ) from error
    try:
        stock_records.check(data)
    except Exception as error:
        raise damaged(file, f"{key!r} is not intact ({error})") from error
    return data
