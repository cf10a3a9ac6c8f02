"""The standard library's classes that count as plain data, and how each may be built.

A constructor gets only the kinds of arguments that pickle writes for it. With others, many would
allocate or iterate without bound, as `bytearray(2**40)` and `set(range(2**40))` do.

Nothing may index an argument or call its methods before it has checked the argument's exact type.
A `defaultdict` or a namespace in its place would call a function that the file has chosen.
"""

from __future__ import annotations

import argparse
import collections
import datetime
import decimal
import fractions
import io
import pathlib
import random
import re
import types
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

from spaces.sources.pickles.machine import Machine, RefusedError

_NONE = type(None)


class Global(NamedTuple):
    """A name that every pickle may use. It is not callable, so a value cannot smuggle it out."""

    # What the name gives. With None, the name can only be called.
    value: Any
    # Builds an object from the machine and the pickle's arguments. With None, calls are refused.
    make: Callable[..., Any] | None = None


def require(condition: object, what: str) -> None:
    if not condition:
        raise RefusedError(f"it builds {what} in a way that pickle does not")


def taking(maker: Any, *kinds: type) -> Global:
    """A class or a function whose arguments must all be of these exact types."""

    def make(_: Machine, *args: Any) -> Any:
        require(all(type(one) in kinds for one in args), maker.__name__)
        return maker(*args)

    return Global(maker if isinstance(maker, type) else None, make)


def _set(machine: Machine, items: Any = ()) -> set[Any]:
    require(type(items) in (list, tuple), "a set")
    return machine.set_of(items, set())


def _ordered_dict(machine: Machine, pairs: Any = ()) -> Any:
    require(type(pairs) in (list, tuple), "an OrderedDict")
    made: Any = collections.OrderedDict()
    for key, value in pairs:
        machine.check_key(made, key)
        made[key] = value
    return made


def _defaultdict(_: Machine, factory: Any = None) -> Any:
    return collections.defaultdict(factory)


def _deque(_: Machine, items: Any = (), most: Any = None) -> Any:
    require(type(items) is tuple and not items, "a deque")
    return collections.deque(maxlen=most)


def _encode(_: Machine, text: Any, encoding: Any) -> bytes:
    require(type(text) is str and type(encoding) is str and encoding == "latin1", "bytes")
    return bytes(text, "latin1")


def _fraction(_: Machine, *args: Any) -> fractions.Fraction:
    if len(args) == 1 and type(args[0]) is str:
        require(re.fullmatch(r"-?\d{1,4000}(/\d{1,4000})?", args[0]), "a Fraction")
    else:
        require(all(type(one) is int for one in args), "a Fraction")
    return fractions.Fraction(*args)


def _type(_: Machine, value: Any) -> type:
    require(value is None, "a class")
    return _NONE


def _is_random_state(state: Any) -> bool:
    return type(state) is tuple and type(state[1]) is tuple and {*map(type, state[1])} == {int}


def _is_uuid_state(state: Any) -> bool:
    return type(state) is dict and type(state["int"]) is type(state.get("is_safe", 0)) is int


_PATHS = ("Path", "PosixPath", "PurePath", "PurePosixPath", "PureWindowsPath")

GLOBALS: dict[str, Global] = {
    **{
        f"builtins.{kind.__name__}": taking(kind)
        for kind in (bool, int, float, str, bytes, tuple, list, dict, object)
    },
    "builtins.Ellipsis": Global(...),
    "builtins.bytearray": taking(bytearray, bytes),
    "builtins.complex": taking(complex, float),
    "builtins.frozenset": Global(frozenset, lambda *args: frozenset(_set(*args))),
    "builtins.range": taking(range, int),
    "builtins.set": Global(set, _set),
    "builtins.slice": taking(slice, int, _NONE),
    "builtins.type": Global(None, _type),
    "_codecs.encode": Global(None, _encode),
    "_io.BytesIO": Global(io.BytesIO),
    "argparse.Namespace": taking(argparse.Namespace),
    "collections.Counter": taking(collections.Counter, dict),
    "collections.OrderedDict": Global(collections.OrderedDict, _ordered_dict),
    "collections.defaultdict": Global(collections.defaultdict, _defaultdict),
    "collections.deque": Global(collections.deque, _deque),
    "datetime.date": taking(datetime.date, bytes),
    "datetime.datetime": taking(datetime.datetime, bytes, datetime.timezone),
    "datetime.time": taking(datetime.time, bytes, datetime.timezone),
    "datetime.timedelta": taking(datetime.timedelta, int),
    "datetime.timezone": taking(datetime.timezone, datetime.timedelta, str),
    "decimal.Decimal": taking(decimal.Decimal, str),
    "fractions.Fraction": Global(fractions.Fraction, _fraction),
    # Python 3.13 has these classes in a module of their own.
    **{
        f"{module}.{name}": taking(getattr(pathlib, name), str)
        for module in ("pathlib", "pathlib._local")
        for name in _PATHS
    },
    "random.Random": taking(random.Random),
    "types.SimpleNamespace": taking(types.SimpleNamespace),
    "uuid.UUID": Global(uuid.UUID),
}

# The classes that pickle makes with `__new__` alone.
BLANK = (argparse.Namespace, io.BytesIO, uuid.UUID)
# The classes whose state is their attributes, or goes to a `__setstate__` that checks it.
WITH_STATE = (argparse.Namespace, io.BytesIO, types.SimpleNamespace, collections.OrderedDict)
# The classes that would go through or hash any state, each with the test of a proper one.
STATE_FORMS = {random.Random: _is_random_state, uuid.UUID: _is_uuid_state}
# The classes to which pickle adds items.
WITH_ITEMS = (collections.OrderedDict, collections.defaultdict, collections.deque)

# Protocol 2 writes the names that Python 2 had.
OLD_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
OLD_BUILTINS = {"xrange": "range", "long": "int", "unicode": "str"}
