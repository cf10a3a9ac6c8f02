"""The weight sync of an asynchronous RL job, with a generator that is late and a trainer that dies.

    python examples/rl_loop.py

An FSDP2 trainer on two ranks feeds two generators at their own pace. One is a plain model. The
other has two ranks, with its MLPs fused and tensor-parallel. Rollouts and rewards are left out: the
trainer just learns a sentence. It needs `transformers`, and downloads the model on the first run.
"""

import argparse
import hashlib
import os
import secrets
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import spaces

PROMPT, LESSON = "The weights move", "The weights move while the trainer keeps on training."
STEPS, SAVE_AT, DIE_AT = 8, 3, 5


def tokenize(name, text):
    return AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids


def digest(tensors):
    """Only for the check of each sync."""
    checksum = hashlib.sha256()
    for tensor in tensors:
        checksum.update(tensor.detach().bfloat16().contiguous().view(torch.uint8).numpy())
    return checksum.hexdigest()


def wait_for(path):
    while not path.exists():
        time.sleep(0.1)


def train(name, port, folder, die):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)))
    optimizer, tokens = torch.optim.SGD(model.parameters(), lr=0.001), tokenize(name, LESSON)

    # Load first, so that no reader can get the weights from before the checkpoint.
    state = {"model": model, "optim": optimizer, "step": 0}
    if (folder / "checkpoint").exists():
        spaces.load(state, folder / "checkpoint")

    port = 0 if dist.get_rank() else port
    # At the end of the block, the trainer waits for the generators to take its last version.
    with spaces.Spaces(version=state["step"], port=port, timeout=300) as space:
        for step in range(state["step"], STEPS + 1):
            if step > state["step"]:
                model(tokens, labels=tokens).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            check = digest(weight.full_tensor() for weight in model.parameters())
            published = {**model.state_dict(), "digest": check}
            space.snapshot(published, dtype=torch.bfloat16, version=step)
            if die and step == SAVE_AT:
                spaces.save(state | {"step": step}, folder / "checkpoint")
                (folder / "late").touch()
            if die and step == DIE_AT:
                wait_for(folder / f"parallel has {DIE_AT}")
                os.kill(os.getpid(), signal.SIGKILL)
        if space.rank == 0:
            print(f"trainer: {space.metrics()}", flush=True)


class ParallelMLP(nn.Module):
    """A rank has its rows of `gate` and `up` in one tensor, and its columns of `down`."""

    def __init__(self, config):
        super().__init__()
        outer, inner = config.hidden_size, config.intermediate_size // dist.get_world_size()
        self.gate_up = nn.Parameter(torch.empty(2 * inner, outer, dtype=torch.bfloat16))
        self.down = nn.Parameter(torch.empty(outer, inner, dtype=torch.bfloat16))

    def forward(self, x):
        gate, up = (x @ self.gate_up.T).chunk(2, -1)
        dist.all_reduce(out := (nn.functional.silu(gate) * up) @ self.down.T)
        return out


def parallel_mapping(reader, layers):
    def part(name, dim):
        return reader.get_tensor(f"{name}_proj.weight").chunk(2, dim)[dist.get_rank()]

    mapping = {}
    for mlp in (f"model.layers.{layer}.mlp." for layer in range(layers)):
        mapping[mlp + "gate_up"] = spaces.cat([part(mlp + "gate", 0), part(mlp + "up", 0)])
        mapping[mlp + "down"] = part(mlp + "down", 1)
    return mapping


def unfused(model):
    """Only for the check: the weights in the trainer's layout, by torch's own all-gather."""
    for name, weight in model.named_parameters():
        if not name.endswith(("gate_up", "down")):
            yield weight
            continue
        dist.all_gather(parts := [torch.empty_like(weight) for _ in range(2)], weight.detach())
        if name.endswith("down"):
            yield torch.cat(parts, 1)
        else:
            yield from (torch.cat(halves) for halves in zip(*(part.chunk(2) for part in parts)))


@torch.no_grad()
def generate(name, port, folder, label):
    config, tokenizer = AutoConfig.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    if label == "parallel":
        wait_for(folder / "late")
        for layer in model.model.layers:
            layer.mlp = ParallelMLP(config)

    with spaces.connect(f"127.0.0.1:{port}", timeout=300) as reader:
        mapping = parallel_mapping(reader, config.num_hidden_layers) if label == "parallel" else {}
        target = {**model.state_dict(), "digest": None}
        for report in reader.follow(target, mapping=mapping, group=dist.group.WORLD):
            if digest(unfused(model)) != target["digest"]:
                raise AssertionError(f"The weights of version {report.version} differ.")
            sample = model.generate(tokenize(name, PROMPT), max_new_tokens=6, do_sample=False)
            if dist.get_rank() == 0:
                print(
                    f"{label}: version {report.version} of run {report.run_id[:6]} checked, "
                    f"{report.wire_bytes / 1e6:.0f} MB in {report.seconds - report.waited:.2f} s: "
                    f"{tokenizer.decode(sample[0])!r}",
                    flush=True,
                )
                (folder / f"{label} has {report.version}").touch()


def supervise(*args):
    """As torchrun would: all the ranks are started again."""
    try:
        spaces.dist_run(train, 2, (*args, True), timeout=600)
    except spaces.RankFailedError as error:
        print(f"trainer: starting again, since {str(error).splitlines()[0]}", flush=True)
        spaces.dist_run(train, 2, (*args, False), timeout=600)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="one like Llama"
    )
    parser.add_argument("--port", type=int, default=7400, help="of the trainer's rank 0")
    options = parser.parse_args()
    # A job that comes back must have the same address and token.
    os.environ.setdefault("SPACES_TOKEN", secrets.token_hex(16))
    os.environ.update(OMP_NUM_THREADS="1", TRANSFORMERS_VERBOSITY="error", TQDM_DISABLE="1")
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        args = options.model, options.port, Path(scratch)
        jobs = [
            pool.submit(spaces.dist_run, generate, ranks, (*args, label), 1200)
            for label, ranks in (("plain", 1), ("parallel", 2))
        ]
        supervise(*args)
        for job in jobs:
            job.result()
