"""Train a Hugging Face model under FSDP2, and pull each version into a process outside the job.

    python examples/weight_sync.py

It needs `transformers`, and downloads the model on the first run.
"""

import argparse
import multiprocessing

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import spaces

PROMPT = "The weights move while the trainer keeps"


def tokenize(name):
    return AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt").input_ids


def serve(name, address, token, pipe):
    """An inference worker: a plain model, no process group, and random weights to begin with."""
    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype=torch.float32)
    model.eval()
    tokens = tokenize(name)
    with spaces.connect(address, token) as reader:
        while version := pipe.recv():
            report = reader.pull(model, min_version=version)
            with torch.no_grad():
                pipe.send((report, model(tokens).logits.numpy()))


def train(name, steps):
    torch.set_num_threads(1)
    # eval() turns dropout off, so that the two sides' logits can be compared.
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    mesh, tokens = init_device_mesh("cpu", (dist.get_world_size(),)), tokenize(name)
    blocks = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    with spaces.Spaces() as space:
        space.register_module(model)
        space.track(optimizer)
        if space.rank == 0:
            context = multiprocessing.get_context("spawn")
            pipe, theirs = context.Pipe()
            args = name, space.address, space.token, theirs
            worker = context.Process(target=serve, args=args, daemon=True)
            worker.start()
            theirs.close()

        output = model(tokens, labels=tokens)
        for _ in range(steps):
            output.loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if space.rank == 0:
                pipe.send(space.version)
            # The worker pulls during this forward.
            output = model(tokens, labels=tokens)
            if space.rank == 0:
                compare(*pipe.recv(), output)

        if space.rank == 0:
            pipe.send(None)
            worker.join()


def compare(report, logits, output):
    if not torch.equal(torch.from_numpy(logits), output.logits):
        raise AssertionError(f"The worker's logits differ at version {report.version}.")
    routes = ", ".join(f"{n / 1e6:.0f} MB {route}" for route, n in report.bytes_by_route.items())
    print(
        f"version {report.version}: loss {output.loss.item():.3f}, pulled {routes} in "
        f"{report.seconds * 1e3:.0f} ms, logits equal the trainer's"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    spaces.dist_run(train, world_size=2, args=(options.model, options.steps))
