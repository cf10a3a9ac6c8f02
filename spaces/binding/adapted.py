"""Finds a PEFT model's entries in a base model's files or in an adapter's.

Either fills only its own part of the model. The other part is neither read nor missed. As in
`conversions`, a dict of origins is changed in place.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Mapping

from torch import nn

from spaces.adapters import huggingface
from spaces.adapters.leaves import Leaf, localize
from spaces.adapters.lora_start import Start, changes_base
from spaces.adapters.peft import ADAPTER_CONFIG, PREFIX, Adapted, is_copy
from spaces.binding.computed import write
from spaces.binding.mapping import Origin, names_in
from spaces.sources.catalog import Catalog
from spaces.sources.source import Source
from spaces.storage.base import DamageError, damaged
from spaces_client.plan import views
from spaces_core.documents import parse_json
from spaces_core.errors import LayoutError

# `conversions.find_module`, which is given the model without its adapters.
FindModule = Callable[
    [nn.Module, str, Collection[str], dict[str, Origin], Source, Catalog], list[str]
]

# Besides those whose names have "alpha" or "scal", the settings that change what the same tensors
# compute.
_DECISIVE = ("peft_type", "use_rslora", "alora_invocation_tokens", "trainable_token_indices")


class AdaptedMatch:
    """Gives origins to the `entries` of a PEFT model, whose keys begin with `stem`."""

    def __init__(
        self, module: nn.Module, stem: str, entries: Collection[str], origins: dict[str, Origin]
    ) -> None:
        self._model, self._stem, self._origins = Adapted(module), stem, origins
        self._own = [key for key in self._model.leaves if stem + key in entries]
        self._base = self._model.plain_keys(self._model.plain_modules(trained=False))
        # The keys that only the adapters have.
        self._added = self._model.leaves.keys() - self._base.values()

    def is_whole(self) -> bool:
        """Whether the source has the model's own keys, as a training checkpoint does."""
        return any(self._stem + key in self._origins for key in self._added)

    def find(self, source: Source, catalog: Catalog, find_module: FindModule) -> list[str]:
        """Returns the entries that the source is not meant to fill."""
        stem, origins = self._stem, self._origins
        saved = {key[len(stem) :]: origins[key] for key in origins if key.startswith(stem)}
        of_adapter = {key: saved[key] for key in saved if key.startswith("base_model.")}
        of_base = {key: saved[key] for key in saved.keys() - of_adapter.keys() - {ADAPTER_CONFIG}}
        found: dict[str, Origin] = {}
        wanted: set[str] = set()
        # Keys with PEFT's layers in them are from a checkpoint of a model with other adapters.
        if of_base and not any(".base_layer." in key for key in of_base):
            self._find_base(of_base, found, wanted, source, catalog, find_module)
        if of_adapter:
            self._find_adapter(of_adapter, found, wanted, source)
        if not found:
            return []
        self._refuse_if_merged()
        taken = {name for origin in found.values() for name in names_in(origin)}
        for key, origin in saved.items():
            if (key not in of_base and key not in of_adapter) or origin in taken:
                del origins[stem + key]
            else:
                origins.setdefault(stem + self._place_of(key), origins.pop(stem + key))
        origins.update((stem + key, origin) for key, origin in found.items())
        return [stem + key for key in self._own if key not in wanted and key not in found]

    def _place_of(self, key: str) -> str:
        """Where a saved key that fills nothing would lie, so that a load can tell what is lost."""
        plain = key.removeprefix(PREFIX)
        is_inside = plain.partition(".")[0] in dict(self._model.base.named_children())
        own = self._model.base_stem + plain
        return own if is_inside and own not in self._model.leaves else key

    def _find_base(
        self,
        saved: dict[str, Origin],
        found: dict[str, Origin],
        wanted: set[str],
        source: Source,
        catalog: Catalog,
        find_module: FindModule,
    ) -> None:
        """`saved` loses what `from_pretrained` would ignore."""
        model, matched = self._model, dict(saved)
        twin = model.unloaded(trained=False)
        computed = find_module(twin, "", self._base, matched, source, catalog)
        if matched.keys().isdisjoint(self._base):
            return
        found |= {own: matched[key] for key, own in self._base.items() if key in matched}
        wanted.update(own for key, own in self._base.items() if key not in computed)
        for key in saved.keys() - matched.keys():
            del saved[key]
        for name, config in model.configs.items():
            if setting := changes_base(vars(config)):
                raise LayoutError(
                    f"The adapter {name!r} has {setting}, so its base weights differ from those in "
                    "the base model's files. Load the base model before you add the adapter."
                )
            self._follow_base(name, found, catalog)

    def _follow_base(self, name: str, found: dict[str, Origin], catalog: Catalog) -> None:
        """Also fill those tensors of a new adapter that PEFT has copied from the base."""
        model = self._model
        copies = [path for path, module in model.modules.items() if is_copy(module)]
        tokens = {
            path: layer.token_indices[name]
            for path, layer in model.layers.items()
            if name in getattr(layer, "token_indices", ()) and layer.tied_adapter is None
        }
        if not copies and not tokens:
            return
        start = Start(model, name)
        for path in copies:
            stem = f"{path}modules_to_save.{name}."
            for key in (key for key in self._added if key.startswith(stem)):
                original = f"{path}original_module.{key[len(stem) :]}"
                if original in found and start.is_copy_of(key, original):
                    found[key] = found[original]
        for path, rows in tokens.items():
            origin = found.get(f"{path}base_layer.weight")
            if origin is not None and start.is_new:
                weight = catalog.whole(origin) if isinstance(origin, str) else origin
                chosen = views.stack([weight.subscript((row,)) for row in rows], 0)
                for part in ("delta", "original"):
                    if (key := f"{path}trainable_tokens_{part}.{name}") in model.leaves:
                        found[key] = chosen

    def _find_adapter(
        self, saved: dict[str, Origin], found: dict[str, Origin], wanted: set[str], source: Source
    ) -> None:
        model = self._model
        name = model.active()
        keys = model.adapter_keys(name)
        if not saved.keys() <= keys.keys():
            keys = model.keys_with_embeddings(name) | keys
            saved = {self._renamed(key, keys): origin for key, origin in saved.items()}
        matched = {own: saved[key] for key, own in keys.items() if key in saved}
        if self._added.isdisjoint(matched):
            return
        found |= matched
        wanted.update(self._added.intersection(keys.values()))
        first = next(key for key in saved if key in keys)
        files = source.config_files()
        weight = names_in(saved[first])[0]
        prefix = max(filter(weight.startswith, files), key=len, default=None)
        if prefix is not None and ADAPTER_CONFIG in files[prefix]:
            _compare(files[prefix][ADAPTER_CONFIG], model.adapter_config(name), source)

    def _renamed(self, key: str, keys: Mapping[str, str]) -> str:
        """The present key for one that was saved when transformers had other names for modules."""
        if key in keys or not isinstance(self._model.base, huggingface.model_class()):
            return key
        if not hasattr(self, "_twin"):
            self._twin = huggingface.bare_twin(self._model.unloaded(trained=False))
        path, lora, rest = key.removeprefix(PREFIX).partition(".lora_")
        old = f"{path}.weight" if lora else path
        new = huggingface.own_keys(self._twin, [old]).get(old, [old])[0]
        return PREFIX + (new.removesuffix(".weight") + lora + rest if lora else new)

    def _refuse_if_merged(self) -> None:
        for path, layer in self._model.layers.items():
            if layer.merged_adapters:
                raise LayoutError(
                    f"The adapter {layer.merged_adapters[0]!r} is merged into {path[:-1]!r}, which "
                    "a load would not undo. Call unmerge_adapter() first."
                )


def _compare(saved_text: str, own_text: str, source: Source) -> None:
    """Refuse an adapter whose tensors would fit, but would compute something else here."""
    where = f"The {ADAPTER_CONFIG} of {source}"
    saved = parse_json(saved_text, where, DamageError)
    if not isinstance(saved, dict):
        raise damaged(where, "it is not a JSON object")
    own = json.loads(own_text)
    fields = (field for field in own if field in _DECISIVE or "alpha" in field or "scal" in field)
    differences = [
        f"{field} is {saved.get(field)!r} there, but {own[field]!r} here"
        for field in fields
        if (saved.get(field) or None) != (own[field] or None)
    ]
    if bool(changes_base(saved)) != bool(changes_base(own)):
        differences.append(f"only one has {changes_base(saved) or changes_base(own)}")
    if differences:
        raise LayoutError(
            f"The adapter in {source} has other settings than the model's: "
            f"{'; '.join(differences)}. Build the model with PeftConfig.from_pretrained(folder)."
        )


def write_start(module: nn.Module, leaves: Mapping[str, Leaf]) -> None:
    """Give the `leaves` that a load has left out their first values, if they have none."""
    model = Adapted(module)
    if getattr(model.base, "_keys_to_ignore_on_save", None):
        twin = model.unloaded(trained=False)
        keys = model.plain_keys(model.plain_modules(trained=False))
        for key in (key for key in huggingface.never_saved(twin) if keys.get(key) in leaves):
            value = huggingface.initial_value(twin, key)
            write(value, localize(leaves[keys[key]], repr(key)).boxes)
    for name in model.configs:
        if any(f"lora_A.{name}." in key or key.endswith(f"_A.{name}") for key in leaves):
            for key, value in Start(model, name).values():
                if key in leaves:
                    write(value, localize(leaves[key], repr(key)).boxes)
