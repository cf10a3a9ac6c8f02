"""A source that wraps a checkpoint, and has its quantized weights as a wider model has them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from operator import add
from typing import Any, NoReturn

import torch

from spaces.adapters.conversions import windows
from spaces.sources.catalog import CheckpointCatalog, box_around
from spaces.sources.checkpoint import CheckpointSource, ChunkReads
from spaces.sources.quantized.decoding import Part, nbytes_of
from spaces.sources.quantized.schemes import Weight
from spaces.sources.source import ConfigFiles
from spaces_client.plan.views import View, ViewPart
from spaces_client.readable import Progress, Readable
from spaces_core.device.copying import copy_all
from spaces_core.dtypes import ITEMSIZE
from spaces_core.errors import CheckpointError, DtypeError
from spaces_core.faults import fault_point
from spaces_core.geometry.boxes import Box
from spaces_core.geometry.strided import blocks
from spaces_core.host.buffers import GRAIN, BufferPool
from spaces_core.host.slabs import values_for
from spaces_core.host.tensors import allocate, part_of, torch_dtype
from spaces_core.threads.workers import map_aside

# Each thread holds this many stored bytes, and half as many for its steps.
_TASK_BYTES = 4 << 20
_MAX_THREADS = 6


def dequantized(source: CheckpointSource, dtype: str | None = None) -> CheckpointSource:
    """A checkpoint with none of its weights quantized. They get `dtype`, or else the config's."""
    weights, refusals = source.quantization
    if refusals:
        refuse(source, next(iter(refusals.values())))
    if dtype is not None:
        weights = {n: w._replace(info=w.info._replace(dtype=dtype)) for n, w in weights.items()}
    return Dequantized(source, weights) if weights else source


def refuse(source: CheckpointSource, reason: str) -> NoReturn:
    raise DtypeError(
        f"{source} cannot be dequantized: {reason}. Only transformers' fp8 and MXFP4 can be, so "
        "nothing was written. Use the model's unquantized files, or build the model with the same "
        "quantization."
    )


class _Catalog(CheckpointCatalog):
    """Lists each weight in the place of its codes, and none of its scales."""

    def __init__(self, stored: CheckpointCatalog, weights: Mapping[str, Weight]) -> None:
        super().__init__(str(stored))
        self._stored, self._weights = stored, weights
        self.is_stock, self.models = stored.is_stock, stored.models
        hidden = {name for weight in weights.values() for name in weight.stored_names}
        self.infos = {name: info for name, info in stored.infos.items() if name not in hidden}
        self.chunks = {name: boxes for name, boxes in stored.chunks.items() if name not in hidden}
        paths = {n: path for n, path in stored.paths.items() if n in weights or n not in hidden}
        for name, weight in weights.items():
            self.add(weight.info)
            if stored.paths and name not in paths:
                *inside, last = stored.paths[weight.codes.name]
                paths[name] = (*inside, str(last).removesuffix("_blocks"))
        self.paths = paths

    def place_of(self, name: str, chunk: Box) -> Hashable:
        if name not in self._weights:
            return self._stored.place_of(name, chunk)
        _, codes, scale, *_ = self._weights[name]
        return self._stored.identity(codes.name), self._stored.identity(scale.name)

    def holes(self, name: str) -> list[Box]:
        return [] if name in self._weights else self._stored.holes(name)

    def first_hole(self, view: View) -> tuple[str, Box] | None:
        return self._stored.first_hole(view)

    def writers(self, names: Iterable[str]) -> Counter[str]:
        return self._stored.writers(names)


class Dequantized(CheckpointSource):
    """Reads only the codes and scales of the wanted elements. Any other tensor passes through.

    It also takes the views of the checkpoint that it wraps, and scales those that are read into
    another dtype.
    """

    def __init__(self, stored: CheckpointSource, weights: Mapping[str, Weight]) -> None:
        # The files are the wrapped checkpoint's, so there is nothing to open.
        Readable.__init__(self, stored.lifetime, math.inf)
        self.readable, self.path, self._stored, self._weights = self, stored.path, stored, weights
        self.reads_parts, self.is_pretrained = stored.reads_parts, stored.is_pretrained
        self._catalog = self._open()

    def _open(self) -> CheckpointCatalog:
        return _Catalog(self._stored.catalog(), self._weights)

    @property
    def bytes_read(self) -> int:
        return self._stored.bytes_read

    def config_files(self) -> ConfigFiles:
        return self._stored.config_files()

    def decode(self, name: str, data: torch.Tensor) -> Any:
        return self._stored.decode(name, data)

    def verify(self, progress: Progress | None = None) -> bool:
        return self._stored.verify(progress)

    def close(self) -> None:
        self._stored.close()

    def _read_chunks(self, reads: ChunkReads, progress: Progress | None) -> NoReturn:
        raise NotImplementedError("The wrapped checkpoint reads all chunks.")

    def read_views(
        self, views: Sequence[View], tensors: Sequence[torch.Tensor], progress: Progress | None
    ) -> None:
        plain: list[tuple[View, torch.Tensor]] = []
        parts: list[Part] = []
        for view, tensor in zip(views, tensors):
            if not any(part.info.name in self._weights for part in view.parts):
                plain.append((view, tensor))
                continue
            for part, (name, box, window) in zip(view.parts, windows(view, tensor.detach())):
                weight = self._weights.get(name)
                if any(span.step > 1 for span in part.spans):
                    self._read_with_steps(part, window)
                elif weight is None or window.dtype is torch_dtype(weight.codes.dtype):
                    plain.append((View.of_box(part.info, box), window))
                else:
                    parts += self._cut(weight, box, window)
        tasks = list(_tasks(parts))
        first = sum(nbytes_of(view) for view, _ in plain)
        total = first + sum(nbytes for _, nbytes in tasks)

        def tell(done: int) -> None:
            if progress is not None and total:
                progress(done, total)

        if plain:
            wanted, out = zip(*plain)
            self._stored.read_views(wanted, out, lambda done, of: tell(first * done // of))
        done, stopped = [first], list[bool]()
        threads = min(self.path.threads, _MAX_THREADS)
        # The allocator would keep several freed buffers for each thread.
        pool, for_steps = BufferPool(threads * _TASK_BYTES), BufferPool(threads * GRAIN)

        def check() -> None:
            """A thread that a failed read has left behind must not write to the caller's memory."""
            if stopped:
                raise CheckpointError("The read was stopped.")

        def run(task: tuple[list[tuple[Part, View, View]], int]) -> None:
            fault_point("load.dequantize")
            needed = [view for _, *both in task[0] for view in both]
            buffers = pool.divide([(view.shape, torch_dtype(view.dtype)) for view in needed])
            self._stored.read_views(needed, buffers, None)
            for (part, _, _), codes, scales in zip(task[0], buffers[::2], buffers[1::2]):
                part.decode(codes, scales, for_steps, check)
            done.append(task[1])
            tell(sum(done))

        map_aside(run, tasks, threads, lambda: stopped.append(True))

    def _read_with_steps(self, part: ViewPart, window: torch.Tensor) -> None:
        """Codes are decoded in boxes, so this also decodes the elements between the wanted ones."""
        box = box_around(part)
        around = allocate(box.length, window.dtype)
        self.read_views([View.of_box(part.info, box)], [around], None)
        copy_all([(window, values_for((box, window), around, box))])

    def _cut(self, weight: Weight, box: Box, window: torch.Tensor) -> Iterator[Part]:
        """Cut a box of a weight into parts whose codes and scales one task can hold."""
        if weight.is_mxfp4:
            box = Box(*((experts, last, middle) for experts, middle, last in box))
            window = window.transpose(1, 2)
        # A scale is held as it is stored, and again in float32.
        each = 1 + (ITEMSIZE[weight.scale.dtype] + 4) / math.prod(weight.block)
        limit = _TASK_BYTES / each if self.reads_parts else box.volume
        for inner in blocks(box.length, lambda inner: inner.volume <= limit):
            placed = Box(tuple(map(add, box.offset, inner.offset)), inner.length)
            yield Part(weight, placed, part_of(window, box, placed))


def _tasks(parts: Iterable[Part]) -> Iterator[tuple[list[tuple[Part, View, View]], int]]:
    """Group small parts, so that they share requests. Gives each group with its stored bytes."""
    task: list[tuple[Part, View, View]] = []
    total = 0
    for part in parts:
        codes, scales = part.codes(), part.scales()
        nbytes = nbytes_of(codes) + nbytes_of(scales)
        if task and total + nbytes > _TASK_BYTES:
            yield task, total
            task, total = [], 0
        task.append((part, codes, scales))
        total += nbytes
    if task:
        yield task, total
