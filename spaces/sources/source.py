"""The one way to read: a source has a catalog, and fills tensors from its views.

A running space, a DCP folder and files of safetensors or `torch.save` are sources. So is a pin,
which stays at one version. A checkpoint has only one version, so it is its own pin. Pulls, loads,
saves, exports, comparisons and the command line all read through this interface.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from spaces.adapters.huggingface import GENERATION_CONFIG
from spaces.sources.catalog import Catalog
from spaces_client.plan.views import View
from spaces_client.readable import (
    ANY,
    Batch,
    Meter,
    Outcome,
    Readable,
    VersionConstraint,
    batch_of,
)
from spaces_client.tensor import RemoteTensor, readable_of
from spaces_core.geometry.strided import blocks
from spaces_core.host.tensors import same_bits
from spaces_core.manifest import TensorInfo
from spaces_core.threads.operation import Operation

if TYPE_CHECKING:
    from spaces.group.agreement import Agreement


Result = TypeVar("Result")
# For the prefix of each transformers model, the text of its config files by their names.
ConfigFiles = Mapping[str, Mapping[str, str]]

_COMPARED_ELEMENTS = 2 << 20


class Source(ABC):
    """Tensors and plain values by their names. Its `str` says where. Any thread may read it."""

    # What the source's views fetch their values from.
    readable: Readable
    # The version that a pin stays at, and the start of the trainer that the version is from.
    version, run_id = 0, ""
    # For how many seconds a pin outlasts its last read.
    ttl = math.inf
    # False if reading any part of a large chunk takes as long as reading all of it.
    reads_parts = True
    # True for a Hugging Face folder, whose tensors are named and laid out as in a model's files.
    is_pretrained = False

    @abstractmethod
    def catalog(self, op: Operation | None = None, *, fresh: bool = True) -> Catalog:
        """List the contents. Unless it must be `fresh`, only ranks never heard from are asked."""

    @abstractmethod
    def config_files(self) -> ConfigFiles:
        """The models' config files. Ask before pinning, as a pin holds only its own views."""

    def pin(
        self, views: Sequence[View], op: Operation | None = None
    ) -> AbstractContextManager[Source]:
        """Give a source that has the views at one version, for the length of a `with` block.

        `op` bounds the wait for the version. A source that is at one version gives itself.
        """
        return nullcontext(self)

    def run_pinned(
        self,
        work: Callable[[Source], Result],
        views: Sequence[View],
        op: Operation,
        wanted: VersionConstraint = ANY,
        group: Agreement | None = None,
        batch: Batch | None = None,
    ) -> Result:
        """`pin` for work that can start over, which a `with` block cannot.

        If `work` loses its version, and `wanted` allows a later one, it is called again. All
        members of `group` get the same version. The pin also holds the views of `batch`.
        """
        return work(self)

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
        """Read a batch at one version. Its plan is kept unless it is read only `once`."""
        return self.readable.fill(batch, op, wanted, meter, once=once)

    def decode(self, name: str, data: torch.Tensor) -> Any:
        """The plain value whose bytes have been read into `data`."""
        return self.readable.decode(name, data)

    def read(
        self,
        views: Sequence[View],
        out: Sequence[torch.Tensor] | None = None,
        op: Operation | None = None,
    ) -> Sequence[torch.Tensor]:
        """Read views at one version, into new CPU tensors or into the library's own buffers."""
        batch = batch_of(views, out)
        self.fill(batch, op or self.begin(), once=True)
        return batch.tensors

    def read_values(self, names: Sequence[str]) -> list[Any]:
        """Some plain values, all of one version."""
        op = self.begin()

        def read(infos: list[TensorInfo]) -> Sequence[torch.Tensor]:
            return self.read(list(map(View.whole, infos)), op=op)

        return list(map(self.decode, names, self.with_infos(names, op, read))) if names else []

    def same_values(self, one: View, other: View) -> bool:
        """Compare every bit of two views at one version, a block at a time."""
        if (one.shape, one.dtype) != (other.shape, other.dtype):
            return False
        limit = _COMPARED_ELEMENTS if self.reads_parts else one.numel
        with self.pin([one, other]) as pin:
            return all(
                same_bits(*pin.read([one.crop(block), other.crop(block)]))
                for block in blocks(one.shape, lambda box: box.volume <= limit)
            )


def settings_for(name: str, files: ConfigFiles) -> str | None:
    """The generation_config.json of the innermost model that a tensor's name belongs to."""
    prefix = max(filter(name.startswith, files), key=len, default=None)
    return None if prefix is None else files[prefix].get(GENERATION_CONFIG)
