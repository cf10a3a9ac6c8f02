"""examples/pretrain.py, killed and resumed at another world size."""

import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import spaces
from tests.models import save_first_layers
from tests.ports import free_port

EXAMPLE = Path(__file__).parents[2] / "examples" / "pretrain.py"


def start(root, world_size, monkeypatch):
    for name, value in {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
        "WORLD_SIZE": world_size,
    }.items():
        monkeypatch.setenv(name, str(value))
    ranks = []
    for rank in range(world_size):
        monkeypatch.setenv("RANK", str(rank))
        command = [sys.executable, EXAMPLE, root, "--steps=5", "--model", root / "source"]
        ranks.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    return ranks


def losses(text):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (\S+)", text)}


@pytest.mark.download
@pytest.mark.timeout(600)
def test_it_resumes_with_the_same_losses_and_from_pretrained_opens_the_end(tmp_path, monkeypatch):
    from transformers import AutoModelForCausalLM

    source = save_first_layers(tmp_path / "source")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    ranks, before = start(tmp_path, 2, monkeypatch), ""
    try:
        while "step 4" not in before:
            line = ranks[0].stdout.readline()
            assert line
            before += line
        while not spaces.Checkpoints(tmp_path).steps():
            time.sleep(0.05)
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    (alone,) = start(tmp_path, 1, monkeypatch)
    try:
        after = alone.communicate()[0]
    finally:
        alone.kill()
    assert alone.returncode == 0 and "resumed from step 2 on 1 ranks" in after
    for step in (3, 4):
        assert losses(after)[step] == pytest.approx(losses(before)[step], abs=1e-3)
    model, notes = AutoModelForCausalLM.from_pretrained(
        tmp_path / "final-5", output_loading_info=True
    )
    assert not any(notes.values()) and model.dtype == torch.bfloat16
    assert model.lm_head.weight is model.model.embed_tokens.weight
    # Five small steps lead only a little way from the model's files.
    torch.testing.assert_close(model.state_dict(), source.state_dict(), atol=2e-3, rtol=0.02)
    assert not torch.equal(model.lm_head.weight, source.lm_head.weight)
