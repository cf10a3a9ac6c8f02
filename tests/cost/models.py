"""Configs that are small enough to be pulled for real."""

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
