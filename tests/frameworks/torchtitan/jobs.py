"""torchtitan's own Trainer, with a small Llama 3 and a data set of its own."""

import json
import random
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from tests.frameworks.torchtitan import cpu

# isort: split
import torchtitan.trainer
from tokenizers import Tokenizer, models, pre_tokenizers
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.models import llama3
from torchtitan.models.llama3.config_registry import llama3_debugmodel

from spaces.integrations.torchtitan import SpacesCheckpointManager

WORDS = 128
# The trainer sleeps for two seconds at its end.
torchtitan.trainer.time = SimpleNamespace(**vars(time) | {"sleep": cpu.nothing})


def write_assets(folder):
    """A tokenizer and some documents, since torchtitan's wheel has none."""
    words = ["<s>", "</s>", *map(str, range(WORDS - 2))]
    Path(folder, "data").mkdir(parents=True)
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(f"{folder}/tokenizer.json")
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(special))
    draw = random.Random(0)
    texts = (" ".join(draw.choices(words[2:], k=draw.randrange(5, 40))) for _ in range(400))
    lines = (json.dumps({"text": text}) + "\n" for text in texts)
    Path(folder, "data/train.json").write_text("".join(lines))


def model_config(dim=48, layers=2, heads=6, kv_heads=2):
    full = llama3.model_registry("debugmodel").model
    rope = replace(full.layers[0].attention.rope, dim=dim // heads, max_seq_len=64)
    return replace(
        full,
        dim=dim,
        vocab_size=WORDS,
        tok_embeddings=replace(full.tok_embeddings, num_embeddings=WORDS, embedding_dim=dim),
        norm=replace(full.norm, normalized_shape=dim),
        lm_head=replace(full.lm_head, in_features=dim, out_features=WORDS),
        layers=llama3._build_llama3_layers(
            n_layers=layers,
            dim=dim,
            n_heads=heads,
            n_kv_heads=kv_heads,
            hidden_dim=3 * dim,
            rope=rope,
            attn_backend="flex",
        ),
    )


def make_trainer(
    assets, dump, *, steps=6, stock=False, seed=0, layout=(), model=(), edit=None, **checkpoint
):
    config = llama3_debugmodel()
    config.model_spec = replace(config.model_spec, model=model_config(**dict(model)))
    config.loss.loss_fn.global_vocab_size = WORDS
    config.dump_folder, config.hf_assets_path = str(dump), str(assets)
    config.dataloader.dataset_path = f"{assets}/data"
    config.debug.seed = seed
    config.training = replace(
        config.training,
        steps=steps,
        local_batch_size=4,
        seq_len=16,
        disable_cuda_graphs=True,
        mixed_precision_param="float32",
    )
    # The default backend needs a later torch.
    config.parallelism = replace(config.parallelism, spmd_backend="partial_dtensor", **dict(layout))
    options = {"enable": True, "interval": 2, **checkpoint}
    if stock:
        config.checkpoint = CheckpointManager.Config(**{"last_save_model_only": False} | options)
    else:
        config.checkpoint = SpacesCheckpointManager.Config.like(config.checkpoint, **options)
    if edit is not None:
        edit(config)
    return config.build()
