"""torch's own safe globals, with the checks that `torch.load` leaves out.

Its classes of tensors and storages can be named but not called, since a call allocates any size.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch
from torch.torch_version import TorchVersion

from spaces.adapters import serialization
from spaces.sources.pickles.machine import Machine
from spaces.sources.pickles.plain import Global, require, taking
from spaces_core.limits import MAX_DIMS

_SAFE = serialization.default_globals()


def _sizes(values: Any) -> Any:
    require(isinstance(values, (tuple, list)) and len(values) <= MAX_DIMS, "a tensor")
    require(all(type(n) is int and 0 <= n < 1 << 63 for n in values), "a tensor")
    return values


def _over_storage(name: str, machine: Machine, *args: Any) -> Any:
    """A view that is larger than its storage would grow the storage."""
    storage, offset, shape, strides = args[:4]
    require(isinstance(storage, torch.TypedStorage), "a tensor")
    dtype = args[6] if name.endswith("v3") else storage.dtype
    count = prod(_sizes(shape))
    last = _sizes([offset])[0] + sum((n - 1) * step for n, step in zip(shape, _sizes(strides)))
    nbytes = serialization.storage_bytes(storage)
    require(not count or (last + 1) * dtype.itemsize <= nbytes, "a tensor")
    if name.endswith("qtensor"):
        require(type(args[4]) in (tuple, list), "a tensor")
        require({*map(type, args[4][1:])} <= {int, float, list, torch.Tensor}, "a tensor")
        # It is first allocated at its full size.
        machine.spend(count)
    return _without_hooks(_SAFE[name](*args))


def _without_hooks(tensor: torch.Tensor) -> torch.Tensor:
    """torch saves no hooks, but it would install any that a file has."""
    serialization.set_hooks(tensor, OrderedDict())
    return tensor


def _parameter(_: Machine, data: Any, requires_grad: Any, hooks: Any, state: Any = None) -> Any:
    require(isinstance(data, torch.Tensor), "a parameter")
    _check_tensor_state(state)
    made = torch.nn.Parameter(data, requires_grad)
    return _without_hooks(serialization.set_attributes(made, state))


def _of_type(machine: Machine, maker: Any, kind: Any, args: Any, state: Any) -> Any:
    require(isinstance(kind, type) and issubclass(kind, torch.Tensor), "a tensor")
    require(type(maker) is Global and maker.make is not _of_type, "a tensor")
    # A subclass with a `__setstate__` of its own may have any kind of state.
    is_usual = kind.__setstate__ is torch.Tensor.__setstate__
    (_check_tensor_state if is_usual else check_attributes)(state)
    rebuild = _SAFE["torch._tensor._rebuild_from_type_v2"]
    return _without_hooks(rebuild(partial(machine.call, maker), kind, (args,), state))


def check_attributes(state: Any) -> None:
    """Refuse a state that would replace an object's class, or another of Python's own slots."""
    for part in state if type(state) is tuple else (state,):
        if isinstance(part, dict):
            names = (name for name in part if type(name) is str)
            require(not any(name[:2] == name[-2:] == "__" for name in names), "an object")


def _check_tensor_state(state: Any) -> None:
    """An attribute must not hide a method, such as `numel`, or set a property, such as `data`."""
    check_attributes(state)
    for part in state if type(state) is tuple else (state,):
        require(part is None or type(part) is dict, "a tensor")
        require(not any(hasattr(torch.Tensor, name) for name in part or ()), "a tensor")


def _on_device(_: Machine, data: Any, *args: Any) -> Any:
    require(type(data) is torch.Tensor, "a tensor")
    return _SAFE["torch._utils._rebuild_device_tensor_from_cpu_tensor"](data, *args)


def is_never_called(value: Any) -> bool:
    """Whether this is a class of torch that pickle fills in, without calling its constructor.

    torch adds such classes to the safe globals, but calling `DeviceMesh` starts a process group.
    """
    if not isinstance(value, type) or not value.__module__.startswith("torch."):
        return False
    kind: Any = value
    return kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__


def _sparse(machine: Machine, layout: Any, data: Any) -> Any:
    """torch does not check the indices, and its kernels would write wherever they point."""
    require(type(data) is tuple, "a sparse tensor")
    count = 2 if layout is torch.sparse_coo else 3
    parts: Any = data[:count]
    shape = _sizes(data[count])
    require(all(type(part) is torch.Tensor for part in parts), "a sparse tensor")
    machine.spend(sum(part.numel() for part in parts))
    if layout is torch.sparse_coo:
        coalesced = data[3] if len(data) > 3 else None
        return torch.sparse_coo_tensor(
            parts[0], parts[1], shape, check_invariants=True, is_coalesced=coalesced
        )
    return torch.sparse_compressed_tensor(
        parts[0], parts[1], parts[2], shape, layout=layout, check_invariants=True
    )


def _size(_: Machine, values: Any) -> torch.Size:
    require(type(values) in (tuple, list) and all(type(n) is int for n in values), "a Size")
    return torch.Size(values)


def _as_it_is(name: str) -> Callable[..., Any]:
    return lambda _, *args: _SAFE[name](*args)


_MAKERS: dict[str, Callable[..., Any]] = {
    **{
        name: partial(_over_storage, name)
        for kind in ("tensor", "tensor_v2", "tensor_v3", "qtensor")
        for name in [f"torch._utils._rebuild_{kind}"]
    },
    # These allocate nothing, or copy an argument that has been paid for.
    **{
        name: _as_it_is(name)
        for kind in (
            "meta_tensor_no_storage",
            "nested_tensor",
            "wrapper_subclass",
            "device_tensor_from_numpy",
        )
        for name in [f"torch._utils._rebuild_{kind}"]
    },
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _on_device,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._tensor._rebuild_from_type_v2": _of_type,
}

GLOBALS: dict[str, Global] = {
    **{
        name: Global(value)
        for name, value in _SAFE.items()
        if name.startswith("torch.") and (isinstance(value, type) or not callable(value))
    },
    **{name: Global(None, make) for name, make in _MAKERS.items()},
    "torch.Size": Global(torch.Size, _size),
    "torch.device": taking(torch.device, str, int),
    "torch.torch_version.TorchVersion": Global(TorchVersion),
    "torch._C.Generator": taking(torch.Generator, torch.device),
    "torch.serialization._get_layout": taking(_SAFE["torch.serialization._get_layout"], str),
}
