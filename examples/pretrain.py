"""Train on from a Hugging Face model under FSDP2, survive being killed, and export the result.

    torchrun --nproc-per-node 2 examples/pretrain.py run

Kill it at any moment, and start it again with 1, 2 or 4 ranks. In place of the folder `run`, it
takes a bucket's URL. It needs `transformers`, and downloads the model on the first run.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from huggingface_hub import snapshot_download
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import spaces

SEQUENCES, LENGTH = 4, 32
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def empty_model(folder):
    """No rank ever holds more than its own shards."""
    with torch.device("meta"):
        config = AutoConfig.from_pretrained(folder)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    mesh = DeviceMesh.from_group(dist.group.WORLD, DEVICE)
    blocks = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
    # With no dropout, the losses do not depend on the number of ranks.
    return model.to_empty(device=DEVICE).eval()


def batch(tokens, step):
    """This rank's share of a batch that depends only on the step."""
    seeded = torch.Generator().manual_seed(step)
    starts = torch.randint(len(tokens) - LENGTH, (SEQUENCES,), generator=seeded)
    own = starts.view(dist.get_world_size(), -1)[dist.get_rank()]
    return torch.stack([tokens[start : start + LENGTH] for start in own]).to(DEVICE)


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def train(folder, root, steps, every):
    text = Path(__file__).read_text(encoding="utf-8")
    tokens = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids[0]
    model = empty_model(folder)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=4)
    state = {"model": model, "optim": optimizer, "schedule": schedule}

    checkpoints = spaces.Checkpoints(root, keep=2)
    if (done := checkpoints.restore(state)) is None:
        report, done = spaces.load(model, folder, cast=True), 0
        say(f"started from the model's files: {report.bytes_read / 1e6:.0f} MB for this rank")
    else:
        say(f"resumed from step {done} on {dist.get_world_size()} ranks")

    for step in range(done + 1, steps + 1):
        inputs = batch(tokens, step)
        (loss := model(inputs, labels=inputs).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        dist.all_reduce(loss := loss.detach().cpu())
        say(f"step {step}: loss {loss / dist.get_world_size():.4f}")
        if step % every == 0:
            checkpoints.save_async(state, step)
    checkpoints.wait()

    report = spaces.save(model, f"{root}/final-{steps}", format="hf", dtype=torch.bfloat16)
    say(f"exported {report.bytes / 1e6:.0f} MB to {root}/final-{steps}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("root", help="a folder or a URL for the checkpoints")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--every", type=int, default=2, help="steps between checkpoints")
    options = parser.parse_args()
    source = options.model
    if not os.path.isdir(source):
        files = ["*.json", "*.jinja", "*.txt", "*.model", "model*.safetensors"]
        source = snapshot_download(source, allow_patterns=files)
    spaces.init_distributed("gloo")
    if DEVICE == "cuda":
        # The process group is gloo's, so the ranks may share one GPU.
        torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    train(source, options.root, options.steps, options.every)
    dist.destroy_process_group()
