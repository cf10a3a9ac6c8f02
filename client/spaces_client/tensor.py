"""RemoteTensor: a lazy view of a tensor in a space or in an open checkpoint."""

# ruff: noqa: SLF001 (the functions below the class are its internal API)
from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn, overload

import numpy as np
import torch

from spaces_client import handles
from spaces_client.plan import views
from spaces_client.plan.reshape import reshape, resolve
from spaces_client.plan.views import View
from spaces_client.readable import Batch, Readable, batch_of, targets
from spaces_core.arguments import expect, integer
from spaces_core.device.devices import Device, indexed
from spaces_core.dtypes import VALUE
from spaces_core.errors import (
    ArgumentError,
    DtypeError,
    IndexingError,
    LayoutError,
    SettingError,
    SpacesError,
)
from spaces_core.host.tensors import allocate, check_dense, torch_dtype
from spaces_core.manifest import TensorInfo
from spaces_core.threads.future import SpacesFuture
from spaces_core.threads.operation import Operation
from spaces_core.wording import first_few

if TYPE_CHECKING:
    from spaces_client.client import Client


class RemoteTensor:
    """A range of a published or saved tensor. It holds no data: each read fetches the values.

    Get one from `get_tensor`, by slicing another, or from `cat` and `stack`. The methods that have
    the names of torch's do what those do, and give another view. Any thread of any process may use
    a view alone. Its shape and dtype are fixed at first use, which in a space waits until some rank
    has registered the name.
    """

    __slots__ = ("_follows", "_readable", "_view", "name")

    def __init__(
        self, readable: Readable, name: str, view: View | None = None, *, follows: bool = False
    ) -> None:
        self._readable = readable
        self._view = view
        # A module's views take on whatever shape and dtype the module's tensors have now.
        self._follows = follows
        self.name = name

    @property
    def shape(self) -> torch.Size:
        """The view's shape. The first use waits until the name is published."""
        return torch.Size(self._bound().shape)

    @property
    def dtype(self) -> torch.dtype:
        """The view's dtype. The first use waits until the name is published."""
        return torch_dtype(self._bound().dtype)

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self._bound().shape)

    @overload
    def size(self, dim: None = None) -> torch.Size: ...

    @overload
    def size(self, dim: int) -> int: ...

    def size(self, dim: int | None = None) -> torch.Size | int:
        """The shape, or the length of one dimension."""
        view = self._bound()
        return torch.Size(view.shape) if dim is None else view.shape[view.axis(dim)]

    def numel(self) -> int:
        """The number of elements."""
        return self._bound().numel

    def __len__(self) -> int:
        shape = self._bound().shape
        if not shape:
            # torch.as_tensor takes a view for nested lists, and so ends up here.
            raise ArgumentError(
                "A 0-d view has no len(). Use numel(). To make a tensor of a view, call its "
                "local_copy(), since torch.as_tensor() and torch.tensor() cannot fetch it."
            )
        return shape[0]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[RemoteTensor]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: Any) -> RemoteTensor:
        """Basic indexing as in torch: integers, slices with a positive step, None and `...`."""
        return self._derive(self._bound().subscript(key))

    def narrow(self, dim: int, start: int, length: int) -> RemoteTensor:
        """A view of `length` elements from `start` along one dimension."""
        return self._derive(self._bound().narrow(dim, start, length))

    def chunk(self, chunks: int, dim: int = 0) -> tuple[RemoteTensor, ...]:
        """Views that divide one dimension as `Tensor.chunk` does."""
        return tuple(map(self._derive, self._bound().chunk(chunks, dim)))

    def split(self, split_size: int | Sequence[int], dim: int = 0) -> tuple[RemoteTensor, ...]:
        """Views that divide one dimension as `Tensor.split` does."""
        return tuple(map(self._derive, self._bound().split(split_size, dim)))

    def unbind(self, dim: int = 0) -> tuple[RemoteTensor, ...]:
        """A view for each index along one dimension, without that dimension."""
        view = self._bound()
        before = (slice(None),) * view.axis(dim)
        return tuple(self._derive(view.subscript((*before, at))) for at in range(view.shape[dim]))

    def permute(self, *dims: Any) -> RemoteTensor:
        """A view with the dimensions in another order."""
        return self._derive(self._bound().permute(_spread(dims)))

    def transpose(self, dim0: int, dim1: int) -> RemoteTensor:
        """A view with two dimensions swapped."""
        view = self._bound()
        swapped = {view.axis(dim0): dim1, view.axis(dim1): dim0}
        return self._derive(view.permute([swapped.get(a, a) for a in range(len(view.shape))]))

    def reshape(self, *shape: Any) -> RemoteTensor:
        """As in torch, but always a view. It raises if that would take too many ranges."""
        return self._derive(reshape(self._bound(), _spread(shape)))

    def unflatten(self, dim: int, sizes: Sequence[int]) -> RemoteTensor:
        """A view in which one dimension is divided into several."""
        expect(sizes, Sequence, "sizes")
        view = self._bound()
        axis = view.axis(dim)
        inner = resolve(sizes, view.shape[axis])
        return self._derive(reshape(view, (*view.shape[:axis], *inner, *view.shape[axis + 1 :])))

    @property
    def T(self) -> RemoteTensor:
        """The view with its dimensions reversed."""
        return self.permute(range(self.ndim)[::-1])

    def locality(self, rank: int | None = None) -> float:
        """The share of this view, from 0 to 1, that `rank` holds. By default that is this rank.

        It waits until every element has a holder. An outside reader holds nothing, and every
        process holds all of an empty view.
        """
        client, op = client_of(self), self._readable.begin()
        peers = client.directory.peers
        if rank is not None and not 0 <= integer(rank, "rank") < len(peers):
            raise IndexingError(f"This space has ranks 0 to {len(peers) - 1}, and no rank {rank}.")
        view = self._bound(op)
        rank = client.rank if rank is None else rank
        if not view.numel:
            return 1.0
        client.locator.cover([view], op)
        if rank is None:
            return 0.0
        client.directory.refresh(peers[rank : rank + 1], op)
        return client.locator.held(view, op)[rank] / view.numel

    def get_localfyness(self) -> float:
        """Another name for `locality()`."""
        return self.locality()

    def localities(self) -> dict[int, float]:
        """The share of each rank that answers and holds any. With replicas, the sum is above 1."""
        locator, op = client_of(self).locator, self._readable.begin()
        return locator.shares(self._bound(op), locator.survey(op), op)

    def local_copy(
        self,
        out: torch.Tensor | None = None,
        dtype: torch.dtype | None = None,
        device: Device | None = None,
        timeout: float | None = None,
    ) -> torch.Tensor:
        """Fetch the values, all of one version. A plain value comes back as itself.

        The result is a copy, which later updates leave alone.

        Args:
            out: The tensor to fill and return, by default a new one. If the read raises, `out` may
                hold anything.
            dtype: Convert as `Tensor.to` does. Without it, `out` must have the view's own dtype.
            device: Where a new tensor goes, by default on the CPU.
            timeout: The most seconds for the whole call. By default, the reader's timeout limits
                only the time that passes with no progress.
        """
        tensor: torch.Tensor = self._read(out, dtype, device, self._readable.begin(timeout))
        return tensor

    def to_local_async(
        self,
        out: torch.Tensor | None = None,
        dtype: torch.dtype | None = None,
        device: Device | None = None,
        timeout: float | None = None,
    ) -> SpacesFuture[torch.Tensor]:
        """Start `local_copy` and return at once. Leave `out` alone until the future is done."""
        # "cuda" means this thread's current device. The future raises for a device that is wrong.
        with suppress(Exception):
            device = None if device is None else indexed(device)
        return self._readable.start_read(lambda op: self._read(out, dtype, device, op), timeout)

    def handle(self) -> bytes:
        """A few bytes from which `from_handle` makes this view in another process of the space.

        They hold no data and no token.
        """
        handle = handles.Handle(self.name, self._view, self._follows)
        return handles.encode(handle, client_of(self).directory.roster)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        """Fetch the values for `np.asarray(view)`."""
        if copy is False:
            raise SettingError(f"{self!r} holds no data, so NumPy cannot have it without a copy.")
        try:
            torch.empty(0, dtype=self.dtype, device="cpu").numpy()
        except TypeError:
            raise DtypeError(
                f"{self.name!r} is {self.dtype}, which NumPy does not have. Convert it first, as "
                "in view.local_copy(dtype=torch.float32).numpy()."
            ) from None
        return np.asarray(self.local_copy(), dtype)

    def __repr__(self) -> str:
        known = f", shape={list(self._view.shape)}, dtype={self._view.dtype}" if self._view else ""
        return f"RemoteTensor({self.name!r}{known})"

    def __copy__(self) -> RemoteTensor:
        return self

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise SpacesError(
            f"{self!r} holds no data, so pickling or deep-copying it would save nothing, or later "
            "values. Save it with dcp.save(..., planner=spaces.RemoteTensorPlanner()), which "
            "dcp.async_save cannot use, fetch it with local_copy(), or send its handle()."
        )

    def __create_write_items__(self, key: str, value: object) -> NoReturn:
        """Refuse DCP's default planner now, as its writer's threads would hide a later error."""
        self.__reduce_ex__(None)

    def _derive(self, view: View) -> RemoteTensor:
        if view.dtype == VALUE:
            raise DtypeError(f"{self.name!r} is a plain value, not a tensor. Fetch it whole.")
        return RemoteTensor(self._readable, self.name, view)

    def _bound(self, op: Operation | None = None) -> View:
        """The view's shape, dtype and parts. The first call may wait for the name."""
        if self._view is not None:
            return self._view
        return views_of([self], op or self._readable.begin())[0]

    def _bind(self, view: View) -> View:
        if not self._follows:
            self._view = view
        return view

    def _read(
        self,
        out: torch.Tensor | None,
        dtype: torch.dtype | None,
        device: Device | None,
        op: Operation,
    ) -> Any:
        expect(dtype, torch.dtype, "dtype", optional=True)
        if device is not None:
            indexed(device)
        # The length of a plain value changes with the value.
        if self._view is not None and self._view.dtype != VALUE:
            return self._fetch(self._view, out, dtype, device, op)

        def fetch_whole(infos: list[TensorInfo]) -> Any:
            view = View.whole(infos[0])
            if not view.parts:
                # With no bytes to move, no route would notice that the cached shape is stale.
                return self._fetch(self._bound(op), out, dtype, device, op)
            tensor = self._fetch(view, out, dtype, device, op)
            self._bind(view)
            return tensor

        return self._readable.with_infos([self.name], op, fetch_whole)

    def _fetch(
        self,
        view: View,
        out: torch.Tensor | None,
        dtype: torch.dtype | None,
        device: Device | None,
        op: Operation,
    ) -> Any:
        if view.dtype == VALUE:
            if out is not None or dtype is not None:
                raise DtypeError(f"{self.name!r} is a plain value. Pass neither out nor dtype.")
            batch = batch_of([view])
            self._readable.fill(batch, op, once=True)
            return self._readable.decode(self.name, batch.tensors[0])
        if out is None:
            wanted = dtype or torch_dtype(view.dtype)
            tensor = allocate(view.shape, wanted, "cpu" if device is None else device)
        else:
            advice = None if dtype else "Pass its dtype as dtype= to convert the values."
            tensor, label = out, check_out(out, view, self.name, advice)
            if dtype is not None and out.dtype != dtype:
                raise DtypeError(f"{label} is {out.dtype}, but dtype={dtype}. Make them agree.")
            if device is not None and indexed(device) != out.device:
                raise LayoutError(
                    f"{label} is on {out.device}, but device={device}. Make them agree."
                )
        self._readable.fill(Batch([view], [tensor], new=out is None), op)
        return tensor


def check_out(out: torch.Tensor, view: View, name: str, cast_advice: str | None) -> str:
    """Raise unless `out` can take a view's values. Gives what error messages call it."""
    label = f"`out` for {name!r}"
    check_dense(out, label)
    targets.check_match(out.shape, out.dtype, view, label, cast_advice)
    targets.check_writable(out, label)
    return label


def _spread(numbers: tuple[Any, ...]) -> Sequence[Any]:
    """As in torch, sizes and dimensions may be separate arguments or one sequence."""
    return numbers[0] if len(numbers) == 1 and isinstance(numbers[0], Sequence) else numbers


def readable_of(tensor: RemoteTensor) -> Readable:
    return tensor._readable


def client_of(tensor: RemoteTensor) -> Client:
    """The client of the view's space. It raises for a view of a checkpoint."""
    client = tensor._readable.as_client()
    if client is None:
        raise ArgumentError(
            f"This needs a view of a running space, but {tensor.name!r} is a view of the "
            f"checkpoint {tensor._readable}. Fetch its values with local_copy()."
        )
    return client


def view_of(tensor: RemoteTensor, op: Operation) -> View:
    return tensor._bound(op)


def views_of(tensors: Sequence[RemoteTensor], op: Operation) -> list[View]:
    """`view_of` for many tensors. It asks each holder once, and not once for each name."""
    unbound: dict[Client, list[str]] = {}
    for tensor in tensors:
        if tensor._view is None:
            unbound.setdefault(client_of(tensor), []).append(tensor.name)
    for client, names in unbound.items():
        client.locator.confirm(names, op)
    return [
        one._view or one._bind(View.whole(client_of(one).locator.describe(one.name, op)))
        for one in tensors
    ]


def fixed_view(tensor: RemoteTensor) -> View | None:
    """`view_of` with no wait. None for a whole tensor whose shape is not fixed yet."""
    return tensor._view


def cat(tensors: Sequence[RemoteTensor], dim: int = 0) -> RemoteTensor:
    """Join views of one space or checkpoint along `dim`, as `torch.cat` does. No data moves."""
    return _join(views.cat, tensors, dim)


def stack(tensors: Sequence[RemoteTensor], dim: int = 0) -> RemoteTensor:
    """Join views of one space or checkpoint along a new `dim`, as `torch.stack` does."""
    return _join(views.stack, tensors, dim)


def _join(
    join: Callable[[Sequence[View], int], View], tensors: Sequence[RemoteTensor], dim: int
) -> RemoteTensor:
    expect(tensors, Iterable, "tensors")
    tensors = list(tensors)
    if not tensors or not all(isinstance(tensor, RemoteTensor) for tensor in tensors):
        raise LayoutError(f"{join.__name__} takes a sequence of one or more RemoteTensors.")
    readable = tensors[0]._readable
    if any(tensor._readable is not readable for tensor in tensors):
        raise LayoutError(
            f"{join.__name__} takes views of one space or checkpoint. Fetch the others first."
        )
    op = readable.begin()
    names = list(dict.fromkeys(tensor.name for tensor in tensors))
    name = f"{join.__name__}({first_few(names, 3)})"
    joined = join(views_of(tensors, op), dim)
    return RemoteTensor(readable, name)._derive(joined)
