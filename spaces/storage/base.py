"""What checkpoints need of a file system or an object store. Failures are `OSError`s."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import ClassVar

from spaces_core.errors import CheckpointError

_log = logging.getLogger("spaces")

Bytes = bytes | memoryview
# Fills the memory with a range's next bytes. It raises `EOFError` if the file has ended.
Stream = Callable[[memoryview], None]


class DamageError(CheckpointError):
    """A checkpoint's files are missing or wrong, so that trying again will not help."""


def damaged(path: object, cause: object) -> DamageError:
    return DamageError(f"{path} is damaged: {cause}. Restore it, or use another checkpoint.")


def replaced(path: object) -> CheckpointError:
    return CheckpointError(f"{path} was replaced while it was being read. Load it again.")


def unreadable(path: object, error: Exception) -> CheckpointError:
    cause = f"{path} cannot be read: {getattr(error, 'strerror', None) or error}."
    if not isinstance(error, FileNotFoundError):
        return CheckpointError(cause)
    return DamageError(
        f"{cause} Copy the whole folder, and check that no save has replaced the checkpoint "
        "meanwhile."
    )


class Location(ABC):
    """A file or a folder, which need not exist. Its `str` is its path or its URL."""

    # How many reads at once keep this kind of storage busy.
    threads: ClassVar[int]
    # Whether a save keeps a file in its folder from before it writes until it has committed.
    shows_claims: ClassVar[bool]

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    @abstractmethod
    def parent(self) -> Location: ...

    @abstractmethod
    def __truediv__(self, name: str) -> Location: ...

    @abstractmethod
    def names(self) -> list[str]:
        """What the folder holds now. There is nothing in a file, or in what does not exist."""

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def stamp(self) -> Hashable:
        """Changes when the file is replaced."""

    @abstractmethod
    def read_bytes(self) -> bytes: ...

    @abstractmethod
    def open_files(self) -> OpenFiles: ...

    @abstractmethod
    def write(self, batches: Iterable[Sequence[Bytes]], nbytes: int) -> int:
        """Make a durable new file of about `nbytes`, or leave none. Gives its size."""

    @abstractmethod
    def replace(self, data: bytes) -> None:
        """Write a small file in one step, in place of any that has its name."""

    @abstractmethod
    def delete(self, names: Iterable[str]) -> None:
        """Delete files from the folder, and raise if one stays. A missing file is no error."""

    @abstractmethod
    def move_folder(self, target: Location, index: str) -> None:
        """Give the folder a name beside it that is free.

        Whenever this stops, one of the two has all the files. Neither has `index` without them.
        """

    @abstractmethod
    def claim(self, save_id: str, index: str) -> Claim:
        """For a save that will end by giving the folder a file named `index`."""

    def remove(self, names: Iterable[str]) -> None:
        """Delete files that only take up room, for which no save should fail."""
        try:
            self.delete(names)
        except OSError as error:
            _log.warning(
                "Unused files in %s cannot be deleted: %s. Allow this job to delete there.",
                self,
                error.strerror or error,
            )

    def is_link(self) -> bool:
        return False

    def remove_if_empty(self) -> None: ...  # noqa: B027

    def look_again(self) -> None:  # noqa: B027
        """Have this host see a folder that another has just made."""


class OpenFiles(ABC):
    """The files of one checkpoint. Once all are added, any thread may read."""

    @abstractmethod
    def add(self, path: Location) -> int:
        """Gives the file's size."""

    @abstractmethod
    def stream(self, path: Location, start: int, stop: int, check: Callable[[], None]) -> Stream:
        """`check` is called before each write to the caller's memory, and may raise."""

    def is_open(self, path: Location) -> bool:
        """Whether it stays readable if a save removes it."""
        return False

    def check_unchanged(self, path: Location) -> None:  # noqa: B027
        """For bytes with no checksum of ours: other writers overwrite a file in place."""

    def close(self) -> None: ...  # noqa: B027


class Claim(ABC):
    """One save's right to commit to a folder. `release` may be called at any point, and again."""

    save_id: str
    # Of a file by which the other ranks can tell that they see the same folder.
    name: str

    @abstractmethod
    def take(self) -> list[str]:
        """Gives files of the folder whose saves can no longer commit."""

    def check(self) -> None:  # noqa: B027
        """Raise if the claim is known to be lost."""

    @abstractmethod
    def fill(self, index: bytes) -> None: ...

    @abstractmethod
    def publish(self) -> None:
        """Make what was filled in the folder's index. No save that began earlier can follow."""

    @abstractmethod
    def release(self) -> bool:
        """Gives whether the save is sure not to have been published."""

    def remove_folders(self) -> None:  # noqa: B027
        """Remove those that were made for the save, if they are empty."""
