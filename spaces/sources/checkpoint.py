"""A checkpoint's files as a source, whatever their format."""

from __future__ import annotations

import math
import threading
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import starmap
from typing import Any, TypeVar

import torch

from spaces.adapters.conversions import windows
from spaces.adapters.huggingface import CONFIG
from spaces.adapters.scales import is_coded
from spaces.sources.catalog import box_around
from spaces.sources.pickles.trust import Trust
from spaces.sources.quantized.schemes import Quantization, find_quantization
from spaces.sources.source import ConfigFiles, Source
from spaces.sources.stored.base import StoredCheckpoint
from spaces.storage.base import Location
from spaces_client.plan.views import Span, View
from spaces_client.readable import (
    ANY,
    Batch,
    Meter,
    Outcome,
    Progress,
    Readable,
    VersionConstraint,
    targets,
)
from spaces_core import limits
from spaces_core.device import devices
from spaces_core.documents import parse_json
from spaces_core.dtypes import ITEMSIZE, VALUE
from spaces_core.errors import CheckpointError, ClosedError
from spaces_core.geometry.boxes import Box, tile
from spaces_core.host.huge_pages import prepare_for_filling
from spaces_core.host.slabs import Piece, crop
from spaces_core.manifest import TensorInfo
from spaces_core.threads.collector import without_collector
from spaces_core.threads.operation import Lifetime, Operation

Result = TypeVar("Result")
# For each tensor's name and saved chunk: the boxes to read from it, each with its destination.
ChunkReads = dict[tuple[str, Box], list[Piece]]

# Counts as a route in a pull's report.
_ROUTE = "file"


class _OpenLifetime(Lifetime):
    def check(self) -> None:
        if self.closed or self.inherited:
            raise ClosedError(
                "This checkpoint has been closed, or was opened before a fork. Read its views "
                "inside the `with` block of open_checkpoint(), in the process that opened it."
            )


class CheckpointSource(StoredCheckpoint, Readable, Source):
    """Reads a checkpoint into tensors. `trust` says which classes the plain values may have."""

    def __init__(self, path: Location) -> None:
        Readable.__init__(self, _OpenLifetime(), math.inf)
        self.readable, self.trust = self, Trust()
        StoredCheckpoint.__init__(self, path)

    @abstractmethod
    def _read_chunks(self, reads: ChunkReads, progress: Progress | None) -> None: ...

    def _read_values(self, buffers: Sequence[tuple[str, torch.Tensor]]) -> None:
        """Fill each buffer with the bytes of a plain value, in a format that has those."""

    def _is_trusted(self) -> bool:
        return self.trust.everything

    def config_files(self) -> ConfigFiles:
        return self._catalog.models

    def model_configs(self) -> dict[str, Any]:
        """The parsed config.json of each model, by the prefix of the model's names."""
        return {
            prefix: parse_json(files[CONFIG], f"A {CONFIG} in {self}", CheckpointError)
            for prefix, files in self._catalog.models.items()
            if CONFIG in files
        }

    @cached_property
    def quantization(self) -> Quantization:
        """Which tensors are quantized. It reads a config only if one of them may be."""
        if not any(is_coded(shape, dtype) for _, shape, dtype in self._catalog.infos.values()):
            return Quantization({}, {})
        return find_quantization(self._catalog, self.model_configs())

    def with_infos(
        self, names: Iterable[str], op: Operation, action: Callable[[list[TensorInfo]], Result]
    ) -> Result:
        return action(self._catalog.describe(names, op))

    def fill(
        self,
        batch: Batch,
        op: Operation,
        wanted: VersionConstraint = ANY,
        meter: Meter | None = None,
        *,
        once: bool = False,
    ) -> Outcome:
        views, meter = batch.key[0], meter or Meter()
        for view in views:
            self._catalog.check_saved(view)
        nbytes = sum(view.numel * ITEMSIZE.get(view.dtype, 1) for view in views)
        # The job's kernels may still be using the destinations.
        devices.wait(devices.record(batch.devices), check=op.check)
        meter.begin(nbytes)
        if not batch.new:
            targets.mark_written(batch.tensors)
        prepare_for_filling(batch.tensors)
        try:
            self.read_views(views, batch.tensors, _ProgressTracker(self, op, meter, nbytes))
        finally:
            # If the files were closed meanwhile, their descriptors may have become other files'.
            self.lifetime.check()
        meter.end(Counter({_ROUTE: nbytes}))
        return Outcome(0, "")

    def close(self) -> None:
        self.lifetime.closed = True
        self.workers.close(2 * limits.STALL_SECONDS)
        super().close()

    def read_views(
        self, views: Sequence[View], tensors: Sequence[torch.Tensor], progress: Progress | None
    ) -> None:
        """The work of `fill`, without its checks, its wait for devices and its counts."""
        self._read_chunks(self._by_chunk(zip(views, tensors)), progress)

    def _by_chunk(self, wanted: Iterable[tuple[View, torch.Tensor]]) -> ChunkReads:
        """Sort the tensors' boxes by the chunks that have them. Plain values are read at once."""
        reads: ChunkReads = {}
        values: list[tuple[str, torch.Tensor]] = []

        def add(view: View, tensor: torch.Tensor) -> None:
            if view.dtype == VALUE:
                values.append((view.parts[0].info.name, tensor))
                return
            for part, (name, box, window) in zip(view.parts, windows(view, tensor)):
                piece = box_around(part) if _has_steps(part.spans) else box, window
                chunks = self._catalog.chunks[name]
                # Most reads want one chunk, or a part of the only one, and tiling is far slower.
                if piece[0] in chunks:
                    reads.setdefault((name, piece[0]), []).append(piece)
                elif chunks and chunks[0].length == part.info.shape:
                    reads.setdefault((name, chunks[0]), []).append(piece)
                else:
                    for common, chunk in tile(piece[0], chunks)[0]:
                        if inside := crop(piece, common):
                            reads.setdefault((name, chunk), []).append(inside)

        without_collector(lambda: list(starmap(add, wanted)))
        if values:
            self._read_values(values)
        return reads


def _has_steps(spans: Sequence[Span]) -> bool:
    return any(span.step > 1 for span in spans)


class _ProgressTracker:
    """Hears of each finished request, on any thread. It tells the meter, and may end the read."""

    def __init__(self, source: Source, op: Operation, meter: Meter, nbytes: int) -> None:
        self._source, self._op, self._meter, self._nbytes = source, op, meter, nbytes
        self._lock, self._done = threading.Lock(), 0

    def __call__(self, done: int, total: int) -> None:
        self._op.check()
        if done < total and not self._op.remaining():
            raise CheckpointError(
                f"Reading {self._source} took longer than {self._op.timeout:g} s. Pass a longer "
                "timeout."
            )
        with self._lock:
            # The files' bytes include checksummed blocks and frames around the wanted ones.
            before, self._done = self._done, max(self._done, done)
            filled = self._nbytes * self._done // total - self._nbytes * before // total
            self._meter.moved(self._done - before, filled)
        self._meter.tell()
