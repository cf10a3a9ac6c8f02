"""The trailer's own list of a checkpoint's records, with which a read need not run the pickle.

A pickle has to be read to its end, and has several objects for each chunk of each rank. The table
lists a layout once for all tensors that share it, and a rank looks only at the rows that it needs.
A bad field raises `ValueError`, or any error of a wrong type, as in `fields.py`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from spaces.sources.dcp import fields
from spaces.sources.dcp.fields import Listing, Place
from spaces_core.documents import has_form
from spaces_core.dtypes import VALUE
from spaces_core.geometry.boxes import Box, Shape
from spaces_core.limits import check_shape
from spaces_core.manifest import TensorInfo

# A chunk, and the name of its file with the record's offset and length there.
Record = tuple[Box, tuple[str, int, int]]
# A plain value has one record, whose box is ignored.
Entry = tuple[TensorInfo, Sequence[Record]]


def table_of(entries: Iterable[Entry]) -> dict[str, Any]:
    """The trailer's field `table`."""
    layouts: dict[object, int] = {}
    numbers: dict[str, int] = {}
    sizes: dict[str, int] = {}
    keys, records = {}, []
    for (key, shape, dtype), found in entries:
        layout = None if dtype == VALUE else (dtype, shape, tuple(box for box, _ in found))
        keys[key] = layouts.setdefault(layout, len(layouts))
        for _, (file, offset, length) in found:
            records.append((numbers.setdefault(file, len(numbers)), offset, length))
            sizes[file] = max(sizes.get(file, 0), offset + length)
    return {"files": sizes, "layouts": list(layouts), "keys": keys, "records": records}


def listing_of(trailer: Any) -> Listing:
    table, checks = trailer["table"], trailer["checks"]
    files = {fields.checked_file(name): size for name, size in table["files"].items()}
    if not has_form(list(files.values()), [int]):
        raise ValueError("the sizes of its files are not numbers")
    layouts = [_layout(layout, sum(files.values())) for layout in table["layouts"]]
    fields.check_keys(table["keys"])
    entries, starts, count = {}, {}, 0
    for key, number in table["keys"].items():
        layout = layouts[number]
        entries[key] = TensorInfo(key, layout.shape, layout.dtype), layout.chunks
        starts[key] = count, layout
        count += len(layout.rows)
    if not count == len(table["records"]) == len(checks):
        raise ValueError("it has too many records, or too few")
    places = _Places(starts, list(files.items()), table["records"], checks)
    return Listing(entries, places, *fields.tree_of(trailer, entries), files, trailer["format"])


class _Layout(NamedTuple):
    dtype: str
    shape: Shape
    chunks: list[Box]
    # By the offset of each chunk: its row among those of one key, and its bytes if they are known.
    rows: dict[Shape, tuple[int, int | None]]


def _layout(layout: Any, most_bytes: int) -> _Layout:
    if layout is None:
        return _Layout(VALUE, (), [], {(): (0, None)})
    name, shape, boxes = layout
    dtype, what = fields.dtype_named(name), "one of its tensors"
    chunks = [Box(check_shape(offset, what), check_shape(length, what)) for offset, length in boxes]
    sizes = [fields.nbytes_of(chunk, dtype) for chunk in chunks]
    if sum(sizes) > most_bytes:
        raise ValueError(f"{what} has {sum(sizes):,} bytes, and its files have {most_bytes:,}")
    rows: dict[Shape, tuple[int, int | None]] = {
        chunk.offset: (row, sizes[row]) for row, chunk in enumerate(chunks)
    }
    return _Layout(dtype, check_shape(shape, what), chunks, rows)


class _Places(Mapping[tuple[str, Shape], Place]):
    """Checks a record's row when it is asked for, and raises `ValueError` for a bad one."""

    def __init__(
        self,
        starts: Mapping[str, tuple[int, _Layout]],
        files: Sequence[tuple[str, int]],
        records: Sequence[Any],
        checks: Sequence[Any],
    ) -> None:
        self._starts, self._files, self._records, self._checks = starts, files, records, checks

    def __getitem__(self, chunk: tuple[str, Shape]) -> Place:
        key, corner = chunk
        start, layout = self._starts[key]
        row, nbytes = layout.rows[corner]
        try:
            number, offset, length = self._records[start + row]
            file, size = self._files[number]
            check = fields.checked(self._checks[start + row], length)
        except (TypeError, IndexError):
            raise ValueError(f"the place of {key!r} has a wrong type") from None
        if not (type(offset) is type(length) is int and 0 <= offset < offset + length <= size):
            raise ValueError(f"the place of {key!r} is out of range")
        place = Place(file, offset, length, (), check)
        fields.check_size(key, place, length if nbytes is None else nbytes)
        return place

    def __iter__(self) -> Iterator[tuple[str, Shape]]:
        return ((key, at) for key, (_, layout) in self._starts.items() for at in layout.rows)

    def __len__(self) -> int:
        return len(self._records)
