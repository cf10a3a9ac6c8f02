"""Two versions of a real model's bf16 weights, one AdamW step apart."""

from __future__ import annotations

from pathlib import Path

import torch

from benchmarks.harness import State

MODEL = "distilbert/distilgpt2"
_WARM_STEPS, _TUNING_STEPS, _TOKENS = 10, 4, 128


def changed_share(old: State, new: State) -> float:
    changed = sum(int((old[k].view(torch.int16) != new[k].view(torch.int16)).sum()) for k in old)
    return changed / sum(tensor.numel() for tensor in old.values())


def two_versions(smoke: bool, share: float) -> tuple[State, State]:
    """It trains in fp32 on this project's manual, at the learning rate that changes that share."""
    from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

    torch.manual_seed(0)
    text = Path(__file__).parents[1].joinpath("docs/architecture.md").read_text(encoding="utf-8")
    if smoke:
        config = GPT2Config(
            vocab_size=256, n_embd=128, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
        )
        model, tokens = AutoModelForCausalLM.from_config(config), list(text.encode())
    else:
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        tokens = AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids
    optimizer, new = torch.optim.AdamW(model.parameters(), lr=1e-5), {}
    batches = torch.tensor(tokens).split(_TOKENS)[: _WARM_STEPS + _TUNING_STEPS]
    for step, batch in enumerate(batches):
        model(batch[None], labels=batch[None]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        old, new = (
            new,
            {name: weight.detach().bfloat16() for name, weight in model.named_parameters()},
        )
        if step >= _WARM_STEPS:
            optimizer.param_groups[0]["lr"] *= share / changed_share(old, new)
    return old, new
