"""Tiny PEFT models, and what PEFT itself makes of them."""

import copy
import json
import warnings

import torch
from safetensors.torch import load_file

from tests.checkpoint.test_huggingface import SIZES, TOKENS
from tests.data import same_bits

ATTENTION = ["q_proj", "v_proj"]
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
BASES = {
    "llama": ("llama", {"attention_bias": True}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "gpt2": ("gpt2", {"n_positions": 8, "bos_token_id": 1, "eos_token_id": 2}),
    "neox": ("gpt_neox", {}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "gpt_oss": ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8}),
}
# For each case, its base model and the settings of its LoraConfig.
CASES = {
    "plain": ("llama", {"target_modules": "all-linear", "task_type": "CAUSAL_LM"}),
    "patterns": (
        "llama",
        {"use_rslora": True, "rank_pattern": {"q_proj": 1}, "alpha_pattern": {"v_proj": 11}},
    ),
    "biases": ("llama", {"lora_bias": True, "bias": "all"}),
    "embeddings": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "copies": ("llama", {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "tokens": ("tied", {"trainable_token_indices": [32, 1, 7]}),
    "tied": ("tied", {}),
    "tied copy": ("tied", {"modules_to_save": ["lm_head"]}),
    "transposed": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "renamed": ("neox", {"target_modules": ["query_key_value"]}),
    "experts": ("mixtral", {"target_parameters": EXPERTS}),
    "transposed experts": ("gpt_oss", {"target_parameters": EXPERTS}),
}


def base(kind, seed=0):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(seed)
    name, settings = BASES[kind]
    config = AutoConfig.for_model(name, **SIZES, **settings)
    return AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()


def config(**settings):
    from peft import LoraConfig

    return LoraConfig(**{"r": 2, "lora_alpha": 5, "target_modules": ATTENTION} | settings)


def adapt(model, settings, in_place=False):
    from peft import get_peft_model

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if not in_place:
            return get_peft_model(model, settings).eval()
        model.add_adapter(settings)
        return model.eval()


def perturb(model, seed=1):
    """Change all that an optimizer would."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn(parameter.shape, generator=generator).to(parameter) / 8
    return model


def new(case, seed=0, in_place=False, dtype=torch.float32):
    kind, settings = CASES[case]
    return adapt(base(kind, seed).to(dtype), config(**settings), in_place)


def trained(case, in_place=False, dtype=torch.float32):
    return perturb(new(case, 0, in_place, dtype))


def shard(model):
    """FSDP2 over all ranks. Three ranks get uneven shards, and one gets none of a factor."""
    from torch.distributed import get_world_size
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (get_world_size(),))
    layers = [one for one in model.modules() if type(one).__name__.endswith(("rLayer", "Block"))]
    for module in (*[one for one in layers if "Moe" not in type(one).__name__], model):
        fully_shard(module, mesh=mesh)
    return model


def merged(model):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return copy.deepcopy(model).merge_and_unload()


def save_pretrained(model, folder):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.save_pretrained(folder)
    return folder


def logits(model):
    with torch.no_grad():
        return model(TOKENS.to(next(model.parameters()).device)).logits


def assert_same(found, wanted):
    assert found.keys() == wanted.keys()
    assert [key for key in wanted if not same_bits(found[key], wanted[key])] == []


def assert_same_files(ours, theirs):
    """PEFT also writes a model card, and lists a set in any order."""

    def names(folder):
        files = (path for path in folder.rglob("*") if path.is_file() and path.name != "README.md")
        return {str(path.relative_to(folder)) for path in files}

    def settings(path):
        fields = json.loads(path.read_text())
        return {k: sorted(v) if k.startswith("target_") and v else v for k, v in fields.items()}

    assert names(ours) == names(theirs)
    for name in names(theirs):
        if name.endswith(".json"):
            assert settings(ours / name) == settings(theirs / name)
        else:
            assert_same(load_file(ours / name), load_file(theirs / name))
