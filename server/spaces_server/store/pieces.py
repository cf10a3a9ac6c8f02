"""A piece as its owner holds it: the record that readers get, and the tensor behind it."""

from __future__ import annotations

from typing import NamedTuple

import torch

from spaces_core.boxes import Box
from spaces_core.manifest import Piece, TensorInfo
from spaces_server.store.storage_probe import guard_of


class Shard(NamedTuple):
    """A request to publish `tensor`, whose shape is `box.length`, as that box of a tensor."""

    info: TensorInfo
    box: Box
    tensor: torch.Tensor


class StoredPiece(NamedTuple):
    """Keeps a piece's storage alive."""

    piece: Piece
    tensor: torch.Tensor
    storage: torch.UntypedStorage
    # On a device: follows the kernels that were queued when the piece was registered.
    ready: torch.Event | None

    @staticmethod
    def of(piece_id: int, shard: Shard, frozen_version: int | None) -> StoredPiece:
        # A detached alias shares the storage, and leaves swap_tensors free to use the original.
        tensor = shard.tensor.detach()
        storage = tensor.untyped_storage()
        guard = guard_of(storage)
        piece = Piece(
            piece_id,
            shard.info,
            shard.box,
            tensor.stride(),
            tensor.is_conj(),
            tensor.is_neg(),
            frozen_version,
            tensor.data_ptr() if guard.word else 0,
            guard,
        )
        stream = None if tensor.is_cpu else torch.accelerator.current_stream(tensor.device)
        return StoredPiece(
            piece, tensor, storage, None if stream is None else stream.record_event()
        )

    def in_place(self) -> bool:
        """Whether the memory is still where it was registered."""
        guard = self.piece.guard
        return self.storage.data_ptr() == guard.address and self.storage.nbytes() == guard.nbytes

    @property
    def address(self) -> int:
        """Of the first element, as registered."""
        return self.piece.guard.address + self.offset

    @property
    def offset(self) -> int:
        """Bytes from the start of the storage to the first element."""
        return int(self.tensor.storage_offset()) * self.tensor.element_size()

    def same_memory(self, other: StoredPiece) -> bool:
        """Whether readers could not tell the two apart."""
        return (
            other.ready is None
            and self.storage is other.storage
            and self.offset == other.offset
            and self.piece[1:] == other.piece[1:]
        )
