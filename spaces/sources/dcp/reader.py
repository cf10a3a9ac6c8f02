"""Reads a DCP checkpoint, ours or a stock one, and refuses bytes that were damaged."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from spaces.adapters.subclasses import unwrap
from spaces.sources.checkpoint import CheckpointSource, ChunkReads
from spaces.sources.chunks import ChunkReader
from spaces.sources.formats import DCP_INDEX
from spaces.sources.pickles.archive import load_archive
from spaces.sources.pickles.trust import Trust
from spaces.sources.ranges import Progress
from spaces.sources.stored.dcp import DcpCatalog, Record, StoredDcp, add_frame, named
from spaces.storage.base import damaged
from spaces_core.device.copying import copy_all
from spaces_core.geometry.boxes import Box
from spaces_core.host.slabs import Piece, values_for
from spaces_core.host.tensors import torch_dtype
from spaces_core.threads.collector import without_collector


class DcpReader(StoredDcp, CheckpointSource):
    def _open(self) -> DcpCatalog:
        catalog = super()._open()
        self.reads_parts = catalog.has_block_checksums
        return catalog

    def _read_chunks(self, reads: ChunkReads, progress: Progress | None) -> None:
        ranges = ChunkReader(self._files)

        def add_all() -> list[tuple[Record, Box, list[Piece]]]:
            """Gives the chunks that have to be unpickled."""
            records, pickled = [self._record(*chunk) for chunk in reads], []
            found = zip(records, self._extents(records), reads.items())
            for record, extent, ((key, chunk), pieces) in found:
                if extent is None:
                    pickled.append((record, chunk, pieces))
                    continue
                ranges.add_chunk(key, extent, chunk, self._dtype_of(key), pieces)
                if sum(box.volume for box, _ in pieces) >= chunk.volume:
                    add_frame(ranges, record, extent)
            return pickled

        for record, chunk, pieces in without_collector(add_all):
            data = self._load_tensor(record)
            copy_all((piece[1], values_for(piece, data, chunk)) for piece in pieces)
        self._run(ranges, progress)

    def read_values(self, names: Sequence[str]) -> list[Any]:
        self._check_value_bytes(names)
        return super().read_values(names)

    def _read_values(self, buffers: Sequence[tuple[str, torch.Tensor]]) -> None:
        self._check_value_bytes([key for key, _ in buffers])
        self._read_into([(self._record(key, None), data.numpy().data) for key, data in buffers])

    def decode(self, name: str, data: torch.Tensor) -> Any:
        """Only this method can run a checkpoint's code, and only if `trust` allows all."""
        record = self._record(name, None)
        archive = self._archive(record, data.numpy().tobytes())
        return load_archive(archive, named(record), self.trust)

    def _dtype_of(self, key: str) -> torch.dtype:
        return torch_dtype(self._catalog.infos[key].dtype)

    def _load_tensor(self, record: Record) -> torch.Tensor:
        dtype = self._catalog.infos[record.key].dtype
        return load_tensor(record, self._read_whole(record), dtype, self.trust)


def load_tensor(record: Record, archive: bytes, dtype: str, trust: Trust | None) -> torch.Tensor:
    """The slow way to read a chunk, which works for any record that stock DCP writes."""
    key, chunk, (file, *_), _, _ = record
    tensor = load_archive(archive, named(record), trust, device="cpu")
    expected = chunk and chunk.length, torch_dtype(dtype)
    if not isinstance(tensor, torch.Tensor) or (tensor.shape, tensor.dtype) != expected:
        raise damaged(file, f"its {key!r} is not the tensor that {DCP_INDEX} describes")
    return unwrap(tensor).detach()
