"""Reads files, JSON and msgpack from outside, within limits of size, nesting and count."""

from __future__ import annotations

import json
import os
import stat
from array import array
from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any

import msgpack

from spaces_core.errors import LimitError, ProtocolError, SpacesError
from spaces_core.limits import (
    MAX_CONFIG_BYTES,
    MAX_DEPTH,
    MAX_JSON_VALUES,
    MAX_MESSAGE_VALUES,
    check_amount,
)

# With these two, `bytes.translate` keeps quotes and commas, and makes each bracket +1 or -1.
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_OTHERS = bytes(set(range(256)) - set(b'[{]}",'))
_BLOCK = 1 << 20
_SAME_RELEASE = "Check that both sides run the same release of tensor-spaces."
# A message of this size cannot make msgpack allocate more than a few megabytes.
_SHORT_BYTES = 1024
_CONTAINERS = (Mapping, list, tuple, set, frozenset)
_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})


def read_file(path: Path, most: int = MAX_CONFIG_BYTES) -> bytes:
    """The bytes of a file, or a `LimitError` if it has more than `most`.

    A pipe or a device is read only up to the limit. A pipe that has no writer is empty.
    """
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        os.set_blocking(file.fileno(), True)
        status = os.fstat(file.fileno())
        if stat.S_ISREG(status.st_mode):
            check_amount(status.st_size, most, str(path), "bytes")
        blocks, size = [], 0
        while block := file.read(max(status.st_size - size, _BLOCK)):
            blocks.append(block)
            size += len(block)
            check_amount(size, most, str(path), "bytes or more")
    return b"".join(blocks)


def parse_json(
    text: bytes | str,
    what: str,
    error: type[SpacesError],
    *,
    most: int = MAX_CONFIG_BYTES,
    **options: Any,
) -> Any:
    """Parse JSON in UTF-8, UTF-16 or UTF-32. The `options` are those of `json.loads`.

    Raises `LimitError` past a limit, and `error` if the text is not JSON. Both name `what`.
    """
    check_amount(len(text), most, what, "bytes")
    try:
        if not isinstance(text, str):
            text = text.decode(json.detect_encoding(text), "surrogatepass")
        _check_structure(text.encode(errors="surrogatepass"), what)
        return json.loads(text, **options)
    except SpacesError:
        raise
    except ValueError as problem:
        raise error(f"{what} is not valid JSON: {problem}.") from None


def parse_msgpack(
    data: bytes | bytearray | memoryview,
    what: str,
    *,
    most_values: int = MAX_MESSAGE_VALUES,
    padded: bool = False,
    use_list: bool = False,
    **options: Any,
) -> Any:
    """Parse one msgpack value, with tuples for lists. The `options` are those of `unpackb`.

    A `padded` value may have more bytes after it.
    Raises `LimitError` past a limit, and `ProtocolError` for anything else. Both name `what`.
    """
    values = 0

    def count(container: Any) -> Any:
        nonlocal values
        values += len(container)
        check_amount(values, most_values, what, "values or more")
        return container

    try:
        if len(data) > _SHORT_BYTES:
            # msgpack allocates each list at the length that the list claims. This pass allocates
            # nothing, and fails unless all the items are really there.
            skipper = msgpack.Unpacker(max_buffer_size=len(data))
            skipper.feed(data)
            skipper.skip()
            del skipper
        if len(data) > most_values:
            options |= {"list_hook": count, "object_hook": count}
            options = {"max_array_len": most_values, "max_map_len": most_values} | options
        return msgpack.unpackb(data, use_list=use_list, **options)
    except SpacesError:
        raise
    except msgpack.StackError:
        raise LimitError(f"{what} is nested deeper than msgpack's limit of 1,024 levels.") from None
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as problem:
        if padded and isinstance(problem, msgpack.ExtraData):
            return problem.unpacked
        longest = options.get("max_array_len", most_values)
        raise ProtocolError(
            f"{what} cannot be decoded: {str(problem)[:100] or type(problem).__name__}. It must be "
            f"msgpack, with no list past the limit of {longest} items. {_SAME_RELEASE}"
        ) from None


def has_form(value: Any, form: Any) -> bool:
    """Whether parsed data has a form, such as `(str, [int], {"id": int | None})`.

    A tuple of forms stands for so many items, a list of one form for any number of such items, and
    a dict for at least those keys. Any other form is a type.
    """
    if isinstance(form, dict):
        return isinstance(value, dict) and all(
            has_form(value.get(key), inner) for key, inner in form.items()
        )
    if not isinstance(form, (list, tuple)):
        return isinstance(value, form)
    if not isinstance(value, (list, tuple)):
        return False
    if isinstance(form, tuple):
        return len(value) == len(form) and all(map(has_form, value, form))
    if isinstance(form[0], type):
        return all(issubclass(kind, form[0]) for kind in set(map(type, value)))
    return all(has_form(item, form[0]) for item in value)


def check_form(value: Any, form: Any, what: str) -> Any:
    """Give the value of a message, or raise a `ProtocolError` unless it `has_form`."""
    if not has_form(value, form):
        raise malformed(what, "a field is missing or has the wrong type")
    return value


def check_nesting(value: Any, what: str) -> None:
    """Refuse containers that are too deep or have too many items, with shared ones written out."""
    # The containers at one depth by their ids, each with how often it occurs there.
    level = {id(value): (value, 1)} if isinstance(value, _CONTAINERS) else {}
    depth = values = 0
    while level:
        depth += 1
        if depth > MAX_DEPTH:
            raise too_deep(what)
        inner: dict[int, tuple[Any, int]] = {}
        for container, times in level.values():
            values += times * len(container)
            items = container
            if isinstance(container, Mapping):
                items = [*container, *container.values()]
            if _SCALARS.issuperset(map(type, items)):
                continue
            for item in items:
                if isinstance(item, _CONTAINERS):
                    inner[id(item)] = item, times + inner.get(id(item), (None, 0))[1]
        level = inner
    check_amount(values, MAX_MESSAGE_VALUES, what, "values")


def malformed(what: str, cause: str) -> ProtocolError:
    return ProtocolError(f"{what} is malformed: {cause}. {_SAME_RELEASE}")


def too_deep(what: str) -> LimitError:
    return LimitError(
        f"{what} is nested more than {MAX_DEPTH} levels deep, which is the limit. Flatten it, and "
        "check that it does not contain itself."
    )


def _check_structure(text: bytes, what: str) -> None:
    """Measure a document before it is parsed, since the parser recurses and allocates freely."""
    if len(text) <= MAX_JSON_VALUES and text.count(b"[") + text.count(b"{") <= MAX_DEPTH:
        return
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    # Dropping two quotes that touch leaves every other mark inside or outside a string, as it was.
    marks = text.translate(None, _OTHERS).replace(b'""', b"").translate(_STEPS)
    depth = values = 0
    in_string = False
    for start in range(0, len(marks), _BLOCK):
        parts = marks[start : start + _BLOCK].split(b'"')
        outside = b"".join(parts[in_string::2])
        in_string ^= len(parts) % 2 == 0
        values += len(outside) - outside.count(b"\xff")
        check_amount(values, MAX_JSON_VALUES, what, "values or more")
        depths = list(accumulate(array("b", outside.replace(b",", b"")), initial=depth))
        if max(depths) > MAX_DEPTH:
            raise too_deep(what)
        depth = depths[-1]
