"""`verify`: a pull that compares its target where it would have written to it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from spaces.binding.binding import Binding
from spaces.binding.cache import BindingCache, KeptBinding
from spaces.binding.computed import Computation, ComputedEntry
from spaces.binding.mapping import NameMap
from spaces.pulling.checksums import checksums_of
from spaces.pulling.pull import Pull
from spaces.pulling.target import Target, TargetItems
from spaces.sources.catalog import Catalog
from spaces.sources.source import Source
from spaces.sources.space import SpacePin
from spaces_client.client import Batch, Meter, Outcome, VersionConstraint
from spaces_core.errors import SettingError, TensorNotFoundError, WeightsDifferError
from spaces_core.host.tensors import allocate
from spaces_core.threads.operation import Operation
from spaces_core.wording import abbreviate


def verify(
    source: Source,
    bindings: BindingCache,
    target: Target,
    prefix: str,
    mapping: NameMap | None,
    cast: bool,
    wanted: VersionConstraint,
    op: Operation,
) -> int:
    """Give the version that the target holds, or raise."""
    items = TargetItems(target)
    return _Verification(source, bindings, items, prefix, mapping, cast, op).compare(op, wanted)


class _Verification(Pull):
    def compare(self, op: Operation, wanted: VersionConstraint) -> int:
        spec = self._target.known.spec
        if not spec.leaves and not spec.values:
            raise SettingError(
                "The target has nothing to compare, so verify would prove nothing. Pass the module "
                "or the state dict that was pulled into, and map some of it to other than None."
            )
        self._op, self._wanted = op, wanted
        outcome, _ = self._bind_and_fetch(self._source.catalog(op, fresh=False))
        return outcome.version

    def _fetch(self, kept: KeptBinding, catalog: Catalog) -> tuple[Outcome, list[str]] | None:
        binding, known = kept.binding, self._target.known
        if kept.naming.initial:
            raise TensorNotFoundError(
                f"{self._source} lacks {abbreviate(list(map(repr, kept.naming.initial)))}, so "
                "verify cannot check them. To check the rest, map those entries to None."
            )
        batch, windows = kept.transfer.comparison(self._target.pointers.tensors)
        others = [*binding.values.values(), *binding.inputs]
        compare = partial(self._compare, binding, batch, windows)
        outcome, differing = self._source.run_pinned(
            compare, others, self._op, self._wanted, batch=batch
        )
        if binding.tied or kept.naming.absent:
            catalog.catch_up(self._op)
            if kept.skipped_a_source(catalog):
                return None
        known.kept = kept
        self._bindings.keep(known)
        names = [name for name in (*known.spec.leaves, *known.spec.values) if name in differing]
        if self._target.empty_dicts:
            # A pull would add these.
            unused = (name.removeprefix(known.spec.prefix) for name in kept.unused(catalog))
            names += (name for name in unused if name.startswith(tuple(self._target.empty_dicts)))
        if names:
            raise WeightsDifferError.of(names, outcome.version)
        return outcome, []

    def _compare(
        self, binding: Binding, batch: Batch, windows: list[int], pin: Source
    ) -> tuple[Outcome, set[str]]:
        """Gives the pin's version, and the names of the entries that differ from it."""
        local, tensors, op = binding.target, self._target.pointers.tensors, self._op
        compare = _by_checksums if isinstance(pin, SpacePin) else _by_reading
        differing = {local.names[windows[index]] for index in compare(pin, batch, op)}
        for name, data in zip(binding.values, pin.read(list(binding.values.values()), op=op)):
            container, key = self._target.places[name]
            theirs = pin.decode(binding.values[name].parts[0].info.name, data)
            if not _is_same_value(container[key], theirs):
                differing.add(name)
        differing.update(*(tie for tie in local.ties if not differing.isdisjoint(tie)))
        computation = _Recomputation(local, tensors, self._target.functions, binding.cast)
        computation.differing = differing
        computation.run(binding.computed, pin, op, Meter())
        return Outcome(pin.version, pin.run_id), differing


class _Recomputation(Computation):
    """No holder can run the user's function. So each entry is computed again, beside the target."""

    differing: set[str]

    def _compute(
        self, entry: ComputedEntry, inputs: list[torch.Tensor], out: list[torch.Tensor]
    ) -> None:
        right = list(map(_scratch_like, out))
        super()._compute(entry, inputs, right)
        if checksums_of(right) != checksums_of(out):
            self.differing.add(entry.name)


def _by_checksums(pin: Source, batch: Batch, op: Operation) -> Iterator[int]:
    """Yield the indices of the tensors that differ from their views."""
    batch.differing = {}
    pin.fill(batch, op, once=True)
    # Any earlier attempt was spoiled.
    yield from next(reversed(batch.differing.values()), ())


def _by_reading(pin: Source, batch: Batch, op: Operation) -> Iterator[int]:
    """Files have no holder that could compute a checksum."""
    for index, (view, tensor) in enumerate(zip(batch.key[0], batch.tensors)):
        right = _scratch_like(tensor)
        pin.fill(Batch([view], [right], new=True), op, once=True)
        if checksums_of([right]) != checksums_of([tensor]):
            yield index


def _is_same_value(ours: Any, theirs: Any) -> bool:
    """A checkpoint's plain value may have tensors and arrays in it."""
    if isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor):
        is_alike = (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        return is_alike and checksums_of([ours]) == checksums_of([theirs])
    if isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray):
        return ours.dtype == theirs.dtype and _is_same_value(ours.tolist(), theirs.tolist())
    if any(isinstance(one, (torch.Tensor, np.ndarray)) for one in (ours, theirs)):
        return False
    if isinstance(ours, Mapping) and isinstance(theirs, Mapping):
        has_keys = ours.keys() == theirs.keys()
        return has_keys and all(_is_same_value(ours[key], theirs[key]) for key in ours)
    if isinstance(ours, (list, tuple)) and isinstance(theirs, (list, tuple)):
        return len(ours) == len(theirs) and all(map(_is_same_value, ours, theirs))
    # A NaN is not equal to itself.
    return bool(ours == theirs or (ours != ours and theirs != theirs))


def _scratch_like(tensor: torch.Tensor) -> torch.Tensor:
    return allocate(tuple(tensor.shape), tensor.dtype, tensor.device)
