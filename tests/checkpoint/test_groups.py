"""Saved parameter groups keep their meaning, for the optimizer and for its scheduler."""

from functools import partial
from itertools import permutations

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import spaces

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

RATES = {"a": 0.1, "b": 0.5, "c": 0.5, "": 0.9}
DECAYS = {"a": 0.9, "b": 0.5, "c": 0.7, "": 0.3}


def by_lambda(optimizer, names):
    return lr_scheduler.LambdaLR(optimizer, [lambda step, n=n: DECAYS[n] ** step for n in names])


def in_sequence(optimizer, names):
    parts = [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 9)]
    return lr_scheduler.SequentialLR(optimizer, parts, [4])


def cyclic(optimizer, names):
    low, high = [RATES[n] for n in names], [1 + DECAYS[n] for n in names]
    return lr_scheduler.CyclicLR(optimizer, low, high, 4)


def build(names, schedule=by_lambda, layers="abc"):
    """The name "" stands for an empty group."""
    model = nn.ModuleDict({name: nn.Linear(1, 1) for name in layers})
    groups = [{"params": model[n].parameters() if n else [], "lr": RATES[n]} for n in names]
    optimizer = optim.SGD(groups, momentum=0.9)
    return {"model": model, "optim": optimizer, "schedule": schedule(optimizer, names)}


def rates(state, names, steps):
    """Each group's rates in the next steps."""
    found = []
    for _ in range(steps):
        state["optim"].step()
        state["schedule"].step()
        found.append([group["lr"] for group in state["optim"].param_groups])
    return dict(zip(names, zip(*found)))


@pytest.mark.parametrize("schedule", [by_lambda, in_sequence, cyclic])
@pytest.mark.parametrize(
    ("before", "after"),
    [("abc", "cab"), (["a", "", "b"], "ab"), (["", "a", "b"], ["b", "a", ""]), ("abc", "ca")],
)
def test_each_group_goes_on_at_its_own_rates(tmp_path, schedule, before, after):
    rates(old := build(before, schedule), before, 2)
    spaces.save(old, tmp_path)
    spaces.load(new := build(after, schedule), tmp_path)
    expected = rates(old, before, 4)
    assert rates(new, after, 4) == {name: expected[name] for name in after}


def test_a_new_empty_group_takes_no_other_groups_settings(tmp_path):
    rates(old := build("ab"), "ab", 2)
    spaces.save(old, tmp_path)
    spaces.load(new := build(names := ["", "a", "b"]), tmp_path)
    assert rates(new, names, 1) == rates(old, "ab", 1) | {"": (0.9 * 0.3**3,)}


def test_stages_that_share_a_key_resume_with_their_schedulers(group, tmp_path):
    def save(me):
        names = ("ab", "ca")[me.rank]
        state = build(names, layers=names)
        state["model"] = nn.ModuleDict({f"{n}{me.rank}": state["model"][n] for n in names})
        rates(state, names, 2)
        state[f"schedule{me.rank}"] = schedule = state.pop("schedule")
        spaces.save(state, tmp_path)
        return rates(state | {"schedule": schedule}, names, 3)

    def resume(me):
        names = ("ba", "ca")[me.rank]
        state = build(names, layers=names)
        state["model"] = nn.ModuleDict({f"{n}{me.rank}": state["model"][n] for n in names})
        state[f"schedule{me.rank}"] = schedule = state.pop("schedule")
        spaces.load(state, tmp_path)
        return rates(state | {"schedule": schedule}, names, 3)

    assert group(2).run(save) == group(2).run(resume)


def test_a_scheduler_with_lists_of_its_own_needs_the_same_order(tmp_path):
    def with_floors(optimizer, names):
        scheduler = by_lambda(optimizer, names)
        scheduler.floors = [DECAYS[name] for name in names]
        return scheduler

    spaces.save(build("ab", with_floors), tmp_path)
    spaces.load(build("ab", with_floors), tmp_path)
    with pytest.raises(spaces.LayoutError, match="'floors' was saved for other parameter groups"):
        spaces.load(build("ba", with_floors), tmp_path)


def test_rates_that_are_tensors_need_the_same_order(tmp_path):
    def with_tensors(optimizer, names):
        for group in optimizer.param_groups:
            group["lr"] = torch.tensor(group["lr"])
        return by_lambda(optimizer, names)

    rates(old := build("ab", with_tensors), "ab", 2)
    spaces.save(old, tmp_path)
    spaces.load(new := build("ab", with_tensors), tmp_path)
    assert rates(new, "ab", 1) == rates(old, "ab", 1)
    with pytest.raises(spaces.LayoutError, match="'base_lrs.0' was saved for other parameter"):
        spaces.load(build("ba", with_tensors), tmp_path)


class Lion(optim.Optimizer):
    def __init__(self, params, **more):
        super().__init__(params, {"lr": 0.1, "betas": (0.9, 0.99), "weight_decay": 0.1, **more})


def with_optimizer(make):
    model = nn.Linear(2, 2, bias=False)
    return {"model": model, "optim": make(model.parameters())}


def test_no_optimizer_takes_the_state_of_another_algorithm(tmp_path):
    classes = [optim.SGD, optim.Adam, optim.AdamW, optim.RAdam, optim.Adamax, optim.RMSprop, Lion]
    for cls in classes:
        spaces.save(with_optimizer(cls), tmp_path / cls.__name__)
        spaces.load(with_optimizer(cls), tmp_path / cls.__name__)
    for saved, own in permutations(classes, 2):
        with pytest.raises(spaces.SpacesError, match="another meaning|param_groups.0.(eps|alpha)"):
            spaces.load(with_optimizer(own), tmp_path / saved.__name__)
    with pytest.raises(spaces.LayoutError, match="saved by Adam, and this AdamW"):
        spaces.load(with_optimizer(optim.AdamW), tmp_path / "Adam", allow_missing=True)


def test_the_same_algorithm_loads_from_an_older_version_or_another_class(tmp_path):
    old = with_optimizer(partial(optim.AdamW, lr=0.25))
    spaces.save(old, tmp_path / "new")
    for name in ("decoupled_weight_decay", "maximize", "fused"):
        del old["optim"].param_groups[0][name]
    spaces.save(old, tmp_path / "old")
    decoupled = partial(optim.Adam, decoupled_weight_decay=True)
    for name, make in [("old", optim.AdamW), ("new", decoupled), ("new", partial(Lion, eps=1.0))]:
        spaces.load(state := with_optimizer(make), tmp_path / name)
        assert state["optim"].param_groups[0]["lr"] == 0.25


def test_a_setting_that_is_in_use_and_was_not_saved_is_missing(tmp_path):
    spaces.save(with_optimizer(Lion), tmp_path)
    state = with_optimizer(partial(Lion, clip=2.0))
    with pytest.raises(spaces.TensorNotFoundError, match="'optim.param_groups.0.clip'"):
        spaces.load(state, tmp_path)
    assert spaces.load(state, tmp_path, allow_missing=True).missing == ["optim.param_groups.0.clip"]
