"""Reads a model's configs and its tokenizer from a folder or a space, within limits."""

from __future__ import annotations

from typing import Any

import torch

from spaces.adapters import companions
from spaces.adapters.huggingface import CONFIG, GENERATION_CONFIG
from spaces.publish.model_files import stem_for
from spaces.sources.checkpoint import CheckpointSource
from spaces.sources.source import ConfigFiles, Source
from spaces.sources.space import SpaceSource
from spaces.storage.base import Location
from spaces_core.limits import MAX_CONFIG_BYTES, check_amount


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


def published_files(source: SpaceSource, prefix: str) -> dict[str, str]:
    """The files that the lowest rank has published for the model under a prefix, if any has.

    They are in the form in which a checkpoint records them. Call this after a fresh catalog.
    """
    catalog = source.catalog(fresh=False)
    for peer in catalog.directory.peers:
        stem = stem_for(peer.rank, prefix)
        names = [name for name in catalog.directory.names_of(peer) if name.startswith(stem)]
        if peer.last_error is None and names:
            break
    else:
        return {}
    what, views = f"The model's files in {source}", list(map(catalog.whole, names))
    check_amount(len(names), companions.MAX_FILES, what, "files")
    check_amount(sum(view.numel for view in views), companions.MAX_BYTES, what, "bytes")
    files = {
        name.removeprefix(stem): data.view(-1).view(torch.uint8).numpy().tobytes()
        for name, data in zip(names, source.read(views))
    }
    texts = {
        name: files.pop(name).decode(errors="replace")
        for name in (CONFIG, GENERATION_CONFIG)
        if name in files
    }
    return texts | {companions.PACKED: companions.pack(files)} if files else texts
