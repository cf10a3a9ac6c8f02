"""State that other libraries make, and checkpoints that stock DCP writes in its other ways."""

import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict
from torch.testing._internal.two_tensor import TwoTensor

import spaces
from tests.checkpoint.stock import stock_load
from tests.checkpoint.test_options import fresh, moment, trained
from tests.data import arange

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def test_accelerates_optimizer_is_the_one_inside_it(lab, tmp_path):
    def run(me):
        from accelerate import Accelerator

        def prepared():
            return dict(
                zip(("model", "optim"), Accelerator(cpu=True).prepare(*fresh("a").values()))
            )

        state = prepared()
        with spaces.Spaces() as space:
            space.track(state["optim"])
            views = space.register_optimizer(*state.values())
            state["model"]["a"].weight.square().sum().backward()
            state["optim"].step()
            assert space.version == 1
            assert torch.equal(
                views["state"]["a.weight"]["exp_avg"].local_copy(), moment(state, "a")
            )
        spaces.save(state, tmp_path / "named")
        assert "optim.state.a.weight.exp_avg" in stock_load(tmp_path / "named")
        spaces.save(state | {"optim": state["optim"].state_dict()}, tmp_path / "numbered")
        for name in ("named", "numbered"):
            spaces.load(new := prepared(), tmp_path / name)
            assert torch.equal(moment(new, "a"), moment(state, "a"))
        # With no model beside it, it still has a state dict.
        spaces.save({"optim": state["optim"]}, tmp_path / "alone")
        spaces.load({"optim": (new := prepared())["optim"]}, tmp_path / "alone")
        return torch.equal(moment(new, "a"), moment(state, "a"))

    assert lab.process().run(run)


def test_a_wrapper_with_state_of_its_own_keeps_it(tmp_path):
    class Counting:
        def __init__(self, inner, count):
            self.inner, self.count = inner, count
            self.state, self.param_groups = inner.state, inner.param_groups

        def state_dict(self):
            (state := self.inner.state_dict())["param_groups"][0]["count"] = self.count
            return state

        def load_state_dict(self, state):
            self.count = state["param_groups"][0]["count"]

    spaces.save((old := trained("a")) | {"optim": Counting(old["optim"], 4)}, tmp_path)
    spaces.load(state := (new := fresh("a")) | {"optim": Counting(new["optim"], 0)}, tmp_path)
    assert state["optim"].count == 4


@pytest.mark.slow
def test_torchaos_float8_under_fsdp2_is_saved_loaded_and_synced(lab, tmp_path):
    def run(me):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torchao import float8

        def build(seed):
            torch.manual_seed(seed)
            model = nn.Sequential(nn.Linear(32, 32, bias=False))
            config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
            model = float8.convert_to_float8_training(model, config=config)
            return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))

        def values(model):
            return model[0].weight.to_local()._tensor

        spaces.save(model := build(0), tmp_path / "ours")
        dcp.save(model.state_dict(), checkpoint_id=tmp_path / "stock")
        float8.precompute_float8_dynamic_scale_for_fsdp(model)
        for name in ("ours", "stock"):
            spaces.load(new := build(1), tmp_path / name)
            assert torch.equal(values(new), values(model))
        with spaces.Spaces() as space:
            space.register_module(model)
            space.pull(new := build(2))
            assert torch.equal(values(new), values(model))
            return space.get_tensor("0.weight").local_copy()

    torch.manual_seed(0)
    expected = nn.Linear(32, 32, bias=False).weight
    assert torch.equal(lab.group(2).run(run)[0], expected)
    assert torch.equal(stock_load(tmp_path / "ours")["0.weight"], expected)


class Scaled(torch.Tensor):
    """Its values are not those of the tensor inside it."""

    def __new__(cls, inner, scale):
        made = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        made.inner, made.scale = inner, scale
        return made

    def __tensor_flatten__(self):
        return ["inner"], self.scale

    @staticmethod
    def __tensor_unflatten__(tensors, scale, *_):
        return Scaled(tensors["inner"], scale)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return func(*(a.inner * a.scale if isinstance(a, cls) else a for a in args), **kwargs or {})


def test_a_subclass_is_saved_as_the_tensors_inside_it(space, tmp_path):
    spaces.save({"two": TwoTensor(arange(2), -arange(2)), "one": Scaled(arange(2), 3)}, tmp_path)
    state = {"two": TwoTensor(torch.ones(2), torch.ones(2)), "one": Scaled(torch.ones(2), 3)}
    spaces.load(state, tmp_path)
    assert torch.equal(state["two"].b, -arange(2)) and torch.equal(state["one"], 3 * arange(2))
    with pytest.raises(spaces.LayoutError, match="'one' was saved with the settings 3, but has 4"):
        spaces.load({"one": Scaled(torch.ones(2), 4)}, tmp_path)
    with pytest.raises(spaces.LayoutError, match="no memory"):
        space.register("one", state["one"])


class Recipe(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.blob = torch.full((size,), size, dtype=torch.uint8)
        self.register_buffer("seen", arange(size) if size > 5 else torch.empty(0))

    def get_extra_state(self):
        return self.blob

    def set_extra_state(self, blob):
        self.blob = blob


@pytest.mark.parametrize("size", [0, 5])
def test_state_whose_size_only_the_checkpoint_knows(tmp_path, size):
    spaces.save({"model": Recipe(37), "history": arange(4)}, tmp_path)
    spaces.load(state := {"model": Recipe(size), "history": torch.empty(0)}, tmp_path)
    assert state["model"].blob.tolist() == [37] * 37
    assert torch.equal(state["model"].seen, arange(37)) and torch.equal(state["history"], arange(4))


class Overriding(nn.Linear):
    def state_dict(self, *args, **options):
        return super().state_dict(*args, **options)


def test_wrappers_leave_no_trace_in_computed_keys_and_old_keys_load(group, tmp_path):
    def run(me):
        def build(seed):
            torch.manual_seed(seed)
            model = nn.ModuleDict({"module": Overriding(2, 2)})
            return model, nn.parallel.DistributedDataParallel(torch.compile(model, backend="eager"))

        model, wrapped = build(0)
        spaces.save({"model": wrapped}, tmp_path / "new")
        spaces.save({"model": wrapped.state_dict()}, tmp_path / "old")
        for name in ("new", "old"):
            for which in (0, 1):
                assert not spaces.load({"model": (pair := build(1))[which]}, tmp_path / name).unused
                assert torch.equal(pair[0]["module"].weight, model["module"].weight)

    group(2).run(run)
    assert list(stock_load(tmp_path / "new")) == ["model.module.weight", "model.module.bias"]
    assert "model.module._orig_mod.module.bias" in stock_load(tmp_path / "old")


def grouped(state, *groups):
    model = state["model"]
    params = [
        {"params": [p for n in names for p in model[n].parameters()], "lr": lr}
        for names, lr in groups
    ]
    return {"model": model, "optim": torch.optim.Adam(params)}


def rates(state):
    return [group["lr"] for group in state["optim"].param_groups]


def test_groups_are_matched_by_their_parameters(tmp_path):
    spaces.save(grouped(fresh(*"abc"), ("a", 0.1), ("b", 0.2), ("c", 0.2)), tmp_path)
    spaces.load(state := grouped(fresh(*"abc"), ("cb", 1), ("a", 1)), tmp_path)
    assert rates(state) == [0.2, 0.1]
    with pytest.raises(
        spaces.LayoutError, match="saved in several 'param_groups', which differ in 'lr'"
    ):
        spaces.load(fresh(*"abc"), tmp_path)
    more = fresh(*"abc")
    spaces.save(grouped(more, ("ab", 1)), tmp_path)
    with pytest.raises(spaces.LayoutError, match=r"no 'param_groups' entry for.*c.weight"):
        spaces.load(more, tmp_path)


@pytest.mark.parametrize("key", ["optim", "optim{}", "optim_stage_{}"])
def test_pipeline_stages_resume_under_another_split(group, tmp_path, key):
    def save(me):
        torch.manual_seed(me.rank)
        state = trained(*(names := ("ab", "cd")[me.rank]))
        spaces.save({"model": state["model"], key.format(me.rank): state["optim"]}, tmp_path)
        return {name: moment(state, name) for name in names}

    def load(me, splits):
        state = fresh(*(names := splits[me.rank]))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            spaces.load({"model": state["model"], key.format(me.rank): state["optim"]}, tmp_path)
        assert rates(state) == [0.5]
        return {name: moment(state, name) for name in names}

    first, second = (job := group(2)).run(save)
    for splits in (("ab", "cd"), ("a", "bcd"), ("abcd", "abcd")):
        for found in job.run(load, splits):
            assert all(torch.equal(found[name], (first | second)[name]) for name in found)
    spaces.load(whole := fresh(*"abcd"), tmp_path)
    assert torch.equal(moment(whole, "d"), second["d"])


def test_each_stages_settings_survive_under_one_key(group, tmp_path):
    def save(me):
        spaces.save(grouped(fresh("ab"[me.rank]), ("ab"[me.rank], me.rank + 1)), tmp_path)

    group(2).run(save)
    spaces.load(state := grouped(fresh(*"ab"), ("b", 9), ("a", 9)), tmp_path)
    assert rates(state) == [2, 1]


def test_optimizers_of_alike_models_are_not_mistaken_for_stages(tmp_path):
    one, two = trained("a"), trained("a")
    spaces.save(
        {"m0": one["model"], "m1": two["model"], "o0": one["optim"], "o1": two["optim"]}, tmp_path
    )
    with pytest.raises(spaces.LayoutError, match="no 'param_groups' entry"):
        spaces.load(dict(zip(("m0", "o2"), fresh("a").values())), tmp_path)


FORMS = {
    "named": get_optimizer_state_dict,
    "numbered": lambda model, optimizer: optimizer.state_dict(),
    "flattened": lambda *both: get_optimizer_state_dict(
        *both, options=StateDictOptions(flatten_optimizer_state_dict=True)
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_stock_form_of_optimizer_state_loads(tmp_path, form):
    old = trained("a", "b")
    state = {"model": old["model"].state_dict(), "optim": FORMS[form](*old.values())}
    dcp.save(state, checkpoint_id=tmp_path, no_dist=True)
    assert not spaces.load(new := fresh("a", "b"), tmp_path).unused
    assert torch.equal(moment(new, "b"), moment(old, "b")) and rates(new) == [0.5]


def test_numbered_state_needs_the_same_groups(tmp_path):
    spaces.save((old := trained("a", "b")) | {"optim": old["optim"].state_dict()}, tmp_path)
    with pytest.raises(spaces.LayoutError, match="numbers its parameters, and its group 0 has 4"):
        spaces.load(grouped(fresh("a", "b"), ("b", 1), ("a", 1)), tmp_path)


def test_a_stock_save_with_no_collectives_loads_at_any_world_size(group, tmp_path):
    def run(me):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Shard, distribute_tensor

        x = distribute_tensor(arange(5, 2), init_device_mesh("cpu", (2,)), [Shard(0)])
        dcp.save(
            {"x": x, "y": arange(2), "me": me.rank}, checkpoint_id=tmp_path, use_collectives=False
        )
        torch.distributed.barrier()
        spaces.load(state := {"me": None}, tmp_path)
        return state["me"]

    assert group(2).run(run) == [0, 1]
    spaces.load(state := {}, tmp_path)
    assert repr(state) == repr({"x": arange(5, 2), "y": arange(2), "me": 0})
    (tmp_path / "__1.metadata").unlink()
    with pytest.raises(spaces.IncompleteTensorError, match=r"'x' \[3:5, 0:2\]"):
        spaces.load({}, tmp_path)


def test_a_twin_models_moments_are_not_borrowed(tmp_path):
    one, two = grouped(trained("a", "b"), ("b", 1)), trained("a", "b")
    spaces.save(
        {"m1": one["model"], "m2": two["model"], "o1": one["optim"], "o2": two["optim"]}, tmp_path
    )
    with pytest.raises(spaces.LayoutError, match="no 'param_groups' entry for.*a.weight"):
        spaces.load(dict(zip(("m1", "o1"), fresh("a", "b").values())), tmp_path)


def test_nested_optimizer_state_comes_back_nested(tmp_path):
    nested = {"factors": [arange(2, 2), arange(3, 3)], "counts": {1: 5}, "step": 2}
    (old := fresh("a"))["optim"].state[old["model"]["a"].weight] = nested
    spaces.save(old, tmp_path)
    spaces.load(new := fresh("a"), tmp_path)
    assert repr(new["optim"].state[new["model"]["a"].weight]) == repr(nested)


def test_an_optimizer_with_its_own_state_dict_is_never_cast(tmp_path):
    class Own(torch.optim.Adam):
        def state_dict(self):
            return super().state_dict() | {"more": torch.tensor([1001.0])}

    model = nn.Linear(1, 1)
    state = {"m": model, "o": Own(model.parameters()), "seen": torch.tensor(1001.0)}
    spaces.save(state, tmp_path, dtype=torch.bfloat16)
    assert [stock_load(tmp_path)[key].item() for key in ("o.more", "seen")] == [1001, 1001]


def test_another_size_is_an_error_where_nothing_can_take_it(tmp_path):
    def state(size, dtype):
        norm = nn.BatchNorm1d(size, affine=False)
        return {"norm": spaces.PerRank(norm), "log": torch.zeros(size - 2, dtype=dtype)}

    spaces.save(state(3, torch.int64), tmp_path)
    with pytest.raises(spaces.LayoutError, match="running_mean' has shape.*'log' is torch.float32"):
        spaces.load(state(2, torch.float32), tmp_path)
