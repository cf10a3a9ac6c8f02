"""What checkpoints need of a file system or an object store. Failures are `OSError`s."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import ClassVar

from spaces_core.errors import CheckpointError, LimitError
from spaces_core.limits import MAX_INDEX_BYTES, check_amount

_log = logging.getLogger("spaces")

Bytes = bytes | memoryview
# Fills the buffers in turn with a range's next bytes. If the file ends first, it raises `EOFError`
# with the offset of that end.
Stream = Callable[[Sequence[memoryview]], None]


class DamageError(CheckpointError):
    """A checkpoint's files are missing or wrong, so that trying again will not help."""


class OversizeError(CheckpointError, LimitError):
    """A checkpoint is past a limit. It may be intact, so a restore does not pass over it."""


def check_limit(amount: int, most: int, what: object, unit: str) -> None:
    """`check_amount` for a checkpoint's files."""
    try:
        check_amount(amount, most, str(what), unit)
    except LimitError as error:
        raise OversizeError(str(error)) from None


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
        """The names in the folder now. A file, or a folder that does not exist, has none."""

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def stamp(self) -> Hashable:
        """A value that changes when the file is replaced."""

    @abstractmethod
    def read_bytes(self, limit: int = MAX_INDEX_BYTES) -> bytes:
        """All of a file. One that is larger than `limit` raises `OversizeError`, unread."""

    @abstractmethod
    def open_files(self) -> OpenFiles:
        """An empty set of open files, for reading a checkpoint on this kind of storage."""

    @abstractmethod
    def write(self, batches: Iterable[Sequence[Bytes]], nbytes: int) -> int:
        """Make a durable new file of about `nbytes`, and return its size. A failure leaves none."""

    @abstractmethod
    def replace(self, data: bytes) -> None:
        """Write a small file in one step, in place of any that has its name."""

    @abstractmethod
    def delete(self, names: Iterable[str]) -> None:
        """Delete files from the folder, and raise if one remains. A missing file is no error."""

    @abstractmethod
    def move_folder(self, target: Location, index: str) -> None:
        """Rename the folder to `target`, which must be a free name in the same parent.

        Wherever this stops, one of the two folders has all the files. Neither has the file named
        `index` without all the others.
        """

    @abstractmethod
    def claim(self, save_id: str, index: str) -> Claim:
        """The claim of a save that will commit by giving the folder a file named `index`."""

    def remove(self, names: Iterable[str]) -> None:
        """Like `delete`, for files that only take up room. A failure is only logged."""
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
        """Make this host see a folder that another host has just made."""


class OpenFiles(ABC):
    """The files of one checkpoint. Once all are added, any thread may read."""

    @abstractmethod
    def add(self, path: Location) -> int:
        """Open a file, and return its size."""

    @abstractmethod
    def stream(self, path: Location, start: int, stop: int, check: Callable[[], None]) -> Stream:
        """Read a range.

        `check` is called before each write to the caller's memory, and may raise.
        """

    def is_open(self, path: Location) -> bool:
        """Whether the file stays readable if a save removes it."""
        return False

    def check_unchanged(self, path: Location) -> None:  # noqa: B027
        """Raise if the file has changed since it was added.

        Other libraries overwrite a file in place, and store no checksum that would show it.
        """

    def close(self) -> None: ...  # noqa: B027


class Claim(ABC):
    """One save's right to commit to a folder.

    A save calls `take`, writes its files, and then calls `fill` and `publish`. It may call
    `release` at any point, and more than once.
    """

    save_id: str
    # The name of a file by which the other ranks can tell that they see the same folder.
    name: str

    @abstractmethod
    def take(self) -> list[str]:
        """Take the right.

        Returns the names of files in the folder whose saves can no longer commit.
        """

    def check(self) -> None:  # noqa: B027
        """Raise if the claim is known to be lost."""

    @abstractmethod
    def fill(self, index: bytes) -> None:
        """Store the bytes of the index, which readers do not see yet."""

    @abstractmethod
    def publish(self) -> None:
        """Make the stored bytes the folder's index. No save that began earlier can commit after."""

    @abstractmethod
    def release(self) -> bool:
        """Give the right up. Returns True if the save is certain not to have been published."""

    def remove_folders(self) -> None:  # noqa: B027
        """Remove the folders that were made for the save, if they are empty."""
