"""An optimizer's state by the names of the unwrapped parameters, under any wrapper.

The keys are those of torch's get_optimizer_state_dict, joined with dots as DCP joins them:

    state.<parameter name>.<key>        a leaf, or a plain value
    param_groups.<number>.<key>         a hyperparameter; "params" lists the parameter names

Nothing here makes a collective, a copy or a step.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import nn
from torch.optim import Optimizer

from spaces.adapters import deepspeed, fsdp1, low_bit, zero
from spaces.adapters.deepspeed_optimizer import StandIn, stand_in
from spaces.adapters.leaves import PLAIN, Leaf, flatten, is_dtensor, is_leaf, places_in, tensor_of
from spaces.adapters.modules import contents
from spaces.adapters.shards import FlatShard
from spaces.adapters.shards import SavedShape as SavedShape
from spaces_core.arguments import expect
from spaces_core.errors import LayoutError
from spaces_core.geometry.boxes import Shape
from spaces_core.host.libc import advise_huge_pages

# State of torch's optimizers that is one number, whatever the shape of the parameter.
_SCALARS = frozenset({"step", "mu_product", "eta", "mu"})
_MEMBERS = ("params", "param_names")


def _unfilled_like(param: Any, dtype: torch.dtype) -> Any:
    """The load writes every element. Zeroing them first would take longer than the read."""
    if type(param._local_tensor if is_dtensor(param) else param) not in PLAIN:
        return torch.zeros_like(param, dtype=dtype)
    made: Any = torch.empty_like(param, dtype=dtype)
    local = made._local_tensor if is_dtensor(made) else made
    if local.is_cpu:
        advise_huge_pages(local.data_ptr(), local.nbytes)
    return made


class _Slot(NamedTuple):
    """A tensor that an optimizer holds, and the model's parameters that lie in it."""

    param: torch.Tensor
    # Under FSDP1 or DeepSpeed, each parameter's range, by name. Otherwise, one name with None.
    parts: dict[str, FlatShard | None]

    def leaf(self, name: str, key: str, value: Any) -> Any:
        """The part of one entry of this tensor's state that belongs to the parameter `name`."""
        part = self.parts[name]
        if part is None or not isinstance(value, torch.Tensor) or not value.ndim:
            return value
        if value.shape != self.shape(part):
            raise LayoutError(
                f"The optimizer's {key!r} for {name!r} has shape {list(value.shape)}, which is not "
                "that of its flat shard. Only elementwise state can be traced to the parameters."
            )
        return FlatShard(part.shape, part.start, part.length, value, part.at, part.order)

    def entries(self, name: str, state: Mapping[str, Any], stepper: Optimizer) -> dict[str, Any]:
        """All of this tensor's state that belongs to the parameter `name`."""
        if low_bit.is_low_bit(stepper):
            state = low_bit.opened(stepper, name, state, is_flattened=self.parts[name] is not None)
        if self.parts[name] is None:
            return dict(state)
        return {key: self.leaf(name, key, value) for key, value in state.items()}

    def shape(self, part: FlatShard) -> Shape:
        return (part.length,) if part.at is None else tuple(part.tensor.shape)

    def blank(self, name: str, key: str, saved: SavedShape, group: Mapping[str, Any]) -> Any:
        """New memory for an entry, laid out as the optimizer's first step would lay it out."""
        param, part = self.param.detach(), self.parts[name]
        shape = tuple(param.shape) if part is None else part.shape
        if not saved.shape and (shape or key in _SCALARS):
            beside = group.get("capturable") or group.get("fused")
            return torch.zeros((), dtype=saved.dtype, device=param.device if beside else "cpu")
        if part is not None:
            if part.at is None:
                return part.tensor.new_zeros(self.shape(part), dtype=saved.dtype)
            # `clear_gaps` writes the elements that the load does not.
            return _unfilled_like(part.tensor.detach(), saved.dtype)
        # Factored state, as Adafactor's, has a 1 in place of some lengths.
        pairs = zip(saved.shape, shape)
        factored = len(saved.shape) == len(shape) and all(n in (1, m) for n, m in pairs)
        # Nothing says how another shape would be sharded. So the entry gets the parameter's shape,
        # and the load reports the mismatch.
        unknown = is_dtensor(param) and len(saved.shape) == len(shape) and not factored
        if saved.shape == shape or unknown:
            return _unfilled_like(param, saved.dtype)
        return param.new_zeros(saved.shape, dtype=saved.dtype)

    def clear_gaps(self, tensor: torch.Tensor, names: Collection[str]) -> None:
        """Zero all of a flat entry but these parameters' ranges: padding, and unsaved state."""
        parts = filter(None, map(self.parts.get, names))
        flat, end = tensor.view(-1), 0
        for at, length in sorted((part.at or 0, part.length) for part in parts if part.length):
            if end < at:
                flat[end:at].zero_()
            end = at + length
        flat[end:].zero_()

    def is_absent(self) -> bool:
        """Whether this rank has none of the parameter, which under FSDP1 then gets no state."""
        return any(part and part.at is None and not part.length for part in self.parts.values())


# The slots of each of an optimizer's groups.
Slots = list[list[_Slot]]


def _slots(model: nn.Module, optimizer: Optimizer) -> Slots:
    """A tied parameter goes by its first name."""
    leaves, units, taken = contents(model)
    if isinstance(optimizer, StandIn):
        return _master_slots(model, leaves, optimizer)
    names = {id(leaf): name for name, leaf in reversed(leaves.items())}
    flattened: dict[int, dict[str, FlatShard | None]] = {}
    for adapter, unit in units:
        if adapter is not fsdp1:
            continue
        for param, parts, flat in fsdp1.optimized(unit, taken):
            flattened[id(param)] = {
                names[id(part)]: part if flat else fsdp1.own_range(unit, part) for part in parts
            }

    def slot(param: torch.Tensor) -> _Slot:
        if id(param) in flattened:
            return _Slot(param, flattened[id(param)])
        if id(param) not in names:
            raise _not_in(model, param)
        return _Slot(param, {names[id(param)]: None})

    return [list(map(slot, group["params"])) for group in optimizer.param_groups]


def _master_slots(model: nn.Module, leaves: Mapping[str, Leaf], optimizer: StandIn) -> Slots:
    names = {id(tensor_of(leaf)): name for name, leaf in reversed(list(leaves.items()))}
    groups: Slots = [[] for _ in optimizer.param_groups]
    for group, tensor, parts in optimizer.masters.checked():
        slot = _Slot(tensor, {})
        for param, part in parts:
            name = names.get(id(deepspeed.kept_tensor(param)))
            if name is None:
                raise _not_in(model, param)
            slot.parts[name] = part
        groups[group].append(slot)
    return groups


def _not_in(model: nn.Module, param: torch.Tensor) -> LayoutError:
    return LayoutError(
        f"The optimizer has a parameter of shape {list(deepspeed.whole_shape(param))} that is not "
        f"in the {type(model).__name__}. Pass the module that holds all its parameters, and make "
        "the optimizer after wrapping the model."
    )


def unwrap_optimizer(optimizer: Any) -> Any:
    """The optimizer inside a wrapper that only passes calls on, as accelerate's does."""
    for inner in getattr(optimizer, "__dict__", {}).values():
        if isinstance(inner, Optimizer) and all(
            getattr(optimizer, name, None) is getattr(inner, name, ())
            for name in ("state", "param_groups")
        ):
            return unwrap_optimizer(inner)
    return optimizer


def to_hook(optimizer: Any) -> Optimizer:
    """The optimizer whose steps to listen to.

    A wrapper that runs step hooks itself is not unwrapped, since its step may do more.
    """
    optimizer = stand_in(optimizer) or optimizer
    if "_optimizer_step_pre_hooks" not in getattr(optimizer, "__dict__", {}):
        optimizer = unwrap_optimizer(optimizer)
    expect(optimizer, Optimizer, "optimizer")
    return cast(Optimizer, optimizer)


def names_by_group(model: nn.Module, optimizer: Optimizer) -> list[list[str]]:
    return [[name for slot in slots for name in slot.parts] for slots in _slots(model, optimizer)]


def whole_parameters(model: nn.Module, optimizer: Optimizer) -> dict[str, torch.Tensor]:
    """By name, the optimizer's parameters that are not sharded."""
    return {
        name: slot.param
        for slots in _slots(model, optimizer)
        for slot in slots
        for name, part in slot.parts.items()
        if part is None and type(slot.param) in PLAIN
    }


def write_count(tensor: torch.Tensor) -> int:
    """A count that rises with each change in place that autograd can see."""
    return 0 if tensor.is_inference() else tensor._version


def optimizer_of_scheduler(node: Any) -> Optimizer | None:
    """The optimizer of a learning rate scheduler, even inside accelerate's wrapper, or None."""
    scheduler = getattr(node, "__dict__", {}).get("scheduler", node)
    optimizer = unwrap_optimizer(getattr(scheduler, "__dict__", {}).get("optimizer"))
    return optimizer if isinstance(optimizer, Optimizer) else None


def has_plain_state(optimizer: Optimizer) -> bool:
    """Whether the state dict is only `param_groups`, and `state` for each single parameter."""
    if zero.is_zero(optimizer):
        return zero.has_usual_state_dict(optimizer) and has_plain_state(zero.stepper_of(optimizer))
    return (
        type(optimizer).state_dict is Optimizer.state_dict
        and not optimizer._optimizer_state_dict_post_hooks
        and not isinstance(optimizer, torch.optim.LBFGS)
    )


def settings_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    """A copy of each group, with all the settings that its next step will use."""
    stepper = zero.stepper_of(optimizer)
    unlisted = low_bit.unlisted_settings(stepper)
    pairs = zip(stepper.param_groups, optimizer.param_groups)
    return [{**local, **group, **unlisted} for local, group in pairs]


def slots_in(model: nn.Module, optimizer: Optimizer) -> Slots | None:
    """None unless all the optimizer's parameters are the model's."""
    try:
        return _slots(model, optimizer)
    except LayoutError:
        return None


def optimizer_tree(
    model: nn.Module, optimizer: Optimizer, found: Slots | None = None
) -> dict[str, Any]:
    """{"state": {parameter name: {key: ...}}, "param_groups": [...]}, of live leaves and values.

    There is no state before the first step. Under ZeRO, or FSDP1 with use_orig_params, a rank also
    has none for a parameter of which it holds nothing. If the caller has `found` the slots, they
    are not looked for again.
    """
    state: dict[str, dict[str, Any]] = {}
    groups, stepper = [], zero.stepper_of(optimizer)
    for group, slots in zip(settings_of(optimizer), found or _slots(model, optimizer)):
        groups.append({**group, "params": [name for slot in slots for name in slot.parts]})
        for slot in slots:
            own = stepper.state.get(slot.param)
            if own:
                for name in slot.parts:
                    state[name] = slot.entries(name, own, stepper)
    return {"state": state, "param_groups": groups}


def optimizer_leaves(model: nn.Module, optimizer: Optimizer, prefix: str = "") -> dict[str, Any]:
    """What to publish of an optimizer, by flat keys. `is_leaf` tells leaves from plain values."""
    return flatten(optimizer_tree(model, optimizer) | zero.share_of(optimizer), prefix)


class Restoration:
    """Puts saved state into an optimizer, which may be fresh, or wrapped unlike the saved one.

    The caller compares `leaves` with what was saved, fills them, and calls `finish`. The optimizer
    is unchanged until the leaves are filled. State that was not saved is dropped, as
    `load_state_dict` drops it.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        saved: Mapping[str, Any],
        kept: Collection[str] = (),
        nest: Callable[[str, dict[str, Any]], dict[str, Any]] = lambda _, flat: flat,
    ) -> None:
        """Find or allocate a leaf for each saved tensor.

        `saved` has flat keys, with a `SavedShape` for each tensor, and each plain value as it is.
        Its groups are numbered as the optimizer's own. The parameters named in `kept` keep their
        state. `nest` rebuilds one parameter's nested state from its dotted keys.
        """
        self._optimizer, self._stepper, self._nest = optimizer, zero.stepper_of(optimizer), nest
        self.leaves: dict[str, Leaf] = {}
        # The keys of the saved state that other ranks take in place of this one.
        self.elsewhere: list[str] = []
        # What else `finish` has to do, for a low-bit optimizer or for flat state.
        self._last_steps: list[Callable[[], object]] = []
        self._state: dict[torch.Tensor, dict[str, Any]] = {}
        self._groups: list[dict[str, Any]] = []
        groups = _slots(model, optimizer)
        state = by_owner(saved, "state.", {n for g in groups for s in g for n in s.parts})
        numbers = list(map(str, range(len(groups))))
        saved_groups = by_owner(saved, "param_groups.", set(numbers))
        # What was saved for each group.
        self.settings = [saved_groups.get(number, {}) for number in numbers]
        stepped = {id(param) for group in self._stepper.param_groups for param in group["params"]}
        for number, (group, slots) in enumerate(zip(settings_of(optimizer), groups)):
            self._groups.append(dict(self._group(number, group)))
            for slot in slots:
                if all(name in kept for name in slot.parts):
                    if slot.param in self._stepper.state:
                        self._state[slot.param] = self._stepper.state[slot.param]
                elif id(slot.param) not in stepped:
                    self.elsewhere += (
                        f"state.{name}.{key}" for name in slot.parts for key in state.get(name, ())
                    )
                elif not slot.is_absent():
                    self._add(slot, state, group | self._groups[-1], kept)

    def finish(self) -> None:
        self._stepper.state.clear()
        self._stepper.state.update(self._state)
        for step in self._last_steps:
            step()
        for group, values in zip(self._optimizer.param_groups, self._groups):
            places = places_in(group)
            for name, value in values.items():
                container, key = places.get(name, (group, name))
                container[key] = value

    def _group(self, number: int, group: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        """The values to put into one group. A tensor that the group has is filled in place."""
        own = flatten({key: value for key, value in group.items() if key not in _MEMBERS})
        for key, value in self.settings[number].items():
            if key in _MEMBERS:
                continue
            if isinstance(value, SavedShape):
                tensor = own.get(key)
                value = tensor if is_leaf(tensor) else torch.zeros(value.shape, dtype=value.dtype)
                self.leaves[f"param_groups.{number}.{key}"] = value
                if value is tensor:
                    continue
            elif isinstance(own.get(key), torch.Tensor) and low_bit.is_low_bit(self._stepper):
                # These optimizers refuse a learning rate that is not a tensor.
                self._last_steps.append(partial(own[key].fill_, value))
                continue
            yield key, value

    def _add(
        self,
        slot: _Slot,
        state: Mapping[str, Mapping[str, Any]],
        group: Mapping[str, Any],
        kept: Collection[str],
    ) -> None:
        own, made = self._stepper.state.get(slot.param, {}), dict[str, Any]()
        for name, part in slot.parts.items():
            saved = dict(state.get(name, {}))
            for key, parts in low_bit.take_moments(self._stepper, name, saved, part).items():
                made[key], leaves = low_bit.blank(self._stepper, slot.param, name, key, parts, own)
                self._last_steps.append(partial(low_bit.note_loaded, made[key], key, parts))
                self.leaves |= {f"state.{name}.{at}": leaf for at, leaf in leaves.items()}
                self.elsewhere += (f"state.{name}.{at}" for at in parts if at not in leaves)
            for key, value in saved.items():
                if not isinstance(value, SavedShape):
                    made[key] = value
                    continue
                if key not in made:
                    held = isinstance(own.get(key), torch.Tensor)
                    made[key] = own[key] if held else slot.blank(name, key, value, group)
                self.leaves[f"state.{name}.{key}"] = slot.leaf(name, key, made[key])
        if any(part and part.at is not None for part in slot.parts.values()):
            for key, value in made.items():
                if type(value) in PLAIN and value.ndim:
                    names = [name for name in slot.parts if key in state.get(name, ())]
                    names += (name for name in kept if value is own.get(key))
                    self._last_steps.append(partial(slot.clear_gaps, value, names))
        if made:
            self._state[slot.param] = self._nest(name, made) if "." in "".join(made) else made


def by_owner(saved: Mapping[str, Any], prefix: str, owners: set[str]) -> dict[str, dict[str, Any]]:
    """The entries `<prefix><owner>.<key>`, by owner and key. Owners and keys may hold dots."""
    found: dict[str, dict[str, Any]] = {}
    for path, value in saved.items():
        owner = path.removeprefix(prefix) if path.startswith(prefix) else ""
        while owner and owner not in owners:
            owner = owner.rpartition(".")[0]
        if owner:
            found.setdefault(owner, {})[path[len(prefix) + len(owner) + 1 :]] = value
    return found
