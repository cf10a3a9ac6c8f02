"""Reads a file of safetensors or of `torch.save`, or the files that an index or a folder lists."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch

from spaces.adapters.huggingface import CONFIG, GENERATION_CONFIG
from spaces.sources.checkpoint import CheckpointSource, ChunkReads
from spaces.sources.chunks import ChunkReader
from spaces.sources.folder import read_small
from spaces.sources.ranges import Extent, Progress
from spaces.sources.source import ConfigFiles
from spaces.sources.stored.files import StoredFiles
from spaces.storage.base import DamageError
from spaces_client.plan.views import View
from spaces_core.documents import parse_json
from spaces_core.dtypes import ITEMSIZE
from spaces_core.errors import CheckpointError
from spaces_core.geometry.boxes import Box
from spaces_core.host.slabs import Pieces
from spaces_core.host.tensors import torch_dtype
from spaces_core.threads.collector import without_collector

if TYPE_CHECKING:
    from spaces.sources.torch_save.file import SavedFile

_ADAPTER_CONFIG = "adapter_config.json"


class FilesReader(StoredFiles, CheckpointSource):
    def read_views(
        self, views: Sequence[View], tensors: Sequence[torch.Tensor], progress: Progress | None
    ) -> None:
        ranges, extents = ChunkReader(self._files), self._catalog.extents

        def add_runs() -> list[tuple[View, torch.Tensor]]:
            return [pair for pair in zip(views, tensors) if not ranges.add_runs(*pair, extents)]

        self._read_chunks(self._by_chunk(without_collector(add_runs)), progress, ranges)

    def _read_chunks(
        self, reads: ChunkReads, progress: Progress | None, begun: ChunkReader | None = None
    ) -> None:
        catalog, ranges = self._catalog, begun or ChunkReader(self._files)
        by_file: dict[SavedFile, list[tuple[str, Pieces]]] = {}

        def add_all() -> None:
            for (key, chunk), pieces in reads.items():
                if key in catalog.extents:
                    dtype = torch_dtype(catalog.infos[key].dtype)
                    ranges.add_chunk(key, catalog.extents[key], chunk, dtype, pieces)
                else:
                    by_file.setdefault(catalog.saved_files[key], []).append((key, pieces))

        without_collector(add_all)
        for saved, wanted in by_file.items():
            _add_reads(ranges, saved, wanted)
        self._run(ranges, progress)

    def _read_values(self, buffers: Sequence[tuple[str, torch.Tensor]]) -> None:
        for name, buffer in buffers:
            buffer.numpy().data[:] = self._catalog.saved_files[name].contents.values[name].pickled

    def decode(self, name: str, data: torch.Tensor) -> Any:
        from spaces.sources.pickles.archive import load_archive

        saved = self._catalog.saved_files[name]
        where = f"{name!r} in {saved.file}"
        return load_archive(saved.archive_of(name), where, self.trust, device="cpu")

    def config_files(self) -> ConfigFiles:
        files = self._texts(GENERATION_CONFIG, _ADAPTER_CONFIG) if self.is_pretrained else {}
        return {"": files} if files else {}

    def model_configs(self) -> dict[str, Any]:
        text = self._texts(CONFIG).get(CONFIG, "{}")
        return {"": parse_json(text, str(self._folder / CONFIG), CheckpointError)}

    def _texts(self, *names: str) -> dict[str, str]:
        """The text of those of these files that lie beside the weights."""
        texts = {}
        for name in names:
            # A file that is missing counts as damage, but these files need not be there.
            with suppress(DamageError):
                texts[name] = read_small(self._folder / name).decode("utf-8-sig", errors="replace")
        return texts


def _add_reads(ranges: ChunkReader, saved: SavedFile, reads: Sequence[tuple[str, Pieces]]) -> None:
    """Have `ranges` read boxes of a file's tensors, which come by their names."""
    tensors = saved.contents.tensors
    storages = saved.storages(tensors[name].storage for name, _ in reads)
    for name, pieces in reads:
        tensor = tensors[name]
        whole, dtype = Box.whole(tensor.shape), torch_dtype(tensor.dtype)
        storage, itemsize = storages[tensor.storage], ITEMSIZE[tensor.dtype]
        start = storage.start + tensor.offset * itemsize
        extent = Extent(saved.file, start, tensor.span * itemsize)
        if not tensor.is_row_major:
            ranges.add_strided(name, extent, tensor.strides, dtype, pieces)
            continue
        # A storage has one checksum, so only a read of all of it is checked.
        is_all = sum(box.volume for box, _ in pieces) * itemsize >= storage.size == extent.size
        ranges.add_chunk(name, storage if is_all else extent, whole, dtype, pieces)
