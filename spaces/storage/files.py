"""Writes files that are on the disk when the call returns. The checkpoint layer's only ctypes."""

from __future__ import annotations

import ctypes
import errno
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from spaces.storage.base import Bytes
from spaces_core.faults import fault_point
from spaces_core.host.iovec import MAX_VECTORS

_SYNC_FILE_RANGE_WRITE = 2
_WRITEBACK_BYTES = 4 << 20

_sync_file_range = getattr(ctypes.CDLL(None), "sync_file_range", None)
if _sync_file_range is not None:
    _sync_file_range.argtypes = (ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)


def write_file(path: Path, batches: Iterable[Sequence[Bytes]]) -> int:
    """Create a file from batches of bytes and sync it, or leave none. Gives its size."""
    try:
        return _write(path, "xb", batches)
    except BaseException:
        remove([path])
        raise


def fill_file(path: Path, data: bytes) -> None:
    """Write and sync an empty file, which must still be there."""
    _write(path, "r+b", [[data]])


def _write(path: Path, mode: str, batches: Iterable[Sequence[Bytes]]) -> int:
    size = started = 0
    try:
        with open(path, mode, buffering=0) as file:
            fd = file.fileno()
            for batch in batches:
                size += _write_all(fd, batch)
                fault_point("storage.wrote", path, size)
                # The disk works while the next batch is made, and leaves little for fsync.
                if _sync_file_range is not None and size - started >= _WRITEBACK_BYTES:
                    end = size - size % _WRITEBACK_BYTES
                    _sync_file_range(fd, started, end - started, _SYNC_FILE_RANGE_WRITE)
                    started = end
            os.fsync(fd)
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = str(path)
        raise
    return size


def _write_all(fd: int, batch: Sequence[Bytes]) -> int:
    parts, at = [memoryview(part) for part in batch if len(part)], 0
    total = sum(map(len, parts))
    while at < len(parts):
        done = os.writev(fd, parts[at : at + MAX_VECTORS])
        while at < len(parts) and done >= len(parts[at]):
            done -= len(parts[at])
            at += 1
        if done:
            parts[at] = parts[at][done:]
    return total


def rename(path: Path, name: str) -> None:
    """Give a file its final name in its folder, in place of any that has it."""
    fault_point("storage.renaming")
    os.replace(path, path.with_name(name))
    fault_point("storage.renamed")


def missing_folders(folder: Path) -> list[Path]:
    """The folder and its parents as far as they seem not to exist, innermost first."""
    return list(takewhile(lambda one: not one.exists(), (folder, *folder.parents)))


def make_folders(missing: Sequence[Path]) -> None:
    for folder in reversed(missing):
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


def look_again(folder: Path) -> None:
    """Have this host see a folder that another has just made.

    NFS and FUSE clients remember a failed look-up for up to a minute, but mkdir asks the server.
    """
    made: list[Path] = []
    try:
        for one in reversed(missing_folders(folder)):
            with suppress(OSError):
                one.mkdir()
                made.append(one)
    finally:
        # Such a folder is not shared, or belongs to a save that has been given up.
        remove(reversed(made))


def sync_folder(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(fd)


def remove(paths: Iterable[Path]) -> None:
    """Remove files and empty folders, as far as that is possible."""
    for path in paths:
        with suppress(OSError):
            if path.is_dir():
                path.rmdir()
            else:
                path.unlink()
