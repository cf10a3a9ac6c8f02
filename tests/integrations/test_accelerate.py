"""Checkpoints of a plain accelerate loop."""

import os
import signal
from types import SimpleNamespace

import pytest
import torch

import spaces
from tests.integrations import trainers
from tests.integrations.trainers import assert_same
from tests.ranks import inject_for_good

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


def prepare(seed=0, dropout=0.0, fsdp=False, seedable=False, shuffle=True, own=None, **options):
    """Every step takes four samples, and the rate falls as Trainer's does over seven steps.

    With `own`, the scheduler is not prepared, but "registered" or "forgotten".
    """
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
    if own is not None:
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        if own == "registered":
            accelerator.register_for_checkpointing(scheduler)
        stepper = SimpleNamespace(step=lambda: accelerator.sync_gradients and scheduler.step())
        return accelerator, model, optimizer, stepper, loader
    return accelerator, *accelerator.prepare(model, optimizer, scheduler, loader)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def loop(me, folder, last, options):
    from spaces.integrations.accelerate import Checkpoints

    # A job that resumes starts from other weights, and with another seed.
    seed = options.pop("seed", int(bool(spaces.Checkpoints(folder).steps())))
    killed_in = options.pop("killed_in", None)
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
                if step == killed_in:
                    checkpoints.wait()
                    inject_for_good(me, "save.written", die)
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


def test_a_loop_that_is_killed_in_a_save_resumes_from_the_save_before(one, lab, tmp_path):
    whole = run(one, tmp_path / "whole", dropout=0.3)
    with pytest.raises(EOFError):
        run(lab.process(), tmp_path, dropout=0.3, killed_in=6)
    assert_same(run(one, tmp_path, dropout=0.3), whole, first=5)


@pytest.mark.parametrize("shuffle", [True, None], ids=["shuffled", "iterable"])
def test_a_loop_moves_between_layouts_and_world_sizes(one, two, tmp_path, shuffle):
    whole = run(one, tmp_path / "whole", shuffle=shuffle)
    run(two, tmp_path, 2, fsdp=True, shuffle=shuffle)
    run(one, tmp_path, 5, shuffle=shuffle)
    assert_same(run(two, tmp_path, shuffle=shuffle), whole, 5, ROUNDING)


@pytest.mark.parametrize("own", [None, "registered"])
def test_a_run_moves_between_trainer_and_a_loop(one, tmp_path, own):
    same = {"train_sampling_strategy": "sequential", "max_grad_norm": 0}
    whole = trainers.run(one, tmp_path / "stock", stock=True, save_strategy="no", **same)
    trainers.run(one, tmp_path, stop=2, **same)
    losses = run(one, tmp_path, 5, shuffle=False, own=own).losses
    assert losses == pytest.approx(whole.losses[2:5], abs=1e-4)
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


def test_a_scheduler_is_saved_or_refused(one, tmp_path):
    whole = run(one, tmp_path / "whole", own="registered")
    with pytest.raises(spaces.SettingError, match="scheduler.*register_for_checkpointing"):
        run(one, tmp_path, own="forgotten")
    run(one, tmp_path, 2, own="registered")
    assert_same(run(one, tmp_path, own="registered"), whole, first=2)


def test_a_scheduler_cannot_go_back_to_a_step_that_has_no_state_for_it(one, tmp_path):
    def go_back(me):
        from spaces.integrations.accelerate import Checkpoints

        accelerator, model, optimizer, scheduler, _ = prepare()
        spaces.Checkpoints(tmp_path).save({"model": model, "optimizer": optimizer}, 0)
        optimizer.optimizer.step()
        scheduler.scheduler.step()
        with pytest.raises(spaces.LayoutError, match="cannot go back to 0"):
            Checkpoints(accelerator, tmp_path).restore()

    one.run(go_back)
