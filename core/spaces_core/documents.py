"""Reads files and JSON from outside, within limits of size, nesting and count."""

from __future__ import annotations

import json
import os
import stat
from array import array
from itertools import accumulate
from pathlib import Path
from typing import Any

from spaces_core.errors import LimitError, SpacesError
from spaces_core.limits import MAX_CONFIG_BYTES, MAX_DEPTH, MAX_JSON_VALUES, check_amount

# With these two, `bytes.translate` keeps quotes and commas, and makes each bracket +1 or -1.
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_OTHERS = bytes(set(range(256)) - set(b'[{]}",'))
_BLOCK = 1 << 20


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


def too_deep(what: str) -> LimitError:
    return LimitError(
        f"{what} is nested more than {MAX_DEPTH} levels deep, which is the limit. Flatten it, and "
        "check that it does not contain itself."
    )


def _check_structure(text: bytes, what: str) -> None:
    """Measure a document before it is parsed, since the parser recurses and allocates freely."""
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
