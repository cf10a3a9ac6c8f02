"""Pipeline stages load and export their own parts of a transformers model."""

import pytest
import torch
from torch import nn

import spaces
from tests.architectures import sweep
from tests.checkpoint.test_huggingface import assert_same_folder, build

pytest.importorskip("transformers")


def stage_of(kind, number, gaps):
    """One of two stages, with the other stage's layer left out in one of the usual ways."""
    with torch.device("meta"):
        model = build(kind)
    layers = model.model.layers
    if gaps == "dict":
        model.model.layers = nn.ModuleDict({str(number): layers[number]})
    else:
        layers[1 - number] = nn.Identity() if gaps == "identity" else None
    if number:
        model.model.embed_tokens = None
    else:
        model.model.norm = model.lm_head = None
    return model


@pytest.mark.slow
def test_stages_load_a_folder_and_export_it_whole(group, tmp_path):
    """The head is tied in the Llama, so the last stage has a weight that the files do not."""
    cases = [("llama", "none"), ("llama", "dict"), ("mixtral", "identity")]
    for kind in ("llama", "mixtral"):
        build(kind).save_pretrained(tmp_path / kind)

    def run(me):
        for kind, gaps in cases:
            spaces.load(stage := sweep.emptied(stage_of(kind, me.rank, gaps)), tmp_path / kind)
            spaces.save(stage, tmp_path / gaps, format="hf")
        spaces.load(stage := sweep.emptied(stage_of("llama", me.rank, "none")), tmp_path / "llama")
        if me.rank:
            stage.lm_head.weight.data[-1, -1] += 1
        spaces.save_async(stage, tmp_path / "trained", format="hf").result()

    group(2).run(run)
    for kind, gaps in cases:
        assert_same_folder(tmp_path / gaps, tmp_path / kind)
    wanted = {key: one.clone() for key, one in build("llama").state_dict().items()}
    wanted["lm_head.weight"][-1, -1] += 1
    found = type(build("llama")).from_pretrained(tmp_path / "trained")
    sweep.assert_same_tensors(found.state_dict(), wanted)


@pytest.mark.slow
def test_sharded_stages_write_a_tied_weight_once(group, tmp_path):
    build("llama").save_pretrained(tmp_path / "start")

    def run(me):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
        stage = fully_shard(stage_of("llama", me.rank // 2, "none"), mesh=mesh["dp"])
        spaces.load(sweep.emptied(stage), tmp_path / "start")
        spaces.save(stage, tmp_path / "end", format="hf")

    group(4).run(run)
    assert_same_folder(tmp_path / "end", tmp_path / "start")


def test_the_last_stage_pulls_its_tied_head_from_a_folder(tmp_path):
    (model := build("llama")).save_pretrained(tmp_path)
    with spaces.open_checkpoint(tmp_path) as saved:
        saved.pull(stage := sweep.emptied(stage_of("llama", 1, "none")))
    assert torch.equal(stage.lm_head.weight, model.lm_head.weight)


def test_a_stage_that_has_renumbered_its_layers_is_refused(tmp_path):
    build("llama").save_pretrained(tmp_path)
    stage = build("llama", 1)
    stage.model.layers = stage.model.layers[1:]
    with pytest.raises(spaces.LayoutError, match="was built as layer 1, but would get"):
        spaces.load(stage, tmp_path)
