"""Train a Hugging Face model under FSDP2, and lose next to nothing when a rank or a host dies.

    torchrun --nproc-per-node 2 --max-restarts 10 examples/restart_from_memory.py run

Every step is saved to memory, and every 50th to the folder `run`. Kill a rank with the `kill -9`
that it prints, and torchrun restarts the job from memory. To outlast the loss of a host, run this
on each of up to three hosts, with a folder that they share:

    torchrun --nnodes 1:3 --nproc-per-node 2 --max-restarts 10 --rdzv-backend c10d \\
        --rdzv-endpoint host0:29400 --rdzv-id run examples/restart_from_memory.py /shared/run

It needs `transformers`, and downloads the model on the first run.
"""

import argparse
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from huggingface_hub import snapshot_download
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import spaces

# 1, 2, 3, 4, 6 or 12 ranks can share a batch.
SEQUENCES, LENGTH = 12, 16
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def sharded_model(folder):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).float()
    mesh = DeviceMesh.from_group(dist.group.WORLD, DEVICE)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    # With no dropout, the losses do not depend on the number of ranks.
    return model.to_empty(device=DEVICE).eval()


def own_batch(tokens, step):
    seeded = torch.Generator().manual_seed(step)
    windows = tokens.unfold(0, LENGTH, 1)
    batch = windows[torch.randint(len(windows), (SEQUENCES,), generator=seeded)]
    return batch.chunk(dist.get_world_size())[dist.get_rank()].to(DEVICE)


def train(folder, options):
    text = Path(__file__).read_text(encoding="utf-8")
    tokens = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids[0]
    model = sharded_model(folder)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    state = {"model": model, "optim": optimizer, "rng": spaces.RandomState()}
    size = dist.get_world_size()
    say = print if dist.get_rank() == 0 else lambda *_, **__: None

    # Schedulers can send this signal some time before they preempt a job.
    notices = []
    signal.signal(signal.SIGUSR1, lambda *_: notices.append(True))

    # Leaving this block frees the memory, unless an exception leaves it.
    with spaces.Checkpoints(options.root) as checkpoints:
        done = checkpoints.restore(state)
        if done is None:
            spaces.load(model, folder, cast=True)
        else:
            say(f"resumed from step {done} in {checkpoints.restored_from} on {size} ranks")

        for step in range((done or 0) + 1, options.steps + 1):
            inputs = own_batch(tokens, step)
            loss = model(inputs, labels=inputs).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            checkpoints.save_async(state, step, persist=step % options.every == 0, overlap=True)

            # All ranks must stop at the same step, even if only one of them has the notice.
            totals = torch.tensor([loss.item() / size, len(notices)])
            dist.all_reduce(totals)
            say(f"step {step}: loss {totals[0]:.6f}", flush=True)
            if totals[1]:
                break
        say(f"persisted step {checkpoints.persist()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("root", help="a folder or a URL for the checkpoints")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--every", type=int, default=50, help="steps between saves to the root")
    arguments = parser.parse_args()
    source = arguments.model
    if not os.path.isdir(source):
        source = snapshot_download(source, allow_patterns=["*.json", "model*.safetensors"])
    spaces.init_distributed("gloo")
    print(f"to kill rank {dist.get_rank()}: kill -9 {os.getpid()}", flush=True)
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    train(source, arguments)
    dist.destroy_process_group()
