"""A checkpoint transport for torchft: a replica recovers from a live peer's memory."""

from __future__ import annotations

import io
import pickle
import time
from datetime import timedelta
from functools import partial
from typing import Any

import torch

import spaces
from spaces.integrations import _require
from spaces.sources.pickles.trust import Trust
from spaces.sources.pickles.unpickler import Unpickler

_require("torchft", "0.2")

from torchft.checkpointing import CheckpointTransport

__all__ = ["SpacesTransport"]

_LEAST_SECONDS = 0.001
_ADVICE = (
    "Pass the class to torch.serialization.add_safe_globals, or pass trust=True to SpacesTransport "
    "if you trust every replica."
)

# A shape, a dtype and a type of device.
_Kind = tuple[tuple[int, ...], torch.dtype, str]


class _TensorPickler(pickle.Pickler):
    """Puts a name in place of each plain tensor, also of those inside a DTensor."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        # The names are new for each call, so a receiver cannot mix the tensors of two.
        self._stamp = time.monotonic_ns()
        self.tensors: dict[str, torch.Tensor] = {}

    def persistent_id(self, value: Any) -> str | None:
        if type(value) is not torch.Tensor or value.layout is not torch.strided or value.is_meta:
            return None
        name = f"{self._stamp}/{id(value)}"
        self.tensors[name] = value
        return name


def _names_by_kind(tensors: dict[str, torch.Tensor]) -> list[tuple[_Kind, list[str]]]:
    """The receiver checks each item of a pickle, so each kind is written only once."""
    names: dict[_Kind, list[str]] = {}
    for name, tensor in tensors.items():
        names.setdefault((tuple(tensor.shape), tensor.dtype, tensor.device.type), []).append(name)
    return list(names.items())


class SpacesTransport(CheckpointTransport):  # type: ignore[misc]
    """Pass one to each rank's `Manager`. The arguments are those of the space that it opens.

    The sender copies nothing. Replicas on several hosts need one token, and a `host` to listen on.
    A peer's state may hold plain data, NumPy values and torch's safe globals. Other classes need
    `torch.serialization.add_safe_globals`, or else `trust`, which lets a peer run any code here.
    """

    def __init__(
        self,
        host: str | None = None,
        advertise: str | None = None,
        token: str | None = None,
        tls: spaces.TLS | None = None,
        *,
        trust: bool = False,
    ) -> None:
        self._token, self._tls, self._trust = token, tls, Trust(trust is True)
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
        tree = io.BytesIO()
        pickler = _TensorPickler(tree)
        pickler.dump(state_dict)
        tensors = pickler.tensors
        with self._space.update():
            self._space.register_state_dict(tensors)
            self._names = list(tensors)
            header = bytearray(pickle.dumps((_names_by_kind(tensors), tree.getvalue())))
            self._space.register(f"step {step}", torch.frombuffer(header, dtype=torch.uint8))
            self._names.append(f"step {step}")

    def disallow_checkpoint(self) -> None:
        if self._names:
            with self._space.update():
                while self._names:
                    self._space.unregister(self._names.pop())

    def recv_checkpoint(self, src_rank: int, metadata: str, step: int, timeout: timedelta) -> Any:
        deadline = time.monotonic() + timeout.total_seconds()

        def left() -> float:
            return max(deadline - time.monotonic(), _LEAST_SECONDS)

        where = f"The state of step {step} from {metadata}"
        load = partial(Unpickler, where=where, trust=self._trust, advice=_ADVICE)
        with spaces.connect(metadata, self._token, self._tls, timeout=left()) as peer:
            header = peer.get_tensor(f"step {step}").local_copy(timeout=left())
            names_by_kind, tree = load(header.numpy().tobytes()).load()
            tensors = {
                name: torch.empty(shape, dtype=dtype, device=device)
                for (shape, dtype, device), names in names_by_kind
                for name in names
            }
            peer.pull(tensors, timeout=left())
        nbytes = sum(tensor.nbytes for tensor in tensors.values())
        return load(tree, persistent_load=tensors.__getitem__, more_bytes=nbytes).load()

    def shutdown(self, wait: bool = True) -> None:
        self._space.close()
