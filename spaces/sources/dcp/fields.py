"""Takes from an index's pickle and trailer what a read needs, and checks each of those fields.

No class of the pickle is built, not even DCP's own. So whatever else a writer has put there, such
as Megatron's save plans, is passed over. A bad field raises `ValueError`, or any error of a wrong
type, and the caller reports that as damage.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from spaces.sources.paths import Path
from spaces.sources.pickles.machine import Inert, Machine
from spaces_core.documents import has_form
from spaces_core.dtypes import ITEMSIZE, VALUE, dtype_name
from spaces_core.geometry.boxes import Box, Shape
from spaces_core.limits import MAX_DEPTH, MAX_NAME_BYTES, MAX_TENSORS, check_amount, check_shape
from spaces_core.manifest import TensorInfo

# The places in saved lists that no key fills. A load makes each of them None.
_MOST_GAPS = 1 << 20
_MOST_FRAME_BYTES, _MOST_TRANSFORMS = 1 << 16, 8
# A stock record may hold a quantized tensor, and zstd shrinks zeros to a 32,000th.
_MOST_PACKING, _MOST_COMPRESSION = 64, 1 << 16


class Check(NamedTuple):
    """Where in a record its data lies, the data's CRC, and the CRC of the bytes around it."""

    start: int
    size: int
    crc: int
    frame_crc: int
    # The data's CRC at the end of each block but the last. Format 1 has a single block.
    earlier: bytes = b""


class Place(NamedTuple):
    """Where a record lies. Only this library's records have a `check`."""

    file: str
    offset: int
    length: int
    # The names of the stream extensions, such as compression, that the record went through.
    transforms: Sequence[str]
    check: Check | None


class Listing(NamedTuple):
    # Each key's shape, dtype and chunks. A plain value has no chunks, and its shape is not set.
    entries: dict[str, tuple[TensorInfo, list[Box]]]
    # By a key and the offset of one of its chunks, which is empty for a plain value.
    places: Mapping[tuple[str, Shape], Place]
    # Each key's place in the saved tree. A key that is not an entry was an empty dict.
    paths: dict[str, Path]
    # For the prefix of each transformers model, the text of its config files by their names.
    models: dict[str, Mapping[str, str]]
    # The size that each data file must have at least.
    files: dict[str, int]
    # The version of this library's format, or None for a stock checkpoint.
    format: int | None = None


def listing_of(machine: Machine, metadata: Any, trailer: Any) -> Listing:
    """`metadata` is what the machine has read. A stock checkpoint has no `trailer`."""
    if type(metadata) is not Inert or metadata.state is None:
        raise ValueError(
            f"it holds {getattr(metadata, 'name', 'plain data')!r}, which is not DCP's"
        )
    fields, shapes = _fields(metadata), _Shapes()
    described = fields["state_dict_metadata"]
    check_keys(described)
    entries = {key: _entry(machine, key, entry, shapes) for key, entry in described.items()}
    places = _places(fields["storage_data"], None if trailer is None else trailer["checks"], shapes)
    if trailer is None:
        return Listing(entries, places, _stock_paths(machine, entries, fields), {}, {})
    return Listing(entries, places, *tree_of(trailer, entries), {}, trailer["format"])


def stored_part(listing: Listing) -> Listing:
    """Complete what pickles have listed with the files' sizes. A chunk in no file is a hole."""
    entries, places, files = {}, listing.places, dict[str, int]()
    for key, (info, chunks) in listing.entries.items():
        stored = [chunk for chunk in chunks if (key, chunk.offset) in places]
        for chunk in stored:
            check_size(key, places[key, chunk.offset], nbytes_of(chunk, info.dtype))
        if info.dtype == VALUE and (key, ()) in places:
            check_size(key, places[key, ()], places[key, ()].length)
        entries[key] = info, stored
    for file, offset, length, _, _ in places.values():
        files[file] = max(files.get(file, 0), offset + length)
    return listing._replace(entries=entries, files=files)


def nbytes_of(chunk: Box, dtype: str) -> int:
    return chunk.volume * (ITEMSIZE.get(dtype) or _rare_dtype(dtype).itemsize)


def check_size(key: str, place: Place, nbytes: int) -> None:
    """Raise unless a record can hold so many bytes."""
    most = place.length * (_MOST_COMPRESSION if place.transforms else _MOST_PACKING)
    if nbytes > most or (place.check is not None and place.check.size != nbytes):
        raise ValueError(f"{key!r} has a chunk of {nbytes:,} bytes in a record of {place.length:,}")


def tree_of(
    trailer: Any, entries: Mapping[str, object]
) -> tuple[dict[str, Path], dict[str, Mapping[str, str]]]:
    """The trailer's paths and models."""
    paths, models = trailer["paths"], trailer.get("models", {})
    check_keys(paths)
    if not entries.keys() <= paths.keys() or not _are_paths(list(paths.values())):
        raise ValueError("its keys have bad places in the saved tree")
    texts = [[prefix, *files, *files.values()] for prefix, files in models.items()]
    if not has_form(texts, [[str]]):
        raise ValueError("its models' files are not text")
    return paths, models


def _fields(record: Inert) -> Any:
    """A record's attributes. Those of a class with slots are the second of a pair."""
    return record.state[1] if type(record.state) is tuple else record.state


def check_keys(keyed: Mapping[Any, object]) -> None:
    check_amount(len(keyed), MAX_TENSORS, "It", "keys")
    if type(keyed) is not dict or not {str}.issuperset(map(type, keyed)):
        raise ValueError("its keys are not text")
    check_amount(max(map(len, keyed), default=0), MAX_NAME_BYTES, "One of its keys", "characters")


class _Shapes:
    """Turns pickled sizes into tuples. Most are shared, or equal, and those are checked once."""

    def __init__(self) -> None:
        self._by_id: dict[int, Shape] = {}

    def __call__(self, size: Any) -> Shape:
        shape = self._by_id.get(id(size))
        if shape is None:
            numbers = size.args[0] if type(size) is Inert else size
            shape = self._by_id[id(size)] = check_shape(numbers, "one of its tensors")
        return shape


def _entry(
    machine: Machine, key: str, entry: Inert, shapes: _Shapes
) -> tuple[TensorInfo, list[Box]]:
    if entry.name.endswith("BytesStorageMetadata"):
        return TensorInfo(key, (), VALUE), []
    fields = _fields(entry)
    properties, chunks = fields["properties"].state, fields["chunks"]
    dtype = properties["dtype"] if type(properties) is dict else properties[0]
    # Many keys could share one long list.
    machine.spend(len(chunks))
    boxes = [Box(shapes(one["offsets"]), shapes(one["sizes"])) for one in map(_fields, chunks)]
    return TensorInfo(key, shapes(fields["size"]), dtype_named(dtype.name)), boxes


@cache
def dtype_named(name: str) -> str:
    short = name.removeprefix("torch.")
    return short if short in ITEMSIZE and short != VALUE else dtype_name(_rare_dtype(name))


def _rare_dtype(name: str) -> Any:
    """A dtype that cannot be published, such as a quantized one, of which only torch knows."""
    import torch

    dtype = vars(torch).get(name.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"it has the dtype {name!r}, which this release of torch lacks")
    return dtype


def _places(stored: Any, checks: Any, shapes: _Shapes) -> dict[tuple[str, Shape], Place]:
    places: dict[tuple[str, Shape], Place] = {}
    files: set[str] = set()
    rows = [None] * len(stored) if checks is None else checks
    for (index, info), row in zip(stored.items(), rows, strict=True):
        where, fields = _fields(index), _fields(info)
        key, corner = where["fqn"], where.get("offset")
        file, offset, length = fields["relative_path"], fields["offset"], fields["length"]
        transforms = fields.get("transform_descriptors") or ()
        if not (type(key) is type(file) is str and type(offset) is type(length) is int):
            raise ValueError("the place of a record has a wrong type")
        if not (0 <= offset < 1 << 62 and 0 < length < 1 << 62 and len(key) <= MAX_NAME_BYTES):
            raise ValueError(f"the place of {key[:200]!r} is out of range")
        if transforms and not (len(transforms) <= _MOST_TRANSFORMS and has_form(transforms, [str])):
            raise ValueError(f"the stream extensions of {key!r} are not a few names")
        if file not in files:
            files.add(checked_file(file))
        check = None if checks is None else checked(row, length)
        corner = () if corner is None else shapes(corner)
        places[key, corner] = Place(file, offset, length, transforms, check)
    return places


def checked_file(name: str) -> str:
    """Some writers spread their files over subfolders, but no name may lead out of the folder."""
    parts = name.split("/")
    if len(name) > MAX_NAME_BYTES or not name.isprintable() or {"", ".."}.intersection(parts):
        raise ValueError(f"it names the file {name[:200]!r}, which is not inside its folder")
    return name


def checked(row: Any, length: int) -> Check:
    check = start, size, crc, frame_crc, earlier = Check(*row)
    if not (
        type(start) is type(size) is type(crc) is type(frame_crc) is int
        and type(earlier) is bytes
        and 0 <= start <= length - size <= min(length, _MOST_FRAME_BYTES)
        and len(earlier) % 4 == 0
    ):
        raise ValueError("the checksums of a record do not fit it")
    return check


def _stock_paths(machine: Machine, keys: Mapping[str, object], fields: Any) -> dict[str, Path]:
    """DCP's default planner keeps the paths in `planner_data`. Others keep anything there."""
    flat: dict[str, Path] = {key: (key,) for key in keys}
    known = fields.get("planner_data")
    if type(known) is not dict:
        return flat
    paths = [known.get(key, path) for key, path in flat.items()]
    if not {tuple}.issuperset(map(type, paths)):
        return flat
    machine.spend(sum(map(len, paths)))
    return dict(zip(keys, paths)) if _are_paths(paths) else flat


def _are_paths(paths: list[Any]) -> bool:
    """Raises `LimitError` for paths that would build too deep a tree, or too long a list."""
    if not {tuple}.issuperset(map(type, paths)):
        return False
    check_amount(max(map(len, paths), default=0), MAX_DEPTH, "Its saved tree", "levels")
    # The length of each saved list, by its path.
    lengths: dict[Path, int] = {}
    for path in paths:
        for depth, step in enumerate(path):
            if type(step) is str:
                if len(step) > MAX_NAME_BYTES:
                    return False
            elif type(step) is int and step >= 0:
                lengths[path[:depth]] = max(lengths.get(path[:depth], 0), step + 1)
            elif not (type(step) is tuple and has_form(step, (int | float,))):
                return False
    most = sum(map(len, paths)) + _MOST_GAPS
    check_amount(min(sum(lengths.values()), 1 << 63), most, "Its saved tree", "items in lists")
    return True
