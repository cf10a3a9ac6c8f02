"""The shape of a state: its keys, its values, and what ranks may disagree on."""

import collections
import io
import random
import threading
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import spaces
from spaces_core.dtypes import ITEMSIZE, VALUE
from tests.checkpoint.stock import data_bytes, stock_load
from tests.data import arange, same_bits


def test_odd_keys_and_values_round_trip(tmp_path):
    def state(n):
        return {
            "größe/重み": arange(2) + n,
            "a.b": n,
            "a": {"c": [n, (n, "x")], "": None if n else 0},
            3: {1: arange(1) + n, 2.5: str(n)},
            "list": [arange(2) + n, {"in": n}, [arange(1) + n], n],
            "tuple": (arange(2) + n, n),
            "counter": collections.Counter({30: n}),
            "huge": 2**80 * n,
            "set": {n},
        }

    spaces.save(state(1), tmp_path)
    filled, grown = state(0), {}
    tensor, inner = filled["list"][0], filled["a"]
    spaces.load(filled, tmp_path)
    spaces.load(grown, tmp_path)
    assert repr(filled) == repr(state(1))
    assert filled["list"][0] is tensor and filled["a"] is inner
    assert repr(grown) == repr(state(1) | {"counter": {30: 1}})
    assert stock_load(tmp_path)["3.2.5"] == "1"


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"a.b": 1, "a": {"b": 2}}, r"state\['a.b'\] and state\['a'\]\['b'\] both have the key"),
        ({1: 1, "1": 2}, r"state\[1\] and state\['1'\]"),
        ({"f": {"lock": threading.Lock()}}, "'f.lock' is a lock that cannot be pickled"),
        ({"sparse": arange(2).to_sparse()}, "'sparse' has layout"),
        ([arange(2)], "The state is a list"),
    ],
)
def test_a_state_that_cannot_be_saved_is_named(tmp_path, state, message):
    for save in (spaces.save, lambda *args: spaces.save_async(*args).result()):
        with pytest.raises(spaces.LayoutError, match=message):
            save(state, tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "options", [{"policy": "x"}, {"format": "x"}, {"space": "x"}, {"path": "hdfs://cluster/x"}]
)
def test_bad_arguments_are_refused(tmp_path, options):
    with pytest.raises(ValueError, match="Choose|Pass|use dcp.save"):
        spaces.save({}, **{"path": tmp_path, **options})


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("wait", [False, True])
def test_every_dtype_and_memory_layout_keeps_its_bits(tmp_path, wait):
    noise = torch.randint(256, (4, 48), dtype=torch.uint8)
    state = {name: noise.view(getattr(torch, name)) for name in ITEMSIZE.keys() - {VALUE, "bool"}}
    state |= {f"{name} strided": tensor[:, ::2] for name, tensor in state.items()}
    expected = {key: tensor.view(torch.uint8) for key, tensor in state.items() if " " not in key}
    views = {
        "bool": noise > 100,
        "conj": torch.tensor([1 + 2j, 3 + 4j]).conj(),
        "neg": torch.tensor([1 + 2j, 3 + 4j]).conj().imag,
        "expanded": arange(3).expand(2, 3),
        "channels last": arange(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "with history": arange(4).requires_grad_() * 2,
    }
    with torch.inference_mode():
        views["inference"] = arange(3, 2).T
        saving = spaces.save_async(state | views, tmp_path) if wait else None
    saving.result() if wait else spaces.save(state | views, tmp_path)
    spaces.load(found := {}, tmp_path)
    for name, bits in expected.items():
        assert torch.equal(found[name].view(torch.uint8), bits)
        wanted = bits.view(4, -1, ITEMSIZE[name])[:, ::2].flatten(1)
        assert torch.equal(found[f"{name} strided"].view(torch.uint8), wanted)
    assert all(same_bits(found[key], tensor) for key, tensor in views.items())
    for key, tensor in stock_load(tmp_path).items():
        assert same_bits(tensor, found[key])


def test_tied_weights_are_written_once_and_load_under_both_names(tmp_path):
    model = nn.Sequential(nn.Linear(256, 256, bias=False), nn.Linear(256, 256, bias=False))
    model[1].weight = weight = model[0].weight
    for save in (spaces.save, lambda *args: spaces.save_async(*args).result()):
        save({"model": model, "turned": weight.detach().T}, tmp_path)
        assert data_bytes(tmp_path) < 2.1 * weight.nbytes
        found = stock_load(tmp_path)
        assert all(torch.equal(found[f"model.{n}.weight"], weight) for n in (0, 1))
        assert torch.equal(found["turned"], weight.T)


class Extra(nn.Linear):
    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def test_extra_state_and_nested_stateful_objects_are_restored(tmp_path):
    def state(n):
        module, scaler = Extra(1, 1), torch.amp.GradScaler("cpu", init_scale=2.0 + n)
        module.extra = {"calls": n, "history": [arange(2)] * n}
        return {"deep": {"models": (nn.Sequential(module), n), "scaler": scaler}}

    spaces.save(saved := state(2), tmp_path)
    spaces.load(found := state(0), tmp_path)
    (model, n), scaler = found["deep"].values()
    assert (n, scaler.get_scale()) == (2, 4.0)
    assert repr(model.state_dict()) == repr(saved["deep"]["models"][0].state_dict())


def test_an_empty_dict_of_a_fresh_object_takes_what_was_saved(tmp_path):
    model = nn.Linear(2, 2)
    used, fresh = (torch.optim.Adam(model.parameters()) for _ in range(2))
    model(arange(2)).sum().backward()
    used.step()
    spaces.save({"optim": used.state_dict(), "nothing": {}}, tmp_path)
    spaces.load(state := {"optim": fresh.state_dict(), "nothing": None}, tmp_path)
    assert repr(state) == repr({"optim": used.state_dict(), "nothing": {}})


class Overriding(nn.Linear):
    def state_dict(self, *, destination, prefix, keep_vars):
        destination[prefix + "scale"] = self.scale
        return super().state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)


class Packing(nn.Linear):
    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "scale"] = self.scale


def hooked(*sizes):
    module = nn.Linear(*sizes)
    module.register_state_dict_post_hook(
        lambda module, state, prefix, _: state.update({prefix + "scale": module.scale})
    )
    return module


@pytest.mark.parametrize("kind", [Overriding, Packing, hooked])
def test_a_module_that_computes_its_state_goes_through_its_own_methods(tmp_path, kind):
    def make(scale):
        module = kind(1, 1)
        module.scale = scale
        module.register_load_state_dict_pre_hook(
            lambda module, state, prefix, *_: setattr(module, "scale", state.pop(prefix + "scale"))
        )
        return nn.Sequential(module)

    spaces.save(saved := make(2.0), tmp_path)
    spaces.load(found := make(0.0), tmp_path)
    assert found[0].scale == 2.0 and torch.equal(found[0].weight, saved[0].weight)


def test_a_compiled_or_checkpointed_module_has_its_plain_keys(tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = nn.Sequential(checkpoint_wrapper(nn.Linear(1, 1)))
    spaces.save(torch.compile(model, backend="eager"), tmp_path)
    assert list(stock_load(tmp_path)) == ["0.weight", "0.bias"]


def test_views_cannot_be_loaded_into(space, tmp_path):
    space.register("x", arange(2))
    spaces.save(state := {"x": space.get_tensor("x")}, tmp_path)
    with pytest.raises(spaces.LayoutError, match="'x' is a RemoteTensor"):
        spaces.load(state, tmp_path)


def stage(name, rank, seed=0):
    torch.manual_seed(seed + rank)
    model = nn.ModuleDict({name: nn.Linear(4, 4)})
    return {"model": model, "optim": torch.optim.SGD(model.parameters(), lr=seed + rank + 1)}


def test_pipeline_stages_survive_or_the_colliding_key_is_named(ranks, tmp_path):
    def run(me):
        own, same = stage(f"layer{me.rank}", me.rank), stage("layer", me.rank)
        with pytest.raises(spaces.LayoutError, match="'optim.param_groups.0.lr' is the value 1 "):
            spaces.save(same, tmp_path)
        with pytest.raises(spaces.LayoutError, match=r"'model.layer.weight' \(ranks 0 and 1\)"):
            spaces.save({"model": same["model"]}, tmp_path)
        spaces.save({"model": own["model"], f"optim{me.rank}": own["optim"]}, tmp_path)
        new = stage(f"layer{me.rank}", me.rank, seed=10)
        spaces.load({"model": new["model"], f"optim{me.rank}": new["optim"]}, tmp_path)
        assert repr(new["model"].state_dict()) == repr(own["model"].state_dict())
        return new["optim"].param_groups[0]["lr"]

    assert ranks.run(run) == [1, 2, 3, 4]


def test_state_of_each_rank_goes_under_a_key_of_its_own(ranks, tmp_path):
    def run(me):
        def capture():
            rng = {"torch": torch.get_rng_state(), "python": random.getstate()}
            return {"rng": {me.rank: rng | {"numpy": np.random.get_state()}}}

        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(me.rank)
        spaces.save(capture(), tmp_path)
        drawn = torch.rand(()).item(), random.random(), np.random.rand()
        spaces.load(state := capture(), tmp_path)
        own = state["rng"][me.rank]
        torch.set_rng_state(own["torch"])
        random.setstate(own["python"])
        np.random.set_state(own["numpy"])
        assert drawn == (torch.rand(()).item(), random.random(), np.random.rand())
        return drawn

    assert len(set(ranks.run(run))) == 4


def test_replicas_that_are_equal_or_close_pass_and_others_are_refused(ranks, tmp_path):
    def run(me):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        model(torch.rand(3, 4) * me.rank)
        model[0].weight.data += 1e-5 * me.rank
        word, cycle = "".join(["a", "b"]), []
        cycle.append(cycle)
        equal = {
            "set": set([0, 8, 16, 24][:: 1 - 2 * (me.rank % 2)]),
            "shared": (word, word if me.rank else "".join(["a", "b"])),
            "nested": (arange(6)[me.rank :][:0], arange(2), float("nan")),
            "blob": io.BytesIO(b"x"),
            "cycle": collections.deque([cycle]),
        }
        with pytest.raises(spaces.LayoutError, match=r"for 'position' \(ranks 0 and 1\), and"):
            spaces.save({"model": model, **equal, "position": torch.tensor(me.rank)}, tmp_path)
        spaces.save({"model": model, **equal}, tmp_path)

    ranks.run(run)


def test_experts_under_one_key_are_refused_however_small_their_weights(ranks, tmp_path):
    def run(me):
        torch.manual_seed(me.rank)
        for std in (0.02, 1e-3, 1e-7):
            for draw in (torch.randn, torch.rand):
                with pytest.raises(spaces.LayoutError, match=r"'experts.0' \(ranks 0 and 1\)"):
                    spaces.save({"experts": [nn.Parameter(draw(8, 8) * std)]}, tmp_path)
        noise = torch.randn(8, 8) * 1e-5
        torch.manual_seed(0)
        drifted = {
            "small": torch.randn(8, 8) * 1e-3 + noise,
            "zeros": noise * me.rank,
            "shifted": torch.zeros(8, 8) + 1e-4 * (me.rank + 1),
            "bias": noise.flatten(),
        }
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            spaces.save({key: nn.Parameter(value) for key, value in drifted.items()}, tmp_path)
        return [str(warning.message)[:59] for warning in caught]

    assert ranks.run(run)[0] == []
