"""Tensors that differ by rank under one key: each rank gets its own back, or the save raises."""

import pytest
import torch
from torch import nn

import spaces
from tests.checkpoint.stock import stock_load

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def one_element(rank, dtype=torch.float32):
    tensor = torch.ones(1000, dtype=dtype)
    tensor[7] += rank
    return tensor


DIFFERENT = {
    "permutation": lambda rank: torch.randperm(50, generator=torch.Generator().manual_seed(rank)),
    "one element": one_element,
    "one bit": lambda rank: one_element(rank * 2e-7),
    "complex": lambda rank: one_element(rank, torch.complex64),
    "strided": lambda rank: one_element(rank).view(10, 100).T,
}


@pytest.mark.parametrize("kind", DIFFERENT)
@pytest.mark.parametrize("background", [False, True])
def test_any_difference_in_a_plain_tensor_fails_the_save(group, tmp_path, kind, background):
    def run(me):
        def save(state):
            if background:
                return spaces.save_async(state, tmp_path).result()
            return spaces.save(state, tmp_path)

        same, own = DIFFERENT[kind](0), DIFFERENT[kind](me.rank)
        save({"x": same.contiguous() if me.rank else same})
        with pytest.raises(spaces.LayoutError, match=r"'x' \(ranks 0 and 1\).*PerRank"):
            save({"x": own})
        spaces.load(old := {}, tmp_path)
        assert torch.equal(old["x"], same)
        save({"x": spaces.PerRank(own)})
        spaces.load(state := {"x": spaces.PerRank(same)}, tmp_path)
        assert torch.equal(state["x"].value, own)

    group(2).run(run)


def test_the_state_dicts_of_ddp_with_batch_norm_are_saved(group, tmp_path):
    def run(me):
        torch.manual_seed(me.rank)
        layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        model = nn.parallel.DistributedDataParallel(layers)
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.randn(8, 4) + 9 * me.rank).square().sum().backward()
        optimizer.step()
        copied = {key: value.clone() for key, value in layers.state_dict().items()}
        state = {"model": model.state_dict(), "copy": copied, "optim": optimizer.state_dict()}
        spaces.save(state, tmp_path)
        return layers[1].running_mean

    first, second = group(2).run(run)
    assert not torch.equal(first, second)
    assert torch.equal(stock_load(tmp_path)["model.module.1.running_mean"], first)


def with_buffer(value):
    torch.manual_seed(0)
    model = nn.Linear(2, 2)
    model.register_buffer("counts", one_element(value))
    return model


@pytest.mark.parametrize("policy", ["majority", "in_place"])
def test_each_rank_gets_its_own_buffers_back(group, tmp_path, policy):
    def load(me):
        report = spaces.load(model := with_buffer(9), tmp_path / "step-1")
        assert not report.unused and not report.missing
        assert spaces.Checkpoints(tmp_path).restore(again := with_buffer(9)) == 1
        assert torch.equal(again.counts, model.counts)
        return model.counts[7].item()

    def save(me):
        spaces.Checkpoints(tmp_path, policy=policy).save(with_buffer(me.rank), 1)

    group(2).run(save)
    assert group(2).run(load) == [1, 2]
    assert load(None) == stock_load(tmp_path / "step-1")["counts"][7] == 1


def test_ddp_keeps_only_the_buffers_that_it_would_broadcast(group, tmp_path):
    def run(me):
        model = nn.parallel.DistributedDataParallel(with_buffer(0))
        model.module.counts[7] += me.rank
        spaces.save(model, tmp_path)

    group(2).run(run)
    assert list(stock_load(tmp_path)) == ["weight", "bias", "counts"]


class Dealt(torch.optim.Optimizer):
    """As Muon does, each rank steps its share of the parameters and sends them to the others."""

    def __init__(self, params, unseen):
        super().__init__(params, {"lr": 0.1})
        self.unseen = unseen

    @torch.no_grad()
    def step(self):
        rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        for index, param in enumerate(self.param_groups[0]["params"]):
            if index % size == rank:
                momentum = self.state[param].setdefault("momentum", torch.zeros_like(param))
                (momentum.data if self.unseen else momentum).mul_(0.9).add_(param.grad)
                param.sub_(momentum, alpha=0.1)
            torch.distributed.broadcast(param.data, index % size)


def train_dealt(me, root, last, unseen):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(3, 3, bias=False) for _ in range(5)))
    state = {"model": model, "optim": Dealt(model.parameters(), unseen)}
    checkpoints = spaces.Checkpoints(root)
    for step in range((checkpoints.restore(state) or 0) + 1, last + 1):
        model.zero_grad()
        model(torch.ones(3)).sub(1).square().sum().backward()
        state["optim"].step()
        checkpoints.save_async(state, step).result()
    return [param.tolist() for param in model.parameters()]


@pytest.mark.parametrize("unseen", [False, True])
@pytest.mark.parametrize("sizes", [(2, 2, 2), (2, 3, 2)])
def test_momentum_that_is_dealt_to_the_ranks_survives_two_resumes(group, tmp_path, sizes, unseen):
    expected = group(2).run(train_dealt, tmp_path / "unbroken", 6, unseen)
    for size, last in zip(sizes, (2, 4, 6)):
        found = group(size).run(train_dealt, tmp_path / "resumed", last, unseen)
    assert found == expected


def test_momentum_that_every_rank_keeps_for_itself_needs_per_rank(group, tmp_path):
    def run(me):
        def build():
            model = with_buffer(0)
            return model, torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9)

        model, optimizer = build()
        model(torch.ones(2) * (1 + me.rank)).sum().backward()
        optimizer.step()
        with pytest.raises(spaces.LayoutError, match="'optim.state.weight.momentum_buffer'"):
            spaces.save({"model": model, "optim": optimizer}, tmp_path)
        spaces.save({"model": model, "optim": spaces.PerRank(optimizer)}, tmp_path)
        model, optimizer = build()
        spaces.load({"model": model, "optim": spaces.PerRank(optimizer)}, tmp_path)
        return optimizer.state[model.weight]["momentum_buffer"].unique().tolist()

    assert group(2).run(run) == [[1], [2]]
