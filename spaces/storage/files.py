"""Writes files, and makes folders, that are on the disk when the call returns."""

from __future__ import annotations

import errno
import io
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from spaces.storage.base import Bytes
from spaces_core.faults import fault_point
from spaces_core.host import libc
from spaces_core.host.iovec import MAX_VECTORS

_WRITEBACK_BYTES = 4 << 20


def open_regular(path: Path | str) -> io.FileIO:
    """Open a file for reading. A pipe or a device in its place could block or never end."""
    # With an `opener` that does not block, Ctrl-C could lose the descriptor.
    if not os.path.isfile(path) and os.path.exists(path) and not os.path.isdir(path):
        raise OSError(errno.EINVAL, "Not a regular file", str(path))
    return io.FileIO(path)


def write(path: Path, mode: str, batches: Iterable[Sequence[Bytes]]) -> int:
    """Open a file in `mode`, write and sync batches of bytes, and return their size."""
    size = started = 0
    try:
        with open(path, mode, buffering=0) as file:
            fd = file.fileno()
            for batch in batches:
                size += _write_all(fd, batch)
                fault_point("storage.wrote", path, size)
                # Let the disk work while the next batch is made, which leaves little for fsync.
                if size - started >= _WRITEBACK_BYTES:
                    end = size - size % _WRITEBACK_BYTES
                    libc.start_writeback(fd, started, end - started)
                    started = end
            os.fsync(fd)
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = str(path)
        raise
    return size


def _write_all(fd: int, batch: Sequence[Bytes]) -> int:
    parts, at = list(filter(len, batch)), 0
    total = sum(map(len, parts))
    while at < len(parts):
        done = os.writev(fd, parts[at : at + MAX_VECTORS])
        while at < len(parts) and done >= len(parts[at]):
            done -= len(parts[at])
            at += 1
        if done:
            parts[at] = memoryview(parts[at])[done:]
    return total


def rename(path: Path, name: str) -> None:
    """Give a file its final name in its folder, in place of any file that has that name."""
    fault_point("storage.renaming")
    os.replace(path, path.with_name(name))
    fault_point("storage.renamed")


def missing_folders(folder: Path) -> list[Path]:
    """The folder and those of its parents that seem not to exist, innermost first."""
    return list(takewhile(lambda one: not one.exists(), (folder, *folder.parents)))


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
