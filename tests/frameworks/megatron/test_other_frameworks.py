"""A run moves between Megatron and other frameworks. The oracle is a run that never stops."""

import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import spaces
from tests.frameworks.megatron.test_megatron import runs

pytestmark = pytest.mark.timeout(600)

STEPS = 8
# The Makefile installs each framework's folder beside the others.
DEEPSPEED = Path(*find_spec("megatron").submodule_search_locations).parents[1] / "deepspeed"


def start(me, root):
    """Saves step 2. Gives the config, and the rate and the loss of each step."""
    run, rates, losses = runs().Run(tp=2, rows=50), [], []
    for step in range(STEPS + 1):
        if step == 2:
            spaces.Checkpoints(root).save(run.state, step)
        rates.append(run.optimizer.param_groups[0]["lr"])
        losses.append(run.step(step))
    return run.state.config, rates, losses[:STEPS]


def build(config, rates):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(config)
    groups = [{"params": [p for p in model.parameters() if p.ndim == n]} for n in (1, 2)]
    optimizer = torch.optim.AdamW(groups, lr=1.0)
    return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: rates[n])


def in_trainer(me, root, config, rates):
    from transformers import TrainingArguments

    from spaces.integrations.transformers import SpacesTrainer
    from tests.integrations import trainers

    trainers.reset_accelerate()
    arguments = TrainingArguments(
        str(root),
        max_steps=5,
        logging_steps=1,
        max_grad_norm=0,
        per_device_train_batch_size=2,
        train_sampling_strategy="sequential",
        use_cpu=True,
        report_to=[],
    )
    rows = torch.cat([runs().batch(step) for step in range(STEPS)])
    data = [{"input_ids": row, "labels": row} for row in rows]
    model, *optimizers = build(config, rates)
    trainer = SpacesTrainer(model, arguments, train_dataset=data, optimizers=optimizers)
    return trainers.finish(trainer, resume=True).losses


def in_zero_3(me, root, config, rates):
    sys.path.append(str(DEEPSPEED))
    jobs = import_module("tests.frameworks.deepspeed.jobs")
    model, optimizer, scheduler = build(config, rates)
    parts = {"model": model, "optimizer": lambda _: optimizer, "schedule": scheduler}
    engine = jobs.make_engine(3, "fp32", train_batch_size=4, **parts)
    checkpoints, losses = spaces.Checkpoints(root), []
    checkpoints.restore({"model": engine})
    while engine.global_steps < 5:
        tokens = runs().batch(engine.global_steps).chunk(2)[me.rank]
        loss = engine(tokens, labels=tokens).loss
        engine.backward(loss)
        engine.step()
        losses.append(jobs.mean(loss))
    checkpoints.save({"model": engine}, 5)
    return losses


def come_back(me, root):
    run = runs().Run(pp=2, rows=50, seed=1, options={"increment": 1})
    return run.train(spaces.Checkpoints(root).restore(run.state), STEPS)


@pytest.mark.parametrize("elsewhere", [in_trainer, in_zero_3])
def test_a_run_leaves_megatron_and_comes_back(lab, tmp_path, elsewhere):
    if elsewhere is in_zero_3 and not DEEPSPEED.is_dir():
        pytest.skip("DeepSpeed is not installed. Run `make frameworks`.")
    job = lab.group(2)
    config, rates, expected = job.run(start, tmp_path)[0]
    losses = job.run(elsewhere, tmp_path, config, rates)[0] + job.run(come_back, tmp_path)[0]
    assert losses == pytest.approx(expected[2:], rel=1e-4)
