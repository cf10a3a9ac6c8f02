"""A relay's answers to the readers that follow it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

import torch

from spaces_core import limits
from spaces_core.device.copy_threads import Pipeline, Work
from spaces_core.dtypes import dtype_name
from spaces_core.errors import PeerUnavailableError, ProtocolError
from spaces_core.faults import fault_point
from spaces_core.geometry.boxes import Box
from spaces_core.geometry.strided import Strided
from spaces_core.host.iovec import Vectors
from spaces_core.manifest import TensorInfo
from spaces_core.seqlock import State
from spaces_protos.stream_frames import PART
from spaces_server.services.stream.listener import Connection, unpack
from spaces_server.store.packing import Alike, packed_ahead, send_steps
from spaces_server.store.pieces import Shard, StoredPiece

# How often a follower hears that its part is still to come.
_HEARTBEAT_SECONDS = 0.2


class RelayedParts(Protocol):
    """The parts that the client in this process has received, or is still receiving."""

    def __len__(self) -> int: ...

    def checksum(self, index: int, seconds: float) -> int | None: ...

    def hops(self) -> int: ...

    def tensors(self, index: int) -> Sequence[torch.Tensor]: ...


def answer(
    find: Callable[[object], RelayedParts | None], connection: Connection, frame: bytes
) -> None:
    """Send the parts of the buffer that a follower asks for. `find` looks a buffer up by its id."""
    request = unpack(frame, longest_list=16)
    fields = request if isinstance(request, dict) else {}
    buffer_id, first = fields.get("buffer_id"), fields.get("first")
    if not (isinstance(buffer_id, int) and isinstance(first, int) and first >= 0):
        raise ProtocolError("A request to a relay must give a buffer_id and its first part.")
    buffer = find(buffer_id)
    if buffer is None:
        raise PeerUnavailableError("it has moved on")
    connection.accept(State(), more=True)
    for index in range(first, len(buffer)):
        connection.send_data(_part(buffer, index, connection))
    connection.accept(State())


def _part(
    buffer: RelayedParts, index: int, connection: Connection
) -> Iterator[Vectors | torch.Tensor | bytes]:
    """Yield the steps that send one part, after heartbeats for as long as it is still to come."""
    checksum, hops = buffer.checksum(index, 0), 0
    while checksum is None:
        connection.sock.flush()
        checksum, hops = buffer.checksum(index, _HEARTBEAT_SECONDS), buffer.hops()
        if checksum is None:
            yield PART.pack(False, hops, 0)
    # These pieces keep the memory alive until it is sent.
    parts = list(map(_as_piece, buffer.tensors(index)))
    fault_point("relay.part", index)
    yield PART.pack(True, hops, checksum)
    steps = send_steps(parts, vectored=connection.sock.survives_frees)
    yield from packed_ahead(steps, _if_in_place, Pipeline(limits.PIN_TTL))


def _as_piece(tensor: torch.Tensor) -> Alike:
    shape, size = tuple(tensor.shape), tensor.itemsize
    shard = Shard(TensorInfo("", shape, dtype_name(tensor.dtype)), Box.whole(shape), tensor)
    layout = Strided(0, shape, tuple(size * stride for stride in tensor.stride()), size)
    return Alike([StoredPiece(shard, None, exporting=False)], layout)


def _if_in_place(pieces: Iterable[StoredPiece], copy: Work) -> bool:
    if not all(piece.in_place() for piece in pieces):
        raise PeerUnavailableError("its tensors have moved")
    copy()
    return True
