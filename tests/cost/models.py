"""Configs for the tests: small ones that can be pulled for real, and Llama-3-70B's."""

LLAMA = {
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "vocab_size": 40,
    "dtype": "float32",
}

GPT2 = {
    "model_type": "gpt2",
    "n_embd": 16,
    "n_layer": 4,
    "n_head": 4,
    "n_positions": 10,
    "vocab_size": 37,
}

LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "torch_dtype": "bfloat16",
}
