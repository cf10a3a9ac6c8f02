"""Every call into NIXL. It is imported only when the nixl route is asked for."""

from __future__ import annotations

import importlib
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from spaces_core.errors import PeerUnavailableError, SettingError
from spaces_core.geometry.arrays import Ints

HOST = -1
# NIXL's own agent class gives its thread no pause, and so takes a whole core while idle.
_IDLE_MICROSECONDS = 100_000


class Allocation(NamedTuple):
    address: int
    nbytes: int
    # The index of a GPU, or HOST.
    device: int


@cache
def library() -> Any:
    if not has_rdma_device():
        # UCX's ib module may load the system's libnl beside NIXL's own, which crashes the exit.
        os.environ.setdefault("UCX_MODULES", "^ib")
    try:
        return importlib.import_module("nixl")._bindings  # noqa: SLF001
    except ImportError as error:
        raise SettingError(
            f"The nixl route cannot load NIXL: {error}. Install 'tensor-spaces[nixl]'."
        ) from error


def has_rdma_device() -> bool:
    return any(Path("/sys/class/infiniband").glob("*"))


@contextmanager
def _translated() -> Iterator[None]:
    """NIXL's exceptions have no base class of their own."""
    try:
        yield
    except Exception as error:
        raise PeerUnavailableError(f"NIXL has failed with {error}") from None


def _kind(device: int) -> Any:
    return library().DRAM_SEG if device == HOST else library().VRAM_SEG


def _registration(allocations: list[Allocation]) -> Any:
    listed = [(address, nbytes, max(device, 0), "") for address, nbytes, device in allocations]
    return library().nixlRegDList(_kind(allocations[0].device), listed)


def _descriptors(addresses: Ints, sizes: Ints, device: int) -> Any:
    table = np.stack([addresses, sizes, np.full_like(sizes, max(device, 0))], axis=1)
    return library().nixlXferDList(_kind(device), table)


class Agent:
    """A NIXL agent, which threads may share. If `serving`, its own thread answers readers."""

    def __init__(self, *, serving: bool) -> None:
        nixl = library()
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = serving, _IDLE_MICROSECONDS
        config.syncMode = nixl.NIXL_THREAD_SYNC_STRICT
        with _translated():
            self._native = nixl.nixlAgent(f"spaces-{secrets.token_hex(8)}", config)
            self._native.createBackend("UCX", {})

    def close(self) -> None:
        self._native = None

    def register(self, allocation: Allocation) -> None:
        with _translated():
            self._native.registerMem(_registration([allocation]), [])

    def deregister(self, allocation: Allocation) -> None:
        with _translated():
            self._native.deregisterMem(_registration([allocation]), [])

    def metadata(self, allocations: Iterable[Allocation]) -> list[bytes]:
        """What a reader of these allocations must load: one item for each kind of memory."""
        kinds: dict[bool, list[Allocation]] = {}
        for allocation in sorted(allocations):
            kinds.setdefault(allocation.device == HOST, []).append(allocation)
        with _translated():
            return [
                self._native.getLocalPartialMD(_registration(alike), True, [])
                for alike in kinds.values()
            ]

    def meet(self, metadata: bytes) -> bytes:
        """Load another agent's metadata, and give that agent's name."""
        with _translated():
            return bytes(self._native.loadRemoteMD(metadata))

    def forget(self, name: bytes) -> None:
        with _translated():
            self._native.invalidateRemoteMD(name)

    def start_read(
        self, name: bytes, here: tuple[Ints, int], there: tuple[Ints, int], sizes: Ints
    ) -> int:
        """`here` and `there` are addresses and their device. Nothing can cancel the read."""
        local, remote = (_descriptors(at, sizes, device) for at, device in (here, there))
        with _translated():
            read: int = self._native.createXferReq(library().NIXL_READ, local, remote, name, "", [])
            try:
                self._native.postXferReq(read, "")
            except Exception:
                self._native.releaseXferReq(read)
                raise
        return read

    def has_ended(self, read: int) -> bool:
        """Poll a read, which moves it along. A read that has ended or failed is released."""
        with _translated():
            ended = True
            try:
                ended = bool(self._native.getXferStatus(read) != library().NIXL_IN_PROG)
            finally:
                if ended:
                    self._native.releaseXferReq(read)
        return ended
