"""The nixl route: one-sided reads through NIXL, of memory that the owner has leased over gRPC."""

from __future__ import annotations

import secrets
import time
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from spaces_client.directory.directory import Directory
from spaces_client.directory.peer import Peer
from spaces_client.plan.copies import Copies
from spaces_client.routes.base import ReadAttempt, Route, TransferFn
from spaces_client.routes.nixl.reads import BUFFER_BYTES, Owner, Read, reads
from spaces_client.routes.staged import UnpackBatch, spanned_cost
from spaces_core import limits
from spaces_core.device.staging import spans_of
from spaces_core.errors import PeerUnavailableError
from spaces_core.geometry.arrays import Ints, ints
from spaces_core.host.iovec import MAX_VECTORS, Ranges, StepCache
from spaces_core.manifest import PIECE_ID
from spaces_core.net.network import process_name
from spaces_core.seqlock import State
from spaces_protos import spaces_pb2 as pb
from spaces_protos.codec import decode_state

_UNDER_WAY = 3
_STEPS_KEPT = 256


class NixlRoute(Route):
    name = "nixl"
    # A Ctrl-C must not come between the start of a read and the record of it.
    interruptible = False

    def __init__(self, peer: Peer, directory: Directory) -> None:
        super().__init__(peer)
        self.directory = directory
        self.owner: Owner | None = None
        if not peer.access.nixl:
            self.closed = "the rank does not offer it"
            return
        try:
            self.owner = reads().owner(peer.member.incarnation)
        except PeerUnavailableError as error:
            self.closed = str(error)

    @staticmethod
    def threads(nbytes: int) -> int:
        # Their buffers may be on a GPU.
        return 4

    def task_count(self, nbytes: int) -> int:
        return 1

    def prepare(self, copies: Copies) -> TransferFn:
        steps = StepCache(partial(_steps, copies), _STEPS_KEPT)
        return lambda attempt: _Transfer(self, copies, attempt).run(steps)

    def close(self) -> None:
        super().close()
        if self.owner is not None:
            self.owner.close()


class _Step:
    """One buffer's worth of copies into one device. Short gaps are read along."""

    def __init__(self, copies: Copies) -> None:
        spans, layouts = zip(*(spans_of(pattern.source) for pattern in copies.patterns))
        self.batch, there = UnpackBatch(copies, layouts), Ranges.of(spans, copies.which)
        self.there, self.dest_index, self.nbytes = (
            there.of_items(copies.pieces),
            copies.dest_indices[0],
            copies.nbytes,
        )
        packed = there.sizes.cumsum() - there.sizes
        within_copy = packed - packed[there.items.searchsorted(there.items)]
        self.here = self.batch.starts[there.items] + within_copy


def _steps(copies: Copies) -> Iterator[_Step]:
    for some in copies.grouped(lambda pattern: pattern.device):
        yield from map(_Step, some.steps(spanned_cost, (BUFFER_BYTES, MAX_VECTORS)))


class _Transfer:
    def __init__(self, route: NixlRoute, copies: Copies, attempt: ReadAttempt) -> None:
        assert route.owner is not None
        self._route, self._owner, self._copies, self._attempt = route, route.owner, copies, attempt
        self._lease, self._live = secrets.randbits(63) | 1, copies.has_live
        self._renew_at, self._unreported = 0.0, 0

    def run(self, steps: StepCache[_Step]) -> State:
        pieces, attempt = np.unique(self._copies.pieces), self._attempt
        if not len(pieces):
            return self._route.peer.state
        # It may be called much later, so it must not keep the destinations alive.
        with self._owner.turn(attempt, partial(_end_lease, self._route.peer, self._lease)):
            lease = self._call(pieces=attempt.records[PIECE_ID, pieces].tolist(), old=attempt.old)
            # By the columns of the plan's records.
            addresses, devices = np.zeros((2, pieces[-1] + 1), np.int64)
            addresses[pieces], devices[pieces] = ints(lease.addresses[:]), ints(lease.devices[:])
            try:
                self._owner.meet(lease.metadata[:])
                self._read(steps, addresses, devices)
            except PeerUnavailableError:
                # An update or a withdrawal explains a read that was refused.
                self._call()
                raise
        return decode_state(self._call(end=True).state)

    def _read(self, steps: StepCache[_Step], addresses: Ints, devices: Ints) -> None:
        started: deque[_Step] = deque()
        for step in steps:
            started.append(step)
            self._owner.under_way.append(
                read := reads().begin(self._attempt.tensors[step.dest_index].device)
            )
            pieces, offsets, sizes = step.there
            for device in set(devices[pieces].tolist()):
                on = devices[pieces] == device
                there = (addresses[pieces] + offsets)[on], device
                read.add(self._owner.name, step.here[on], there, sizes[on])
            if len(started) == _UNDER_WAY:
                self._finish(started.popleft(), self._owner.under_way[0])
        while started:
            self._finish(started.popleft(), self._owner.under_way[0])

    def _finish(self, step: _Step, read: Read) -> None:
        attempt = self._attempt
        read.wait(self._check, attempt.op.stall_timeout)
        for job in step.batch.spread(read.buffer, attempt):
            attempt.pipeline.wait_for(job)
        reads().give_back(self._owner.under_way.pop(0).buffer)
        self._unreported += step.nbytes
        attempt.progress(step.nbytes)
        self._check()
        if time.monotonic() > self._renew_at:
            self._call()

    def _check(self) -> None:
        self._attempt.check()
        if not self._attempt.op.remaining():
            raise PeerUnavailableError("the transfer did not finish in time")

    def _call(self, **fields: Any) -> pb.LeaseReply:
        """Each call renews the lease, and raises if the pieces have been disturbed."""
        self._renew_at = time.monotonic() + limits.LEASE_SECONDS / 10
        copied, self._unreported = self._unreported, 0
        request = pb.LeaseRequest(
            lease=self._lease, reader=process_name(), copied_bytes=copied, **fields
        )
        route, op = self._route, self._attempt.op
        reply: pb.LeaseReply = route.directory.call(route.peer, "LeaseMemory", request, op)
        if self._live:
            self._attempt.saw(decode_state(reply.state).version)
        return reply


def _end_lease(peer: Peer, lease: int) -> None:
    request = pb.LeaseRequest(lease=lease, reader=process_name(), end=True)
    peer.channel.send("LeaseMemory", request, limits.LEASE_SECONDS, lambda _: None)
