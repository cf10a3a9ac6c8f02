"""Looks at a checkpoint with nothing but torch."""

import os
import warnings

import torch
import torch.distributed.checkpoint as dcp


def metadata(path):
    return dcp.FileSystemReader(path).read_metadata()


def stock_load(path, **options):
    """Everything in the checkpoint, by its flat key."""
    state = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        if hasattr(entry, "size")
        else None
        for key, entry in metadata(path).state_dict_metadata.items()
    }
    return stock_fill(state, path, **options)


def stock_fill(state, path, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")
        dcp.load(state, storage_reader=dcp.FileSystemReader(path, **options), no_dist=True)
    return state


def writers(path):
    """For each key, the rank that wrote each of its chunks, in the order of their offsets."""
    found = {}
    places = metadata(path).storage_data
    for index in sorted(places, key=lambda index: tuple(index.offset or ())):
        found.setdefault(index.fqn, []).append(int(places[index].relative_path.split("_")[2]))
    return found


def data_bytes(path):
    return sum(entry.stat().st_size for entry in os.scandir(path) if entry.name != ".metadata")
