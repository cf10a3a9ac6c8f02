"""Puts huge pages under a read's targets, where their memory has not been touched yet.

The memory of `torch.empty` or `to_empty` has no pages, and a fault for each 4 KiB costs several
times as much as the copy into it. Memory that is in use stays as it is, and no value changes.

Huge pages can also be the slower ones: the kernel may have to compact memory, and a virtual machine
may have given its free huge pages back to its host. So the first slow one ends the attempt.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from spaces_core.host import libc
from spaces_core.host.libc import HUGE_PAGE

_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")
# The allocator's headers and small objects lie between tensors that were made one after another.
_GAP_BYTES = 16 << 10
# A huge page's range counts as untouched if at most this share of it has pages.
_TOUCHED_SHARE = 1 / 8
# The first few huge pages show how fast they come. The faults of 512 small ones take this long.
_TRIED_PAGES, _SLOW_SECONDS = 4, 1e-3


class _Page(NamedTuple):
    """The range of one huge page."""

    address: int
    has_small_ones: bool


def prepare_for_filling(tensors: Iterable[torch.Tensor]) -> None:
    """Call this before writing all elements of the tensors."""
    dense = (tensor for tensor in tensors if tensor.is_cpu and tensor.is_contiguous())
    runs = _runs(sorted((tensor.data_ptr(), tensor.nbytes) for tensor in dense))
    untouched = [page for start, stop in runs for page in _untouched(start, stop)]
    # A fault gives no huge page where a small one is, and the allocator has written its headers.
    now = [page for at, page in enumerate(untouched) if at < _TRIED_PAGES or page.has_small_ones]
    if all(map(_comes_quickly, now)):
        for start, stop in _runs((page.address, HUGE_PAGE) for page in untouched):
            libc.advise_huge_pages(start, stop - start, least=HUGE_PAGE)


def _runs(ranges: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Join neighbours, so that tensors which are smaller than a huge page can share one."""
    start = stop = 0
    for address, nbytes in ranges:
        if address > stop + _GAP_BYTES:
            if stop:
                yield start, stop
            start = address
        stop = max(stop, address + nbytes)
    if stop:
        yield start, stop


def _untouched(start: int, stop: int) -> list[_Page]:
    start, stop = start + -start % HUGE_PAGE, stop - stop % HUGE_PAGE
    if start >= stop or not _are_allowed():
        return []
    resident = np.frombuffer(libc.resident_pages(start, stop - start), np.uint8)
    if resident.all():
        return []
    by_huge_page = resident.reshape((stop - start) // HUGE_PAGE, -1)
    shares = np.count_nonzero(by_huge_page, axis=1) / by_huge_page.shape[1]
    untouched = np.flatnonzero(shares <= _TOUCHED_SHARE).tolist()
    return [_Page(start + at * HUGE_PAGE, bool(shares[at])) for at in untouched]


def _comes_quickly(page: _Page) -> bool:
    """Get one huge page now. A kernel before 6.1 cannot replace small pages, and fails at once."""
    libc.advise_huge_pages(page.address, HUGE_PAGE, least=HUGE_PAGE)
    get = libc.collapse_pages if page.has_small_ones else libc.populate_pages
    started = time.perf_counter()
    get(page.address, HUGE_PAGE)
    return time.perf_counter() - started < _SLOW_SECONDS


@cache
def _are_allowed() -> bool:
    """The kernel would collapse pages even if the host's administrator has said `never`."""
    with suppress(OSError):
        return "[never]" not in _SETTING.read_text()
    return False
