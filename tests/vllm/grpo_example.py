"""Runs examples/grpo.py as its docstring says, on a CPU."""

import re
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch

import spaces
from spaces.integrations import sglang
from tests.frameworks.sglang import engines as sglang_engines
from tests.integrations.trainers import reset_accelerate
from tests.ports import free_port
from tests.vllm.grpo import PROMPT, start_ranks

ROOT = Path(__file__).parents[2]
SGLANG = ROOT / ".venv/frameworks/sglang"


def _as_torchrun(me, log, *arguments):
    reset_accelerate()
    sys.argv = ["grpo.py", "--cpu", *map(str, arguments)]
    with open(log, "a") as output, redirect_stdout(output):
        runpy.run_path(str(ROOT / "examples" / "grpo.py"), run_name="__main__")


def run(lab, model, vllm_url, sglang_url, scratch):
    """Gives (step, gap) for each printed line, and (version, log-probabilities) from SGLang."""
    port, log, served = free_port(), scratch / "trainer.log", []
    given = log, "--model", model, "--vllm", vllm_url, "--port", port, "--output", scratch / "run"

    def ask(version):
        answer = sglang_engines.post(sglang_url, "generate", **sglang_engines.question(PROMPT))
        served.append((version, torch.tensor(sglang_engines.log_probabilities(answer))))

    pool = ThreadPoolExecutor(1)
    follower = pool.submit(
        sglang.follow, sglang_url, f"127.0.0.1:{port}", on_update=ask, timeout=300
    )
    pool.shutdown(wait=False)
    with pytest.raises((EOFError, ConnectionError, RuntimeError)):
        start_ranks(lab).run(_as_torchrun, *given, "--die-at", 3)
    killed_at = len(served)
    start_ranks(lab).run(_as_torchrun, *given)
    follower.result()
    gaps = re.findall(r"step (\d+): gap (\S+),", log.read_text())
    return [(int(step), float(gap)) for step, gap in gaps], served[:killed_at], served[killed_at:]


def log_probabilities(me, model, checkpoint):
    """Those of `PROMPT` under PEFT's own forward pass, with a step's adapter or with none."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    adapted = get_peft_model(base, LoraConfig(r=8, target_modules="all-linear")).eval()
    if checkpoint is not None:
        spaces.load(adapted, checkpoint, prefix="model.", allow_missing=True)
    tokens = torch.tensor(PROMPT)
    with torch.no_grad():
        scores = adapted(tokens[None]).logits[0, :-1].log_softmax(-1)
    return scores.gather(1, tokens[1:, None])[:, 0]
