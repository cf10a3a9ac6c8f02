"""Reads a checkpoint of a PEFT model as the plain model that has its adapters merged."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

import torch

from spaces.adapters.merging import Merge, MergingReader
from spaces.sources.catalog import CheckpointCatalog
from spaces.sources.source import ConfigFiles, Source
from spaces_client.plan.views import View
from spaces_core.geometry.boxes import Box
from spaces_core.host.tensors import allocate, torch_dtype
from spaces_core.threads.operation import Operation


class _MergedCatalog(CheckpointCatalog):
    def __init__(self, saved: Source, merges: Mapping[str, Merge]) -> None:
        super().__init__(str(saved))
        self._saved, self._merges = saved.catalog(), merges
        for name, merge in merges.items():
            self.add(self._saved.whole(merge.base).parts[0].info._replace(name=name))

    def place_of(self, name: str, chunk: Box) -> Hashable:
        base, updates = self._merges[name]
        return name if updates else self._saved.identity(base)


class MergedSource(Source):
    """It offers only `read`, which is all that an export needs. `merges` name saved tensors."""

    def __init__(self, saved: Source, merges: Mapping[str, Merge]) -> None:
        self._saved, self.readable, self.reads_parts = saved, saved.readable, saved.reads_parts
        self._catalog, self._merges = _MergedCatalog(saved, merges), merges
        keys = {key for merge in merges.values() for key in (merge.base, *merge.factors)}
        self._views = {key: saved.catalog().whole(key) for key in keys}
        shapes = {key: view.shape for key, view in self._views.items()}
        self._reader = MergingReader(merges, shapes, self._read_saved)

    def __str__(self) -> str:
        return str(self._saved)

    def catalog(self, op: Operation | None = None, *, fresh: bool = True) -> CheckpointCatalog:
        return self._catalog

    def config_files(self) -> ConfigFiles:
        return {}

    def read(
        self,
        views: Sequence[View],
        out: Sequence[torch.Tensor] | None = None,
        op: Operation | None = None,
    ) -> Sequence[torch.Tensor]:
        if out is None:
            out = [allocate(view.shape, torch_dtype(view.dtype)) for view in views]
        self._reader.fill_views(list(zip(views, out)))
        return out

    def _read_saved(self, wanted: Sequence[tuple[str, Box]]) -> Sequence[torch.Tensor]:
        views = [self._views[key].crop(box) for key, box in wanted]
        return self._saved.read(views) if views else []
