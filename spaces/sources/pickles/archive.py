"""Loads a `torch.save` archive that is in memory.

`torch.load` cannot be given another unpickler safely, as it hands some archives to TorchScript.
"""

from __future__ import annotations

import io
import sys
from typing import Any

import torch

from spaces.adapters.serialization import typed_storage
from spaces.sources.pickles.archive_format import open_archive
from spaces.sources.pickles.machine import TRUST_ADVICE
from spaces.sources.pickles.trust import Trust
from spaces_core.errors import CheckpointError


def load_archive(
    data: bytes,
    where: str,
    trust: Trust | None = None,
    *,
    device: str | None = None,
    advice: str = TRUST_ADVICE,
) -> Any:
    """The saved object. Its tensors go to `device`, or else to the devices that they were on.

    `where` begins the message of a `CheckpointError`, and `advice` says how to lift a refusal.
    """
    # Its tables import numpy.random and more, which a load of nothing but tensors does not need.
    from spaces.sources.pickles.unpickler import Unpickler, unpickling_failed

    if trust is not None and trust.everything:
        try:
            return torch.load(io.BytesIO(data), device, weights_only=False)
        except Exception as error:
            raise unpickling_failed(where, error) from error
    try:
        archive = open_archive(data)
        root = archive.namelist()[0].partition("/")[0]
        pickled, order = archive.read(f"{root}/data.pkl"), f"{root}/byteorder"
        saved_order = archive.read(order) if order in archive.namelist() else b"little"
    except Exception as error:
        cause = f"it is no archive of torch.save ({repr(error)[:300]})"
        raise CheckpointError(f"{where} was not loaded: {cause}. {advice}") from None
    storages: dict[str, torch.UntypedStorage] = {}

    def load_storage(identity: Any) -> torch.TypedStorage:
        _, kind, key, location, _ = identity
        dtype = torch.uint8 if kind is torch.UntypedStorage else kind.dtype
        if (type(key), type(location), type(dtype)) != (str, str, torch.dtype):
            raise ValueError("a storage is not described as torch does it")
        if key not in storages:
            stored = archive.read(f"{root}/data/{key}")
            storage = torch.UntypedStorage.from_buffer(stored, dtype=torch.uint8)
            if saved_order != sys.byteorder.encode():
                storage.byteswap(dtype)
            storages[key] = torch.serialization.default_restore_location(
                storage, device or location
            )
        return typed_storage(storages[key], dtype)

    more = len(data) - len(pickled)
    return Unpickler(
        pickled, where, trust, persistent_load=load_storage, more_bytes=more, advice=advice
    ).load()
