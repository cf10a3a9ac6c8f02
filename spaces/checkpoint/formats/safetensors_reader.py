"""Reads a safetensors file, or the files that an index or a folder lists."""

from __future__ import annotations

import json
import re
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from spaces.checkpoint.formats.dcp_metadata import NAME, damaged
from spaces.checkpoint.formats.open_files import replaced
from spaces.checkpoint.formats.reader import CheckpointReader, Stored
from spaces_core.boxes import Box
from spaces_core.errors import CheckpointError
from spaces_core.system.tensors import allocate
from spaces_core.wording import some

_LENGTH_BYTES = 8
_SHARD = re.compile(r"(.*)-\d+-of-(\d+)\.safetensors")


class SafetensorsReader(CheckpointReader):
    """It reads and does not map: a mapped file that another writer truncates kills the process."""

    def _open(self) -> None:
        # Each tensor's file, and its offset there.
        self._places: dict[str, tuple[Path, int]] = {}
        for file, names in _safetensors_files(self.path).items():
            found = self._list(file, names)
            if twice := sorted(found.keys() & self.tensors.keys()):
                raise CheckpointError(
                    f"{some(twice)} is in {file} and in another file of its folder. Give one file."
                )
            self.tensors |= found

    def read_chunk(self, key: str, chunk: Box) -> torch.Tensor:
        tensor, (file, offset) = allocate(chunk.length, self.tensors[key].dtype), self._places[key]
        self._read_into(tensor.view(-1).view(torch.uint8).numpy().data, file, offset)
        return tensor

    def _list(self, file: Path, names: list[str] | None) -> dict[str, Stored]:
        size = self._files.add(file)
        if (start := self._read(file, 0, min(size, 40))).startswith(b"version https://git-lfs"):
            raise CheckpointError(
                f"{file} is a Git LFS pointer, not the weights. Run 'git lfs pull'."
            )
        found = _describe(file, names)
        length = int.from_bytes(start[:_LENGTH_BYTES], "little")
        try:
            header = json.loads(self._read(file, _LENGTH_BYTES, min(size, length)))
            for name in found:
                self._places[name] = file, _LENGTH_BYTES + length + header[name]["data_offsets"][0]
        except (ValueError, KeyError):
            # The library has just accepted the header of the file that has this name now.
            raise replaced(file) from None
        return found

    def _read(self, file: Path, offset: int, count: int) -> bytearray:
        self._read_into(memoryview(data := bytearray(count)), file, offset)
        return data

    def _read_into(self, memory: memoryview, file: Path, offset: int) -> None:
        count = self._files.read_into(memory, file, offset)
        self._files.check_unchanged(file)
        if count < len(memory):
            raise replaced(file)


def _safetensors_files(path: Path) -> dict[Path, list[str] | None]:
    """Each file, with the names that an index expects in it."""
    if not path.is_dir():
        return _read_index(path) if path.suffix.lower() == ".json" else {path: None}
    # The order in which from_pretrained looks.
    for pattern in (
        "model.safetensors",
        "model.safetensors.index.json",
        "*.safetensors.index.json",
    ):
        if len(found := _visible(path, pattern)) == 1:
            return _safetensors_files(found[0]) if found[0].is_file() else {found[0]: None}
    if not (files := _visible(path, "*.safetensors")):
        raise CheckpointError(
            f"{path} holds no .safetensors file, and no {NAME} of a finished DCP save."
        )
    shards = [match.groups() for file in files if (match := _SHARD.fullmatch(file.name))]
    for stem, total in set(shards):
        if (present := shards.count((stem, total))) < int(total):
            raise CheckpointError(
                f"{path} holds {present} of the {int(total)} files {stem}-*-of-{total}.safetensors."
                " Copy the whole folder."
            )
    return dict.fromkeys(files)


def _visible(folder: Path, pattern: str) -> list[Path]:
    """Copies made on macOS bring a hidden ._ file along for each real one."""
    return sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))


def _read_index(path: Path) -> dict[Path, list[str] | None]:
    try:
        listing = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"it is not JSON ({error})") from None
    weights = listing.get("weight_map") if isinstance(listing, dict) else None
    if not isinstance(weights, dict) or not all(isinstance(v, str) for v in weights.values()):
        raise CheckpointError(
            f"{path} is no safetensors index: it has no weight_map of file names."
        )
    files: dict[Path, list[str]] = {}
    for name, file in weights.items():
        files.setdefault(path.parent / file, []).append(name)
    return dict(files)


def _describe(file: Path, names: list[str] | None) -> dict[str, Stored]:
    """The library checks the header. Its tensors are views of the mapped file, so none is read."""
    try:
        with safe_open(file, "pt") as contents:
            present = contents.keys()
            if missing := sorted(set(names or ()) - set(present)):
                raise damaged(file, f"it lacks {some(missing)}, which the index puts in it")
            tensors = {name: contents.get_tensor(name) for name in names or present}
    except SafetensorError as error:
        raise CheckpointError(
            f"{file} is truncated, or is not a safetensors file ({error}). Copy it again."
        ) from None
    except FileNotFoundError:
        raise replaced(file) from None
    return {
        name: Stored(shape, tensor.dtype, [Box.whole(shape)] if all(shape) else [])
        for name, tensor in tensors.items()
        for shape in [tuple(tensor.shape)]
    }
