"""A pretrained model, trained under FSDP1, saved through the planner and loaded without it."""

import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import FullStateDictConfig, StateDictType
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy

import spaces

LOAD = """
import sys, torch, torch.distributed.checkpoint as dcp
expected = torch.load(sys.argv[1] + "/expected.pt")
loaded = {name: torch.full_like(tensor, float("nan")) for name, tensor in expected.items()}
dcp.load(loaded, checkpoint_id=sys.argv[1] + "/checkpoint", no_dist=True)
assert not any(module.startswith("spaces") for module in sys.modules)
bits = lambda tensor: tensor.view(torch.int32)
print(sum(torch.equal(bits(loaded[name]), bits(expected[name])) for name in expected))
"""


def train_and_save(me, source, folder):
    from transformers import AutoModelForCausalLM

    plain = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    before = plain.transformer.h[3].mlp.c_fc.weight.detach().clone()
    blocks = partial(
        transformer_auto_wrap_policy, transformer_layer_cls={type(plain.transformer.h[0])}
    )
    model = FSDP(plain, auto_wrap_policy=blocks, device_id=torch.device("cpu"))
    with spaces.Spaces() as space:
        views = spaces.fsdp_remote_tensor_state_dict(model, space)
        tokens = torch.arange(16)[None] + 100 * me.rank
        model(tokens, labels=tokens).loss.backward()
        with space.update():
            torch.optim.SGD(model.parameters(), lr=0.01).step()
        planner = spaces.RemoteTensorPlanner()
        metadata = dcp.save(views, checkpoint_id=f"{folder}/checkpoint", planner=planner)
        shares = {name: view.locality() for name, view in views.items()}
    with FSDP.state_dict_type(model, StateDictType.FULL_STATE_DICT, FullStateDictConfig()):
        expected = model.state_dict()
    assert not torch.equal(expected["transformer.h.3.mlp.c_fc.weight"], before)
    assert expected.keys() == views.keys()
    if me.rank == 0:
        torch.save(expected, f"{folder}/expected.pt")
    return shares, [(index.fqn, at.relative_path) for index, at in metadata.storage_data.items()]


@pytest.mark.download
@pytest.mark.timeout(400)
def test_distilgpt2_on_three_ranks(lab, tmp_path):
    from huggingface_hub import snapshot_download

    source = snapshot_download(
        "distilbert/distilgpt2", allow_patterns=["config.json", "model.safetensors"]
    )
    results = lab.group(3).run(train_and_save, source, tmp_path)
    shares, writes = [result[0] for result in results], results[0][1]
    assert sorted(name for name, _ in writes) == sorted(shares[0])
    for name, file in writes:
        writer = int(file.split("_")[2])
        assert shares[writer][name] == max(share[name] for share in shares)
    loaded = subprocess.run([sys.executable, "-c", LOAD, tmp_path], capture_output=True, text=True)
    assert loaded.stdout.strip() == str(len(writes)) == "77", loaded.stderr
