"""NumPy's arrays, scalars, dtypes and generators, built from a pickle with every size checked.

NumPy believes the state that it is given. A dtype's state can declare raw bytes to be pointers to
objects, so each dtype is made anew by the public constructor, and is never changed afterwards.
"""

from __future__ import annotations

import re
from math import prod
from typing import Any

import numpy as np

from spaces.sources.pickles.machine import Machine
from spaces.sources.pickles.plain import Global, require
from spaces_core.limits import MAX_DIMS

_BITS = {
    f"numpy.random.{module}.{name}": getattr(np.random, name)
    for module, name in (
        ("_mt19937", "MT19937"),
        ("_pcg64", "PCG64"),
        ("_pcg64", "PCG64DXSM"),
        ("_philox", "Philox"),
        ("_sfc64", "SFC64"),
    )
}
GENERATORS = (np.random.BitGenerator, np.random.Generator, np.random.RandomState)


def _dtype(_: Machine, code: Any, *flags: Any) -> np.dtype[Any]:
    require(type(code) is str and re.fullmatch(r"[a-zA-Z]\d{1,10}", code), "a dtype")
    return np.dtype("O" if code[0] == "O" else code)


def _strings(_: Machine, coerce: Any, *missing: Any) -> Any:
    options = {"na_object": missing[0]} if missing else {}
    return np.dtypes.StringDType(coerce=bool(coerce), **options)


def with_state(machine: Machine, dtype: np.dtype[Any], state: Any) -> np.dtype[Any]:
    """A new dtype: this one, with the byte order, the fields or the unit that its state gives."""
    require(type(state) is tuple, "a dtype")
    _, order, subarray, names, fields, itemsize, _, _, *more = state
    require(order in ("<", ">", "|", "="), "a dtype")
    made: np.dtype[Any]
    if subarray is not None:
        base, shape = subarray
        made = np.dtype((_checked_dtype(machine, base), _checked_shape(shape)))
    elif names is not None:
        require(type(names) is tuple and all(type(name) is str for name in names), "a dtype")
        require(type(fields) is dict and {*map(type, fields.values())} <= {tuple}, "a dtype")
        formats = [_checked_dtype(machine, fields[name][0]) for name in names]
        offsets = [fields[name][1] for name in names]
        layout: Any = {"names": names, "formats": formats, "offsets": offsets, "itemsize": itemsize}
        # NumPy compares each field that has objects with every other field.
        machine.spend(len(names) * sum(one.hasobject for one in formats))
        made = np.dtype(layout, align=bool(state[7] & 0x80))
    elif dtype.kind in "mM":
        require(type(more[0]) is tuple and type(more[0][1]) is tuple, "a dtype")
        unit, count = more[0][1][:2]
        require(type(unit) is bytes and type(count) is int and count > 0, "a dtype")
        suffix = "" if unit == b"generic" else f"[{count}{unit.decode()}]"
        made = np.dtype(f"{order}{dtype.kind}8{suffix}")
    else:
        made = dtype.newbyteorder(order)
    return _checked_dtype(machine, made)


def _checked_dtype(machine: Machine, dtype: Any) -> np.dtype[Any]:
    """Pay for each field, since NumPy walks them all, however often one dtype is shared."""
    require(isinstance(dtype, np.dtype), "a dtype")
    level = [dtype]
    for _ in range(MAX_DIMS):
        machine.spend(len(level))
        inner = [one.base for one in level if one.subdtype]
        level = inner + [one[name] for one in level for name in one.names or ()]
        if not level:
            break
    require(not level, "a dtype")
    checked: np.dtype[Any] = dtype
    return checked


def _checked_shape(shape: Any) -> tuple[int, ...]:
    require(type(shape) is tuple and len(shape) <= MAX_DIMS, "an array")
    require(all(type(n) is int and 0 <= n < 1 << 63 for n in shape), "an array")
    return tuple(shape)


def _empty(_: Machine, kind: Any, *ignored: Any) -> Any:
    require(isinstance(kind, type) and issubclass(kind, np.ndarray), "an array")
    return np.ndarray.__new__(kind, (0,), "b")


def check_array_state(machine: Machine, array: Any, state: Any) -> list[Any]:
    """Raise unless the state has all of its array's elements. Gives the objects among them."""
    require(type(state) is tuple, "an array")
    _, shape, dtype, _, data = state[:5]
    count, dtype = prod(_checked_shape(shape)), _checked_dtype(machine, dtype)
    require(not array.size and not dtype.subdtype, "an array")
    machine.spend(count * max(1, dtype.itemsize // 8))
    if dtype.hasobject:
        require(type(data) is list and len(data) == count, "an array")
        return list(data)
    require(type(data) is bytes and len(data) == count * dtype.itemsize, "an array")
    return []


def _from_buffer(machine: Machine, data: Any, dtype: Any, shape: Any, order: Any) -> Any:
    require(type(data) in (bytes, bytearray), "an array")
    flat = np.frombuffer(data, _checked_dtype(machine, dtype)).copy()
    return flat.reshape(_checked_shape(shape), order=order)


def _scalar(machine: Machine, dtype: Any, data: Any) -> Any:
    require(
        type(data) is bytes and len(data) == _checked_dtype(machine, dtype).itemsize, "a scalar"
    )
    return np.frombuffer(bytearray(data), dtype)[0] if data else dtype.type()


def _bits(_: Machine, kind: Any = "MT19937") -> Any:
    """NumPy 1 gives the algorithm's name, and NumPy 2 its class."""
    name = kind if type(kind) is str else kind.__name__
    (found,) = (one for one in _BITS.values() if one.__name__ == name)
    return found(0)


def _around_bits(kind: Any) -> Global:
    def make(machine: Machine, bits: Any = "MT19937", _: Any = None) -> Any:
        return kind(bits if isinstance(bits, np.random.BitGenerator) else _bits(machine, bits))

    return Global(None, make)


def check_generator_state(state: Any) -> None:
    """NumPy would read its buffer at any position."""
    fields = state[0] if type(state) is tuple else state
    require(type(fields) is dict and type(fields["state"]) is dict, "a generator")
    parts = {*map(type, (*fields.values(), *fields["state"].values()))}
    require(parts <= {dict, np.ndarray, str, int, float}, "a generator")
    require(0 <= fields["state"].get("pos", 0) <= 624, "a generator")
    require(0 <= fields.get("buffer_pos", 0) <= 4, "a generator")


def _seed_sequence(_: Machine, kind: Any, checksum: Any, state: Any) -> Any:
    require(kind is np.random.SeedSequence and state is None, "a SeedSequence")
    return np.random.SeedSequence(0)


GLOBALS: dict[str, Global] = {
    **{f"numpy.{kind.__name__}": Global(kind) for kind in np.sctypeDict.values()},
    **{name: Global(kind) for name, kind in _BITS.items()},
    **{
        f"numpy.{core}.{name}": Global(None, make)
        for core in ("core", "_core")
        for name, make in (
            ("multiarray._reconstruct", _empty),
            ("multiarray.scalar", _scalar),
            ("numeric._frombuffer", _from_buffer),
            ("_internal._convert_to_stringdtype_kwargs", _strings),
        )
    },
    "numpy.dtype": Global(None, _dtype),
    "numpy.ndarray": Global(np.ndarray),
    "numpy.random._pickle.__bit_generator_ctor": Global(None, _bits),
    "numpy.random._pickle.__generator_ctor": _around_bits(np.random.Generator),
    "numpy.random._pickle.__randomstate_ctor": _around_bits(np.random.RandomState),
    "numpy.random.bit_generator.SeedSequence": Global(np.random.SeedSequence),
    "numpy.random.bit_generator.__pyx_unpickle_SeedSequence": Global(None, _seed_sequence),
}
