"""A checkpoint's path or URL, where a command takes one in place of a space's address."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from spaces_core.arguments import local_path

if TYPE_CHECKING:
    from spaces.sources.base import CheckpointReader

_CONTENTS = re.compile(r".*\.(metadata|safetensors|distcp)|step-\d+")


def names_one(word: str | None) -> bool:
    """Whether a first argument is a checkpoint. It could also be an address, a name or a glob."""
    if word is None:
        return False
    if "://" in word or word.startswith(("/", "./", "../", "~")):
        return True
    path = local_path(word)
    if os.path.isdir(path):
        return "/" in word or any(map(_CONTENTS.fullmatch, os.listdir(path)))
    if "/" in word and not set(word) & set("*?["):
        return os.path.isdir(path.parent)
    return os.path.isfile(path) and word.lower().endswith((".safetensors", ".json"))


@contextmanager
def opened(text: str) -> Iterator[CheckpointReader]:
    from spaces.sources.opening import open_checkpoint
    from spaces.storage.locations import locate

    with closing(open_checkpoint(locate(text), trusted=False)) as checkpoint:
        yield checkpoint
