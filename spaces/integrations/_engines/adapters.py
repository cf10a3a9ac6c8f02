"""Merges a trainer's adapter into an engine's weights, so that every request gets it.

Each update starts again from the untouched base model, so no rounding error adds up. The base comes
from the engine's own files where it can, and only the adapter then moves.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

import torch

import spaces
from spaces.adapters import huggingface
from spaces.adapters.conversions import windows, without_padding
from spaces.adapters.merging import MergeJob, fits, merge_one
from spaces.binding.pretrained import blank_views
from spaces.integrations._engines.base_files import check_base, open_files
from spaces.integrations._engines.feed import (
    Feed,
    Fetch,
    Views,
    in_order,
    looked_up,
    plain_feed,
    read_all,
    skeleton,
    start_of,
    whole,
)
from spaces.integrations._engines.heads import setting
from spaces.integrations._engines.model import Model, Slices, Spec
from spaces.integrations._engines.recipes import Recipe
from spaces_client.plan.views import View
from spaces_core.dtypes import dtype_name
from spaces_core.geometry.boxes import Box
from spaces_core.host.tensors import part_of, torch_dtype
from spaces_core.manifest import TensorInfo
from spaces_core.wording import abbreviate


def adapted_feed(views: Views, recipe: Recipe, model: Model, prefix: str) -> Feed:
    """It raises if the engine cannot take this adapter."""
    if recipe.unties and setting(model.config, "tie_word_embeddings"):
        raise spaces.LayoutError(
            "The adapter makes the head differ from the embedding, but the engine's config ties "
            "them. Start the engine with tie_word_embeddings=False, or adapt neither."
        )
    if recipe.has_base:
        return _WithBase(views, recipe, model, prefix)
    return _AdapterAlone(views, recipe, model)


class _Adapted(Feed):
    """Reads a box of the base, and applies the adapter to the windows of it that need that."""

    def __init__(self, views: Views, recipe: Recipe) -> None:
        self._recipe = recipe
        keys = {key for one in recipe.tensors.values() for u in one.updates for key in u.keys}
        keys |= {one.key for one in recipe.tensors.values() if one.key and one.is_trained}
        if missing := sorted(keys - views.keys()):
            raise spaces.TensorNotFoundError(
                f"The trainer's adapter also has {abbreviate(missing)}. Check `exclude`."
            )
        # What each update fetches whole.
        self._adapter = {key: views[key] for key in sorted(keys)}
        self._fetched: dict[str, torch.Tensor] = {}
        # Each tensor of the engine's checkpoint, as a view of the recipe's tensors.
        self._layouts: dict[str, View] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}

    def _set_layouts(self, layouts: Mapping[str, View], keys: Mapping[str, str]) -> None:
        """`keys` gives the recipe's key for each name that the views have behind them."""
        self._layouts, self._keys = dict(layouts), keys
        infos = {part.info for view in layouts.values() for part in view.parts}
        self._shapes = {keys[info.name]: info.shape for info in infos if info.name in keys}
        for key, shape in self._shapes.items():
            own, is_trained, _, updates = self._recipe.tensors[key]
            factors = [[self._adapter[factor].shape for factor in one.keys] for one in updates]
            is_fit = all(fits(one, shape, shapes) for one, shapes in zip(updates, factors))
            if not is_fit or (own and is_trained and self._adapter[own].shape != shape):
                raise spaces.LayoutError(
                    f"The adapter does not fit the engine's {key!r}, which is {list(shape)}. Check "
                    "that the engine serves the trainer's base model."
                )

    def check_heads(self, reader: spaces.Reader) -> None:
        """The recipe tells whether the adapter unties them."""

    def start(self, fetch: Fetch) -> None:
        self._fetched = dict(zip(self._adapter, fetch.all(list(self._adapter), keep=True)))

    def end(self) -> None:
        self._fetched = {}

    def fill(self, name: str, box: Slices, out: torch.Tensor, fetch: Fetch) -> None:
        self._fill_base(name, box, out, fetch)
        if name not in self._layouts:
            return
        for source, part, window in windows(self._layouts[name].subscript(box), out):
            key = self._keys.get(source)
            if key is None:
                continue
            own, is_trained, _, updates = self._recipe.tensors[key]
            if own and is_trained:
                window.copy_(part_of(self._fetched[own], Box.whole(self._shapes[key]), part))
            if updates:
                merge_one(MergeJob(window, window, part, self._shapes[key], updates, self._fetched))

    def _fill_base(self, name: str, box: Slices, out: torch.Tensor, fetch: Fetch) -> None:
        raise NotImplementedError


class _AdapterAlone(_Adapted):
    is_all_adapter = True

    def __init__(self, views: Views, recipe: Recipe, model: Model) -> None:
        super().__init__(views, recipe)
        try:
            self._files = open_files(model)
        except spaces.SpacesError as error:
            raise spaces.SettingError(
                f"The trainer publishes only an adapter, and the engine has no base model to merge "
                f"it into: {error} Start the engine from the base model's files, or publish the "
                "whole model."
            ) from None
        self.sources, self.copied = self._adapter, set()
        layouts = self._find_layouts(model)
        self._set_layouts(layouts, {key: key for key in recipe.tensors})
        if lost := sorted(recipe.tensors.keys() - self._shapes.keys() - self._tied):
            raise spaces.LayoutError(
                f"The adapter changes {abbreviate(lost)}, which the engine's files lack. Check "
                "that the engine serves the trainer's base model, or publish the whole model."
            )
        check_base(self._files, layouts, recipe, model)
        specs = {name: Spec(tuple(view.shape), view.dtype) for name, view in self._files.items()}
        for name, view in layouts.items():
            found = (recipe.tensors.get(part.info.name) for part in view.parts)
            if dtype := next((one.dtype for one in found if one), None):
                specs[name] = specs[name]._replace(dtype=torch_dtype(dtype))
        self.specs = in_order(specs)

    def _find_layouts(self, model: Model) -> dict[str, View]:
        """The files have the names of the model's state dict, or those of `save_pretrained`."""
        files, blank = self._files, skeleton(model.config, len(self._files))
        self._tied = set() if blank is None else set(huggingface.ties(blank))
        if blank is None or self._recipe.tensors.keys() - self._tied <= files.keys():
            infos = (TensorInfo(n, tuple(v.shape), dtype_name(v.dtype)) for n, v in files.items())
            return {info.name: View.whole(info) for info in infos}
        found = huggingface.to_files(blank, blank_views(blank), lambda *_: True)
        found = {name: without_padding(view) for name, view in found.items() if name in files}
        return {name: view for name, view in found.items() if view.shape == files[name].shape}

    def _fill_base(self, name: str, box: Slices, out: torch.Tensor, fetch: Fetch) -> None:
        self._files[name][box].local_copy(out, out.dtype)


class _WithBase(_Adapted):
    """The trainer has the base too. The engine's files stand in for it if they are equal to it.

    Otherwise an engine with LoRA keeps its share of the base in host memory, and any other engine
    fetches it in each update.
    """

    def __init__(self, views: Views, recipe: Recipe, model: Model, prefix: str) -> None:
        super().__init__(views, recipe)
        self._model = model
        own = {key: one.key for key, one in recipe.tensors.items() if one.key in views}
        self._plain = plain = plain_feed({key: views[str(own[key])] for key in own}, model)
        self.sources = {**plain.sources, **self._adapter}
        self.specs, self.copied = plain.specs, set()
        keys = {prefix + str(published): key for key, published in own.items()}
        layouts = looked_up(plain.sources)
        self._set_layouts(layouts, keys)
        # The tensors that have no trained part, apart from the adapter's updates.
        self._frozen = {
            name
            for name, view in self._layouts.items()
            if not any(recipe.tensors[keys[part.info.name]].is_trained for part in view.parts)
        }
        self._starts = {
            name: self.sources[name][start_of(whole(self.specs[name].shape))]
            for name in self._frozen
        }
        # The first elements of each tensor of the base that `_files` and `_kept` stand for.
        self._samples: dict[str, torch.Tensor] = {}
        self._files: Views = {}
        self._kept: dict[object, torch.Tensor] = {}

    def refresh(self, reader: spaces.Reader) -> None:
        """A base that has changed shows in its first elements, as after a merge or another load."""
        samples = read_all(reader, self._starts)
        if not self._is_known(samples):
            self._files, self._kept = {}, {}
            self._plain.check_heads(reader)
            with suppress(spaces.CheckpointError, spaces.DtypeError):
                self._files = self._equal_files(reader, samples)
            self._samples = samples

    def start(self, fetch: Fetch) -> None:
        """`refresh` has seen the newest version, which may not be this one."""
        if (self._files or self._model.has_lora) and not self._is_known(fetch.peek(self._starts)):
            self._files, self._kept, self._samples = {}, {}, {}
        super().start(fetch)

    def _is_known(self, samples: Mapping[str, torch.Tensor]) -> bool:
        known = self._samples
        return bool(known) and all(torch.equal(samples[name], known[name]) for name in samples)

    def _equal_files(self, reader: spaces.Reader, samples: Mapping[str, torch.Tensor]) -> Views:
        """The tensors of the engine's files that have the checksums of the trainer's."""
        files, equal = open_files(self._model), {}
        for name, sample in samples.items():
            view, (shape, dtype) = files.get(name), self.specs[name]
            if view is None or view.shape != shape:
                continue
            if torch.equal(view[start_of(whole(shape))].local_copy(dtype=dtype), sample):
                with suppress(spaces.WeightsDifferError):
                    reader.verify({name: view.local_copy(dtype=dtype)}, {name: self.sources[name]})
                    equal[name] = view
        return equal

    def _fill_base(self, name: str, box: Slices, out: torch.Tensor, fetch: Fetch) -> None:
        parts, key = self._layouts[name].parts, (name, repr(box))
        if all(self._recipe.tensors[self._keys[part.info.name]].is_trained for part in parts):
            return
        if name in self._files:
            self._files[name][box].local_copy(out, out.dtype)
        elif key in self._kept:
            out.copy_(self._kept[key])
        else:
            fetch(name, box, out)
            if self._model.has_lora and name in self._frozen:
                self._kept[key] = out.to("cpu", copy=True)
