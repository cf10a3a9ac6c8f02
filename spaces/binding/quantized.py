"""Decides which of a checkpoint's quantized weights a target gets dequantized.

A target of higher precision gets the weights. A target that is quantized too, and a function of
`apply`, get the codes and the scales as they are stored.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from spaces.adapters.leaves import is_leaf, localize
from spaces.adapters.scales import is_coded
from spaces.binding.binding import Origins
from spaces.binding.mapping import Inputs, names_in
from spaces.sources.checkpoint import CheckpointSource
from spaces.sources.quantized.schemes import PACKED, WIDE_FLOATS
from spaces.sources.source import Source
from spaces_core.dtypes import dtype_name


def as_wanted(source: Source, items: Mapping[str, Any], prefix: str, mapped: Origins) -> Source:
    """The source as a target with these items needs it. It raises for an unknown quantization."""
    if not isinstance(source, CheckpointSource) or not any(source.quantization):
        return source
    from spaces.sources.quantized.source import Dequantized, refuse

    (weights, refusals), catalog = source.quantization, source.catalog()
    # The names that are wanted as weights of higher precision, and those wanted in any other way.
    wide, as_stored = dict[str, None](), set[str]()
    # Whether a wide or a quantized matrix is not there by its name, so that it may be any of them.
    seeks_wide = seeks_codes = False
    for key, item in items.items():
        origin = mapped.get(key, prefix + key)
        if origin is None or not is_leaf(item):
            continue
        shape, dtype, _ = localize(item, repr(key))
        names, is_wide = names_in(origin), dtype_name(dtype) in WIDE_FLOATS
        if not is_wide or isinstance(origin, Inputs):
            as_stored.update(names)
        elif isinstance(origin, str):
            wide[origin] = None
        else:
            wide.update(dict.fromkeys(names))
            # A view of packed codes counts bytes, and not the weight's elements.
            as_stored.update(names if origin.dtype in PACKED else ())
        if isinstance(origin, str) and not catalog.find(origin):
            seeks_wide |= is_wide and len(shape) >= 2
            seeks_codes |= is_coded(shape, dtype_name(dtype))
    takes_codes = seeks_codes or not as_stored.isdisjoint(refusals)
    for name, reason in refusals.items():
        if name in wide or (seeks_wide and not takes_codes):
            refuse(source, reason)
    chosen = {
        name: weight
        for name, weight in weights.items()
        if name in wide or (seeks_wide and not seeks_codes)
        if as_stored.isdisjoint(weight.stored_names)
        if not any(other in wide for other in weight.stored_names if other != name)
    }
    return Dequantized(source, chosen) if chosen else source
