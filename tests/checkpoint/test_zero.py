"""`ZeroRedundancyOptimizer` as it is. The oracle is a run that never stopped."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import spaces
from tests.adapters.models import Net, fsdp2, on_ranks, train
from tests.checkpoint.stock import stock_load

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:torch.distributed is")


def zero(params, algorithm=torch.optim.AdamW, **options):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(params, algorithm, **options)


def build(kind, seed=0):
    """Every rank has the same batch, so the replicas need no exchange of gradients."""
    model = fsdp2(Net(seed)) if kind == "fsdp2" else Net(seed)
    params = list(model.parameters())
    groups = [
        {"params": [p for p in params if p.ndim > 1]},
        {"params": [p for p in params if p.ndim == 1], "lr": 0.03, "weight_decay": 0.0},
    ]
    if kind in ("plain", "fsdp2"):
        optimizer = torch.optim.AdamW(groups, lr=0.01, foreach=False)
    else:
        as_view = kind == "buckets"
        optimizer = zero(groups, lr=0.01, foreach=False, parameters_as_bucket_view=as_view)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
    return {"model": model, "optim": optimizer, "schedule": scheduler}


def advance(state, steps):
    for _ in range(steps):
        train(state["model"], state["optim"])
        state["schedule"].step()
    params = state["model"].parameters()
    return torch.cat([getattr(p, "full_tensor", p.detach)().detach().flatten() for p in params])


def test_it_resumes_on_any_world_size_and_as_any_other_kind(group, tmp_path):
    def save(me):
        for kind in ("zero", "buckets", "plain", "fsdp2"):
            advance(state := build(kind), 2)
            if kind == "buckets":
                future = spaces.save_async(state, tmp_path / kind)
                advance(state, 1)
                future.result()
            else:
                spaces.save(state, tmp_path / kind)

    def resume(me, saved, kind):
        report = spaces.load(state := build(kind, seed=1), tmp_path / saved)
        assert not report.unused and not report.missing
        held = len(getattr(state["optim"], "optim", state["optim"]).state)
        return held, advance(state, 2)

    expected = advance(build("plain"), 4)
    group(2).run(save)
    pairs = [("zero", kind) for kind in ("zero", "buckets", "plain", "fsdp2")]
    for saved, kind in [*pairs, ("buckets", "buckets"), ("plain", "zero"), ("fsdp2", "zero")]:
        held, results = zip(*group(4).run(resume, saved, kind))
        assert sum(held) == (12 if kind in ("zero", "buckets") else 48)
        for result in results:
            tolerance = 1e-5 if "fsdp2" in (saved, kind) else 0
            torch.testing.assert_close(result, expected, atol=tolerance, rtol=0)
    assert stock_load(tmp_path / "zero").keys() == stock_load(tmp_path / "plain").keys()


def test_ranks_may_own_nothing_and_groups_may_come_late(ranks, tmp_path):
    def make(seed):
        torch.manual_seed(seed)
        model = nn.parallel.DistributedDataParallel(nn.Linear(3, 2))
        optimizer = zero([model.module.weight], torch.optim.SGD, lr=0.1, momentum=0.9)
        optimizer.add_param_group({"params": [model.module.bias]})
        return {"model": model, "optim": optimizer}

    def run(me):
        inputs, checkpoints = torch.ones(3), spaces.Checkpoints(tmp_path)
        state = make(0)
        for step in range(3):
            checkpoints.save(state, step)
            new = make(1)
            assert checkpoints.restore(new) == step
            for one in (state, new):
                train(*one.values(), inputs=inputs)
            assert all(map(torch.equal, state["model"].parameters(), new["model"].parameters()))
            state = new
        return len(state["optim"].optim.state)

    assert ranks.run(run) == [1, 1, 0, 0]


def test_it_is_published_with_one_version_for_each_step(group, tmp_path):
    def scenario(space):
        state, plain = build("buckets"), build("plain")
        space.register_module(state["model"], "model.")
        if space.rank == 0:
            space.register_optimizer(state["model"], state["optim"])
        dist.barrier()
        with pytest.raises(spaces.LayoutError, match="share of rank 1 is not there"):
            spaces.load({key: plain[key] for key in ("model", "optim")}, space)
        dist.barrier()
        views = space.register_optimizer(state["model"], state["optim"])
        for one in (state, plain):
            train(one["model"], one["optim"], 2)
        assert space.version == 2
        dist.barrier()
        spaces.save({"model": state["model"], "optim": dict(views)}, tmp_path)
        expected = advance(plain, 1)
        for kind, source in ("zero", space), ("plain", space), ("zero", tmp_path):
            new = build(kind, seed=1)
            assert not spaces.load({key: new[key] for key in ("model", "optim")}, source).unused
            assert torch.equal(advance(new, 1), expected)
        dist.barrier()

    on_ranks(group(2), scenario)


def test_a_consolidated_state_dict_and_a_wrapper_work(group, tmp_path):
    class Wrapper:
        def __init__(self, inner):
            self.inner, self.state, self.param_groups = inner, inner.state, inner.param_groups

        def state_dict(self):
            return self.inner.state_dict()

        def load_state_dict(self, state):
            self.inner.load_state_dict(state)

    def run(me):
        advance(state := build("zero"), 1)
        state["optim"].consolidate_state_dict()
        old = {key: item for key, item in state.items() if key != "optim"}
        whole = {} if me.rank else {"optim": state["optim"].state_dict()}
        spaces.save(old | whole, tmp_path / "1")
        advance(state, 1)
        spaces.save(state | {"optim": Wrapper(state["optim"])}, tmp_path / "2")
        expected = advance(state, 1)
        for done in (1, 2):
            new = build("zero", seed=1)
            spaces.load(new | {"optim": Wrapper(new["optim"])}, tmp_path / str(done))
            assert torch.equal(advance(new, 3 - done), expected)

    group(2).run(run)


def test_what_cannot_resume_exactly_is_refused(group, tmp_path):
    def run(me):
        model = nn.Linear(2, 2)

        def state(*arguments, **options):
            return {"model": model, "optim": zero(model.parameters(), *arguments, **options)}

        spaces.save(state(), tmp_path)
        with pytest.raises(spaces.LayoutError, match="saved by AdamW, and this Adam "):
            spaces.load(state(torch.optim.Adam), tmp_path)
        with pytest.raises(spaces.LayoutError, match="overlap_with_ddp=False"):
            spaces.save(state(overlap_with_ddp=True), tmp_path)
        with pytest.raises(spaces.LayoutError, match="consolidate_state_dict"):
            spaces.save(state(torch.optim.LBFGS), tmp_path)
        alone = spaces.Spaces(world_size=1)
        with alone, pytest.raises(spaces.LayoutError, match="spread over 2 ranks"):
            spaces.save(state(), tmp_path / str(me.rank), space=alone)

    group(2).run(run)


def test_it_resumes_from_memory(group, tmp_path):
    def run(me):
        with spaces.Checkpoints(tmp_path / "root", memory=tmp_path / "memory") as checkpoints:
            advance(state := build("zero"), 2)
            checkpoints.save_async(state, 2, persist=False)
            checkpoints.wait()
            assert checkpoints.restore(new := build("buckets", seed=1)) == 2
            assert checkpoints.restored_from == "memory"
            assert torch.equal(advance(new, 2), advance(state, 2))

    group(2).run(run)
