"""Puts huge pages under a read's targets, where their memory has not been touched yet.

The memory of `torch.empty` or `to_empty` has no pages, and a fault for each 4 KiB costs several
times as much as the copy into it. Memory that is in use stays as it is, and no value changes.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import torch

from spaces_core.host import libc
from spaces_core.host.libc import HUGE_PAGE

_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")
# The allocator's headers and small objects lie between tensors that were made one after another.
_GAP_BYTES = 16 << 10
# A huge page's range counts as untouched if at most this share of it has pages.
_TOUCHED_SHARE = 1 / 8


def prepare_for_filling(tensors: Iterable[torch.Tensor]) -> None:
    """Call this before writing all elements of the tensors."""
    dense = (tensor for tensor in tensors if tensor.is_cpu and tensor.is_contiguous())
    for start, stop in _runs(sorted((tensor.data_ptr(), tensor.nbytes) for tensor in dense)):
        start, stop = start + -start % HUGE_PAGE, stop - stop % HUGE_PAGE
        if start < stop and _are_allowed():
            _prepare(start, stop - start)


def _runs(ranges: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Join neighbours, so that tensors which are smaller than a huge page can share one."""
    start = stop = 0
    for address, nbytes in ranges:
        if address > stop + _GAP_BYTES:
            yield start, stop
            start = address
        stop = max(stop, address + nbytes)
    yield start, stop


def _prepare(address: int, nbytes: int) -> None:
    resident = np.frombuffer(libc.resident_pages(address, nbytes), np.uint8)
    if resident.all():
        return
    by_huge_page = resident.reshape(nbytes // HUGE_PAGE, -1)
    shares = np.count_nonzero(by_huge_page, axis=1) / by_huge_page.shape[1]
    untouched = np.flatnonzero(shares <= _TOUCHED_SHARE).tolist()
    for start, stop in _runs((address + at * HUGE_PAGE, HUGE_PAGE) for at in untouched):
        libc.advise_huge_pages(start, stop - start, least=HUGE_PAGE)
    # A fault gives no huge page where a small one is, and the allocator has written its headers.
    for at in untouched:
        if shares[at] and not libc.collapse_pages(address + at * HUGE_PAGE, HUGE_PAGE):
            return


@cache
def _are_allowed() -> bool:
    """The kernel would collapse pages even if the host's administrator has said `never`."""
    with suppress(OSError):
        return "[never]" not in _SETTING.read_text()
    return False
