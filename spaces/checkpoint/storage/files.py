"""Writes files that are on the disk when the call returns. The checkpoint layer's only ctypes."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from spaces_core.errors import CheckpointError
from spaces_core.system.iovec import MAX_VECTORS

Bytes = bytes | memoryview

_SYNC_FILE_RANGE_WRITE = 2
_WRITEBACK_BYTES = 4 << 20

_sync_file_range = getattr(ctypes.CDLL(None), "sync_file_range", None)
if _sync_file_range is not None:
    _sync_file_range.argtypes = (ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)


def write_file(path: Path, batches: Iterable[Sequence[Bytes]]) -> int:
    """Create a file from batches of bytes and sync it, or leave none. Gives its size."""
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    size = started = 0
    try:
        try:
            for batch in batches:
                size += _write_all(fd, batch)
                # The disk works while the next batch is made, and leaves little for fsync.
                if _sync_file_range is not None and size - started >= _WRITEBACK_BYTES:
                    end = size - size % _WRITEBACK_BYTES
                    _sync_file_range(fd, started, end - started, _SYNC_FILE_RANGE_WRITE)
                    started = end
            os.fsync(fd)
        finally:
            os.close(fd)
    except BaseException as error:
        remove([path])
        if isinstance(error, OSError) and error.errno and error.filename is None:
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


def check_arrived(path: Path, size: int, rank: int) -> None:
    """Raise unless this process sees the file that a rank has written."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        if os.fstat(file.fileno()).st_size == size:
            return
    raise CheckpointError(
        f"Rank {rank} wrote {path.name}, but rank 0 does not find it whole in {path.parent}. All "
        "ranks must save to one folder of a shared file system, and nothing else may save there."
    )


def make_folder(folder: Path) -> list[Path]:
    """Gives the folders that had to be made, innermost first."""
    made = [one for one in (folder, *folder.parents) if not one.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for one in made:
        sync_folder(one.parent)
    return made


def sync_folder(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(fd)


@contextmanager
def committing(folder: Path) -> Iterator[None]:
    """Refuse to commit beside another job, where the file system has locks."""
    fd = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CheckpointError(
                f"Another job is saving to {folder} as well. Give each job a path of its own."
            ) from None
        except OSError:
            pass
        yield
    finally:
        # A child that was forked meanwhile shares the lock, so closing would not release it.
        with suppress(OSError):
            fcntl.flock(fd, fcntl.LOCK_UN)
        os.close(fd)


def remove(paths: Iterable[Path]) -> None:
    """Remove files and empty folders, as far as that is possible."""
    for path in paths:
        with suppress(OSError):
            path.rmdir() if path.is_dir() else path.unlink()
