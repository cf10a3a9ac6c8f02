"""A file or a folder of a file system."""

from __future__ import annotations

import io
import os
import resource
import secrets
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from spaces.storage import files
from spaces.storage.base import (
    Bytes,
    Location,
    OpenFiles,
    Stream,
    check_limit,
    replaced,
    unreadable,
)
from spaces.storage.claim import FolderClaim
from spaces_core.host.iovec import MAX_VECTORS
from spaces_core.limits import MAX_INDEX_BYTES

Result = TypeVar("Result")

# The `.metadata` that we write ends in its CRC, which tells two saves apart if the clock cannot.
_TAIL_BYTES = 16


def _stamp(file: io.FileIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class LocalPath(Location):
    """It opens a file to look at it, since a network file system may answer stat() from a cache."""

    path: Path
    threads = min(8, max(2, os.cpu_count() or 2))
    shows_claims = True

    def __str__(self) -> str:
        return str(self.path)

    @property
    def parent(self) -> LocalPath:
        return LocalPath(self.path.parent)

    def __truediv__(self, name: str) -> LocalPath:
        return LocalPath(self.path / name)

    def names(self) -> list[str]:
        with suppress(FileNotFoundError, NotADirectoryError):
            return os.listdir(self.path)
        return []

    def exists(self) -> bool:
        return self.path.exists()

    def size(self) -> int:
        with files.open_regular(self.path) as file:
            return _stamp(file)[0]

    def stamp(self) -> Hashable:
        with files.open_regular(self.path) as file:
            size, changed = _stamp(file)
            return size, changed, os.pread(file.fileno(), _TAIL_BYTES, max(0, size - _TAIL_BYTES))

    def read_bytes(self, limit: int = MAX_INDEX_BYTES) -> bytes:
        with files.open_regular(self.path) as file:
            check_limit(_stamp(file)[0], limit, self, "bytes")
            return file.readall()

    def open_files(self) -> OpenFiles:
        return _Descriptors()

    def write(self, batches: Iterable[Sequence[Bytes]], nbytes: int) -> int:
        try:
            return files.write(self.path, "xb", batches)
        except BaseException:
            files.remove([self.path])
            raise

    def replace(self, data: bytes) -> None:
        pending = self.path.with_name(f".index.{secrets.token_hex(8)}.tmp")
        LocalPath(pending).write([[data]], len(data))
        files.rename(pending, self.path.name)

    def delete(self, names: Iterable[str]) -> None:
        refusals: list[OSError] = []
        for name in names:
            try:
                (self.path / name).unlink(missing_ok=True)
            except OSError as error:
                refusals.append(error)
        if refusals:
            raise refusals[0]

    def move_folder(self, target: Location, index: str) -> None:
        os.rename(self.path, self.path.with_name(target.name))
        files.sync_folder(self.path.parent)

    def claim(self, save_id: str, index: str) -> FolderClaim:
        return FolderClaim(self.path, save_id, index)

    def is_link(self) -> bool:
        return self.path.is_symlink()

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            self.path.rmdir()

    def look_again(self) -> None:
        """NFS and FUSE remember a failed look-up for up to a minute, but mkdir asks the server."""
        made: list[Path] = []
        try:
            for folder in reversed(files.missing_folders(self.path)):
                with suppress(OSError):
                    folder.mkdir()
                    made.append(folder)
        finally:
            # If mkdir succeeded, the folder is not shared, or the save that made it has given up.
            files.remove(reversed(made))


def _spare_descriptors() -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError):
        return limit - len(os.listdir("/dev/fd"))
    return 0


def _after(memories: Sequence[memoryview], count: int) -> Sequence[memoryview]:
    """What is left of the buffers once their first `count` bytes are filled."""
    for at, memory in enumerate(memories):
        if count < len(memory):
            return [memory[count:], *memories[at + 1 :]]
        count -= len(memory)
    return ()


class _Descriptors(OpenFiles):
    """Keeps files open, so that a save that replaces the checkpoint cannot take them away.

    It uses at most half of the process's spare descriptors. Further files are opened for each read.
    """

    def __init__(self) -> None:
        self._room = _spare_descriptors() // 2
        self._open: dict[Location, io.FileIO] = {}
        self._stamps: dict[Location, tuple[int, int]] = {}

    def add(self, path: Location) -> int:
        self._stamps[path] = self._use(path, _stamp, keep=len(self._open) < self._room)
        return self._stamps[path][0]

    def stream(self, path: Location, start: int, stop: int, check: Callable[[], None]) -> Stream:
        def fill(memories: Sequence[memoryview]) -> None:
            nonlocal start
            for at in range(0, len(memories), MAX_VECTORS):
                left = memories[at : at + MAX_VECTORS]
                while left:
                    check()
                    count = self._use(path, lambda file: os.preadv(file.fileno(), left, start))  # noqa: B023
                    if not count:
                        raise EOFError(start)
                    left, start = _after(left, count), start + count

        return fill

    def is_open(self, path: Location) -> bool:
        return path in self._open

    def check_unchanged(self, path: Location) -> None:
        if self._use(path, _stamp) != self._stamps[path]:
            raise replaced(path)

    def close(self) -> None:
        for file in self._open.values():
            file.close()
        self._open = {}

    def _use(
        self, path: Location, action: Callable[[io.FileIO], Result], keep: bool = False
    ) -> Result:
        try:
            if keep:
                self._open[path] = files.open_regular(str(path))
            file = self._open.get(path)
            if file is not None:
                return action(file)
            with files.open_regular(str(path)) as file:
                return action(file)
        except (OSError, ValueError) as error:
            raise unreadable(path, error) from None
