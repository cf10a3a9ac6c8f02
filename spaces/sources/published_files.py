"""Reads a model's configs and its tokenizer from a space, within limits."""

from __future__ import annotations

import torch

from spaces.adapters import companions
from spaces.adapters.huggingface import CONFIG, GENERATION_CONFIG
from spaces.publish.model_files import stem_for
from spaces.sources.space import SpaceSource
from spaces_core.limits import check_amount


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
