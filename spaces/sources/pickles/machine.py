"""Runs a pickle's instructions, with work and memory in proportion to the pickle's size.

`pickle.Unpickler` will not do, even with a strict `find_class`. A few bytes can make it allocate
gigabytes for its memo, hash a tuple for ever, overflow the C stack or change an attribute of a
class. This machine builds only numbers, text and containers by itself. For everything else it calls
a method, and those methods give `Inert` records unless a subclass allows more.
"""

from __future__ import annotations

import dataclasses
import pickle
import struct
from collections import Counter, deque
from collections.abc import Callable, Iterable
from functools import partial
from mmap import mmap
from typing import Any

from spaces_core.limits import MAX_DEPTH

# The work that copying and hashing may take, counted in items.
FREE_WORK, WORK_PER_BYTE = 1 << 20, 4
TRUST_ADVICE = "If you trust the checkpoint, pass trust=True to `load` or `Checkpoints`."

_MAX_INTEGER_BYTES, _MAX_NAME_LENGTH = 8192, 1024
_SIZED = (tuple, list, dict, set, frozenset, deque)

_GET, _LONG_GET, _MEMOIZE, _BYTE, _EMPTY_TUPLE, _SETITEMS, _BUILD = b"hj\x94K)ub"
_TUPLE1, _TUPLE3, _REDUCE, _NEWOBJ, _MARK = b"\x85\x87R\x81("
_PUT, _LONG_PUT, _GLOBAL, _PROTO, _FRAME, _STOP = b"qrc\x80\x95."
# These follow the empty arguments of every ordinary object, and are run as one instruction.
_BEGIN_OBJECT = pickle.NEWOBJ + pickle.MEMOIZE + pickle.EMPTY_DICT + pickle.MEMOIZE + pickle.MARK
# These follow the one argument of a call, as of each `torch.Size`.
_CALL_WITH_ONE = pickle.MEMOIZE + pickle.REDUCE + pickle.MEMOIZE


def _integer(data: bytes) -> int:
    if len(data) > _MAX_INTEGER_BYTES:
        raise RefusedError(f"it has an integer of more than {_MAX_INTEGER_BYTES} bytes")
    return int.from_bytes(data, "little", signed=True)


def _text(data: bytes) -> str:
    return str(data, "utf-8", "surrogatepass")


# For each opcode that pushes a literal: the number that follows it. With a function, that number
# is a length, and the function makes the value from so many bytes.
_LITERALS: dict[int, tuple[struct.Struct, Callable[[bytes], object] | None]] = {
    code[0]: (struct.Struct(layout), make)
    for code, layout, make in (
        (pickle.BININT2, "<H", None),
        (pickle.BININT, "<i", None),
        (pickle.BINFLOAT, ">d", None),
        (pickle.LONG1, "B", _integer),
        (pickle.LONG4, "<I", _integer),
        (pickle.SHORT_BINUNICODE, "B", _text),
        (pickle.BINUNICODE, "<I", _text),
        (pickle.BINUNICODE8, "<Q", _text),
        (pickle.SHORT_BINSTRING, "B", _text),
        (pickle.BINSTRING, "<I", _text),
        (pickle.SHORT_BINBYTES, "B", bytes),
        (pickle.BINBYTES, "<I", bytes),
        (pickle.BINBYTES8, "<Q", bytes),
        (pickle.BYTEARRAY8, "<Q", bytearray),
    )
}
_CONSTANTS: dict[int, Callable[[], object]] = {
    pickle.NONE[0]: type(None),
    pickle.NEWFALSE[0]: bool,
    pickle.NEWTRUE[0]: partial(bool, 1),
    pickle.EMPTY_LIST[0]: list,
    pickle.EMPTY_DICT[0]: dict,
    pickle.EMPTY_SET[0]: set,
}


class RefusedError(Exception):
    """The pickle asks for something that is not allowed. The message is a clause about "it"."""


class Inert:
    """Stands for a class, a function or an object that was not built. It keeps the raw data."""

    __slots__ = ("args", "name", "state")

    def __init__(self, name: str, args: Any = None) -> None:
        self.name, self.args = name, args
        self.state: Any = None


class Machine:
    """Reads the pickles in `data`. `more_bytes` is the size of any data that they refer to."""

    def __init__(self, data: bytes | mmap, more_bytes: int = 0) -> None:
        self._data, self.nbytes = data, len(data) + more_bytes
        self._work = FREE_WORK + WORK_PER_BYTE * self.nbytes
        self._hashes: Counter[tuple[int, int]] = Counter()
        # The offset after the last pickle that was read.
        self.end = 0

    def find(self, module: str, name: str) -> Any:
        """What a global name stands for."""
        if (module, name) in (("collections", "OrderedDict"), ("collections", "defaultdict")):
            return dict
        return Inert(f"{module}.{name}")

    def call(self, maker: Any, args: Any) -> Any:
        return {} if maker is dict else Inert(maker.name, args)

    def new(self, kind: Any, args: Any, keywords: Any = None) -> Any:
        return Inert(kind.name, args)

    def build(self, target: Any, state: Any, memo: dict[int, Any]) -> Any:
        """Give an object its state. Returns the object, or another that takes its place."""
        if type(target) is Inert:
            target.state = state
        return target

    def check_target(self, target: Any, items: list[Any]) -> None:
        """Raise unless items may be added to this object, which is no plain container."""
        raise ValueError(f"it adds items to a {type(target).__name__}")

    def persistent(self, identity: Any) -> Any:
        return Inert("persistent", identity)

    def spend(self, work: int) -> None:
        """Call this before any work that the size of an instruction does not pay for."""
        self._work -= work
        if self._work < 0:
            raise RefusedError("it would take far more time or memory than its size explains")

    def check_key(self, target: object, key: Any) -> None:
        """Pay for hashing a key, and for comparing it with the target's keys of the same hash."""
        if type(key) is Inert or (type(key) is int and key.bit_length() < 60):
            return
        level, work = [key], self._work
        for _ in range(MAX_DEPTH):
            self.spend(sum(map(size_of, level)))
            level = [part for node in level for part in _hashed_parts(node)]
            if not level:
                slot = id(target), hash(key)
                self.spend(self._hashes[slot] * (work - self._work))
                self._hashes[slot] += 1
                return
        raise too_deep()

    def set_of(self, items: Iterable[Any], target: set[Any]) -> set[Any]:
        for item in items:
            self.spend(3)
            self.check_key(target, item)
            target.add(item)
        return target

    def run(self, at: int = 0) -> Any:
        """The value of the pickle that starts at this offset. Bad data may raise any exception."""
        data, stack, marks, memo = self._data, list[Any](), list[int](), dict[int, Any]()
        push, pop, read_index = stack.append, stack.pop, struct.Struct("<I").unpack_from
        # An index has millions of instructions, so the common ones are here and not in methods.
        while True:
            code = data[at]
            at += 1
            if code == _GET:
                push(memo[data[at]])
                at += 1
            elif code == _LONG_GET:
                push(memo[read_index(data, at)[0]])
                at += 4
            elif code == _MEMOIZE:
                memo[len(memo)] = stack[-1]
            elif code == _BYTE:
                push(data[at])
                at += 1
            elif code == _EMPTY_TUPLE:
                if data[at : at + 5] != _BEGIN_OBJECT:
                    push(())
                    continue
                memo[len(memo)] = stack[-1] = self.new(stack[-1], ())
                push({})
                memo[len(memo)] = stack[-1]
                marks.append(len(stack))
                at += 5
            elif code == _SETITEMS:
                self._set_items(stack, marks.pop())
            elif code == _BUILD:
                state = pop()
                stack[-1] = self.build(stack[-1], state, memo)
            elif code in _LITERALS:
                number, make = _LITERALS[code]
                (value,) = number.unpack_from(data, at)
                at += number.size
                if make is not None:
                    at += value
                    value = make(data[at - value : at])
                push(value)
            elif code == _TUPLE1 and data[at : at + 3] == _CALL_WITH_ONE:
                memo[len(memo)] = args = (pop(),)
                stack[-1] = self.call(stack[-1], args)
                memo[len(memo)] = stack[-1]
                at += 3
            elif _TUPLE1 <= code <= _TUPLE3:
                first = _TUPLE1 - 1 - code
                stack[first:] = [tuple(stack[first:])]
            elif code in (_REDUCE, _NEWOBJ):
                args = pop()
                stack[-1] = (self.call if code == _REDUCE else self.new)(stack[-1], args)
            elif code == _MARK:
                marks.append(len(stack))
            elif code in _CONSTANTS:
                push(_CONSTANTS[code]())
            elif code in (_PUT, _LONG_PUT):
                slot = data[at] if code == _PUT else read_index(data, at)[0]
                if slot > len(memo) + 1:
                    raise ValueError("its memo has gaps")
                memo[slot] = stack[-1]
                at += 1 if code == _PUT else 4
            elif code == _GLOBAL:
                lines = data[at : at + _MAX_NAME_LENGTH].split(b"\n", 2)
                if len(lines) < 3:
                    raise ValueError("it was cut short, or has a bad name for a class")
                module, name, _ = lines
                push(self.find(module.decode(), name.decode()))
                at += len(module) + len(name) + 2
            elif code in (_PROTO, _FRAME):
                at += 1 if code == _PROTO else 8
            elif code == _STOP:
                self.end = at
                return pop()
            else:
                self._run_rare(bytes([code]), stack, marks)

    def _run_rare(self, code: bytes, stack: list[Any], marks: list[int]) -> None:
        if code == pickle.TUPLE:
            stack.append(tuple(_take(stack, marks.pop())))
        elif code in (pickle.APPEND, pickle.APPENDS, pickle.ADDITEMS):
            items = _take(stack, -1 if code == pickle.APPEND else marks.pop())
            self._add(stack[-1], items)
        elif code == pickle.SETITEM:
            self._set_items(stack, len(stack) - 2)
        elif code == pickle.FROZENSET:
            stack.append(frozenset(self.set_of(_take(stack, marks.pop()), set())))
        elif code == pickle.STACK_GLOBAL:
            module, name = _take(stack, -2)
            if {type(module), type(name)} != {str} or len(module) + len(name) > _MAX_NAME_LENGTH:
                raise ValueError("it has a bad name for a class")
            stack.append(self.find(module, name))
        elif code == pickle.NEWOBJ_EX:
            stack.append(self.new(*_take(stack, -3)))
        elif code == pickle.BINPERSID:
            stack.append(self.persistent(stack.pop()))
        elif code in (pickle.POP, pickle.POP_MARK):
            _take(stack, -1 if code == pickle.POP else marks.pop())
        else:
            raise ValueError(f"it has the instruction {code!r}, which protocols 2 to 5 do not use")

    def _set_items(self, stack: list[Any], first: int) -> None:
        target = stack[first - 1]
        if type(target) is not dict:
            if type(target) is Inert:
                del stack[first:]
                return
            self.check_target(target, stack[first:])
        for at in range(first, len(stack), 2):
            key = stack[at]
            if type(key) is not str or len(key) > _MAX_NAME_LENGTH:
                self.check_key(target, key)
            target[key] = stack[at + 1]
        del stack[first:]

    def _add(self, target: Any, items: list[Any]) -> None:
        if type(target) is list:
            target += items
        elif type(target) is set:
            self.set_of(items, target)
        elif type(target) is not Inert:
            self.check_target(target, items)
            for item in items:
                type(target).append(target, item)


def too_deep() -> RefusedError:
    return RefusedError(f"it is nested more than {MAX_DEPTH} levels deep")


def size_of(value: object) -> int:
    """The work of copying a value, but not the values inside it."""
    if isinstance(value, int):
        return 1 + value.bit_length() // 64
    if isinstance(value, (str, bytes, bytearray)):
        return 1 + len(value) // 16
    return 1 + len(value) if isinstance(value, _SIZED) else 1


def _hashed_parts(key: Any) -> Iterable[Any]:
    if isinstance(key, (tuple, frozenset)):
        return key
    kind: Any = type(key)
    if dataclasses.is_dataclass(key) and kind.__hash__ is not object.__hash__:
        return [getattr(key, field.name, None) for field in dataclasses.fields(key)]
    return ()


def _take(stack: list[Any], first: int) -> list[Any]:
    items = stack[first:]
    del stack[first:]
    return items
