"""A small model with every awkward part, and the wrappers that shard it."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from spaces import Spaces
from tests.data import same_bits


class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(6, hidden), nn.Linear(hidden, 6)
        self.gain = nn.Parameter(torch.rand(1))

    def forward(self, x):
        return x + self.gain * self.down(self.up(x).tanh())


class Net(nn.Module):
    """Tied weights, buffers, uneven sizes, and a parameter too small to reach every rank."""

    def __init__(self, seed=0, hidden=8):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(7, 6)
        self.blocks = nn.Sequential(Block(hidden), Block(hidden))
        self.head = nn.Linear(6, 7)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.rand(6))
        self.register_buffer("scratch", torch.zeros(2), persistent=False)

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens) + self.shift))


TOKENS = torch.tensor([[0, 3, 5], [6, 1, 2]])


def fsdp1(model, units=(Block,), **options):
    policy = ModuleWrapPolicy(units)
    return FullyShardedDataParallel(
        model, device_id=torch.device("cpu"), auto_wrap_policy=policy, **options
    )


def fsdp2(model, mesh=None, **options):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def tensor_parallel(model, mesh=None):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for block in model.blocks:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


def grid(*names):
    return init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=names)


def fsdp2_over_tensor_parallel(model):
    mesh = grid("dp", "tp")
    return fsdp2(tensor_parallel(model, mesh["tp"]), mesh["dp"])


def unsharded_fsdp1(model):
    return fsdp1(model, use_orig_params=True, sharding_strategy=ShardingStrategy.NO_SHARD)


def hybrid_fsdp1(model):
    mesh = grid("replicate", "shard")
    return fsdp1(model, device_mesh=mesh, sharding_strategy=ShardingStrategy.HYBRID_SHARD)


WRAPPERS = {
    "plain": lambda model: model,
    "ddp": nn.parallel.DistributedDataParallel,
    "fsdp1": fsdp1,
    "fsdp1-orig": lambda model: fsdp1(model, use_orig_params=True),
    "fsdp1-no-shard": unsharded_fsdp1,
    "fsdp1-hybrid": hybrid_fsdp1,
    "fsdp2": fsdp2,
    "hsdp": lambda model: fsdp2(model, grid("replicate", "shard")),
    "tp": tensor_parallel,
    "fsdp2-tp": fsdp2_over_tensor_parallel,
}


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)


def train(model, optimizer, steps=1, inputs=TOKENS):
    """Every rank has the same batch, so a sharded model follows the unsharded one."""
    for _ in range(steps):
        model(inputs).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def twins(wrapper, **options):
    plain = Net(**options)
    return plain, WRAPPERS[wrapper](copy.deepcopy(plain))


def assert_reads(views, expected, exact=True):
    """Collective, so that no rank changes its pieces while another still reads."""
    dist.barrier()
    assert views.keys() == expected.keys()
    for name, view in views.items():
        if exact:
            assert same_bits(view.local_copy(), expected[name]), name
        else:
            torch.testing.assert_close(view.local_copy(), expected[name], atol=1e-5, rtol=1e-4)
    dist.barrier()


def on_ranks(job, scenario, *args):
    """Run `scenario(space, *args)` on each process of a group, in a new space."""

    def run(me):
        with Spaces(timeout=30) as space:
            return scenario(space, *args)

    return job.run(run)
