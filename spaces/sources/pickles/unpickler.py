"""The one unpickler for data from others. It builds what is allowed, and names what is not.

It never imports a module. A name must be in the tables of plain data, among the safe globals that
the program has given torch, or in use by the state. It calls only what such a name gave, and never
an object that the pickle has built. It changes only objects that the pickle has built, and never a
class, a function or a member of an enum. So the only code that sees a file's data is that of the
tables, and that with which the program's own classes unpickle themselves.
"""

from __future__ import annotations

import argparse
import enum
import gc
import inspect
import io
import pickle
import sys
import types
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from functools import cached_property
from mmap import mmap
from typing import Any

import numpy as np
import torch
from torch.torch_version import TorchVersion

from spaces.sources.pickles import arrays, plain, tensors
from spaces.sources.pickles.machine import (
    TRUST_ADVICE,
    WORK_PER_BYTE,
    Inert,
    Machine,
    RefusedError,
    size_of,
    too_deep,
)
from spaces.sources.pickles.plain import Global, require
from spaces.sources.pickles.trust import Trust
from spaces_core.errors import CheckpointError
from spaces_core.limits import MAX_DEPTH

# The items that a value may have beyond what its size explains, counting shared ones each time.
FREE_ITEMS = 1 << 24


_GLOBALS = tensors.GLOBALS | arrays.GLOBALS | plain.GLOBALS
_GETATTR = Global(None)
_CONTAINERS = (tuple, list, dict, set, frozenset, deque, argparse.Namespace, types.SimpleNamespace)
_SCALARS = frozenset({bool, float, type(None)})
# Python frees these by recursion in C, so a long chain of them would crash the process.
_RECURSIVE, _MOST_LINKS = (deque, defaultdict, np.ndarray), 10_000
# Pickling or copying an object would call these attributes of it.
_HOOKS = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__deepcopy__")
_SHARED = (type, types.FunctionType, types.MethodType, types.ModuleType, enum.Enum)


class Unpickler(Machine):
    """Loads the pickles in `data`, and raises `CheckpointError` for all that goes wrong.

    `where` begins each error, and `advice` says how to lift a refusal. `stand_ins` replace globals,
    by module and name. With `inert`, a global that is not allowed gives `Inert` records.
    """

    def __init__(
        self,
        data: bytes | mmap,
        where: str,
        trust: Trust | None = None,
        *,
        stand_ins: Mapping[str, Any] | None = None,
        persistent_load: Callable[[Any], Any] | None = None,
        inert: bool = False,
        more_bytes: int = 0,
        advice: str = TRUST_ADVICE,
    ) -> None:
        super().__init__(data, more_bytes)
        self._where, self._trust, self._advice = where, trust or Trust(), advice
        self._stand_ins, self._persistent_load = stand_ins or {}, persistent_load
        self._inert = inert
        # The names that have given `Inert` records.
        self.refused: list[str] = []
        # By the id of each global that was found: itself, its name, and what calling it does.
        self._found: dict[int, tuple[Any, str, Callable[..., Any] | None]] = {}
        # The objects that calls have built, by their ids, and the ids of those with a state.
        self._made: dict[int, Any] = {}
        self._built: set[int] = set()
        self._links: set[int] = set()

    def load(self, start: int = 0) -> Any:
        """The value of the pickle at this offset."""
        try:
            if self._trust.everything:
                return self._load_trusted(start)
            value = self.run(start)
            if _measure(value, _size, {})[0] > FREE_ITEMS + WORK_PER_BYTE * self.nbytes:
                raise RefusedError("it repeats its parts far more often than its size explains")
            return value
        except CheckpointError:
            raise
        except Exception as error:
            cause = str(error) if isinstance(error, RefusedError) else repr(error)[:300]
            if self._trust.everything:
                raise unpickling_failed(self._where, cause) from error
            raise CheckpointError(
                f"{self._where} was not loaded: {cause}. {self._advice}"
            ) from None

    def find(self, module: str, name: str) -> Any:
        module = plain.OLD_MODULES.get(module, module)
        name = plain.OLD_BUILTINS.get(name, name) if module == "builtins" else name
        full, make = f"{module}.{name}", None
        if full in self._stand_ins:
            value, make = self._stand_ins[full], _called(self._stand_ins[full])
        elif full == "builtins.getattr":
            value, make = _GETATTR, Unpickler._attribute
        elif full in _GLOBALS:
            known = _GLOBALS[full]
            value, make = known if known.value is None else known.value, known.make
        elif full in self._safe_globals:
            value = self._safe_globals[full]
            make = None if tensors.is_never_called(value) else _called(value)
        else:
            value = _imported(module, name)
            if id(value) not in self._trust.usage.named:
                return self._refuse(full)
            if _name_of(value) in _GLOBALS:
                # Under another name, a class of the tables must not lose its checks.
                return self.find(value.__module__, value.__qualname__)
            make = _called(value) if id(value) in self._trust.usage.makers else None
        self._found.setdefault(id(value), (value, full, make))
        return value

    def call(self, maker: Any, args: Any) -> Any:
        if type(maker) is Inert:
            return super().call(maker, args)
        _, name, make = self._found.get(id(maker), (None, type(maker).__qualname__, None))
        if make is None:
            return self._refuse(name)
        require(type(args) is tuple, "an object")
        self._pay_in_full(args)
        return self._note(make(self, *args))

    def new(self, kind: Any, args: Any, keywords: Any = None) -> Any:
        if type(kind) is Inert:
            return super().new(kind, args)
        require(id(kind) in self._found and isinstance(kind, type), "an object")
        if kind is TorchVersion:
            require(type(args) is tuple and [*map(type, args)] == [str], "a version")
        elif not (kind in plain.BLANK and args == ()) and not self._is_own(kind):
            return self._refuse(self._found[id(kind)][1])
        require(not issubclass(kind, (torch.Tensor, np.ndarray)), "an array")
        self._pay_for(args)
        return self._note(kind.__new__(kind, *args, **keywords or {}))

    def build(self, target: Any, state: Any, memo: dict[int, Any]) -> Any:
        kind = type(target)
        if kind is Inert:
            return super().build(target, state, memo)
        if isinstance(target, np.dtype):
            self._pay_in_full(state)
            return self._in_place_of(target, arrays.with_state(self, target, state), memo)
        require(id(target) in self._made and id(target) not in self._built, "an object")
        self._built.add(id(target))
        self._pay_for(state if type(state) is tuple else (state,))
        if isinstance(target, np.ndarray):
            self._count_links(target, arrays.check_array_state(self, target, state))
        elif isinstance(target, arrays.GENERATORS):
            arrays.check_generator_state(state)
        elif kind in plain.STATE_FORMS:
            require(plain.STATE_FORMS[kind](state), kind.__name__)
        elif kind not in (*plain.WITH_STATE, torch.Generator, np.random.SeedSequence):
            require(not isinstance(target, torch.Tensor) and self._is_own(kind), kind.__name__)
        elif isinstance(target, dict):
            # An attribute could hide a method, such as `items`.
            require(type(state) is dict and state.keys().isdisjoint(dir(kind)), kind.__name__)
        _set_state(target, state)
        return target

    def check_target(self, target: Any, items: list[Any]) -> None:
        kind = type(target)
        is_open = kind in plain.WITH_ITEMS or self._is_own(kind)
        is_array = isinstance(target, (torch.Tensor, np.ndarray))
        require(id(target) in self._made and is_open and not is_array, kind.__name__)
        self._count_links(target, items)

    def persistent(self, identity: Any) -> Any:
        if self._persistent_load is None:
            raise RefusedError("it refers to data outside itself")
        return self._persistent_load(identity)

    @cached_property
    def _safe_globals(self) -> dict[str, Any]:
        added: list[Any] = torch.serialization.get_safe_globals()
        return {
            one[1] if isinstance(one, tuple) else _name_of(one): (
                one[0] if isinstance(one, tuple) else one
            )
            for one in added
        }

    def _is_own(self, kind: type) -> bool:
        """Whether the program vouches for a class, which is then unpickled in the usual way."""
        if _name_of(kind) in _GLOBALS:
            return False
        is_safe = any(kind is one for one in self._safe_globals.values())
        return is_safe or id(kind) in self._trust.usage.classes

    def _attribute(self, owner: Any, name: Any) -> Any:
        """Pickle uses getattr for nested classes, bound methods and some members of enums."""
        require(type(name) is str, "an attribute")
        if type(owner) is Inert:
            return Inert(owner.name)
        if isinstance(owner, enum.EnumMeta) and name in owner.__members__:
            return owner.__members__[name]
        if isinstance(owner, type):
            return self.find(owner.__module__, f"{owner.__qualname__}.{name}")
        if (type(owner), name) in self._trust.usage.methods:
            return getattr(owner, name)
        return self._refuse(f"{_name_of(type(owner))}.{name}")

    def _refuse(self, name: str) -> Inert:
        if not self._inert:
            raise RefusedError(
                f"it needs {name[:200]!r}, which would run code and which the state does not use. "
                "If that is a safe class, pass it to `torch.serialization.add_safe_globals`"
            )
        self.refused.append(name)
        return Inert(name)

    def _pay_for(self, args: Any) -> None:
        require(type(args) is tuple, "an object")
        self.spend(len(args) + sum(map(_size, args)))

    def _pay_in_full(self, value: Any) -> None:
        """Pay for all that is inside a value, which the code that gets it may hash or copy."""
        self.spend(_measure(value, _work, {})[0])

    def _note(self, made: Any) -> Any:
        if not isinstance(made, _SHARED) and id(made) not in self._found:
            self._made[id(made)] = made
        return made

    def _in_place_of(self, old: object, new: object, memo: dict[int, Any]) -> object:
        """Later references go through the memo, whose newest slot with `old` is the one meant."""
        for slot in reversed(memo):
            self.spend(1)
            if memo[slot] is old:
                memo[slot] = new
                break
        return new

    def _count_links(self, target: Any, items: list[Any]) -> None:
        if isinstance(target, _RECURSIVE) and any(isinstance(one, _RECURSIVE) for one in items):
            self._links.add(id(target))
            if len(self._links) > _MOST_LINKS:
                raise too_deep()

    def _load_trusted(self, start: int) -> Any:
        stand_ins, persistent = self._stand_ins, self.persistent

        class Trusting(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                full = f"{module}.{name}"
                if full in stand_ins:
                    return stand_ins[full]
                if full.startswith("torch.") and full.endswith("Storage") and full in _GLOBALS:
                    return _GLOBALS[full].value
                return super().find_class(module, name)

            def persistent_load(self, identity: Any) -> Any:
                return persistent(identity)

        stream: Any = io.BytesIO(self._data) if isinstance(self._data, bytes) else self._data
        stream.seek(start)
        value = Trusting(stream).load()
        self.end = stream.tell()
        return value


def unpickling_failed(where: str, cause: object) -> CheckpointError:
    return CheckpointError(
        f"{where} cannot be unpickled: {cause}. Make its classes importable, or leave the key out."
    )


def _called(maker: Any) -> Callable[..., Any]:
    return lambda _, *args: maker(*args)


def _name_of(value: Any) -> str:
    return f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', '')}"


def _imported(module: str, name: str) -> Any:
    """What a name means in a module that is already imported. The look-up runs no code."""
    found: object = sys.modules.get(module)
    for part in name.split("."):
        found = inspect.getattr_static(found, part, None)
        found = found.__func__ if isinstance(found, staticmethod) else found
    return found


def _set_state(target: Any, state: Any) -> None:
    """As pickle does, but the method comes from the class, where the file cannot have put it."""
    setter = getattr(type(target), "__setstate__", None)
    if setter is not None:
        setter(target, state)
        return
    attributes, slots = state if type(state) is tuple else (state, None)
    if attributes:
        require(type(attributes) is dict and attributes.keys().isdisjoint(_HOOKS), "an object")
        vars(target).update(attributes)
    if slots:
        tensors.check_attributes(slots)
        for name, value in dict.items(slots):
            setattr(target, name, value)


def _size(value: Any) -> int:
    if isinstance(value, torch.Tensor):
        has_data = type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_meta
        return 1 + value.numel() if has_data and value.layout is torch.strided else 1
    return 1 + value.size if isinstance(value, np.ndarray) else size_of(value)


def _work(value: Any) -> int:
    """A range takes no room until something goes through it."""
    return 1 + len(value) if type(value) is range else _size(value)


def _measure(
    value: Any, cost: Callable[[Any], int], seen: dict[int, tuple[int, int]], room: int = MAX_DEPTH
) -> tuple[int, int]:
    """A value's size and depth as a walk meets it, with shared parts counted each time."""
    is_objects = isinstance(value, np.ndarray) and value.dtype == object
    if not is_objects and not isinstance(value, _CONTAINERS):
        return cost(value), 0
    if id(value) not in seen:
        if not room:
            raise too_deep()
        seen[id(value)] = size, depth = 1, 0
        for part in value.flat if is_objects else gc.get_referents(value):
            if type(part) is int or type(part) in _SCALARS:
                size += 1
            else:
                inner = _measure(part, cost, seen, room - 1)
                size, depth = size + inner[0], max(depth, inner[1])
        seen[id(value)] = size, depth + 1
    if seen[id(value)][1] > room:
        raise too_deep()
    return seen[id(value)]
