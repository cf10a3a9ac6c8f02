"""What reading a space and reading a checkpoint have in common. It needs no gRPC."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from spaces_client.plan.views import View
from spaces_client.read import targets as targets
from spaces_client.read.activity import computing as computing
from spaces_client.read.batch import ANY as ANY
from spaces_client.read.batch import Batch as Batch
from spaces_client.read.batch import Outcome as Outcome
from spaces_client.read.batch import VersionConstraint as VersionConstraint
from spaces_client.read.meter import Meter as Meter
from spaces_client.read.meter import Progress as Progress
from spaces_core.device.devices import CallerStreams
from spaces_core.host.tensors import allocate, torch_dtype
from spaces_core.manifest import TensorInfo
from spaces_core.threads.future import SpacesFuture
from spaces_core.threads.operation import Lifetime, Operation
from spaces_core.threads.workers import Workers

if TYPE_CHECKING:
    from spaces_client.client import Client


Result = TypeVar("Result")


def batch_of(views: Sequence[View], out: Sequence[torch.Tensor] | None = None) -> Batch:
    """A read into new CPU tensors, or into buffers that nothing else refers to yet."""
    if out is None:
        out = [allocate(view.shape, torch_dtype(view.dtype)) for view in views]
    return Batch(views, out, new=True)


class Readable(ABC):
    """Where a RemoteTensor's values are: a space, or an open checkpoint. Any thread may call it."""

    def __init__(self, lifetime: Lifetime, timeout: float) -> None:
        self.lifetime, self.timeout = lifetime, timeout
        self.workers = Workers()

    @abstractmethod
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

    @abstractmethod
    def decode(self, name: str, data: torch.Tensor) -> Any:
        """The plain value whose bytes have been read into `data`."""

    @abstractmethod
    def with_infos(
        self, names: Iterable[str], op: Operation, action: Callable[[list[TensorInfo]], Result]
    ) -> Result:
        """Call `action` with the names' shapes and dtypes, and again if those were stale."""

    def as_client(self) -> Client | None:
        """Itself, if it reads a running space. Asking so does not import the client."""
        return None

    def begin(
        self, timeout: float | None = None, check_cancelled: Callable[[], None] | None = None
    ) -> Operation:
        """Start a call. The default timeout counts only the time that passes with no progress."""
        if timeout is None:
            return Operation(self.lifetime, self.timeout, check_cancelled, sliding=True)
        return Operation(self.lifetime, timeout, check_cancelled)

    def start(
        self, work: Callable[[Operation], Result], timeout: float | None
    ) -> SpacesFuture[Result]:
        """Run `work` in the background. Its time starts now."""
        op = self.begin(timeout)
        future: SpacesFuture[Result] = SpacesFuture(op.cancel)
        try:
            self.workers.submit(lambda: future.fulfil(lambda: work(op)))
        except BaseException:
            future.cancel()
            raise
        return future

    def start_read(
        self, read: Callable[[Operation], Result], timeout: float | None
    ) -> SpacesFuture[Result]:
        """`start`, for a read that must follow what this thread has queued on its GPUs."""
        streams = CallerStreams()

        def work(op: Operation) -> Result:
            streams.adopt()
            op.events = streams.events
            return read(op)

        return self.start(work, timeout)
