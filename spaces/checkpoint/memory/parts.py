"""One rank's part of a step, in one mapped file: how it is written, and how it is read back."""

from __future__ import annotations

import errno
import io
import mmap
import os
import secrets
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgpack
import torch

from spaces.checkpoint.memory.files import (
    LABEL_BYTES,
    SUFFIX,
    Folder,
    Label,
    Save,
    look,
    try_lock,
    write_at,
)
from spaces.publish.messages import unpack
from spaces.sources.checksums import crc32
from spaces.storage.base import DamageError
from spaces_core import settings
from spaces_core.device.devices import CPU
from spaces_core.faults import fault_point
from spaces_core.geometry.boxes import Box
from spaces_core.host import libc, memory
from spaces_core.threads.workers import map_aside

COMPANIONS = "\0companions of "
# Less than this is not worth another thread.
_THREAD_BYTES = 32 << 20
_MOST_THREADS = 8


class Chunk(NamedTuple):
    """A box of a tensor or a plain value, and where a part has its bytes."""

    key: str
    # None for a plain value.
    box: Box | None
    # An offset among the part's tensors, or else among its plain values.
    start: int
    size: int
    crc: int
    # The rank that would write the chunk to the root.
    writer: int = 0

    @staticmethod
    def of(fields: Sequence[Any]) -> Chunk:
        """The chunk whose fields have come through msgpack."""
        key, box, *rest = fields
        return Chunk(key, box and Box(*box), *rest)


def companions_key(prefix: str) -> str:
    """The key of the chunk that has a model's tokenizer. It is no key of a state."""
    return f"{COMPANIONS}{prefix}"


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous tensor on the host, which the caller keeps alive."""
    return libc.memory_at(tensor.data_ptr(), tensor.nbytes) if tensor.nbytes else memoryview(b"")


def threads_for(nbytes: int) -> int:
    return max(1, min(nbytes // _THREAD_BYTES, settings.CORES, _MOST_THREADS))


def checksums(ranges: Sequence[memoryview]) -> list[int]:
    threads = threads_for(sum(map(len, ranges)))
    return map_aside(crc32, ranges, threads) if threads > 1 else list(map(crc32, ranges))


def _section(pages: torch.Tensor, start: int, nbytes: int) -> torch.Tensor:
    """Some of a mapping's bytes, at the start of a storage that keeps the mapping alive."""
    return memory.bytes_at(pages.data_ptr() + start, nbytes, CPU, lambda: pages)


class PartWriter:
    """A file that this process has locked and mapped, and fills with one save after another.

    All of the mapping's memory is reserved first, because a write to a mapping of a full tmpfs
    would end the process with SIGBUS. What lies outside the mapping is written with `pwrite`.
    """

    def __init__(self, path: Path, file: io.FileIO, label: Label) -> None:
        self.path, self.label = path, label
        os.posix_fallocate(file.fileno(), 0, LABEL_BYTES + label.capacity)
        self._pages = memory.host_pages(LABEL_BYTES + label.capacity, file.fileno())
        self.data = _section(self._pages, LABEL_BYTES, label.capacity)

    @staticmethod
    def create(folder: Folder, root: str, nbytes: int) -> PartWriter:
        label = Label(os.fsencode(root), nbytes + -nbytes % mmap.PAGESIZE)
        while True:
            path = folder.path / f"{secrets.token_hex(8)}{SUFFIX}"
            try:
                folder.make()
                file = io.FileIO(path, "x+", opener=lambda name, flags: os.open(name, flags, 0o600))
            except FileNotFoundError:
                if not folder.memory.is_dir():
                    raise
                continue
            try:
                with file:
                    # Until the file is locked, another rank may take it for a dead job's.
                    if try_lock(file):
                        _check_room(file.fileno(), LABEL_BYTES + label.capacity)
                        label.write(file.fileno())
                        return PartWriter(path, file, label)
            except BaseException:
                path.unlink(missing_ok=True)
                raise

    @staticmethod
    def adopt(path: Path) -> PartWriter | None:
        """Take over a dead job's file. None if it is gone, or if another rank was quicker."""
        with suppress(FileNotFoundError), io.FileIO(path, "r+") as file:
            label = Label.read(file.fileno()) if try_lock(file) else None
            if label is not None:
                return PartWriter(path, file, label)
        return None

    def page_lock(self, device: torch.device) -> None:
        memory.page_lock(self._pages, device)

    def unseal(self) -> None:
        """Call this before the first write to `data`."""
        self.label = Label(self.label.root, self.label.capacity)
        with io.FileIO(self.path, "r+") as file:
            self.label.write(file.fileno())
        fault_point("memory.unsealed")

    def seal(
        self,
        save: Save,
        rank: int,
        contents: bytes,
        chunks: Sequence[Chunk],
        values: bytes,
        *,
        is_replica: bool,
    ) -> None:
        """Add the plain values and the index, and then the label, which makes the file count."""
        index = msgpack.packb((contents, chunks))
        sizes = len(chunks), len(values), len(index), crc32(index)
        label = Label(self.label.root, self.label.capacity, save, is_replica, rank, *sizes)
        with io.FileIO(self.path, "r+") as file:
            write_at(file.fileno(), values + index, LABEL_BYTES + label.capacity)
            fault_point("memory.sealing")
            self.label = label
            label.write(file.fileno())


def _check_room(fd: int, nbytes: int) -> None:
    """A reservation that fails would first fill the tmpfs, which other programs may be using."""
    status = os.fstatvfs(fd)
    if status.f_blocks and status.f_bavail * status.f_frsize < nbytes:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def damaged(path: Path, cause: str) -> DamageError:
    return DamageError(f"{path} is damaged: {cause}.")


class PartReader:
    """A sealed file, mapped for reading. Opening it raises `DamageError` unless it has `save`.

    A job that is still running may reuse the file at any time. So what was read counts only if
    `check_unchanged` passes afterwards.
    """

    def __init__(self, path: Path, save: Save) -> None:
        self.path, self._save = path, save
        try:
            with io.FileIO(path) as file:
                label, status = Label.read(file.fileno()), os.fstat(file.fileno())
                if label is None or label.save != save:
                    raise self._reused()
                end = LABEL_BYTES + label.capacity + label.values_bytes
                # Reading a mapping beyond the file's end would raise SIGBUS.
                if status.st_size < end + label.index_bytes:
                    raise damaged(path, "it was cut short")
                self._index = os.pread(file.fileno(), label.index_bytes, end)
                pages = memory.host_pages(end, file.fileno(), writable=False)
        except FileNotFoundError:
            raise self._reused() from None
        self._index_crc = label.index_crc
        self.data = _section(pages, LABEL_BYTES, label.capacity)
        self.values = _section(pages, LABEL_BYTES + label.capacity, label.values_bytes)

    def verify(self) -> tuple[bytes, list[Chunk], list[str]]:
        """Gives the step's packed contents, the intact chunks, and the keys of the others."""
        if crc32(self._index) != self._index_crc:
            self.check_unchanged()
            raise damaged(self.path, "the checksum of its index does not match")
        contents, fields = unpack(self._index)
        chunks = list(map(Chunk.of, fields))
        data, values = bytes_of(self.data), bytes_of(self.values)
        ranges = [(values if c.box is None else data)[c.start : c.start + c.size] for c in chunks]
        verdicts = [(chunk, crc == chunk.crc) for chunk, crc in zip(chunks, checksums(ranges))]
        self.check_unchanged()
        intact = [chunk for chunk, is_intact in verdicts if is_intact]
        return contents, intact, [chunk.key for chunk, is_intact in verdicts if not is_intact]

    def check_unchanged(self) -> None:
        """A file that was only removed keeps its bytes, but may have been reused before that."""
        found = look(self.path)
        if found is None or found.save != self._save:
            raise self._reused()

    def _reused(self) -> DamageError:
        return ReusedError(f"{self.path} was reused by a running job while it was being read.")


class ReusedError(DamageError):
    """The step is gone from memory, but not by damage: its job has saved newer ones."""
