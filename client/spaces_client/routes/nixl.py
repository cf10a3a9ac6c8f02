"""The nixl route: one-sided reads through NIXL, of memory that is pinned over gRPC.

A NIXL read cannot be cancelled, and one that was given up on may still write. So no read goes
straight into a destination. It goes into a buffer on the destination's device, which is used again
only after the read has ended.
"""

from __future__ import annotations

import ctypes
import math
import secrets
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from spaces_client.directory.directory import Directory
from spaces_client.directory.peer import Peer
from spaces_client.plan.copies import Copies
from spaces_client.routes.base import ReadAttempt, Route, TransferFn
from spaces_client.routes.lowering import Limit, lower
from spaces_client.routes.staged import spanned_batch, spanned_cost
from spaces_core import limits
from spaces_core.device.copy_threads import call_on
from spaces_core.documents import malformed
from spaces_core.errors import PeerUnavailableError
from spaces_core.geometry.arrays import Ints, ints
from spaces_core.host.iovec import MAX_VECTORS
from spaces_core.host.tensors import allocate
from spaces_core.limits import STALL_SECONDS
from spaces_core.manifest import PIECE_ID
from spaces_core.net.network import process_name
from spaces_core.net.nixl_agent import Agent, Allocation
from spaces_core.net.obstacles import NOT_SERVED, Obstacle
from spaces_core.seqlock import State
from spaces_core.threads.interrupts import start_thread
from spaces_protos import spaces_pb2 as pb
from spaces_protos.codec import decode_state

_BUFFER_BYTES = 4 << 20
# How many buffers of one transfer are being filled at a time.
_UNDER_WAY = 3
_STEPS_KEPT = 256
_SPIN_SECONDS, _PAUSE_SECONDS, _POLLS = 0.02, 0.0005, 32

_starting = threading.Lock()


class _BufferRead:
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


class _RemoteAgent:
    """One rank's agent. NIXL cannot replace its metadata under a read, so transfers take turns."""

    def __init__(self, local: _LocalAgent) -> None:
        self._local, self._turn = local, threading.Lock()
        self._metadata: Sequence[bytes] = ()
        self.name = b""
        # The reads of the transfer whose turn it is.
        self.under_way: list[_BufferRead] = []
        # Since when the turn has been kept by a transfer that has failed.
        self._stuck_since = math.inf

    @contextmanager
    def turn(self, attempt: ReadAttempt, drained: Callable[[], object]) -> Iterator[None]:
        """After a failure, the turn lasts until the reads have ended, and then calls `drained`."""
        while not self._turn.acquire(timeout=0.05):
            attempt.check()
            is_stuck = time.monotonic() - self._stuck_since > attempt.op.stall_timeout
            if is_stuck or not attempt.op.remaining():
                raise PeerUnavailableError("an earlier read from it has not ended")
        try:
            yield
        except BaseException:
            self._stuck_since = time.monotonic()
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
                self.under_way[0].wait(lambda: None, math.inf)
            except PeerUnavailableError:
                self._metadata = ()
            else:
                self._local.give_back(self.under_way.pop(0).buffer)
        self._stuck_since = math.inf
        self._turn.release()
        drained()


class _LocalAgent:
    """The one agent of this process, with its registered buffers and the ranks that it knows."""

    def __init__(self) -> None:
        self.agent = Agent(serving=False)
        # The agent is never freed: under a read, that would crash this process or the holder.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        self._idle: defaultdict[torch.device, list[torch.Tensor]] = defaultdict(list)
        self._buffers: list[torch.Tensor] = []
        self._remotes: dict[int, _RemoteAgent] = {}

    def remote(self, incarnation: int) -> _RemoteAgent:
        return self._remotes.setdefault(incarnation, _RemoteAgent(self))

    def begin(self, device: torch.device) -> _BufferRead:
        with suppress(IndexError):
            return _BufferRead(self.agent, self._idle[device].pop())
        buffer = call_on(device, partial(allocate, (_BUFFER_BYTES,), torch.uint8, device))
        self.agent.register(Allocation(buffer.data_ptr(), _BUFFER_BYTES, buffer.get_device()))
        self._buffers.append(buffer)
        return _BufferRead(self.agent, buffer)

    def give_back(self, buffer: torch.Tensor) -> None:
        self._idle[buffer.device].append(buffer)


_the_agent = cache(_LocalAgent)


def _local_agent() -> _LocalAgent:
    with _starting:
        return _the_agent()


class NixlRoute(Route):
    name = "nixl"
    # A Ctrl-C must not come between the start of a read and the record of it.
    interruptible = False
    # The buffers of each task may take room on a GPU.
    max_threads = 4

    def __init__(self, peer: Peer, directory: Directory) -> None:
        super().__init__(peer, directory)
        self.remote = _local_agent().remote(peer.member.incarnation)

    @classmethod
    def probe(cls, peer: Peer, directory: Directory) -> Route | Obstacle:
        try:
            return cls(peer, directory) if peer.access.nixl else NOT_SERVED
        except PeerUnavailableError as error:
            return Obstacle(str(error), "Check this host's installation of NIXL and UCX.")

    def prepare(self, copies: Copies) -> TransferFn:
        steps = lower(copies, _LIMITS, kept=_STEPS_KEPT)
        return lambda attempt: _Transfer(self, copies, attempt).run(steps)

    def close(self) -> None:
        super().close()
        self.remote.close()


class _Step:
    """The copies into one device that share a buffer. Short gaps are read along."""

    def __init__(self, copies: Copies) -> None:
        self.batch, spans = spanned_batch(copies)
        self.there, self.dest_index = spans.of_items(copies.pieces), copies.dest_indices[0]
        # Each span follows the earlier spans of its copy, from that copy's start in the buffer.
        packed = spans.sizes.cumsum() - spans.sizes
        within_copy = packed - packed[spans.items.searchsorted(spans.items)]
        self.here = self.batch.starts[spans.items] + within_copy


_LIMITS = [Limit(_Step, (_BUFFER_BYTES, MAX_VECTORS), spanned_cost, one_device=True)]


class _Transfer:
    """One attempt at a task, during which the holder keeps the pieces' memory pinned."""

    def __init__(self, route: NixlRoute, copies: Copies, attempt: ReadAttempt) -> None:
        self._route, self._remote, self._copies = route, route.remote, copies
        self._attempt, self._pin_id, self._live = attempt, secrets.randbits(63) | 1, copies.has_live
        # When to renew the pin, and the bytes that the holder has not yet been told of.
        self._renew_at, self._unreported = 0.0, 0

    def run(self, steps: Iterable[tuple[_Step, int]]) -> State:
        pieces, attempt = np.unique(self._copies.pieces), self._attempt
        if not len(pieces):
            return self._route.peer.state
        # This may be called much later, so it must not keep the destinations alive.
        unpin = partial(_unpin, self._route.peer, self._pin_id)
        with self._remote.turn(attempt, unpin):
            pin = self._call(pieces=attempt.records[PIECE_ID, pieces].tolist(), old=attempt.old)
            if not len(pieces) == len(pin.addresses) == len(pin.devices):
                raise malformed("The answer to PinMemory", "it does not list each piece")
            # Both are indexed as the plan's records are.
            addresses, devices = np.zeros((2, pieces[-1] + 1), np.int64)
            addresses[pieces], devices[pieces] = ints(pin.addresses[:]), ints(pin.devices[:])
            try:
                self._remote.connect(pin.metadata[:])
                self._read(steps, addresses, devices)
            except PeerUnavailableError:
                # This raises if an update or a withdrawal explains why the read was refused.
                self._call()
                raise
        state = decode_state(self._call(end=True).state)
        attempt.count(self._route, self._copies.nbytes)
        return state

    def _read(self, steps: Iterable[tuple[_Step, int]], addresses: Ints, devices: Ints) -> None:
        started: deque[tuple[_Step, int]] = deque()
        for step, nbytes in steps:
            started.append((step, nbytes))
            read = _local_agent().begin(self._attempt.tensors[step.dest_index].device)
            self._remote.under_way.append(read)
            pieces, offsets, sizes = step.there
            for device in set(devices[pieces].tolist()):
                on_device = devices[pieces] == device
                there = (addresses[pieces] + offsets)[on_device], device
                read.add(self._remote.name, step.here[on_device], there, sizes[on_device])
            if len(started) == _UNDER_WAY:
                self._finish(*started.popleft())
        while started:
            self._finish(*started.popleft())

    def _finish(self, step: _Step, nbytes: int) -> None:
        """Wait for the oldest read that is under way, which is this step's, and unpack it."""
        attempt, read = self._attempt, self._remote.under_way[0]
        read.wait(self._check, attempt.op.stall_timeout)
        for job in step.batch.unpack(read.buffer, attempt):
            attempt.pipeline.wait_for(job)
        _local_agent().give_back(self._remote.under_way.pop(0).buffer)
        self._unreported += nbytes
        attempt.progress(nbytes)
        self._check()
        if time.monotonic() > self._renew_at:
            self._call()

    def _check(self) -> None:
        self._attempt.check()
        if not self._attempt.op.remaining():
            raise PeerUnavailableError("the transfer did not finish in time")

    def _call(self, **fields: Any) -> pb.PinMemoryReply:
        """Each call renews the pin, and raises if the pieces have been disturbed."""
        self._renew_at = time.monotonic() + limits.PIN_TTL / 10
        copied, self._unreported = self._unreported, 0
        request = pb.PinMemoryRequest(
            pin_id=self._pin_id, reader=process_name(), copied_bytes=copied, **fields
        )
        route, op = self._route, self._attempt.op
        reply: pb.PinMemoryReply = route.directory.call(route.peer, "PinMemory", request, op)
        if self._live:
            self._attempt.saw(decode_state(reply.state).version)
        return reply


def _unpin(peer: Peer, pin_id: int) -> None:
    request = pb.PinMemoryRequest(pin_id=pin_id, reader=process_name(), end=True)
    peer.channel.send("PinMemory", request, limits.PIN_TTL, lambda _: None)
