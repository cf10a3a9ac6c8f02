"""Finds a module's entries in a source that names or lays them out in another way.

The functions here change a dict of origins in place. It starts with every name that the source has
under the prefix, keyed by what that name would be in the target.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import nn

from spaces.adapters import huggingface, peft
from spaces.adapters.leaves import Leaf, localize
from spaces.adapters.modules import submodules
from spaces.binding.adapted import AdaptedMatch, write_start
from spaces.binding.computed import write
from spaces.binding.mapping import Origin, names_in
from spaces.sources.catalog import Catalog
from spaces.sources.paths import Path, stem_of
from spaces.sources.source import Source
from spaces_client.plan.views import View
from spaces_core.dtypes import VALUE
from spaces_core.errors import LayoutError

# What DDP and torch.compile put into the keys of a module's own `state_dict`.
WRAPPERS = re.compile(r"^(?:_orig_mod\.)?module\.|(?<![^.])_orig_mod\.")


def under_prefix(names: Iterable[str], prefix: str) -> dict[str, Origin]:
    return {name.removeprefix(prefix): name for name in names if name.startswith(prefix)}


def saved_path(name: str, prefix: str, catalog: Catalog) -> Path | None:
    """Where a name was in the saved tree, seen from the branch that the prefix names."""
    path = catalog.paths.get(name, ())
    return next((path[at:] for at in range(len(path)) if stem_of(path[:at]) == prefix), None)


def find_module(
    module: nn.Module,
    stem: str,
    entries: Collection[str],
    origins: dict[str, Origin],
    source: Source,
    catalog: Catalog,
) -> list[str]:
    """Give origins to the `entries` of a module, whose keys begin with `stem`.

    Returns the entries that the source is not meant to hold. Pass them to `write_initial_values`.
    """
    # A search for the wrappers' names is far quicker than running WRAPPERS on every key.
    wrapped = [key for key in origins if "module." in key or "_orig_mod." in key]
    for key in [key for key in wrapped if key not in entries and key.startswith(stem)]:
        bare = stem + WRAPPERS.sub("", key[len(stem) :])
        if bare in entries and bare not in origins:
            origins[bare] = origins.pop(key)
    if peft.is_adapted(module):
        match = AdaptedMatch(module, stem, entries, origins)
        if not match.is_whole():
            return match.find(source, catalog, find_module)
    model = huggingface.pretrained(module)
    if model is None:
        return []
    own = {key[len(stem) :] for key in entries if key.startswith(stem)}
    ties = {key: kept for key, kept in huggingface.ties(model).items() if {key, kept} & own}
    # The weights of other pipeline stages, which may be all that the source has of a tie.
    elsewhere = {*ties, *ties.values()} - own
    # A trainer may publish its config files beside the weights. They are not left-over state.
    for name in {huggingface.CONFIG, huggingface.GENERATION_CONFIG} - own:
        origins.pop(stem + name, None)
    if source.is_pretrained or any(stem + key not in origins for key in own - set(ties)):
        _convert(model, stem, own | elsewhere, origins, catalog)
    if source.is_pretrained:
        _refuse_renumbered(model, stem, origins)
    for pair in ties.items():
        for key, other in (pair, pair[::-1]):
            if stem + other in origins:
                origins.setdefault(stem + key, origins[stem + other])
    for key in elsewhere:
        origins.pop(stem + key, None)
    return [stem + key for key in own & huggingface.never_saved(model) if stem + key not in origins]


def find_mapped(
    module: nn.Module,
    stem: str,
    entries: Collection[str],
    mapped: Mapping[str, object],
    source: Source,
    catalog: Catalog,
) -> tuple[dict[str, Origin], list[str]]:
    """`find_module`, for the entries whose mapping only puts a prefix before their own names.

    Returns the origins that it has found for such entries, and those that no file would hold.
    """
    by_prefix: dict[str, list[str]] = {}
    for key, name in mapped.items():
        if isinstance(name, str) and key.startswith(stem) and name.endswith(key[len(stem) :]):
            by_prefix.setdefault(name.removesuffix(key[len(stem) :]), []).append(key)
    found: dict[str, Origin] = {}
    initial: list[str] = []
    for prefix, keys in by_prefix.items():
        if source.is_pretrained or not all(catalog.find(str(mapped[k])) for k in keys):
            names = under_prefix(catalog.known_names(prefix), prefix)
            origins = {stem + key: name for key, name in names.items()}
            initial += {*keys} & {*find_module(module, stem, entries, origins, source, catalog)}
            found |= {key: origins[key] for key in keys if key in origins}
    return found, initial


def _convert(
    model: Any, stem: str, own: set[str], origins: dict[str, Origin], catalog: Catalog
) -> None:
    """Rename, join and split the source's tensors as `from_pretrained` does."""
    saved: dict[str, View] = {}
    for key, origin in origins.items():
        info = catalog.find(origin) if isinstance(origin, str) and key.startswith(stem) else None
        if info is not None and info.dtype != VALUE:
            saved[key[len(stem) :]] = View.whole(info)
    found = huggingface.from_files(model, saved, own)
    taken = {name for view in found.values() for name in names_in(view)}
    for key in saved:
        if origins[stem + key] in taken or (key not in own and huggingface.is_ignored(model, key)):
            del origins[stem + key]
    origins.update((stem + key, view) for key, view in found.items())


def _refuse_renumbered(model: Any, stem: str, origins: Collection[str]) -> None:
    """A stage that has sliced its list of layers would get the weights of the first stage."""
    for prefix, layers in submodules(model):
        if not isinstance(layers, nn.ModuleList) or not len(layers) or layers[0] is None:
            continue
        numbers = [_layer_number(layer) for layer in layers]
        first = numbers[0]
        if not first or numbers != list(range(first, first + len(layers))):
            continue
        if any(key.startswith(f"{stem}{prefix}{numbers[-1]}.") for key in origins):
            raise LayoutError(
                f"{prefix + '0'!r} was built as layer {first}, but would get the weights of layer "
                "0. Keep the numbers of a pipeline stage's layers: replace the others with None or "
                "nn.Identity(), or use a ModuleDict."
            )


def _layer_number(layer: nn.Module | None) -> int | None:
    """The number that transformers gave a layer as it built the model."""
    found = (vars(one).get("layer_idx") for one in (layer.modules() if layer is not None else ()))
    return next((number for number in found if type(number) is int), None)


def write_initial_values(module: nn.Module, leaves: Mapping[str, Leaf]) -> None:
    """Compute entries that `from_pretrained` computes too, such as a table of sines."""
    if leaves and peft.is_adapted(module):
        write_start(module, leaves)
        return
    for key, leaf in leaves.items():
        value = huggingface.initial_value(huggingface.pretrained(module), key)
        write(value, localize(leaf, repr(key)).boxes)
