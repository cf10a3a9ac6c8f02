"""Writes torch.distributed.checkpoint's format, and replaces an older checkpoint atomically."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import cache
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as dcp

from spaces.adapters.dcp import StorageInfo
from spaces.checkpoint.assignment import Assignment
from spaces.checkpoint.formats import dcp_archive, dcp_metadata, leftovers
from spaces.checkpoint.formats.dcp_metadata import Check, Index
from spaces.checkpoint.formats.prefetch import prefetch
from spaces.checkpoint.formats.writer import CheckpointWriter, Write, WriteChunk
from spaces.checkpoint.state import tree
from spaces.checkpoint.storage import files
from spaces.checkpoint.storage.claim import Claim
from spaces_core.boxes import Box
from spaces_core.dtypes import VALUE
from spaces_core.system.tensors import torch_dtype

# The chunks of each key.
_Found = dict[str, list[tuple[Box, StorageInfo, Check]]]


def _data_file(save_id: str, rank: int) -> str:
    return f"__{rank}_{save_id}.distcp"


class DcpWriter(CheckpointWriter):
    has_chunks = True

    def _write(
        self, save_id: str, rank: int, writes: Sequence[Write], batches: Iterator[list[WriteChunk]]
    ) -> list[tuple[int, Check]]:
        """Gives each record's length and check."""
        report: list[tuple[int, Check]] = []

        def framed() -> Iterator[list[files.Bytes]]:
            begun, size, crc = -1, 0, 0
            for batch in batches:
                parts: list[files.Bytes] = []
                for at, data, last in batch:
                    _, meta, box = writes[at]
                    # A value comes as a whole archive.
                    frame = (
                        None if meta.dtype == VALUE else dcp_archive.frame(box.length, meta.dtype)
                    )
                    head = frame.head if frame else b""
                    if at != begun:
                        begun, size, crc = at, 0, 0
                        parts.append(head)
                    size, crc = size + len(data), zlib.crc32(data, crc)
                    parts.append(data)
                    if last:
                        parts.append(tail := frame.tail(crc) if frame else b"")
                        check = Check(len(head), size, crc, zlib.crc32(head + tail))
                        report.append((len(head) + size + len(tail), check))
                yield parts

        if writes:
            with closing(prefetch(framed())) as ready:
                files.write_file(self.folder / _data_file(save_id, rank), ready)
        return report

    def _commit(
        self,
        claim: Claim,
        chosen: Assignment,
        paths: Mapping[str, tree.Path],
        reports: Sequence[Any],
    ) -> None:
        save_id = claim.save_id
        found: _Found = {}
        sizes: dict[int, int] = {}
        for rank, (writes, report) in enumerate(zip(chosen.writes, reports)):
            file, offset = _data_file(save_id, rank), 0
            for (key, box), (length, check) in zip(writes, report, strict=True):
                found.setdefault(key, []).append((box, StorageInfo(file, offset, length), check))
                offset = sizes[rank] = offset + length
        for rank, size in sizes.items():
            files.check_arrived(self.folder / _data_file(save_id, rank), size, rank)
        claim.fill(_describe(save_id, chosen, paths, found).encode())
        # Listed under the claim, as the next save may begin the moment that it is published.
        data = filter(leftovers.DCP_DATA.fullmatch, os.listdir(self.folder))
        old = [self.folder / name for name in data if save_id not in name]
        claim.publish(dcp_metadata.NAME)
        files.remove(old)


def _describe(
    save_id: str,
    chosen: Assignment,
    paths: Mapping[str, tree.Path],
    found: _Found,
) -> Index:
    entries: dict[str, dcp.STORAGE_TYPES] = {}
    places: dict[dcp.MetadataIndex, StorageInfo] = {}
    checks = []
    # Pickling takes most of a commit's time, and an object that is shared is pickled once.
    size = cache(torch.Size)
    properties = cache(lambda dtype: dcp.TensorProperties(torch_dtype(dtype)))
    for key, meta in chosen.contents.items():
        chunks: list[dcp.ChunkStorageMetadata] = []
        for box, info, check in found[chosen.aliases.get(key, key)]:
            where = () if meta.dtype == VALUE else (box.offset, len(chunks))
            places[dcp.MetadataIndex(key, *where)] = info
            chunks.append(dcp.ChunkStorageMetadata(size(box.offset), size(box.length)))
            checks.append(check)
        if meta.dtype == VALUE:
            entries[key] = dcp.BytesStorageMetadata()
        else:
            entries[key] = dcp.TensorStorageMetadata(
                properties(meta.dtype), size(meta.shape), chunks
            )
    stock_paths = {key: tree.stock_path(paths[key]) for key in entries}
    metadata = dcp.Metadata(entries, stock_paths, places, dcp.StorageMeta(save_id=save_id), "1.0.0")
    return Index(metadata, checks, dict(paths))
