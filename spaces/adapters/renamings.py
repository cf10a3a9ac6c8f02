"""transformers' rules for renaming and joining the tensors of a model's files.

Give these functions a model without wrappers, since the rules go by the paths of its modules.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache
from operator import itemgetter
from typing import Any

# An fp8 weight's scales have its name with this ending.
_SCALE = "_scale_inv"
_AROUND_LAST_NUMBER = re.compile(r"(.+)\.([0-9]+)\.(.+)")
# A digit in a rule's pattern, other than at the end of a word such as "w1".
_NUMBER = re.compile(r"(?<![A-Za-z])\d|\\\w\d")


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


def renamed(
    model: Any, transforms: Sequence[Any], saved: Iterable[str], own: Iterable[str]
) -> Iterator[tuple[str, str, str | None]]:
    """Each saved key with its new name and its converter's pattern, in `from_pretrained`'s order.

    The rules drop an expert's number, so they are asked once for all the experts of a layer.
    """
    from transformers import core_model_loading as loading

    renamings = [one for one in transforms if isinstance(one, loading.WeightRenaming)]
    converters = [one for one in transforms if isinstance(one, loading.WeightConverter)]
    rules = renamings, converters, model.base_model_prefix, dict.fromkeys(own, True)
    may_share = bool(converters) and all(map(_treats_numbers_alike, transforms))

    @cache
    def for_any_number(head: str, digits: int, tail: str) -> Any:
        keys = (f"{head}.{digit * digits}.{tail}" for digit in "12")
        one, other = (loading.rename_source_key(key, *rules) for key in keys)
        return one if one == other else None

    order_of, listed = cache(loading.dot_natural_key), []
    for key in saved:
        match = _AROUND_LAST_NUMBER.fullmatch(key) if may_share else None
        if match is None:
            listed.append((loading.dot_natural_key(key), key, None))
        else:
            head, number, tail = match.groups()
            order = order_of(head) + order_of(number) + order_of(tail)
            listed.append((order, key, for_any_number(head, len(number), tail)))
    for _, key, shared in sorted(listed, key=itemgetter(0)):
        name, pattern = shared or loading.rename_source_key(key, *rules)
        yield key, name, pattern


def _treats_numbers_alike(rule: Any) -> bool:
    """Whether the rule is only its patterns, and those name no particular layer or expert."""
    from transformers.core_model_loading import WeightTransform

    texts = *rule.source_patterns, getattr(rule, "scope_prefix", None) or ""
    is_plain = type(rule).rename_source_key is WeightTransform.rename_source_key
    return is_plain and not any(map(_NUMBER.search, texts))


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
