"""Keeps a checkpoint's files open, so that a save which replaces them cannot take them away."""

from __future__ import annotations

import io
import os
import resource
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from spaces.checkpoint.formats.dcp_metadata import NAME
from spaces_core.errors import CheckpointError

Result = TypeVar("Result")

# Our `.metadata` ends in its CRC, which tells two saves apart where the clock is too coarse.
_TAIL_BYTES = 16


def _stamp(file: io.FileIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def stamp_of(path: Path) -> object:
    """Changes when a save replaces the checkpoint in this folder or file."""
    stamps = []
    with suppress(OSError, ValueError):
        files = [path / NAME] if (path / NAME).exists() else sorted(path.glob("*.safetensors*"))
        for one in files or [path]:
            # Opening makes a network file system ask its server, where stat() may not.
            with io.FileIO(one) as file:
                size, changed = _stamp(file)
                tail = os.pread(file.fileno(), _TAIL_BYTES, max(0, size - _TAIL_BYTES))
                stamps.append((size, changed, tail))
    return stamps


def replaced(path: Path) -> CheckpointError:
    return CheckpointError(f"{path} was replaced while it was being read. Load it again.")


def _spare_descriptors() -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError):
        return limit - len(os.listdir("/dev/fd"))
    return 0


class OpenFiles:
    """It takes at most half of the spare descriptors. Further files are opened for each read.

    Once all files are added, any thread may read.
    """

    def __init__(self) -> None:
        self._room = _spare_descriptors() // 2
        self._open: dict[Path, io.FileIO] = {}
        self._stamps: dict[Path, tuple[int, int]] = {}

    def add(self, path: Path) -> int:
        """Gives the file's size."""
        self._stamps[path] = self._use(path, _stamp, keep=len(self._open) < self._room)
        return self._stamps[path][0]

    def is_open(self, path: Path) -> bool:
        return path in self._open

    def read_into(self, memory: memoryview, path: Path, offset: int) -> int:
        """Gives the number of bytes, which falls short only at the end of the file."""

        def read(file: io.FileIO) -> int:
            done = 0
            while done < len(memory) and (
                count := os.preadv(file.fileno(), [memory[done:]], offset + done)
            ):
                done += count
            return done

        return self._use(path, read)

    def check_unchanged(self, path: Path) -> None:
        """For bytes with no checksum in the index: other writers overwrite a file in place."""
        if self._use(path, _stamp) != self._stamps[path]:
            raise replaced(path)

    def close(self) -> None:
        for file in self._open.values():
            file.close()
        self._open = {}

    def _use(self, path: Path, action: Callable[[io.FileIO], Result], keep: bool = False) -> Result:
        try:
            if keep:
                self._open[path] = io.FileIO(path)
            if (file := self._open.get(path)) is not None:
                return action(file)
            with io.FileIO(path) as file:
                return action(file)
        except (OSError, ValueError) as error:
            raise CheckpointError(
                f"{path} cannot be read: {getattr(error, 'strerror', error)}. Copy the whole "
                "folder, and check that no save has replaced the checkpoint meanwhile."
            ) from None
