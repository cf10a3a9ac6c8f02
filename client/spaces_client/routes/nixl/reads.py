"""This process's NIXL agent, and the buffers that its reads land in.

A NIXL read cannot be cancelled, and one that was given up on may still write. So no read goes
straight into a destination. It goes into a buffer on the destination's device, which is used again
only after the read has ended.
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


class BufferRead:
    """The NIXL reads that fill one buffer."""

    def __init__(self, agent: Agent, buffer: torch.Tensor) -> None:
        self._agent, self.buffer = agent, buffer
        self._pending: list[int] = []

    def add(self, name: bytes, offsets: Ints, there: tuple[Ints, int], sizes: Ints) -> None:
        here = offsets + self.buffer.data_ptr(), self.buffer.get_device()
        self._pending.append(self._agent.start_read(name, here, there, sizes))

    def has_ended(self) -> bool:
        while self._pending:
            read = self._pending.pop()
            if not self._agent.has_ended(read):
                self._pending.append(read)
                return False
        return True

    def wait(self, check: Callable[[], object], seconds: float) -> None:
        started = time.monotonic()
        while not any(self.has_ended() for _ in range(_POLLS)):
            check()
            waited = time.monotonic() - started
            if waited > seconds:
                raise PeerUnavailableError(f"it was silent for {seconds:.2g} s")
            if waited > _SPIN_SECONDS:
                time.sleep(_PAUSE_SECONDS if waited < STALL_SECONDS else 20 * _PAUSE_SECONDS)


class RemoteAgent:
    """One rank's agent. NIXL cannot replace its metadata under a read, so transfers take turns."""

    def __init__(self, local: LocalAgent) -> None:
        self._local, self._turn = local, threading.Lock()
        self._metadata: Sequence[bytes] = ()
        self.name = b""
        # The reads of the transfer whose turn it is.
        self.under_way: list[BufferRead] = []

    @contextmanager
    def turn(self, attempt: ReadAttempt, drained: Callable[[], object]) -> Iterator[None]:
        """After a failure, the turn lasts until the reads have ended, and then calls `drained`."""
        while not self._turn.acquire(timeout=0.05):
            attempt.check()
            if not attempt.op.remaining() or self._local.is_stuck(self, attempt.op.stall_timeout):
                raise PeerUnavailableError("an earlier read from it has not ended")
        try:
            yield
        except BaseException:
            self._local.stuck_since[self] = time.monotonic()
            start_thread(partial(self._drain, drained), "spaces-nixl")
            raise
        self._turn.release()

    def connect(self, metadata: Sequence[bytes]) -> None:
        if metadata != self._metadata:
            self._forget()
            for item in metadata:
                self.name = self._local.agent.meet(item)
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
                self._local.agent.forget(name)

    def _drain(self, drained: Callable[[], object]) -> None:
        while self.under_way:
            try:
                self.under_way[0].wait(lambda: None, float("inf"))
            except PeerUnavailableError:
                self._metadata = ()
            else:
                self._local.give_back(self.under_way.pop(0).buffer)
        del self._local.stuck_since[self]
        self._turn.release()
        drained()


class LocalAgent:
    """The one agent of this process, with its registered buffers and the ranks that it knows."""

    def __init__(self) -> None:
        self.agent = Agent(serving=False)
        # The agent is never freed: under a read, that would crash this process or the holder.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        self._idle: defaultdict[torch.device, list[torch.Tensor]] = defaultdict(list)
        self._buffers: list[torch.Tensor] = []
        self._remotes: dict[int, RemoteAgent] = {}
        self.stuck_since: dict[RemoteAgent, float] = {}

    def remote(self, incarnation: int) -> RemoteAgent:
        return self._remotes.setdefault(incarnation, RemoteAgent(self))

    def is_stuck(self, remote: RemoteAgent, seconds: float) -> bool:
        return time.monotonic() - self.stuck_since.get(remote, float("inf")) > seconds

    def begin(self, device: torch.device) -> BufferRead:
        with suppress(IndexError):
            return BufferRead(self.agent, self._idle[device].pop())
        buffer = call_on(device, partial(allocate, (BUFFER_BYTES,), torch.uint8, device))
        self.agent.register(Allocation(buffer.data_ptr(), BUFFER_BYTES, buffer.get_device()))
        self._buffers.append(buffer)
        return BufferRead(self.agent, buffer)

    def give_back(self, buffer: torch.Tensor) -> None:
        self._idle[buffer.device].append(buffer)


_the_agent = cache(LocalAgent)


def local_agent() -> LocalAgent:
    with _starting:
        return _the_agent()
