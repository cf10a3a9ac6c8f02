"""What a load does to a transformers model besides filling it: ties and generation settings."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from spaces.adapters import generation, huggingface, tying
from spaces.adapters.buffers import repair_buffers
from spaces.adapters.leaves import is_leaf, memory_key
from spaces.binding.mapping import Origin, names_in
from spaces.checkpoint.load.contents import Contents
from spaces.checkpoint.state.tree import Tree
from spaces.sources.paths import stem_of
from spaces.sources.source import settings_for
from spaces.storage.base import damaged
from spaces_client.plan.views import View
from spaces_core.errors import LayoutError


class ModelChanges:
    """Making one changes nothing. `apply` follows once the tensors have been filled."""

    def __init__(self, source: Contents, tree: Tree, origins: Mapping[str, Origin]) -> None:
        """`origins` has the source's key, or a view of its tensors, for the state's keys."""
        self._source, self._tree, self._origins = source, tree, origins
        # A new parameter for each key that is tied now, but was saved with values of its own.
        self.parted: dict[str, nn.Parameter] = {}
        # Tied keys that need not be read, as the source has the same values for the other key.
        self.repeated: set[str] = set()
        self._steps: list[Callable[[], None]] = []
        for path, root in tree.modules.items():
            for prefix, model in huggingface.models_in(root).items():
                stem = stem_of(path) + prefix
                for key, other in huggingface.ties(model).items():
                    self._plan_tie(root, model, stem, key, other)
                self._plan_generation(model, stem)

    def apply(self) -> None:
        for step in self._steps:
            step()
        for module in self._tree.modules.values():
            repair_buffers(module)

    def _view(self, key: str) -> View | None:
        origin = self._origins.get(key)
        is_tensor = isinstance(origin, View) or origin in self._source.tensors
        return self._source.view(origin) if origin and is_tensor else None

    def _plan_tie(self, root: nn.Module, model: Any, stem: str, key: str, other: str) -> None:
        """The config ties `key` to `other`. The source decides whether they end up as one."""
        source, entries = self._source, self._tree.entries
        view, other_view = self._view(stem + key), self._view(stem + other)
        if view is None or other_view is None or not {stem + key, stem + other} <= entries.keys():
            return
        weight, other_weight = entries[stem + key].value, entries[stem + other].value
        if not is_leaf(weight) or not is_leaf(other_weight) or view.shape != other_view.shape:
            return
        is_tied = memory_key(weight) == memory_key(other_weight)
        if is_tied == (source.catalog.identity(view) == source.catalog.identity(other_view)):
            return
        is_free = tying.can_replace(root, weight, other_weight)
        names = f"The config ties {stem + key!r} to {stem + other!r}"
        if not is_tied:
            if is_free and not tying.is_in_training(weight):
                self._steps.append(partial(tying.replace_weight, model, key, other_weight, other))
            elif is_free or model.training:
                raise LayoutError(
                    f"{names}, and {source} has them as one. Here they are apart, as after "
                    "to_empty(), and would be trained apart. Call model.tie_weights() before you "
                    "wrap the model or make its optimizer, or set tie_word_embeddings=False."
                )
        # Each rank compares its own part of sharded weights as it fills them.
        elif is_free and source.same_values(view, other_view):
            self.repeated.add(stem + key)
        elif is_free:
            if tying.is_in_training(weight):
                raise LayoutError(
                    f"{names}, but their values in {source} differ. Build the model with "
                    "tie_word_embeddings=False, or load before you wrap it or make its optimizer."
                )
            assert isinstance(weight, nn.Parameter)
            own = nn.Parameter(torch.empty_like(weight), weight.requires_grad)
            self.parted[stem + key] = own
            self._steps.append(partial(tying.replace_weight, model, key, own, None))

    def _plan_generation(self, model: Any, stem: str) -> None:
        if getattr(model, "generation_config", None) is None:
            return
        keys = [key for key in self._tree.entries if key.startswith(stem)]
        origins = [self._origins[key] for key in keys if key in self._origins]
        # A source that lends the model a few weights does not say how the model generates.
        if 2 * len(origins) <= len(keys):
            return
        text = settings_for(names_in(origins[0])[0], self._source.config_files)
        if text is None:
            return
        try:
            saved = dict(json.loads(text))
        except (ValueError, TypeError, RecursionError) as error:
            where = f"The {huggingface.GENERATION_CONFIG} of {self._source}"
            raise damaged(where, f"it is not a JSON object ({error})") from None
        settings = generation.merged_settings(model, saved)
        self._steps.append(partial(setattr, model, "generation_config", settings))
