"""What is common to the files of all formats."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from contextlib import suppress

from spaces.sources.catalog import CheckpointCatalog
from spaces.sources.formats import DCP_INDEX
from spaces.sources.ranges import Progress, RangeReader
from spaces.storage.base import Location, replaced
from spaces_core.threads.operation import Operation


class StoredCheckpoint(ABC):
    """It gives the checkpoint that was there when it was opened, or raises. Close it after use.

    Opening raises `CheckpointError` for a missing or short file. The lock guards `bytes_read`.
    """

    # Whether this library has written the files, with checksums that cover every byte.
    _has_checksums = False

    def __init__(self, path: Location) -> None:
        self.path = path
        self._bytes_read, self._counting = 0, threading.Lock()
        self._files, stamp = path.open_files(), stamp_of(path)
        try:
            self._catalog = self._open()
            if stamp_of(path) != stamp:
                raise replaced(path)
        except BaseException:
            self.close()
            raise

    @abstractmethod
    def _open(self) -> CheckpointCatalog:
        """List the contents, and add every file to `_files`."""

    @abstractmethod
    def verify(self, progress: Progress | None = None) -> bool:
        """Read every byte, and raise for damage. Gives whether all bytes had a checksum."""

    def __str__(self) -> str:
        return str(self.path)

    def catalog(self, op: Operation | None = None, *, fresh: bool = True) -> CheckpointCatalog:
        return self._catalog

    @property
    def bytes_read(self) -> int:
        return self._bytes_read

    def close(self) -> None:
        self._files.close()

    def _is_trusted(self) -> bool:
        """Whether the checkpoint may run code, and exceed the limits on the size of a record."""
        return False

    def _run(self, ranges: RangeReader, progress: Progress | None = None) -> None:
        nbytes = ranges.run(self.path.threads, progress)
        with self._counting:
            self._bytes_read += nbytes
        if not self._has_checksums:
            # Other writers overwrite a file in place.
            for file in ranges.files():
                self._files.check_unchanged(file)


def stamp_of(path: Location) -> object:
    """A value that changes when a save replaces the checkpoint in this folder or file."""
    with suppress(OSError, ValueError):
        return (path / DCP_INDEX).stamp()
    with suppress(OSError, ValueError):
        names = sorted(name for name in path.names() if ".safetensors" in name)
        # An index stands for its files, of which there may be hundreds.
        names = [name for name in names if name.endswith(".json")] or names
        return [(path / name).stamp() for name in names] or path.stamp()
    return None
