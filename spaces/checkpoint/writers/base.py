"""What a save asks of a file format."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from math import prod
from typing import Any, ClassVar, NamedTuple, TypeVar

from spaces.checkpoint.assignment import Assignment, LocalTensorMeta
from spaces.checkpoint.writers import leftovers
from spaces.sources.paths import Path
from spaces.storage.base import Claim, Location
from spaces_core.dtypes import ITEMSIZE
from spaces_core.errors import CheckpointError
from spaces_core.geometry.boxes import Box
from spaces_core.threads.prefetch import prefetch

Batch = TypeVar("Batch")

# A smaller save gains nothing from a thread, as making and writing its batches is mostly Python.
_THREADED_BYTES = 16 << 20


def ahead_of_disk(batches: Iterator[Batch], nbytes: int) -> Generator[Batch, None, None]:
    """Yield the batches, of `nbytes` in all. In a large save, another thread makes them ahead."""
    yield from prefetch(batches, "spaces-save") if nbytes > _THREADED_BYTES else batches


class IndexContents(NamedTuple):
    """What an index says, besides where the bytes are."""

    chosen: Assignment
    paths: Mapping[str, Path]
    # For the prefix of each transformers model's keys, the text of its config files by their names.
    models: Mapping[str, Mapping[str, str]]


class CheckpointWriter(ABC):
    """One save's files. Every rank calls `write`. Only rank 0 calls `prepare` and `commit`.

    Rank 0 holds a claim on the folder from `prepare` to the end. Each file has the save's random
    `save_id` in its name until the commit, so no save overwrites the files of another.
    """

    # Whether the format has a place for a part of a tensor, and for keys that share their bytes.
    has_chunks: ClassVar[bool]
    # The file that makes the folder a checkpoint.
    index_name: ClassVar[str]

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self._claim: Claim | None = None

    @property
    def claim(self) -> Claim:
        assert self._claim is not None, "Only `prepare` claims the folder."
        return self._claim

    def prepare(
        self, chosen: Assignment, save_id: str, admit: Callable[[], None] = lambda: None
    ) -> None:
        """Refuse what cannot be written, claim the folder, and clear what dead saves left in it."""
        admit()
        self._claim = self.folder.claim(save_id, self.index_name)
        leftovers.clear(self.folder, self._claim.take())

    def order(self, writes: list[Write]) -> list[Write]:
        """The order in which a rank should make its writes."""
        return writes

    @abstractmethod
    def write(
        self, save_id: str, rank: int, writes: Sequence[Write], batches: Iterator[list[WriteChunk]]
    ) -> Any:
        """Write and sync a rank's files. Gives what `commit` needs, in msgpack's types."""

    def commit(self, contents: IndexContents, reports: Sequence[Any]) -> None:
        """Make the files a checkpoint, in one step as a reader sees it."""
        self.claim.check()
        self._commit(contents, reports)
        self.close()

    def close(self) -> None:
        """Let go of the folder, and remove what the save has left unless it has committed.

        It does nothing unless `prepare` has claimed the folder.
        """
        if self._claim is not None:
            if self._claim.release():
                leftovers.clear_save(self.folder, self._claim.save_id)
            self._claim.remove_folders()

    def _check_arrived(self, name: str, size: int, rank: int) -> None:
        with suppress(FileNotFoundError):
            if (self.folder / name).size() == size:
                return
        raise CheckpointError(
            f"Rank {rank} wrote {name}, but rank 0 does not find it whole in {self.folder}. All "
            "ranks must save to one folder of a shared file system or a bucket, and nothing else "
            "may save there."
        )

    def _publish(self, data: re.Pattern[str]) -> None:
        """Commit, and then remove the files of this kind that other saves have written."""
        # The listing comes first, because the next save may begin as soon as this one is published.
        names = filter(data.fullmatch, self.folder.names())
        old = [name for name in names if self.claim.save_id not in name]
        self.claim.publish()
        self.folder.remove(old)

    @abstractmethod
    def _commit(self, contents: IndexContents, reports: Sequence[Any]) -> None: ...


class Write(NamedTuple):
    key: str
    meta: LocalTensorMeta
    box: Box

    @property
    def nbytes(self) -> int:
        return prod(self.box.length) * ITEMSIZE[self.meta.dtype]


class WriteChunk(NamedTuple):
    """The next bytes of the write with this index. They stay valid while the batch is in use."""

    write: int
    data: memoryview
    last: bool
