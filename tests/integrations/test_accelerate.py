"""Checkpoints of a plain accelerate loop."""

from types import SimpleNamespace

import pytest
import torch

import spaces
from tests.integrations import trainers
from tests.integrations.trainers import assert_same

pytestmark = pytest.mark.slow

ROUNDING = 2e-5


class Counter:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(trainers.DATA)


def prepare(seed=0, dropout=0.0, fsdp=False, seedable=False, shuffle=True, **options):
    """Every step takes four samples, and the rate falls as Trainer's does over seven steps."""
    import accelerate

    size = trainers.reset_accelerate()
    if fsdp:
        options["fsdp_plugin"] = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2)
    if config := options.pop("deepspeed", {}):
        options["deepspeed_plugin"] = accelerate.DeepSpeedPlugin(hf_ds_config=config)
    accelerator = accelerate.Accelerator(
        cpu=True,
        gradient_accumulation_steps=4 // size,
        dataloader_config=accelerate.DataLoaderConfiguration(use_seedable_sampler=seedable),
        **options,
    )
    model = trainers.make_model(seed, dropout).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.0)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 - n / (7 * size))
    data = Stream() if shuffle is None else trainers.DATA
    loader = torch.utils.data.DataLoader(data, batch_size=1, shuffle=shuffle)
    if "scheduler" in config:
        # The engine makes and steps that scheduler, and accelerate never sees it.
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        return accelerator, model, optimizer, SimpleNamespace(step=lambda: None), loader
    return accelerator, *accelerator.prepare(model, optimizer, scheduler, loader)


def loop(me, folder, last, options):
    from spaces.integrations.accelerate import Checkpoints

    # A job that resumes starts from other weights, and with another seed.
    seed = options.pop("seed", int(bool(spaces.Checkpoints(folder).steps())))
    accelerator, model, optimizer, scheduler, loader = prepare(seed, **options)
    counter, losses, total = Counter(), [], 0.0
    accelerator.register_for_checkpointing(counter)
    with Checkpoints(accelerator, folder, keep=2) as checkpoints:
        step = first = checkpoints.restore() or 0
        for batch in checkpoints.batches(loader, epochs=2):
            with accelerator.accumulate(model):
                loss = model(**batch).loss
                accelerator.backward(loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            total += accelerator.reduce(loss.detach(), "sum").item() / 4
            if accelerator.sync_gradients:
                step, counter.count = step + 1, counter.count + 1
                losses, total = [*losses, total], 0.0
                checkpoints.save_async(step)
            if step == last:
                break
    weights = trainers.weights_of(accelerator.unwrap_model(model))
    return SimpleNamespace(losses=losses, first=first, weights=weights, count=counter.count)


def run(job, folder, last=7, **options):
    result = job.run(loop, folder, last, options)
    return result[0] if isinstance(result, list) else result


@pytest.mark.parametrize("layout", ["plain", "seedable", "ddp", "fsdp2"])
def test_a_resumed_loop_is_the_loop_that_never_stopped(one, two, tmp_path, layout):
    job = two if layout in ("ddp", "fsdp2") else one
    same = {"dropout": 0.3, "fsdp": layout == "fsdp2", "seedable": layout == "seedable"}
    whole = run(job, tmp_path / "whole", **same)
    # Step 4 ends an epoch.
    parts = [run(job, tmp_path, last, **same) for last in (2, 4, 5, 7)]
    assert [loss for part in parts for loss in part.losses] == whole.losses
    assert_same(parts[-1], whole, first=5)
    assert parts[-1].count == 7
    assert spaces.Checkpoints(tmp_path).steps() == [6, 7]


@pytest.mark.parametrize("shuffle", [True, None], ids=["shuffled", "iterable"])
def test_a_loop_moves_between_layouts_and_world_sizes(one, two, tmp_path, shuffle):
    whole = run(one, tmp_path / "whole", shuffle=shuffle)
    run(two, tmp_path, 2, fsdp=True, shuffle=shuffle)
    run(one, tmp_path, 5, shuffle=shuffle)
    assert_same(run(two, tmp_path, shuffle=shuffle), whole, 5, ROUNDING)


def test_a_run_moves_between_trainer_and_a_loop(one, tmp_path):
    same = {"train_sampling_strategy": "sequential", "max_grad_norm": 0}
    whole = trainers.run(one, tmp_path / "stock", stock=True, save_strategy="no", **same)
    trainers.run(one, tmp_path, stop=2, **same)
    assert run(one, tmp_path, 5, shuffle=False).losses == pytest.approx(whole.losses[2:5], abs=1e-4)
    assert_same(trainers.run(one, tmp_path, resume=True, **same), whole, 5, ROUNDING)


def refuse(me, folder):
    from spaces.integrations.accelerate import Checkpoints

    accelerator, model, *_ = prepare()
    with pytest.raises(spaces.ArgumentError, match="`accelerator` is a str"):
        Checkpoints("out", accelerator)
    checkpoints = Checkpoints(accelerator, folder)
    checkpoints.save_async(0).result()
    with pytest.raises(spaces.ArgumentError, match="from `accelerator.prepare`"):
        next(checkpoints.batches([1]))
    with accelerator.accumulate(model), pytest.raises(spaces.SettingError, match="accumulated"):
        checkpoints.save_async(1)
    accelerator.register_for_checkpointing(Counter())
    with pytest.raises(spaces.LayoutError, match=r"has \['custom'\]"):
        checkpoints.restore()
    accelerator.register_save_state_pre_hook(print)
    with pytest.raises(spaces.SettingError, match="do not run the hooks"):
        checkpoints.restore()


def test_what_would_lose_state_is_refused(one, tmp_path):
    one.run(refuse, tmp_path)
