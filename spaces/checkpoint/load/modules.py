"""What a load does to modules besides filling them: hooks, ties and generation settings."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from spaces.adapters import huggingface, pretrained
from spaces.adapters.leaves import Leaf, is_leaf, memory_key
from spaces.adapters.load_hooks import ModuleHooks
from spaces.adapters.modules import module_leaves
from spaces.binding.mapping import names_in
from spaces.checkpoint.load.naming import KeyMatch
from spaces.checkpoint.state.per_rank import OWN_BUFFERS
from spaces.checkpoint.state.tree import Tree
from spaces.sources.model_files import hand_companions
from spaces.sources.paths import Path, key_of, stem_of
from spaces.sources.source import settings_for
from spaces.storage.base import DamageError, damaged
from spaces_core.documents import parse_json
from spaces_core.errors import LayoutError


class HookedModules:
    """The modules of a state that have load hooks. Call `run` once their tensors have been read.

    A hook that runs before a module is loaded may change or refuse a value, and may look at the old
    one. So that module's tensors are read into copies, which `load_state_dict` then takes in.
    """

    def __init__(self, tree: Tree, paths: Iterable[Path]) -> None:
        self._tree = tree
        found = {path: ModuleHooks(tree.modules[path]) for path in paths}
        self._hooks = {path: hooks for path, hooks in found.items() if hooks.exist}
        # The ids of the tensors that a hook must see before they change.
        self._guarded: set[int] = set()
        # The copies of those tensors, by the id of each original, so that tied keys share one.
        self._copies: dict[int, torch.Tensor] = {}
        # Only FSDP1 can make a state dict of its flat shards, so those are filled in place, and get
        # their old values back for the hooks. Each module has pairs of a shard and its old values,
        # by the shard's address.
        self._old_shards: dict[Path, dict[int, tuple[torch.Tensor, torch.Tensor]]] = {}
        for path, hooks in self._hooks.items():
            shards = self._old_shards[path] = {}
            for name, leaf in module_leaves(tree.modules[path]).items():
                if not name.startswith(tuple(hooks.editors)):
                    continue
                if isinstance(leaf, torch.Tensor):
                    self._guarded.add(id(leaf))
                elif leaf.tensor.data_ptr() not in shards:
                    shard = leaf.tensor.detach()
                    shards[shard.data_ptr()] = shard, shard.clone()

    def target(self, leaf: Leaf) -> Leaf:
        """Where a leaf's saved values are to be read: into the leaf itself, or into a copy."""
        if id(leaf) not in self._guarded or not isinstance(leaf, torch.Tensor):
            return leaf
        if id(leaf) not in self._copies:
            self._copies[id(leaf)] = leaf.detach().clone()
        return self._copies[id(leaf)]

    def run(self) -> None:
        for path, hooks in self._hooks.items():
            staged = {
                name: self._copies[id(leaf)]
                for name, leaf in module_leaves(self._tree.modules[path]).items()
                if id(leaf) in self._copies
            }
            try:
                hooks.run(staged, self._old_shards[path].values())
            except RuntimeError as error:
                raise LayoutError(
                    f"The module at {key_of(path)!r} has load hooks, so it was loaded through its "
                    f"load_state_dict, which raised. The state is partly loaded. {error}"
                ) from error


class ModelChanges:
    """The ties and the generation settings of a state's transformers models.

    Making one leaves the models as they are. Call `apply` once the tensors have been filled.
    """

    def __init__(self, tree: Tree, saved: KeyMatch) -> None:
        self._tree, self._saved = tree, saved
        # A new parameter for each key that is tied now, but was saved with values of its own.
        self.parted: dict[str, nn.Parameter] = {}
        self._steps: list[Callable[[], None]] = []
        for path, root in tree.modules.items():
            for prefix, model in huggingface.models_in(root).items():
                stem = stem_of(path) + prefix
                for key, other in huggingface.ties(model).items():
                    self._plan_tie(root, model, stem, key, other)
                self._plan_settings(model, stem)

    def apply(self) -> None:
        for step in self._steps:
            step()
        for module in self._tree.modules.values():
            pretrained.repair_buffers(module)

    def _plan_tie(self, root: nn.Module, model: Any, stem: str, key: str, other: str) -> None:
        """The config ties `key` to `other`. The source decides whether they end up as one."""
        saved, source, entries = self._saved, self._saved.contents, self._tree.entries
        keys = stem + key, stem + other
        if not all(one in saved.tensors and one in entries for one in keys):
            return
        view, other_view = (source.view(saved.origins[one]) for one in keys)
        weight, other_weight = (entries[one].value for one in keys)
        if not is_leaf(weight) or not is_leaf(other_weight) or view.shape != other_view.shape:
            return
        is_tied = memory_key(weight) == memory_key(other_weight)
        if is_tied == (source.catalog.identity(view) == source.catalog.identity(other_view)):
            return
        is_free = pretrained.can_replace(root, weight, other_weight)
        names = f"The config ties {stem + key!r} to {stem + other!r}"
        if not is_tied:
            if is_free and not pretrained.is_in_training(weight):
                self._steps.append(
                    partial(pretrained.replace_weight, model, key, other_weight, other)
                )
            elif is_free or model.training:
                raise LayoutError(
                    f"{names}, and {source} has them as one. Here they are apart, as after "
                    "to_empty(), and would be trained apart. Call model.tie_weights() before you "
                    "wrap the model or make its optimizer, or set tie_word_embeddings=False."
                )
        # Each rank compares its own part of sharded weights as it fills them.
        elif is_free and source.same_values(view, other_view):
            saved.skipped.add(stem + key)
            saved.used.update(names_in(view))
        elif is_free:
            if pretrained.is_in_training(weight):
                raise LayoutError(
                    f"{names}, but their values in {source} differ. Build the model with "
                    "tie_word_embeddings=False, or load before you wrap it or make its optimizer."
                )
            assert isinstance(weight, nn.Parameter)
            own = nn.Parameter(torch.empty_like(weight), weight.requires_grad)
            self.parted[stem + key] = own
            self._steps.append(partial(pretrained.replace_weight, model, key, own, None))

    def _plan_settings(self, model: Any, stem: str) -> None:
        """The model takes over the source's tokenizer files and its generation settings."""
        # An adapter's keys, which a base model's files are not meant to have, do not count.
        not_meant = set[str]().union(*self._saved.initial.values())
        keys = [key for key in self._tree.entries if key.startswith(stem) and key not in not_meant]
        source = self._saved.contents
        origins = [self._saved.origins[key] for key in keys if key in self._saved.origins]
        # A source that lends the model a few weights does not say how the model generates.
        if 2 * len(origins) <= len(keys):
            return
        # The name of a rank's own copy of a buffer does not begin with the model's prefix.
        names = (name for origin in origins for name in names_in(origin))
        weight = next((name for name in names if not name.startswith(OWN_BUFFERS)), "")
        saved_model = source.source, source.config_files, weight
        self._steps.append(partial(hand_companions, model, *saved_model))
        text = settings_for(weight, source.config_files)
        if text is None or getattr(model, "generation_config", None) is None:
            return
        where = f"The {huggingface.GENERATION_CONFIG} of {source}"
        saved = parse_json(text, f"{where} is damaged: it", DamageError)
        if not isinstance(saved, dict):
            raise damaged(where, "it is not a JSON object")
        settings = pretrained.merged_settings(model, saved)
        self._steps.append(partial(setattr, model, "generation_config", settings))
