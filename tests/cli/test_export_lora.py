"""`spaces export` of a PEFT model's checkpoint, compared with PEFT's own files."""

import json

import pytest
import torch

from spaces import Spaces, save
from spaces.adapters import lora_record
from tests.lora.models import (
    adapt,
    assert_same_files,
    base,
    config,
    merged,
    save_pretrained,
    trained,
)

pytest.importorskip("peft")
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("case", ["tied", "tied copy", "experts"])
def test_a_checkpoint_gives_the_adapter_or_the_merged_model(spaces, case, tmp_path):
    model = trained(case, dtype=torch.bfloat16)
    save({"model": model, "step": 3}, tmp_path / "step")
    spaces("export", tmp_path / "step", tmp_path / "adapter").lines()
    assert_same_files(tmp_path / "adapter", save_pretrained(model, tmp_path / "their adapter"))
    spaces("export", tmp_path / "step", tmp_path / "merged", "--lora", "merge").lines()
    assert_same_files(tmp_path / "merged", save_pretrained(merged(model), tmp_path / "theirs"))


def test_a_published_adapter_is_exported_as_one(spaces, tmp_path):
    with Spaces(world_size=1) as space:
        space.snapshot(model := trained("copies"), "policy.", lora="adapter")
        spaces("export", space.address, tmp_path / "ours", "--prefix", "policy.").lines()
    assert_same_files(tmp_path / "ours", save_pretrained(model, tmp_path / "theirs"))


def test_a_merge_that_cannot_be_made_is_refused(spaces, tmp_path, monkeypatch):
    save(adapt(base("llama"), config(use_dora=True)), tmp_path / "dora")
    save(base("llama"), tmp_path / "plain")
    record = json.loads(lora_record.record_of(model := trained("plain")))
    record["merge"]["merges"]["model.layers.0.mlp.up_proj.weight"][1][0][1].reverse()
    monkeypatch.setattr(lora_record, "record_of", lambda _: json.dumps(record))
    save(model, tmp_path / "damaged")
    for name, cause in (("dora", "DoRA"), ("plain", "a PEFT model"), ("damaged", "does not fit")):
        result = spaces("export", tmp_path / name, tmp_path / "out", "--lora", "merge")
        assert cause in result.failure() and not (tmp_path / "out").exists()
