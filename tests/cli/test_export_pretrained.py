"""`spaces export` of transformers models, compared with what transformers makes of them."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp

from spaces import load, save
from tests.checkpoint.pretrained_models import (
    BIAS,
    Critic,
    as_pretrained,
    assert_same_state,
    glm,
    with_trained_head,
    zeroed,
)
from tests.checkpoint.test_huggingface import build
from tests.checkpoint.test_safetensors import load_folder

pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

HALF = "--dtype", "bfloat16"


def assert_holds(folder, wanted):
    """It opens as `wanted`, and its tensors have those dtypes in the files too."""
    found = type(wanted).from_pretrained(folder)
    assert_same_state(found.state_dict(), wanted.state_dict())
    load(zeroed(found), folder)
    assert_same_state(found.state_dict(), wanted.state_dict())


def test_a_router_stays_exact_from_any_files(spaces, tmp_path):
    wanted = as_pretrained(model := glm(), tmp_path / "hf")
    save({"model": model}, tmp_path / "ours")
    save({"model": Critic(model)}, tmp_path / "critic")
    dcp.save(model.state_dict(), checkpoint_id=tmp_path / "stock", no_dist=True)
    options = {
        "hf": [],
        "ours": [],
        "critic": ["--prefix", "model.backbone."],
        "stock": ["--config", tmp_path / "hf"],
    }
    for name, more in options.items():
        spaces("export", tmp_path / name, tmp_path / "out" / name, *HALF, *more).lines()
        assert_holds(tmp_path / "out" / name, wanted)


def test_a_wrapper_is_exported_whole(spaces, tmp_path):
    wanted = Critic(as_pretrained(glm(), tmp_path / "hf"))
    wanted.value.load_state_dict((critic := Critic(glm())).value.state_dict())
    wanted.value.bfloat16()
    save(critic, tmp_path / "saved")
    spaces("export", tmp_path / "saved", tmp_path / "out", *HALF).lines()
    assert_same_state(load_folder(tmp_path / "out"), wanted.state_dict())


def test_a_router_stays_exact_from_a_space(spaces, space, tmp_path):
    # A config names no architecture until its model has been saved.
    config = (model := glm()).config.to_json_string()
    wanted = as_pretrained(model, tmp_path / "hf")
    space.register_module(model, "live.")
    space.snapshot(model, "half.", torch.bfloat16)
    space.snapshot(model, "bare.")
    space.register_state_dict({"live.config.json": config})
    space.register_state_dict({"half.config.json": (tmp_path / "hf" / "config.json").read_text()})
    for name, more in (("live", HALF), ("half", ())):
        spaces("export", space.address, tmp_path / name, "--prefix", f"{name}.", *more).lines()
        assert_same_state(load_folder(tmp_path / name), wanted.state_dict())
    assert json.loads((tmp_path / "half" / "config.json").read_text())["dtype"] == "bfloat16"
    spaces("export", space.address, tmp_path / "bare", "--prefix", "bare.", *HALF).lines()
    assert torch.equal(load_folder(tmp_path / "bare")[BIAS], model.get_buffer(BIAS))


def test_generation_settings_and_a_trained_head_are_exported(spaces, space, tmp_path):
    (source := with_trained_head()).generation_config.eos_token_id = [2, 7]
    wanted = as_pretrained(source, tmp_path / "hf", torch.float32)
    load(model := build("llama", 1), tmp_path / "hf")
    save({"model": model}, tmp_path / "saved")
    (tmp_path / "alone.json").write_text((tmp_path / "hf" / "config.json").read_text())
    space.register_module(model)
    space.register_state_dict({p.name: p.read_text() for p in (tmp_path / "hf").glob("*.json")})
    for name, where, more in (
        ("recorded", tmp_path / "saved", []),
        ("given", tmp_path / "saved", ["--config", tmp_path / "alone.json"]),
        ("live", space.address, []),
    ):
        spaces("export", where, tmp_path / name, *more).lines()
        assert_holds(tmp_path / name, wanted)
        assert type(model).from_pretrained(tmp_path / name).generation_config.eos_token_id == [2, 7]


def test_a_missing_weight_is_an_error_unless_it_was_excluded(spaces, space, tmp_path):
    (model := build("mixtral")).save_pretrained(tmp_path / "hf")
    state = {key: tensor for key, tensor in model.state_dict().items() if "lm_head" not in key}
    save(state, tmp_path / "saved")
    space.register_state_dict(state | {"config.json": (tmp_path / "hf/config.json").read_text()})
    from_files = "export", tmp_path / "saved", tmp_path / "out", "--config", tmp_path / "hf"
    for command in (from_files, ("export", space.address, tmp_path / "out")):
        assert "lacks lm_head.weight" in spaces(*command).failure()
        assert not (tmp_path / "out").exists()
    spaces(*from_files, "--exclude", "lm_head.*").lines()
    assert load_folder(tmp_path / "hf").keys() - load_folder(tmp_path / "out").keys() == {
        "lm_head.weight"
    }
    spaces("export", tmp_path / "hf", tmp_path / "again", "--config", tmp_path / "hf").lines()
    assert_same_state(load_folder(tmp_path / "again"), load_folder(tmp_path / "hf"))


def test_a_checkpoint_is_not_exported_into_its_own_folder(spaces, tmp_path):
    save(build("llama"), tmp_path)
    before = sorted(tmp_path.iterdir())
    assert "holds other weights" in spaces("export", tmp_path, tmp_path).failure()
    assert sorted(tmp_path.iterdir()) == before
