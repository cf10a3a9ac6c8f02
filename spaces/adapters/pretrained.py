"""What `from_pretrained` does to a model besides filling its weights.

It ties or parts weights, applies the saved generation settings, and computes the buffers that no
file holds, such as a rotary table after `to_empty`.
"""

from __future__ import annotations

import copy
import gc
import weakref
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from spaces.adapters import huggingface
from spaces.adapters.modules import contents, submodules
from spaces.adapters.optimizers import write_count

# These say where a generation config came from, and change nothing that a model generates.
_METADATA = ("_commit_hash", "_from_model_config", "_original_object_hash", "transformers_version")

# A value that is off by this factor is garbage. No user scales a rotary table so much.
_WILD = 1e4


def can_replace(root: nn.Module, *weights: object) -> bool:
    """Whether these are plain parameters of a module that FSDP does not manage."""
    is_plain = all(type(weight) is nn.Parameter and not weight.is_meta for weight in weights)
    return is_plain and not contents(root).units


def is_in_training(weight: object) -> bool:
    """Whether an optimizer or DDP has the parameter, and so would not notice its replacement.

    A parameter does not know who uses it, so this searches all objects. Call it rarely.
    """
    for user in gc.get_objects():
        if issubclass(type(user), Optimizer):
            groups = vars(user).get("param_groups", ())
            held = [param for group in groups for param in group["params"]]
        elif issubclass(type(user), nn.parallel.DistributedDataParallel):
            held = list(user.parameters())
        else:
            continue
        if any(param is weight for param in held):
            return True
    return False


def replace_weight(model: Any, key: str, weight: object, tied_to: str | None) -> None:
    """Put `weight` under a key, and tell transformers which key it is now tied to, if any."""
    path, dot, name = key.rpartition(".")
    setattr(dict(submodules(model))[path + dot], name, weight)
    record = getattr(model, "all_tied_weights_keys", {})
    if tied_to is None:
        record.pop(key, None)
    else:
        record[key] = tied_to


def merged_settings(model: Any, saved: dict[str, Any]) -> Any:
    """The generation config that a model should have after it loads the `saved` fields.

    Fields that the user has set on the model stay. If the saved fields only repeat the defaults
    from the model's config, nothing changes.
    """
    current = model.generation_config
    kind = type(current)
    try:
        defaults = _fields(kind.from_model_config(model.config))
    except NotImplementedError:
        defaults = _fields(kind())
    try:
        merged = kind.from_dict(dict(saved))
    except (ValueError, TypeError):
        # A model may hold settings that the constructor refuses, and a checkpoint records them.
        merged = kind()
        vars(merged).update(saved)
    if _fields(merged) == defaults:
        return current
    merged._original_object_hash = hash(merged)
    merged.compile_config = current.compile_config
    if _was_edited(current):
        for name, value in _fields(current).items():
            if repr(value) != repr(defaults.get(name)):
                setattr(merged, name, copy.copy(value))
    return merged


def _was_edited(settings: Any) -> bool:
    """Whether the settings differ from the hash that transformers noted when it made them."""
    try:
        return getattr(settings, "_original_object_hash", None) != hash(settings)
    except TypeError:
        # The hash is that of the JSON, and only a user sets what JSON cannot hold.
        return True


def _fields(settings: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(settings).items() if name not in _METADATA}


def repair_buffers(module: nn.Module) -> list[torch.Tensor]:
    """Replace garbage in the computed buffers of each transformers model inside `module`.

    Values that are merely unusual may be the user's own, and stay. Returns the buffers it checked.
    """
    checked: list[torch.Tensor] = []
    for model in huggingface.models_in(module).values():
        pairs = _with_right_values(model)
        if any(_is_garbage(*pair) for pair in pairs):
            for buffer, right in pairs:
                with torch.inference_mode(buffer.is_inference()), torch.no_grad():
                    buffer.copy_(right)
        checked += (buffer for buffer, _ in pairs)
    return checked


class BufferWatch:
    """Repairs a module's buffers, but only if they have changed since. It keeps nothing alive."""

    def __init__(self) -> None:
        # The module that was last repaired, and each of its buffers with its count of writes.
        self._module: weakref.ref[nn.Module] | None = None
        self._buffers: list[tuple[weakref.ref[torch.Tensor], int]] = []

    def repair(self, module: nn.Module) -> None:
        is_same = self._module is not None and self._module() is module
        if is_same and all(_writes(buffer()) == count for buffer, count in self._buffers):
            return
        self._buffers = [(weakref.ref(one), _writes(one)) for one in repair_buffers(module)]
        self._module = weakref.ref(module)


def _writes(buffer: torch.Tensor | None) -> int:
    """The buffer's count of writes, or -1 if it has been freed."""
    return -1 if buffer is None else write_count(buffer)


def _with_right_values(model: nn.Module) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each buffer that is not in the state dict, with what transformers would put in it."""
    pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
    models: dict[str, nn.Module] = {}
    # The buffers that their own modules leave alone, by their paths in each model that has some.
    unset: dict[str, dict[str, torch.Tensor]] = {}
    kind = huggingface.model_class()
    for prefix, module in submodules(model):
        if isinstance(module, kind):
            models[prefix] = module
        buffers: Any = module._buffers
        unsaved = getattr(module, "_non_persistent_buffers_set", ())
        own = {name: buffers[name] for name in unsaved if _is_real(buffers.get(name))}
        if not own:
            continue
        nearest = max(filter(prefix.startswith, models), key=len)
        for name, right in _initialised(models[nearest], module, own).items():
            if right is None:
                unset.setdefault(nearest, {})[prefix.removeprefix(nearest) + name] = own[name]
            else:
                pairs.append((own[name], right))
    for prefix, own in unset.items():
        found = _initialised(models[prefix], models[prefix], own)
        pairs += ((own[path], right) for path, right in found.items() if right is not None)
    return pairs


def _initialised(
    model: nn.Module, module: nn.Module, buffers: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor | None]:
    """What the model's initialiser of one module writes to these buffers in it, or None."""
    twin, copies = huggingface.bare_twin(module), {}
    with torch.inference_mode(False):
        for path, buffer in buffers.items():
            inner, _, name = path.rpartition(".")
            owner, blank = twin.get_submodule(inner), buffer.to("cpu", copy=True)
            owner._buffers[name] = blank
            copies[path] = owner._buffers, name, blank, write_count(blank)
    _drop_absent_layers(twin)
    # A user's own initialiser may need real weights, which the twin does not have.
    with suppress(NotImplementedError, RuntimeError, AttributeError):
        huggingface.initialise(model, twin)
        return {
            path: None if held[name] is blank and write_count(blank) == writes else held[name]
            for path, (held, name, blank, writes) in copies.items()
        }
    return {}


def _drop_absent_layers(twin: nn.Module) -> None:
    """An initialiser may walk through all layers, of which a pipeline stage has only some."""
    for name, child in list(twin.named_children()):
        if isinstance(child, (nn.ModuleList, nn.ModuleDict)) and all(
            map(str.isdecimal, child._modules)
        ):
            layers = (one for one in child.children() if not isinstance(one, nn.Identity))
            twin._modules[name] = nn.ModuleList(layers)


def _is_real(buffer: torch.Tensor | None) -> bool:
    return type(buffer) is torch.Tensor and not buffer.is_meta


def _is_garbage(buffer: torch.Tensor, right: torch.Tensor) -> bool:
    """Whether a buffer looks like uninitialised memory, given the values that it should have."""
    found, wanted = buffer.cpu(), right.cpu()
    if found.shape != wanted.shape or torch.equal(found, wanted):
        return False
    # Memory is full of small integers, so a lone one is not vouched for by its size.
    if found.numel() == 1 and not found.is_floating_point():
        return True
    found, wanted = found.double(), wanted.double()
    # Reused memory may be full of one plausible number, such as the ones of a norm's weight.
    if found.numel() > 1 and found.min() == found.max() and wanted.min() < wanted.max():
        return True
    is_near = (found / wanted > 1 / _WILD) & (found / wanted < _WILD)
    is_sound = is_near | (found == wanted) | (found.isnan() & wanted.isnan())
    # Users switch some entries off with zeros. But a buffer with nothing else is fresh memory.
    return not bool((is_sound | (found == 0)).all() and (is_near.any() or is_sound.all()))
