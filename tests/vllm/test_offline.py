"""`vllm.LLM` in bfloat16, with a dense model on one worker."""

import copy

import pytest
import torch

import spaces
from spaces.integrations.vllm import update, verify
from tests.integrations.test_engine_feeds import SCHEMES, write_fp8
from tests.lora.models import perturb
from tests.ports import free_port
from tests.vllm import trainer
from tests.vllm.engines import offline

pytestmark = pytest.mark.timeout(600)

COMMON = {"dtype": "bfloat16", "skip_tokenizer_init": True}
BACKEND = {"weight_transfer_config": {"backend": "tensor_spaces"}}
KEPT, DOWN = "model.layers.0.input_layernorm.weight", "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def folders(module_lab, tmp_path_factory):
    """Gives a folder with no weights, and one of version 2."""
    root, job = tmp_path_factory.mktemp("dense"), module_lab.group(2)
    job.run(trainer.start, "qwen3", 0)
    job.run(trainer.export, root / "config", False)
    for _ in range(2):
        job.run(trainer.step)
    job.run(trainer.export, root / "second")
    return root / "config", root / "second"


@pytest.fixture(scope="module")
def from_files(folders):
    """An engine of version 2, and its state at the start."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPACES_ROUTES", "stream")
        kept = {"sleep_preserve_parameter_names": [KEPT]}
        with offline(folders[1], **kept, **COMMON, **BACKEND) as llm:
            patch.undo()
            yield llm, trainer.state_of(llm)


def weights_in(folder):
    spaces.load(weights := {}, folder)
    return {name: tensor.bfloat16() for name, tensor in weights.items()}


def test_an_engine_of_files_is_verified_and_refuses_before_it_writes(folders, from_files):
    (llm, expected), weights = from_files, weights_in(folders[1])
    other = weights | {DOWN: weights[DOWN] + 1}
    with spaces.Spaces() as space:
        space.snapshot({"same": weights, "other": other, "stray": other | {"v_head": other[KEPT]}})
        assert verify(llm, space.address, prefix="same.") == 0
        with pytest.raises(spaces.WeightsDifferError, match=DOWN):
            verify(llm, space.address, prefix="other.")
        for mistake, cause in (
            ({"prefix": "stray."}, "v_head"),
            ({"prefix": "other.", "exclude": ["*.1.*"]}, "layers.1"),
            ({"prefix": "other.", "exclude": ["*.1.self_attn.v_proj.*"]}, "v_proj"),
        ):
            with pytest.raises(spaces.SpacesError, match=f"is as it was.*{cause}"):
                update(llm, space.address, **mistake)
        llm.sleep()
        with pytest.raises(spaces.SettingError, match="is as it was.*asleep"):
            update(llm, space.address, prefix="other.")
        llm.wake_up()
        assert trainer.state_of(llm) == expected

        update(llm, space.address, prefix="other.", exclude=[KEPT])
        assert verify(llm) == 0 and trainer.state_of(llm) != expected
        llm.collective_rpc("reset_weights")
        with pytest.raises(spaces.WeightsDifferError, match="embed_tokens"):
            verify(llm)
        update(llm, prefix="same.", exclude=["optim.*"])
        assert trainer.state_of(llm) == expected


def test_an_engine_starts_from_a_trainer_and_follows_it_through_a_restart(lab, folders, from_files):
    bare, expected = folders[0], from_files[1]
    job, port = lab.group(2), free_port()
    job.run(trainer.start, "qwen3", port, 40)
    source = {"model_loader_extra_config": {"address": f"127.0.0.1:{port}"}}
    with offline(bare, load_format="tensor_spaces", **source, **COMMON, **BACKEND) as llm:
        first = trainer.state_of(llm)
        assert verify(llm) == 40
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


def test_a_peft_trainer_feeds_an_engine_with_lora(folders, from_files):
    """With LoRA, vLLM makes no plan, and reloads one layer at a time."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    plain, base = from_files[0], AutoModelForCausalLM.from_pretrained(folders[1])
    model = get_peft_model(base, LoraConfig(r=32, target_modules="all-linear"))
    with (
        spaces.Spaces() as space,
        offline(folders[1], enable_lora=True, **COMMON, **BACKEND) as llm,
    ):
        states = [from_files[1]]
        for step, mode in enumerate(("adapter", None, "merge", "adapter"), 1):
            perturb(model, step)
            space.snapshot(copy.deepcopy(model).merge_and_unload(), "by peft.", version=step)
            update(plain, space.address, prefix="by peft.")
            states.append(trainer.state_of(plain))
            space.snapshot(model, f"{mode}.", lora=mode, version=step)
            assert update(llm, space.address, prefix=f"{mode}.") == verify(llm) == step
            assert unwrapped(trainer.state_of(llm)) == states[-1] != states[-2]

        # Only the loader refuses this one. It comes amid the tensors that vLLM fuses.
        noise = {name: torch.rand_like(one) for name, one in weights_in(folders[1]).items()}
        space.snapshot(noise | {"model.layers.1.self_attn.qkv_proj.weight": torch.ones(1)}, "bad.")
        with pytest.raises(spaces.SpacesError, match="incomplete"):
            update(llm, prefix="bad.")
        assert llm.get_weight_version() == "incomplete"
        update(llm, prefix="adapter.")
        assert unwrapped(trainer.state_of(llm)) == states[-1]


def unwrapped(state):
    (checksums,), tokens = state
    return [{name.replace(".base_layer", ""): one for name, one in checksums.items()}], tokens


def test_one_engine_takes_deltas_and_one_of_fp8_takes_bf16(folders, from_files, tmp_path):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folders[1], dtype=torch.bfloat16)
    write_fp8(model, tmp_path, *SCHEMES["tensor"])
    (first, expected), weights = from_files, weights_in(folders[1])
    earlier = {name: tensor.clone() for name, tensor in weights.items()}
    for tensor in earlier.values():
        tensor.view(-1)[::50] += 1
    # On the other routes, a reader copies by itself and reports its bytes a moment later.
    with spaces.Spaces(routes=["stream"]) as space, offline(tmp_path, **COMMON, **BACKEND) as llm:
        of_files = trainer.state_of(llm)
        with pytest.raises(spaces.SpacesError, match="true or false"):
            update(first, space.address, delta="yes")
        space.snapshot(earlier, version=1, delta=True)
        assert update(first, space.address, prefix="", delta=True, relay=True) == 1
        assert update(llm, space.address) == verify(llm) == 1
        assert trainer.state_of(llm) != of_files

        served = space.metrics()["bytes_served"]
        space.snapshot(weights, version=2, delta=True)
        assert update(first) == 2 and trainer.state_of(first) == expected
        nbytes = sum(tensor.nbytes for tensor in weights.values())
        assert space.metrics()["bytes_served"] - served < nbytes / 20
        with pytest.raises(spaces.WeightsDifferError, match="embed_tokens"):
            verify(llm)
        assert update(llm) == verify(llm) == 2 and trainer.state_of(llm) == of_files
        space.snapshot({"optim.step": torch.ones(1)}, version=3)
        assert update(first, timeout=20) == 2
