"""This process's NIXL agent, and the buffers that its reads land in.

A read cannot be cancelled, and one that was given up on may still write. So none goes straight into
a destination. Its buffer, which is on the destination's device, is used again only after its end.
"""

from __future__ import annotations

import ctypes
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial

import torch

from spaces_client.routes.base import ReadAttempt
from spaces_core.device.copy_threads import call_on
from spaces_core.errors import PeerUnavailableError
from spaces_core.geometry.arrays import Ints
from spaces_core.host.tensors import allocate
from spaces_core.limits import STALL_SECONDS
from spaces_core.net.nixl_agent import Agent, Allocation
from spaces_core.threads.interrupts import start_thread

BUFFER_BYTES = 4 << 20
_SPIN_SECONDS, _PAUSE_SECONDS, _POLLS = 0.02, 0.0005, 32

_starting = threading.Lock()


class Read:
    """Into one buffer."""

    def __init__(self, agent: Agent, buffer: torch.Tensor) -> None:
        self._agent, self.buffer = agent, buffer
        self._pending: list[int] = []

    def add(self, name: bytes, offsets: Ints, there: tuple[Ints, int], sizes: Ints) -> None:
        here = offsets + self.buffer.data_ptr(), self.buffer.get_device()
        self._pending.append(self._agent.start_read(name, here, there, sizes))

    def has_ended(self) -> bool:
        while self._pending:
            if not self._agent.has_ended(read := self._pending.pop()):
                self._pending.append(read)
                return False
        return True

    def wait(self, check: Callable[[], object], seconds: float) -> None:
        started = time.monotonic()
        while not any(self.has_ended() for _ in range(_POLLS)):
            check()
            if (waited := time.monotonic() - started) > seconds:
                raise PeerUnavailableError(f"it was silent for {seconds:.2g} s")
            if waited > _SPIN_SECONDS:
                time.sleep(_PAUSE_SECONDS if waited < STALL_SECONDS else 20 * _PAUSE_SECONDS)


class Owner:
    """One rank's agent. NIXL cannot replace its metadata under a read, so transfers take turns."""

    def __init__(self, reads: Reads) -> None:
        self._reads, self._turn = reads, threading.Lock()
        self._metadata: Sequence[bytes] = ()
        self.name = b""
        # Those of the transfer whose turn it is.
        self.under_way: list[Read] = []

    @contextmanager
    def turn(self, attempt: ReadAttempt, drained: Callable[[], object]) -> Iterator[None]:
        """After a failure it lasts until the reads have ended, and then calls `drained`."""
        while not self._turn.acquire(timeout=0.05):
            attempt.check()
            if not attempt.op.remaining() or self._reads.is_stuck(self, attempt.op.stall_timeout):
                raise PeerUnavailableError("an earlier read from it has not ended")
        try:
            yield
        except BaseException:
            self._reads.stuck_since[self] = time.monotonic()
            start_thread(partial(self._drain, drained), "spaces-nixl")
            raise
        self._turn.release()

    def meet(self, metadata: Sequence[bytes]) -> None:
        if metadata != self._metadata:
            self._forget()
            for item in metadata:
                self.name = self._reads.agent.meet(item)
            self._metadata = metadata

    def close(self) -> None:
        if self._turn.acquire(blocking=False):
            self._forget()
            self._turn.release()

    def _forget(self) -> None:
        name, self.name, self._metadata = self.name, b"", ()
        # NIXL forgets an agent by itself once their connection fails.
        with suppress(PeerUnavailableError):
            if name:
                self._reads.agent.forget(name)

    def _drain(self, drained: Callable[[], object]) -> None:
        while self.under_way:
            try:
                self.under_way[0].wait(lambda: None, float("inf"))
            except PeerUnavailableError:
                self._metadata = ()
            else:
                self._reads.give_back(self.under_way.pop(0).buffer)
        del self._reads.stuck_since[self]
        self._turn.release()
        drained()


class Reads:
    def __init__(self) -> None:
        self.agent = Agent(serving=False)
        # Destroying it under a read would crash this process, or over TCP the owner's.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        self._idle: defaultdict[torch.device, list[torch.Tensor]] = defaultdict(list)
        self._buffers: list[torch.Tensor] = []
        self._owners: dict[int, Owner] = {}
        self.stuck_since: dict[Owner, float] = {}

    def owner(self, incarnation: int) -> Owner:
        return self._owners.setdefault(incarnation, Owner(self))

    def is_stuck(self, owner: Owner, seconds: float) -> bool:
        return time.monotonic() - self.stuck_since.get(owner, float("inf")) > seconds

    def begin(self, device: torch.device) -> Read:
        with suppress(IndexError):
            return Read(self.agent, self._idle[device].pop())
        buffer = call_on(device, partial(allocate, (BUFFER_BYTES,), torch.uint8, device))
        self.agent.register(Allocation(buffer.data_ptr(), BUFFER_BYTES, buffer.get_device()))
        self._buffers.append(buffer)
        return Read(self.agent, buffer)

    def give_back(self, buffer: torch.Tensor) -> None:
        self._idle[buffer.device].append(buffer)


_the_reads = cache(Reads)


def reads() -> Reads:
    with _starting:
        return _the_reads()
