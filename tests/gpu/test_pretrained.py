"""A transformers model on a device keeps its float32 tensors, buffers and trained head."""

import pytest
import torch

import spaces
from tests.architectures import sweep, tiny
from tests.checkpoint.pretrained_models import (
    BIAS,
    Critic,
    assert_same_state,
    emptied,
    glm,
    with_trained_head,
)
from tests.checkpoint.test_huggingface import build
from tests.gpu import needs_gpu

pytestmark = needs_gpu


def test_a_model_on_a_device_loses_nothing(lab, tmp_path):
    def run(me):
        me.space.snapshot(glm().cuda(), "glm.", torch.bfloat16)
        assert torch.equal(me.space.get_tensor("glm." + BIAS).local_copy(), glm().get_buffer(BIAS))

        me.space.snapshot(source := Critic(build("llama")), "critic.")
        me.space.pull(target := emptied(Critic, 0.0, "cuda"), "critic.")
        tables = [one.backbone.model.rotary_emb.inv_freq.cpu() for one in (source, target)]
        assert torch.equal(*tables)

        spaces.save(trained := with_trained_head(), tmp_path)
        spaces.load(model := build("llama", 1).cuda(), tmp_path)
        assert model.lm_head.weight.is_cuda
        assert_same_state(model.cpu().state_dict(), trained.state_dict())

    lab.job(1).run(run)


def test_a_model_on_a_device_takes_strided_rows_and_is_exported_with_padding(lab, tmp_path):
    name = "Inkling2ForCausalLM"
    if name not in tiny.architectures():
        pytest.skip("this release of transformers lacks it")

    def run(me):
        oracle = sweep.Oracle(name, tmp_path)
        spaces.load(model := oracle.on_meta().to_empty(device="cuda"), oracle.start)
        spaces.save(model, tmp_path / "now", format="hf")
        spaces.save_async(model, tmp_path / "later", format="hf").result()
        for folder in ("now", "later"):
            sweep.assert_same_folder(tmp_path / folder, oracle.start)

    lab.job(1).run(run)
