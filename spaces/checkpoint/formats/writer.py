"""What a save asks of a file format."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from spaces.checkpoint.assignment import Assignment, LocalTensorMeta
from spaces.checkpoint.state import tree
from spaces.checkpoint.storage import files
from spaces_core.boxes import Box


class CheckpointWriter(ABC):
    """One save's files. Every rank calls `write`, and only rank 0 the rest.

    Each file has the save's random `save_id` in its name until the commit, so no save touches the
    files of another.
    """

    # Whether the format has a place for a part of a tensor, and for keys that share their bytes.
    has_chunks: ClassVar[bool]

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._made: list[Path] = []
        self._committed = False

    def prepare(self, chosen: Assignment, save_id: str) -> None:
        """Refuse what cannot be written, and make the folder."""
        self._made = files.make_folder(self.folder)

    def order(self, writes: list[Write]) -> list[Write]:
        return writes

    @abstractmethod
    def write(
        self, save_id: str, rank: int, writes: Sequence[Write], batches: Iterator[list[WriteChunk]]
    ) -> Any:
        """Write and sync a rank's files. Gives what `commit` needs, in msgpack's types."""

    @abstractmethod
    def commit(
        self,
        save_id: str,
        chosen: Assignment,
        paths: Mapping[str, tree.Path],
        reports: Sequence[Any],
    ) -> None:
        """Make the files a checkpoint, in one step as a reader sees it."""

    def abandon(self, save_id: str) -> None:
        """Remove what the save has left, unless it got as far as the commit."""
        if not self._committed:
            files.remove([*self.folder.glob(f"*{save_id}*"), *self._made])

    def close(self) -> None:  # noqa: B027
        """Let go of the folder. Rank 0 calls this last, also if `prepare` failed or never ran."""


class Write(NamedTuple):
    key: str
    meta: LocalTensorMeta
    box: Box


class WriteChunk(NamedTuple):
    """The next bytes of the write with this index. They stay valid while the batch is in use."""

    write: int
    data: memoryview
    last: bool
