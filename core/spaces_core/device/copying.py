"""Copies between tensors of any layout, dtype and device, as jobs for the copy threads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import groupby

import torch

from spaces_core.device import cuda
from spaces_core.device.copy_threads import Pipeline, Work
from spaces_core.device.devices import has_driver
from spaces_core.geometry.boxes import Box
from spaces_core.geometry.strided import blocks
from spaces_core.host.tensors import as_bits, convert, part_of

# A target, and its source.
Pair = tuple[torch.Tensor, torch.Tensor]

# A job ends after this many bytes, so that the jobs of other readers get a turn.
JOB_BYTES = 1 << 30
# The device memory that a cast or a change of strides may take during a copy to or from the host.
_TEMPORARY_BYTES = 8 << 20
# torch has every kernel for these dtypes, so their tensors need not be viewed as integers.
_COMMON = (torch.float32, torch.bfloat16, torch.float16, torch.uint8, torch.int64)


def copy_all(pairs: Iterable[Pair]) -> None:
    """Make the copies and wait for them. The kernels that use these tensors must have ended."""
    pipeline = Pipeline()
    pipeline.run(lambda: queue_copies(pairs, pipeline))


def queue_copies(pairs: Iterable[Pair], pipeline: Pipeline) -> None:
    for device, work in copy_jobs(pairs):
        pipeline.add(device, work)


def copy_jobs(pairs: Iterable[Pair]) -> Iterator[tuple[torch.device, Work]]:
    """Divide copies into jobs for the copy threads. A job may run any number of times."""
    for device, on_device in groupby(pairs, _copying_device):
        job, nbytes = Copier(), 0
        for target, source in on_device:
            if nbytes >= JOB_BYTES:
                yield device, job
                job, nbytes = Copier(), 0
            job.add(target, source)
            nbytes += target.nbytes
        yield device, job


def _copying_device(pair: Pair) -> torch.device:
    target, source = pair
    return source.device if target.is_cpu else target.device


class Copier:
    """A batch of copies. Calling the batch queues them on the current stream, unseen by autograd.

    Copies that are alike share one `_foreach_copy_` call.
    """

    def __init__(self, pairs: Iterable[Pair] = ()) -> None:
        # Grouped by kind, since one `_foreach_copy_` call takes one dtype and one tensor subclass.
        self._plain: defaultdict[object, tuple[list[torch.Tensor], list[torch.Tensor]]]
        self._plain = defaultdict(lambda: ([], []))
        self._others: list[Pair] = []
        for target, source in pairs:
            self.add(target, source)

    def add(self, target: torch.Tensor, source: torch.Tensor) -> None:
        flagged = target.is_conj() or target.is_neg() or source.is_conj() or source.is_neg()
        if target.dtype is source.dtype and not flagged:
            # Within a GPU, torch passes 16-bit floats through float32, which changes NaNs.
            if target.dtype not in _COMMON or not (target.is_cpu or source.is_cpu):
                target, source = as_bits(target, source)
            dense = target.is_contiguous() and source.is_contiguous()
            if dense or target.device == source.device:
                self._add_plain(target, source, target.is_cpu, source.is_cpu, dense)
                return
        elif target.is_cpu and source.is_cpu and not flagged:
            self._add_plain(target, source, source.dtype)
            return
        self._others.append((target, source))

    def _add_plain(self, target: torch.Tensor, source: torch.Tensor, *kind: object) -> None:
        targets, sources = self._plain[target.dtype, type(target), type(source), kind]
        targets.append(target)
        sources.append(source)

    def __call__(self) -> None:
        # Inference mode allows a write to every kind of tensor. The C++ guard is used because a
        # Ctrl-C inside `torch.inference_mode` would leave the mode on.
        with torch._C._InferenceMode(True):
            for targets, sources in self._plain.values():
                torch._foreach_copy_(targets, sources, non_blocking=True)
            for target, source in self._others:
                if target.device == source.device:
                    convert(target, source)
                else:
                    copy_across(target, source)


def copy_across(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copy between two devices in blocks. The accelerator does the casts and changes of strides."""
    whole, size = Box.whole(tuple(target.shape)), max(target.itemsize, source.itemsize)
    for box in blocks(whole.length, partial(_fits, size)):
        here, there = part_of(target, whole, box), part_of(source, whole, box)
        if source.is_cpu:
            convert(here, there.to(target.device))
        else:
            here.copy_(convert(there.new_empty(box.length, dtype=target.dtype), there))


def download_rows(target: torch.Tensor, rows: torch.Tensor) -> None:
    """Queue a copy of `rows`, bytes whose last dimension is contiguous, into flat host memory.

    On CUDA this launches no kernel. A kernel's first launch can wait for all running kernels, and
    one of those may be a collective that waits for the reader of these very bytes.
    """
    if rows.is_contiguous() or not has_driver(rows.device):
        target.view(rows.shape).copy_(rows, non_blocking=True)
    elif rows.ndim == 2 and rows.size(1) <= rows.stride(0) <= cuda.MAX_PITCH:
        (height, width), stream = rows.shape, torch.cuda.current_stream().cuda_stream
        cuda.copy_rows(target.data_ptr(), rows.data_ptr(), rows.stride(0), width, height, stream)
    else:
        for part, some_rows in zip(target.view(len(rows), -1), rows):
            download_rows(part, some_rows)


def _fits(itemsize: int, box: Box) -> bool:
    return box.volume * itemsize <= _TEMPORARY_BYTES
