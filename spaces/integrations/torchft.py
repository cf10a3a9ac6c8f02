"""A checkpoint transport for torchft: a replica recovers from a live peer's memory."""

from __future__ import annotations

import io
import pickle
import time
from datetime import timedelta
from typing import Any

import torch

import spaces
from spaces.integrations import _require

_require("torchft", "0.2")

from torchft.checkpointing import CheckpointTransport

__all__ = ["SpacesTransport"]


class _Pickler(pickle.Pickler):
    """Leaves out the plain tensors, also those inside a DTensor."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: dict[int, torch.Tensor] = {}

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or value.layout is not torch.strided or value.is_meta:
            return None
        self.tensors[id(value)] = value
        return id(value), value.shape, value.dtype, value.device.type


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: dict[str, torch.Tensor] = {}

    def persistent_load(self, described: Any) -> torch.Tensor:
        key, shape, dtype, device = described
        if str(key) not in self.tensors:
            self.tensors[str(key)] = torch.empty(shape, dtype=dtype, device=device)
        return self.tensors[str(key)]


class SpacesTransport(CheckpointTransport):  # type: ignore[misc]
    """Pass one to each rank's `Manager`. The arguments are those of the space that it opens.

    The sender copies nothing. Replicas on several hosts need one token, and a `host` to listen on.
    """

    def __init__(
        self,
        host: str | None = None,
        advertise: str | None = None,
        token: str | None = None,
        tls: spaces.TLS | None = None,
    ) -> None:
        self._token, self._tls = token, tls
        self._space = spaces.Spaces(
            "torchft", world_size=1, host=host, advertise=advertise, token=token, tls=tls
        )
        self._names: list[str] = []

    def metadata(self) -> str:
        return self._space.address

    def send_checkpoint(
        self, dst_ranks: list[int], step: int, state_dict: Any, timeout: timedelta
    ) -> None:
        self.disallow_checkpoint()
        (pickler := _Pickler(tree := io.BytesIO())).dump(state_dict)
        # The keys are new for each call, so a receiver cannot mix the tensors of two.
        stamp = time.monotonic_ns()
        published = {f"{stamp}/{key}": tensor for key, tensor in pickler.tensors.items()}
        header = bytearray(stamp.to_bytes(8, "little") + tree.getvalue())
        published[f"step {step}"] = torch.frombuffer(header, dtype=torch.uint8)
        with self._space.update():
            self._space.register_state_dict(published)
            self._names = list(published)

    def disallow_checkpoint(self) -> None:
        if self._names:
            with self._space.update():
                while self._names:
                    self._space.unregister(self._names.pop())

    def recv_checkpoint(self, src_rank: int, metadata: str, step: int, timeout: timedelta) -> Any:
        with spaces.connect(
            metadata, self._token, self._tls, timeout=timeout.total_seconds()
        ) as peer:
            header = io.BytesIO(peer.get_tensor(f"step {step}").local_copy().numpy().data)
            stamp = int.from_bytes(header.read(8), "little")
            state_dict = (unpickler := _Unpickler(header)).load()
            peer.pull(unpickler.tensors, prefix=f"{stamp}/")
        return state_dict

    def shutdown(self, wait: bool = True) -> None:
        self._space.close()
