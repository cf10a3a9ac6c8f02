"""Reads a model's configs and its tokenizer from a folder, within limits."""

from __future__ import annotations

from typing import Any

from spaces.adapters import companions
from spaces.sources.checkpoint import CheckpointSource
from spaces.sources.source import ConfigFiles, Source
from spaces.storage.base import Location
from spaces_core.limits import MAX_CONFIG_BYTES


def companions_in(path: Location) -> companions.Files:
    """The tokenizer's and the processor's files in a folder, or beside a file."""
    names = path.names()
    folder = path if names else path.parent

    def names_in(inner: str) -> list[str]:
        return (folder / inner).names() if inner else names or folder.names()

    return companions.collect(names_in, lambda name: (folder / name).read_bytes(MAX_CONFIG_BYTES))


def hand_companions(model: Any, source: Source, recorded: ConfigFiles, weight: str) -> None:
    """Give a model the companions of the source's model that has a tensor named `weight`."""
    prefix = max(filter(weight.startswith, recorded), key=len, default=None)
    if prefix is not None and companions.PACKED in recorded[prefix]:
        companions.keep(model, recorded[prefix][companions.PACKED])
    elif source.is_pretrained and isinstance(source, CheckpointSource):
        companions.keep_from(model, source, lambda: companions_in(source.path))
