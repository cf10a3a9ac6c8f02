"""Writes the pickle of DCP's `Metadata`, which stock DCP needs to read one of our checkpoints.

It writes the instructions itself. Importing DCP's classes takes most of a second, and making and
pickling three of their objects for each chunk would be most of a commit's work.
"""

from __future__ import annotations

import pickle
import struct
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache

from spaces.sources.dcp.table import Entry
from spaces.sources.paths import Path, stock_path
from spaces_core.dtypes import VALUE
from spaces_core.geometry.boxes import Box, Shape

_METADATA = "torch.distributed.checkpoint.metadata"
_FILESYSTEM = "torch.distributed.checkpoint.filesystem"
_NEW = pickle.EMPTY_TUPLE + pickle.NEWOBJ


def pickled_metadata(save_id: str, entries: Iterable[Entry], paths: Mapping[str, Path]) -> bytes:
    out = _Pickle()
    described, planned, stored = list[bytes](), list[bytes](), list[bytes]()

    @cache
    def size(shape: Shape) -> bytes:
        return out.shared(out.call("torch", "Size", _tuple(map(_integer, shape))))

    @cache
    def chunk(box: Box) -> bytes:
        fields = {"offsets": size(box.offset), "sizes": size(box.length)}
        return out.shared(out.instance("ChunkStorageMetadata", **fields))

    @cache
    def properties(dtype: str) -> bytes:
        strided = out.call("torch.serialization", "_get_layout", out.text("torch.strided"))
        contiguous = out.call(_METADATA, "_MEM_FORMAT_ENCODING", _integer(0))
        state = [out.name("torch", dtype), strided, pickle.NEWFALSE, contiguous, pickle.NEWFALSE]
        blank = out.name(_METADATA, "TensorProperties") + _NEW
        return out.shared(blank + _tuple(state) + pickle.BUILD)

    @cache
    def description(shape: Shape, dtype: str, *boxes: Box) -> bytes:
        if dtype == VALUE:
            return out.instance("BytesStorageMetadata")
        chunks = _list(map(chunk, boxes))
        fields = {"properties": properties(dtype), "size": size(shape), "chunks": chunks}
        return out.instance("TensorStorageMetadata", **fields)

    @cache
    def step(part: str | int) -> bytes:
        return out.text(part) if isinstance(part, str) else _integer(part)

    value_index = out.template("MetadataIndex", _METADATA, "fqn", "index")
    chunk_index = out.template("MetadataIndex", _METADATA, "fqn", "index", "offset")
    place = out.template("_StorageInfo", _FILESYSTEM, "relative_path", "offset", "length")
    for (name, shape, dtype), records in entries:
        key = out.text(name)
        described += key, description(shape, dtype, *[box for box, _ in records])
        planned += key, _tuple(map(step, stock_path(paths[name])))
        for number, (box, (file, offset, length)) in enumerate(records):
            if dtype == VALUE:
                stored.append(value_index % (key, pickle.NONE))
            else:
                stored.append(chunk_index % (key, _integer(number), size(box.offset)))
            stored.append(place % (out.text(file), _integer(offset), _integer(length)))
    about = {"checkpoint_id": pickle.NONE, "load_id": pickle.NONE, "modules": pickle.EMPTY_LIST}
    metadata = out.instance(
        "Metadata",
        state_dict_metadata=_dict(described),
        planner_data=_dict(planned),
        storage_data=_dict(stored),
        storage_meta=out.instance("StorageMeta", save_id=out.text(save_id), **about),
        version=out.text("1.0.0"),
    )
    return out.finish(metadata)


class _Pickle:
    """Each method gives the instructions that push one value. Shared values are made up front."""

    def __init__(self) -> None:
        # For the instructions that make each shared value, those that fetch it from the memo.
        self._memo: dict[bytes, bytes] = {}
        self.text, self.name = cache(self._text), cache(self._name)

    def shared(self, value: bytes) -> bytes:
        slot = len(self._memo)
        if slot < 256:
            return self._memo.setdefault(value, pickle.BINGET + bytes([slot]))
        return self._memo.setdefault(value, pickle.LONG_BINGET + struct.pack("<I", slot))

    def _text(self, text: str) -> bytes:
        data = text.encode("utf-8", "surrogatepass")
        return self.shared(pickle.BINUNICODE + struct.pack("<I", len(data)) + data)

    def _name(self, module: str, name: str) -> bytes:
        return self.shared(pickle.GLOBAL + f"{module}\n{name}\n".encode())

    def call(self, module: str, name: str, argument: bytes) -> bytes:
        return self.name(module, name) + argument + pickle.TUPLE1 + pickle.REDUCE

    def template(self, name: str, module: str, *fields: str) -> bytes:
        """An instance with a `%b` in place of each field's value."""
        state = _dict([_escaped(self.text(field)) + b"%b" for field in fields])
        return _escaped(self.name(module, name)) + _NEW + state + pickle.BUILD

    def instance(self, name: str, /, **fields: bytes) -> bytes:
        return self.template(name, _METADATA, *fields) % tuple(fields.values())

    def finish(self, value: bytes) -> bytes:
        made = (pickle.MEMOIZE + pickle.POP).join([*self._memo, value])
        return pickle.PROTO + b"\4" + made + pickle.STOP


def _escaped(instructions: bytes) -> bytes:
    return instructions.replace(b"%", b"%%")


@lru_cache(1024)
def _integer(number: int) -> bytes:
    if 0 <= number < 1 << 31:
        return pickle.BININT + struct.pack("<i", number)
    return pickle.LONG1 + struct.pack("<Bq", 8, number)


def _tuple(items: Iterable[bytes]) -> bytes:
    return b"".join([pickle.MARK, *items, pickle.TUPLE])


def _list(items: Iterable[bytes]) -> bytes:
    return b"".join([pickle.EMPTY_LIST, pickle.MARK, *items, pickle.APPENDS])


def _dict(pairs: Iterable[bytes]) -> bytes:
    return b"".join([pickle.EMPTY_DICT, pickle.MARK, *pairs, pickle.SETITEMS])
