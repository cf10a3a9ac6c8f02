"""Training that is saved under one wrapper and resumed under another."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import spaces
from tests.checkpoint.stock import metadata, stock_fill, stock_load
from tests.data import same_bits

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def fsdp1(**options):
    def wrap(model, size):
        policy, cpu = ModuleWrapPolicy({nn.Linear}), torch.device("cpu")
        return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=cpu, **options)

    return wrap


def fsdp2(model, mesh):
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


def over_tensor_parallel(model, size):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return fsdp2(model, mesh["data"])


WRAPPERS = {
    "plain": lambda model, size: model,
    "ddp": lambda model, size: nn.parallel.DistributedDataParallel(model),
    "fsdp1": fsdp1(),
    "fsdp1 original": fsdp1(use_orig_params=True),
    "fsdp2": lambda model, size: fsdp2(model, init_device_mesh("cpu", (size,))),
    "hsdp": lambda model, size: fsdp2(
        model, init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    ),
    "fsdp2 over tp": over_tensor_parallel,
}


def build(wrapper="plain", size=1, seed=0):
    torch.manual_seed(seed)
    layers = nn.Sequential(nn.Linear(5, 10), nn.Tanh(), nn.Linear(10, 3)).double()
    model = WRAPPERS[wrapper](layers, size)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1 + seed, betas=(0.8, 0.9 + seed / 20))
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
    return {"optim": optimizer, "model": model, "schedule": schedule, "step": 0}


def train(state, steps):
    """Every rank takes the same batch, so the mean gradient is that of one process."""
    for _ in range(steps):
        generator = torch.Generator().manual_seed(state["step"])
        batch = torch.randn(4, 5, generator=generator, dtype=torch.float64)
        state["optim"].zero_grad()
        state["model"](batch).square().mean().backward()
        state["optim"].step()
        state["schedule"].step()
        state["step"] += 1
    return state


def begin(me, wrapper, path, policy):
    spaces.save(train(build(wrapper, me.world_size), 3), path, policy=policy)


def resume(me, wrapper, path, policy):
    state = build(wrapper, me.world_size, seed=1)
    torch.distributed.barrier()
    spaces.load(state, path)
    spaces.save_async(train(state, 3), path, policy=policy).result()


def assert_equals_unsharded_run(path, steps):
    expected, found = train(build(), steps), build(seed=1)
    spaces.load(found, path)
    assert found["step"] == steps
    assert found["schedule"].state_dict() == expected["schedule"].state_dict()
    ours, theirs = (state["optim"].state_dict() for state in (found, expected))
    assert ours["param_groups"] == theirs["param_groups"]
    close = {"rtol": 1e-9, "atol": 1e-12}
    torch.testing.assert_close(ours["state"], theirs["state"], **close)
    torch.testing.assert_close(found["model"].state_dict(), expected["model"].state_dict(), **close)


def test_fsdp1_on_two_ranks_resumes_as_fsdp2_on_three(lab, tmp_path):
    lab.group(2).run(begin, "fsdp1", tmp_path, "majority")
    lab.group(3).run(resume, "fsdp2", tmp_path, "in_place")
    assert_equals_unsharded_run(tmp_path, 6)


@pytest.mark.parametrize(
    ("first", "second", "policy"),
    [
        ("fsdp1 original", "fsdp2 over tp", "in_place"),
        ("fsdp2 over tp", "fsdp1", "majority"),
        ("hsdp", "ddp", "in_place"),
        ("ddp", "fsdp1 original", "majority"),
    ],
)
def test_training_resumes_under_another_wrapper(ranks, tmp_path, first, second, policy):
    ranks.run(begin, first, tmp_path, policy)
    ranks.run(resume, second, tmp_path, policy)
    assert_equals_unsharded_run(tmp_path, 6)


def test_stock_dcp_and_this_package_resume_each_others_training(tmp_path):
    def as_stock(state):
        model, optim = get_state_dict(state["model"], state["optim"])
        return {**state, "model": model, "optim": optim}

    dcp.save(as_stock(train(build(), 3)), checkpoint_id=tmp_path / "stock")
    spaces.load(state := build(seed=1), tmp_path / "stock")
    spaces.save(train(state, 1), tmp_path / "ours")
    assert metadata(tmp_path / "ours").planner_data == metadata(tmp_path / "stock").planner_data

    state = build(seed=1)
    loaded = stock_fill(as_stock(state), tmp_path / "ours")
    parts = {"model_state_dict": loaded["model"], "optim_state_dict": loaded["optim"]}
    set_state_dict(state["model"], state["optim"], **parts)
    spaces.save(train(state | {"step": loaded["step"]}, 2), tmp_path / "ours")
    assert_equals_unsharded_run(tmp_path / "ours", 6)


@pytest.mark.parametrize("wrapper", ["fsdp1 original", "fsdp2"])
def test_live_views_give_the_same_checkpoint_as_the_objects(ranks, tmp_path, wrapper):
    def run(me):
        state = build(wrapper, 4)
        model, optimizer = state["model"], state["optim"]
        with spaces.Spaces() as space:
            views = {
                "model": space.register_module(model),
                "optim": space.register_optimizer(model, optimizer),
            }
            space.track(optimizer)
            train(state, 2)
            spaces.save({"model": model, "optim": optimizer}, tmp_path / "objects", space)
            spaces.save(views, tmp_path / "views")
            dcp.save(views, checkpoint_id=tmp_path / "dcp", planner=spaces.RemoteTensorPlanner())
            saving = spaces.save_async(views, tmp_path / "async", space)
            train(state, 1)
            saving.result()

    ranks.run(run)
    expected = stock_load(tmp_path / "objects")
    for name in ("views", "dcp", "async"):
        found = stock_load(tmp_path / name)
        assert found.keys() == expected.keys()
        for key, value in expected.items():
            assert same_bits(found[key], value) if torch.is_tensor(value) else found[key] == value


def test_a_load_is_seen_by_a_model_that_has_gathered_its_parameters(ranks, tmp_path):
    expected, batch = train(build(), 1), torch.ones(1, 5, dtype=torch.float64)
    spaces.save(expected, tmp_path)

    def run(me):
        model = fully_shard(build(seed=1)["model"], mesh=init_device_mesh("cpu", (4,)))
        model(batch)
        spaces.load({"model": model}, tmp_path)
        return model(batch).detach()

    assert all(torch.equal(out, expected["model"](batch)) for out in ranks.run(run))


def test_an_optimizer_saved_before_its_first_step_loads_as_fresh(tmp_path):
    spaces.save(build(), tmp_path)
    spaces.load(state := train(build(seed=1), 2), tmp_path)
    spaces.save(train(state, 2), tmp_path)
    assert_equals_unsharded_run(tmp_path, 2)


def test_one_optimizer_may_span_several_modules(tmp_path):
    def parts(state):
        return {"first": state["model"][0], "more": [state["model"][2]], "optim": state["optim"]}

    saved, fresh = train(build(), 2), build(seed=1)
    spaces.save(parts(saved), tmp_path)
    spaces.load(parts(fresh), tmp_path)
    torch.testing.assert_close(
        fresh["optim"].state_dict()["state"], saved["optim"].state_dict()["state"], rtol=0, atol=0
    )
    with pytest.raises(spaces.LayoutError, match="'optim' has parameters that are in no module"):
        spaces.save({"first": saved["model"][0], "optim": saved["optim"]}, tmp_path)


def test_a_load_that_does_not_fit_names_every_key_and_changes_nothing(tmp_path):
    spaces.save(train(build(), 1) | {"a": torch.ones(2), "b": torch.ones(2), "c": 1}, tmp_path)
    for extra, kind, words in [
        ({"new": torch.ones(1), "other": 0}, spaces.TensorNotFoundError, ["'new', 'other'"]),
        ({"a": torch.ones(3)}, spaces.LayoutError, ["'a' has shape [3], but its source has [2]"]),
        (
            {"b": torch.ones(2).half()},
            TypeError,
            ["'b' is torch.float16, but its source is float32"],
        ),
        ({"c": torch.ones(())}, spaces.LayoutError, ["'c' is a tensor, but its source is a plain"]),
        ({"a": torch.ones(1).expand(2)}, spaces.LayoutError, ["'a'", "share memory"]),
        ({"a": torch.ones(2, device="meta")}, spaces.LayoutError, ["'a'", "meta"]),
        (
            {"new": 0, "a": torch.ones(3), "b": torch.ones(2).half()},
            KeyError,
            ["'new'", "'a'", "'b'"],
        ),
    ]:
        state, before = build(seed=1) | extra, build(seed=1)
        with pytest.raises(kind) as caught:
            spaces.load(state, tmp_path)
        assert all(word in str(caught.value) for word in words), caught.value
        assert state["step"] == 0 and state["optim"].state_dict() == before["optim"].state_dict()
        assert state["schedule"].state_dict() == before["schedule"].state_dict()
        assert torch.equal(state["model"][0].weight, before["model"][0].weight)
    state = build()
    with pytest.raises(spaces.TensorNotFoundError, match="'adam.param_groups'"):
        spaces.load({"model": state["model"], "adam": state["optim"]}, tmp_path)
