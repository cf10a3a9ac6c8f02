"""Publishes the config and the tokenizer of each published transformers model, for `spaces export`.

Each file is a frozen piece under a name that no listing shows, so no pull or save meets it. So is
the recipe by which an inference engine merges a PEFT model's adapter.
"""

from __future__ import annotations

import copy
import hashlib
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from spaces.adapters import companions, huggingface
from spaces.adapters.lora_recipe import keys_of, recipe_of
from spaces.publish.items import Items
from spaces_core.geometry.boxes import Box
from spaces_core.limits import INTERNAL_PREFIX
from spaces_core.manifest import TensorInfo
from spaces_server.store.pieces import Shard
from spaces_server.store.table import Table


def stem_for(rank: int, prefix: str) -> str:
    """What comes before a file's name, for the model whose keys have this prefix."""
    return f"{INTERNAL_PREFIX}model-files/{rank}/{prefix}\0"


def recipe_stem(rank: int, prefix: str) -> str:
    """A recipe's name goes on with its digest, a slash, and the first version that it holds for."""
    return f"{INTERNAL_PREFIX}recipe/{rank}/{prefix}\0"


class ModelFiles:
    """One rank's files. The lock guards the dicts, and orders the changes to the table."""

    def __init__(self, table: Table, rank: int) -> None:
        self._table, self._rank = table, rank
        self._lock = threading.RLock()
        # For each model's prefix, a copy of the settings that its files were made from.
        self._seen: dict[str, object] = {}
        # For each model's prefix, the published bytes by the pieces' names.
        self._published: dict[str, dict[str, bytearray]] = {}
        # For each PEFT model's prefix, its recipe's text and the name of that piece.
        self._recipes: dict[str, tuple[str, str]] = {}

    def publish_recipe(self, state: object, prefix: str, lora: str | None) -> None:
        """Say how to merge the adapters of what is published with this `lora` argument."""
        text = None
        if not isinstance(state, nn.Module):
            return
        if lora != "merge":
            # Only engines need it, and they refuse adapters that have none.
            with suppress(Exception):
                text = recipe_of(state, has_base=lora is None)
        if text is None and not (prefix in self._recipes and huggingface.models_in(state)):
            return
        with self._lock:
            old_text, old_name = self._recipes.get(prefix, (None, ""))
            if text == old_text:
                return
            shards = []
            if text is None:
                del self._recipes[prefix]
            else:
                data = bytearray(text.encode())
                digest = hashlib.sha256(data).hexdigest()[:16]
                first = self._last_snapshot(prefix, old_text) + 1
                name = f"{recipe_stem(self._rank, prefix)}{digest}/{first}"
                self._recipes[prefix] = text, name
                shards.append(_shard(name, data))
            self._table.publish(shards, self._table.places([old_name] if old_name else []), 0)

    def _last_snapshot(self, prefix: str, recipe: str | None) -> int:
        """The newest version that a recipe's tensors are kept at, or -1."""
        pieces = (one for key in keys_of(recipe) for one in self._table.pieces(prefix + key))
        return max((p.frozen_version for p in pieces if p.frozen_version is not None), default=-1)

    def publish(self, state: object, prefix: str) -> None:
        """Publish the files of the models in a module, unless they are as they were."""
        if isinstance(state, nn.Module):
            self._publish_all(huggingface.models_in(state), prefix)

    def along_with(
        self, items: Callable[[], Items], module: nn.Module, prefix: str
    ) -> Callable[[], Items]:
        """Make a registration's `items` also keep the files of the module's models up to date."""
        models = huggingface.models_in(module)

        def items_and_files() -> Items:
            self._publish_all(models, prefix)
            self.publish_recipe(module, prefix, None)
            return items()

        return items_and_files if models else items

    def _publish_all(self, models: Mapping[str, Any], prefix: str) -> None:
        for inner, model in models.items():
            # Only exports need the files, so a config that JSON cannot hold must not stop a job.
            with self._lock, suppress(Exception):
                self._publish(model, prefix + inner)

    def _publish(self, model: Any, prefix: str) -> None:
        generation = getattr(model, "generation_config", None)
        settings = vars(model.config), generation and vars(generation), companions.kept(model)
        with suppress(Exception):
            if self._seen.get(prefix) == settings:
                return
        found = companions.of(model)
        self._seen[prefix] = copy.deepcopy((*settings[:2], found))
        texts = huggingface.config_files(model, None)
        files = {name: bytearray(text.encode()) for name, text in texts.items()}
        files |= found.files() if found else {}
        stem, old = stem_for(self._rank, prefix), self._published.get(prefix, {})
        new = {stem + name: data for name, data in files.items() if data}
        changed = [name for name, data in new.items() if old.get(name) != data]
        dropped = self._table.places([*changed, *(old.keys() - new.keys())])
        if changed or dropped:
            self._table.publish([_shard(name, new[name]) for name in changed], dropped, 0)
        self._published[prefix] = new


def _shard(name: str, data: bytearray) -> Shard:
    shape, tensor = (len(data),), torch.frombuffer(data, dtype=torch.uint8)
    return Shard(TensorInfo(name, shape, "uint8"), Box.whole(shape), tensor)
