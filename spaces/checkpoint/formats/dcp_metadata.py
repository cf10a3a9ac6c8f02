"""The `.metadata` file: DCP's pickle, and after it a trailer that stock readers never reach.

    pickle | msgpack | length of the msgpack, u64 | CRC-32 of all before, u32 | b"tspaces\\n"

docs/reference/checkpoint-format.md describes the fields.
"""

from __future__ import annotations

import io
import pickle
import struct
import zlib
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import msgpack
import torch
from torch.distributed.checkpoint import metadata as dcp

from spaces.checkpoint.state import tree
from spaces_core.errors import CheckpointError

NAME = ".metadata"
FORMAT = 1

_MAGIC = b"tspaces\n"
_END = struct.Struct(f"<QI{len(_MAGIC)}s")
_ALLOWED = {
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    ("collections", "OrderedDict"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    *((dcp.__name__, name) for name in (*dcp.__all__, "_MEM_FORMAT_ENCODING")),
}


class Check(NamedTuple):
    """Where in a record its data lies, the data's CRC, and the CRC of the bytes around it."""

    start: int
    size: int
    crc: int
    frame_crc: int


class Index(NamedTuple):
    metadata: dcp.Metadata
    # One for each entry of `metadata.storage_data`, in order. A stock checkpoint has none.
    checks: list[Check]
    # Each key's place in the saved tree. A key that DCP does not list was an empty dict.
    paths: dict[str, tree.Path]

    def encode(self) -> bytes:
        trailer = msgpack.packb({"format": FORMAT, "checks": self.checks, "paths": self.paths})
        data: bytes = pickle.dumps(self.metadata, 4) + trailer + struct.pack("<Q", len(trailer))
        return data + struct.pack("<I", zlib.crc32(data)) + _MAGIC


class _Unpickler(pickle.Unpickler):
    """Builds DCP's own records and nothing else, so that listing a checkpoint runs no code."""

    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "pathlib":
            return PurePosixPath
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is not DCP's")
        return super().find_class(module, name)


def damaged(path: Path, cause: object) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: {cause}. Restore it, or use another checkpoint.")


def read_index(folder: Path) -> Index:
    path = folder / NAME
    try:
        data = path.read_bytes()
    except OSError as error:
        raise CheckpointError(
            f"{folder} holds no checkpoint: {error}. Pass the folder of a finished DCP save."
        ) from None
    trailer = None
    if data.endswith(_MAGIC) and len(data) > _END.size:
        length, crc, _ = _END.unpack(data[-_END.size :])
        if zlib.crc32(data[: -len(_MAGIC) - 4]) != crc:
            raise damaged(path, "its checksum does not match")
        data, packed = data[: -_END.size - length], data[-_END.size - length : -_END.size]
        trailer = msgpack.unpackb(packed, use_list=False)
        if trailer["format"] > FORMAT:
            raise CheckpointError(
                f"{path} has format {trailer['format']}, and this release reads up to {FORMAT}. "
                "Upgrade tensor-spaces, or load it with torch.distributed.checkpoint."
            )
    stream = io.BytesIO(data)
    try:
        metadata = _Unpickler(stream).load()
    except Exception as error:
        raise damaged(path, error) from error
    if stream.read(1) or not isinstance(metadata, dcp.Metadata):
        raise damaged(path, "it was cut short, or has other data in it")
    if trailer is not None:
        return Index(metadata, list(map(Check._make, trailer["checks"])), trailer["paths"])
    known = metadata.planner_data if isinstance(metadata.planner_data, dict) else {}
    return Index(metadata, [], {k: known.get(k, (k,)) for k in metadata.state_dict_metadata})
