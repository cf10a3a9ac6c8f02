"""What one rank brings to a save, and the copy of it that an asynchronous save works from."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from operator import itemgetter
from typing import Any, Literal

import torch

from spaces.adapters import companions, huggingface, lora_record, precision
from spaces.adapters.conversions import held_of
from spaces.adapters.leaves import Leaf, is_elsewhere, is_leaf, localize, memory_key
from spaces.adapters.shards import LocalShards
from spaces.checkpoint.assignment import LocalTensorMeta
from spaces.checkpoint.state import overlap, replicas, stages, staleness, values
from spaces.checkpoint.state.containers import is_module_state_dict
from spaces.checkpoint.state.restoring import Entry
from spaces.checkpoint.state.tree import Tree
from spaces.checkpoint.state.views import SpaceViews, ViewsBySpace
from spaces.sources.paths import Path, is_inside, key_of, stem_of
from spaces_client.plan.views import View
from spaces_client.tensor import RemoteTensor
from spaces_core.device import devices
from spaces_core.device.copying import Pair, copy_all
from spaces_core.dtypes import VALUE, dtype_name
from spaces_core.errors import LayoutError
from spaces_core.geometry.boxes import Box, Shape
from spaces_core.host.buffers import Kinds
from spaces_core.host.tensors import torch_dtype
from spaces_core.host.values import unpack
from spaces_core.manifest import TensorInfo

# How alike the ranks' copies of a tensor have to be.
# "first": the lowest rank's copy stands for all, as it does under DDP.
# "own": each rank may have its own.
# "close": the copies are trained alike, but may drift apart by rounding.
# "exact": the copies must be the same.
Kind = Literal["first", "own", "close", "exact"]
# Gives a tensor of each kind, all in one buffer that is page-locked for the device.
Divide = Callable[[Kinds, torch.device], list[torch.Tensor]]
# Boxes of keys, each with the tensor that is to receive its values.
Wanted = Sequence[tuple[str, Box, torch.Tensor]]

# Each rank's batch norm estimates the same statistics from its own batches.
_STATISTICS = frozenset({"running_mean", "running_var", "num_batches_tracked"})
_box_of = itemgetter(0)


class _Twins:
    """Finds the keys that have the same memory and are saved alike, as tied weights are.

    Most tensors have an address of their own, and then nothing else about them is looked at.
    """

    def __init__(self) -> None:
        # The first tensor at each address, which becomes None once it is in `_by_memory`.
        self._by_address: dict[int, tuple[str, Leaf, torch.dtype] | None] = {}
        self._by_memory: dict[Hashable, str] = {}

    def first_key(self, key: str, leaf: Leaf, local: LocalShards, saved: torch.dtype) -> str:
        address, new = local.boxes[0][1].data_ptr() if local.boxes else 0, (key, leaf, saved)
        known = self._by_address.setdefault(address, new)
        if known is new:
            return key
        if known is not None:
            self._compare(*known)
            self._by_address[address] = None
        return self._compare(*new)

    def _compare(self, key: str, leaf: Leaf, saved: torch.dtype) -> str:
        return self._by_memory.setdefault((memory_key(leaf), saved), key)


class LocalState:
    """This rank's part of a state that is being saved.

    Each key of `paths` is a tensor in `tensors`, a view of a space in `sources`, a plain value in
    `values`, or else an empty mapping.
    """

    def __init__(
        self,
        state: Any,
        space: object = None,
        dtype: torch.dtype | None = None,
        as_pretrained: bool = False,
    ) -> None:
        tree = Tree(state, space)
        tree.refuse_split_models()
        tree.add_optimizers()
        self._tree: Tree | None = tree
        # What else has to let go of the copies' buffer when the save ends.
        self.on_release: list[Callable[[], None]] = []
        # The copies that an overlapped save has put off.
        self._late: overlap.LateCopies | None = None
        self.paths: dict[str, Path] = {}
        self.tensors: dict[str, LocalShards] = {}
        self.sources = ViewsBySpace()
        self.values: dict[str, Any] = {}
        # For each space, the version of what has been read from it.
        self.versions: dict[str, int] = {}
        self._copied_views: dict[str, LocalTensorMeta] = {}
        self._kinds: dict[str, Kind] = {}
        trained = _trained_paths(tree)
        # For each tensor's key, the first key that has the same memory and is saved alike.
        self._twins: dict[str, str] = {}
        self._dtype, self._uncast = dtype, set[str]()
        modules = {stem_of(path): module for path, module in tree.modules.items()}
        items = {key: entry.value for key, entry in tree.entries.items()} if dtype else {}
        self._in_float32 = precision.kept_keys(items, modules, dtype)
        twins = _Twins()
        for key, entry in tree.entries.items():
            path, value, owner = entry
            if is_elsewhere(value):
                continue
            self.paths[key] = path
            # A lone number is a counter or a rate, which must stay exact.
            is_number = owner == "user" and isinstance(value, torch.Tensor) and not value.ndim
            if owner == "optimizer" or is_number or is_inside(path, tree.other_optimizers):
                self._uncast.add(key)
            if isinstance(value, RemoteTensor):
                self.sources.add(key, value)
            elif is_leaf(value):
                self.tensors[key] = local = localize(value, repr(key))
                saved = self._saved_dtype(key, local.dtype)
                self._twins[key] = twins.first_key(key, value, local, saved)
                # Sharded optimizer state has the replicas of its parameter, which is compared.
                if owner != "optimizer" or (type(value) is torch.Tensor and local.shape):
                    self._kinds[key] = _kind_of(entry, tree, trained)
            elif not isinstance(value, Mapping):
                self.values[key] = value
        self.optimizers = list(map(key_of, tree.optimizers))
        # For the prefix of each transformers model, the text of its config files by their names.
        self.models: dict[str, dict[str, str]] = {}
        # The tokenizer of each of those models that has one.
        self.companions: dict[str, companions.Companions] = {}
        # In an export, the keys that are tied to a weight of another pipeline stage.
        self.split_ties: dict[str, tuple[str, bool]] = {}
        if as_pretrained:
            self._rename_for_files(tree)
        else:
            self._record_configs(modules)
        found = devices.devices_of(t for local in self.tensors.values() for _, t in local.boxes)
        devices.wait(devices.record(found, all_streams=True))
        # The device for which the save's host buffers are page-locked, or else the CPU.
        self.device = next(iter(found), devices.CPU)
        self.unchanged = staleness.unchanged_keys(tree)
        # The name under which this rank's own buffers are saved.
        self.rank_key = tree.rank_key if self.keys_of_kind("own") else ""

    @staticmethod
    def of_copy(
        paths: Mapping[str, Path],
        tensors: dict[str, LocalShards],
        aliases: Mapping[str, str],
        plain: dict[str, Any],
        models: Mapping[str, Mapping[str, str]],
    ) -> LocalState:
        """This rank's part of an earlier save, whose ranks have already settled their keys."""
        state = LocalState({})
        state.paths, state.values = dict(paths), plain
        state.tensors = {key: tensors[aliases.get(key, key)] for key in tensors}
        state._twins = {key: aliases.get(key, key) for key in tensors}
        state.models = {prefix: dict(files) for prefix, files in models.items()}
        return state

    def _record_configs(self, modules: Mapping[str, torch.nn.Module]) -> None:
        """Only an export needs the configs, so one that cannot be written must not stop a save."""
        for stem, module in modules.items():
            with suppress(Exception):
                for prefix, model in huggingface.models_in(module).items():
                    self._record_model(stem + prefix, model)
                if record := lora_record.record_of(module):
                    self.models.setdefault(stem, {})[lora_record.RECORD] = record

    def _record_model(self, prefix: str, model: Any) -> None:
        self.models[prefix] = huggingface.config_files(model, self._dtype)
        if found := companions.of(model):
            self.companions[prefix] = found

    def _rename_for_files(self, tree: Tree) -> Mapping[str, View]:
        """Give the tensors the keys and the shapes that `save_pretrained` would.

        Returns each new key's view of the model's own keys.
        """
        model = huggingface.pretrained(tree.modules[()]) if () in tree.modules else None
        if model is None:
            raise LayoutError(
                'format="hf" takes a transformers model itself, with no dict around it. For any '
                'other state, use format="safetensors".'
            )
        self._record_model("", model)
        held, twins = self.tensors, self._twins
        own = {
            key: View.whole(TensorInfo(key, shape, dtype_name(dtype)))
            for key, (shape, dtype, _) in held.items()
        }
        views = huggingface.to_files(model, own, lambda one, other: twins[one] == twins[other])
        self.split_ties = stages.split_ties(huggingface.ties(model), own, views)
        self.tensors = held_of(views, held)
        self.paths = {key: (key,) for key in (*views, *self.values)}
        self._twins = {key: key for key in views}
        self._in_float32 = _made_of(views, self._in_float32)
        buffers = _made_of(views, set(self.keys_of_kind("first", "own")))
        self._kinds = {key: "first" if key in buffers else "close" for key in views}
        return views

    def _saved_dtype(self, key: str, dtype: torch.dtype) -> torch.dtype:
        if self._dtype is None or key in self._uncast:
            return dtype
        return precision.narrowed(dtype, self._dtype, is_kept=key in self._in_float32)

    def metas(self, *, share: bool) -> dict[str, LocalTensorMeta]:
        """Describe each key to rank 0, in the order of the state.

        With `share`, keys that have the same memory are marked, so that it is written only once.
        """
        metas = self.sources.metas() | self._copied_views
        twins = {key: twin for key, twin in self._twins.items() if share and key != twin}
        twins |= {twin: twin for twin in twins.values()}
        from_first = set(self.keys_of_kind("first", "own"))
        for key, (shape, dtype, boxes) in self.tensors.items():
            if key not in metas:
                held = map(_box_of, boxes)
                metas[key] = _own_meta(shape, dtype, twins.get(key, ""), key in from_first, *held)
        for key, meta in metas.items():
            if self._dtype and meta.dtype != VALUE:
                dtype = self._saved_dtype(key, torch_dtype(meta.dtype))
                metas[key] = meta._replace(dtype=dtype_name(dtype))
        for key, value in self.values.items():
            metas.setdefault(key, LocalTensorMeta.of_value(values.identify(key, value)))
        return {key: metas[key] for key in self.paths if key in metas}

    def to_share(self) -> dict[str, LocalShards]:
        """What other ranks may fetch. A tensor that some rank has all of is never fetched."""
        return {
            key: local
            for key, local in self.tensors.items()
            if 0 < sum(box.volume for box, _ in local.boxes) < Box.whole(local.shape).volume
        }

    def complete(self, wanted: Wanted, fetch: Callable[[Wanted], None]) -> None:
        """Fill in the boxes that this rank writes but does not hold. `fetch` reads `to_share`."""
        shared = [one for one in wanted if one[0] in self.tensors]
        if shared:
            fetch(shared)

    def keys_of_kind(self, *wanted: Kind) -> list[str]:
        return [key for key, kind in self._kinds.items() if kind in wanted]

    def samples(self, keys: Iterable[str] | None = None) -> dict[str, replicas.Sample]:
        """By default, of all the keys whose replicas may drift."""
        keys = self.keys_of_kind("close") if keys is None else keys
        found = {key: replicas.sample(self.tensors[key]) for key in keys}
        return {key: sample for key, sample in found.items() if sample is not None}

    def detach(self, divide: Divide, world_size: int, *, overlapped: bool = False) -> None:
        """Replace everything with copies, so that the state may change from now on.

        If `overlapped`, what only an optimizer changes is left for `finish_copies`.
        """
        late = overlap.stepped_entries(self._tree) if overlapped and self._tree else {}
        self._tree = None
        self.values = {key: values.duplicate(key, value) for key, value in self.values.items()}
        originals = {key: local for key, local in self.tensors.items() if self._twins[key] == key}
        wanted: dict[str, tuple[Shape, torch.dtype, Sequence[tuple[Box, object]]]] = {
            key: (shape, self._saved_dtype(key, dtype), boxes)
            for key, (shape, dtype, boxes) in originals.items()
        }
        for source in self.sources.values():
            # What no saving rank holds has to be fetched now.
            whole = source.client.rank is None or len(source.client.directory.peers) > world_size
            for key, meta in source.metas().items():
                boxes = [Box.whole(meta.shape)] if whole and all(meta.shape) else meta.boxes
                self._copied_views[key] = meta._replace(boxes=boxes, place="own")
                if meta.dtype != VALUE:
                    saved = self._saved_dtype(key, torch_dtype(meta.dtype))
                    wanted[key] = meta.shape, saved, [(box, None) for box in boxes]
        kinds = [(box.length, dtype) for _, dtype, pieces in wanted.values() for box, _ in pieces]
        blanks = iter(divide(kinds, self.device))
        copies = {
            key: LocalShards(shape, dtype, [(box, next(blanks)) for box, _ in pieces])
            for key, (shape, dtype, pieces) in wanted.items()
        }

        def pairs(keys: Iterable[str]) -> Iterator[Pair]:
            for key in keys:
                for (_, blank), (_, held) in zip(copies[key].boxes, originals[key].boxes):
                    yield blank, held

        copy_all(pairs(key for key in originals if key not in late))
        if late:
            self._late = overlap.LateCopies(list(pairs(filter(late.get, originals))), late)
            self.on_release.append(self._late.drop)
            self._late.listen()
        for source in self.sources.values():
            self._copy_views(source, copies)
        self.tensors = copies | {key: copies[twin] for key, twin in self._twins.items()}
        self.sources, self.device = ViewsBySpace(), devices.CPU

    def finish_copies(self) -> None:
        """Make the copies that `detach` has put off. Call `check_copies` before trusting them."""
        if self._late is not None:
            self._late.copy()

    def check_copies(self) -> None:
        if self._late is not None:
            self._late.check()
            self._late.drop()

    def release(self) -> None:
        """Let go of the tensors, and of the buffer that their copies are in."""
        while self.on_release:
            self.on_release.pop()()
        self._tree = None
        self.tensors.clear()

    def _copy_views(self, source: SpaceViews, copies: Mapping[str, LocalShards]) -> None:
        """Fetch a space's views in one batch, which gives them one version.

        `copies` has the memory for the tensors. Plain values get theirs here.
        """
        pieces: list[tuple[str, Box, torch.Tensor]] = []
        for key in source.views:
            if key in copies:
                pieces += ((key, *piece) for piece in copies[key].boxes)
            else:
                pieces += ((key, b, source.blank(key, b)) for b in self._copied_views[key].boxes)
        if pieces:
            into = [blank for _, _, blank in pieces]
            self.versions[source.id] = source.fetch([(key, box) for key, box, _ in pieces], into)
        self.values |= {key: unpack(data, key) for key, _, data in pieces if key not in copies}


@lru_cache(1024)
def _own_meta(
    shape: Shape, dtype: torch.dtype, twin: str, from_first: bool, *held: Box
) -> LocalTensorMeta:
    """The record of a tensor that this rank holds. It is cached, as layers have equal records."""
    return LocalTensorMeta(shape, dtype_name(dtype), held, "", twin, "own", from_first)


def _made_of(views: Mapping[str, View], names: set[str]) -> set[str]:
    """The keys of the views that have a part of a tensor with one of these names."""
    if not names:
        return set()
    return {key for key, view in views.items() if any(p.info.name in names for p in view.parts)}


def _trained_paths(tree: Tree) -> set[Path]:
    """The paths of state dicts of modules and optimizers, where a weight is a plain tensor."""
    return tree.other_optimizers | {
        path
        for path, node, _ in tree.branches.values()
        if is_module_state_dict(node) or (isinstance(node, Mapping) and "param_groups" in node)
    }


def _kind_of(entry: Entry, tree: Tree, trained: set[Path]) -> Kind:
    path, value, owner = entry
    if type(value) is not torch.Tensor or owner == "optimizer":
        return "close"
    if path and str(path[-1]).rpartition(".")[2] in _STATISTICS:
        return "first"
    if owner == "module" or any(str(step).endswith("_extra_state") for step in path):
        return "first" if is_inside(path, tree.broadcasting) else "own"
    return "close" if value.is_floating_point() and is_inside(path, trained) else "exact"
