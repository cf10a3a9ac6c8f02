"""What `serve` and `diff` need of a checkpoint, whatever its format."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable
from pathlib import Path
from typing import NamedTuple

import torch

from spaces.checkpoint.formats.dcp_metadata import damaged
from spaces.checkpoint.formats.open_files import OpenFiles, replaced, stamp_of
from spaces_core.boxes import Box, Shape
from spaces_core.system.tensors import allocate, part_of


class Stored(NamedTuple):
    """A saved tensor. Its chunks are disjoint and not empty. A stock save may have left holes."""

    shape: Shape
    dtype: torch.dtype
    chunks: list[Box]


class CheckpointReader(ABC):
    """Any thread may read. A missing or short file raises `CheckpointError` on opening.

    It gives the checkpoint that was there when it was opened, or raises. Close it after use.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.tensors: dict[str, Stored] = {}
        self._files, stamp = OpenFiles(), stamp_of(path)
        try:
            self._open()
            if stamp_of(path) != stamp:
                raise replaced(path)
        except BaseException:
            self.close()
            raise

    @abstractmethod
    def _open(self) -> None:
        """List the contents, and add every file to `_files`."""

    def close(self) -> None:
        self._files.close()

    def place_of(self, key: str, chunk: Box) -> Hashable:
        """Equal for chunks that were saved once under several keys."""
        return key, chunk

    @abstractmethod
    def read_chunk(self, key: str, chunk: Box) -> torch.Tensor:
        """One of `tensors[key].chunks`, in CPU memory that no change to the files can reach."""

    def read_tensor(self, key: str) -> torch.Tensor:
        shape, dtype, chunks = self.tensors[key]
        if chunks == [whole := Box.whole(shape)]:
            return self.read_chunk(key, whole)
        if sum(chunk.volume for chunk in chunks) != whole.volume:
            raise damaged(self.path, f"its chunks do not add up to {key!r} {list(shape)}")
        tensor = allocate(shape, dtype)
        for chunk in chunks:
            part_of(tensor, whole, chunk).copy_(self.read_chunk(key, chunk))
        return tensor
