"""One file of `torch.save`: where its pickle and its storages lie, and how they are read."""

from __future__ import annotations

import io
import struct
import zipfile
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from spaces.sources.formats import ZIP
from spaces.sources.pickles.machine import RefusedError
from spaces.sources.ranges import Extent
from spaces.sources.torch_save.contents import Contents, storage_sizes
from spaces.sources.torch_save.records import Recorder
from spaces.storage.base import DamageError, Location, damaged
from spaces_core.errors import CheckpointError, LimitError
from spaces_core.limits import check_amount

# A tensor takes about 150 bytes in the pickle, and 70 in the zip archive's directory.
MAX_PICKLE_BYTES, MAX_DIRECTORY_BYTES = 64 << 20, 32 << 20

# A member's header: the four bytes of ZIP, and the lengths of the two fields before its data.
_HEADER = struct.Struct("<4s22x2H")

Read = Callable[[Sequence[Extent]], list[bytes]]


class _Window(io.RawIOBase):
    """The file as zipfile reads it. zipfile hides the errors of a read, so `error` keeps them."""

    def __init__(self, file: Location, size: int, read: Read) -> None:
        self._file, self._size, self._read, self._at = file, size, read, 0
        self.error: CheckpointError | None = None

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        at = offset + (0, self._at, self._size)[whence]
        if at < 0:
            raise OSError("the file is too short")
        self._at = at
        return at

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._size - self._at)
        count = left if size < 0 else min(size, left)
        check_amount(count, MAX_DIRECTORY_BYTES, f"The directory of {self._file}", "bytes")
        try:
            (data,) = self._read([Extent(self._file, self._at, count)])
        except CheckpointError as error:
            self.error = error
            raise
        self._at += count
        return data


class SavedFile:
    """Opening it reads the pickle and no tensor. Any thread may use it afterwards."""

    def __init__(self, file: Location, size: int, start: bytes, read: Read) -> None:
        """`start` has the file's first bytes, and `read` gives the bytes of its ranges."""
        self.file, self._size, self._read = file, size, read
        # The archive's member for each storage, and the storages whose data has been found.
        self._members: dict[str, zipfile.ZipInfo] = {}
        self._extents: dict[str, Extent] = {}
        try:
            self.contents = self._open_zip() if start.startswith(ZIP) else self._open_old()
        except (CheckpointError, LimitError):
            raise
        except RefusedError as error:
            raise CheckpointError(f"{file} was not opened: {error}.") from None
        except Exception as error:
            raise DamageError(
                f"{file} is truncated, or is not a file of torch.save ({repr(error)[:300]}). Copy "
                "it again."
            ) from None

    def _open_zip(self) -> Contents:
        window: Any = _Window(self.file, self._size, self._read)
        try:
            listed = zipfile.ZipFile(window).infolist()
        except zipfile.BadZipFile as error:
            raise window.error or error from None
        if any(member.compress_type != zipfile.ZIP_STORED for member in listed):
            raise RefusedError("it was compressed afterwards. Save it again with torch.save")
        if sum(member.file_size for member in listed) > self._size:
            raise ValueError("its members are larger than the archive")
        members = {member.filename.partition("/")[2]: member for member in listed}
        described = [members["data.pkl"], *filter(None, [members.get("byteorder")])]
        for member in described:
            check_amount(member.file_size, MAX_PICKLE_BYTES, f"The pickle in {self.file}", "bytes")
        data, *order = self._read(self._locate(described))
        if order not in ([], [b"little"]):
            raise RefusedError("a big-endian machine wrote it. Save it again with torch.save")
        recorder = Recorder(data)
        root, sizes = recorder.run(), storage_sizes(recorder.storages)
        self._members = {key: members[f"data/{key}"] for key in sizes}
        if any(self._members[key].file_size != size for key, size in sizes.items()):
            raise ValueError("a storage has another size than its member")
        return Contents(root, recorder, sizes, max(2, data[1]), str(self.file))

    def _open_old(self) -> Contents:
        """Nothing tells the length of the pickles, so ever more is read until they have ended."""
        count = 1 << 20
        while True:
            (data,) = self._read([Extent(self.file, 0, min(count, self._size))])
            recorder, found = Recorder(data), list[Any]()
            try:
                for _ in range(5):
                    found.append(recorder.run(recorder.end if found else 0))
                break
            except (IndexError, ValueError, struct.error):
                if count >= self._size:
                    raise
                count *= 4
                what = f"The pickle in {self.file}"
                check_amount(min(count, self._size), MAX_PICKLE_BYTES, what, "bytes or more")
        *_, root, keys = found
        sizes, at = storage_sizes(recorder.storages), recorder.end
        for key in keys:
            if type(key) is not str:
                raise ValueError("a storage has no key")
            # The number of a storage's elements comes before them.
            self._extents[key] = Extent(self.file, at + 8, sizes[key])
            at += 8 + sizes[key]
        if at > self._size or self._extents.keys() != sizes.keys():
            raise ValueError("it ends before its storages do")
        return Contents(root, recorder, sizes, max(2, data[1]), str(self.file))

    def _locate(self, members: Sequence[zipfile.ZipInfo]) -> list[Extent]:
        """Where the data of each member lies, which only the header before it tells."""
        file, extents = self.file, []
        if not all(0 <= one.header_offset <= self._size - _HEADER.size for one in members):
            raise damaged(file, "a member lies outside the archive")
        headers = self._read([Extent(file, one.header_offset, _HEADER.size) for one in members])
        for member, header in zip(members, headers):
            mark, *lengths = _HEADER.unpack(header)
            start = member.header_offset + _HEADER.size + sum(lengths)
            if mark != ZIP or start + member.file_size > self._size:
                raise damaged(file, f"the header of {member.filename[:200]!r} is wrong")
            # torch.serialization.set_crc32_options(False) writes zeros.
            extents.append(Extent(file, start, member.file_size, [member.CRC] * bool(member.CRC)))
        return extents

    def storages(self, keys: Iterable[str] | None = None) -> dict[str, Extent]:
        """Where these storages lie, or all of them. Each is looked for when it is first needed."""
        wanted = dict.fromkeys(self._members or self._extents if keys is None else keys)
        new = [key for key in wanted if key not in self._extents]
        if new:
            self._extents.update(zip(new, self._locate([self._members[key] for key in new])))
        return {key: self._extents[key] for key in wanted}

    def archive_of(self, name: str) -> bytes:
        """One plain value, with any tensors inside it, as an archive of its own."""
        pickled, keys = self.contents.values[name]
        stream = io.BytesIO()
        with zipfile.ZipFile(stream, "w") as archive:
            archive.writestr("value/data.pkl", pickled)
            archive.writestr("value/version", "3\n")
            for key, data in zip(keys, self._read(list(self.storages(keys).values()))):
                archive.writestr(f"value/data/{key}", data)
        return stream.getvalue()
