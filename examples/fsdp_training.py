"""An FSDP job that keeps training, to be looked into from another shell.

    pip install transformers
    python examples/fsdp_training.py        # or with torchrun --nproc-per-node 3

It trains a small GPT-2 on made-up sequences, on the CPU and with no download, until Ctrl-C.
"""

import argparse
import itertools
import os
import time
from contextlib import suppress

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from transformers import GPT2Config, GPT2LMHeadModel
from transformers.models.gpt2.modeling_gpt2 import GPT2Block

from spaces import Spaces, dist_run

WORDS, LENGTH = 1024, 32
HINTS = """The space is at {address}. In another shell, try:

    spaces ls
    spaces locality transformer.wte.weight
    spaces get 'transformer.wte.weight[0:4, :6]'
    spaces export exported
    spaces diff {address} exported
"""


def train(steps: int | None, pause: float) -> None:
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=WORDS,
        n_positions=LENGTH,
        n_embd=128,
        n_layer=2,
        n_head=4,
        bos_token_id=0,
        eos_token_id=0,
        architectures=["GPT2LMHeadModel"],
    )
    model = FullyShardedDataParallel(
        GPT2LMHeadModel(config),
        auto_wrap_policy=ModuleWrapPolicy({GPT2Block}),
        device_id=torch.device("cpu"),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    torch.manual_seed(dist.get_rank())

    with Spaces(name="gpt2") as space:
        space.register_module(model)
        # `spaces export` writes a text of this name as the model's config file.
        space.register_state_dict({"config.json": config.to_json_string()})
        dist.barrier()
        if space.rank == 0:
            print(HINTS.format(address=space.address), flush=True)

        for step in itertools.islice(itertools.count(1), steps):
            tokens = (torch.randint(WORDS, (4, 1)) + torch.arange(LENGTH + 1)) % WORDS
            logits = model(tokens[:, :-1], use_cache=False).logits
            loss = torch.nn.functional.cross_entropy(logits.transpose(1, 2), tokens[:, 1:])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if space.rank == 0 and (step == 1 or step % 20 == 0):
                print(f"version {space.version}: loss {loss.item():.3f}", flush=True)
            time.sleep(pause)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=3, help="when not started by torchrun")
    parser.add_argument("--steps", type=int, help="stop after so many")
    parser.add_argument("--pause", type=float, default=0.2, help="seconds to rest after a step")
    options = parser.parse_args()
    with suppress(KeyboardInterrupt):
        if "RANK" in os.environ:
            dist.init_process_group("gloo")
            train(options.steps, options.pause)
            dist.destroy_process_group()
        else:
            dist_run(train, options.ranks, args=(options.steps, options.pause))
