"""`load`: checks all of a state against a checkpoint, and only then fills it."""

from __future__ import annotations

import os
import pathlib
from bisect import bisect_left
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch

from spaces.adapters.leaves import Leaf, is_leaf, localize
from spaces.adapters.modules import contents
from spaces.adapters.optimizers import Described, Restoration
from spaces.adapters.overlap import check_agree, overlapping, placement
from spaces.checkpoint.fitting import fit
from spaces.checkpoint.formats import dcp_metadata
from spaces.checkpoint.formats.dcp_reader import DcpReader
from spaces.checkpoint.formats.open_files import stamp_of
from spaces.checkpoint.formats.reader import CheckpointReader
from spaces.checkpoint.formats.safetensors_reader import SafetensorsReader
from spaces.checkpoint.state.tree import Entry, Loaded, Path, Tree, key_of, nest
from spaces_client.locate.coverage import tile
from spaces_client.read import targets
from spaces_client.tensor import RemoteTensor
from spaces_core.arguments import local_path
from spaces_core.boxes import Box
from spaces_core.errors import (
    CheckpointError,
    DtypeError,
    IncompleteTensorError,
    LayoutError,
    SpacesError,
    TensorNotFoundError,
)
from spaces_core.faults import fault_point
from spaces_core.system import devices
from spaces_core.system.copy_threads import Pipeline
from spaces_core.system.copying import queue_copies
from spaces_core.system.tensors import allocate, part_of
from spaces_core.wording import some, warn

Result = TypeVar("Result")

# What can be wrong with a key. The first kind that occurs gives the error its class.
_PROBLEMS: dict[type[SpacesError], str] = {
    TensorNotFoundError: "Missing from the checkpoint",
    LayoutError: "Of another shape",
    DtypeError: "Of another dtype",
    IncompleteTensorError: "Saved with a hole",
}
# A load keeps its files open, so a save rarely makes it start over.
_ATTEMPTS = 20


def load(state: Any, path: str | os.PathLike[str]) -> None:
    """Fill a tree like the one that `save` takes, in place, from a DCP checkpoint.

    Each process reads its own part, under any layout, and waits for no other. An optimizer may be
    fresh. An empty dict, or an object with `load_state_dict`, takes all that was saved under its
    key. A missing key, another shape, another dtype, or different values for tied tensors raise
    before anything is changed. Plain values are unpickled, so load only checkpoints that you trust.
    """
    folder, tree = local_path(path), Tree(state)
    written: list[torch.Tensor] = []

    def attempt() -> _LoadPlan:
        checkpoint = DcpReader(folder)
        try:
            plan = _LoadPlan(checkpoint, tree)
            plan.fill(written)
            # Also here, for an interrupt that lands on the call below.
            checkpoint.close()
        finally:
            checkpoint.close()
        return plan

    try:
        plan = _despite_saves(folder, attempt)
    except SpacesError as error:
        if written:
            error.args = (f"{error} The state is partly loaded: load again before using it.",)
        raise
    finally:
        targets.mark_written(written)
    plan.finish()


def open_checkpoint(path: pathlib.Path) -> CheckpointReader:
    """Takes a folder of either format, a safetensors file or an index."""
    if not path.exists():
        raise CheckpointError(f"{path} does not exist. Give a checkpoint's folder or file.")
    kind = DcpReader if (path / dcp_metadata.NAME).is_file() else SafetensorsReader
    return _despite_saves(path, lambda: kind(path))


def _despite_saves(path: pathlib.Path, attempt: Callable[[], Result]) -> Result:
    """Start over if the attempt fails because a save has replaced the checkpoint."""
    for _ in range(_ATTEMPTS - 1):
        stamp = stamp_of(path)
        try:
            return attempt()
        except CheckpointError:
            if stamp_of(path) == stamp:
                raise
    return attempt()


class _Copy(NamedTuple):
    key: str
    chunk: Box
    # The part of the chunk that goes into the target.
    box: Box
    target: torch.Tensor


class _LoadPlan:
    """Making one checks the state against the checkpoint, and changes nothing."""

    def __init__(self, checkpoint: DcpReader, tree: Tree) -> None:
        self._checkpoint, self._tree, paths = checkpoint, tree, checkpoint.paths
        self._keys, self._order = sorted(paths), {key: at for at, key in enumerate(paths)}
        self._problems: dict[type[SpacesError], list[str]] = {}
        self._copies: list[_Copy] = []
        # The first key of each tensor of one number, by its id.
        self._numbers: dict[int, str] = {}
        # Such a tensor under two keys that were saved apart, and the second key's saved value.
        self._parted: dict[tuple[str, str], tuple[torch.Tensor, torch.Tensor]] = {}
        found = fit(tree, checkpoint)
        self._left_out, self._unsaved = found.left_out, list[str]()
        entries = (item for item in tree.entries.items() if not found.drops(item[1].path))
        self._loaded = Loaded(
            {key: self._add_entry(key, entry) for key, entry in entries},
            {at: self._new(key_of(at)) for at in found.replaced},
            found.lengths,
            {
                at: {inside: self._new(key) for inside, key in keys.items()}
                for at, keys in found.added.items()
            },
        )
        optimizers = (at for at in tree.optimizers if not found.drops(at))
        self._restorations = [self._add_optimizer(at) for at in optimizers]
        self._check()
        self._check_overlaps()

    def fill(self, written: list[torch.Tensor]) -> None:
        fault_point("load.fill")
        for module in self._tree.modules.values():
            contents(module).prepare_for_writes()
        by_chunk: dict[tuple[str, Box], list[_Copy]] = {}
        for copy in self._copies:
            by_chunk.setdefault((copy.key, copy.chunk), []).append(copy)
        devices.wait(devices.record(devices.devices_of(copy.target for copy in self._copies)))
        # A device takes one chunk while the next is read.
        pipeline = Pipeline(depth=1)

        def read_all() -> None:
            for key, chunk in self._checkpoint.in_file_order(by_chunk):
                data, copies = self._checkpoint.read_chunk(key, chunk), by_chunk[key, chunk]
                written.extend(copy.target for copy in copies)
                queue_copies([(c.target, part_of(data, chunk, c.box)) for c in copies], pipeline)
                del data

        pipeline.run(read_all)

    def finish(self) -> None:
        for restoration in filter(None, self._restorations):
            restoration.finish()
        self._tree.restore(self._loaded)
        for (first, second), (leaf, value) in self._parted.items():
            if torch.equal(leaf.cpu(), value):
                warn(
                    f"{first!r} and {second!r} were saved with different values, but their object "
                    f"keeps them in one tensor. Both now have the value of {second!r}."
                )
        if self._unsaved:
            warn(
                f"{self._checkpoint.path} has no value for {some(self._unsaved)}, so the optimizer "
                "keeps its own. The saved one was of another class, or of an older version of it."
            )
        if self._left_out:
            warn(
                f"{self._checkpoint.path} also holds {some(list(map(repr, self._left_out)))}, for "
                "which the state has no place, so that was not loaded. Unless it is another "
                "pipeline stage's, build the state as it was saved."
            )

    def _add_entry(self, key: str, entry: Entry) -> Any:
        """Gives what will be in the entry's place once the tensors are filled."""
        if isinstance(entry.value, RemoteTensor):
            raise LayoutError(
                f"{key!r} is a RemoteTensor, which can only be read. Load into the module or the "
                "tensor behind it, inside `with space.update():`."
            )
        if is_leaf(entry.value):
            leaf = self._own_number(key, entry)
            self._add_tensor(key, leaf)
            return leaf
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

    def _own_number(self, key: str, entry: Entry) -> Any:
        """An object's fresh numbers may be one tensor until they differ, as a scheduler's are."""
        leaf, checkpoint = entry.value, self._checkpoint
        is_open = (branch := self._tree.branches.get(entry.path[:-1])) and branch.is_open
        if not is_open or type(leaf) is not torch.Tensor or leaf.numel() != 1:
            return leaf
        keys = self._numbers.setdefault(id(leaf), key), key
        if keys[0] == key or not set(keys) <= checkpoint.tensors.keys():
            return leaf
        one, other = map(checkpoint.read_tensor, keys)
        if torch.equal(one, other):
            return leaf
        self._parted[keys] = leaf, other
        return leaf.clone()

    def _add_optimizer(self, path: Path) -> Restoration | None:
        checkpoint, tree = self._checkpoint, self._tree
        model, prefix = tree.model_of(path), f"{key_of(path)}."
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
        self._left_out += (prefix + key for key in restoration.unused)
        self._unsaved += (repr(prefix + key) for key in sorted(restoration.unsaved))
        for key, leaf in restoration.leaves.items():
            self._add_tensor(prefix + key, leaf)
        return restoration

    def _check(self) -> None:
        if kinds := [kind for kind in _PROBLEMS if kind in self._problems]:
            found = " ".join(f"{_PROBLEMS[kind]}: {some(self._problems[kind])}." for kind in kinds)
            raise kinds[0](
                f"The state does not fit {self._checkpoint.path}, and was not changed. {found} "
                "Build the state as it was saved, or leave these keys out."
            )

    def _check_overlaps(self) -> None:
        """Tensors that were tied when they were saved, and are tied now, need no comparison."""
        checkpoint = self._checkpoint
        self._copies = list(
            {
                (checkpoint.place_of(copy.key, copy.chunk), copy.box, placement(copy.target)): copy
                for copy in self._copies
            }.values()
        )
        for group in overlapping([copy.target for copy in self._copies]):
            keys, chunks, boxes, tensors = zip(*(self._copies[index] for index in group))
            values = map(part_of, map(checkpoint.read_chunk, keys, chunks), chunks, boxes)
            check_agree(keys, tensors, list(values))

    def _under(self, key: str) -> list[str]:
        """The keys inside a key, in the order in which they were saved."""
        if not key:
            return list(self._checkpoint.paths)
        low, high = (bisect_left(self._keys, key + end) for end in "./")
        return sorted(self._keys[low:high], key=self._order.__getitem__)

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
            self._copies += (_Copy(key, c, box, part_of(tensor, held, box)) for box, c in found)
        return None

    def _note(self, kind: type[SpacesError], text: str) -> None:
        self._problems.setdefault(kind, []).append(text)
