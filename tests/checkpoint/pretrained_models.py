"""Tiny transformers models whose state is easy to lose."""

import torch
from torch import nn

from tests.checkpoint.test_huggingface import SIZES, build

BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"


def glm():
    """Its router's biases all round to 34.5 in bfloat16."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    config = AutoConfig.for_model("glm4_moe", **SIZES, **experts, head_dim=8)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    model.get_buffer(BIAS).copy_(torch.linspace(34.4, 34.6, 4))
    return model


def as_pretrained(model, folder, dtype=torch.bfloat16):
    """What transformers makes of the model's own files."""
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder, dtype=dtype)


def assert_same_state(found, wanted):
    assert {key: t.dtype for key, t in found.items()} == {key: t.dtype for key, t in wanted.items()}
    assert all(torch.equal(found[key], wanted[key]) for key in wanted)


def zeroed(model):
    for tensor in model.state_dict().values():
        tensor.zero_()
    return model


def with_trained_head():
    """The config ties the head, whose last two rows differ from the embedding's."""
    model = build("llama")
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())
    model.lm_head.weight.data[-2:] += 1
    return model


class Critic(nn.Module):
    def __init__(self, backbone):
        super().__init__()
        self.backbone, self.value = backbone, nn.Linear(33, 1)

    def forward(self, tokens):
        return self.value(self.backbone(tokens).logits)


class Adapted(nn.Module):
    """Holds a model as PEFT does: two levels down, and lending its attributes."""

    def __init__(self, model):
        super().__init__()
        self.base_model = nn.ModuleDict({"model": model})

    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(self.base_model["model"], name)

    def forward(self, tokens):
        return self.base_model["model"](tokens).logits


def unwrapped(model):
    """The model itself, which gives its logits as the wrappers do."""
    model.register_forward_hook(lambda module, inputs, output: output.logits)
    return model


def emptied(wrap, garbage, device="cpu"):
    with torch.device("meta"):
        model = wrap(build("llama"))
    for buffer in model.to_empty(device=device).buffers():
        buffer.fill_(garbage)
    return model
