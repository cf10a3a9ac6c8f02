"""A registered module reads as the unsharded model does, and a pull makes it equal to that."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    MixedPrecision,
    MixedPrecisionPolicy,
    ShardingStrategy,
)

import spaces
from spaces import LayoutError
from spaces.adapters.leaves import flatten
from spaces.adapters.optimizers import optimizer_leaves
from tests.adapters.models import (
    TOKENS,
    WRAPPERS,
    Net,
    adam,
    assert_reads,
    fsdp1,
    fsdp2,
    on_ranks,
    train,
    twins,
)
from tests.data import arange

both_settings = pytest.mark.parametrize("orig", [False, True])


def assert_follows(space, plain, model, inputs=TOKENS):
    views = space.register_module(model)
    assert_reads(views, plain.state_dict())
    space.track(optimizer := adam(model))
    train(plain, adam(plain), 2, inputs)
    train(model, optimizer, 2, inputs)
    assert_reads(views, plain.state_dict(), exact=False)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_views_equal_the_unsharded_model_before_and_after_training(group, wrapper):
    on_ranks(group(4), lambda space: assert_follows(space, *twins(wrapper)))


def test_fsdp2_over_tensor_parallel_with_uneven_sizes(group):
    def scenario(space):
        plain, model = twins("fsdp2-tp", hidden=5)
        assert_reads(space.register_module(model), plain.state_dict())

    on_ranks(group(4), scenario)


@pytest.mark.parametrize("wrapper", ["fsdp1", "fsdp1-orig", "fsdp2"])
def test_shards_are_found_between_a_forward_and_its_backward(group, wrapper):
    def scenario(space):
        plain, model = twins(wrapper)
        loss = model(TOKENS).sum()
        views = spaces.fsdp_remote_tensor_state_dict(model, space)
        loss.backward()
        assert_reads(views, plain.state_dict())
        assert sum(views["blocks.0.up.weight"].localities().values()) == pytest.approx(1)

    on_ranks(group(4), scenario)


@both_settings
def test_fsdp1_with_checkpointed_blocks_and_ignored_states(group, orig):
    def scenario(space):
        model = copy.deepcopy(plain := Net())
        ignored = list(model.blocks[0].up.parameters())
        model.blocks[1] = checkpoint_wrapper(model.blocks[1])
        assert_follows(space, plain, fsdp1(model, use_orig_params=orig, ignored_states=ignored))
        assert space.get_tensor("blocks.0.up.bias").locality() == 1

    on_ranks(group(2), scenario)


@both_settings
def test_fsdp1_with_channels_last_parameters(group, orig):
    def scenario(space):
        torch.manual_seed(0)
        plain = nn.Sequential(nn.Conv2d(3, 5, 2), nn.Tanh(), nn.Conv2d(5, 2, (2, 3)))
        model = copy.deepcopy(plain).to(memory_format=torch.channels_last)
        model = fsdp1(model, [nn.Conv2d], use_orig_params=orig)
        assert_follows(space, plain, model, arange(2, 3, 5, 5).sin())

    on_ranks(group(4), scenario)


@both_settings
def test_fsdp1_with_a_parameter_that_is_transposed(group, orig):
    def scenario(space):
        plain = nn.Linear(3, 4, bias=False)
        plain.weight = nn.Parameter(arange(3, 4).t())
        expected = {name: value.clone() for name, value in plain.state_dict().items()}
        assert_reads(space.register_module(fsdp1(plain, use_orig_params=orig)), expected)

    on_ranks(group(2), scenario)


@both_settings
def test_fsdp1_mixed_precision_publishes_the_full_precision_shards(group, orig):
    def scenario(space):
        half = torch.bfloat16
        precision = MixedPrecision(param_dtype=half, buffer_dtype=half)
        model = fsdp1(Net(), use_orig_params=orig, mixed_precision=precision)
        views = space.register_module(model)
        assert_reads(views, Net().state_dict())
        train(model, adam(model))
        shift = views.pop("shift")
        dist.barrier()
        assert torch.equal(shift.local_copy(), Net().shift.to(half))
        assert_reads(views, {k: v for k, v in model.state_dict().items() if k != "shift"})

    on_ranks(group(2), scenario)


def test_fsdp2_is_followed_through_mixed_precision_and_a_new_dtype(group):
    def scenario(space):
        model = fsdp2(Net(), mp_policy=MixedPrecisionPolicy(param_dtype=torch.float64))
        views = space.register_module(model, "m.")
        with torch.no_grad():
            model(TOKENS)
        assert_reads(views, Net().state_dict())
        model.reshard()
        with space.update():
            model.to(torch.bfloat16)
        assert_reads(views, Net().to(torch.bfloat16).state_dict())

    on_ranks(group(2), scenario)


def test_a_rank_that_holds_nothing_of_a_flat_parameter(group):
    def scenario(space):
        torch.manual_seed(0)
        plain = nn.Linear(1, 1)
        views = space.register_module(fsdp1(copy.deepcopy(plain)))
        assert_reads(views, plain.state_dict())
        return [view.locality() for view in views.values()]

    assert on_ranks(group(4), scenario) == [[1, 0], [0, 1], [0, 0], [0, 0]]


def test_compiled_modules_keep_their_names(space):
    model = Net()
    model.blocks[0] = torch.compile(model.blocks[0], backend="eager")
    views = space.register_module(torch.compile(model, backend="eager"))
    assert views.keys() == Net().state_dict().keys()


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize(
    "convert",
    [
        lambda model: model,
        torch.jit.script,
        torch.fx.symbolic_trace,
        lambda model: torch.jit.trace(model, torch.ones(3, 2)),
    ],
)
def test_the_names_are_those_of_state_dict(space, convert):
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    model = convert(nn.Sequential(nn.BatchNorm1d(2), normed).eval())
    assert list(space.register_module(model)) == list(model.state_dict())


def test_a_plain_module_is_followed_when_its_tensors_are_replaced(space):
    views = space.register_module(model := Net())
    with space.update():
        model.load_state_dict(Net(seed=1).state_dict(), assign=True)
        model.extra = nn.Parameter(arange(2))
        del model.shift
    assert space.names() == sorted(model.state_dict())
    assert torch.equal(views["head.bias"].local_copy(), Net(seed=1).head.bias)


def test_memory_that_is_freed_and_allocated_again_is_followed(space):
    layer = nn.Linear(64, 64, bias=False)
    view = space.register_module(layer)["weight"]
    for step in range(10):
        with space.update():
            layer.weight.untyped_storage().resize_(0)
            layer.weight.data = torch.full((64, 64), float(step))
        assert view.local_copy().eq(step).all()


def test_state_that_has_no_memory_gives_a_warning(space):
    class Scaled(nn.Linear):
        def get_extra_state(self):
            return {"scale": 2}

    with pytest.warns(UserWarning, match="inner also keeps state"):
        space.register_module(nn.ModuleDict({"inner": Scaled(1, 1)}))


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp1", "fsdp1-orig", "fsdp2", "fsdp2-tp"])
def test_an_optimizers_views_appear_at_its_first_step(group, wrapper):
    def scenario(space):
        plain, model = twins(wrapper)
        live = space.register_optimizer(model, optimizer := adam(model))
        assert live["state"] == {}
        space.track(optimizer)
        train(plain, reference := adam(plain), 2)
        train(model, optimizer, 2)
        expected = optimizer_leaves(plain, reference)
        state = {k: v for k, v in expected.items() if k.startswith("state.")}
        assert_reads({key: space.get_tensor(f"optim.{key}") for key in state}, state, exact=False)
        assert flatten(live).keys() <= expected.keys()
        assert all(
            view.name == f"optim.{key}" for key, view in flatten(live["state"], "state.").items()
        )
        assert live["param_groups"][0]["betas"] == (0.9, 0.999)

    on_ranks(group(4), scenario)


def keep_gathered(model):
    return fsdp1(model, use_orig_params=True, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP)


TARGETS = WRAPPERS | {
    "fsdp1-gathered": keep_gathered,
    "fsdp2-gathered": lambda model: fsdp2(model, reshard_after_forward=False),
}


@pytest.mark.parametrize("wrapper", TARGETS)
def test_a_pull_reaches_the_next_forward_of_any_layout(group, wrapper):
    def scenario(space):
        target = TARGETS[wrapper](Net(seed=9))
        # The first pull comes before any forward, and the others after one with no backward.
        for seed in range(3):
            plain, source = twins("fsdp2" if "fsdp1" in wrapper else "fsdp1", seed=seed)
            space.snapshot(source, "new.")
            report = space.pull(target, "new.", min_version=seed)
            assert (report.version, report.unused) == (seed, [])
            with torch.no_grad():
                torch.testing.assert_close(target(TOKENS), plain(TOKENS))
            dist.barrier()
        assert_reads(space.register_module(target), plain.state_dict())

    on_ranks(group(4), scenario)


def test_a_pull_inside_summon_full_params_is_refused(group):
    def scenario(space):
        space.register_module(Net())
        model = fsdp1(Net(seed=1))
        summoned = FullyShardedDataParallel.summon_full_params(model)
        with summoned, pytest.raises(LayoutError, match="summon_full_params"):
            space.pull(model)

    on_ranks(group(2), scenario)
