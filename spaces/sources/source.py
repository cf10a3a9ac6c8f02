"""The one way to read: a source has a catalog, and a pin holds one version of its tensors.

A running space, a DCP folder and safetensors files are sources. Pulls, loads, saves, exports,
comparisons and the command line all read through this interface.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch

from spaces.adapters.huggingface import GENERATION_CONFIG
from spaces.group.agreement import Agreement
from spaces.sources.catalog import Catalog
from spaces_client.client import (
    ANY,
    Batch,
    Fetched,
    Meter,
    Outcome,
    Progress,
    Readable,
    VersionConstraint,
    batch_of,
)
from spaces_client.plan.views import View
from spaces_client.tensor import RemoteTensor, readable_of
from spaces_core.geometry.strided import blocks
from spaces_core.host.tensors import same_bits
from spaces_core.manifest import TensorInfo
from spaces_core.threads.operation import Operation

Result = TypeVar("Result")
# For the prefix of each transformers model, the text of its config files by their names.
ConfigFiles = Mapping[str, Mapping[str, str]]

_COMPARED_ELEMENTS = 2 << 20


class Source(ABC):
    """Tensors and plain values by their names. Its `str` says where they are."""

    # False if reading any part of a large chunk takes as long as reading all of it.
    reads_parts = True

    @property
    @abstractmethod
    def readable(self) -> Readable:
        """What the source's views fetch their values from."""

    @abstractmethod
    def catalog(self, op: Operation | None = None, *, fresh: bool = True) -> Catalog:
        """List the contents. Unless it must be `fresh`, only ranks never heard from are asked."""

    @abstractmethod
    def pin(
        self,
        views: Sequence[View],
        op: Operation | None = None,
        wanted: VersionConstraint = ANY,
        group: Agreement | None = None,
    ) -> AbstractContextManager[SourcePin]:
        """Hold the views at one version, which is the same for all members of `group`."""

    def run_pinned(
        self,
        work: Callable[[SourcePin], Result],
        views: Sequence[View],
        op: Operation,
        wanted: VersionConstraint = ANY,
        group: Agreement | None = None,
        batch: Batch | None = None,
    ) -> Result:
        """Call `work` with a pin on the views and on those of `batch`, and then release the pin.

        If `work` loses its version, and `wanted` allows a later one, it is called again.
        """
        with self.pin(views, op, wanted, group) as pin:
            return work(pin)

    @abstractmethod
    def config_files(self) -> ConfigFiles:
        """The models' config files. Ask before pinning, as a pin holds only its own views."""

    def begin(self, timeout: float | None = None) -> Operation:
        return self.readable.begin(timeout)

    def owns(self, tensor: RemoteTensor) -> bool:
        return readable_of(tensor) is self.readable

    def with_infos(
        self, names: Iterable[str], op: Operation, action: Callable[[list[TensorInfo]], Result]
    ) -> Result:
        return self.readable.with_infos(names, op, action)

    def fill(
        self,
        batch: Batch,
        op: Operation,
        wanted: VersionConstraint = ANY,
        meter: Meter | None = None,
        *,
        once: bool = False,
    ) -> Outcome:
        """Read a batch at one version with no pin. Its plan is kept unless it is read `once`."""
        return self.readable.fill(batch, op, wanted, meter, once=once)

    def fetch(
        self,
        views: Sequence[View],
        out: Sequence[torch.Tensor] | None = None,
        op: Operation | None = None,
        progress: Progress | None = None,
    ) -> Fetched:
        """Read views once, at one version and with no pin, by default into new CPU tensors."""
        batch, meter = batch_of(views, out), progress and Meter(progress)
        outcome = self.fill(batch, op or self.begin(), meter=meter, once=True)
        return Fetched(outcome.version, batch.tensors)

    def decode(self, name: str, data: torch.Tensor) -> Any:
        """The plain value whose bytes have been read into `data`."""
        return self.readable.decode(name, data)

    def read_values(self, names: Sequence[str]) -> list[Any]:
        """Some plain values, all of one version."""
        op = self.begin()

        def read(infos: list[TensorInfo]) -> Sequence[torch.Tensor]:
            return self.fetch(list(map(View.whole, infos)), op=op).tensors

        return list(map(self.decode, names, self.with_infos(names, op, read))) if names else []


class SourcePin(ABC):
    """One version of some of a source's views. Any thread may read them."""

    version: int
    run_id: str
    # For how many seconds the pin outlasts the last read or `renew`.
    ttl = math.inf

    def __init__(self, source: Source) -> None:
        self.source = source

    @abstractmethod
    def fill(
        self, batch: Batch, op: Operation, meter: Meter | None = None, *, once: bool = True
    ) -> None:
        """Read a batch. Its plan is kept unless it is read only `once`.

        It raises `VersionGoneError` if the pin has lapsed and the holders have moved on.
        """

    @property
    def delays_updates(self) -> bool:
        """Whether a holder's next update waits for the pin, as it does for live tensors."""
        return False

    def delays_thread(self, thread: int) -> bool:
        """Whether that thread of this process is in an update of this rank's own tensors."""
        return False

    def renew(self) -> None:  # noqa: B027
        """Keep the pin for another `ttl`."""

    def begin(self) -> Operation:
        """Start one `read`."""
        return self.source.begin()

    def read(
        self, views: Sequence[View], out: Sequence[torch.Tensor] | None = None
    ) -> Sequence[torch.Tensor]:
        """Read views into new CPU tensors, or into buffers that nothing else refers to yet."""
        batch = batch_of(views, out)
        self.fill(batch, self.begin())
        return batch.tensors

    def read_values(self, names: Sequence[str]) -> list[Any]:
        op = self.source.begin()
        infos = self.source.catalog(op, fresh=False).describe(names, op)
        return list(map(self.source.decode, names, self.read(list(map(View.whole, infos)))))

    def same_values(self, one: View, other: View) -> bool:
        """Compare every bit of two views, with a block of each in memory at a time."""
        if (one.shape, one.dtype) != (other.shape, other.dtype):
            return False
        limit = _COMPARED_ELEMENTS if self.source.reads_parts else one.numel
        return all(
            same_bits(*self.read([one.crop(block), other.crop(block)]))
            for block in blocks(one.shape, lambda box: box.volume <= limit)
        )


def settings_for(name: str, files: ConfigFiles) -> str | None:
    """The generation_config.json of the innermost model that a tensor's name belongs to."""
    prefix = max(filter(name.startswith, files), key=len, default=None)
    return None if prefix is None else files[prefix].get(GENERATION_CONFIG)
