"""Gives CPU tensors what sets a GPU's apart, so that its code paths run on any machine."""

import ctypes
import resource
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch

from spaces_core.faults import inject
from spaces_core.system import copy_threads, devices, exports, libc
from spaces_core.system.finalizers import when_freed
from spaces_server.store import pieces
from spaces_server.store.storage_probe import guard_word

needs_gpu = pytest.mark.gpu
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]

# As in an allocator's block, a storage does not start its export.
_LEAD = 512
_export_of, _moved = pieces.export_of, {}


def _export_anything(storage, is_cpu):
    found = _export_of(storage, is_cpu) or _moved.get(storage.data_ptr())
    if found or not is_cpu or not storage.nbytes():
        return found
    export = exports.shared_file(_LEAD + storage.nbytes())
    address = export.address + _LEAD
    libc.copy_memory(address, storage.data_ptr(), storage.nbytes())
    # torch frees a storage's own memory through another word, so it can still be resized.
    ctypes.c_size_t.from_address(guard_word(storage)).value = address
    when_freed(storage, lambda: _moved.pop(address))
    return _moved.setdefault(address, export)


def live_tensors_exported():
    """Live host tensors move into memfds as they are registered, and can be mapped as a GPU's."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return mock.patch.object(pieces, "export_of", _export_anything)


def copy_in_the_background(me):
    """All of this process's copies by torch go to a copy thread, as those of a device do."""
    copy_threads.threads[devices.CPU] = copy_threads.CopyThread(devices.CPU)


def refuse_kernel_copies(me):
    """Where the kernel cannot copy CPU memory, it is packed as device memory is."""

    def refuse(*_):
        raise OSError(38, "Function not implemented")

    libc.can_read_self, libc.read_process = (lambda: False), refuse


class Kernel:
    """Stands for one that is queued on every stream of this process, until it is finished."""

    def __init__(self, write=lambda: None):
        self._write, self._done, self.awaited = write, False, threading.Event()
        self._queued = inject("device.recorded", self._follow)
        self._queued.__enter__()

    def _follow(self, events):
        events.append(devices.Event(torch.device("cuda", 0), self._has_passed))

    def _has_passed(self):
        self.awaited.set()
        return self._done

    def leave_behind(self):
        """Later events are on other streams."""
        self._queued.__exit__(None, None, None)

    def finish(self):
        self._write()
        self._done = True


def shared_mappings(pid="self"):
    """The size and rights of each export that a process maps, but for the owners' version pages."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    found = ((line.split()[0].split("-"), line.split()[1]) for line in lines if "d:spaces" in line)
    sizes = ((int(end, 16) - int(start, 16), rights) for (start, end), rights in found)
    return [(size, rights) for size, rights in sizes if size > resource.getpagesize()]
