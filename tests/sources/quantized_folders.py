"""Folders in fp8 and MXFP4, laid out as their publishers lay them out."""

import json

import torch
from safetensors.torch import save_file

from tests.checkpoint.test_safetensors import load_folder

FP8 = torch.float8_e4m3fn
SIZES = {"vocab_size": 33, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
KINDS = {
    "llama": {},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
}


def build(kind, dtype=torch.bfloat16, **sizes):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(kind, **SIZES | KINDS[kind] | sizes)
    return AutoModelForCausalLM.from_config(config, dtype=dtype, experts_implementation="eager")


def write(folder, tensors, quantization=None):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if quantization is not None:
        file = folder / "config.json"
        config = json.loads(file.read_text()) if file.exists() else {}
        file.write_text(json.dumps(config | {"quantization_config": quantization}))
    return folder


def random_codes(*shape, dtype=FP8):
    return (torch.randn(shape) * 100).clamp(-448, 448).to(dtype)


def fp8_folder(folder, kind, block, scales="float32", **sizes):
    """A `block` of None gives a tensor one scale. "fp4" packs two codes into each byte."""
    build(kind, **sizes).save_pretrained(folder)
    tensors = load_folder(folder)
    for key, weight in list(tensors.items()):
        if key.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight")):
            grid = [n // each for n, each in zip(weight.shape, block or ())]
            tensors[key], scale = random_codes(*weight.shape), torch.rand(grid) / 1000
            if scales in ("uint8", "fp4"):
                scale = torch.randint(110, 120, grid, dtype=torch.uint8)
            if scales == "fp4":
                tensors[key] = torch.randint(-128, 128, weight[:, ::2].shape, dtype=torch.int8)
                scale = scale.view(torch.float8_e8m0fnu)
            tensors[f"{key}_scale_inv"] = scale.bfloat16() if scales == "bfloat16" else scale
            if block is None:
                tensors[key.replace(".weight", ".activation_scale")] = torch.rand(())
    settings = {"quant_method": "fp8", "weight_block_size": block}
    return write(
        folder, tensors, settings | {"activation_scheme": "dynamic" if block else "static"}
    )


def mxfp4_folder(folder, **sizes):
    build("gpt_oss", **sizes).save_pretrained(folder)
    tensors = load_folder(folder)
    for key in [key for key in tensors if key.endswith("_proj")]:
        experts, columns, rows = tensors.pop(key).shape
        grid = experts, rows, columns // 32
        tensors[f"{key}_blocks"] = torch.randint(256, (*grid, 16), dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.randint(110, 130, grid, dtype=torch.uint8)
    return write(folder, tensors, {"quant_method": "mxfp4"})


def from_pretrained(folder, dtype=torch.bfloat16):
    from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config

    settings = json.loads((folder / "config.json").read_text()).get("quantization_config")
    options = {}
    if settings:
        kind = Mxfp4Config if settings["quant_method"] == "mxfp4" else FineGrainedFP8Config
        options["quantization_config"] = kind(dequantize=True)
    model, notes = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, output_loading_info=True, **options
    )
    assert not notes["missing_keys"]
    return model
