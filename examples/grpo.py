"""GRPO with LoRA under FSDP2, which a vLLM and an SGLang server follow through a kill.

    export SPACES_TOKEN=$(openssl rand -hex 16) SGLANG_ADMIN_API_KEY=$(openssl rand -hex 16)
    MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
    VLLM_SERVER_DEV_MODE=1 vllm serve $MODEL --port 8000 --dtype float32 \\
        --logprobs-mode processed_logprobs --weight-transfer-config '{"backend": "tensor_spaces"}' &
    sglang serve --model-path $MODEL --port 30000 --dtype float32 &

Give each server a GPU of its own. When both are up, run:

    python -m spaces.integrations.sglang follow http://127.0.0.1:30000 127.0.0.1:7400 \\
        --timeout 900 &
    torchrun --nproc-per-node 2 examples/grpo.py --die-at 3
    torchrun --nproc-per-node 2 examples/grpo.py

The trainer samples from vLLM and learns to be brief. After each sync it prints TRL's own gap
between its log-probabilities and vLLM's. Everything is in float32, so that stale weights would
stand out from rounding. It needs `trl`, `vllm` and `peft`, and downloads the model.
"""

import argparse
import os
import signal

from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig

from spaces.integrations.transformers import CheckpointMixin
from spaces.integrations.trl import GRPOTrainer

TOPICS = ["rain", "bread", "the Moon", "a violin", "chess", "a glacier", "bees", "a bridge"]


class Trainer(CheckpointMixin, GRPOTrainer):
    pass


def brevity(completions, **_):
    return [-len(answer["content"]) / 100 for (answer,) in completions]


class Show(TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        gap = logs.get("sampling/sampling_logp_difference/max")
        if gap is not None and state.is_world_process_zero:
            print(
                f"step {state.global_step}: gap {gap:.1e}, reward {logs['reward']:.2f}", flush=True
            )

    def on_pre_optimizer_step(self, args, state, control, **_):
        if state.global_step == given.die_at:
            # A kill during a save is safe too, but the next run would start further back.
            trainer.checkpoints.wait()
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--vllm", default="http://127.0.0.1:8000", help="the server's URL")
    parser.add_argument("--port", type=int, default=7400, help="where followers find the trainer")
    parser.add_argument("--output", default="grpo-run", help="the folder of the checkpoints")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--die-at", type=int, help="kill the trainer after this many steps")
    parser.add_argument("--cpu", action="store_true", help="train without GPUs")
    given = parser.parse_args()
    config = GRPOConfig(
        given.output,
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=given.vllm,
        fsdp=True,
        fsdp_config={"version": 2},
        use_cpu=given.cpu,
        bf16=False,
        max_steps=given.steps,
        save_steps=2,
        logging_steps=1,
        learning_rate=1e-3,
        per_device_train_batch_size=2,
        num_generations=4,
        max_completion_length=12,
        report_to=[],
    )
    prompts = [{"prompt": [{"role": "user", "content": f"What is {topic}?"}]} for topic in TOPICS]
    trainer = Trainer(
        given.model,
        reward_funcs=brevity,
        args=config,
        train_dataset=Dataset.from_list(prompts),
        peft_config=LoraConfig(r=8, target_modules="all-linear"),
        callbacks=[Show()],
        space_options={"port": given.port},
    )
    trainer.train(resume_from_checkpoint="auto")
