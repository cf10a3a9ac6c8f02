"""What a load and the command line need of saved tensors, wherever and however they are kept."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import torch

from spaces.adapters.conversions import windows
from spaces.sources.checkpoint import CheckpointSource, ChunkReads
from spaces.sources.paths import Path
from spaces.sources.ranges import Progress
from spaces.sources.source import settings_for as settings_for
from spaces.storage.base import Location
from spaces_client.directory.coverage import holes_in, tile
from spaces_client.plan.views import View
from spaces_core.dtypes import dtype_name
from spaces_core.errors import IncompleteTensorError
from spaces_core.geometry.boxes import Box, Shape
from spaces_core.geometry.strided import blocks
from spaces_core.host.tensors import allocate, part_of, same_bits, torch_dtype
from spaces_core.manifest import TensorInfo

_COMPARED_ELEMENTS = 2 << 20


class Stored(NamedTuple):
    """A saved tensor. Its chunks are disjoint and not empty. A stock save may have left holes."""

    shape: Shape
    dtype: torch.dtype
    chunks: list[Box]

    @staticmethod
    def whole(shape: Shape, dtype: str) -> Stored:
        return Stored(shape, torch_dtype(dtype), [Box.whole(shape)] if all(shape) else [])

    def holes(self) -> list[Box]:
        saved = sum(chunk.volume for chunk in self.chunks)
        return [] if saved == prod(self.shape) else holes_in(self.shape, [self.chunks])


class Copy(NamedTuple):
    key: str
    chunk: Box
    # The part of the chunk that goes into the target, which may have another dtype.
    box: Box
    target: torch.Tensor


class Source(ABC):
    """Tensors and plain values by their keys. Its `str` says where they are."""

    def __init__(self) -> None:
        self.tensors: dict[str, Stored] = {}
        self.values: set[str] = set()
        # Each key's place in the saved tree, if that is known. Any further key was an empty dict.
        self.paths: dict[str, Path] = {}
        # Stock DCP records no empty dict in `paths`, and every key of a dict as text.
        self.is_stock = True
        # For the prefix of each transformers model, the text of its config files by their names.
        self.models: Mapping[str, Mapping[str, str]] = {}
        # False if reading any part of a large chunk takes as long as reading all of it.
        self.reads_parts = True
        self.bytes_read = 0

    @abstractmethod
    def read(self, copies: Sequence[Copy], progress: Progress | None = None) -> None: ...

    def read_values(self, names: Sequence[str]) -> list[Any]:
        """Only this runs a checkpoint's code, by unpickling, and only if it is `trusted`."""
        return []

    def place_of(self, key: str, chunk: Box) -> Hashable:
        """Equal for chunks that were saved once under several keys."""
        return key, chunk

    def saved_once(self, one: View, other: View) -> bool:
        """Whether two views are of tensors that were tied when they were saved."""

        def places(view: View) -> list[Hashable]:
            names = (part.info.name for part in view.parts)
            return [self.place_of(name, c) for name in names for c in self.tensors[name].chunks]

        def layout(view: View) -> list[object]:
            return [(part.spans, part.origin) for part in view.parts]

        return layout(one) == layout(other) and places(one) == places(other)

    def same_values(self, one: View, other: View) -> bool:
        """Compares every bit, with a block of each view in memory at a time."""
        if (one.shape, one.dtype) != (other.shape, other.dtype):
            return False
        limit = _COMPARED_ELEMENTS if self.reads_parts else one.numel
        return all(
            same_bits(self.read_view(one.crop(block)), self.read_view(other.crop(block)))
            for block in blocks(one.shape, lambda box: box.volume <= limit)
        )

    def generation_settings(self, key: str) -> str | None:
        """The text of the generation_config.json of the model that a saved key belongs to."""
        return settings_for(key, self.models)

    def writers(self, keys: Iterable[str]) -> Counter[str]:
        """How many of these tensors' chunks each rank wrote, where that is known."""
        return Counter()

    def view(self, key: str) -> View:
        shape, dtype, _ = self.tensors[key]
        return View.whole(TensorInfo(key, shape, dtype_name(dtype)))

    def copies(self, view: View, target: torch.Tensor) -> Iterator[Copy]:
        """What fills a tensor with a view that takes no steps."""
        for key, box, window in windows(view, target):
            found, holes = tile(box, self.tensors[key].chunks)
            if holes:
                raise IncompleteTensorError(f"{key!r} {holes[0]} was not saved in {self}.")
            for part, chunk in found:
                yield Copy(key, chunk, part, part_of(window, box, part))

    def read_view(self, view: View) -> torch.Tensor:
        """Into CPU memory that no change to the source can reach."""
        if any(span.step > 1 for part in view.parts for span in part.spans):
            # Only a subscript has steps, and it has one part.
            ((info, spans, _),) = view.parts
            lengths = tuple((span.length - 1) * span.step + 1 for span in spans)
            around = self.read_view(View.of_box(info, Box(tuple(s.start for s in spans), lengths)))
            taken = around[tuple(slice(None, None, span.step) for span in spans)]
            return taken.contiguous().view(view.shape)
        tensor = allocate(view.shape, torch_dtype(view.dtype))
        self.read(list(self.copies(view, tensor)))
        return tensor

    def read_tensor(self, key: str) -> torch.Tensor:
        return self.read_view(self.view(key))


class CheckpointReader(CheckpointSource, Source):
    """The interface that `load` has used so far."""

    def __init__(self, path: Location, *, trusted: bool = True) -> None:
        CheckpointSource.__init__(self, path, trusted=trusted)
        catalog = self._catalog
        self.paths, self.is_stock = dict(catalog.paths), catalog.is_stock
        self.models, self.values = catalog.models, catalog.infos.keys() - catalog.chunks.keys()

    @cached_property
    def tensors(self) -> dict[str, Stored]:  # type: ignore[override]
        infos, chunks = self._catalog.infos, self._catalog.chunks
        return {n: Stored(infos[n].shape, torch_dtype(infos[n].dtype), chunks[n]) for n in chunks}

    def read(self, copies: Sequence[Copy], progress: Progress | None = None) -> None:
        self._read_chunks(by_chunk(copies), progress)

    def place_of(self, key: str, chunk: Box) -> Hashable:
        return self._catalog.place_of(key, chunk)

    def writers(self, keys: Iterable[str]) -> Counter[str]:
        return self._catalog.writers(keys)

    def generation_settings(self, key: str) -> str | None:
        return settings_for(key, self.config_files())


def by_chunk(copies: Iterable[Copy]) -> ChunkReads:
    found: dict[tuple[str, Box], Any] = {}
    for key, chunk, box, target in copies:
        found.setdefault((key, chunk), []).append((box, target))
    return found
