"""An FSDP2 trainer of two ranks in float32, whose versions are also written to files."""

import threading
import time

import torch

import spaces

TOKEN = "a-token-that-no-log-may-show"
PROMPT = [4, 32, 86, 262, 99]
SIZES = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
KINDS = {
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 4},
}


def start(me, kind, port, version=0):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(version)
    config = AutoConfig.for_model(kind, **SIZES, **KINDS[kind])
    me.model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for module in (*me.model.model.layers, me.model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    me.optimizer = torch.optim.AdamW(me.model.parameters(), lr=0.02)
    me.space = spaces.Spaces(port=0 if me.rank else port, version=version)
    me.space.register_module(me.model)
    me.space.register_optimizer(me.model, me.optimizer)
    me.space.track(me.optimizer)


def step(me):
    tokens = torch.randint(512, (2, 32))
    me.model(tokens, labels=tokens).loss.backward()
    me.optimizer.step()
    me.optimizer.zero_grad()


def finish(me):
    """The close waits for the followers, and the test is one."""
    threading.Thread(target=me.space.close).start()


def export(me, folder, weights=True):
    if weights:
        spaces.save(me.model, folder, format="hf")
    elif me.rank == 0:
        me.model.config.architectures = [type(me.model).__name__.removeprefix("FSDP")]
        me.model.config.save_pretrained(folder)


def served(me):
    """A reader that copies by itself reports its bytes a moment later."""
    time.sleep(3)
    return me.space.metrics()["bytes_served"]


def state_of(llm):
    """Each worker's checksum of each weight, and the greedy tokens."""
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    (answer,) = llm.generate({"prompt_token_ids": PROMPT}, greedy, use_tqdm=False)
    checksums = llm.collective_rpc("compute_weight_checksums")
    assert all(checksums)
    return checksums, list(answer.outputs[0].token_ids)
