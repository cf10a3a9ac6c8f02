"""Writes torch.distributed.checkpoint's format, and replaces an older checkpoint atomically."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

from spaces.checkpoint.writers import leftovers
from spaces.checkpoint.writers.base import (
    CheckpointWriter,
    IndexContents,
    Write,
    WriteChunk,
    ahead_of_disk,
)
from spaces.sources.checksums import RunningCrc, crc32
from spaces.sources.dcp import archive as dcp_archive
from spaces.sources.dcp.fields import Check
from spaces.sources.dcp.metadata import Index
from spaces.sources.dcp.table import Record
from spaces.sources.formats import DCP_INDEX
from spaces.storage.base import Bytes
from spaces_core.dtypes import VALUE
from spaces_core.manifest import TensorInfo


def _data_file(save_id: str, rank: int) -> str:
    return f"__{rank}_{save_id}.distcp"


def _framed(
    writes: Sequence[Write], batches: Iterator[list[WriteChunk]], report: list[tuple[int, Check]]
) -> Iterator[list[Bytes]]:
    """Yields the batches with the bytes around each record, and adds the records to `report`."""
    begun, running, offset = -1, RunningCrc(0), 0
    for batch in batches:
        parts: list[Bytes] = []
        for at, data, last in batch:
            _, meta, box = writes[at]
            # A value comes as a whole archive, in one piece.
            is_value = meta.dtype == VALUE
            frame = None if is_value else dcp_archive.frame(box.length, meta.dtype, offset)
            head, size = (frame.head, frame.size) if frame else (b"", len(data))
            if at != begun:
                begun, running = at, RunningCrc(size)
                parts.append(head)
            running.update(data)
            parts.append(data)
            if last:
                tail = frame.tail(running.crc) if frame else b""
                parts.append(tail)
                check = Check(len(head), size, running.crc, crc32(head + tail), running.earlier())
                length = len(head) + size + len(tail)
                report.append((length, check))
                offset += length
        yield parts


class DcpWriter(CheckpointWriter):
    has_chunks, index_name = True, DCP_INDEX

    def write(
        self, save_id: str, rank: int, writes: Sequence[Write], batches: Iterator[list[WriteChunk]]
    ) -> list[tuple[int, Check]]:
        """Gives each record's length and check."""
        report: list[tuple[int, Check]] = []
        if writes:
            nbytes = sum(write.nbytes for write in writes)
            with closing(ahead_of_disk(_framed(writes, batches, report), nbytes)) as ready:
                (self.folder / _data_file(save_id, rank)).write(ready, nbytes)
        return report

    def _commit(self, contents: IndexContents, reports: Sequence[Any]) -> None:
        records: dict[str, list[Record]] = {}
        checks: dict[str, list[Check]] = {}
        chosen, paths, models = contents
        for rank, (writes, report) in enumerate(zip(chosen.writes, reports)):
            file, offset = _data_file(self.claim.save_id, rank), 0
            for (key, box), (length, check) in zip(writes, report, strict=True):
                records.setdefault(key, []).append((box, (file, offset, length)))
                checks.setdefault(key, []).append(check)
                offset += length
            if writes:
                self._check_arrived(file, offset, rank)
        index = Index(self.claim.save_id, [], [], dict(paths), dict(models))
        for key, meta in chosen.contents.items():
            written = chosen.aliases.get(key, key)
            index.entries.append((TensorInfo(key, meta.shape, meta.dtype), records[written]))
            index.checks.extend(checks[written])
        self.claim.fill(index.encode())
        self._publish(leftovers.DCP_DATA)
