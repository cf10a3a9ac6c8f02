"""Memory that torch's allocators do not manage, as tensors: mappings, loans and locked pages."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

import torch

from spaces_core.device import cuda
from spaces_core.device.copy_threads import Pipeline
from spaces_core.device.devices import CPU, has_driver
from spaces_core.geometry.arrays import signed
from spaces_core.host import libc
from spaces_core.threads.finalizers import when_freed
from spaces_core.threads.interrupts import start_thread_soon

_log = logging.getLogger("spaces")

# The addresses of the buffers that `page_lock` has seen.
_locked: set[int] = set()
# The driver calls that wait to be made, each with its device and with what must outlast it.
_releases: SimpleQueue[tuple[torch.device, Callable[[], object], object]] = SimpleQueue()
_releasing = threading.Lock()


def release_on(device: torch.device, call: Callable[[], object], then_drop: object = None) -> None:
    """Make a driver call that frees something, on a thread, since the call may wait for the device.

    `then_drop` is kept alive until the call has returned.
    """
    _releases.put((device, call, then_drop))
    if not _releasing.locked():
        # If there is no thread to be had, the next release tries again.
        start_thread_soon(_release_all, "spaces-device-free", lambda _: None)


def _release_all() -> None:
    if _releasing.acquire(blocking=False):
        while True:
            _release(*_releases.get())


def _release(device: torch.device, call: Callable[[], object], then_drop: object) -> None:
    with suppress(cuda.DriverError):
        cuda.adopt_thread(device.index)
        call()


def storage_at(address: int, nbytes: int, device: torch.device = CPU) -> torch.UntypedStorage:
    """A storage over existing memory. The storage does not keep that memory alive."""
    storage: torch.UntypedStorage
    storage = torch._C._construct_storage_from_data_pointer(signed(address), device, nbytes)  # type: ignore[assignment]
    return storage


def bytes_at(
    address: int, nbytes: int, device: torch.device, release: Callable[[], object]
) -> torch.Tensor:
    """A tensor over existing memory. `release` is called once the tensor and its views are gone."""
    storage = storage_at(address, nbytes, device)
    when_freed(storage, release)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


def lend(buffer: torch.Tensor, nbytes: int, give_back: Callable[[], object]) -> torch.Tensor:
    """The start of a buffer, with a storage of its own. `give_back` must keep the buffer alive."""
    return bytes_at(buffer.data_ptr(), nbytes, buffer.device, give_back)


def host_pages(nbytes: int, fd: int = -1, *, writable: bool = True) -> torch.Tensor:
    """New private memory, or a shared mapping of a file. No other allocation shares its pages."""
    address = libc.map_pages(nbytes, fd, writable=writable)
    return bytes_at(address, nbytes, CPU, partial(libc.unmap_pages, address, nbytes))


def same_pages(address: int, nbytes: int) -> torch.Tensor:
    """A second mapping of some whole pages of a file that `host_pages` has mapped."""
    second = libc.map_again(address, nbytes)
    return bytes_at(second, nbytes, CPU, partial(libc.unmap_pages, second, nbytes))


def page_lock(pages: torch.Tensor, device: torch.device, *, read_only: bool = False) -> None:
    """Page-lock `host_pages` for as long as this tensor object lives, if the driver agrees.

    The device copies locked pages at the full speed of its link. A refusal only slows copies.
    A forked child does not inherit the pages, so they must never be lent to a user.
    """
    address = pages.data_ptr()
    if not has_driver(device) or address in _locked:
        return
    _locked.add(address)
    when_freed(pages, partial(_locked.discard, address))
    # Linux cannot share pinned pages copy-on-write, and would copy them all into each child.
    libc.hide_from_forks(address, pages.nbytes)

    def register() -> None:
        try:
            cuda.page_lock(address, pages.nbytes, read_only=read_only)
        except cuda.DriverError as error:
            _log.debug("%d bytes stay pageable: %s", pages.nbytes, error)
        else:
            unlock = partial(cuda.page_unlock, address)
            when_freed(pages, partial(release_on, device, unlock, pages.untyped_storage()))

    # The copy thread runs its jobs in order, so the pages are locked before any later copy.
    Pipeline().add(device, register)
