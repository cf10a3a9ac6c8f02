"""Train a Hugging Face model under FSDP2, and pull each version into a process outside the job.

    python examples/weight_sync.py

At the end the job saves a checkpoint, which that process loads. Every copy is checked bit for bit.
It needs `transformers`, and downloads the model on the first run. If there is a GPU, all the models
are on it, and the weights go from GPU to GPU.
"""

import argparse
import hashlib
import multiprocessing
import os
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import spaces

PROMPT = "The weights move while the trainer keeps"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def digest(tensors):
    checksum = hashlib.sha256()
    for tensor in tensors:
        checksum.update(tensor.detach().cpu().numpy())
    return checksum.hexdigest()


def gathered(weight):
    """Only for the check: torch's own all-gather, which gloo cannot do on a GPU."""
    shard, mesh = weight.to_local().detach().cpu(), DeviceMesh.from_group(dist.group.WORLD, "cpu")
    layout = {"shape": weight.shape, "stride": weight.stride()}
    return DTensor.from_local(shard, mesh, weight.placements, **layout).full_tensor()


def random_model(name):
    config = AutoConfig.from_pretrained(name)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(DEVICE)


def serve(name, address, token, folder, pipe):
    """An inference worker: a plain model, no process group, and random weights to begin with."""
    model = random_model(name)
    with spaces.connect(address, token) as reader:
        while version := pipe.recv():
            report = reader.pull(model, min_version=version)
            pipe.send((report, digest(model.parameters())))
    spaces.load(model := random_model(name), folder)
    pipe.send(digest(model.parameters()))


def train(name, steps, snapshot_device, folder):
    torch.set_num_threads(1)
    if DEVICE == "cuda":
        # The process group is gloo's, so the ranks may share one GPU.
        torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt").input_ids.to(DEVICE)
    mesh = DeviceMesh.from_group(dist.group.WORLD, DEVICE)
    blocks = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    with spaces.Spaces() as space:
        space.track(optimizer)
        if space.rank == 0:
            context = multiprocessing.get_context("spawn")
            pipe, theirs = context.Pipe()
            args = name, space.address, space.token, folder, theirs
            worker = context.Process(target=serve, args=args, daemon=True)
            worker.start()
            theirs.close()

        for _ in range(steps):
            (loss := model(tokens, labels=tokens).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            space.snapshot(model, device=snapshot_device)
            expected = digest(map(gathered, model.parameters()))
            if space.rank == 0:
                pipe.send(space.version)
                compare(*pipe.recv(), expected, loss.item())
            dist.barrier()

        spaces.save(model, folder)
        if space.rank == 0:
            pipe.send(None)
            if pipe.recv() != expected:
                raise AssertionError("The weights that the worker has loaded differ.")
            print(f"checkpoint saved and loaded on {DEVICE}, every bit equal")
            worker.join()


def compare(report, pulled, expected, loss):
    if pulled != expected:
        raise AssertionError(f"The worker's weights differ at version {report.version}.")
    routes = ", ".join(f"{n / 1e6:.0f} MB {route}" for route, n in report.bytes_by_route.items())
    speed = sum(report.bytes_by_route.values()) / report.seconds / 1e9
    print(
        f"version {report.version} on {DEVICE}: loss {loss:.3f}, pulled {routes} in "
        f"{report.seconds * 1e3:.0f} ms ({speed:.1f} GB/s), every bit equal"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument(
        "--snapshot",
        choices=sorted({"cpu", DEVICE}),
        default=DEVICE,
        help="where the snapshots lie",
    )
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be 1 or more")
    # Copies between the GPU memory of two processes are opt-in. See docs/guides/gpus.md.
    os.environ.setdefault("SPACES_CUDA_IPC", "1")
    with tempfile.TemporaryDirectory() as folder:
        args = options.model, options.steps, options.snapshot, folder
        spaces.dist_run(train, world_size=2, args=args)
