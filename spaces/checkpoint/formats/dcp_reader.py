"""Reads a DCP checkpoint, ours or a stock one, and refuses bytes that were damaged."""

from __future__ import annotations

import io
import zipfile
import zlib
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from spaces.adapters import dcp
from spaces.checkpoint.formats.dcp_metadata import NAME, Check, damaged, read_index
from spaces.checkpoint.formats.reader import CheckpointReader, Stored
from spaces_core.boxes import Box, Shape
from spaces_core.errors import CheckpointError
from spaces_core.system.tensors import allocate

# Small enough to be in the cache still when its CRC is taken.
_BLOCK_BYTES = 1 << 20


class DcpReader(CheckpointReader):
    """It also has the keys of the plain `values`, and the `paths` of all keys in the saved tree."""

    def _open(self) -> None:
        metadata, checks, self.paths = read_index(self.path)
        # Stock DCP records no empty dict in `paths`, and every key of a dict as text.
        self.is_stock = not checks
        for key, entry in metadata.state_dict_metadata.items():
            if isinstance(entry, TensorStorageMetadata):
                boxes = [Box(tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in entry.chunks]
                chunks = [box for box in boxes if box.volume]
                self.tensors[key] = Stored(tuple(entry.size), entry.properties.dtype, chunks)
        self.values = metadata.state_dict_metadata.keys() - self.tensors.keys()
        self._records: dict[tuple[str, Shape], tuple[dcp.StorageInfo, Check | None]] = {
            (index.fqn, tuple(index.offset or ())): (info, checks[at] if checks else None)
            for at, (index, info) in enumerate(metadata.storage_data.items())
        }
        self._open_files()

    def _open_files(self) -> None:
        """Raise if any data file is missing or too short. This reads none of them."""
        ends: dict[str, int] = {}
        for info, _ in self._records.values():
            name = info.relative_path
            ends[name] = max(ends.get(name, 0), info.offset + info.length)
        for name, end in ends.items():
            if (size := self._files.add(self.path / name)) < end:
                raise damaged(self.path / name, f"it has {size} bytes, and needs {end}")

    def in_file_order(self, chunks: Iterable[tuple[str, Box]]) -> list[tuple[str, Box]]:
        """Files that could not be kept open come first, before a save has time to remove them."""
        names = {info.relative_path for info, _ in self._records.values()}
        is_open = {name: self._files.is_open(self.path / name) for name in names}

        def place(chunk: tuple[str, Box]) -> tuple[bool, str, int]:
            info, _ = self._record(chunk[0], chunk[1].offset)
            return is_open[info.relative_path], info.relative_path, info.offset

        return sorted(chunks, key=place)

    def place_of(self, key: str, chunk: Box) -> Hashable:
        info, _ = self._record(key, chunk.offset)
        return info.relative_path, info.offset, chunk

    def writers(self, keys: Iterable[str]) -> Counter[str]:
        """How many of these tensors' records each rank wrote. Its files' names begin alike."""
        tensors = self.tensors.keys() & keys
        records = (
            self._record(key, c.offset)[0] for key in tensors for c in self.tensors[key].chunks
        )
        places = {(info.relative_path, info.offset) for info in records}
        return Counter(name.rpartition("_")[0] for name, _ in places)

    def read_chunk(self, key: str, chunk: Box) -> torch.Tensor:
        info, check = self._record(key, chunk.offset)
        data, dtype = self._read(key, info, check), self.tensors[key].dtype
        if check is not None:
            return data.view(dtype).view(chunk.length)
        path = self.path / info.relative_path
        archive = self._archive(key, data, info)
        try:
            tensor = torch.load(archive, "cpu", weights_only=True)
        except Exception as error:
            raise damaged(path, f"{key!r} does not load ({error})") from error
        expected = chunk.length, dtype
        if not isinstance(tensor, torch.Tensor) or (tensor.shape, tensor.dtype) != expected:
            raise damaged(path, f"its {key!r} is not the tensor that {NAME} describes")
        return tensor.detach()

    def read_value(self, key: str) -> Any:
        """It is unpickled, so the checkpoint must be trusted. Nothing else runs code from it."""
        info, check = self._record(key, ())
        data = self._read(key, info, check)
        stream = self._archive(key, data, info) if check is None else io.BytesIO(data.numpy().data)
        try:
            return torch.load(stream, weights_only=False)
        except Exception as error:
            raise CheckpointError(
                f"{key!r} in {self.path / info.relative_path} cannot be unpickled: {error}. "
                "Make its classes importable, or leave the key out."
            ) from error

    def _record(self, key: str, offset: Shape) -> tuple[dcp.StorageInfo, Check | None]:
        try:
            return self._records[key, offset]
        except KeyError:
            raise damaged(self.path / NAME, f"it names no file for part of {key!r}") from None

    def _read(self, key: str, info: dcp.StorageInfo, check: Check | None) -> torch.Tensor:
        """A record's checked data, or all of a record that has no check."""
        path, record = self.path / info.relative_path, allocate((info.length,), torch.uint8)
        start, stop = (check.start, check.start + check.size) if check else (0, 0)
        memory, at, crc = record.numpy().data, 0, 0
        while count := self._files.read_into(memory[at:][:_BLOCK_BYTES], path, info.offset + at):
            crc = zlib.crc32(memory[max(at, start) : min(at + count, stop)], crc)
            at += count
        if check is None:
            self._files.check_unchanged(path)
        if at < info.length:
            raise damaged(path, f"it ends inside {key!r}")
        if check is None:
            return record
        if (crc, zlib.crc32(memory[stop:], zlib.crc32(memory[:start]))) != check[2:]:
            raise damaged(path, f"the checksum of {key!r} does not match")
        return record[start:stop]

    def _archive(self, key: str, record: torch.Tensor, info: dcp.StorageInfo) -> io.BytesIO:
        """A stock record, checked against its zip CRCs, which torch.load ignores."""
        path, data = self.path / info.relative_path, record.numpy().tobytes()
        if descriptors := info.transform_descriptors:
            try:
                data = dcp.decode(data, descriptors)
            except Exception as error:
                raise CheckpointError(
                    f"{key!r} in {path} cannot be decoded with {list(descriptors)}: {error}. If "
                    "the file is intact, use torch.distributed.checkpoint with that extension."
                ) from error
        try:
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                # torch.serialization.set_crc32_options(False) writes zeros.
                for member in (member for member in archive.infolist() if member.CRC):
                    with archive.open(member) as stream:
                        while stream.read(_BLOCK_BYTES):
                            pass
        except Exception as error:
            raise damaged(path, f"{key!r} is not intact ({error})") from error
        return io.BytesIO(data)
