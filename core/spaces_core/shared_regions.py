"""Memory that other processes on this host can map: sealed memfds, and CUDA allocations.

A `SharedRegion` lasts while a piece or a pool uses its memory. Readers unmap it when it ends.
"""

from __future__ import annotations

import fcntl
import itertools
import os
import secrets
from dataclasses import dataclass, field
from functools import cache, partial
from weakref import WeakValueDictionary

import torch

from spaces_core import settings
from spaces_core.device import cuda
from spaces_core.device.copy_threads import call_on
from spaces_core.device.devices import has_driver
from spaces_core.errors import DeviceError
from spaces_core.host import libc, memory
from spaces_core.limits import descriptor_share
from spaces_core.manifest import CUDA_EXPORT, HOST_EXPORT
from spaces_core.net.obstacles import CUDA_IPC_FIX, Obstacle
from spaces_core.threads.finalizers import when_freed

_ADD_SEALS = 1033
# F_SEAL_SEAL, _SHRINK, _GROW and _FUTURE_WRITE: only the mapping that exists can change the file.
_SEALS = 0x1 | 0x2 | 0x4 | 0x10
# The driver gives an allocation of this size pages of its own, so its handle opens nothing else.
_PROBE_BYTES = 2 << 20
_SMALL_BYTES = 2 << 20

_ids = itertools.count(1)


@dataclass(eq=False)
class SharedRegion:
    """A memfd, which readers map by its `fd`, or GPU memory, which they open by `handle`."""

    kind: str
    address: int
    nbytes: int
    # Owns the memory, unless torch's allocator does.
    memory: torch.Tensor | None = None
    fd: int = -1
    handle: bytes = b""
    # The handle of another allocation on that device, and the bytes that it starts with.
    probe: tuple[bytes, bytes] | None = None
    id: int = field(default_factory=_ids.__next__)


_files: WeakValueDictionary[int, SharedRegion] = WeakValueDictionary()
_allocations: WeakValueDictionary[int, SharedRegion] = WeakValueDictionary()
# For each kind of memory, why the last that could not be shared was not.
refusals: dict[str, Obstacle] = {}


def export_of(storage: torch.UntypedStorage, is_cpu: bool) -> SharedRegion | None:
    """The region in which a storage lies. Host memory has one only if it came from `allocate`."""
    if is_cpu:
        return _files.get(storage.data_ptr())
    if not storage.data_ptr() or not _uses_ipc(storage.device):
        return None
    try:
        return _share_allocation(storage.data_ptr(), storage.nbytes(), storage.device)
    except DeviceError as error:
        refusals[CUDA_EXPORT] = Obstacle(
            f"torch's allocator gives memory that CUDA IPC cannot export ({error}), as it does "
            "with expandable_segments or cudaMallocAsync",
            'Publish `snapshot(model, device="cuda")`, whose memory can be exported.',
        )
        return None


def allocate(nbytes: int, device: torch.device, *, needed: bool = False) -> torch.Tensor | None:
    """Allocate bytes that readers can map, or give None if that is not possible.

    Bytes that are `needed`, and would not just be faster, may take more of the descriptors.
    """
    try:
        if device.type == "cpu":
            # Many small allocations must leave descriptors for the large ones.
            parts = 32 if nbytes <= _SMALL_BYTES else 16
            if len(_files) >= descriptor_share(2 if needed else parts):
                raise OSError("more would take too much of its `ulimit -n`")
            region = shared_file(nbytes)
        elif _uses_ipc(device):
            allocation = _device_memory(nbytes, device)
            region = _share_allocation(allocation.data_ptr(), nbytes, device)
            region.memory = allocation
        else:
            return None
    except (OSError, DeviceError) as error:
        kind = HOST_EXPORT if device.type == "cpu" else CUDA_EXPORT
        refusals[kind] = Obstacle(
            f"it could not allocate {nbytes} bytes to share ({error})",
            "Raise the rank's `ulimit -n`, or snapshot more tensors in each call. Also check its "
            "free memory, `ulimit -f` and `ulimit -v`.",
        )
        return None
    assert region.memory is not None
    return memory.lend(region.memory, nbytes, lambda: region)


def shared_file(nbytes: int) -> SharedRegion:
    """Make a memfd. Unlike a file in /dev/shm, it ends with its last user and has no quota."""
    fd = libc.new_memfd(b"spaces")
    region = SharedRegion(HOST_EXPORT, 0, nbytes, fd=fd)
    when_freed(region, partial(os.close, fd))
    os.ftruncate(fd, nbytes)
    region.memory = memory.host_pages(nbytes, fd)
    fcntl.fcntl(fd, _ADD_SEALS, _SEALS)
    region.address = region.memory.data_ptr()
    _files[region.address] = region
    return region


def _uses_ipc(device: torch.device) -> bool:
    if has_driver(device) and not settings.flag("CUDA_IPC"):
        refusals[CUDA_EXPORT] = Obstacle("SPACES_CUDA_IPC is not set on the rank", CUDA_IPC_FIX)
        return False
    return has_driver(device)


def _device_memory(nbytes: int, device: torch.device) -> torch.Tensor:
    def make() -> torch.Tensor:
        address = cuda.allocate(nbytes)
        free = partial(memory.release_on, device, partial(cuda.free, address))
        return memory.bytes_at(address, nbytes, device, free)

    try:
        return call_on(device, make)
    except cuda.DriverError:
        # torch may be keeping all the free memory for itself.
        torch.cuda.empty_cache()
        return call_on(device, make)


def _share_allocation(address: int, nbytes: int, device: torch.device) -> SharedRegion:
    key = cuda.allocation_id(address)
    region = _allocations.get(key)
    if region is None:
        start, size, handle = call_on(device, partial(cuda.export, address))
        region = SharedRegion(CUDA_EXPORT, start, size, handle=handle, probe=_probe(device)[1:])
        region = _allocations.setdefault(key, region)
    if address + nbytes > region.address + region.nbytes:
        raise DeviceError("a storage spans several allocations")
    return region


@cache
def _probe(device: torch.device) -> tuple[torch.Tensor, bytes, bytes]:
    """Memory with known bytes, by which a reader tests CUDA IPC before it trusts it."""
    probe, expected = _device_memory(_PROBE_BYTES, device), secrets.token_bytes(16)

    def fill() -> bytes:
        probe[: len(expected)].copy_(torch.frombuffer(bytearray(expected), dtype=torch.uint8))
        return cuda.export(probe.data_ptr())[2]

    return probe, call_on(device, fill), expected


def _close_files() -> None:
    """A forked child, such as a DataLoader's worker, must not keep old snapshots in memory."""
    for region in list(_files.values()):
        os.close(region.fd)
    _files.clear()


os.register_at_fork(after_in_child=_close_files)
