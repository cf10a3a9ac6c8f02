"""A pickle as a record of the calls that it asks for. Nothing is imported, and nothing is called.

So a file can be listed whatever classes it names. Any part of the record can be written out as a
pickle of its own, which lets each plain value be loaded, or refused, without the others.
"""

from __future__ import annotations

import io
import pickle
from dataclasses import dataclass, field
from typing import Any

from spaces.sources.pickles.machine import Machine, too_deep
from spaces_core.limits import MAX_DEPTH


@dataclass(eq=False, slots=True)
class Global:
    module: str
    name: str


@dataclass(eq=False, slots=True, repr=False)
class Call:
    """An object that the pickle builds, with all that the pickle then gives it."""

    # The instruction that builds it, and what that instruction takes from the stack.
    code: bytes
    operands: tuple[Any, ...]
    items: list[Any] = field(default_factory=list)
    pairs: list[tuple[Any, Any]] = field(default_factory=list)
    # It has a state or none.
    states: tuple[Any, ...] = ()

    def append(self, item: Any) -> None:
        self.items.append(item)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs.append((key, value))


def name_of(node: Any) -> str:
    """A global's name in full, and for anything else an empty text."""
    return f"{node.module}.{node.name}" if type(node) is Global else ""


def called(node: Any) -> tuple[str, tuple[Any, ...]]:
    """The function that gives an object, and its arguments. Both are empty for any other node."""
    if type(node) is Call and node.code == pickle.REDUCE and type(node.operands[1]) is tuple:
        return name_of(node.operands[0]), node.operands[1]
    return "", ()


class Recorder(Machine):
    """Its `run` gives numbers, text and plain containers as they are, and records for the rest."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        # The description of each storage, once for each time that the pickle refers to it.
        self.storages: list[Any] = []

    def find(self, module: str, name: str) -> Global:
        return Global(module, name)

    def call(self, maker: Any, args: Any) -> Call:
        return Call(pickle.REDUCE, (maker, args))

    def new(self, kind: Any, args: Any, keywords: Any = None) -> Call:
        if keywords is None:
            return Call(pickle.NEWOBJ, (kind, args))
        return Call(pickle.NEWOBJ_EX, (kind, args, keywords))

    def build(self, target: Any, state: Any, memo: dict[int, Any]) -> Any:
        self.check_target(target, [])
        target.states = (state,)
        return target

    def check_target(self, target: Any, items: list[Any]) -> None:
        if type(target) is not Call:
            raise ValueError(f"it changes a {type(target).__name__} in a way that pickle does not")

    def persistent(self, identity: Any) -> Any:
        # The older format describes the class of a module in this way, with its source code.
        if identity[0] == "module":
            return identity[1]
        self.storages.append(identity)
        # The older format has a sixth field, which the zip format does not take.
        return Call(pickle.BINPERSID, (identity[:5],))


class _Writer(pickle._Pickler):  # noqa: SLF001
    """Only the pickler that is written in Python can name a global without importing it."""

    def __init__(self, stream: io.BytesIO, protocol: int) -> None:
        super().__init__(stream, protocol)
        self.keys: dict[str, None] = {}
        self._depth = 0

    def save(self: Any, node: Any, save_persistent_id: bool = True) -> None:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise too_deep()
        if type(node) is Global:
            self.write(pickle.GLOBAL + f"{node.module}\n{node.name}\n".encode())
        elif type(node) is Call and id(node) not in self.memo:
            self._save_call(node)
        else:
            pickle._Pickler.save(self, node)  # type: ignore[attr-defined]  # noqa: SLF001
        self._depth -= 1

    def _save_call(self: Any, call: Call) -> None:
        self._run(call.code, *call.operands)
        self.memoize(call)
        if call.code == pickle.BINPERSID:
            self.keys[call.operands[0][2]] = None
        for item in call.items:
            self._run(pickle.APPEND, item)
        for pair in call.pairs:
            self._run(pickle.SETITEM, *pair)
        for state in call.states:
            self._run(pickle.BUILD, state)

    def _run(self: Any, code: bytes, *operands: Any) -> None:
        for operand in operands:
            self.save(operand)
        self.write(code)


def pickled(node: Any, protocol: int) -> tuple[bytes, list[str]]:
    """A pickle of one part of a record, and the keys of the storages that it refers to."""
    stream = io.BytesIO()
    writer = _Writer(stream, protocol)
    writer.dump(node)
    return stream.getvalue(), list(writer.keys)
