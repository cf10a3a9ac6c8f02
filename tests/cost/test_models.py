"""Configs and tables: their shapes against transformers, their splits, and their errors."""

import json
import struct

import pytest
import safetensors.torch
import torch
import transformers

from benchmarks.cost import LLAMA_70B
from spaces import SpacesError
from spaces.cost import Layout, estimate
from spaces.cost.models.loading import load_model
from spaces.cost.traffic.flows import Side
from tests.cost.models import GPT2, LLAMA

MOE = LLAMA | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 12}


def on_meta(config):
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**config)
        return transformers.AutoModelForCausalLM.from_config(config)


def held(config, layout, rank):
    """The boxes of each name on a rank, as text."""
    boxes = {}
    for info, box, group in load_model(config).pieces(layout):
        if rank in Side(layout, 0).ranks(group):
            boxes[info.name] = boxes.get(info.name, "") + str(box)
    return boxes


@pytest.mark.parametrize(
    "config",
    [
        LLAMA,
        LLAMA_70B,
        LLAMA | {"num_key_value_heads": None, "tie_word_embeddings": True},
        LLAMA | {"attention_bias": True, "head_dim": 6},
        LLAMA | {"mlp_bias": True},
        LLAMA | {"model_type": "mistral", "head_dim": 4, "attention_bias": True},
        LLAMA | {"model_type": "qwen2"},
        LLAMA | {"model_type": "qwen2", "tie_word_embeddings": True, "head_dim": 4},
        LLAMA | {"model_type": "qwen3"},
        LLAMA | {"model_type": "qwen3", "head_dim": 6, "attention_bias": True, "mlp_bias": True},
        MOE | {"model_type": "qwen2_moe", "shared_expert_intermediate_size": 20},
        MOE | {"model_type": "qwen3_moe", "decoder_sparse_step": 2, "mlp_only_layers": [3]},
        GPT2,
        GPT2 | {"n_inner": 20, "tie_word_embeddings": False, "dtype": "float16"},
    ],
    ids=lambda config: config["model_type"],
)
def test_names_shapes_dtypes_and_order_are_those_of_transformers(config, tmp_path):
    real = on_meta(config)
    expected = [
        (name, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))
        for name, tensor in real.named_parameters()
    ]
    real.config.save_pretrained(tmp_path)
    for description in (config, tmp_path, real.config.to_dict(), dict(real.named_parameters())):
        assert [weight.info for weight in load_model(description).weights] == expected


def test_llama_is_split_as_in_megatron():
    config = LLAMA | {"attention_bias": True}
    assert held(config, Layout(pp=4, tp=2, dp=2), 15) == {
        "model.layers.3.self_attn.q_proj.weight": "[8:16, 0:16]",
        "model.layers.3.self_attn.q_proj.bias": "[8:16]",
        "model.layers.3.self_attn.k_proj.weight": "[4:8, 0:16]",
        "model.layers.3.self_attn.k_proj.bias": "[4:8]",
        "model.layers.3.self_attn.v_proj.weight": "[4:8, 0:16]",
        "model.layers.3.self_attn.v_proj.bias": "[4:8]",
        "model.layers.3.self_attn.o_proj.weight": "[0:16, 8:16]",
        "model.layers.3.self_attn.o_proj.bias": "[0:16]",
        "model.layers.3.mlp.gate_proj.weight": "[12:24, 0:16]",
        "model.layers.3.mlp.up_proj.weight": "[12:24, 0:16]",
        "model.layers.3.mlp.down_proj.weight": "[0:16, 12:24]",
        "model.layers.3.input_layernorm.weight": "[0:16]",
        "model.layers.3.post_attention_layernorm.weight": "[0:16]",
        "model.norm.weight": "[0:16]",
        "lm_head.weight": "[20:40, 0:16]",
    }
    assert held(config, Layout(pp=4, tp=2, dp=2), 2)["model.embed_tokens.weight"] == "[0:20, 0:16]"


def test_gpt2_is_split_by_heads_and_its_odd_vocabulary_is_on_both_end_stages():
    first, middle, last = (held(GPT2, Layout(pp=4, tp=2), rank) for rank in (0, 3, 7))
    assert first["transformer.wte.weight"] == "[0:19, 0:16]"
    assert last["transformer.wte.weight"] == "[19:37, 0:16]"
    assert first["transformer.wpe.weight"] == "[0:10, 0:16]"
    assert "transformer.wpe.weight" not in last and "transformer.ln_f.bias" in last
    assert {n.removeprefix("transformer.h.1."): b for n, b in middle.items() if "ln_" not in n} == {
        "attn.c_attn.weight": "[0:16, 8:16][0:16, 24:32][0:16, 40:48]",
        "attn.c_attn.bias": "[8:16][24:32][40:48]",
        "attn.c_proj.weight": "[8:16, 0:16]",
        "attn.c_proj.bias": "[0:16]",
        "mlp.c_fc.weight": "[0:16, 32:64]",
        "mlp.c_fc.bias": "[32:64]",
        "mlp.c_proj.weight": "[32:64, 0:16]",
        "mlp.c_proj.bias": "[0:16]",
    }


def test_each_expert_is_split_and_the_router_is_not():
    config = MOE | {"model_type": None, "architectures": ["Qwen3MoeForCausalLM"]}
    boxes = held(config, Layout(tp=2), 1)
    assert boxes["model.layers.0.mlp.experts.gate_up_proj"] == "[0:5, 6:12, 0:16][0:5, 18:24, 0:16]"
    assert boxes["model.layers.0.mlp.experts.down_proj"] == "[0:5, 0:16, 6:12]"
    assert boxes["model.layers.0.mlp.gate.weight"] == "[0:5, 0:16]"


def test_a_table_in_any_order_is_placed_like_its_config():
    config, layout = LLAMA | {"num_hidden_layers": 12}, Layout(pp=3, tp=2)
    table = dict(sorted(weight.info[:2] for weight in load_model(config).weights))
    for rank in range(layout.size):
        assert held(table, layout, rank) == held(config, layout, rank)


def test_a_table_can_say_how_a_tensor_is_split():
    table = {
        "layer_0.a": [4, 6],
        "layer_1.b": {"shape": [4, 6], "tp_dim": -1},
        "layer_1.c": {"shape": [3, 5], "tp_dim": None},
    }
    assert held(table, Layout(pp=2, tp=2), 1) == {"layer_0.a": "[2:4, 0:6]"}
    assert held(table, Layout(pp=2, tp=2), 3) == {
        "layer_1.b": "[0:4, 3:6]",
        "layer_1.c": "[0:3, 0:5]",
    }
    with pytest.raises(SpacesError, match=r"tp=4 does not divide dimension 1 of 'layer_1.b' \(6\)"):
        estimate(table, "tp=4", "tp=1")


def test_a_safetensors_header_is_a_table():
    tensors = {"a": torch.ones(2, 3, dtype=torch.bfloat16), "b": torch.ones(5, dtype=torch.int64)}
    data = safetensors.torch.save(tensors, {"format": "pt"})
    header = json.loads(data[8 : 8 + struct.unpack_from("<Q", data)[0]])
    assert load_model(header).nbytes == 12 + 40


def test_a_dtype_replaces_the_models():
    quantized = LLAMA | {"quantization_config": {"quant_method": "fp8"}}
    assert 4 * load_model(quantized, "FP8").nbytes == load_model(LLAMA).nbytes
    assert load_model({"w": [3]}, torch.bfloat16).nbytes == 6


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(tmp_path, encoding):
    config = LLAMA | {"hidden_size": 16.0, "_name_or_path": "modèle"}
    text = json.dumps(config, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    assert load_model(str(tmp_path)) == load_model(LLAMA)


def test_the_architecture_can_come_from_its_class_name():
    config = GPT2 | {"model_type": None, "architectures": ["GPT2LMHeadModel"]}
    assert load_model(config) == load_model(GPT2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LLAMA | {"model_type": "bert"}, "model_type is 'bert', and the known"),
        (LLAMA | {"model_type": None}, "model_type is missing"),
        (LLAMA | {"hidden_size": None}, "hidden_size is missing"),
        (LLAMA | {"hidden_size": "16"}, "hidden_size is '16', and must be a whole number"),
        (LLAMA | {"vocab_size": 1.5}, "vocab_size is 1.5"),
        (LLAMA | {"vocab_size": float("inf")}, "vocab_size is inf"),
        (LLAMA | {"num_hidden_layers": 0}, "num_hidden_layers is 0"),
        (LLAMA | {"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        (LLAMA | {"num_key_value_heads": 3}, r"num_key_value_heads \(3\) must divide"),
        (LLAMA | {"hidden_size": 20}, r"num_attention_heads \(8\) must divide hidden_size"),
        (LLAMA | {"tie_word_embeddings": "false"}, "tie_word_embeddings is 'false'"),
        (LLAMA | {"dtype": "float17"}, "dtype is 'float17'"),
        (LLAMA | {"dtype": ["float16"]}, "must be a dtype"),
        (LLAMA | {"quantization_config": {"bits": 4}}, "quantization_config is set"),
        (GPT2 | {"n_head": 3}, r"n_head \(3\) must divide n_embd"),
        (GPT2 | {"add_cross_attention": True}, "add_cross_attention"),
        ({}, "no model_type and no tensors"),
        ({"w": "4x4"}, "The shape of 'w' is '4x4'"),
        ({"w": [4, -1]}, "Dimension 1 of 'w' is -1"),
        ({"w": {"shape": [4], "tp_dim": 1}}, "The tp_dim of 'w' is 1"),
        ({"w": {"shape": [4], "type": "bf16"}}, "'w' has the field 'type'"),
        ({"w": [1 << 40, 1 << 40]}, "too large"),
        ({"w": [1 << 30, 1 << 30]}, "size in bytes"),
        ({"c_attn.weight": [4, 8]}, "3 fused tensors"),
        (b'{"w": [1],\n "w": [2]}', "gives 'w' twice"),
        (b'{"w": [1],\n "v": [2}', "line 2 column 9"),
        (b"[1]", "must hold a JSON object"),
        (b'{"\xe8": [1]}', "not valid JSON: 'utf-8' codec"),
        (b" ", "not valid JSON"),
        (b"[" * 100_000, "nested more than 100 levels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_file_is_named_with_its_field(tmp_path, content, message):
    path = tmp_path / "model.json"
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    with pytest.raises(SpacesError, match=f"model.json.*{message}"):
        load_model(path)


def test_a_folder_without_a_config_is_named(tmp_path):
    with pytest.raises(SpacesError, match="config.json does not exist"):
        load_model(tmp_path)
