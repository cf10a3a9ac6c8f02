"""What a rank brings to `save(format="hf")` of a PEFT model: its adapters, or the merged model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import nn

from spaces.adapters import huggingface, lora
from spaces.adapters.leaves import PLAIN, localize
from spaces.adapters.merging import MergingReader
from spaces.adapters.peft import ADAPTER_CONFIG, Adapted, Mode, is_peft_model
from spaces.adapters.shards import LocalShards
from spaces.checkpoint.assignment import LocalTensorMeta
from spaces.checkpoint.state.local import LocalState, Wanted
from spaces.checkpoint.state.tree import Tree
from spaces_client.plan.views import View
from spaces_core.errors import LayoutError
from spaces_core.geometry.boxes import Box
from spaces_core.host.tensors import allocate, part_of

# Goes before the keys of the tensors from which merged ones are made. Those are never written.
_INPUT = "unmerged/"


def adapted_state(model: object, dtype: torch.dtype | None, mode: Mode | None) -> LocalState:
    if not isinstance(model, nn.Module):
        raise LayoutError(f"lora={mode!r} takes the model itself, with no dict around it.")
    adapted = Adapted(model)
    return MergedState(adapted, dtype) if mode == "merge" else AdapterState(adapted, dtype, mode)


class AdapterState(LocalState):
    """A key or a model's prefix that begins with a name and a slash belongs in that subfolder."""

    def __init__(self, model: Adapted, dtype: torch.dtype | None, mode: Mode | None) -> None:
        if mode is None and is_peft_model(model.root):
            folders = {"" if name == "default" else f"{name}/": name for name in model.configs}
        else:
            folders = {"": model.active()}
        if any("/" in folder[:-1] for folder in folders):
            raise LayoutError('An adapter with a slash in its name needs lora="adapter".')
        keys = {
            folder + key: own
            for folder, name in folders.items()
            for key, own in model.adapter_keys(name).items()
        }
        leaves = {key: model.leaves[own] for key, own in keys.items()}
        super().__init__(leaves, dtype=dtype)
        kept = model.kept_in_float32(dtype)
        self._in_float32 = {key for key, own in keys.items() if own in kept}
        self._kinds |= dict.fromkeys(self.keys_of_kind("exact"), "first")
        self._sharded = [key for key, leaf in leaves.items() if type(leaf) not in PLAIN]
        for folder, name in folders.items():
            self.models[folder] = {ADAPTER_CONFIG: model.adapter_config(name)}
        if isinstance(model.root, huggingface.model_class()):
            files = huggingface.config_files(model.root, dtype)
            self.models[""] |= {
                n: t for n, t in files.items() if n == huggingface.GENERATION_CONFIG
            }

    def metas(self, *, share: bool) -> dict[str, LocalTensorMeta]:
        """PEFT reads an adapter from a single file, so the first rank writes all of it."""
        metas = super().metas(share=share)
        return {key: meta._replace(from_first=True) for key, meta in metas.items()}

    def to_share(self) -> dict[str, LocalShards]:
        return {key: self.tensors[key] for key in self._sharded}


class MergedState(LocalState):
    """A key that an adapter changes has no tensor. Its writer computes one slab of it at a time."""

    def __init__(self, model: Adapted, dtype: torch.dtype | None) -> None:
        merges = self._merges = lora.merges_of(model)
        self._identities = {key: lora.identity(model, merge) for key, merge in merges.items()}
        twin = lora.as_merged(model.unloaded(trained=True), model, merges)
        super().__init__(twin, dtype=dtype, as_pretrained=True)
        metas = super().metas(share=False)
        self._order = list(metas)
        self._computed: dict[str, LocalTensorMeta] = {}
        inputs: dict[str, None] = {}
        for key, view in self._in_files.items():
            parts = [merges[part.info.name] for part in view.parts]
            if any(merge.updates for merge in parts):
                self._computed[key] = metas[key]
                inputs |= {own: None for merge in parts for own in (merge.base, *merge.factors)}
                del self.tensors[key], self._twins[key], self._kinds[key]
                self.split_ties.pop(key, None)
        for own in inputs:
            key = _INPUT + own
            self.tensors[key] = localize(model.leaves[own], repr(own))
            self._twins[key], self._kinds[key] = key, "close"
            self._uncast.add(key)
        self._sharded = [_INPUT + own for own in inputs if type(model.leaves[own]) not in PLAIN]
        self._shapes = {own: self.tensors[_INPUT + own].shape for own in inputs}
        self._reader: MergingReader | None = None

    def _rename_for_files(self, tree: Tree) -> Mapping[str, View]:
        """Weights that share their base stay tied only if they also share their updates."""
        first: dict[object, str] = {}
        for key in self._twins:
            self._twins[key] = first.setdefault(self._identities.get(key, key), key)
        self._in_files = super()._rename_for_files(tree)
        return self._in_files

    def metas(self, *, share: bool) -> dict[str, LocalTensorMeta]:
        metas = super().metas(share=share) | self._computed
        return {key: metas[key] for key in self._order}

    def to_share(self) -> dict[str, LocalShards]:
        return super().to_share() | {key: self.tensors[key] for key in self._sharded}

    def complete(self, wanted: Wanted, fetch: Callable[[Wanted], None]) -> None:
        super().complete(wanted, fetch)
        if self._reader is None:
            read = partial(_read, self.tensors, fetch)
            self._reader = MergingReader(self._merges, self._shapes, read)
        views = [
            (self._in_files[k].crop(box), out) for k, box, out in wanted if k in self._computed
        ]
        self._reader.fill_views(views)


def _read(
    tensors: dict[str, LocalShards],
    fetch: Callable[[Wanted], None],
    wanted: Sequence[tuple[str, Box]],
) -> list[torch.Tensor]:
    """Boxes of the unmerged model. One that this rank holds in one piece is not copied."""
    found, absent = [], []
    for own, box in wanted:
        _, dtype, pieces = tensors[_INPUT + own]
        parts = [
            part_of(tensor, held, box) for held, tensor in pieces if held.intersect(box) == box
        ]
        found.append(parts[0] if parts else allocate(box.length, dtype))
        if not parts:
            absent.append((_INPUT + own, box, found[-1]))
    if absent:
        fetch(absent)
    return found
