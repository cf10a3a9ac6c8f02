"""The state of a torchtitan job, as it is saved and as it is loaded from any checkpoint.

A step of this plug-in has the keys "model", "optimizer", "rng", a record, and the other keys of
torchtitan. A stock step has the model's keys at its top, and neither "rng" nor a record. Another
framework's step has "model" and "optimizer", and whatever else it has is not ours to read.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch.distributed as dist
from torchtitan.components.checkpointer import (
    DATALOADER,
    LR_SCHEDULER,
    MODEL,
    OPTIMIZER,
    TRAIN_STATE,
)
from torchtitan.components.dataloader import ParallelAwareDataloader
from torchtitan.components.optimizer import OptimizersContainer

import spaces
from spaces.sources.pickles.trust import Trust
from spaces.sources.pickles.unpickler import Unpickler

RECORD, RNG = "torchtitan", "rng"


class Saved(NamedTuple):
    """What a checkpoint holds."""

    where: str
    # Whether torchtitan has saved its own state there, with either manager.
    is_titans: bool = False
    has_optimizer: bool = True
    # Whether the model's keys are at the top, and not under "model".
    is_bare: bool = False
    # How many ranks read different data, if that is known.
    data_ranks: int | None = None
    # As in `JobState`. None if there is no random state of ours.
    seeding: tuple[int, ...] | None = None

    @staticmethod
    def of_record(where: str, record: Mapping[str, Any]) -> Saved:
        return Saved(where, True, data_ranks=record["data_ranks"], seeding=record["seeding"])


class JobState:
    """`states` has torchtitan's objects by their keys. All ranks make one together."""

    def __init__(self, states: Mapping[str, Any], *, trust: bool) -> None:
        self._states, self._trust = states, trust
        container = states.get(OPTIMIZER)
        if container is not None and type(container).state_dict != OptimizersContainer.state_dict:
            raise spaces.SettingError(
                f"{type(container).__name__} has a state_dict of its own, which these checkpoints "
                "would leave out. Use torchtitan's own checkpoint manager with it."
            )
        # A load looks for a parameter's state under all keys that differ only by a number.
        self._optimizers = {
            f"{OPTIMIZER}_{number}" if number else OPTIMIZER: optimizer
            for number, optimizer in enumerate(container or ())
        }
        loader: Any = states.get(DATALOADER)
        # A loader of any other kind is saved and loaded through its own methods alone.
        is_usual = getattr(type(loader), "state_dict", None) is ParallelAwareDataloader.state_dict
        self._loader = loader if is_usual else None
        self._data_ranks = loader.dp_world_size if is_usual else None
        rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self._is_first = self._saves_loader = rank == 0
        if is_usual and size > 1:
            # The ranks that read the same data may differ in their loaders' seeds, so one saves.
            readers: list[int | None] = [None] * size
            dist.all_gather_object(readers, loader.dp_rank)
            self._saves_loader = readers.index(loader.dp_rank) == rank
        stages = getattr(getattr(states.get(TRAIN_STATE), "parallel_dims", None), "pp", 1)
        self.is_pipelined = stages > 1
        # torchtitan seeds all ranks of a pipeline stage alike, and relies on their staying alike.
        self._seeding = (stages, size) if self.is_pipelined else ()

    def to_save(self) -> dict[str, Any]:
        state = {**self._states, **self._optimizers, RNG: spaces.RandomState()}
        state[RECORD] = {"data_ranks": self._data_ranks, "seeding": self._seeding}
        if self._loader is not None and not self._saves_loader:
            del state[DATALOADER]
        if TRAIN_STATE in state and not self._is_first:
            # Each rank counts the tokens of its own batches, and torchtitan keeps one such count.
            own = state[TRAIN_STATE].state_dict()
            state[TRAIN_STATE] = {key: own[key] for key in own if key != "ntokens_seen"}
        return state

    def describe(self, path: str) -> Saved:
        with spaces.open_checkpoint(path) as saved:
            names = set(saved.names())
            tops = {name.partition(".")[0] for name in names}
            small: dict[str, Any] = {RECORD: {}}
            if f"{DATALOADER}.world_size" in names:
                small[DATALOADER] = {"world_size": 0}
            spaces.load(small, saved)
        if small[RECORD]:
            return Saved.of_record(path, small[RECORD])
        is_bare = names.isdisjoint(f"{MODEL}.{key}" for key in self._states[MODEL].state_dict())
        is_titans = is_bare and TRAIN_STATE in tops
        data_ranks = small.get(DATALOADER, {}).get("world_size")
        return Saved(path, is_titans, OPTIMIZER in tops, is_bare, data_ranks)

    def resume(
        self, saved: Saved, step: int, excluded: Collection[str], fill: Callable[[Any], object]
    ) -> None:
        """Have `fill` load all that suits the job. `step` counts if the checkpoint has no count."""
        if not saved.is_titans:
            self._check_data_may_restart(saved, step, excluded)
        state = {**self._states, **self._optimizers} if saved.is_titans else self._portable()
        if saved.seeding == self._seeding:
            state[RNG] = spaces.RandomState()
        left_out = {*excluded, *(self._optimizers if OPTIMIZER in excluded else ())}
        state = {key: value for key, value in state.items() if key not in left_out}
        loader = self._loader if DATALOADER in state else None
        if loader is not None:
            self._check_data_ranks(saved)
            state[DATALOADER] = {f"dp_rank_{loader.dp_rank}": b"", "world_size": 0}
        fill(state)
        if loader is not None:
            self._resume_loader(loader, state[DATALOADER], saved.where)
        if not saved.is_titans:
            self._go_on_from(step, excluded)

    def _check_data_may_restart(self, saved: Saved, step: int, excluded: Collection[str]) -> None:
        goes_on = step > 0 and TRAIN_STATE not in excluded
        if goes_on and DATALOADER in self._states and DATALOADER not in excluded:
            raise spaces.CheckpointError(
                f"torchtitan did not save {saved.where}, so it has no state for the data loader, "
                f"which would repeat the data of the first {step} steps. Give this job the data "
                f"that is left, and pass --checkpoint.exclude_from_loading {DATALOADER} for this "
                "one start."
            )

    def _portable(self) -> dict[str, Any]:
        return {MODEL: self._states[MODEL], **self._optimizers}

    def _check_data_ranks(self, saved: Saved) -> None:
        if saved.data_ranks not in (None, self._data_ranks):
            raise spaces.LayoutError(
                f"The data loader's state in {saved.where} is for a data-parallel degree of "
                f"{saved.data_ranks}, and this job's is {self._data_ranks}. torchtitan cannot "
                "share that state out again. Keep the degree, or read the data from its beginning "
                f"with --checkpoint.exclude_from_loading {DATALOADER}."
            )

    def _resume_loader(self, loader: Any, loaded: dict[str, Any], where: str) -> None:
        """The loader's state is a pickle inside the checkpoint, which it would load unchecked."""
        key, rng = f"dp_rank_{loader.dp_rank}", spaces.RandomState()
        generators = rng.state_dict()
        trust = Trust(self._trust, lambda: [pickle.loads(loader.state_dict()[key])])
        advice = "If you trust the checkpoint, pass --checkpoint.trust."
        where = f"The data loader's state in {where}"
        checked = Unpickler(loaded[key], where, trust, advice=advice).load()
        loader.load_state_dict({**loaded, key: pickle.dumps(checked)})
        # This makes the loader's iterator, which draws a seed that the saved run had already drawn.
        loader.state_dict()
        rng.load_state_dict(generators)

    def _go_on_from(self, step: int, excluded: Collection[str]) -> None:
        """Put the trainer and its schedule where they would be after this step."""
        trainer, schedulers = map(self._states.get, (TRAIN_STATE, LR_SCHEDULER))
        if trainer is not None and TRAIN_STATE not in excluded:
            trainer.load_state_dict({**trainer.state_dict(), "step": step})
        if schedulers is None:
            return
        if LR_SCHEDULER not in excluded:
            schedulers.load_state_dict({"last_epoch": step})
        for scheduler in schedulers:
            rates = zip(scheduler.base_lrs, scheduler.get_last_lr())
            for group, (base, rate) in zip(scheduler.optimizer.param_groups, rates):
                group.update(initial_lr=base, lr=rate)
