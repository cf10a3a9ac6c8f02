"""transformers' rules for renaming and joining the tensors of a model's files.

Give these functions a model without wrappers, since the rules go by the paths of its modules.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

# An fp8 weight's scales have its name with this ending.
_SCALE = "_scale_inv"


def transforms_of(model: Any, own: Iterable[str], *, add_legacy: bool = True) -> list[Any]:
    """The model's rules. If its `own` keys have fp8 scales, those are joined as the weights are."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter

    transforms: list[Any] = get_model_conversion_mapping(model, add_legacy=add_legacy)
    scales = "\n".join(key for key in own if key.endswith(_SCALE))
    for one in [one for one in transforms if scales and isinstance(one, WeightConverter)]:
        sources, targets = one._original_source_patterns, one._original_target_patterns
        are_weights = all(source.endswith(".weight") for source in sources)
        if are_weights and targets[0] + _SCALE in scales:
            patterns = ([name + _SCALE for name in names] for names in (sources, targets))
            transforms.append(one.copy(*patterns, operations=list(one.operations)))
    return transforms


def add_rules_for_scales(model: Any, own: Collection[str]) -> None:
    """Make a save split the fp8 scales too. By itself, only `from_pretrained` sets that up."""
    from transformers import core_model_loading as loading

    has_scales = any(key.endswith(_SCALE) for key in own)
    if has_scales and getattr(model, "_weight_conversions", None) is None:
        usual = transforms_of(model, own, add_legacy=False)
        model._weight_conversions = [x for x in usual if not isinstance(x, loading.PrefixChange)]


def names_within(model: Any, saved: Iterable[str]) -> dict[str, str]:
    """Where each saved key would lie in the model, even if the model has no such place."""
    from transformers import core_model_loading as loading

    renamings = [one for one in transforms_of(model, ()) if isinstance(one, loading.WeightRenaming)]
    base, found = model.base_model_prefix, {}
    inner = getattr(model._modules.get(base), "_modules", ())
    for key in saved:
        name = loading.rename_source_key(key, renamings, [])[0]
        first, _, rest = name.partition(".")
        if first not in model._modules:
            name = rest if first == base else f"{base}.{name}" if first in inner else name
        found[key] = name
    return found
