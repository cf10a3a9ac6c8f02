"""Remembers how a target was matched, so that the next pull into the same memory skips that."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from spaces.adapters.fingerprint import TensorPointers
from spaces.adapters.pretrained import BufferWatch
from spaces.binding.binding import Binding, Origins, tied_names
from spaces.binding.mapping import Inputs, Origin, names_in
from spaces.binding.target import LocalTarget
from spaces.binding.transfer import Transfer
from spaces.sources.catalog import Catalog
from spaces_client.plan.views import View

# Enough for a process that takes turns between a few models, or between two buffers for each.
_TARGETS_KEPT = 8


class PullSpec(NamedTuple):
    """All that a binding depends on in a call, apart from the tensors."""

    leaves: list[str]
    values: list[str]
    # The class of the first leaf. It keeps a model apart from its state dict, which has the same
    # memory but needs a fingerprint of its own.
    first_class: type
    prefix: str
    # The origins that the mapping gives. Any other name comes from itself, after the prefix.
    mapped: dict[str, Origin | Inputs | None]
    cast: bool
    # Only a module's entries are looked for under other names.
    is_module: bool

    def origins(self) -> dict[str, Origin | Inputs | None]:
        return {n: self.mapped.get(n, self.prefix + n) for n in (*self.leaves, *self.values)}


class Naming(NamedTuple):
    """The origins of a target's entries, after any conversions."""

    origins: Origins
    # The names that the source lacked, and for which the conversions found something else.
    absent: Collection[str] = ()
    # The entries that have no origin. They keep their values, or get their initial ones.
    initial: Collection[str] = ()
    # If there are such entries, the names that the source had. A new one may be meant for them, as
    # when an adapter is published after its base model.
    seen: frozenset[str] = frozenset()


class KeptBinding:
    """A binding, its transfer, and the test of whether the source still fits them.

    Threads may share one, since each field that changes does so in a single step.
    """

    def __init__(self, binding: Binding, naming: Naming, prefix: str) -> None:
        self.binding, self.naming, self.transfer = binding, naming, Transfer(binding)
        self._prefix = prefix
        # The catalog's layout and revision when the binding was last found to be current.
        self._layout = self._revision = -1
        # The last result of `unused`, with the layout for which it holds.
        self._unused: tuple[int, list[str]] = -1, []

    def is_current(self, catalog: Catalog) -> bool:
        """Whether the sources are, as far as is known, those that the binding was made for."""
        layout, revision = catalog.layout, catalog.revision
        if self._revision != revision and self._tied_now(catalog) != self.binding.tied:
            return False
        if self._layout != layout:
            if not all(map(catalog.has, self.binding.infos)):
                return False
            if self._has_new_source(catalog):
                return False
        self._layout, self._revision = layout, revision
        return True

    def skipped_a_source(self, catalog: Catalog) -> bool:
        """Whether an entry that was filled in another way turns out to have its own source."""
        if self.is_current(catalog):
            return False
        is_untied = not self.binding.tied <= self._tied_now(catalog)
        return is_untied or self._has_new_source(catalog)

    def _has_new_source(self, catalog: Catalog) -> bool:
        names = catalog.known_names(self._prefix) if self.naming.initial else ()
        has_new_name = not self.naming.seen.issuperset(names)
        return has_new_name or any(map(catalog.find, self.naming.absent))

    def unused(self, catalog: Catalog) -> list[str]:
        """The source's names under the prefix that the target does not ask for."""
        (seen, names), layout = self._unused, catalog.layout
        if seen != layout:
            origins = self.naming.origins.values()
            others = set(catalog.known_names(self._prefix))
            others.difference_update(o for o in origins if type(o) is str)
            others.difference_update(
                [p.info.name for o in origins if type(o) is View for p in o.parts]
            )
            others.difference_update(*(names_in(o) for o in origins if type(o) is Inputs))
            names = sorted(others)
            self._unused = layout, names
        return list(names)

    def _tied_now(self, catalog: Catalog) -> set[str]:
        return tied_names(self.binding.target, self.naming.origins, catalog)


@dataclass(eq=False)
class KnownTarget:
    """What is remembered of a target that was pulled into with these arguments."""

    spec: PullSpec
    local: LocalTarget
    kept: KeptBinding | None = None
    # Watches the buffers of a module that no source holds.
    buffers: BufferWatch = field(default_factory=BufferWatch)


class BindingCache:
    """A reader's latest targets. The list is replaced, never changed, so it needs no lock."""

    def __init__(self) -> None:
        self._recent: list[KnownTarget] = []

    def find(self, spec: PullSpec, pointers: TensorPointers) -> KnownTarget | None:
        for known in self._recent:
            if known.spec == spec and known.local.fingerprint.fits(pointers):
                return known
        return None

    def keep(self, known: KnownTarget) -> None:
        others = (other for other in self._recent if other is not known)
        self._recent = [known, *others][:_TARGETS_KEPT]
