"""A load puts huge pages under untouched memory, and leaves all other memory alone."""

import math
import mmap
import resource

import pytest
import torch

from spaces_core.host import huge_pages, libc
from spaces_core.host.libc import HUGE_PAGE

pytestmark = pytest.mark.skipif(not huge_pages._are_allowed(), reason="needs huge pages")


def neighbours(count, nbytes):
    """Untouched tensors with a header before each, as an allocator leaves them."""
    pages = mmap.mmap(-1, count * (nbytes + 64), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    rows = torch.frombuffer(pages, dtype=torch.uint8).view(count, -1)
    rows[:, :64] = 7
    return rows[:, :64], list(rows[:, 64:])


def test_small_neighbours_are_filled_with_few_faults_and_their_headers_stay(monkeypatch):
    monkeypatch.setattr(huge_pages, "_SLOW_SECONDS", math.inf)
    headers, tensors = neighbours(64, 1 << 20)
    probe = neighbours(1, 2 * HUGE_PAGE)[1][0]
    start = probe.data_ptr() + -probe.data_ptr() % HUGE_PAGE
    probe[start - probe.data_ptr()] = 1
    if not libc.collapse_pages(start, HUGE_PAGE):
        pytest.skip("the kernel has no huge page to give")
    huge_pages.prepare_for_filling(tensors)
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    for tensor in tensors:
        tensor.numpy().fill(1)
    faults = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before
    assert faults < (64 << 20) // mmap.PAGESIZE // 4
    assert (headers == 7).all()


def test_the_first_slow_page_is_the_last(monkeypatch):
    advised = []
    monkeypatch.setattr(huge_pages, "_SLOW_SECONDS", 0)
    monkeypatch.setattr(libc, "advise_huge_pages", lambda _, nbytes, **__: advised.append(nbytes))
    huge_pages.prepare_for_filling(neighbours(8, 8 << 20)[1])
    assert advised == [HUGE_PAGE]


def test_memory_that_is_in_use_is_left_alone(monkeypatch):
    _, tensors = neighbours(8, 1 << 20)
    for tensor in tensors:
        tensor.fill_(1)
    for name in ("advise_huge_pages", "collapse_pages"):
        monkeypatch.setattr(libc, name, lambda *_, **__: pytest.fail("It was advised."))
    huge_pages.prepare_for_filling([*tensors, torch.empty(0), torch.empty(4096, 4096)[:, :8]])
