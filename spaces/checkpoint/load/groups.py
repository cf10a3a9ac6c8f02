"""Checks that saved parameter groups mean to an optimizer and its schedulers what they meant."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch.optim import Optimizer

from spaces.adapters.deepspeed_optimizer import StandIn
from spaces.adapters.zero import stepper_of
from spaces_core.errors import LayoutError

# These choose among implementations of one algorithm.
_EXECUTION = frozenset({"foreach", "fused", "capturable", "differentiable"})
# This tells Adam from AdamW. Before torch 2.6, neither of them saved it.
_DECOUPLED = "decoupled_weight_decay"
# The settings of Adam and AdamW, whether they are torch's or torchao's.
_ADAM = frozenset({"betas", "amsgrad", _DECOUPLED})
# The lists in which the schedulers of torch and timm keep an item for each group.
_PER_GROUP = frozenset(
    {
        *("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs"),
        *("base_momentums", "max_momentums", "base_values", "warmup_steps"),
    }
)
_NOT_PER_GROUP = frozenset({"_schedulers", "_milestones", "milestones"})


@cache
def _torch_classes() -> dict[frozenset[str], str]:
    """The names of torch's optimizers, by the settings that each has."""
    found: dict[frozenset[str], str] = {}
    for name, cls in vars(torch.optim).items():
        is_optimizer = isinstance(cls, type) and issubclass(cls, Optimizer)
        if is_optimizer and cls not in (Optimizer, torch.optim.AdamW):
            settings = frozenset(inspect.signature(cls).parameters) - {"params"}
            found[settings - _EXECUTION] = name
    return found


def check_algorithm(
    optimizer: Optimizer, group: Mapping[str, Any], saved: Mapping[str, Any]
) -> list[str]:
    """Raise if a group's saved settings are those of another kind of optimizer.

    No form of saved state names its class, but each algorithm has its own set of settings. Returns
    the settings that are on and were not saved. A setting that is off may simply be newer.
    """
    optimizer = stepper_of(optimizer)
    defaults, classes = getattr(optimizer, "defaults", {}), _torch_classes()
    known = frozenset[str]().union(*classes)
    saved_names = {name.partition(".")[0] for name in saved}
    # A dict may be empty, and then leaves no key.
    own = {name for name in defaults if name in group and not isinstance(group[name], Mapping)}
    unsaved = own - saved_names - _EXECUTION - {_DECOUPLED}
    foreign = {name for name in known - group.keys() - {_DECOUPLED} if _is_on(saved.get(name))}
    saved_class = classes.get(known & saved_names)
    own_class = classes.get(known.intersection(group))
    if group.keys() >= _ADAM and saved_names >= _ADAM:
        saved_class, lacks_a_setting = "Adam", bool(foreign) and not own_class
        is_other = lacks_a_setting or bool(saved[_DECOUPLED]) != bool(group[_DECOUPLED])
    elif own_class and saved_class:
        is_other = own_class != saved_class
    elif saved_class and any(_is_on(group[name]) for name in unsaved & known):
        is_other = True
    else:
        # A training loop may have added a setting that torch's own class ignores.
        is_other = bool(foreign) and (bool(unsaved) or not own_class)
    if is_other:
        if saved_class == "Adam" and saved.get(_DECOUPLED):
            saved_class = "AdamW"
        was = saved_class or f"an optimizer with the settings {sorted(foreign)}"
        raise LayoutError(
            f"It was saved by {was}, and this {_name_of(optimizer)} would give that state "
            "another meaning. Build the same optimizer, or leave it out of the state to start "
            "it afresh."
        )
    return sorted(name for name in unsaved if _is_on(group[name]))


def _name_of(optimizer: Optimizer) -> str:
    return type(optimizer.inner if isinstance(optimizer, StandIn) else optimizer).__name__


def _is_on(setting: object) -> bool:
    return setting is not None and not (isinstance(setting, (int, float)) and not setting)


class SchedulerOrder:
    """Puts a scheduler's saved lists into the order that its optimizer's groups have now.

    `numbers` has the saved number of each group, or None for a group that was not saved. `count` is
    how many groups the saved optimizer had, and `settings` are those that each group is given.
    """

    def __init__(
        self, numbers: Sequence[int | None], count: int, settings: Sequence[Mapping[str, Any]]
    ) -> None:
        self._numbers, self._count, self._settings = numbers, count, settings

    def reorder(self, fresh: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the values that change. All keys are the scheduler's own, with no prefix."""
        lists = {key: value for key, value in saved.items() if isinstance(value, list)}
        per_group = {
            key: items for key, items in lists.items() if _name(key) in _PER_GROUP and items
        }
        # A list with tensors or dicts in it has several keys, which are matched by position.
        split = {k: at for k, at in zip(saved, map(_position_in_list, saved)) if at is not None}
        lengths = [*map(len, per_group.values()), *(at + 1 for at in split.values())]
        if not any(lengths):
            return {}
        length = max(lengths)
        order = self._numbers if length == self._count else self._by_rates(per_group, length)
        if list(order) == list(range(length)):
            return {}
        unknown = [
            key
            for key, value in lists.items()
            if key not in per_group and _name(key) not in _NOT_PER_GROUP
            if len(value) == length and any(item != value[0] for item in value)
        ]
        if split or unknown:
            raise _misfit([*split, *unknown][0])
        return {
            key: self._pick(key, fresh.get(key), value, order)
            for key, value in per_group.items()
            if len(value) == length
        }

    def _by_rates(self, lists: Mapping[str, list[Any]], length: int) -> list[int]:
        """Pipeline stages have lists for their own groups alone, which their rates identify."""
        order = []
        for index, settings in enumerate(self._settings):
            places = list(range(length))
            for key, items in lists.items():
                if _name(key) == "base_lrs" and "initial_lr" in settings:
                    places = [at for at in places if items[at] == settings["initial_lr"]]
                    if not places:
                        raise _misfit(key)
            if "_last_lr" in lists and "lr" in settings:
                places = [at for at in places if lists["_last_lr"][at] == settings["lr"]] or places
            order.append(index if index in places else places[0])
        return order

    def _pick(
        self, key: str, fresh: Any, saved: list[Any], order: Sequence[int | None]
    ) -> list[Any]:
        """A group that was not saved keeps what the fresh scheduler has for it."""
        if None in order and not (isinstance(fresh, list) and len(fresh) == len(order)):
            raise _misfit(key)
        return [fresh[index] if at is None else saved[at] for index, at in enumerate(order)]


def _name(key: str) -> str:
    return key.rpartition(".")[2]


def _position_in_list(key: str) -> int | None:
    """The group's number, if the key lies inside a list that has an item for each group."""
    for name, step in pairwise(key.split(".")):
        if name in _PER_GROUP and step.isdecimal():
            return int(step)
    return None


def _misfit(key: str) -> LayoutError:
    return LayoutError(
        f"Its {key!r} was saved for other parameter groups than its optimizer has now. Give the "
        "optimizer the groups that it was saved with, in the same order."
    )
