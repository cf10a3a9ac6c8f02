"""Finds out where a model's loader copies each tensor, by running it on tensors with no data.

The run changes nothing: each write to memory that existed before it is noted and skipped, and the
modules get their attributes back. A tensor counts as traced only if the loader does nothing with it
but copy ranges of it into parameters, and nothing else with those parameters but zero their
padding. Making those copies is then the same as running the loader. All other tensors are left to
the loader itself.
"""

from __future__ import annotations

import gc
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple, NoReturn

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from spaces.adapters.conversions import moved, windows
from spaces_client.plan.views import View
from spaces_core.dtypes import dtype_name
from spaces_core.errors import LayoutError
from spaces_core.geometry.boxes import Box, Shape
from spaces_core.manifest import TensorInfo

# A reshape can cut a view into a part for each row, and then the loader is faster.
_MAX_PARTS = 64
_META = torch.device("meta")
# These take only the shape and the dtype of the tensor that they are given.
_BLIND = frozenset({"empty_like", "zeros_like", "ones_like", "new_empty", "new_zeros", "new_ones"})


class Region(NamedTuple):
    """Some elements of a parameter or a buffer, wherever its memory may be."""

    owner: str
    offset: int
    shape: Shape
    stride: Shape

    def of(self, owner: torch.Tensor) -> torch.Tensor:
        start = owner.storage_offset() + self.offset
        return owner.detach().as_strided(self.shape, self.stride, start)


@dataclass
class Rehearsal:
    # For each traced tensor, its boxes and where they go. The loader ignores one that has none.
    copies: dict[str, list[tuple[Box, Region]]] = field(default_factory=dict)
    zeros: set[Region] = field(default_factory=set)
    # The layouts of the regions' owners, for which alone the regions hold.
    layouts: dict[str, tuple[object, ...]] = field(default_factory=dict)
    # The parameters that get values, traced or not. None if the run could not be finished.
    filled: set[str] | None = None
    # Whether the loader leaves something on the modules, as it may on its first run.
    sets_attributes: bool = False


class _Untraceable(Exception):
    """The loader needs real tensors to go on."""


class _StandIn(torch.Tensor):
    """A tensor with no data, made from those in `sources`. `elements` says how, if it is known."""

    sources: frozenset[str]
    elements: View | None

    @classmethod
    def __torch_dispatch__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """The recorder comes first, but only on the thread that has entered it."""
        raise _Untraceable

    def _needs_data(self, *_: object, **__: object) -> NoReturn:
        raise _Untraceable

    data_ptr = numpy = tolist = untyped_storage = _needs_data


def layout_of(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype


def _memory(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _extent(tensor: torch.Tensor) -> range:
    start = int(tensor.storage_offset())
    return range(start, start + _reach(tensor.shape, tensor.stride()))


def _casts_plainly(one: torch.dtype, other: torch.dtype) -> bool:
    return one == other or all(d.is_floating_point and d.itemsize > 1 for d in (one, other))


class _Recorder(TorchDispatchMode):
    def __init__(self, owners: Mapping[str, torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._owners: dict[int, list[tuple[str, torch.Tensor]]] = defaultdict(list)
        for name, tensor in owners.items():
            self._owners[_memory(tensor)].append((name, tensor))
        # The memory of the tensors that the loader has made for itself.
        self._scratch: set[int] = set()
        self.stand_ins: weakref.WeakValueDictionary[int, _StandIn] = weakref.WeakValueDictionary()
        self.copies: dict[str, dict[tuple[Box, Region], None]] = defaultdict(dict)
        self.zeros: set[Region] = set()
        # For each owner that is written, the tensors that are known to go into it.
        self.writers: dict[str, set[str]] = defaultdict(set)
        # The tensors and the owners with which the loader does more than copy.
        self.untraced: set[str] = set()
        self.reworked: set[str] = set()

    def stand_in(
        self, sources: frozenset[str], shape: Shape, dtype: torch.dtype, view: View | None = None
    ) -> _StandIn:
        # Loaders hand tensors of the CPU to other threads.
        made = torch.Tensor._make_wrapper_subclass(_StandIn, shape, dtype=dtype, device=_META)
        made.sources, made.elements = sources, view
        self.stand_ins[id(made)] = made
        return made

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if func.is_view and not isinstance(args[0], _StandIn):
            return func(*args, **kwargs)
        if name == "copy_" and isinstance(args[1], _StandIn) and self._copy(*args[:2]):
            return args[0]
        tensors = [one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
        real = [one for one in tensors if not isinstance(one, _StandIn)]
        sources = frozenset(chain(*(t.sources for t in tensors if isinstance(t, _StandIn))))
        if (
            not real
            and sources
            and (result := self._moved(name, sources, args, kwargs)) is not None
        ):
            return result
        is_zeroing = name == "zero_" or (name == "fill_" and len(tensors) == 1 and args[1] == 0)
        if is_zeroing and real and (region := self._region(args[0])):
            self.zeros.add(region)
            return args[0]
        if name not in _BLIND:
            self.untraced |= sources
            self.reworked.update(*(self._owners_of(one) for one in real if one.numel()))
        if func._schema.is_mutable:
            return self._write(func, args, kwargs, sources)
        return self._compute(func, args, kwargs, sources)

    def _owners_of(self, tensor: torch.Tensor) -> list[str]:
        return [name for name, _ in self._owners.get(_memory(tensor), ())]

    def _region(self, tensor: torch.Tensor) -> Region | None:
        start = int(tensor.storage_offset())
        for name, owner in self._owners.get(_memory(tensor), ()):
            inside = _extent(owner)
            fits = not tensor.numel() or (start in inside and _extent(tensor)[-1] in inside)
            if fits and owner.dtype == tensor.dtype:
                return Region(name, start - inside.start, tuple(tensor.shape), tensor.stride())
        return None

    def _copy(self, target: torch.Tensor, source: _StandIn) -> bool:
        """Note a copy into the model, and say whether it is a plain one."""
        if target.shape != source.shape:
            # It raises as the copy would, unless that is a broadcast.
            _on_meta(source).expand(target.shape)
            return False
        view = source.elements
        if view is None or isinstance(target, _StandIn) or not (whole := self._region(target)):
            return False
        if not _casts_plainly(target.dtype, source.dtype) or len(view.parts) > _MAX_PARTS:
            return False
        for name, box, window in windows(view, target):
            region = self._region(window)
            assert region is not None
            self.copies[name][box, region] = None
            self.writers[whole.owner].add(name)
        return True

    def _moved(self, name: str, sources: frozenset[str], args: Any, kwargs: Any) -> Any:
        """The result of an operation that only moves known elements, or else None."""
        first = tree_leaves(args)[0]
        if name == "new_zeros" or kwargs.get("dtype") not in (None, first.dtype):
            return None
        with suppress(KeyError, TypeError, AttributeError, ValueError, IndexError):
            result = moved(name, tree_map_only(_StandIn, lambda t: t.elements, args), kwargs)
            if isinstance(result, View):
                return self.stand_in(sources, result.shape, first.dtype, result)
            return [self.stand_in(sources, one.shape, first.dtype, one) for one in result]
        return None

    def _write(self, func: Any, args: Any, kwargs: Any, sources: frozenset[str]) -> Any:
        given = dict(zip((one.name for one in func._schema.arguments), args)) | kwargs
        written = [one for one in func._schema.arguments if one.is_write]
        targets = [t for one in written for t in tree_leaves(given.get(one.name)) if t is not None]
        real = [target for target in targets if not isinstance(target, _StandIn)]
        if not sources and all(_memory(target) in self._scratch for target in real):
            return self._compute(func, args, kwargs, sources)
        for owner in chain(*map(self._owners_of, real)):
            self.writers[owner] |= sources
        if len(func._schema.returns) > 1:
            raise _Untraceable
        return targets[0] if func._schema.returns else None

    def _compute(self, func: Any, args: Any, kwargs: Any, sources: frozenset[str]) -> Any:
        if sources and func is torch.ops.aten._local_scalar_dense.default:
            return 1
        if sources:
            blank = tree_map_only(torch.Tensor, _on_meta, (args, kwargs))
            args, kwargs = tree_map_only(torch.device, lambda _: _META, blank)
        try:
            result = func(*args, **kwargs)
        except RuntimeError as error:
            # A range that does not exist is the tensor's fault. All else may be the stand-in's.
            if func.is_view:
                raise
            raise _Untraceable from error
        if sources:
            return tree_map_only(
                torch.Tensor, lambda t: self.stand_in(sources, tuple(t.shape), t.dtype), result
            )
        made = (one for one in tree_leaves(result) if isinstance(one, torch.Tensor))
        self._scratch.update(_memory(one) for one in made if not self._owners_of(one))
        return result

    def outcome(self, names: Mapping[str, object], owners: Mapping[str, torch.Tensor]) -> Rehearsal:
        """Spread what is untraced to all that shares an owner with it."""
        written: dict[str, list[Region]] = defaultdict(list)
        copied = (region for found in self.copies.values() for _, region in found)
        for region in chain(copied, self.zeros):
            if all(region.shape):
                written[region.owner].append(region)
        # Where writes overlap, their order matters.
        reworked = self.reworked | {one for one in written if _may_overlap(written[one])}
        untraced = set(self.untraced)
        while True:
            untraced.update(*(self.writers.get(owner, ()) for owner in reworked))
            more = {one for one, fed in self.writers.items() if not untraced.isdisjoint(fed)}
            if more <= reworked:
                break
            reworked |= more
        copies = {name: list(self.copies.get(name, ())) for name in names if name not in untraced}
        zeros = {one for one in self.zeros if one.owner not in reworked and all(one.shape)}
        layouts = {one: layout_of(owners[one]) for one in written if one not in reworked}
        return Rehearsal(copies, zeros, layouts, set(self.writers))


def _may_overlap(regions: list[Region]) -> bool:
    """False if the regions lie one after another, or side by side as columns of the same rows."""
    unended: list[Region] = []
    for later in sorted(regions):
        unended = [r for r in unended if r.offset + _reach(r.shape, r.stride) > later.offset]
        row = max(later.stride, default=0)
        for earlier in unended:
            if not row or max(earlier.stride, default=0) != row:
                return True
            if not _width(earlier) <= (later.offset - earlier.offset) % row <= row - _width(later):
                return True
        unended.append(later)
    return False


def _width(region: Region) -> int:
    """The elements that a region spans within one step of its largest stride."""
    outer = max(region.stride, default=0)
    return _reach(region.shape, [0 if step == outer else step for step in region.stride])


def _reach(shape: Sequence[int], stride: Sequence[int]) -> int:
    return 1 + sum((length - 1) * step for length, step in zip(shape, stride))


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


@contextmanager
def _undoing(model: torch.nn.Module) -> Iterator[Callable[[], bool]]:
    """Put back what the block assigns to the modules. Gives a test for whether there is any."""
    tables = [t for one in model.modules() for t in (vars(one), one._parameters, one._buffers)]
    before: list[tuple[Any, dict[str, Any]]] = [(table, dict(table)) for table in tables]

    def has_changed() -> bool:
        return any(
            key not in old or old[key] is not value
            for table, old in before
            for key, value in table.items()
        )

    try:
        yield has_changed
    finally:
        for table, old in before:
            for key in table.keys() - old.keys():
                del table[key]
            table.update(old)


def rehearse(
    model: torch.nn.Module,
    load: Callable[[Iterator[tuple[str, torch.Tensor]]], object],
    tensors: Mapping[str, tuple[Shape, torch.dtype]],
) -> Rehearsal:
    """Run `load` on stand-ins for a checkpoint's tensors. It raises if the loader refuses one."""
    owners = dict(chain(model.named_parameters(), model.named_buffers()))
    aliases = {name: owner.data for name, owner in owners.items()}
    recorder, current = _Recorder(owners), ""

    def stand_ins() -> Iterator[tuple[str, torch.Tensor]]:
        nonlocal current
        for current, (shape, dtype) in tensors.items():
            view = View.whole(TensorInfo(current, shape, dtype_name(dtype)))
            yield current, recorder.stand_in(frozenset([current]), shape, dtype, view)

    with _undoing(model) as has_changed:
        try:
            # In inference mode, torch would not break its operations down into the few known ones.
            with torch.inference_mode(False), torch.no_grad(), recorder:
                load(stand_ins())
        except Exception as error:
            if isinstance(error, _Untraceable) or "incompatible tensor type" in str(error):
                return Rehearsal()
            shape = list(tensors[current][0]) if current else []
            raise LayoutError(
                f"The engine's loader refuses {current!r} of shape {shape}, with "
                f"{type(error).__name__}: {error}. Check that the engine has the trainer's config."
            ) from error
        finally:
            rebound = [name for name in owners if not _is_alias(owners[name], aliases[name])]
            for name in rebound:
                owners[name].data = aliases[name]
        if recorder.stand_ins:
            gc.collect()
        # The loader has kept these, for a use that has not been seen.
        recorder.untraced.update(*(one.sources for one in recorder.stand_ins.values()))
        if rebound:
            return Rehearsal()
        found = recorder.outcome(tensors, owners)
        found.sets_attributes = has_changed()
        return found


def _is_alias(one: torch.Tensor, other: torch.Tensor) -> bool:
    return _memory(one) == _memory(other) and layout_of(one) == layout_of(other)
