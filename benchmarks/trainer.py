"""Saves and resumes under Hugging Face's Trainer, accelerate and Lightning, beside their own."""

from __future__ import annotations

import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import spaces
from benchmarks.harness import Row, Table, Timings, forget_freed_memory, slowest

_STEPS = 3
_DATA = [dict.fromkeys(("input_ids", "labels"), torch.arange(2) + n) for n in range(16)]
# For "save" and for "resume", the seconds of each contender.
Results = dict[str, Timings]


class _Resumed(Exception):
    pass


def _model(width: int, layers: int) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM
    from transformers.initialization import no_init_weights

    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    with no_init_weights():
        model = LlamaForCausalLM(LlamaConfig(vocab_size=512, num_attention_heads=4, **sizes))
    for param in model.parameters():
        param.detach().fill_(0.01)
    return model


def _timed(work: Callable[[], object]) -> float:
    """Until all ranks can go on, since the next step waits for the slowest."""
    dist.barrier()
    started = time.perf_counter()
    work()
    dist.barrier()
    return time.perf_counter() - started


def _counted(work: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
    def run(*args: Any, **options: Any) -> Any:
        results: list[Any] = []
        seconds.append(_timed(lambda: results.append(work(*args, **options))))
        return results[0]

    return run


def _last_weight(model: Any) -> torch.Tensor:
    weight = list(model.parameters())[-1].detach()
    return (weight.to_local() if hasattr(weight, "to_local") else weight).clone()


def _under_trainer(is_ours: bool, sizes: Any, fsdp: bool, folder: Path) -> tuple[float, float]:
    from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

    from spaces.integrations.transformers import SpacesTrainer
    from tests.integrations.trainers import reset_accelerate

    saves: list[float] = []

    class Timed(SpacesTrainer if is_ours else Trainer):
        def _maybe_log_save_evaluate(self, *args: Any, **options: Any) -> None:
            work = super()._maybe_log_save_evaluate
            if self.control.should_save:
                saves.append(_timed(lambda: work(*args, **options)))
                if is_ours:
                    # A real run's saves are minutes apart.
                    self.checkpoints.wait()

    class Stop(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            raise _Resumed

    def make(*callbacks: Any) -> Any:
        size = reset_accelerate()
        sharded = {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}
        arguments = TrainingArguments(
            str(folder),
            max_steps=_STEPS,
            save_steps=1,
            save_total_limit=1,
            use_cpu=True,
            per_device_train_batch_size=1,
            report_to=[],
            disable_tqdm=True,
            **({"fsdp": True, "fsdp_config": sharded} if fsdp else {}),
            ddp_backend="gloo" if size > 1 else None,
        )
        trainer = Timed(_model(*sizes), arguments, train_dataset=_DATA, callbacks=list(callbacks))
        trainer.remove_callback(PrinterCallback)
        return trainer

    def start(trainer: Any, resume: bool) -> None:
        try:
            trainer.train(resume)
        except _Resumed:
            return

    trainer = make()
    trainer.train()
    expected, trainer = _last_weight(trainer.model), None
    trainer, shared = make(Stop()), list[float]()
    forget_freed_memory()
    for name in ("free_memory", "prepare"):
        setattr(trainer.accelerator, name, _counted(getattr(trainer.accelerator, name), shared))
    seconds = _timed(lambda: start(trainer, True)) - sum(shared)
    if not torch.equal(_last_weight(trainer.model), expected):
        raise RuntimeError("The resume gave other weights")
    return saves[-1], seconds


def _under_accelerate(is_ours: bool, sizes: Any, fsdp: bool, folder: Path) -> tuple[float, float]:
    import accelerate

    from spaces.integrations.accelerate import Checkpoints
    from tests.integrations.trainers import reset_accelerate

    def make() -> tuple[Any, Any, Any]:
        reset_accelerate()
        wrapping = {"fsdp_version": 2, "auto_wrap_policy": "transformer_based_wrap"}
        plugin = accelerate.FullyShardedDataParallelPlugin(**wrapping) if fsdp else None
        accelerator, model = accelerate.Accelerator(cpu=True, fsdp_plugin=plugin), _model(*sizes)
        return accelerator, *accelerator.prepare(model, torch.optim.AdamW(model.parameters()))

    accelerator, model, optimizer = make()
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    optimizer.step()
    optimizer.zero_grad()
    with Checkpoints(accelerator, folder, keep=1) as checkpoints:
        for step in range(_STEPS):
            ours = lambda: checkpoints.save_async(step)  # noqa: B023, E731
            save = _timed(ours if is_ours else lambda: accelerator.save_state(str(folder)))
            checkpoints.wait()
    expected = _last_weight(model)
    accelerator.free_memory()
    accelerator, model, optimizer = make()
    forget_freed_memory()
    restore = Checkpoints(accelerator, folder).restore
    seconds = _timed(restore if is_ours else lambda: accelerator.load_state(str(folder)))
    if not torch.equal(_last_weight(model), expected):
        raise RuntimeError("The resume gave other weights")
    return save, seconds


def _under_lightning(is_ours: bool, sizes: Any, _: bool, folder: Path) -> tuple[float, float]:
    import lightning
    from lightning.pytorch.strategies import ModelParallelStrategy
    from torch.distributed.fsdp import fully_shard

    from spaces.integrations.lightning import SpacesStrategy

    class Net(lightning.LightningModule):
        def configure_model(self) -> None:
            self.model = fully_shard(_model(*sizes), mesh=self.device_mesh["data_parallel"])

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters())

        def training_step(self, batch: Any) -> Any:
            return self.model(**batch).loss

    def fit(resume: Path | None = None) -> tuple[Any, float]:
        kind, size = SpacesStrategy if is_ours else ModelParallelStrategy, dist.get_world_size()
        strategy, seconds = kind(data_parallel_size=size, tensor_parallel_size=1), list[float]()
        strategy.load_checkpoint = _counted(strategy.load_checkpoint, seconds)
        trainer = lightning.Trainer(
            accelerator="cpu", devices=size, strategy=strategy, max_steps=1, barebones=True
        )
        forget_freed_memory()
        trainer.fit(Net(), torch.utils.data.DataLoader(_DATA), ckpt_path=resume)
        return trainer, sum(seconds)

    # Lightning would start ranks of its own, unless it believes that torchrun has done so.
    os.environ.update(TORCHELASTIC_RUN_ID="benchmark", GROUP_RANK="0")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    trainer = fit()[0]
    saves = [_timed(partial(trainer.save_checkpoint, folder / str(n))) for n in range(_STEPS)]
    expected, trainer = _last_weight(trainer.model), None
    trainer, seconds = fit(folder / "0")
    if not torch.equal(_last_weight(trainer.model), expected):
        raise RuntimeError("The resume gave other weights")
    return saves[-1], seconds


def _rounds(job: Any, sizes: Any, fsdp: bool, rounds: int, folder: Path) -> Results:
    results: Results = {work: {"ours": [], "stock": []} for work in ("save", "resume")}
    for turn in range(2 * rounds):
        name = ("ours", "stock", "stock", "ours")[turn % 4]
        for work, seconds in zip(results, job(name == "ours", sizes, fsdp, folder / str(turn))):
            results[work][name].append(seconds)
        dist.barrier()
        if dist.get_rank() == 0:
            shutil.rmtree(folder / str(turn))
    return results


def checkpoints(smoke: bool) -> Table:
    """A Llama in float32 with AdamW, 630 MB in all. Only our side checks its files.

    A save is a run's third. Trainer's resume lasts from the call of `train` until training begins,
    without the garbage collection and the wrapping of the model, which any start has.
    """
    sizes, rounds, rows = (16, 1) if smoke else (704, 8), 2 if smoke else 3, []
    frameworks = {"Trainer": _under_trainer, "accelerate": _under_accelerate}
    layouts = {"one rank": (1, False), "FSDP2 on 2 ranks": (2, True)}
    for layout, (size, fsdp) in list(layouts.items())[: 1 if smoke else None]:
        if fsdp or smoke:
            frameworks["Lightning"] = _under_lightning
        with tempfile.TemporaryDirectory(prefix="spaces-trainer-") as scratch:
            arguments = list(frameworks.values()), sizes, fsdp, rounds, Path(scratch)
            ranks = spaces.dist_run(_all_rounds, size, arguments)
        for at, framework in enumerate(frameworks):
            # Lightning deletes the old checkpoint after a save, so ours waits for the disk too.
            blocking = 2.0 if framework == "Lightning" else 5.0
            for work, what, target in (
                ("save", "a save blocks", blocking),
                ("resume", "resume", 2.0),
            ):
                timings = slowest([own[at][work] for own in ranks])
                timings["its own"] = timings.pop("stock")
                rows.append(
                    Row.of(f"{framework}, {layout}: {what}", timings, "ours", "its own", target)
                )
    return Table.of(rows)


def _all_rounds(
    jobs: list[Any], sizes: Any, fsdp: bool, rounds: int, folder: Path
) -> list[Results]:
    return [_rounds(job, sizes, fsdp, rounds, folder) for job in jobs]
