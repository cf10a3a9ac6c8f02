"""An adapter's folder in a bucket, which cannot rename a file."""

import pytest
import torch

import spaces
from benchmarks import s3
from spaces.storage.locations import locate
from spaces_core.faults import inject
from tests.lora.models import config, logits, new, trained

pytest.importorskip("peft")


@pytest.mark.slow
@pytest.mark.skipif(not s3.is_installed(), reason=s3.MISSING)
def test_adapters_go_to_a_bucket_and_back_also_after_a_failure(monkeypatch):
    def fail():
        raise OSError("The network is gone")

    model, url = trained("plain"), f"s3://{s3.BUCKET}/adapter"
    model.add_adapter("second", config())
    with s3.serve() as endpoint:
        for name, value in s3.client_environment(endpoint).items():
            monkeypatch.setenv(name, value)
        with inject("save.commit", fail), pytest.raises(spaces.CheckpointError, match="is gone"):
            spaces.save(model, url, format="hf")
        spaces.save(model, url, format="hf")
        files = {"adapter_config.json", "adapter_model.safetensors"}
        assert set(locate(f"{url}/second").names()) == files
        spaces.load(again := new("plain"), url)
    assert torch.equal(logits(again), logits(model))
