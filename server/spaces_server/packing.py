"""Copies a block of a piece into packed bytes, without crashing if its memory is gone."""

import errno
import os
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch

from spaces_protos import native
from spaces_protos.devices import DeviceStaging
from spaces_protos.dtypes import CARRIERS
from spaces_protos.staging import gather
from spaces_protos.strided import Strided
from spaces_protos.vectors import Vectors
from spaces_server.held import Held

_staging = DeviceStaging(torch)


def pack(
    held: Held, block: Strided, address: int, exclusive: Callable[[], AbstractContextManager[None]]
) -> None:
    """Write `block` at `address`. `exclusive` guards a copy that the kernel cannot make."""
    if not held.tensor.is_cpu or not native.can_read_self():
        with exclusive(), _staging.side_stream(held.tensor.device, held.ready) as buffer:
            if not held.in_place():
                raise OSError(errno.EFAULT, os.strerror(errno.EFAULT))
            source = block._replace(offset=held.offset + block.offset)
            _copy(held.storage, source, buffer[: block.nbytes])
        native.copy_memory(address, _staging.address, block.nbytes)
    elif block.runs().number == 1:
        remote = Vectors.one(held.address + block.offset, block.nbytes)
        native.read_process(os.getpid(), Vectors.one(address, block.nbytes), remote)
    else:
        staged = gather(os.getpid(), held.address, block, _staging)
        packed = torch.frombuffer(native.memory_at(address, block.nbytes), dtype=torch.uint8)
        _copy(torch.from_numpy(_staging.array).untyped_storage(), staged, packed)


def _copy(storage: torch.UntypedStorage, source: Strided, packed: torch.Tensor) -> None:
    size = source.itemsize
    values = torch.empty(0, dtype=getattr(torch, CARRIERS[size]), device=storage.device)
    values.set_(storage, source.offset // size, source.shape, [s // size for s in source.strides])
    packed.view(values.dtype).view(source.shape).copy_(values, non_blocking=True)
