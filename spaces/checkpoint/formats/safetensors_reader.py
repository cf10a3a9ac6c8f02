"""The tensors in a safetensors or DCP checkpoint, for `serve` and `diff`."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from spaces.checkpoint.formats import dcp_metadata
from spaces.checkpoint.formats.dcp_reader import Checkpoint, Stored
from spaces_core.boxes import Box
from spaces_core.errors import CheckpointError
from spaces_core.system.tensors import allocate
from spaces_core.wording import some

_SHARD = re.compile(r"(.*)-\d+-of-(\d+)\.safetensors")


class Files(NamedTuple):
    path: Path
    tensors: dict[str, Stored]
    # Gives one of a tensor's chunks, in memory that no later change to the files can reach.
    read_chunk: Callable[[str, Box], torch.Tensor]

    def read(self, name: str) -> torch.Tensor:
        shape, dtype, chunks = self.tensors[name]
        if chunks == [Box.whole(shape)]:
            return self.read_chunk(name, chunks[0])
        if sum(chunk.volume for chunk in chunks) != Box.whole(shape).volume:
            raise dcp_metadata.damaged(
                self.path, f"its chunks do not add up to {name!r} {list(shape)}"
            )
        tensor = allocate(shape, dtype)
        for chunk in chunks:
            place = tuple(slice(at, at + n) for at, n in zip(chunk.offset, chunk.length))
            tensor[place] = self.read_chunk(name, chunk)
        return tensor


def open_files(path: Path) -> Files:
    """Takes a folder, a safetensors file or an index. A missing or short file raises here."""
    if not path.exists():
        raise CheckpointError(f"{path} does not exist. Give a checkpoint's folder or file.")
    if (path / dcp_metadata.NAME).is_file():
        checkpoint = Checkpoint(path)
        checkpoint.check_files()
        return Files(path, checkpoint.tensors, checkpoint.read_chunk)
    mapped: dict[str, torch.Tensor] = {}
    for file, names in _safetensors_files(path).items():
        found = _map(file, names)
        if twice := sorted(found.keys() & mapped.keys()):
            raise CheckpointError(
                f"{some(twice)} is in {file} and in another file of its folder. Give one file."
            )
        mapped |= found
    tensors = {
        name: Stored(tuple(t.shape), t.dtype, [Box.whole(tuple(t.shape))] if t.numel() else [])
        for name, t in mapped.items()
    }
    return Files(
        path,
        tensors,
        lambda name, box: allocate(box.length, mapped[name].dtype).copy_(mapped[name]),
    )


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
            f"{path} holds no .safetensors file, and no {dcp_metadata.NAME} of a finished DCP save."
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
        raise dcp_metadata.damaged(path, f"it is not JSON ({error})") from None
    weights = listing.get("weight_map") if isinstance(listing, dict) else None
    if not isinstance(weights, dict) or not all(isinstance(v, str) for v in weights.values()):
        raise CheckpointError(
            f"{path} is no safetensors index: it has no weight_map of file names."
        )
    files: dict[Path, list[str]] = {}
    for name, file in weights.items():
        files.setdefault(path.parent / file, []).append(name)
    return dict(files)


def _map(file: Path, names: list[str] | None) -> dict[str, torch.Tensor]:
    """The tensors are views of the mapped file, so none is read yet."""
    try:
        # safetensors reports every failure to open as a missing file.
        with file.open("rb") as stream:
            start = stream.read(40)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise CheckpointError(f"{file} cannot be read: {cause}. Copy the whole folder.") from None
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{file} is a Git LFS pointer, not the weights. Run 'git lfs pull'.")
    try:
        with safe_open(file, "pt") as contents:
            present = contents.keys()
            if missing := sorted(set(names or ()) - set(present)):
                raise dcp_metadata.damaged(
                    file, f"it lacks {some(missing)}, which the index puts in it"
                )
            return {name: contents.get_tensor(name) for name in names or present}
    except SafetensorError as error:
        raise CheckpointError(
            f"{file} is truncated, or is not a safetensors file ({error}). Copy it again."
        ) from None
