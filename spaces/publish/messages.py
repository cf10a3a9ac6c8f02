"""The bytes of a message between ranks."""

from __future__ import annotations

from typing import Any

import msgpack

from spaces_core.documents import parse_msgpack

# What errors call one.
MESSAGE = "A message from another rank"


def pack(value: object) -> bytes:
    # A path that is not valid UTF-8 has lone surrogates, and may be in the text of an error.
    return bytes(msgpack.packb(value, unicode_errors="surrogatepass"))


def unpack(data: bytes | memoryview) -> Any:
    return parse_msgpack(data, MESSAGE, unicode_errors="surrogatepass")
