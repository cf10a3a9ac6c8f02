"""The one match of a target with a source's catalog, which pulls and loads share.

It is pure: it looks at shapes, dtypes and identities, and neither reads, writes nor waits.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch

from spaces.adapters.scales import CODE_DTYPES, scale_names
from spaces.binding.computed import ComputedEntry, nbytes_of
from spaces.binding.mapping import Inputs, Origin, names_in
from spaces.binding.target import LocalTarget, Step, paced
from spaces.sources.catalog import Catalog
from spaces_client.plan.views import View
from spaces_core.dtypes import VALUE
from spaces_core.errors import (
    DtypeError,
    IncompleteTensorError,
    LayoutError,
    SpacesError,
    TensorNotFoundError,
)
from spaces_core.faults import fault_point
from spaces_core.host.tensors import torch_dtype
from spaces_core.manifest import TensorInfo
from spaces_core.wording import abbreviate, warn

# The first of these kinds that occurs gives the error its class.
_KINDS = (TensorNotFoundError, LayoutError, DtypeError, IncompleteTensorError)
_KEEP_SCALES = (
    "A cast does not apply a scale. Load fp8 or MXFP4 from the model's folder or from `spaces "
    "serve --dequantize`, take the scales too, or compute the weights with apply."
)
# The origin of each entry that is to be filled, or None if no origin was found for the entry.
# An entry that is not among the target's leaves is a plain value.
Origins = Mapping[str, Origin | Inputs | None]


class Problem(NamedTuple):
    kind: type[SpacesError]
    # A clause that names the entry.
    text: str
    # A sentence that is shown once, however many problems have it.
    advice: str = ""


def raise_if_any(problems: Sequence[Problem], opening: str, closing: str = "") -> None:
    """Raise one error that lists the first few problems of each kind, and then their advice."""
    texts = {kind: [one.text for one in problems if one.kind is kind] for kind in _KINDS}
    kinds = [kind for kind in _KINDS if texts[kind]]
    if kinds:
        listed = "; ".join(abbreviate(texts[kind], "; ") for kind in kinds)
        advice = dict.fromkeys([*(one.advice for one in problems), closing])
        raise kinds[0](" ".join([f"{opening}: {listed}.", *filter(None, advice)]))


def absent_names(origin: Origin | Inputs, catalog: Catalog) -> list[str]:
    """The names that an origin asks for and the catalog lacks. A view needs no lookup."""
    if isinstance(origin, str):
        return [] if catalog.find(origin) else [origin]
    if isinstance(origin, View):
        return []
    return [name for one in origin.origins for name in absent_names(one, catalog)]


def tied_names(target: LocalTarget, origins: Origins, catalog: Catalog) -> set[str]:
    """The entries that need not be read, because an entry with the same memory is.

    Many sources leave out all but one of the names of a tied weight, or store it only once. Tied
    entries whose sources are stored apart are all read, so that their values can be compared.
    """
    tied: set[str] = set()
    for tie in target.ties:
        names = [name for name in tie if name in origins]
        by_source: dict[Hashable, str] = {}
        for name in names:
            origin = origins[name]
            if origin is not None and not absent_names(origin, catalog):
                by_source[origin if isinstance(origin, Inputs) else catalog.identity(origin)] = name
        if by_source:
            tied.update(set(names).difference(by_source.values()))
    return tied


class Binding:
    """Says which elements of a source go into which windows of a target. It never changes.

    Carry it out only if it has no `problems`. What `missing` means is for the caller to decide.
    """

    def __init__(
        self, target: LocalTarget, origins: Origins, catalog: Catalog, cast: bool, step: Step = int
    ) -> None:
        fault_point("pull.bind")
        self.target, self.cast = target, cast
        self.problems: list[Problem] = []
        # The entries for which the source has nothing.
        self.missing: list[str] = []
        self.tied = tied_names(target, origins, catalog)
        # The source's dtype for each entry that has another one.
        self.casts: dict[str, str] = {}
        # Describes each cast from floats into integers.
        self._lossy: list[str] = []
        # The catalog's word on each name that is asked for. The binding is good while these hold.
        self.infos: list[TensorInfo] = []
        # The bytes of each plain value.
        self.values: dict[str, View] = {}
        # The view that fills each window, by the window's index.
        self.copies: dict[int, View] = {}
        # The windows that want the same elements as one in `copies`, each with that one's index.
        self.repeats: dict[int, int] = {}
        # Groups of windows in `copies` that share memory, so that their values have to agree.
        self.overlaps: list[list[int]] = []
        self.computed: list[ComputedEntry] = []

        sources, inputs = self._look_up(origins, catalog)
        if self.casts:
            self._check_scales_are_taken(origins, catalog)
        shared = self._find_overlaps(sources, inputs)
        if inputs:
            self._add_computed(sources, inputs, {target.names[at] for at in shared})
        for at, name in paced(enumerate(target.names), step):
            source, box = sources.get(name), target.windows[at].box
            if isinstance(source, View):
                self.copies[at] = source.crop(box)
            elif source is not None:
                self.copies[at] = View.of_box(source, box)
        if len({origin for origin in origins.values() if type(origin) is str}) < len(origins):
            self._find_repeats(shared)
        # The views that the computed entries need, each once.
        self.inputs = list(dict.fromkeys(view for one in self.computed for view in one.inputs))
        for hole in filter(None, map(catalog.first_hole, (*self.copies.values(), *self.inputs))):
            self._note(IncompleteTensorError, f"{hole[0]!r} {hole[1]} was not saved")

    def warn_of_lost_fractions(self) -> None:
        if self._lossy:
            warn(
                f"cast=True drops the fractions of {abbreviate(self._lossy)}, so small weights "
                "become zeros. To quantize, read into floats and scale them."
            )

    def _look_up(
        self, origins: Origins, catalog: Catalog
    ) -> tuple[dict[str, View | TensorInfo], dict[str, tuple[View, ...]]]:
        """Returns the source of each tensor that fits it, and the inputs of each computed one."""
        sources: dict[str, View | TensorInfo] = {}
        inputs: dict[str, tuple[View, ...]] = {}

        def find(origin: Origin | None) -> View | TensorInfo | None:
            if not isinstance(origin, str):
                return origin
            info = catalog.find(origin)
            if info is not None:
                self.infos.append(info)
            return info

        for name, origin in origins.items():
            if name in self.tied:
                continue
            if isinstance(origin, Inputs):
                views = tuple(_as_view(one) for one in map(find, origin.origins) if one)
                if len(views) < len(origin.origins):
                    self.missing.append(name)
                elif any(view.dtype == VALUE for view in views):
                    text = f"{name!r} is computed from a plain value"
                    self._note(DtypeError, text, "apply takes views of tensors.")
                else:
                    inputs[name] = views
                continue
            source = find(origin)
            if source is None:
                self.missing.append(name)
            elif source.dtype == VALUE and name not in self.target.leaves:
                self.values[name] = _as_view(source)
            elif self._check_tensor(name, source):
                sources[name] = source
        return sources, inputs

    def _check_tensor(self, name: str, source: View | TensorInfo) -> bool:
        """Whether an entry can take the source, given that at least one of them is a tensor."""
        leaf = self.target.leaves.get(name)
        if leaf is None or source.dtype == VALUE:
            ours, theirs = ("tensor", "plain value") if leaf else ("plain value", "tensor")
            text = f"{name!r} is a {ours}, but its source is a {theirs}"
            self._note(DtypeError, text, "Make them agree, or map the entry to None.")
        elif leaf.shape != source.shape:
            text = f"{name!r} has shape {list(leaf.shape)}, but its source has {list(source.shape)}"
            self._note(LayoutError, text, "Give the target its source's shapes, or map a view.")
        # A rank that holds none of a tensor may not know its dtype.
        elif leaf.dtype is torch_dtype(source.dtype) or not leaf.windows:
            return True
        elif self.cast:
            self.casts[name] = source.dtype
            if _has_fractions(torch_dtype(source.dtype)) and not _has_fractions(leaf.dtype):
                self._lossy.append(f"{name!r} (torch.{source.dtype} into {leaf.dtype})")
            return True
        else:
            text = f"{name!r} is {leaf.dtype}, but its source is {source.dtype}"
            self._note(DtypeError, text, "Pass cast=True to convert the values.")
        return False

    def _check_scales_are_taken(self, origins: Origins, catalog: Catalog) -> None:
        """Refuse a cast that would give a target the codes of a quantized weight as its values."""
        coded = {name: dtype for name, dtype in self.casts.items() if dtype in CODE_DTYPES}
        taken = {name for origin in origins.values() for name in names_in(origin)} if coded else ()
        for name, dtype in coded.items():
            for source in names_in(origins[name]):
                scales = list(filter(catalog.find, scale_names(source, dtype)))
                if scales and not any(scale in taken for scale in scales):
                    text = f"{name!r} would get the codes in {source!r} without {scales[0]!r}"
                    self._note(DtypeError, text, _KEEP_SCALES)
                    break

    def _find_overlaps(
        self, sources: Mapping[str, object], inputs: Mapping[str, object]
    ) -> set[int]:
        """Returns all the windows that share memory with another window that is written."""
        names = self.target.names
        for windows in self.target.overlaps:
            group = [at for at in windows if names[at] in sources or names[at] in inputs]
            if len(group) < 2:
                continue
            self.overlaps.append(group)
            first, *others = sorted((names[at] for at in group), key=lambda n: n not in inputs)
            if first in inputs:
                text = f"{first!r} and {others[0]!r} share memory, which apply fills"
                self._note(LayoutError, text, f"Map {others[0]!r} to None.")
        return {at for group in self.overlaps for at in group}

    def _add_computed(
        self,
        sources: dict[str, View | TensorInfo],
        inputs: dict[str, tuple[View, ...]],
        overlapping: set[str],
    ) -> None:
        """An entry whose source a function needs anyway moves from `sources` to `inputs`."""
        needed = {view for views in inputs.values() for view in views}
        for name, source in list(sources.items()):
            is_float = self.target.leaves[name].dtype.is_floating_point
            if is_float and name not in overlapping and _as_view(source) in needed:
                inputs[name] = (_as_view(sources.pop(name)),)
        entries: dict[str, ComputedEntry] = {}
        for at, name in enumerate(self.target.names):
            if name in inputs:
                entries.setdefault(name, ComputedEntry(name, inputs[name], [])).windows.append(at)
        # Entries that share their largest input run together, so that it is soon let go.
        by_input: dict[View, list[ComputedEntry]] = {}
        for entry in entries.values():
            by_input.setdefault(max(entry.inputs, key=nbytes_of), []).append(entry)
        self.computed = [entry for group in by_input.values() for entry in group]

    def _find_repeats(self, shared: set[int]) -> None:
        if len(set(self.copies.values())) == len(self.copies):
            return
        firsts: dict[Hashable, int] = {}
        for at, view in list(self.copies.items()):
            if at not in shared:
                dtype = self.target.leaves[self.target.names[at]].dtype
                first = firsts.setdefault((view, dtype), at)
                if first != at:
                    self.repeats[at] = first
                    del self.copies[at]

    def _note(self, kind: type[SpacesError], text: str, advice: str = "") -> None:
        self.problems.append(Problem(kind, text, advice))


def _as_view(source: View | TensorInfo) -> View:
    return source if isinstance(source, View) else View.whole(source)


def _has_fractions(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex
