"""What a save asks of a file format."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from spaces.checkpoint.assignment import Assignment, LocalTensorMeta
from spaces.checkpoint.formats import leftovers
from spaces.checkpoint.state import tree
from spaces.checkpoint.storage import files
from spaces.checkpoint.storage.claim import Claim
from spaces_core.boxes import Box


class CheckpointWriter(ABC):
    """One save's files. Every rank calls `write`, and only rank 0 the rest.

    Rank 0 holds a claim on the folder from `prepare` to the end. Each file has the save's random
    `save_id` in its name until the commit, so no save overwrites the files of another.
    """

    # Whether the format has a place for a part of a tensor, and for keys that share their bytes.
    has_chunks: ClassVar[bool]

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._made: list[Path] = []
        self._claim: Claim | None = None

    def prepare(self, chosen: Assignment, save_id: str) -> None:
        """Refuse what cannot be written, claim the folder, and clear what dead saves left in it."""
        self._made = files.missing_folders(self.folder)
        files.make_folders(self._made)
        self._claim = Claim(self.folder, save_id)
        leftovers.clear(self.folder, self._claim.take())

    def order(self, writes: list[Write]) -> list[Write]:
        return writes

    def write(
        self, save_id: str, rank: int, writes: Sequence[Write], batches: Iterator[list[WriteChunk]]
    ) -> Any:
        """Write and sync a rank's files. Gives what `commit` needs, in msgpack's types."""
        files.look_again(self.folder)
        return self._write(save_id, rank, writes, batches)

    def commit(
        self,
        save_id: str,
        chosen: Assignment,
        paths: Mapping[str, tree.Path],
        reports: Sequence[Any],
    ) -> None:
        """Make the files a checkpoint, in one step as a reader sees it."""
        assert self._claim is not None
        self._claim.check()
        self._commit(self._claim, chosen, paths, reports)
        self.close()

    @property
    def claim_name(self) -> str:
        assert self._claim is not None
        return self._claim.name

    def sees(self, claim_name: str) -> bool:
        """Whether this folder is the one that rank 0 has claimed, under whatever path."""
        files.look_again(self.folder)
        return (self.folder / claim_name).exists()

    def close(self) -> None:
        """Let go of the folder, and remove what the save has left unless it has committed.

        Rank 0 calls this last, also if `prepare` failed or never ran.
        """
        if self._claim is not None and self._claim.release():
            leftovers.clear_save(self.folder, self._claim.save_id)
        # Only those that are empty.
        files.remove(self._made)

    @abstractmethod
    def _write(
        self, save_id: str, rank: int, writes: Sequence[Write], batches: Iterator[list[WriteChunk]]
    ) -> Any: ...

    @abstractmethod
    def _commit(
        self,
        claim: Claim,
        chosen: Assignment,
        paths: Mapping[str, tree.Path],
        reports: Sequence[Any],
    ) -> None: ...


class Write(NamedTuple):
    key: str
    meta: LocalTensorMeta
    box: Box


class WriteChunk(NamedTuple):
    """The next bytes of the write with this index. They stay valid while the batch is in use."""

    write: int
    data: memoryview
    last: bool
