"""`load`'s options and report, `save`'s dtype, and a running space as the source."""

import threading

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import spaces
from tests.checkpoint.stock import stock_load
from tests.data import arange


def trained(*names, dtype=torch.float32):
    model = nn.ModuleDict({name: nn.Linear(3, 3, dtype=dtype) for name in names})
    optimizer = torch.optim.Adam(model.parameters(), lr=0.5)
    sum(param.square().sum() for param in model.parameters()).backward()
    optimizer.step()
    return {"model": model, "optim": optimizer}


def fresh(*names, dtype=torch.float32):
    model = nn.ModuleDict({name: nn.Linear(3, 3, dtype=dtype) for name in names})
    return {"model": model, "optim": torch.optim.Adam(model.parameters())}


def moment(state, name):
    return state["optim"].state[state["model"][name].weight]["exp_avg"]


def test_the_reports_say_what_was_done(tmp_path):
    saved = spaces.save({"model": trained("a", "b")["model"], "step": 1}, tmp_path)
    assert saved.bytes == 96 and saved.seconds > 0
    report = spaces.load({"model": fresh("a")["model"]}, tmp_path, strict=False)
    assert (report.unused, report.missing) == (["model.b.weight", "model.b.bias", "step"], [])
    assert report.bytes_read >= 48 and report.seconds > 0


def test_a_prefix_takes_a_part_as_the_whole(tmp_path):
    spaces.save({"run": (old := trained("a")) | {"sizes": {1: [arange(2)]}}, "other": 1}, tmp_path)
    report = spaces.load(new := fresh("a") | {"sizes": {}}, tmp_path, prefix="run.")
    assert torch.equal(moment(new, "a"), moment(old, "a")) and not report.unused
    assert repr(new["sizes"]) == repr({1: [arange(2)]})
    with pytest.raises(
        spaces.TensorNotFoundError, match="other keys, such as 'run.model.a.weight'"
    ):
        spaces.load(new["model"], tmp_path)


def test_a_mapping_renames_and_skips_and_the_optimizer_follows(tmp_path):
    spaces.save(old := trained("a", "b"), tmp_path)
    bias = (new := fresh("b", "c"))["model"]["c"].bias.clone()
    swap = {"model.b.weight": "model.a.weight", "model.b.bias": "model.a.bias"}
    swap |= {"model.c.weight": "model.b.weight", "model.c.bias": "model.b.bias"}
    assert not spaces.load(new, tmp_path, mapping=swap).unused
    for ours, theirs in ("ba", "cb"):
        assert torch.equal(new["model"][ours].weight, old["model"][theirs].weight)
        assert torch.equal(moment(new, ours), moment(old, theirs))
    new["model"]["c"].bias.data = bias.clone()
    weights = lambda key: swap[f"model.{key}"] if key.endswith("weight") else None  # noqa: E731
    with pytest.warns(UserWarning, match="also holds 'model.a.bias'"):
        spaces.load(new["model"], tmp_path, mapping=weights)
    assert torch.equal(new["model"]["c"].bias, bias)


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ({"y": "x"}, "names 'y'"),
        ({"x": 3}, "Give a saved key"),
        (3, "dict or a"),
        ({"x": "z"}, "'x'"),
    ],
)
def test_a_bad_mapping_is_named(tmp_path, mapping, message):
    spaces.save({"x": arange(2)}, tmp_path)
    with pytest.raises(spaces.SpacesError, match=message):
        spaces.load({"x": torch.zeros(2)}, tmp_path, mapping=mapping)


def test_what_is_missing_may_stay_as_it_is(tmp_path):
    spaces.save(old := trained("a"), tmp_path)
    head = (new := fresh("a", "head") | {"step": 5})["model"]["head"].weight.clone()
    report = spaces.load(new, tmp_path, allow_missing=True)
    ends = ("head.weight", "head.bias")
    assert report.missing == [
        *(f"model.{e}" for e in ends),
        "step",
        *(f"optim.state.{e}" for e in ends),
    ]
    assert torch.equal(new["model"]["head"].weight, head) and new["step"] == 5
    assert torch.equal(moment(new, "a"), moment(old, "a"))
    assert new["optim"].param_groups[0]["lr"] == 0.5


def test_a_cast_model_trains_on_with_its_optimizer(tmp_path):
    spaces.save(old := trained("a"), tmp_path)
    with pytest.raises(spaces.DtypeError, match="`cast`"):
        spaces.load(new := fresh("a", dtype=torch.bfloat16), tmp_path)
    spaces.load(new, tmp_path, cast=True)
    assert torch.equal(moment(new, "a"), moment(old, "a").bfloat16())
    new["model"]["a"].weight.sum().backward()
    new["optim"].step()
    assert new["optim"].state[new["model"]["a"].weight]["step"].dtype == torch.float32


@pytest.mark.parametrize("policy", ["majority", "in_place"])
@pytest.mark.parametrize("wait", [False, True])
def test_a_dtype_converts_floats_but_not_the_optimizers(group, tmp_path, policy, wait):
    def run(me):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Shard, distribute_tensor

        torch.manual_seed(0)
        x = distribute_tensor(arange(5, 3) / 7, init_device_mesh("cpu", (2,)), [Shard(0)])
        state = trained("a") | {"x": x, "count": torch.tensor(1001)}
        save = spaces.save if wait else lambda *a, **k: spaces.save_async(*a, **k).result()
        save(state, tmp_path, policy=policy, dtype=torch.bfloat16)

    group(2).run(run)
    found = stock_load(tmp_path)
    assert found["x"].dtype == torch.bfloat16 and torch.equal(
        found["x"], (arange(5, 3) / 7).bfloat16()
    )
    assert (found["count"], found["optim.state.a.bias.exp_avg"].dtype) == (1001, torch.float32)


def test_a_file_needs_only_one_of_two_tied_keys(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    save_file({"1.weight": arange(2, 2)}, tmp_path / "weights.safetensors")
    assert not spaces.load(model, tmp_path / "weights.safetensors").missing
    assert torch.equal(model[0].weight, arange(2, 2))


def test_a_running_space_gives_one_version_of_a_model_and_a_fresh_optimizer(lab):
    def start(me):
        state = fresh("a", "b")
        me.space.register_module(state["model"], "model.")
        me.space.register_optimizer(state["model"], state["optim"])
        me.space.track(state["optim"])
        stepped = threading.Event()

        def train():
            for step in range(1, 10**6):
                with me.space.update(step):
                    sum(param.sum() for param in state["model"].parameters()).backward()
                    state["optim"].param_groups[0]["lr"] = float(step)
                    state["optim"].step()
                    state["model"]["b"].bias.data.fill_(step)
                stepped.set()

        threading.Thread(target=train, daemon=True).start()
        stepped.wait(30)
        return me.space.address, me.space.token

    reader = lab.keep(spaces.connect(*lab.job(1).run(start)[0]))
    for _ in range(5):
        report = spaces.load(new := fresh("a", "b"), reader)
        step = new["optim"].state[new["model"]["a"].weight]["step"].item()
        assert step == new["optim"].param_groups[0]["lr"] == new["model"]["b"].bias[0] > 0
        assert not report.unused and report.bytes_read >= 3 * 96
    spaces.load(
        model := fresh("a", "b", dtype=torch.float64)["model"], reader, prefix="model.", cast=True
    )
    assert model["b"].bias[0] >= step


def test_an_optimizer_follows_a_source_that_is_used_twice_or_not_at_all(tmp_path):
    spaces.save(old := trained("a", "b"), tmp_path)
    own = moment(new := trained("a", "b", "c"), "b").clone()
    mapping = {f"model.c.{end}": f"model.a.{end}" for end in ("weight", "bias")}
    spaces.load(new, tmp_path, mapping=mapping | {"model.b.weight": None})
    assert all(torch.equal(moment(new, name), moment(old, "a")) for name in "ac")
    assert torch.equal(moment(new, "b"), own)


def test_a_prefix_that_matches_nothing_is_an_error(tmp_path):
    spaces.save({"model": {"w": arange(2)}}, tmp_path)
    with pytest.raises(spaces.TensorNotFoundError, match="nothing under the prefix 'modle.'"):
        spaces.load({}, tmp_path, prefix="modle.")
