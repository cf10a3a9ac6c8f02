"""An object, or a folder of objects, in S3, Google Cloud Storage or Azure, through obstore."""

from __future__ import annotations

import errno
import itertools
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import lru_cache, partial
from typing import Any, TypeVar

import obstore
from obstore import exceptions
from obstore.store import from_url

from spaces.checkpoint.storage.base import (
    Bytes,
    Claim,
    Location,
    OpenFiles,
    Stream,
    replaced,
    unreadable,
)
from spaces.checkpoint.storage.parallel import ThreadGroup
from spaces_core.errors import CheckpointError, SettingError
from spaces_core.faults import fault_point

Result = TypeVar("Result")

# A request is repeated so many times, after pauses that grow from 0.1 s to the longest.
RETRIES, LONGEST_PAUSE = 12, 10.0
# A request that has moved no byte for this long is repeated.
SILENT_SECONDS = 60.0
# S3 copies no larger object in one request.
MOST_COPIED_BYTES = 5 * 10**9

_PART_BYTES, _PARTS_AT_ONCE = 8 << 20, 4
# S3 takes 10,000.
_MOST_PARTS = 9000
_READ_BYTES = 256 << 10
_CODES = {
    exceptions.NotFoundError: errno.ENOENT,
    FileNotFoundError: errno.ENOENT,
    exceptions.AlreadyExistsError: errno.EEXIST,
    exceptions.PreconditionError: errno.EEXIST,
    exceptions.PermissionDeniedError: errno.EACCES,
    exceptions.UnauthenticatedError: errno.EACCES,
}


def _call(request: Callable[[], Result], can_repeat: Callable[[], bool] = lambda: True) -> Result:
    """obstore repeats a request that fails, and this one whose answer breaks off.

    `FileExistsError` means that the object is not the expected one.
    """
    for attempt in itertools.count():
        try:
            if threading.current_thread() is not threading.main_thread():
                return request()
            # obstore does not look for a Ctrl-C while it waits.
            return ThreadGroup().map(lambda _: request(), [None], 1)[0]
        except (exceptions.BaseError, FileNotFoundError, ValueError) as error:
            text = " ".join(str(error).partition("Debug source:")[0].split())
            if "response body" not in text or attempt == RETRIES or not can_repeat():
                raise OSError(_CODES.get(type(error), errno.EIO), text.rstrip(".")) from None
    raise AssertionError


@lru_cache(16)
def _connect(scheme: str, bucket: str, *, unless_changed: Hashable) -> Any:
    options: dict[str, Any] = {
        # An endpoint is only ever plain HTTP because its URL says so.
        "client_options": {
            "allow_http": True,
            "read_timeout": timedelta(seconds=SILENT_SECONDS),
            "timeout": timedelta(hours=1),
        },
        "retry_config": {
            "max_retries": RETRIES,
            "retry_timeout": timedelta(seconds=3 * SILENT_SECONDS),
            "backoff": {
                "init_backoff": timedelta(seconds=0.1),
                "max_backoff": timedelta(seconds=LONGEST_PAUSE),
                "base": 3,
            },
        },
    }
    if scheme == "s3" and not {"AWS_ACCESS_KEY_ID", "AWS_SKIP_SIGNATURE"} & os.environ.keys():
        # obstore alone reads no profile, and ignores AWS_EC2_METADATA_DISABLED.
        from obstore.auth.boto3 import Boto3CredentialProvider

        options["credential_provider"] = Boto3CredentialProvider()
    return from_url(f"{scheme}://{bucket}", **options)


@dataclass(frozen=True)
class BucketPath(Location):
    root: str
    key: str
    store: Any = field(compare=False, repr=False)
    threads = 16
    shows_claims = False

    @staticmethod
    def at(scheme: str, bucket: str, key: str) -> BucketPath:
        root = f"{scheme}://{bucket}"
        try:
            state = os.getpid(), frozenset(os.environ.items())
            return BucketPath(root, "", _connect(scheme, bucket, unless_changed=state)) / key
        except Exception as error:
            raise SettingError(
                f"Cannot open {root}: {str(error).splitlines()[0].rstrip('.')}. Check the store's "
                "credentials and settings in the environment, and that tensor-spaces[storage] is "
                "installed."
            ) from error

    def __str__(self) -> str:
        return f"{self.root}/{self.key}"

    @property
    def parent(self) -> BucketPath:
        return replace(self, key=self.key.rpartition("/")[0])

    def __truediv__(self, name: str) -> BucketPath:
        return replace(self, key="/".join(filter(None, f"{self.key}/{name}".split("/"))))

    def listing(self) -> dict[str, Any]:
        """The metadata of the folder's objects, and None for each folder in it."""
        found = _call(lambda: obstore.list_with_delimiter(self.store, self.key or None))
        objects = {one["path"]: one for one in found["objects"] if one["path"] != self.key}
        entries = dict.fromkeys(found["common_prefixes"]) | objects
        return {path.rpartition("/")[2]: entry for path, entry in entries.items()}

    def head(self) -> Any:
        return _call(lambda: obstore.head(self.store, self.key))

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

    def read_bytes(self) -> bytes:
        return _call(lambda: bytes(obstore.get(self.store, self.key).bytes()))

    def open_files(self) -> OpenFiles:
        return _Objects()

    def write(self, batches: Iterable[Sequence[Bytes]], nbytes: int) -> int:
        size, is_all, failures = 0, False, list[BaseException]()

        def copies() -> Iterator[bytes]:
            """An upload that has failed may still be reading what it was given."""
            nonlocal size, is_all
            try:
                for batch in batches:
                    size += len(data := b"".join(batch))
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
            _call(lambda: put(copies()), can_repeat=lambda: not size and not failures)
        except OSError as error:
            # It may be only the last answer that was lost.
            with suppress(OSError):
                if is_all and self.size() == size:
                    return size
            raise (failures or [error])[0] from None
        return size

    def replace(self, data: bytes, expected: Any = "overwrite") -> None:
        """`expected` may be "create", or the `e_tag` and `version` that the object must have."""
        _call(lambda: obstore.put(self.store, self.key, data, mode=expected, use_multipart=False))

    def delete(self, names: Iterable[str]) -> None:
        keys = [(self / name).key for name in names]
        if keys:
            with suppress(FileNotFoundError):
                _call(lambda: obstore.delete(self.store, keys))

    def move_folder(self, target: Location, index: str) -> None:
        """Objects cannot be renamed, so all are copied before any is deleted."""
        assert isinstance(target, BucketPath)
        objects = dict(self.walk())
        indexes = [name for name in objects if name == index]
        others = [name for name in objects if name != index]

        def copy(name: str) -> None:
            _copy(self / name, objects[name], target / name)

        for names in (others, indexes):
            ThreadGroup().map(copy, names, self.threads)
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
        return _ConditionalPut(self / index, save_id)


class _Objects(OpenFiles):
    """One listing describes all of a folder's objects. Each read demands the listed version."""

    def __init__(self) -> None:
        self._listings: dict[Location, dict[str, Any]] = {}

    def add(self, path: Location) -> int:
        assert isinstance(path, BucketPath)
        try:
            if path.parent not in self._listings:
                self._listings[path.parent] = path.parent.listing()
            if (entry := self._listings[path.parent].get(path.name)) is None:
                raise OSError(errno.ENOENT, "No such object")
        except OSError as error:
            raise unreadable(path, error) from None
        return int(entry["size"])

    def stream(self, path: Location, start: int, stop: int, check: Callable[[], None]) -> Stream:
        assert isinstance(path, BucketPath)
        arriving = _download(path, self._listings[path.parent][path.name]["e_tag"], start, stop)
        left = memoryview(b"")

        def fill(memory: memoryview) -> None:
            nonlocal left
            while memory:
                if not (left := left or memoryview(next(arriving, b""))):
                    raise EOFError
                check()
                count = min(len(left), len(memory))
                memory[:count] = left[:count]
                memory, left = memory[count:], left[count:]

        return fill


def _download(path: BucketPath, tag: str, start: int, stop: int) -> Iterator[bytes]:
    """After an answer that breaks off, it asks for the rest."""
    breaks = 0
    while start < stop:
        options: Any = {"range": (start, stop), "if_match": tag}
        try:
            answer = _call(partial(obstore.get, path.store, path.key, options=options))
        except FileExistsError:
            raise replaced(path) from None
        except OSError as error:
            raise unreadable(path, error) from None
        take = partial(next, answer.stream(min_chunk_size=_READ_BYTES), b"")
        with suppress(OSError):
            while start < stop and (piece := _call(take, can_repeat=lambda: False)):
                start, breaks = start + len(piece), 0
                yield piece
        if (breaks := breaks + 1) > RETRIES:
            raise unreadable(path, OSError("the store's answers keep breaking off"))


def _copy(source: BucketPath, entry: Any, target: BucketPath) -> None:
    """The store copies the object if it can. Otherwise the bytes pass through this process."""
    if entry["size"] <= MOST_COPIED_BYTES:
        with suppress(OSError):
            _call(lambda: obstore.copy(source.store, source.key, target.key))
            # Azure may answer before it has copied.
            if target.size() == entry["size"]:
                return
    pieces = _download(source, entry["e_tag"], 0, entry["size"])
    target.write(([piece] for piece in pieces), entry["size"])


class _ConditionalPut(Claim):
    """Any number of saves may write, but the index is only put where it is still the one seen.

    So once a save has committed, none that began before it can, and their files may be removed.
    """

    name = ".unseen"

    def __init__(self, index: BucketPath, save_id: str) -> None:
        self._index, self.save_id = index, save_id
        self._expected: Any = "create"
        self._data, self._publishing = b"", False

    def take(self) -> list[str]:
        with suppress(FileNotFoundError):
            found = self._index.head()
            self._expected = {name: found[name] for name in ("e_tag", "version") if found[name]}
        return []

    def fill(self, index: bytes) -> None:
        self._data = index

    def publish(self) -> None:
        self._publishing = True
        fault_point("storage.renaming")
        try:
            self._index.replace(self._data, self._expected)
        except FileExistsError:
            # A put whose answer was lost is repeated, and then finds itself in the way.
            if self._index.read_bytes() != self._data:
                self._publishing = False
                raise CheckpointError(
                    f"Another job has saved to {self._index.parent} meanwhile. Give each job a "
                    "path of its own."
                ) from None
        fault_point("storage.renamed")

    def release(self) -> bool:
        return not self._publishing
