"""Turns the `mapping` argument of a pull or a load into plain data, and refuses a bad one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from spaces.adapters.leaves import is_leaf
from spaces.binding.computed import Computed
from spaces.sources.source import Source
from spaces_client.plan.views import View
from spaces_client.tensor import RemoteTensor, fixed_view
from spaces_core.dtypes import VALUE
from spaces_core.errors import ArgumentError, DtypeError, LayoutError
from spaces_core.limits import check_name
from spaces_core.wording import abbreviate

MappedSource = str | RemoteTensor | Computed | None
NameMap = Mapping[str, MappedSource] | Callable[[str], MappedSource]
# Where an entry of a target comes from: a whole tensor or a plain value by its name, or a view.
Origin = str | View


class Inputs(NamedTuple):
    """The origin of an entry that `apply` computes.

    The function is left out, so that a cached binding keeps none of the user's objects alive.
    """

    origins: tuple[Origin, ...]
    # Equal for the entries that were given the same result of `apply`.
    call: int


class Mapped(NamedTuple):
    """What a mapping says about the entries that it covers."""

    # None for an entry that is to stay as it is.
    origins: dict[str, Origin | Inputs | None]
    # The function and the arguments of each entry whose origin is `Inputs`.
    computed: dict[str, Computed]


def resolve(mapping: NameMap | None, items: Mapping[str, Any], source: Source) -> Mapped:
    """Ask a mapping about a target's items. It may give views of `source` alone."""
    mapped, calls = Mapped({}, {}), dict[Computed, int]()
    for name, given in _as_dict(mapping, items).items():
        if isinstance(given, RemoteTensor):
            mapped.origins[name] = _origin_of(given, name, source)
        elif isinstance(given, Computed):
            if not is_leaf(items[name]):
                raise DtypeError(f"The target {name!r} is not a tensor, so apply cannot fill it.")
            origins = tuple(_origin_of(view, name, source) for view in given.views)
            mapped.origins[name] = Inputs(origins, calls.setdefault(given, len(calls)))
            mapped.computed[name] = given
        elif isinstance(given, str):
            check_name(given)
            mapped.origins[name] = given
        elif given is None:
            mapped.origins[name] = None
        else:
            raise ArgumentError(
                f"The mapping gives {name!r} a {type(given).__name__}. Give a saved key or a "
                "published name, a view, the result of apply, or None."
            )
    return mapped


def _as_dict(mapping: NameMap | None, items: Mapping[str, Any]) -> Mapping[str, MappedSource]:
    if mapping is None:
        return {}
    if isinstance(mapping, Mapping):
        strays = sorted(map(repr, mapping.keys() - items.keys()))
        if strays:
            raise LayoutError(
                f"The mapping names {abbreviate(strays)}, which the target does not have. Its keys "
                "are the target's names."
            )
        return mapping
    if callable(mapping):
        return dict(zip(items, map(mapping, items)))
    raise ArgumentError(
        f"`mapping` must be a dict or a function, not {type(mapping).__name__}. Check the order of "
        "the arguments."
    )


def _origin_of(tensor: RemoteTensor, name: str, source: Source) -> Origin:
    if not source.owns(tensor):
        raise LayoutError(
            f"The mapping gives {name!r} a view of another space or checkpoint. Pull or load from "
            "the very reader or open checkpoint that gave the view."
        )
    view = fixed_view(tensor)
    # The size of a plain value changes with the value, so it is looked up anew by its name.
    return tensor.name if view is None or view.dtype == VALUE else view


def names_in(origin: Origin | Inputs | None) -> list[str]:
    """The source's names that an origin reads from."""
    if isinstance(origin, str):
        return [origin]
    if isinstance(origin, View):
        return [part.info.name for part in origin.parts]
    return [] if origin is None else [name for one in origin.origins for name in names_in(one)]
