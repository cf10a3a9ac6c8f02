"""Finds and removes what saves of either format leave in a folder when they do not finish.

A file that is in doubt stays: that costs room, where removing it could cost the checkpoint.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from contextlib import suppress

from spaces.sources.dcp import metadata as dcp_metadata
from spaces.sources.formats import DCP_INDEX
from spaces.sources.safetensors.header import BUCKET_SHARD, SAFETENSORS_INDEX
from spaces.storage.base import Location
from spaces_core.documents import parse_json
from spaces_core.errors import CheckpointError
from spaces_core.limits import MAX_INDEX_BYTES

SAFETENSORS_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")
# After the rank, this library's files have their save's id, and stock DCP's have a small number.
DCP_DATA = re.compile(r"__\d+_(?:(?P<save>[0-9a-f]{16})|\d+)\.distcp")
# A claim that is held, or one that was revoked.
CLAIM = re.compile(r"\.save\.[0-9a-f]{16}\.[-.0-9a-f]*tmp")

_PENDING_SHARD = re.compile(r"\.model-\d+-\d+\.[0-9a-f]{16}\.tmp")
_PENDING_INDEX = re.compile(r"\.(save|index|metadata)\.[0-9a-f]{16}\.tmp")


def is_our_data(name: str) -> bool:
    found = DCP_DATA.fullmatch(name)
    return bool(found and found["save"])


def clear(folder: Location, names: Collection[str]) -> None:
    """Remove what dead saves have left. `names` is a listing from when no save was running."""
    _remove(folder, names, _unused_data(folder, names))


def clear_save(folder: Location, save_id: str) -> None:
    """Remove the files of one save, which is known not to have been committed."""
    with suppress(OSError):
        names = [name for name in folder.names() if save_id in name or name == SAFETENSORS_INDEX]
        data = [name for name in names if DCP_DATA.fullmatch(name) or BUCKET_SHARD.fullmatch(name)]
        _remove(folder, names, data)


def remove_checkpoint(folder: Location, names: Collection[str]) -> None:
    """Remove what our DCP saves have written, and the folder if nothing else is in it.

    It raises if the storage refuses.
    """
    data = [found for found in map(DCP_DATA.fullmatch, names) if found]
    if folder.is_link() or not all(found["save"] for found in data):
        return
    # The index goes first: what an interrupted removal leaves is then no checkpoint.
    if DCP_INDEX in names:
        if not data and not dcp_metadata.is_ours(folder):
            return
        folder.delete([DCP_INDEX])
    folder.delete([*(found[0] for found in data), *filter(CLAIM.fullmatch, names)])
    folder.remove_if_empty()


def _remove(folder: Location, names: Collection[str], data: Collection[str]) -> None:
    # In this order: no shard can get its final name after the index that lists it was read.
    folder.remove((*data, *filter(_PENDING_SHARD.fullmatch, names)))
    for index in filter(_PENDING_INDEX.fullmatch, names):
        shards = [] if SAFETENSORS_INDEX in names else _listed_shards(folder / index)
        folder.remove((*shards, index))


def _listed_shards(index: Location) -> set[str]:
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        listing = parse_json(index.read_bytes(), str(index), CheckpointError, most=MAX_INDEX_BYTES)
        listed = listing["weight_map"].values()
        return set(filter(SAFETENSORS_SHARD.fullmatch, listed))
    return set()


def _unused_data(folder: Location, names: Collection[str]) -> set[str]:
    saves = {match[0]: match["save"] for match in map(DCP_DATA.fullmatch, names) if match}
    ours = {name for name, save in saves.items() if save}
    if DCP_INDEX not in names:
        return ours
    # The files of a single save are the checkpoint's, and a large index is slow to read.
    if len(set(saves.values())) < 2:
        return set()
    try:
        used = dcp_metadata.data_files(folder)
    except CheckpointError:
        return set()
    # An index that names a missing file may be an older one, out of this host's cache.
    return ours - used if used <= set(names) else set()
