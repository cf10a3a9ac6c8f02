"""Reads a safetensors file, or the files that an index or a folder lists."""

from __future__ import annotations

import fnmatch
import json
import re
from typing import NoReturn

import torch

from spaces.adapters.huggingface import GENERATION_CONFIG
from spaces.sources.catalog import CheckpointCatalog
from spaces.sources.checkpoint import CheckpointSource, ChunkReads
from spaces.sources.dcp.metadata import NAME
from spaces.sources.ranges import Extent, RangeReader
from spaces.sources.safetensors import header as safetensors_header
from spaces.sources.safetensors.header import BUCKET_SHARD, LENGTH_BYTES, SAFETENSORS_INDEX
from spaces.sources.source import ConfigFiles
from spaces.storage.base import Location, damaged, unreadable
from spaces_client.client import Progress
from spaces_core.errors import CheckpointError
from spaces_core.host.tensors import torch_dtype
from spaces_core.manifest import TensorInfo
from spaces_core.wording import abbreviate

_LFS = b"version https://git-lfs"
# How a zip archive and a pickle begin, which are the two forms that torch.save writes.
_TORCH_SAVE = (b"PK\x03\x04", b"\x80\x02")
# The safetensors library's limit.
_MAX_HEADER_BYTES = 100_000_000
_SHARD = re.compile(r"(.*)-\d+-of-(\d+)\.safetensors")

# Each file, with the names that an index expects in it.
_Listed = dict[Location, list[str] | None]


class SafetensorsReader(CheckpointSource):
    """The files are read, and not mapped, as truncating a mapped file would kill this process."""

    is_pretrained = True

    def _open(self) -> CheckpointCatalog:
        catalog = CheckpointCatalog(str(self.path))
        self._extents: dict[str, Extent] = {}
        listed = _safetensors_files(self.path)
        sizes = {file: self._files.add(file) for file in listed}
        starts = self._read_starts({file: min(size, len(_LFS)) for file, size in sizes.items()})
        lengths = {file: _header_end(file, starts[file], size) for file, size in sizes.items()}
        for file, head in self._read_starts(lengths).items():
            self._list(catalog, file, head, sizes[file], listed[file])
        return catalog

    def _read_chunks(self, reads: ChunkReads, progress: Progress | None) -> None:
        ranges = RangeReader(self._files)
        for (key, chunk), pieces in reads.items():
            dtype = torch_dtype(self._catalog.infos[key].dtype)
            ranges.add_chunk(key, self._extents[key], chunk, dtype, pieces)
        self._run(ranges, progress)

    def decode(self, name: str, data: torch.Tensor) -> NoReturn:
        raise CheckpointError(f"{self} holds only tensors, so {name!r} is not a plain value.")

    def verify(self, progress: Progress | None = None) -> bool:
        ranges = RangeReader(self._files)
        for key, extent in self._extents.items():
            ranges.add_bytes(key, extent, None)
        self._run(ranges, progress)
        return False

    def config_files(self) -> ConfigFiles:
        folder = self.path if self.path.names() else self.path.parent
        file = folder / GENERATION_CONFIG
        try:
            return {"": {file.name: file.read_bytes().decode("utf-8-sig", errors="replace")}}
        except FileNotFoundError:
            return {}
        except OSError as error:
            raise unreadable(file, error) from None

    def _read_starts(self, counts: dict[Location, int]) -> dict[Location, bytes]:
        found, ranges = {file: bytearray(n) for file, n in counts.items()}, RangeReader(self._files)
        for file, data in found.items():
            ranges.add_bytes("its header", Extent(file, 0, len(data)), memoryview(data))
        self._run(ranges)
        return {file: bytes(data) for file, data in found.items()}

    def _list(
        self,
        catalog: CheckpointCatalog,
        file: Location,
        head: bytes,
        size: int,
        names: list[str] | None,
    ) -> None:
        try:
            found = safetensors_header.decode(head[LENGTH_BYTES:], size - len(head))
        except ValueError as error:
            raise _not_safetensors(file, error) from None
        if missing := sorted(set(names or ()) - found.keys()):
            raise damaged(file, f"it lacks {abbreviate(missing)}, which the index puts in it")
        if twice := sorted(catalog.infos.keys() & (names or found)):
            raise CheckpointError(
                f"{abbreviate(twice)} is in {file} and in another file of its folder. Give one "
                "file."
            )
        for name in names or sorted(found):
            start, stop, shape, dtype = found[name]
            catalog.add(TensorInfo(name, shape, dtype))
            self._extents[name] = Extent(file, len(head) + start, stop - start)


def _not_safetensors(file: Location, cause: object) -> CheckpointError:
    return CheckpointError(
        f"{file} is truncated, or is not a safetensors file ({cause}). Copy it again."
    )


def _header_end(file: Location, start: bytes, size: int) -> int:
    if start == _LFS:
        raise CheckpointError(f"{file} is a Git LFS pointer, not the weights. Run 'git lfs pull'.")
    end = LENGTH_BYTES + int.from_bytes(start[:LENGTH_BYTES], "little")
    if end > min(size, _MAX_HEADER_BYTES):
        if start.startswith(_TORCH_SAVE):
            raise CheckpointError(
                f"{file} looks like a file of torch.save, and not a safetensors file or a DCP "
                "folder. Read it with torch.load."
            )
        raise _not_safetensors(file, "it does not start with the length of a header")
    return end


def _safetensors_files(path: Location) -> _Listed:
    names = path.names()
    if not names and _is_file(path):
        return _read_index(path) if path.name.lower().endswith(".json") else {path: None}
    # Copies made on macOS bring a hidden ._ file along for each real one.
    names = sorted(name for name in names if not name.startswith("."))
    # from_pretrained looks for the weights in this order too.
    for pattern in ("model.safetensors", SAFETENSORS_INDEX, "*.safetensors.index.json"):
        found = fnmatch.filter(names, pattern)
        if len(found) == 1:
            file = path / found[0]
            return _read_index(file) if pattern.endswith(".json") else {file: None}
    files = [n for n in fnmatch.filter(names, "*.safetensors") if not BUCKET_SHARD.fullmatch(n)]
    if not files:
        raise CheckpointError(
            f"{path} holds no checkpoint: it holds no .safetensors file, and a finished DCP save "
            f"would have {path / NAME}."
        )
    shards = [match.groups() for name in files if (match := _SHARD.fullmatch(name))]
    for stem, total in set(shards):
        present = shards.count((stem, total))
        if present < int(total):
            raise CheckpointError(
                f"{path} holds {present} of the {int(total)} files {stem}-*-of-{total}.safetensors."
                " Copy the whole folder."
            )
    return {path / name: None for name in files}


def _is_file(path: Location) -> bool:
    try:
        return path.size() >= 0
    except (IsADirectoryError, FileNotFoundError):
        return False


def _read_index(path: Location) -> _Listed:
    try:
        listing = json.loads(path.read_bytes())
    except OSError as error:
        raise unreadable(path, error) from None
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"it is not JSON ({error})") from None
    weights = listing.get("weight_map") if isinstance(listing, dict) else None
    if not isinstance(weights, dict) or not all(isinstance(v, str) for v in weights.values()):
        raise CheckpointError(
            f"{path} is no safetensors index: it has no weight_map of file names."
        )
    files: dict[Location, list[str]] = {}
    for name, file in weights.items():
        files.setdefault(path.parent / file, []).append(name)
    return dict(files)
