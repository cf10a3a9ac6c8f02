"""Writes PEFT's folder: one file of weights and one config for each adapter."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from spaces.adapters.peft import ADAPTER_CONFIG
from spaces.checkpoint.assignment import Assignment
from spaces.checkpoint.writers.base import IndexContents, Write, WriteChunk
from spaces.checkpoint.writers.safetensors import HuggingFaceWriter
from spaces.sources.safetensors import header as safetensors_header
from spaces.storage import files
from spaces.storage.base import Bytes, Location
from spaces.storage.local import LocalPath
from spaces_core.errors import CheckpointError, LayoutError

WEIGHTS = "adapter_model.safetensors"


def _subfolder(key: str) -> str:
    """The name and the slash with which a key begins, if any. An adapter's name has no dot."""
    name, slash, _ = key.partition("/")
    return "" if "." in name else name + slash


class AdapterWriter(HuggingFaceWriter):
    """Only rank 0 writes.

    A bucket cannot rename, but shows a file only once it is whole. So there the weights get their
    final name at once, and are removed if the save fails.
    """

    def __init__(self, folder: Location) -> None:
        super().__init__(folder)
        self._subfolders: list[str] = []
        self._uncommitted: list[Location] = []

    def prepare(
        self, chosen: Assignment, save_id: str, admit: Callable[[], None] = lambda: None
    ) -> None:
        if any(chosen.writes[1:]):
            raise LayoutError(
                "Some ranks have parts of the adapter that rank 0's model lacks, as pipeline "
                'stages do, but PEFT reads a single file. Pass lora="merge", or save a checkpoint.'
            )
        self._subfolders = sorted(set(map(_subfolder, chosen.contents)))
        super().prepare(chosen, save_id, admit)

    def order(self, writes: list[Write]) -> list[Write]:
        return sorted(super().order(writes), key=lambda write: _subfolder(write.key))

    def write(
        self, save_id: str, rank: int, writes: Sequence[Write], batches: Iterator[list[WriteChunk]]
    ) -> list[tuple[int, list[str]]]:
        folders = [_subfolder(write.key) for write in writes]
        parts = (
            (folder, [chunk.data for chunk in chunks])
            for batch in batches
            for folder, chunks in itertools.groupby(batch, lambda chunk: folders[chunk.write])
        )
        for folder, group in itertools.groupby(parts, lambda part: part[0]):
            own = [write for write, its in zip(writes, folders) if its == folder]
            kinds = {key.removeprefix(folder): meta[:2] for key, meta, _ in own}
            head: list[Sequence[Bytes]] = [[safetensors_header.encode(kinds)]]
            file = self._first_place(folder, save_id)
            data = itertools.chain(head, (part for _, part in group))
            file.write(data, sum(write.nbytes for write in own))
            self._uncommitted.append(file)
        return []

    def _commit(self, contents: IndexContents, reports: Sequence[Any]) -> None:
        if isinstance(self.folder, LocalPath):
            self._refuse_to_overwrite()
        for name in self._subfolders:
            place = self._place(name)
            if isinstance(place, LocalPath):
                place.path.mkdir(exist_ok=True)
            if name:
                (place / ADAPTER_CONFIG).replace(contents.models[name][ADAPTER_CONFIG].encode())
        self._add_files(contents)
        for name, written in zip(self._subfolders, self._uncommitted):
            place = self._place(name)
            if isinstance(place, LocalPath) and isinstance(written, LocalPath):
                os.replace(written.path, place.path / WEIGHTS)
                files.sync_folder(place.path)
        self._uncommitted.clear()

    def close(self) -> None:
        for file in self._uncommitted:
            file.parent.remove([file.name])
        super().close()

    def _place(self, subfolder: str) -> Location:
        return self.folder / subfolder[:-1] if subfolder else self.folder

    def _first_place(self, subfolder: str, save_id: str) -> Location:
        if isinstance(self.folder, LocalPath):
            return self.folder / self._first_name(save_id, 0, self._subfolders.index(subfolder))
        return self._place(subfolder) / WEIGHTS

    def _refuse_to_overwrite(self) -> None:
        for place in map(self._place, self._subfolders):
            if {WEIGHTS, "adapter_model.bin"}.intersection(place.names()):
                raise CheckpointError(
                    f"{place} already holds an adapter, whose weights and config cannot be "
                    "replaced in one step. Remove them, or choose another folder."
                )
        super()._refuse_to_overwrite()
