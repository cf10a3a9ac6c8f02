"""Checkpoints for a training loop that is written with accelerate."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

import spaces
from spaces.adapters.leaves import flatten
from spaces.adapters.schedulers import is_scheduled
from spaces.integrations import _require, _runs

_require("accelerate", "1.16")

from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils import broadcast_object_list

__all__ = ["Checkpoints"]

_END = object()


class Checkpoints:
    """Saves and restores what `accelerator.save_state` would, as the numbered steps of a run.

    Every rank makes one, and makes the same calls after `accelerator.prepare`. `root`, `keep` and
    the other options are those of `spaces.Checkpoints`, which is the attribute `checkpoints`.
    """

    def __init__(
        self, accelerator: Any, root: str | os.PathLike[str], keep: int | None = 3, **options: Any
    ) -> None:
        if not hasattr(accelerator, "_models"):
            kind = type(accelerator).__name__
            raise spaces.ArgumentError(f"`accelerator` is a {kind}. Pass it, and then the root.")
        _runs.refuse_unknown_backend(accelerator)
        self._accelerator, self._run = accelerator, _runs.Run(root, keep, **options)
        self.checkpoints = self._run.checkpoints
        # Where `batches` is: the seed of the order, the epoch, and the samples taken in that epoch.
        self._position: tuple[int, int, int] | None = None
        # The restored step, if it has no position.
        self._step_without_position = 0

    def __enter__(self) -> Checkpoints:
        return self

    def __exit__(self, *failure: Any) -> None:
        self.checkpoints.__exit__(*failure)

    def save_async(
        self, step: int, *, persist: bool = True, overlap: bool = False
    ) -> spaces.SpacesFuture[spaces.SaveReport]:
        """Copy the state and save it in the background, as `spaces.Checkpoints.save_async` does.

        `step` counts the optimizer's steps. The state may change as soon as the call returns.
        """
        accelerator = self._accelerator
        if accelerator.step % accelerator.gradient_accumulation_steps:
            raise spaces.SettingError(
                "Gradients are being accumulated, and a checkpoint holds none. Save only when "
                "`accelerator.sync_gradients` is true."
            )
        record = {"position": self._position, "paces": tuple(map(self._pace, self._schedulers()))}
        return self._run.save(self._state(), step, record, persist=persist, overlap=overlap)

    def restore(self, path: str | os.PathLike[str] | None = None) -> int | None:
        """Load the run's newest step, or the step at `path`. Gives its number, or None for none."""
        found = self._run.newest() if path is None else self._run.find(os.fspath(path))
        if found is None:
            return None
        state, paces = self._state(), found.record.get("paces")
        saved = set(found.record.get("keys", ()))
        schedulers, keys = self._schedulers(), self._scheduler_keys()
        differing = sorted((saved ^ state.keys()) - _runs.OPTIONAL)
        if paces is None or len(paces) == len(schedulers):
            differing = [key for key in differing if not key.startswith("scheduler")]
        if paces is not None and differing:
            raise spaces.LayoutError(
                f"Only one of step {found.step} and this job has {differing}. "
                "Prepare and register the same objects as the job that saved it."
            )
        if found.record and "optimizer" in differing and "optimizer" in state:
            raise spaces.CheckpointError(
                f"Step {found.step} has no optimizer. Load its weights with `spaces.load`."
            )
        with ExitStack() as stack:
            for index, (key, scheduler) in enumerate(zip(keys, schedulers)):
                pace = self._pace(scheduler)[0]
                if paces is None:
                    steps = found.step
                elif paces[index][0] != pace or key not in saved:
                    steps = paces[index][1] // paces[index][0]
                else:
                    continue
                del state[key]
                stack.enter_context(_runs.replayed(scheduler, steps * pace))
            if paces is None:
                for scheduler in self._registered_schedulers():
                    stack.enter_context(_runs.replayed(scheduler, found.step))
            self._run.load(state, found)
        self._accelerator.step = 0
        self._position = found.record.get("position")
        self._step_without_position = 0 if self._position else found.step
        return found.step

    def batches(self, loader: Any, epochs: int = 1) -> Iterator[Any]:
        """Yield a prepared loader's batches for so many epochs, from where the restored step was.

        Use it for one loader. Each save records how far it has got. A shuffled order depends only
        on the run's first seed and the epoch, and so is the same on any number of ranks.
        """
        if getattr(loader, "use_stateful_dataloader", True):
            raise spaces.ArgumentError(
                "`batches` takes a loader from `accelerator.prepare`. A stateful loader is saved "
                "with the rest, so iterate over that one directly."
            )
        sampler, size = _sampler(loader), self._batch_size(loader)
        seed, first, taken = self._position or self._start(loader, sampler)
        if taken % size:
            raise spaces.SettingError(
                f"The run has taken {taken} samples of its epoch, which batches of {size} over all "
                "ranks cannot skip. Choose a batch size that divides that number."
            )
        for epoch in range(first, epochs):
            if hasattr(sampler, "initial_seed"):
                sampler.initial_seed = seed
            elif hasattr(sampler, "generator"):
                sampler.generator = torch.Generator().manual_seed(seed + epoch)
            rest = self._accelerator.skip_first_batches(loader, taken // size) if taken else loader
            loader.set_epoch(epoch)
            rest.set_epoch(epoch)
            before, batches = spaces.RandomState().state_dict(), iter(rest)
            batch = next(batches, _END)
            if taken:
                # Starting a loader draws random numbers, which the run that never stopped did not.
                spaces.RandomState().load_state_dict(before)
            while batch is not _END:
                taken += size
                self._position = seed, epoch, taken
                yield batch
                batch = next(batches, _END)
            taken, self._position = 0, (seed, epoch + 1, 0)

    def wait(self) -> None:
        """Wait for the last save, and raise its failure."""
        self.checkpoints.wait()

    def _start(self, loader: Any, sampler: Any) -> tuple[int, int, int]:
        own = getattr(sampler, "initial_seed", torch.initial_seed())
        seed, step = broadcast_object_list([own % 2**62])[0], self._step_without_position
        accumulation = self._accelerator.gradient_accumulation_steps
        try:
            epoch, step = divmod(step, -(-len(loader) // accumulation))
        except TypeError:
            epoch = 0
        return seed, epoch, step * accumulation * self._batch_size(loader)

    def _batch_size(self, loader: Any) -> int:
        """The samples that all ranks together take in one batch."""
        try:
            return int(loader.total_batch_size)
        except (AttributeError, TypeError):
            # accelerate cannot tell this for an iterable dataset, or for batches of any size.
            own = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None) or 1
            accelerator = self._accelerator
            return int(own * (1 if accelerator.split_batches else accelerator.num_processes))

    def _schedulers(self) -> list[Any]:
        """accelerate does not list a scheduler that only DeepSpeed's config asks for."""
        own = vars(self._accelerator)
        found = list(own["_schedulers"])
        if self._accelerator.distributed_type == "DEEPSPEED":
            listed = [None, *map(_runs.unwrapped, found)]
            inner = (getattr(engine, "lr_scheduler", None) for engine in own["_models"])
            found += (scheduler for scheduler in inner if scheduler not in listed)
        return found

    def _registered_schedulers(self) -> list[Any]:
        """The schedulers that are registered for checkpointing, and not prepared."""
        prepared = list(map(_runs.unwrapped, self._schedulers()))
        objects = vars(self._accelerator)["_custom_objects"]
        return [one for one in objects if isinstance(one, LRScheduler) and one not in prepared]

    def _scheduler_keys(self) -> list[str]:
        """Other frameworks step their "scheduler" once, and must not load a multiplied count."""
        paces = (self._pace(scheduler)[0] for scheduler in self._schedulers())
        return [
            _key("scheduler", index) + (f"_times_{pace}" if pace > 1 else "")
            for index, pace in enumerate(paces)
        ]

    def _refuse_unlisted_scheduler(self) -> None:
        own = vars(self._accelerator)
        if self._schedulers() or not any(map(is_scheduled, own["_optimizers"])):
            return
        keys = (key for one in own["_custom_objects"] for key in flatten({"": one.state_dict()}))
        if not any(key.endswith("last_epoch") for key in keys):
            raise spaces.SettingError(
                "The optimizer has a scheduler that accelerate does not know, so a resumed run "
                "would start its schedule again. Pass it to `accelerator.register_for_"
                "checkpointing`."
            )

    def _pace(self, scheduler: Any) -> tuple[int, int]:
        """How often accelerate steps a scheduler for each optimizer step, and has done so far."""
        # DeepSpeed's wrapper is a subclass, and its engine steps the scheduler once.
        is_repeated = type(scheduler) is AcceleratedScheduler and scheduler.step_with_optimizer
        is_repeated = is_repeated and not scheduler.split_batches
        count = getattr(_runs.unwrapped(scheduler), "last_epoch", 0)
        return self._accelerator.num_processes if is_repeated else 1, count

    def _state(self) -> dict[str, Any]:
        own = vars(self._accelerator)
        if own["_save_model_state_pre_hook"] or own["_load_model_state_pre_hook"]:
            raise spaces.SettingError(
                "These checkpoints do not run the hooks of `save_state` and `load_state`. Remove "
                "them, and pass what they saved to `accelerator.register_for_checkpointing`."
            )
        if not own["_models"]:
            raise spaces.SettingError("There is no model yet. Call `accelerator.prepare` first.")
        self._refuse_unlisted_scheduler()
        loaders = [loader for loader in own["_dataloaders"] if loader.use_stateful_dataloader]
        kinds = {
            "model": own["_models"],
            "optimizer": own["_optimizers"],
            "loader": map(spaces.PerRank, loaders),
            "custom": (spaces.PerRank(one, resize=_from_rank_0) for one in own["_custom_objects"]),
            "scaler": filter(None, [self._accelerator.scaler]),
            "rng": [spaces.RandomState()],
        }
        state = {_key(kind, at): one for kind, some in kinds.items() for at, one in enumerate(some)}
        state |= zip(self._scheduler_keys(), self._schedulers())
        if self._accelerator.distributed_type == "DEEPSPEED":
            if len(own["_models"]) > 1:
                raise spaces.SettingError(
                    "This accelerator has several DeepSpeed engines. Pass each under a key of its "
                    "own to `spaces.Checkpoints`."
                )
            state |= _runs.deepspeed_parts(state["model"])
        return state


def _key(kind: str, index: int) -> str:
    return f"{kind}_{index}" if index else kind


def _sampler(loader: Any) -> Any:
    """The sampler that orders the samples, beneath the wrappers that batch and shard them."""
    is_outer = hasattr(loader.sampler, "batch_size") or loader.batch_sampler is None
    sampler = loader.sampler if is_outer else loader.batch_sampler
    while hasattr(sampler, "batch_sampler") or hasattr(sampler, "sampler"):
        sampler = sampler.batch_sampler if hasattr(sampler, "batch_sampler") else sampler.sampler
    return sampler


def _from_rank_0(saved: list[Any], rank: int, world_size: int) -> Any:
    """On another number of ranks, all get rank 0's, as they always do from `load_state`."""
    return saved[0]
