"""Reads a safetensors file, or the files that an index or a folder lists."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NoReturn

import torch

from spaces.adapters.huggingface import CONFIG, GENERATION_CONFIG
from spaces.sources.catalog import CheckpointCatalog
from spaces.sources.checkpoint import CheckpointSource, ChunkReads
from spaces.sources.folder import read_small, weight_files
from spaces.sources.ranges import Extent, RangeReader
from spaces.sources.safetensors import header as safetensors_header
from spaces.sources.safetensors.header import LENGTH_BYTES, MAX_HEADER_BYTES
from spaces.sources.source import ConfigFiles
from spaces.storage.base import DamageError, Location, damaged
from spaces_client.client import Progress
from spaces_core.documents import parse_json
from spaces_core.errors import CheckpointError, LimitError
from spaces_core.host.tensors import torch_dtype
from spaces_core.limits import MAX_INDEX_BYTES, MAX_TENSORS, check_amount
from spaces_core.manifest import TensorInfo
from spaces_core.wording import abbreviate

_LFS = b"version https://git-lfs"
# How a zip archive and a pickle begin, which are the two forms that torch.save writes.
_TORCH_SAVE = (b"PK\x03\x04", b"\x80\x02")
_ADAPTER_CONFIG = "adapter_config.json"


class SafetensorsReader(CheckpointSource):
    """The files are read, and not mapped, as truncating a mapped file would kill this process."""

    is_pretrained = True

    def _open(self) -> CheckpointCatalog:
        catalog = CheckpointCatalog(str(self.path))
        self._extents: dict[str, Extent] = {}
        names = self.path.names()
        self._folder = self.path if names else self.path.parent
        listed = weight_files(self.path, names)
        sizes = {file: self._files.add(file) for file in listed}
        starts = self._read_starts({file: min(size, len(_LFS)) for file, size in sizes.items()})
        lengths = {file: _header_end(file, starts[file], size) for file, size in sizes.items()}
        check_amount(sum(lengths.values()), MAX_INDEX_BYTES, str(self), "bytes of headers")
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
        files = self._texts(GENERATION_CONFIG, _ADAPTER_CONFIG)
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
            found = safetensors_header.decode(head[LENGTH_BYTES:], size - len(head), str(file))
        except LimitError:
            raise
        except ValueError as error:
            raise _not_safetensors(file, error) from None
        if missing := sorted(set(names or ()) - found.keys()):
            raise damaged(file, f"it lacks {abbreviate(missing)}, which the index puts in it")
        if twice := sorted(catalog.infos.keys() & (names or found)):
            raise CheckpointError(
                f"{abbreviate(twice)} is in {file} and in another file of its folder. Give one "
                "file."
            )
        check_amount(len(catalog.infos) + len(found), MAX_TENSORS, str(self), "tensors")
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
    if end > min(size, MAX_HEADER_BYTES):
        if start.startswith(_TORCH_SAVE):
            raise CheckpointError(
                f"{file} looks like a file of torch.save, and not a safetensors file or a DCP "
                "folder. Read it with torch.load."
            )
        raise _not_safetensors(file, "it does not start with the length of a header")
    return end
