"""What a load may build besides plain data: everything, or the classes that its state uses."""

from __future__ import annotations

import copyreg
import dataclasses
import enum
import pickle
import types
import typing
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch


class Trust:
    """With `everything`, a pickle may run any code. `own_values` lists the state's own values."""

    def __init__(
        self, everything: bool = False, own_values: Callable[[], Iterable[object]] = tuple
    ) -> None:
        self.everything, self._own_values = everything, own_values

    @cached_property
    def usage(self) -> Usage:
        """Most checkpoints hold only plain data, and their loads never ask for this."""
        usage = Usage()
        for value in self._own_values():
            # A value that cannot be pickled was not saved either.
            with suppress(Exception):
                usage.dump(value)
        return usage


class _Nowhere:
    def write(self, data: object) -> None:
        pass


class Usage(pickle.Pickler):
    """Notes how the values that it pickles use classes and functions. Each table is keyed by id.

    A checkpoint may use them only in the same way. So a function that the state merely holds is
    never called, and a class that it merely holds gets no instance.
    """

    def __init__(self) -> None:
        # The protocol of torch.save.
        super().__init__(_Nowhere(), protocol=2)
        # All that is pickled by its name.
        self.named: dict[int, object] = {}
        # The classes that have an instance, and the callables that rebuild an instance.
        self.classes: dict[int, type] = {}
        self.makers: dict[int, object] = {}
        # The bound methods, by their object's class and their name.
        self.methods: set[tuple[type, str]] = set()

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, (type, types.FunctionType)):
            self.named[id(value)] = value
            return NotImplemented
        self._add_class(kind)
        # Their data says nothing about classes, and a storage would bring in torch.load.
        if isinstance(value, (torch.Tensor, torch.UntypedStorage, torch.TypedStorage)):
            return list, ([vars(value)],)
        if isinstance(value, np.ndarray) and kind is np.ndarray and not value.dtype.hasobject:
            return list, ()
        reducer: Any = copyreg.dispatch_table.get(kind)
        reduced = reducer(value) if reducer else value.__reduce_ex__(2)
        if isinstance(reduced, str):
            self.named[id(value)] = value
        elif reduced[0] is getattr:
            self.methods.add((type(reduced[1][0]), reduced[1][1]))
        elif _package(reduced[0]) in {_package(base) for base in kind.__mro__} - {"builtins"}:
            self.makers[id(reduced[0])] = reduced[0]
        return reduced

    def _add_class(self, kind: type) -> None:
        if id(kind) in self.classes or kind.__module__ == "builtins":
            return
        self.named[id(kind)] = self.classes[id(kind)] = kind
        if issubclass(kind, enum.Enum):
            self.makers[id(kind)] = kind
        elif dataclasses.is_dataclass(kind):
            # A fresh field is often None or empty, where the saved one has what its type says.
            with suppress(Exception):
                self._add_hinted(typing.get_type_hints(kind).values())

    def _add_hinted(self, hints: Iterable[Any]) -> None:
        for hint in hints:
            self._add_hinted(typing.get_args(hint))
            is_class = isinstance(hint, type) and typing.get_origin(hint) is None
            if is_class and (dataclasses.is_dataclass(hint) or issubclass(hint, enum.Enum)):
                self._add_class(hint)


def _package(value: object) -> str:
    return str(getattr(value, "__module__", None) or "builtins").partition(".")[0].lstrip("_")
