"""An FSDP2 trainer, whose own log-probabilities are what an engine must give."""

import pytest
import torch

import spaces
from tests.frameworks.sglang import engines
from tests.ports import free_port

PROMPT = [4, 32, 86, 262, 99, 7, 410, 55]
# 500 is not a multiple of 64, so SGLang pads the vocabulary.
SIZES = {"vocab_size": 500, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
_EXPERTS = {"moe_intermediate_size": 64, "num_experts_per_tok": 2}
_LATENT = {"q_lora_rank": 48, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16}
KINDS = {
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "qwen3_moe": {"head_dim": 32, "num_experts": 4, **_EXPERTS},
    "deepseek_v3": {"num_key_value_heads": 4, "v_head_dim": 16, **_LATENT},
}


def build(kind, seed=0, **sizes):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **SIZES | KINDS[kind] | sizes)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    config.architectures = [type(model).__name__]
    return model


@torch.no_grad()
def expected(model):
    tokens = torch.tensor([PROMPT])
    found = model(tokens).logits[0, :-1].log_softmax(-1).gather(1, tokens.T[1:])
    return pytest.approx(found.flatten().tolist(), abs=1e-4)


def _start(me, kind, port, version):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    me.model = build(kind, seed=version)
    for module in (*me.model.model.layers, me.model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)), reshard_after_forward=True)
    me.optimizer = torch.optim.AdamW(me.model.parameters(), lr=0.01)
    me.space = spaces.Spaces(port=0 if me.rank else port, version=version)
    me.space.register_module(me.model)
    me.space.register_optimizer(me.model, me.optimizer)
    me.space.track(me.optimizer)


def _step(me):
    tokens = torch.randint(500, (2, 32))
    me.model(tokens, labels=tokens).loss.backward()
    me.optimizer.step()
    me.optimizer.zero_grad()
    return me.space.version


class Trainer:
    """Two ranks, which publish their live weights."""

    def __init__(self, lab, kind, port=None, version=0):
        self.port = port or free_port()
        self.ranks, self.address = lab.group(2), f"127.0.0.1:{self.port}"
        self.ranks.run(_start, kind, self.port, version)

    def step(self):
        return self.ranks.run(_step)[0]

    def expected(self):
        return self.ranks.run(lambda me: expected(me.model))[0]


def asked_offline(me):
    return engines.log_probabilities(me.engine.generate(**engines.question(PROMPT)))


def asked_online(url):
    return engines.log_probabilities(engines.post(url, "generate", **engines.question(PROMPT)))
