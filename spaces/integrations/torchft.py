"""A checkpoint transport for torchft: a replica recovers from a live peer's memory."""

from __future__ import annotations

import io
import pickle
import time
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any

import torch

import spaces
from spaces.integrations import _require

_require("torchft", "0.2")

from torchft.checkpointing import CheckpointTransport

__all__ = ["SpacesTransport"]

_LEAST_SECONDS = 0.001


class _Pickler(pickle.Pickler):
    """Puts a name in place of each plain tensor, also of those inside a DTensor."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        # The names are new for each call, so a receiver cannot mix the tensors of two.
        self._stamp = time.monotonic_ns()
        self.tensors: dict[str, torch.Tensor] = {}

    def persistent_id(self, value: Any) -> tuple[str, str] | None:
        if type(value) is not torch.Tensor or value.layout is not torch.strided or value.is_meta:
            return None
        self.tensors[name := f"{self._stamp}/{id(value)}"] = value
        return name, value.device.type


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, fetch: Callable[[str, str], torch.Tensor]) -> None:
        super().__init__(file)
        self._fetch = cache(fetch)

    def persistent_load(self, described: tuple[str, str]) -> torch.Tensor:
        return self._fetch(*described)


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
        header = torch.frombuffer(tree.getbuffer(), dtype=torch.uint8)
        published = pickler.tensors | {f"step {step}": header}
        with self._space.update():
            self._space.register_state_dict(published)
            self._names = list(published)

    def disallow_checkpoint(self) -> None:
        if self._names:
            with self._space.update():
                while self._names:
                    self._space.unregister(self._names.pop())

    def recv_checkpoint(self, src_rank: int, metadata: str, step: int, timeout: timedelta) -> Any:
        deadline = time.monotonic() + (seconds := timeout.total_seconds())
        with spaces.connect(metadata, self._token, self._tls, timeout=seconds) as peer:

            def fetch(name: str, device: str) -> torch.Tensor:
                left = max(deadline - time.monotonic(), _LEAST_SECONDS)
                return peer.get_tensor(name).local_copy(device=device, timeout=left)

            return _Unpickler(io.BytesIO(fetch(f"step {step}", "cpu").numpy().data), fetch).load()

    def shutdown(self, wait: bool = True) -> None:
        self._space.close()
