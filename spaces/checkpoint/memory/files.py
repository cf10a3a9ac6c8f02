"""The files in which a host keeps steps, and their folders. This module needs no torch.

    <memory>/tensor-spaces-<uid>/<digest of the root>/<random name>.step

A file is `label | tensors | plain values | index`. The label fills the first page. It names a save
only while the file holds all of its part of that save, and such a file is called sealed.

A process keeps a `flock` on each of its files for as long as it has the file mapped. The kernel
ends the lock with the process, so a file without one is a dead job's.
"""

from __future__ import annotations

import errno
import fcntl
import hashlib
import io
import math
import os
import stat
import struct
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgpack

from spaces_core.documents import parse_msgpack
from spaces_core.errors import SpacesError

DEFAULT = Path("/dev/shm")
LABEL_BYTES = 4096
SUFFIX = ".step"
# A dead job's files are freed this long after its last save.
EXPIRY_SECONDS = 24 * 3600.0

_MAGIC = b"tsmem-1\n"
_HEAD = struct.Struct(f"<{len(_MAGIC)}sII")
_ROOT_BYTES = 2048


class Save(NamedTuple):
    """One call that saved to memory. Of two saves, the greater is the newer."""

    step: int
    # Counts the saves of one line, since a job may save a step twice.
    serial: int
    id: str
    line: str
    # How many different chunks the whole step has.
    chunks: int
    # Whether the root had a whole step at the time.
    follows_root: bool = False


class Label(NamedTuple):
    # The run's root, for listings.
    root: bytes
    # The room for tensors, in bytes.
    capacity: int
    # The other fields are set only in a sealed file.
    save: Save | None = None
    # Whether the chunks are those of other hosts' ranks.
    is_replica: bool = False
    # The rank that wrote the file, and how many chunks it wrote.
    rank: int = 0
    chunks: int = 0
    values_bytes: int = 0
    index_bytes: int = 0
    index_crc: int = 0

    def write(self, fd: int) -> None:
        body = msgpack.packb(self._replace(root=self.root[-_ROOT_BYTES:]))
        write_at(fd, _HEAD.pack(_MAGIC, len(body), zlib.crc32(body)) + body, 0)

    @staticmethod
    def read(fd: int) -> Label | None:
        """None if the label is damaged, or has not been written yet."""
        page = os.pread(fd, LABEL_BYTES, 0).ljust(_HEAD.size)
        magic, length, crc = _HEAD.unpack_from(page)
        body = page[_HEAD.size : _HEAD.size + length]
        if (magic, crc) == (_MAGIC, zlib.crc32(body)):
            with suppress(SpacesError, TypeError):
                return Label.of(parse_msgpack(body, "A label"))
        return None

    @staticmethod
    def of(fields: tuple[object, ...]) -> Label:
        """The label whose fields have come through msgpack."""
        label = Label._make(fields)
        return label._replace(save=label.save and Save(*label.save))


def write_at(fd: int, data: bytes, offset: int) -> None:
    left = memoryview(data)
    while left:
        done = os.pwrite(fd, left, offset)
        left, offset = left[done:], offset + done


def try_lock(file: io.FileIO) -> bool:
    """Lock a file until it is closed and unmapped. False if a living job has the file."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return os.fstat(file.fileno()).st_nlink > 0


class Found(NamedTuple):
    """A file, as one look showed it."""

    path: Path
    label: Label | None
    # The memory that it takes, and when it was last written.
    nbytes: int
    changed: float

    @property
    def save(self) -> Save | None:
        return None if self.label is None else self.label.save

    def is_in_use(self) -> bool:
        with suppress(FileNotFoundError), io.FileIO(self.path) as file:
            return not try_lock(file)
        return False

    def free_if_dead(self) -> bool:
        with suppress(FileNotFoundError), io.FileIO(self.path) as file:
            if try_lock(file):
                self.path.unlink()
                return True
        return False


def look(path: Path) -> Found | None:
    """None if the file is gone."""
    with suppress(FileNotFoundError), io.FileIO(path) as file:
        status = os.fstat(file.fileno())
        return Found(path, Label.read(file.fileno()), status.st_blocks * 512, status.st_mtime)
    return None


class Folder(NamedTuple):
    """The files of one root on this host, whichever process wrote them."""

    path: Path

    @staticmethod
    def of(memory: Path, root: str) -> Folder:
        digest = hashlib.blake2b(os.fsencode(root), digest_size=10).hexdigest()
        return Folder(_own_folder(memory) / digest)

    @property
    def memory(self) -> Path:
        return self.path.parent.parent

    def make(self) -> None:
        """Another process may remove the empty folders at any time, so the caller may repeat it."""
        self.memory.mkdir(parents=True, exist_ok=True)
        self.path.parent.mkdir(mode=0o700, exist_ok=True)
        if not _is_private(self.path.parent):
            cause = "It is not a folder that only this user can open"
            raise PermissionError(errno.EACCES, cause, str(self.path.parent))
        self.path.mkdir(mode=0o700, exist_ok=True)

    def files(self) -> list[Found]:
        """A folder that another user could have filled counts as empty."""
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            if _is_private(self.path.parent):
                return list(filter(None, map(look, sorted(self.path.glob(f"*{SUFFIX}")))))
        return []

    def free_dead(self, up_to: float = math.inf) -> int:
        """Remove the files that no living job has, and give their bytes.

        The files of steps after `up_to` stay.
        """
        files = (found for found in self.files() if not found.save or found.save.step <= up_to)
        freed = sum(found.nbytes for found in files if found.free_if_dead())
        for folder in self.path, self.path.parent:
            with suppress(OSError):
                folder.rmdir()
        return freed

    def has_expired(self) -> bool:
        files, oldest = self.files(), time.time() - EXPIRY_SECONDS
        is_old = all(found.changed < oldest for found in files)
        return is_old and not any(found.is_in_use() for found in files)


def folders(memory: Path) -> Iterator[Folder]:
    """This user's folders, one for each root."""
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        if _is_private(_own_folder(memory)):
            yield from map(Folder, sorted(_own_folder(memory).iterdir()))


def free_expired(beside: Folder) -> None:
    """Free what the dead jobs of other roots have left long ago."""
    for folder in folders(beside.memory):
        with suppress(OSError):
            if folder != beside and folder.has_expired():
                folder.free_dead()


def _own_folder(memory: Path) -> Path:
    return memory / f"tensor-spaces-{os.geteuid()}"


def _is_private(folder: Path) -> bool:
    status = folder.lstat()
    is_own = stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()
    return is_own and not status.st_mode & 0o077
