"""TRL's trainers on a CPU. Each function that takes `me` runs in a rank's process."""

import os
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import DTensor

import spaces
from tests.integrations.trainers import reset_accelerate
from tests.vllm.trainer import SIZES

GAP = "sampling/sampling_logp_difference/max"
STEPS = 4
WORDS = ["pad", "end", *map(str, range(SIZES["vocab_size"] - 2))]
PROMPT = [4, 32, 86, 262, 99]


def start_ranks(lab):
    """Two ranks. They wait longer than others, since TRL starts a process in mid-training."""
    job = lab.group(2)
    job.run(lambda me: dist.distributed_c10d._set_pg_timeout(timedelta(seconds=300)))
    return job


def save_model(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

    torch.manual_seed(0)
    config = LlamaConfig(**SIZES, tie_word_embeddings=True, eos_token_id=1)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "pad"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="pad", eos_token="end", chat_template=template
    ).save_pretrained(folder)


def reward(completion_ids, **_):
    return [sum(ids) / 1000 for ids in completion_ids]


def flash_attention(query, key, value, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    """Stands in for the kernel that the asynchronous trainer would fetch from the Hub."""
    queries = query.split(cu_seqlens_q.diff().tolist())
    keys, values = (whole.split(cu_seqlens_k.diff().tolist()) for whole in (key, value))
    heads = []
    for q, k, v in zip(queries, keys, values):
        visible = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q))
        q, k, v = (part.swapaxes(0, 1) for part in (q, k, v))
        heads.append(
            F.scaled_dot_product_attention(q, k, v, visible, scale=softmax_scale, enable_gqa=True)
        )
    return torch.cat(heads, 1).swapaxes(0, 1)


def make(folder, url, kind="GRPO", fsdp=False, adapter=None, own=None, **options):
    """`adapter` has the options of a LoRA config, and `own` the trainer's arguments."""
    import trl
    from datasets import Dataset
    from peft import LoraConfig
    from trl.trainer import async_grpo_trainer

    from spaces.integrations import trl as ours

    kernels = SimpleNamespace(flash_attn_varlen_func=flash_attention)
    async_grpo_trainer._flash_attn = lambda _: kernels
    async_grpo_trainer.get_peak_flops_per_device = lambda *_: None
    size = reset_accelerate()
    settings = {
        "vllm_server_base_url": url,
        "max_steps": STEPS,
        "learning_rate": 0.01,
        "per_device_train_batch_size": 4 // size,
        "num_generations": 2,
        "max_completion_length": 4,
        "logging_steps": 1,
        "save_strategy": "no",
        "gradient_checkpointing": False,
        "ddp_backend": "gloo" if size > 1 else None,
        "bf16": False,
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
    }
    if kind == "AsyncGRPO":
        settings |= {"max_staleness": 0, "max_concurrent_rollouts": 4, "token_budget": 12}
    else:
        settings |= {"use_vllm": True, "vllm_mode": "server"}
    if fsdp:
        settings |= {"fsdp": True, "fsdp_config": {"version": 2}}
    trainer = getattr(ours, f"{kind}Trainer", None)
    trainer = trainer or type(kind, (ours.WeightSyncMixin, getattr(trl, f"{kind}Trainer")), {})
    lora = None if adapter is None else LoraConfig(r=4, target_modules="all-linear", **adapter)
    return trainer(
        str(folder),
        reward_funcs=reward,
        args=getattr(trl, f"{kind}Config")(str(folder / "out"), **settings | options),
        train_dataset=Dataset.from_list([{"prompt": [{"role": "user", "content": "5 6 7"}]}] * 64),
        peft_config=lora,
        **own or {},
    )


def train(me, folder, url, options, syncs=True):
    """Gives TRL's gap at each step, and how the trained model continues `PROMPT`."""
    from spaces.integrations import trl as ours

    trainer, published = make(folder, url, **options), []

    def update(*args, version, **options):
        published.append(trainer.space.names())
        if syncs or version == 0:
            real(*args, version=version, **options)

    if options.get("kind") == "AsyncGRPO":
        trainer.add_callback(learning_only_once())
    real, gather = ours.update, AssertionError("A weight was gathered.")
    with (
        mock.patch.object(ours, "update", update),
        mock.patch.object(DTensor, "full_tensor", only_scalars(DTensor.full_tensor, gather)),
    ):
        trainer.train()
    with torch.no_grad():
        logits = trainer.model(torch.tensor([PROMPT])).logits
    return SimpleNamespace(
        gaps=[row[GAP] for row in trainer.state.log_history if GAP in row],
        logprobs=logits[0, -1].log_softmax(-1),
        published=published,
        is_sharded=all(isinstance(param, DTensor) for param in trainer.model.state_dict().values()),
    )


def learning_only_once():
    """The asynchronous trainer fetches batches ahead, so its gap closes only if it stands still."""
    from transformers import TrainerCallback

    class Callback(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
            for group in optimizer.param_groups:
                group["lr"] *= state.global_step == 0

    return Callback()


def only_scalars(full_tensor, error):
    """The gradient's norm is gathered, as it should be."""

    def checked(tensor, **options):
        if tensor.dim():
            raise error
        return full_tensor(tensor, **options)

    return checked


def failure(me, folder, url, options):
    """Each rank's own error, which shows that none is left waiting."""
    try:
        make(folder, url, **options).train()
    except Exception as error:
        return error
    return None


def refused_sync(me, folder, url):
    """An asynchronous trainer's second sync, with a weight that the server's model lacks."""
    trainer = make(folder, url, "AsyncGRPO")
    trainer._sync_weight()
    trainer.model.stray = torch.nn.Linear(2, 2)
    with trainer.space, pytest.raises(spaces.SpacesError, match="stray"):
        trainer._sync_weight()


def leave_group(me):
    dist.destroy_process_group()
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        del os.environ[name]
