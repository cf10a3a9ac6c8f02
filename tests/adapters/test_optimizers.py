"""An optimizer's state has the keys and values of an unsharded one, under every wrapper."""

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from spaces import LayoutError
from spaces.adapters.leaves import flatten, is_leaf, localize
from spaces.adapters.modules import module_leaves
from spaces.adapters.optimizers import Restoration, SavedShape, optimizer_leaves, slots_in
from tests.adapters.models import WRAPPERS, Net, adam, train, twins


def parts(leaves, wholes):
    """Each box that this rank holds, beside the same box of the whole tensor."""
    for name, leaf in leaves.items():
        if is_leaf(leaf):
            local = localize(leaf, name)
            assert local.shape == wholes[name].shape
            for (offset, length), held in local.boxes:
                inside = tuple(slice(a, a + n) for a, n in zip(offset, length))
                yield name, held.detach(), wholes[name].detach()[inside]


def describe(leaves):
    return {k: SavedShape(tuple(v.shape), v.dtype) if is_leaf(v) else v for k, v in leaves.items()}


def restore(model, optimizer, saved):
    restoration = Restoration(model, optimizer, describe(saved))
    for _, held, wanted in parts(restoration.leaves, saved):
        held.copy_(wanted)
    restoration.finish()


def test_the_keys_are_those_of_torch():
    model = Net()
    train(model, optimizer := adam(model))
    ours = optimizer_leaves(model, optimizer)
    theirs = flatten(get_optimizer_state_dict(model, optimizer))
    assert ours.keys() == theirs.keys()
    assert ours["state.embed.weight.exp_avg"] is optimizer.state[model.head.weight]["exp_avg"]
    assert ours["param_groups.0.betas"] == (0.9, 0.999)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_state_is_that_of_an_unsharded_optimizer(group, wrapper):
    def scenario(me):
        plain, model = twins(wrapper)
        train(plain, reference := adam(plain), 2)
        optimizer = adam(model)
        assert not any(key.startswith("state.") for key in optimizer_leaves(model, optimizer))
        train(model, optimizer, 2)
        expected, found = optimizer_leaves(plain, reference), optimizer_leaves(model, optimizer)
        assert sorted(found["param_groups.0.params"]) == sorted(expected["param_groups.0.params"])
        held = dict.fromkeys(expected, 0)
        for name, part, wanted in parts(found, expected):
            torch.testing.assert_close(part, wanted)
            held[name] += part.numel()
        return {name: n / expected[name].numel() for name, n in held.items() if "state" in name}

    shares = group(4).run(scenario)
    assert all(sum(share[name] for share in shares) > 0.999 for name in shares[0])


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_fresh_optimizer_resumes_with_no_fake_step(group, wrapper):
    def scenario(me):
        plain, model = twins(wrapper)
        train(plain, reference := adam(plain), 2)
        reference.param_groups[0]["lr"] = 0.02
        optimizer, steps = adam(model), []
        optimizer.register_step_pre_hook(lambda *_: steps.append(1))
        for _, held, wanted in parts(module_leaves(model), plain.state_dict()):
            held.copy_(wanted)
        restore(model, optimizer, optimizer_leaves(plain, reference))
        assert not steps
        train(plain, reference, 2)
        train(model, optimizer, 2)
        for _, held, wanted in parts(module_leaves(model), plain.state_dict()):
            torch.testing.assert_close(held, wanted)

    group(4).run(scenario)


@pytest.mark.parametrize(
    "make",
    [
        lambda params: torch.optim.SGD(params, lr=0.1, momentum=0.9),
        lambda params: torch.optim.Adam(params, lr=torch.tensor(0.1), amsgrad=True, fused=True),
        torch.optim.NAdam,
        torch.optim.Adagrad,
        torch.optim.Adafactor,
    ],
)
def test_other_optimizers_resume_exactly(make):
    first, second = Net(), Net(seed=1)
    train(first, old := make(first.parameters()), 2)
    second.load_state_dict(first.state_dict())
    restore(second, new := make(second.parameters()), optimizer_leaves(first, old))
    train(first, old)
    train(second, new)
    assert all(map(torch.equal, first.parameters(), second.parameters()))


def test_an_optimizer_is_unchanged_until_the_restoration_finishes():
    model = Net()
    train(model, old := adam(model))
    Restoration(model, new := adam(model), describe(optimizer_leaves(model, old)))
    assert not new.state
    restore(model, old, optimizer_leaves(model, new))
    assert not old.state


def test_an_optimizer_of_another_model_is_refused():
    model, optimizer = Net(), adam(Net())
    assert slots_in(model, adam(model.blocks)) and slots_in(model, optimizer) is None
    with pytest.raises(LayoutError, match="not in the Net"):
        optimizer_leaves(model, optimizer)
