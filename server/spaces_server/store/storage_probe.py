"""Finds out, by probing, where a torch storage keeps its data pointer and its size.

A direct reader checks these two words to learn that memory was moved or freed, without the holder
running any code. Their place is private to torch, so the route is closed if the probe fails.
"""

import os
from functools import cache
from typing import NamedTuple

import torch

from spaces_core.host import libc
from spaces_core.host.iovec import Vectors

_SEARCHED_BYTES = 64


class StorageLayout(NamedTuple):
    """Byte offsets inside the C++ storage object."""

    pointer: int
    size: int


def _places(storage: torch.UntypedStorage) -> set[StorageLayout]:
    raw = libc.peek(os.getpid(), Vectors.one(storage._cdata, _SEARCHED_BYTES))
    words = list(enumerate(memoryview(raw).cast("Q")))
    return {
        StorageLayout(8 * first, 8 * second)
        for first, pointer in words
        for second, size in words[first + 1 :]
        if (pointer, size) == (storage.data_ptr(), storage.nbytes())
    }


@cache
def storage_layout() -> StorageLayout | None:
    """The offsets that are right for a resized storage, and for one that borrows its memory."""
    own = torch.UntypedStorage(1234, device="cpu")
    borrowed = torch.frombuffer(bytearray(4321), dtype=torch.uint8).untyped_storage()
    try:
        places = _places(own) & _places(borrowed)
        own.resize_(56789)
        places &= _places(own)
    except (OSError, AttributeError):
        return None
    return min(places, default=None)


def guard_word(storage: torch.UntypedStorage) -> int:
    """The address of the word in which a storage keeps its data pointer, or 0 if it is unknown."""
    layout = storage_layout()
    return storage._cdata + layout.pointer if layout else 0
