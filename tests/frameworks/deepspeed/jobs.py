"""Small training jobs under DeepSpeed or FSDP2, with the same batches on any number of ranks."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.frameworks.deepspeed.cpu import deepspeed

BATCH = 12


class Net(nn.Module):
    """It has a tie, a frozen layer, a buffer, and sizes that no number of ranks divides."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.frozen = nn.Embedding(13, 7), nn.Linear(7, 7).requires_grad_(False)
        self.layers = nn.Sequential(nn.Linear(7, 11), nn.Tanh(), nn.Linear(11, 7), nn.LayerNorm(7))
        self.head, self.gain = nn.Linear(7, 13, bias=False), nn.Parameter(torch.rand(1) + 0.5)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.rand(7))

    def forward(self, tokens):
        hidden = (
            self.layers(self.frozen(self.embed(tokens)) + self.shift.to(self.gain.dtype))
            * self.gain
        )
        return nn.functional.cross_entropy(self.head(hidden).float(), (tokens * 5 + 3) % 13)


def adamw(model, kind=torch.optim.AdamW):
    params = list(model.parameters())
    matrices, others = [p for p in params if p.ndim > 1], [p for p in params if p.ndim < 2]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "lr": 0.03}]
    return kind(groups, lr=0.01, weight_decay=0.0)


def schedule(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))


def make_engine(
    stage,
    precision="bf16",
    seed=0,
    model=None,
    optimizer=adamw,
    zero=(),
    schedule=schedule,
    **config,
):
    os.environ.update(LOCAL_RANK=str(dist.get_rank()), LOCAL_SIZE=str(dist.get_world_size()))
    model = Net(seed) if model is None else model
    sizes = {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
    sizes |= {"stage3_param_persistence_threshold": 10, "sub_group_size": 60}
    config = {
        "train_batch_size": BATCH,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {"stage": stage, **sizes, **dict(zero)},
        **({} if precision == "fp32" else {precision: {"enabled": True}}),
        **config,
    }
    if optimizer is None:
        return deepspeed.initialize(model=model, config=config)[0]
    scheduler = None if "scheduler" in config else schedule
    return deepspeed.initialize(
        model=model, optimizer=optimizer(model), lr_scheduler=scheduler, config=config
    )[0]


def tokens_of(step):
    tokens = torch.randint(13, (BATCH,), generator=torch.Generator().manual_seed(step))
    return tokens.chunk(dist.get_world_size())[dist.get_rank()]


def mean(loss):
    total = loss.detach().clone()
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def train(engine, steps):
    """The engine's own counter chooses the batch, so a wrong counter shows in the losses."""
    losses = []
    for _ in range(steps):
        for tokens in tokens_of(engine.global_steps).chunk(engine.gradient_accumulation_steps()):
            loss = engine(tokens)
            engine.backward(loss)
            engine.step()
            losses.append(mean(loss))
    return losses


def make_fsdp2(seed=0):
    model, mesh = Net(seed), init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model.layers, mesh=mesh)
    optimizer = adamw(fully_shard(model, mesh=mesh))
    return {"model": model, "optimizer": optimizer, "scheduler": schedule(optimizer)}


def train_plain(state, steps):
    losses = []
    for step in steps:
        loss = state["model"](tokens_of(step))
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()
        losses.append(mean(loss))
    return losses


def gathered(model):
    """The weights, as DeepSpeed itself puts them together."""
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def gathered_masters(model):
    params = model.named_parameters(remove_duplicate=False)
    return {
        name: deepspeed.utils.safe_get_full_fp32_param(p).clone()
        for name, p in params
        if p.requires_grad
    }


def loss_scale(engine):
    if not engine.fp16_enabled():
        return None
    fields = vars(engine.optimizer)
    scaler = fields.get("loss_scaler") or fields.get("loss_scale_config")
    return [getattr(scaler, name, None) for name in ("cur_scale", "cur_iter", "cur_hysteresis")]
