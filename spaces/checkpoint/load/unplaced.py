"""Tells a model that has lost saved weights from one that is a deliberate part of the saved model.

A load does not ask the other ranks what they take, so it has only the keys to go by. A pipeline
stage lacks an end of the model, such as the head or the first layers, and has its own layers whole.
A model that was built with other settings lacks the last layers, or something inside each layer.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from itertools import accumulate

from torch import nn

from spaces.adapters import huggingface, modules
from spaces.adapters.groups import ranks_replicating, ranks_sharing
from spaces.adapters.renamings import names_within
from spaces.adapters.scales import mentions_scales
from spaces.checkpoint.load.naming import KeyMatch
from spaces.checkpoint.state.containers import is_module_state_dict
from spaces.checkpoint.state.tree import Tree
from spaces.sources.paths import Path, stem_of

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
# What is no mere extra in a published folder. Old folders call an attention's mask its bias.
_TRAINED = re.compile(r"(?<!attn)(?<!attention)\.bias$|\.weight$|\.lora_")


def lost_keys(tree: Tree, saved: KeyMatch, path: Path, keys: Collection[str]) -> list[str]:
    """Of the saved `keys` that the node at `path` lacks, those that it cannot lack by design."""
    stem, module = stem_of(path), tree.modules.get(path)
    is_model = module is not None or is_module_state_dict(tree.branches[path].node)
    if not is_model and saved.tensors.keys().isdisjoint(keys):
        return list(keys)
    own = {key[len(stem) :]: e.value for key, e in tree.entries.items() if key.startswith(stem)}
    present = {place for key in own for place in _places_above(key)}
    is_published = saved.contents.source.is_pretrained
    models = huggingface.models_in(module) if is_published and module is not None else {}
    renamed = _renamed(models, [key[len(stem) :] for key in keys])
    # For each key, the outermost part of it that the node lacks.
    gaps = {
        key: next((at for at in _places_above(name) if at not in present), "")
        for key, name in zip(keys, renamed)
    }
    if is_model and not saved.prefix + stem:
        keys = [key for key in keys if not _lies_beside_a_model(saved, key, gaps[key])]
        gaps = {key: gaps[key] for key in keys}
    last_layers = _last_layers(set(gaps.values()), present)
    inner = {gap for gap in gaps.values() if _is_inside_a_layer(gap)}
    ends = set(gaps.values()) - last_layers - inner
    removed = set() if module is None else _placeholders(module)
    is_cut = not removed.isdisjoint(ends | last_layers)
    is_part = is_cut or bool(ends and _may_be_a_stage(tree, module, own.values()))
    if models:
        # Published files hold extras that `from_pretrained` skips too, such as old buffers, or a
        # layer of another kind for drafting tokens.
        taken = {_NUMBER.sub("", name) for name in saved.used}
        usual = {key for key in keys if _NUMBER.sub("", str(saved.origins[key])) in taken}
        # A load that dequantizes does not count the scales as used.
        extras = {gaps[key] for key in keys if key not in usual and not mentions_scales(key)}
        lost = set() if is_part else last_layers - extras
        trained = {gap for key, gap in gaps.items() if _TRAINED.search(key)}
        lost |= (trained & inner) - removed
    elif is_part:
        lost = inner
    else:
        return list(keys)
    return [key for key in keys if gaps[key] in lost]


def _renamed(models: Mapping[str, nn.Module], keys: list[str]) -> list[str]:
    """The keys of a folder under the names that its transformers models, by prefix, would use."""
    names: dict[str, str] = {}
    for prefix, model in models.items():
        inside = [key[len(prefix) :] for key in keys if key.startswith(prefix)]
        # transformers 4 does not list its renamings.
        with suppress(ImportError):
            found = names_within(huggingface.bare_twin(model), inside)
            names |= {prefix + key: prefix + name for key, name in found.items()}
    return [names.get(key, key) for key in keys]


def _places_above(key: str) -> Iterable[str]:
    """For "a.b.c", these are "a", "a.b" and "a.b.c"."""
    return accumulate(key.split("."), "{}.{}".format)


def _lies_beside_a_model(saved: KeyMatch, key: str, gap: str) -> bool:
    """A model without a prefix shares the top level with other state, such as its optimizer."""
    if "." in gap or gap.isdecimal() or gap == "bias":
        return False
    is_running = saved.contents.catalog.has_versions
    return is_running or key not in saved.tensors or len(saved.paths[key]) > 1


def _is_inside_a_layer(gap: str) -> bool:
    parent, _, name = gap.rpartition(".")
    return name == "bias" or (not name.isdecimal() and _NUMBER.search(parent) is not None)


def _last_layers(gaps: set[str], present: set[str]) -> set[str]:
    """The gaps whose numbers are higher than all that are present in the same container."""
    highest: dict[str, int] = {}
    for parent, _, name in (place.rpartition(".") for place in present):
        if name.isdecimal():
            highest[parent] = max(highest.get(parent, 0), int(name))
    found = set()
    for gap in gaps:
        parent, _, name = gap.rpartition(".")
        if name.isdecimal() and parent in highest and int(name) > highest[parent]:
            found.add(gap)
    return found


def _placeholders(model: nn.Module) -> set[str]:
    """The places where None or an `Identity` stands for a module that was taken out."""
    return {
        prefix + name
        for prefix, module in modules.submodules(model)
        for name, child in vars(module).get("_modules", {}).items()
        if child is None or isinstance(child, nn.Identity)
    }


def _may_be_a_stage(tree: Tree, module: nn.Module | None, leaves: Collection[object]) -> bool:
    """Whether the job has ranks that are not known to have the same model as this rank."""
    units = [] if module is None else [unit for _, unit in modules.contents(module).units]
    alike = ranks_sharing(leaves, units) | ranks_replicating(module)
    return max(len(alike), 1) < tree.rank_and_size[1]
