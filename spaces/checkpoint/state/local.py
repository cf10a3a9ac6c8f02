"""What one rank brings to a save, and the copy of it that an asynchronous save works from."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import torch

from spaces.adapters.leaves import is_leaf, localize, memory_key
from spaces.adapters.shards import LocalShards
from spaces.checkpoint.assignment import LocalTensorMeta
from spaces.checkpoint.state import replicas, values
from spaces.checkpoint.state.tree import Path, Tree
from spaces.checkpoint.state.views import SpaceViews, ViewsBySpace, decode_value
from spaces_client.tensor import RemoteTensor
from spaces_core.boxes import Box
from spaces_core.dtypes import VALUE, dtype_name
from spaces_core.system import devices
from spaces_core.system.buffers import BufferPool
from spaces_core.system.copying import copy_all
from spaces_core.system.tensors import torch_dtype


class LocalState:
    """Each key is in one of `tensors`, `sources` and `values`, or is an empty mapping."""

    def __init__(self, state: Any) -> None:
        tree = Tree(state)
        tree.add_optimizers()
        self.paths: dict[str, Path] = {}
        self.tensors: dict[str, LocalShards] = {}
        self.sources = ViewsBySpace()
        self.values: dict[str, Any] = {}
        # For each space, the version of what has been read from it.
        self.versions: dict[str, int] = {}
        self._copied_views: dict[str, LocalTensorMeta] = {}
        # The keys whose replicas should be alike, and whether that is a must.
        self._compared: dict[str, bool] = {}
        self._buffers: set[str] = set()
        self._twins: dict[str, str] = {}
        first: dict[Hashable, str] = {}
        for key, (path, value, owner) in tree.entries.items():
            self.paths[key] = path
            if isinstance(value, RemoteTensor):
                self.sources.add(key, value)
            elif is_leaf(value):
                self.tensors[key] = localize(value, repr(key))
                self._twins[key] = first.setdefault(memory_key(value), key)
                plain = type(value) is torch.Tensor
                if owner == "module" and plain:
                    self._buffers.add(key)
                elif owner != "optimizer":
                    self._compared[key] = not plain
            elif not isinstance(value, Mapping):
                self.values[key] = value
        found = devices.devices_of(t for local in self.tensors.values() for _, t in local.boxes)
        devices.wait(devices.record(found, all_streams=True))
        # One that host buffers are to be pinned for, or the CPU.
        self.device = next(iter(found), devices.CPU)

    def metas(self, *, share: bool) -> dict[str, LocalTensorMeta]:
        """In the order of the state. With `share`, keys of one memory may be written once."""
        metas = self.sources.metas() | self._copied_views
        for key, (shape, dtype, boxes) in self.tensors.items():
            twin = self._twins.get(key, "") if share else ""
            held, first = [box for box, _ in boxes], key in self._buffers
            metas.setdefault(
                key, LocalTensorMeta(shape, dtype_name(dtype), held, "", twin, "own", first)
            )
        for key, value in self.values.items():
            metas.setdefault(key, LocalTensorMeta.of_value(values.identify(key, value)))
        return {key: metas[key] for key in self.paths if key in metas}

    def samples(self) -> dict[str, replicas.Sample]:
        found = {
            key: replicas.sample(self.tensors[key], must) for key, must in self._compared.items()
        }
        return {key: sample for key, sample in found.items() if sample is not None}

    def detach(self, pool: BufferPool, world_size: int) -> None:
        """Replace everything with copies, so that the state may change from now on."""
        self.values = {key: values.duplicate(key, value) for key, value in self.values.items()}
        originals = {key: local for key, local in self.tensors.items() if self._twins[key] == key}
        wanted = {key: [box for box, _ in local.boxes] for key, local in originals.items()}
        kinds = {key: (local.shape, local.dtype) for key, local in originals.items()}
        for source in self.sources.values():
            # What no saving rank holds has to be fetched now.
            whole = source.client.rank is None or len(source.client.directory.peers) > world_size
            for key, meta in source.metas().items():
                boxes = [Box.whole(meta.shape)] if whole and all(meta.shape) else meta.boxes
                self._copied_views[key] = meta._replace(boxes=boxes, place="own")
                if meta.dtype != VALUE:
                    wanted[key], kinds[key] = list(boxes), (meta.shape, torch_dtype(meta.dtype))
        boxes_wanted = [(b.length, kinds[k][1]) for k in wanted for b in wanted[k]]
        blanks = iter(pool.divide(boxes_wanted, self.device))
        copies = {k: LocalShards(*kinds[k], [(b, next(blanks)) for b in wanted[k]]) for k in wanted}
        copy_all(
            (blank, held)
            for key, local in originals.items()
            for (_, blank), (_, held) in zip(copies[key].boxes, local.boxes)
        )
        for source in self.sources.values():
            self._copy_views(source, copies)
        self.tensors = copies | {key: copies[twin] for key, twin in self._twins.items()}
        self.sources, self.device = ViewsBySpace(), devices.CPU

    def _copy_views(self, source: SpaceViews, copies: Mapping[str, LocalShards]) -> None:
        """One batch, so that it has one version. A published plain value is not in `copies`."""
        pieces: list[tuple[str, Box, torch.Tensor]] = []
        for key in source.views:
            if key in copies:
                pieces += ((key, *piece) for piece in copies[key].boxes)
            else:
                pieces += ((key, b, source.blank(key, b)) for b in self._copied_views[key].boxes)
        if pieces:
            into = [blank for _, _, blank in pieces]
            self.versions[source.id] = source.fetch([(key, box) for key, box, _ in pieces], into)
        self.values |= {
            key: decode_value(key, data) for key, _, data in pieces if key not in copies
        }
