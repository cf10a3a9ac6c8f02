"""Looks at the step folders under a run's root, which another job may be changing."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from spaces.checkpoint.run.marker import MARKER, MOST_BYTES, Marker
from spaces.checkpoint.writers import leftovers
from spaces.sources.formats import DCP_INDEX
from spaces.storage.base import Location, OversizeError, unreadable
from spaces.storage.local import LocalPath
from spaces_core.errors import CheckpointError, SettingError
from spaces_core.faults import fault_point

_STEP = re.compile(r"step-(0|[1-9][0-9]{0,18})")
# With these errors, only one step's folder is closed to this job, and a restore may pass over it.
# Any other error may be an outage of the storage, which is no reason to restore an older step.
_CLOSED = (errno.EACCES, errno.EPERM, errno.ELOOP, errno.EILSEQ)


def step_of(name: str) -> int | None:
    """The step that a folder of this name holds. None if it is not a step's name."""
    found = _STEP.fullmatch(name)
    return int(found[1]) if found else None


@dataclass(frozen=True)
class StepFolder:
    """A step's folder, as one listing showed it."""

    step: int
    path: Location
    names: frozenset[str]
    # If the storage has refused to list the folder, the message that says why.
    refusal: str | None = None

    @property
    def is_whole(self) -> bool:
        """Whether the folder has an index, which a save writes last."""
        return DCP_INDEX in self.names

    @property
    def data(self) -> list[str]:
        """The names of the files that hold tensors."""
        return sorted(filter(leftovers.DCP_DATA.fullmatch, self.names))

    @property
    def has_claim(self) -> bool:
        """Whether a save is writing to the folder, or was killed while it did."""
        return any(map(leftovers.CLAIM.fullmatch, self.names))

    @property
    def has_lost_index(self) -> bool:
        """Whether this library finished a save here, but the index is gone, as in a bad copy."""
        if self.is_whole or self.has_claim or not self.path.shows_claims:
            return False
        return any(map(leftovers.is_our_data, self.names))

    def estimate_bytes(self) -> int:
        """The size of the data, judged by one file, since all ranks write about equally much."""
        data = self.data
        with suppress(OSError, IndexError):
            return len(data) * (self.path / data[0]).size()
        return 0


@dataclass(frozen=True)
class Root:
    """The folder that holds a run's step folders. Each method asks the storage afresh."""

    path: Location

    def __str__(self) -> str:
        return str(self.path)

    def identity(self) -> str:
        """Text that is the same for all paths of this host that lead to the root."""
        return os.path.realpath(self.path.path) if isinstance(self.path, LocalPath) else str(self)

    def folder(self, step: int) -> Location:
        return self.path / f"step-{step}"

    def numbers(self) -> list[int]:
        """The numbers of all step folders, in rising order, whether they are whole or not."""
        names = self.path.names()
        if DCP_INDEX in names:
            raise SettingError(
                f"{self} is itself a checkpoint. Pass the folder above it, or use `load`."
            )
        return sorted(step for step in map(step_of, names) if step is not None)

    def look(self, step: int) -> StepFolder:
        """List a step's folder. A folder that does not exist is given as an empty one."""
        path = self.folder(step)
        try:
            return StepFolder(step, path, frozenset(path.names()))
        except OSError as error:
            if error.errno not in _CLOSED:
                raise
            return StepFolder(step, path, frozenset(), str(unreadable(path, error)))

    def stamp(self, step: int) -> Hashable:
        """A value that changes when the step is saved again. None if the step has no index."""
        with suppress(FileNotFoundError, NotADirectoryError):
            return (self.folder(step) / DCP_INDEX).stamp()
        return None

    def marker(self) -> Marker | None:
        """None if no job has saved to memory since the root was made, or the last has closed."""
        with suppress(FileNotFoundError, NotADirectoryError, OversizeError):
            return Marker.decode((self.path / MARKER).read_bytes(MOST_BYTES))
        return None

    def is_bare(self) -> bool:
        """Whether the root has no folder of a step, not even of an abandoned one."""
        names = (name.removeprefix("abandoned-") for name in self.path.names())
        return not any(name.startswith("step-") for name in names)

    def set_marker(self, marker: Marker) -> None:
        if isinstance(self.path, LocalPath):
            self.path.path.mkdir(parents=True, exist_ok=True)
        (self.path / MARKER).replace(marker.encode())

    def scan(self, below: int | None) -> list[StepFolder]:
        """List the steps before `below`, newest first, and stop after the first whole one.

        A job that saves meanwhile may commit a step that the scan has already passed, and then
        delete the older step before the scan reaches it. So a scan that finds no whole step is
        repeated until two scans agree.
        """
        previous = None
        while True:
            folders: list[StepFolder] = []
            numbers = self.numbers()
            fault_point("restore.listed")
            for step in reversed(numbers):
                if below is None or step < below:
                    folders.append(self.look(step))
                    if folders[-1].is_whole:
                        return folders
            if folders == previous:
                return folders
            previous = folders

    @contextmanager
    def reachable(self) -> Iterator[None]:
        """Turns an OSError of the storage into a CheckpointError that names the root."""
        try:
            yield
        except CheckpointError:
            raise
        except OSError as error:
            raise unreadable(self.path, error) from None
