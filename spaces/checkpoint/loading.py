"""`load`: checks all of a state against a checkpoint, and only then fills it."""

from __future__ import annotations

import os
import pathlib
from bisect import bisect_left
from collections.abc import Mapping
from typing import Any

import torch

from spaces.adapters.leaves import Leaf, is_leaf, localize
from spaces.adapters.modules import contents
from spaces.adapters.optimizers import Described, Restoration
from spaces.checkpoint.formats import dcp_metadata
from spaces.checkpoint.formats.dcp_reader import DcpReader
from spaces.checkpoint.formats.reader import CheckpointReader
from spaces.checkpoint.formats.safetensors_reader import SafetensorsReader
from spaces.checkpoint.state.tree import Entry, Path, Tree, key_of, nest
from spaces_client.locate.coverage import tile
from spaces_client.read import targets
from spaces_client.tensor import RemoteTensor
from spaces_core.boxes import Box
from spaces_core.errors import (
    CheckpointError,
    DtypeError,
    IncompleteTensorError,
    LayoutError,
    SpacesError,
    TensorNotFoundError,
)
from spaces_core.system.tensors import allocate, copy_bits, part_of
from spaces_core.wording import some

# What can be wrong with a key. The first kind that occurs gives the error its class.
_PROBLEMS: dict[type[SpacesError], str] = {
    TensorNotFoundError: "Missing from the checkpoint",
    LayoutError: "Of another shape",
    DtypeError: "Of another dtype",
    IncompleteTensorError: "Saved with a hole",
}


def load(state: Any, path: str | os.PathLike[str]) -> None:
    """Fill a tree like the one that `save` takes, in place, from a DCP checkpoint.

    Each process reads its own part, under any layout, and waits for no other. An optimizer may be
    fresh. An empty dict takes all that was saved under its key, and other keys of the checkpoint
    are ignored. A missing key, another shape or another dtype raises before anything is changed.
    Plain values are unpickled, so load only checkpoints that you trust.
    """
    tree, plan = Tree(state), _LoadPlan(DcpReader(pathlib.Path(path)))
    loaded = {key: plan.add_entry(key, entry) for key, entry in tree.entries.items()}
    restorations = [plan.add_optimizer(tree, where) for where in tree.optimizers]
    plan.check()
    for module in tree.modules.values():
        contents(module).prepare_for_writes()
    plan.fill()
    for restoration in filter(None, restorations):
        restoration.finish()
    tree.restore(loaded)


def open_checkpoint(path: pathlib.Path) -> CheckpointReader:
    """Takes a folder of either format, a safetensors file or an index."""
    if not path.exists():
        raise CheckpointError(f"{path} does not exist. Give a checkpoint's folder or file.")
    return DcpReader(path) if (path / dcp_metadata.NAME).is_file() else SafetensorsReader(path)


class _LoadPlan:
    def __init__(self, checkpoint: CheckpointReader) -> None:
        self._checkpoint = checkpoint
        self._keys = sorted(checkpoint.paths)
        self._problems: dict[type[SpacesError], list[str]] = {}
        # For each chunk, the boxes that are needed of it, and where each goes.
        self._copies: dict[tuple[str, Box], list[tuple[Box, torch.Tensor]]] = {}

    def add_entry(self, key: str, entry: Entry) -> Any:
        """Gives what will be in the entry's place once the tensors are filled."""
        if isinstance(entry.value, RemoteTensor):
            raise LayoutError(
                f"{key!r} is a RemoteTensor, which can only be read. Load into the module or the "
                "tensor behind it, inside `with space.update():`."
            )
        if is_leaf(entry.value):
            self._add_tensor(key, entry.value)
            return entry.value
        if key in self._checkpoint.tensors or key in self._checkpoint.values:
            return self._new(key)
        # The saved value was a container that this one has not grown into yet.
        paths, depth = self._checkpoint.paths, len(entry.path)
        if inside := [k for k in self._under(key) if key_of(paths[k][:depth]) == key]:
            return nest((paths[k][depth:], self._new(k)) for k in inside if paths[k][depth:])
        if key in paths:
            return {}
        if not isinstance(entry.value, Mapping):
            self._note(TensorNotFoundError, repr(key))
        return entry.value

    def add_optimizer(self, tree: Tree, path: Path) -> Restoration | None:
        checkpoint, model, prefix = self._checkpoint, tree.model_of(path), f"{key_of(path)}."
        saved: dict[str, Any] = {}
        for key in self._under(prefix + "state") + self._under(prefix + "param_groups"):
            if key in checkpoint.tensors:
                saved[key.removeprefix(prefix)] = Described(*checkpoint.tensors[key][:2])
            elif key in checkpoint.values:
                saved[key.removeprefix(prefix)] = checkpoint.read_value(key)
        if not saved:
            self._note(TensorNotFoundError, repr(prefix + "param_groups"))
            return None
        try:
            restoration = Restoration(model, tree.optimizers[path], saved)
        except LayoutError as error:
            self._note(LayoutError, f"{key_of(path)!r} ({error})")
            return None
        for key, leaf in restoration.leaves.items():
            self._add_tensor(prefix + key, leaf)
        return restoration

    def check(self) -> None:
        if kinds := [kind for kind in _PROBLEMS if kind in self._problems]:
            found = " ".join(f"{_PROBLEMS[kind]}: {some(self._problems[kind])}." for kind in kinds)
            raise kinds[0](
                f"The state does not fit {self._checkpoint.path}, and was not changed. {found} "
                "Build the state as it was saved, or leave these keys out."
            )

    def fill(self) -> None:
        written: list[torch.Tensor] = []
        try:
            for key, chunk in self._checkpoint.in_file_order(self._copies):
                data = self._checkpoint.read_chunk(key, chunk)
                for box, target in self._copies[key, chunk]:
                    written.append(target)
                    copy_bits(target, part_of(data, chunk, box))
                del data
        except CheckpointError as error:
            if written:
                error.args = (f"{error} The state is partly loaded: load again before using it.",)
            raise
        finally:
            targets.mark_written(written)

    def _under(self, key: str) -> list[str]:
        """The keys inside a key, in the order in which they were saved."""
        if not key:
            return list(self._checkpoint.paths)
        low, high = (bisect_left(self._keys, key + end) for end in "./")
        inside = set(self._keys[low:high])
        return [one for one in self._checkpoint.paths if one in inside] if inside else []

    def _new(self, key: str) -> Any:
        if (stored := self._checkpoint.tensors.get(key)) is not None:
            self._add_tensor(key, tensor := allocate(stored.shape, stored.dtype))
            return tensor
        return self._checkpoint.read_value(key) if key in self._checkpoint.values else {}

    def _add_tensor(self, key: str, leaf: Leaf) -> None:
        local, stored = localize(leaf, repr(key)), self._checkpoint.tensors.get(key)
        if key in self._checkpoint.values:
            return self._note(LayoutError, f"{key!r} (saved as a plain value, not as a tensor)")
        if stored is None:
            return self._note(TensorNotFoundError, repr(key))
        if stored.shape != local.shape:
            shapes = f"saved as {list(stored.shape)}, here {list(local.shape)}"
            return self._note(LayoutError, f"{key!r} ({shapes})")
        if stored.dtype != local.dtype:
            return self._note(DtypeError, f"{key!r} (saved as {stored.dtype}, here {local.dtype})")
        for held, tensor in local.boxes:
            targets.check_writable(tensor, repr(key))
            found, holes = tile(held, stored.chunks)
            if holes:
                return self._note(IncompleteTensorError, f"{key!r} {holes[0]}")
            for box, chunk in found:
                self._copies.setdefault((key, chunk), []).append((box, part_of(tensor, held, box)))
        return None

    def _note(self, kind: type[SpacesError], text: str) -> None:
        self._problems.setdefault(kind, []).append(text)
