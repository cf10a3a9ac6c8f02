"""`SpacesTrainer` and an accelerate loop under DeepSpeed."""

import importlib

import pytest
import torch

import spaces
from tests.frameworks.deepspeed import jobs
from tests.integrations import test_accelerate as loops
from tests.integrations import trainers
from tests.integrations.test_trainer_checkpoints import RANDOM, ROUNDING, train_for_the_best
from tests.integrations.trainers import assert_same, run


@pytest.fixture(scope="module")
def two(module_lab):
    job = module_lab.group(2)
    job.run(lambda me: importlib.import_module("tests.frameworks.deepspeed.cpu") and None)
    return job


def zero(stage, **more):
    sizes = {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 10, **sizes},
        **more,
    }


BF16 = {"bf16": {"enabled": True}}
WARMUP = dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps"), "auto")
OWN_SCHEDULE = {"scheduler": {"type": "WarmupLR", "params": WARMUP}}
CASES = {
    "stage 1 with DeepSpeed's scheduler": {"deepspeed": zero(1, **OWN_SCHEDULE), "warmup_steps": 9},
    "stage 2 in bf16": {"deepspeed": zero(2, **BF16), "bf16": True},
    "stage 3 in bf16": {"deepspeed": zero(3, **BF16), "bf16": True},
    "stage 3 with LoRA": {"deepspeed": zero(3), "model": RANDOM | {"lora": True}},
}


@pytest.mark.parametrize("case", CASES)
def test_a_resumed_run_is_the_run_that_never_stopped(two, tmp_path, case):
    same = {"model": RANDOM, "save_steps": 5} | CASES[case]
    whole = run(two, tmp_path / "stock", stock=True, save_strategy="no", **same)
    run(two, tmp_path, stop=5, **same)
    assert_same(run(two, tmp_path, resume=True, **same), whole, first=5)
    with spaces.open_checkpoint(tmp_path / "step-7") as saved:
        assert any("mlp" in name for name in saved.names()) != ("LoRA" in case)


def test_a_run_moves_between_stage_3_and_fsdp2(two, tmp_path):
    same = {"max_grad_norm": 0, "save_steps": 2}
    stage_3 = same | {"deepspeed": zero(3, gradient_clipping=0)}
    whole = run(two, tmp_path / "stock", stock=True, save_strategy="no", **same)
    run(two, tmp_path, stop=2, **stage_3)
    run(two, tmp_path, resume=True, stop=4, fsdp=True, **same)
    assert_same(run(two, tmp_path, resume=True, **stage_3), whole, 4, ROUNDING)


def test_a_stock_checkpoint_resumes(two, tmp_path):
    same = {"model": RANDOM, "save_steps": 5, "deepspeed": zero(2)}
    whole = run(two, tmp_path / "stock", stock=True, **same)
    assert_same(run(two, tmp_path, resume=tmp_path / "stock/checkpoint-5", **same), whole, first=5)


def test_the_best_step_is_loaded_at_the_end(two, tmp_path):
    options = CASES["stage 3 in bf16"] | {"max_steps": 3, "save_total_limit": 1}
    result, best = two.run(train_for_the_best, tmp_path, options)[0]
    torch.testing.assert_close(result.weights, best, rtol=0, atol=0)


def publish(me, folder):
    from spaces.integrations.transformers import PublishCallback

    trainer = trainers.make_trainer(folder, deepspeed=zero(3), max_steps=2, save_only_model=True)
    with spaces.Spaces() as space:
        trainer.add_callback(PublishCallback(space, every=1))
        weights = trainers.finish(trainer).weights
        torch.distributed.barrier()
        pulled, loaded = ({key: -value for key, value in weights.items()} for _ in range(2))
        assert space.pull(pulled).version == 2
    spaces.load(loaded, folder / "step-2", prefix="model.")
    torch.testing.assert_close([pulled, loaded], [weights] * 2, rtol=0, atol=0)


def test_stage_3_publishes_and_saves_its_weights_alone(two, tmp_path):
    two.run(publish, tmp_path)


@pytest.mark.parametrize("schedule", ["the loop's", "the config's"])
def test_a_resumed_accelerate_loop_is_the_loop_that_never_stopped(two, tmp_path, schedule):
    warmup = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 9}}
    config = zero(3) if schedule == "the loop's" else zero(1, scheduler=warmup)
    same = {"dropout": 0.3, "deepspeed": config}
    whole = loops.run(two, tmp_path / "whole", **same)
    loops.run(two, tmp_path, 5, **same)
    assert_same(loops.run(two, tmp_path, **same), whole, first=5)


def test_an_engine_does_not_take_a_count_that_accelerate_has_multiplied(two, tmp_path):
    def resume(me):
        model = trainers.make_model(seed=1)
        engine = jobs.make_engine(
            2,
            "fp32",
            model=model,
            optimizer=lambda model: torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.0),
            schedule=lambda optimizer: torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 7),
            train_batch_size=4,
        )
        assert spaces.Checkpoints(tmp_path).restore({"model": engine}) == 2
        losses = []
        for step in range(engine.global_steps, 7):
            rows = trainers.DATA[step % 4 * 4 :][:4][me.rank :: 2]
            tokens = torch.stack([row["input_ids"] for row in rows])
            loss = engine(tokens, labels=tokens).loss
            engine.backward(loss)
            engine.step()
            losses.append(jobs.mean(loss))
        return losses

    whole = loops.run(two, tmp_path / "whole", shuffle=False)
    loops.run(two, tmp_path, 2, shuffle=False)
    assert two.run(resume)[0] == pytest.approx(whole.losses[2:], abs=ROUNDING)
