"""A file of safetensors or of `torch.save`, or the files that an index or a folder lists."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from spaces.sources.catalog import CheckpointCatalog
from spaces.sources.folder import STANDARD_NAMES, weight_files
from spaces.sources.formats import is_torch_save
from spaces.sources.ranges import Extent, Progress, RangeReader
from spaces.sources.safetensors import header as safetensors_header
from spaces.sources.safetensors.header import LENGTH_BYTES, MAX_HEADER_BYTES
from spaces.sources.stored.base import StoredCheckpoint
from spaces.storage.base import Location, damaged
from spaces_core.dtypes import VALUE
from spaces_core.errors import CheckpointError, LimitError
from spaces_core.geometry.boxes import Box
from spaces_core.limits import MAX_INDEX_BYTES, MAX_TENSORS, check_amount
from spaces_core.manifest import TensorInfo
from spaces_core.threads.collector import without_collector
from spaces_core.threads.workers import map_aside
from spaces_core.wording import abbreviate

if TYPE_CHECKING:
    from spaces.sources.torch_save.file import SavedFile

_LFS = b"version https://git-lfs"


class _Catalog(CheckpointCatalog):
    """It also knows which file has each name."""

    is_stock = False

    def __init__(self, where: str) -> None:
        super().__init__(where)
        self.extents: dict[str, Extent] = {}
        self.saved_files: dict[str, SavedFile] = {}

    def place_of(self, name: str, chunk: Box) -> Hashable:
        saved = self.saved_files.get(name)
        return (name, chunk) if saved is None else (saved, saved.contents.tensors[name])


class StoredFiles(StoredCheckpoint):
    """The files are read, and not mapped, as truncating a mapped file would kill this process."""

    _catalog: _Catalog

    def _open(self) -> _Catalog:
        catalog, names = _Catalog(str(self.path)), self.path.names()
        self._folder = self.path if names else self.path.parent
        listed = weight_files(self.path, names)
        sizes = {file: self._files.add(file) for file in listed}
        starts = self._read_starts({file: min(size, len(_LFS)) for file, size in sizes.items()})
        pickled = dict.fromkeys(file for file in listed if is_torch_save(starts[file]))
        # Any other file of torch.save has a state dict as it was in memory.
        self.is_pretrained = self.path not in pickled or self.path.name in STANDARD_NAMES

        ends = {f: _header_end(f, starts[f], sizes[f]) for f in listed if f not in pickled}
        check_amount(sum(ends.values()), MAX_INDEX_BYTES, str(self), "bytes of headers")
        for file, head in self._read_starts(ends).items():
            add = partial(_list_safetensors, catalog, file, head, sizes[file], listed[file])
            without_collector(add)

        pickle_sizes: list[int] = []

        def open_saved(file: Location) -> SavedFile:
            from spaces.sources.torch_save.file import SavedFile

            parse = partial(SavedFile, file, sizes[file], starts[file], self._read_extents)
            saved = without_collector(parse)
            pickle_sizes.append(saved.contents.nbytes)
            check_amount(sum(pickle_sizes), MAX_INDEX_BYTES, str(self), "bytes of pickles")
            return saved

        if pickled:
            opened = map_aside(open_saved, list(pickled), self.path.threads)
            catalog.paths = paths = {name: (name,) for name in catalog.infos}
            for file, saved in zip(pickled, opened):
                paths.update(_list_saved(catalog, file, saved, listed[file]))
        return catalog

    def verify(self, progress: Progress | None = None) -> bool:
        catalog, ranges = self._catalog, RangeReader(self._files)
        extents = list(catalog.extents.items())
        for saved in dict.fromkeys(catalog.saved_files.values()):
            extents += ((f"data/{key}", extent) for key, extent in saved.storages().items())
        for key, extent in extents:
            ranges.add_bytes(key, extent, None)
        self._run(ranges, progress)
        return bool(extents) and all(extent.crcs for _, extent in extents if extent.size)

    def _read_starts(self, counts: dict[Location, int]) -> dict[Location, bytes]:
        extents = [Extent(file, 0, count) for file, count in counts.items()]
        return dict(zip(counts, self._read_extents(extents)))

    def _read_extents(self, extents: Sequence[Extent]) -> list[bytes]:
        found, ranges = [bytearray(extent.size) for extent in extents], RangeReader(self._files)
        for extent, data in zip(extents, found):
            ranges.add_bytes("its header", extent, memoryview(data))
        self._run(ranges)
        return list(map(bytes, found))


def _list_safetensors(
    catalog: _Catalog, file: Location, head: bytes, size: int, names: list[str] | None
) -> None:
    try:
        found = safetensors_header.decode(head[LENGTH_BYTES:], size - len(head), str(file))
    except LimitError:
        raise
    except ValueError as error:
        raise _not_safetensors(file, str(error).rstrip(".")) from None
    _check_names(catalog, file, found.keys(), names)
    for name in names or sorted(found):
        start, stop, shape, dtype = found[name]
        catalog.add(TensorInfo(name, shape, dtype))
        catalog.extents[name] = Extent(file, len(head) + start, stop - start)


def _list_saved(
    catalog: _Catalog, file: Location, saved: SavedFile, names: list[str] | None
) -> dict[str, Any]:
    """Gives the places of the file's keys in its tree."""
    contents = saved.contents
    _check_names(catalog, file, contents.paths.keys(), names)
    for name in names or contents.paths:
        if name in contents.tensors:
            tensor = contents.tensors[name]
            catalog.add(TensorInfo(name, tensor.shape, tensor.dtype))
        elif name in contents.values:
            catalog.add(TensorInfo(name, (len(contents.values[name].pickled),), VALUE))
        catalog.saved_files[name] = saved
    return {name: contents.paths[name] for name in names or contents.paths}


def _check_names(
    catalog: _Catalog, file: Location, found: Collection[str], indexed: list[str] | None
) -> None:
    if missing := sorted(name[:200] for name in indexed or () if name not in found):
        raise damaged(file, f"it lacks {abbreviate(missing)}, which the index puts in it")
    if twice := sorted(name for name in indexed or found if name in catalog.infos):
        raise CheckpointError(
            f"{abbreviate(twice)} is in {file} and in another file of its folder. Give one file."
        )
    check_amount(len(catalog.infos) + len(indexed or found), MAX_TENSORS, str(catalog), "tensors")


def _not_safetensors(file: Location, cause: object) -> CheckpointError:
    return CheckpointError(
        f"{file} is truncated, or is not a safetensors file ({cause}). Copy it again."
    )


def _header_end(file: Location, start: bytes, size: int) -> int:
    if start == _LFS:
        raise CheckpointError(f"{file} is a Git LFS pointer, not the weights. Run 'git lfs pull'.")
    end = LENGTH_BYTES + int.from_bytes(start[:LENGTH_BYTES], "little")
    if end > size:
        raise _not_safetensors(file, "it starts neither with a header nor as torch.save does")
    check_amount(end, MAX_HEADER_BYTES, f"The header of {file}", "bytes")
    return end
