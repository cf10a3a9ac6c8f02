"""An object, or a folder of objects, in S3, Google Cloud Storage or Azure, through obstore."""

from __future__ import annotations

import errno
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import obstore

from spaces.storage import aws
from spaces.storage.base import (
    Bytes,
    Claim,
    Location,
    OpenFiles,
    Stream,
    check_limit,
    replaced,
    unreadable,
)
from spaces.storage.conditional_put import ConditionalPut
from spaces.storage.connection import RETRIES, BucketClient, call
from spaces_core.faults import fault_point
from spaces_core.limits import MAX_INDEX_BYTES
from spaces_core.threads.workers import call_aside, map_aside

# The largest object that S3 copies in one request.
MOST_COPIED_BYTES = 5 * 10**9

_PART_BYTES, _PARTS_AT_ONCE = 8 << 20, 4
# S3 allows 10,000 parts in one upload.
_MOST_PARTS = 9000
_READ_BYTES = 256 << 10


@dataclass(frozen=True)
class BucketPath(Location):
    """`root` is the bucket's URL, and `key` is the path within the bucket."""

    root: str
    key: str
    connection: BucketClient = field(compare=False, repr=False)
    threads = 16
    shows_claims = False

    @property
    def store(self) -> Any:
        return self.connection.store

    def __str__(self) -> str:
        return f"{self.root}/{self.key}"

    @property
    def parent(self) -> BucketPath:
        return replace(self, key=self.key.rpartition("/")[0])

    def __truediv__(self, name: str) -> BucketPath:
        return replace(self, key="/".join(filter(None, f"{self.key}/{name}".split("/"))))

    def listing(self) -> dict[str, Any]:
        """By name, the metadata of each object in the folder, and None for each folder in it."""
        try:
            found = call(lambda: obstore.list_with_delimiter(self.store, self.key or None))
        except OSError as error:
            if error.errno != errno.EILSEQ:
                raise
            # obstore fails a whole listing if it cannot address one key, such as `a//b`.
            if self.connection.scheme == "s3":
                return aws.list_folder(self.connection.bucket, self.key, self.store.config)
            raise OSError(errno.EILSEQ, f"{error.strerror}. Rename or delete that object") from None
        objects = {one["path"]: one for one in found["objects"] if one["path"] != self.key}
        entries = dict.fromkeys(found["common_prefixes"]) | objects
        return {path.rpartition("/")[2]: entry for path, entry in entries.items()}

    def head(self) -> Any:
        return call(lambda: obstore.head(self.store, self.key))

    def names(self) -> list[str]:
        return list(self.listing())

    def exists(self) -> bool:
        with suppress(FileNotFoundError):
            return bool(self.names() or (self.key and self.head()))
        return False

    def size(self) -> int:
        return int(self.head()["size"])

    def stamp(self) -> Hashable:
        return str(self.head()["e_tag"])

    def read_bytes(self, limit: int = MAX_INDEX_BYTES) -> bytes:
        def fetch() -> tuple[int, bytes]:
            answer = obstore.get(self.store, self.key)
            size = answer.meta["size"]
            return size, bytes(answer.bytes()) if size <= limit else b""

        size, data = call(fetch)
        check_limit(size, limit, self, "bytes")
        return data

    def open_files(self) -> OpenFiles:
        return _Objects()

    def write(self, batches: Iterable[Sequence[Bytes]], nbytes: int) -> int:
        size, is_all, failures = 0, False, list[BaseException]()

        def copies() -> Iterator[bytes]:
            """Copy each batch, because an upload that has failed may still be reading its input."""
            nonlocal size, is_all
            try:
                for batch in batches:
                    data = b"".join(batch)
                    size += len(data)
                    yield data
                    fault_point("storage.wrote", self, size)
            except Exception as error:
                failures.append(error)
                raise
            is_all = True

        part = max(_PART_BYTES, nbytes // _MOST_PARTS)
        options: dict[str, Any] = {"use_multipart": nbytes > part, "chunk_size": part}
        put: Any = partial(
            obstore.put, self.store, self.key, max_concurrency=_PARTS_AT_ONCE, **options
        )
        try:
            call(lambda: put(copies()), can_repeat=lambda: not size and not failures)
        except OSError as error:
            # If all bytes were sent, the store may have the object, and only its answer was lost.
            with suppress(OSError):
                if is_all and self.size() == size:
                    return size
            raise (failures or [error])[0] from None
        return size

    def replace(self, data: bytes) -> None:
        call(lambda: obstore.put(self.store, self.key, data, use_multipart=False))

    def delete(self, names: Iterable[str]) -> None:
        keys = [(self / name).key for name in names]
        if keys:
            with suppress(FileNotFoundError):
                call(lambda: obstore.delete(self.store, keys))

    def move_folder(self, target: Location, index: str) -> None:
        """Objects cannot be renamed, so all are copied before any is deleted."""
        assert isinstance(target, BucketPath)
        objects = dict(self.walk())
        indexes = [name for name in objects if name == index]
        others = [name for name in objects if name != index]

        def copy(name: str) -> None:
            _copy(self / name, objects[name], target / name)

        for names in (others, indexes):
            map_aside(copy, names, self.threads)
            fault_point("storage.copied")
        self.delete(indexes)
        self.remove(others)

    def walk(self) -> Iterator[tuple[str, Any]]:
        """The path within this folder and the metadata of each object, at any depth."""
        for name, entry in self.listing().items():
            if entry is not None:
                yield name, entry
            else:
                for inner, inner_entry in (self / name).walk():
                    yield f"{name}/{inner}", inner_entry

    def claim(self, save_id: str, index: str) -> Claim:
        return ConditionalPut(self.connection, self / index, (self / index).key, save_id)


class _Objects(OpenFiles):
    """One listing describes all of a folder's objects. Each read asks for the listed version."""

    def __init__(self) -> None:
        self._listings: dict[Location, dict[str, Any]] = {}

    def add(self, path: Location) -> int:
        assert isinstance(path, BucketPath)
        try:
            if path.parent not in self._listings:
                self._listings[path.parent] = path.parent.listing()
            entry = self._listings[path.parent].get(path.name)
            if entry is None:
                raise OSError(errno.ENOENT, "No such object")
        except OSError as error:
            raise unreadable(path, error) from None
        return int(entry["size"])

    def stream(self, path: Location, start: int, stop: int, check: Callable[[], None]) -> Stream:
        assert isinstance(path, BucketPath)
        arriving = _download(path, self._listings[path.parent][path.name]["e_tag"], start, stop)
        left = memoryview(b"")

        def fill(memories: Sequence[memoryview]) -> None:
            nonlocal left, start
            for memory in memories:
                while memory:
                    left = left or memoryview(next(arriving, b""))
                    if not left:
                        raise EOFError(start)
                    check()
                    count = min(len(left), len(memory))
                    memory[:count] = left[:count]
                    memory, left, start = memory[count:], left[count:], start + count

        return fill


def _download(path: BucketPath, tag: str, start: int, stop: int) -> Iterator[bytes]:
    """Yield a range of the object's version `tag`. If an answer breaks off, ask for the rest."""
    breaks = 0
    while start < stop:
        options: Any = {"range": (start, stop), "if_match": tag}
        try:
            answer = call(partial(obstore.get, path.store, path.key, options=options))
        except FileExistsError:
            raise replaced(path) from None
        except OSError as error:
            raise unreadable(path, error) from None
        take = partial(next, answer.stream(min_chunk_size=_READ_BYTES), b"")
        with suppress(OSError):
            while start < stop and (piece := call(take, can_repeat=lambda: False)):
                start, breaks = start + len(piece), 0
                yield piece
        breaks += 1
        if breaks > RETRIES:
            raise unreadable(path, OSError("the store's answers keep breaking off"))


def _copy(source: BucketPath, entry: Any, target: BucketPath) -> None:
    """Have the store copy an object if it can. Otherwise, pass the bytes through this process."""
    if entry["size"] <= MOST_COPIED_BYTES:
        with suppress(OSError):
            call(lambda: obstore.copy(source.store, source.key, target.key))
            # Azure may answer before it has copied.
            if target.size() == entry["size"]:
                return
    pieces = _download(source, entry["e_tag"], 0, entry["size"])

    def take_batch() -> list[bytes]:
        return list(itertools.islice(pieces, _PART_BYTES // _READ_BYTES))

    def batches() -> Iterator[list[bytes]]:
        # obstore cannot make a request on the thread from which it is taking an upload's input.
        while batch := call_aside(take_batch):
            yield batch

    target.write(batches(), entry["size"])
