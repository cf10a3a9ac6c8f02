"""`vllm.LLM` in bfloat16, with a dense model on one worker."""

import pytest
import torch

import spaces
from spaces.integrations.vllm import update
from tests.ports import free_port
from tests.vllm import trainer
from tests.vllm.engines import offline

pytestmark = pytest.mark.timeout(600)

COMMON = {"dtype": "bfloat16", "skip_tokenizer_init": True}
BACKEND = {"weight_transfer_config": {"backend": "tensor_spaces"}}


@pytest.fixture(scope="module")
def folders(module_lab, tmp_path_factory):
    """Gives a folder with no weights, one of version 2, and the state of an engine from that."""
    root, job = tmp_path_factory.mktemp("dense"), module_lab.group(2)
    job.run(trainer.start, "qwen3", 0)
    job.run(trainer.export, root / "config", False)
    for _ in range(2):
        job.run(trainer.step)
    job.run(trainer.export, root / "second")
    with offline(root / "second", **COMMON) as llm:
        return root / "config", root / "second", trainer.state_of(llm)


def test_an_engine_starts_from_a_trainer_and_follows_it_through_a_restart(lab, folders):
    bare, _, expected = folders
    job, port = lab.group(2), free_port()
    job.run(trainer.start, "qwen3", port, 40)
    source = {"model_loader_extra_config": {"address": f"127.0.0.1:{port}"}}
    with offline(bare, load_format="tensor_spaces", **source, **COMMON, **BACKEND) as llm:
        first = trainer.state_of(llm)
        job.run(trainer.step)
        assert update(llm) == 41 and llm.get_weight_version() == "41"
        assert (latest := trainer.state_of(llm)) != first

        for rank in job:
            rank.kill()
        with pytest.raises(spaces.SpacesError, match="is as it was.*is unavailable"):
            update(llm, timeout=1)
        assert llm.get_weight_version() == "41" and trainer.state_of(llm) == latest

        (job := lab.group(2)).run(trainer.start, "qwen3", port)
        for _ in range(2):
            job.run(trainer.step)
        assert update(llm, min_version=2) == 2 and trainer.state_of(llm) == expected


def test_with_no_plan_whole_tensors_arrive_and_a_failure_is_repaired(folders, monkeypatch):
    bare, second, expected = folders
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")
    spaces.load(weights := {}, second)
    noise = {name: torch.rand_like(tensor) for name, tensor in weights.items()}
    # It comes after two of the three tensors that vLLM fuses.
    noise["model.layers.1.self_attn.r_unknown.weight"] = torch.zeros(1)
    with spaces.Spaces() as space, offline(bare, load_format="dummy", **COMMON, **BACKEND) as llm:
        space.snapshot({"good": weights, "bad": noise})
        with pytest.raises(spaces.SpacesError, match="r_unknown"):
            update(llm, space.address, prefix="bad.")
        assert llm.get_weight_version() == "incomplete"
        with pytest.raises(spaces.SpacesError, match="Check `prefix`"):
            update(llm, prefix="", exclude=["bad.*"])
        assert update(llm, prefix="good.") == 0 and trainer.state_of(llm) == expected
        for left_out, named in (
            ("*.1.*", "layers.1.self_attn.qkv_proj"),
            ("*.1.self_attn.v_proj.*", "v_proj"),
        ):
            with pytest.raises(spaces.SpacesError, match=named):
                update(llm, exclude=[left_out])
        assert update(llm, exclude=[]) == 0 and trainer.state_of(llm) == expected


def test_an_engine_takes_deltas_and_relays_them(folders, monkeypatch):
    bare, second, expected = folders
    monkeypatch.setenv("SPACES_ROUTES", "stream")
    spaces.load(weights := {}, second)
    weights = {name: tensor.bfloat16() for name, tensor in weights.items()}
    earlier = {name: tensor.clone() for name, tensor in weights.items()}
    for tensor in earlier.values():
        tensor.view(-1)[::50] += 1
    nbytes = sum(tensor.nbytes for tensor in weights.values())
    with (
        spaces.Spaces() as space,
        offline(bare, load_format="dummy", **COMMON, **BACKEND) as first,
        offline(bare, load_format="dummy", **COMMON, **BACKEND) as follower,
    ):
        with pytest.raises(spaces.SpacesError, match="true or false"):
            update(first, space.address, delta="yes")
        space.snapshot(earlier, version=1, delta=True)
        for llm in first, follower:
            assert update(llm, space.address, delta=True, relay=True) == 1
        assert (served := space.metrics()["bytes_served"]) == nbytes
        space.snapshot(weights, version=2, delta=True)
        assert update(first) == update(follower, version=2) == 2
        assert space.metrics()["bytes_served"] - served < nbytes / 20
        assert trainer.state_of(first) == trainer.state_of(follower) == expected
        space.snapshot({"optim.step": torch.ones(1)}, version=3)
        assert update(first, timeout=20) == 2
