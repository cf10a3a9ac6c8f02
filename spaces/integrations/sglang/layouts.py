"""Gives modules back the parameters that they were built with, for the length of an update.

After a load, SGLang replaces some parameters by others that suit their kernels: transposed, packed
or quantized. Its loader cannot fill those. So an update fills parameters of the first layout, has
SGLang process them again, and copies the results into the memory that CUDA graphs have captured.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

import spaces
from spaces.adapters.loaders import layout_of

# A parameter up to this size starts with a value that its loader looks at.
_TINY_ELEMENTS = 16
# One up to this size keeps its memory between updates.
_SMALL_BYTES = 1 << 20


class _Built(NamedTuple):
    """A parameter as its module's constructor has left it. It keeps no large memory alive."""

    parameter: weakref.ref[nn.Parameter]
    kind: type[nn.Parameter]
    attributes: dict[str, Any]
    # Its first value if it is tiny, and otherwise a tensor of its layout on the meta device.
    first: torch.Tensor

    def over(self, data: torch.Tensor) -> nn.Parameter:
        made = data.detach().as_subclass(self.kind)
        vars(made).update(self.attributes)
        return made

    def is_still(self, live: torch.Tensor | None) -> bool:
        if live is None or layout_of(live) != layout_of(self.first):
            return False
        return live is self.parameter()


def remember_layouts(model: nn.Module, *_: object, **__: object) -> None:
    """Call it before the model's first load."""
    for module in model.modules():
        if own := own_parameters(module):
            # An attribute, as the loaders in it refer to the module.
            vars(module)["_spaces_built"] = {
                name: _Built(weakref.ref(one), type(one), dict(vars(one)), _first(one))
                for name, one in own.items()
                if not isinstance(one, nn.UninitializedParameter)
            }


def _first(parameter: torch.Tensor) -> torch.Tensor:
    if parameter.numel() <= _TINY_ELEMENTS:
        return parameter.data.clone()
    shape, stride = parameter.shape, parameter.stride()
    return torch.empty_strided(shape, stride, dtype=parameter.dtype, device="meta")


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return dict(module.named_parameters(recurse=False, remove_duplicate=False))


def built(module: nn.Module) -> Mapping[str, _Built]:
    found: Mapping[str, _Built] = vars(module).get("_spaces_built", {})
    return found


def is_rebuilt(module: nn.Module) -> bool:
    """Whether SGLang's processing has replaced or reshaped one of a module's weights or scales."""
    if getattr(module, "quant_method", None) is None:
        return False
    first, live = built(module), own_parameters(module)
    has_matrix = any(one.first.ndim > 1 for one in first.values())
    return has_matrix and not all(one.is_still(live.get(name)) for name, one in first.items())


class Staging:
    """The parameters of one rebuilt module in their first layout."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self._module, self._device = module, device
        # They are made once, so that the views of a plan stay valid.
        self._data: dict[str, torch.Tensor] = {}
        # Those that have no memory between updates, with their sizes.
        self._lent: list[tuple[torch.UntypedStorage, int]] = []
        # The module's own tensors, while others stand in their place.
        self._kernel: dict[str, torch.Tensor] | None = None

    def enter(self, *, on_meta: bool) -> None:
        first = built(self._module)
        if on_meta:
            data = {name: one.first.to("meta") for name, one in first.items()}
        else:
            data = self._allocate()
        self._kernel = self._tensors()
        self._install({name: one.over(data[name]) for name, one in first.items()})

    def _allocate(self) -> dict[str, torch.Tensor]:
        for storage, size in self._lent:
            storage.resize_(size).fill_(0)
        live = own_parameters(self._module)
        for name, (*_, first) in built(self._module).items():
            if not first.is_meta:
                self._data.setdefault(name, first.clone()).copy_(first)
            elif name not in self._data:
                self._data[name] = self._memory_for(first, live.get(name))
        return self._data

    def _memory_for(self, first: torch.Tensor, live: torch.Tensor | None) -> torch.Tensor:
        """A weight that is only transposed or shuffled is loaded in its own memory."""
        if live is not None and (live.dtype, live.numel()) == (first.dtype, first.numel()):
            is_dense = live.is_contiguous() or live.mT.is_contiguous() if live.ndim > 1 else False
            if is_dense and first.is_contiguous():
                return live.data.as_strided(first.shape, first.stride())
        data = torch.zeros_like(first, device=self._device)
        if data.nbytes > _SMALL_BYTES:
            self._lent.append((data.untyped_storage(), data.nbytes))
        return data

    def keep(self) -> None:
        """Copy what SGLang has made of the loaded parameters into the module's own tensors."""
        made = self._tensors()
        for name, own in (self._kernel or {}).items():
            new = made.get(name)
            if new is None or (new.shape, new.dtype) != (own.shape, own.dtype):
                raise spaces.LayoutError(
                    f"SGLang does not make the same {name!r} of a {type(self._module).__name__} "
                    "twice, so this quantization cannot be updated. Restart the engine."
                )
            if (new.data_ptr(), new.stride()) != (own.data_ptr(), own.stride()):
                overlaps = new.untyped_storage().data_ptr() == own.untyped_storage().data_ptr()
                own.data.copy_(new.data.clone() if overlaps else new.data)

    def leave(self) -> None:
        if self._kernel is not None:
            self._install(self._kernel, self._tensors().keys() - self._kernel.keys())
        self._kernel = None
        for storage, _ in self._lent:
            storage.resize_(0)

    def _tensors(self) -> dict[str, torch.Tensor]:
        module = self._module
        plain = {name: one for name, one in vars(module).items() if isinstance(one, torch.Tensor)}
        return plain | dict(module.named_buffers(recurse=False)) | own_parameters(module)

    def _install(self, tensors: Mapping[str, torch.Tensor], dropped: Iterable[str] = ()) -> None:
        module = self._module
        for name in dropped:
            delattr(module, name)
            setattr(module, name, None)
        for name, tensor in tensors.items():
            if name in own_parameters(module) and not isinstance(tensor, nn.Parameter):
                delattr(module, name)
            setattr(module, name, tensor)
