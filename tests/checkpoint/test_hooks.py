"""A load leaves a module or an optimizer with hooks as its own `load_state_dict` would."""

import pytest
import torch
from torch import nn

import spaces
from tests.checkpoint.test_training import WRAPPERS


class Cached(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.calls = 0
        self.register_load_state_dict_post_hook(Cached.refresh)

    def refresh(self, _):
        self.calls += 1
        self.cache = self.weight.detach() * 2


class Overriding(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.calls = 0

    def _load_from_state_dict(self, state, prefix, *rest):
        self.calls += 1
        self.cache = self.weight.detach() - state[prefix + "weight"]
        super()._load_from_state_dict(state, prefix, *rest)


def editing():
    def hook(module, state, prefix, *_):
        module.calls += 1
        module.cache = state[prefix + "weight"].clone()
        state[prefix + "weight"] = module.cache * 2
        state[prefix + "bias"] = module.bias.detach()

    layer = nn.Linear(4, 4)
    layer.calls = 0
    layer.register_load_state_dict_pre_hook(hook)
    return layer


def build(layer, seed):
    torch.manual_seed(seed)
    return nn.Sequential(layer(), nn.BatchNorm1d(4), nn.Linear(4, 4))


def outcome(model):
    return model[0].calls, model[0].cache, dict(model.state_dict())


@pytest.mark.parametrize("layer", [Cached, Overriding, editing])
@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: torch.compile(m, backend="eager")])
def test_hooks_run_as_under_load_state_dict(tmp_path, layer, wrap):
    spaces.save({"model": (old := build(layer, 0))}, tmp_path)
    (expected := build(layer, 1)).load_state_dict(old.state_dict())
    spaces.load({"model": wrap(model := build(layer, 1))}, tmp_path)
    torch.testing.assert_close(outcome(model), outcome(expected), rtol=0, atol=0)


@pytest.mark.parametrize("layer", [Cached, editing])
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp1", "fsdp1 original", "fsdp2"])
def test_they_run_under_a_wrapper_too(group, tmp_path, layer, wrapper):
    def run(me):
        model = build(layer, 1)
        inner = model[0]
        spaces.load(wrapped := WRAPPERS[wrapper](model, 2), tmp_path / "old")
        spaces.save(wrapped, tmp_path / "new")
        return inner.calls, getattr(inner.cache, "full_tensor", inner.cache.clone)()

    spaces.save(old := build(layer, 0), tmp_path / "old")
    (expected := build(layer, 1)).load_state_dict(old.state_dict())
    for calls, cache in group(2).run(run):
        assert calls == 1 and torch.equal(cache, expected[0].cache)
    spaces.load(found := {}, tmp_path / "new")
    torch.testing.assert_close(found, dict(expected.state_dict()), rtol=0, atol=0)


def test_a_models_own_load_state_dict_is_called(tmp_path):
    class Model(nn.Linear):
        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.total = self.weight.sum().item()

    spaces.save(old := Model(2, 2), tmp_path)
    spaces.load(model := Model(2, 2), tmp_path)
    assert model.total == old.weight.sum().item()


def test_a_hook_that_refuses_fails_the_load(tmp_path):
    spaces.save({"m": (model := nn.Linear(2, 2))}, tmp_path)
    model.register_load_state_dict_pre_hook(lambda *given: given[-1].append("Too old."))
    with pytest.raises(spaces.LayoutError, match=r"(?s)'m' has load hooks.*Too old"):
        spaces.load({"m": model}, tmp_path)


@pytest.mark.parametrize("when", ["pre", "post"])
def test_an_optimizers_hooks_run_too(tmp_path, when):
    model, seen = nn.Linear(2, 2), []
    spaces.save({"model": model, "optim": torch.optim.SGD(model.parameters(), lr=3)}, tmp_path)
    optimizer = torch.optim.SGD(model.parameters())
    register = getattr(optimizer, f"register_load_state_dict_{when}_hook")
    register(lambda own, *state: seen.append((state or [vars(own)])[0]["param_groups"][0]["lr"]))
    spaces.load({"model": model, "optim": optimizer}, tmp_path)
    assert seen == [3]


def test_a_tied_weight_needs_one_key_though_only_one_of_its_modules_has_a_hook(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[1].weight, seen = model[0].weight, []
    model[1].register_load_state_dict_pre_hook(lambda *_: seen.append(True))
    spaces.save({"0.weight": torch.ones(2, 2)}, tmp_path)
    spaces.load(model, tmp_path)
    assert seen and model[1].weight.tolist() == [[1, 1], [1, 1]]
