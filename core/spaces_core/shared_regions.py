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
from typing import Any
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
refusals: dict[str, Any] = {}


def export_of(storage: torch.UntypedStorage, is_cpu: bool) -> SharedRegion | None:
    """Host memory has one only if it came from `allocate`."""
    if is_cpu:
        return _files.get(storage.data_ptr())
    if not storage.data_ptr() or not _uses_ipc(storage.device):
        return None
    try:
        return _export_allocation(storage.data_ptr(), storage.nbytes(), storage.device)
    except DeviceError as error:
        refusals[CUDA_EXPORT] = Obstacle(
            f"torch's allocator gives memory that CUDA IPC cannot export ({error}), as it does "
            "with expandable_segments or cudaMallocAsync",
            'Publish `snapshot(model, device="cuda")`, whose memory can be exported.',
        )
        return None


def allocate(nbytes: int, device: torch.device, *, needed: bool = False) -> torch.Tensor | None:
    """Bytes that readers can map, or None if there can be none.

    Bytes that are `needed`, and would not just be faster, may take more of the descriptors.
    """
    try:
        if device.type == "cpu":
            # Many small ones must leave room for those that matter.
            parts = 32 if nbytes <= _SMALL_BYTES else 16
            if len(_files) >= descriptor_share(2 if needed else parts):
                raise OSError("more would take too much of its `ulimit -n`")
            export = shared_file(nbytes)
        elif _uses_ipc(device):
            owner = _device_memory(nbytes, device)
            export = _export_allocation(owner.data_ptr(), nbytes, device)
            export.memory = owner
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
    assert export.memory is not None
    return memory.lend(export.memory, nbytes, lambda: export)


def shared_file(nbytes: int) -> SharedRegion:
    """A memfd: unlike a named one, it ends with its last user, and /dev/shm does not limit it."""
    fd = libc.new_memfd(b"spaces")
    when_freed(export := SharedRegion(HOST_EXPORT, 0, nbytes, fd=fd), partial(os.close, fd))
    os.ftruncate(fd, nbytes)
    export.memory = memory.host_pages(nbytes, fd)
    fcntl.fcntl(fd, _ADD_SEALS, _SEALS)
    export.address = export.memory.data_ptr()
    _files[export.address] = export
    return export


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


def _export_allocation(address: int, nbytes: int, device: torch.device) -> SharedRegion:
    if (export := _allocations.get(key := cuda.allocation_id(address))) is None:
        start, size, handle = call_on(device, partial(cuda.export, address))
        export = SharedRegion(CUDA_EXPORT, start, size, handle=handle, probe=_probe(device)[1:])
        export = _allocations.setdefault(key, export)
    if address + nbytes > export.address + export.nbytes:
        raise DeviceError("a storage spans several allocations")
    return export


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
    for export in list(_files.values()):
        os.close(export.fd)
    _files.clear()


os.register_at_fork(after_in_child=_close_files)
