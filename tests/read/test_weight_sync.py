"""Weights go from a training job into an inference job of another layout."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional

import spaces

VOCABULARY, WIDTH, HIDDEN, HEAD, HEADS, KV_HEADS, LAYERS = 10, 16, 22, 2, 8, 4, 2
TOKENS = torch.tensor([[1, 4, 9, 0, 7]])
FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}


class Layer(nn.Module):
    """A Llama layer as a trainer has it, or fused as one of `tp` inference ranks has it."""

    def __init__(self, tp):
        super().__init__()
        self.tp, ways = tp, tp or 1
        self.sizes = {
            "qkv_proj": [heads * HEAD // ways for heads in (HEADS, KV_HEADS, KV_HEADS)],
            "gate_up_proj": [HIDDEN // ways] * 2,
        }
        for fused, sizes in self.sizes.items():
            for name, size in [(fused, sum(sizes))] if tp else zip(FUSED[fused], sizes):
                self.add_module(name, nn.Linear(WIDTH, size, bias=False))
        self.o_proj = nn.Linear(HEADS * HEAD // ways, WIDTH, bias=False)
        self.down_proj = nn.Linear(HIDDEN // ways, WIDTH, bias=False)
        self.input_layernorm, self.post_attention_layernorm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)

    def project(self, fused, x):
        if self.tp:
            return getattr(self, fused)(x).split(self.sizes[fused], -1)
        return [getattr(self, name)(x) for name in FUSED[fused]]

    def reduce(self, x):
        if self.tp:
            dist.all_reduce(x)
        return x

    def forward(self, x):
        qkv = self.project("qkv_proj", self.input_layernorm(x))
        heads = (each.unflatten(-1, (-1, HEAD)).transpose(1, 2) for each in qkv)
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        x = x + self.reduce(self.o_proj(mixed.transpose(1, 2).flatten(2)))
        gate, up = self.project("gate_up_proj", self.post_attention_layernorm(x))
        return x + self.reduce(self.down_proj(functional.silu(gate) * up))


class Llama(nn.Module):
    def __init__(self, tp=None):
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.Sequential(*(Layer(tp) for _ in range(LAYERS)))
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.lm_head.weight = self.embed_tokens.weight

    def forward(self, tokens):
        return self.lm_head(self.layers(self.embed_tokens(tokens)))


def start_training(me):
    torch.manual_seed(0)
    me.model, mesh = Llama(), init_device_mesh("cpu", (me.world_size,))
    for module in (*me.model.layers, me.model):
        fully_shard(module, mesh=mesh)
    me.space, me.optimizer = spaces.Spaces(), torch.optim.AdamW(me.model.parameters(), lr=0.05)
    me.space.register_module(me.model)
    me.space.track(me.optimizer)
    return me.space.address, me.space.token


def step(me):
    me.model(TOKENS).square().mean().backward()
    me.optimizer.step()
    me.optimizer.zero_grad()
    with torch.no_grad():
        logits = me.model(TOKENS)
    me.model.reshard()
    return logits


def start_serving(me, address, token):
    me.reader, me.model = spaces.connect(address, token), Llama(tp=2)

    def source(name):
        def shard(kind, dim):
            whole = me.reader.get_tensor(name.replace(own_kind, kind))
            return whole.chunk(me.world_size, dim)[me.rank]

        own_kind = name.split(".")[-2]
        if own_kind in FUSED:
            return spaces.cat([shard(kind, 0) for kind in FUSED[own_kind]])
        return shard(own_kind, 1) if own_kind in ("o_proj", "down_proj") else name

    me.source = source


def serve(me, version):
    report = me.reader.pull(me.model, mapping=me.source, min_version=version)
    assert (report.version, report.unused) == (version, [])
    assert sum(report.bytes_by_route.values()) == sum(p.nbytes for p in me.model.parameters())
    with torch.no_grad():
        return me.model(TOKENS)


@pytest.mark.slow
def test_a_llama_goes_from_fsdp2_into_two_tensor_parallel_ranks_with_fused_projections(lab):
    trainers, servers = lab.group(3), lab.group(2)
    servers.run(start_serving, *trainers.run(start_training)[0])
    for version in (1, 2, 3):
        expected = trainers.run(step)[0]
        for logits in servers.run(serve, version):
            torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.download
@pytest.mark.timeout(600)
def test_the_example_serves_each_version_with_the_trainers_bits():
    script = Path(__file__).parents[2] / "examples" / "weight_sync.py"
    command = [sys.executable, script, "--steps", "2"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert re.findall(r"version (\d).* MB mapped in .*every bit equal", output) == ["1", "2"]
    assert re.search("checkpoint saved and loaded on .*, every bit equal", output)
