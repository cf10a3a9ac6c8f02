"""Writes torch.distributed.checkpoint's format, and replaces an older checkpoint atomically."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import cache
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as dcp

from spaces.adapters.dcp import StorageInfo
from spaces.checkpoint.writers import leftovers
from spaces.checkpoint.writers.base import CheckpointWriter, IndexContents, Write, WriteChunk
from spaces.sources.checksums import RunningCrc, crc32
from spaces.sources.dcp import archive as dcp_archive
from spaces.sources.dcp import metadata as dcp_metadata
from spaces.sources.dcp.fields import Check
from spaces.sources.dcp.metadata import Index
from spaces.sources.dcp.table import Record, table_of
from spaces.sources.paths import stock_path
from spaces.storage.base import Bytes
from spaces_core.dtypes import VALUE
from spaces_core.geometry.boxes import Box
from spaces_core.host.tensors import torch_dtype
from spaces_core.manifest import TensorInfo
from spaces_core.threads.prefetch import prefetch

# Each key's chunks: the box, where its record is, and the record's checksums.
_Found = dict[str, list[tuple[Box, StorageInfo, Check]]]


def _data_file(save_id: str, rank: int) -> str:
    return f"__{rank}_{save_id}.distcp"


class DcpWriter(CheckpointWriter):
    has_chunks, index_name = True, dcp_metadata.NAME

    def write(
        self, save_id: str, rank: int, writes: Sequence[Write], batches: Iterator[list[WriteChunk]]
    ) -> list[tuple[int, Check]]:
        """Gives each record's length and check."""
        report: list[tuple[int, Check]] = []

        def framed() -> Iterator[list[Bytes]]:
            begun, running = -1, RunningCrc(0)
            for batch in batches:
                parts: list[Bytes] = []
                for at, data, last in batch:
                    _, meta, box = writes[at]
                    # A value comes as a whole archive, in one piece.
                    frame = (
                        None if meta.dtype == VALUE else dcp_archive.frame(box.length, meta.dtype)
                    )
                    head = frame.head if frame else b""
                    size = writes[at].nbytes if frame else len(data)
                    if at != begun:
                        begun, running = at, RunningCrc(size)
                        parts.append(head)
                    running.update(data)
                    parts.append(data)
                    if last:
                        tail = frame.tail(running.crc) if frame else b""
                        parts.append(tail)
                        crcs = running.crc, crc32(head + tail), running.earlier()
                        report.append((len(head) + size + len(tail), Check(len(head), size, *crcs)))
                yield parts

        if writes:
            with closing(prefetch(framed(), "spaces-save")) as ready:
                nbytes = sum(write.nbytes for write in writes)
                (self.folder / _data_file(save_id, rank)).write(ready, nbytes)
        return report

    def _commit(self, contents: IndexContents, reports: Sequence[Any]) -> None:
        found: _Found = {}
        for rank, (writes, report) in enumerate(zip(contents.chosen.writes, reports)):
            file, offset = _data_file(self.claim.save_id, rank), 0
            for (key, box), (length, check) in zip(writes, report, strict=True):
                found.setdefault(key, []).append((box, StorageInfo(file, offset, length), check))
                offset += length
            if writes:
                self._check_arrived(file, offset, rank)
        self.claim.fill(_describe(self.claim.save_id, contents, found).encode())
        self._publish(leftovers.DCP_DATA)


def _describe(save_id: str, contents: IndexContents, found: _Found) -> Index:
    chosen, paths, models = contents
    entries: dict[str, dcp.STORAGE_TYPES] = {}
    places: dict[dcp.MetadataIndex, StorageInfo] = {}
    checks, listed = [], []
    # Pickling takes most of a commit's time, and an object that is shared is pickled once.
    size = cache(torch.Size)
    properties = cache(lambda dtype: dcp.TensorProperties(torch_dtype(dtype)))
    for key, meta in chosen.contents.items():
        chunks: list[dcp.ChunkStorageMetadata] = []
        records: list[Record] = []
        for box, info, check in found[chosen.aliases.get(key, key)]:
            where = () if meta.dtype == VALUE else (box.offset, len(chunks))
            places[dcp.MetadataIndex(key, *where)] = info
            chunks.append(dcp.ChunkStorageMetadata(size(box.offset), size(box.length)))
            checks.append(check)
            records.append((box, (info.relative_path, info.offset, info.length)))
        listed.append((TensorInfo(key, meta.shape, meta.dtype), records))
        if meta.dtype == VALUE:
            entries[key] = dcp.BytesStorageMetadata()
        else:
            entries[key] = dcp.TensorStorageMetadata(
                properties(meta.dtype), size(meta.shape), chunks
            )
    stock_paths = {key: stock_path(paths[key]) for key in entries}
    metadata = dcp.Metadata(entries, stock_paths, places, dcp.StorageMeta(save_id=save_id), "1.0.0")
    return Index(metadata, checks, dict(paths), dict(models), table_of(listed))
