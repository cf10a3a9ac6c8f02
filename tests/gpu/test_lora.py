"""Adapters are merged on the device that holds the weights."""

import pytest
import torch
from safetensors.torch import load_file

import spaces
from tests.gpu import needs_gpu
from tests.lora.models import base, merged, new, save_pretrained, trained

pytestmark = needs_gpu
pytest.importorskip("peft")


def test_a_model_on_a_device_is_loaded_merged_and_exported(lab, tmp_path):
    def run(me):
        for case, kind in (("biases", "llama"), ("tokens", "tied"), ("experts", "mixtral")):
            whole, model, folder = trained(case), new(case, seed=4).cuda(), tmp_path / case
            spaces.load(model, save_pretrained(base(kind), folder / "base"))
            spaces.load(model, save_pretrained(whole, folder / "adapter"))
            plain = merged(whole).bfloat16()
            for device in ("cpu", "cuda"):
                prefix = f"{case}/{device}/"
                me.space.snapshot(model, prefix, torch.bfloat16, device=device, lora="merge")
                wanted = dict(plain.state_dict())
                found = {key: me.space.get_tensor(prefix + key).local_copy() for key in wanted}
                torch.testing.assert_close(found, wanted)
            spaces.save(model, folder / "ours", format="hf", dtype=torch.bfloat16, lora="merge")
            folders = folder / "ours", save_pretrained(plain, folder / "theirs")
            torch.testing.assert_close(*(load_file(one / "model.safetensors") for one in folders))

    lab.job(1).run(run)
