"""A model trains under Hugging Face's Trainer while vLLM serves it, and its answer changes.

    python examples/train_and_serve.py

It needs `vllm`, `transformers` and `accelerate`, and downloads the model on the first run. The
engine never reads the model's files: it starts from the trainer's memory.
"""

import argparse
import json
import multiprocessing
import tempfile

import torch

import spaces
from spaces.integrations.vllm import update

QUESTION, ANSWER = "The capital of France is", " a small town on the Moon."


def train(name, steps, every, pipe):
    from transformers import (
        AutoModelForCausalLM,
        AutoTokenizer,
        Trainer,
        TrainerCallback,
        TrainingArguments,
    )

    from spaces.integrations.transformers import PublishCallback

    class WaitForEngine(TrainerCallback):
        """An engine takes longer to start than this whole run."""

        def on_train_begin(self, *_, **__):
            pipe.recv()

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(name)(QUESTION + ANSWER).input_ids
    data = [{"input_ids": tokens, "labels": tokens}]
    with spaces.Spaces() as space, tempfile.TemporaryDirectory() as scratch:
        settings = TrainingArguments(
            scratch, max_steps=steps, learning_rate=5e-5, save_strategy="no", disable_tqdm=True
        )
        callbacks = [PublishCallback(space, every=every, dtype=torch.bfloat16), WaitForEngine()]
        pipe.send(space.address)
        Trainer(model, settings, train_dataset=data, callbacks=callbacks).train()
        pipe.recv()


def serve(name, steps, options, address, pipe):
    from vllm import LLM, SamplingParams

    llm = LLM(
        name,
        dtype="bfloat16",
        load_format="tensor_spaces",
        model_loader_extra_config={"address": address},
        weight_transfer_config={"backend": "tensor_spaces"},
        **{"max_model_len": 64, "gpu_memory_utilization": 0.3} | options,
    )
    version = 0
    while True:
        (answer,) = llm.generate(
            QUESTION, SamplingParams(temperature=0, max_tokens=7), use_tqdm=False
        )
        print(f"version {version}: {QUESTION + answer.outputs[0].text!r}", flush=True)
        if version == steps:
            break
        if version == 0:
            pipe.send("train")
        version = update(llm, min_version=version + 1)
    pipe.send("done")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--every", type=int, default=2, help="steps between versions")
    parser.add_argument("--engine", type=json.loads, default={}, help="JSON of vLLM's options")
    given = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    args = given.model, given.steps, given.every, theirs
    (trainer := context.Process(target=train, args=args, daemon=True)).start()
    theirs.close()
    serve(given.model, given.steps, given.engine, ours.recv(), ours)
    trainer.join()
