"""`PublishCallback` with a PEFT model."""

import pytest
import torch

import spaces
from tests.lora.models import base, logits, new

pytest.importorskip("peft")


@pytest.mark.slow
def test_a_trainer_publishes_its_merged_model_and_its_adapter(tmp_path):
    from transformers import Trainer, TrainingArguments

    from spaces.integrations.transformers import PublishCallback

    model, plain, follower = new("plain"), base("llama", 1), new("plain")
    data = [dict.fromkeys(("input_ids", "labels"), torch.arange(8) + n) for n in range(4)]
    options = {"report_to": [], "use_cpu": True, "disable_tqdm": True, "save_strategy": "no"}
    arguments = TrainingArguments(tmp_path, max_steps=2, learning_rate=0.1, **options)
    with spaces.Spaces(world_size=1) as space:
        callbacks = [PublishCallback(space, f"{m}/", lora=m) for m in ("merge", "adapter")]
        Trainer(model, arguments, train_dataset=data, callbacks=callbacks).train()
        assert space.pull(plain, "merge/").version == space.pull(follower, "adapter/").version == 2
    assert not torch.allclose(logits(model.eval()), logits(base("llama")))
    torch.testing.assert_close(logits(plain), logits(model))
    assert torch.equal(logits(follower), logits(model))
