"""Where in its data a resumed Trainer goes on."""

from __future__ import annotations

import sys
from typing import Any

import spaces
from spaces.integrations._runs import Found


class DataPosition:
    """One for each call of `train`. `epochs` is the number that Trainer means to run.

    Trainer computes its position from the step and the length of an epoch. It takes a stream's
    first epoch to be endless, so for a stream each step records where its epoch began.
    """

    def __init__(self, trainer: Any, epochs: int) -> None:
        self._trainer, self._epochs = trainer, epochs
        self._is_stream = epochs == sys.maxsize
        # The current epoch, and the global step at which it began.
        self._began = (0, 0)

    def resume(self, found: Found | None, computed: tuple[int, int]) -> tuple[int, int]:
        """The first epoch to run, and how many of its batches to skip."""
        args, state = self._trainer.args, self._trainer.state
        if found is not None and not args.ignore_data_skip:
            self._check_order(found)
        if state.global_step >= state.max_steps:
            # Trainer looks at `max_steps` only after a step, so each restart would take another.
            return self._epochs, 0
        if args.ignore_data_skip:
            self._began = computed[0], state.global_step
            return computed
        if found is None or not (self._is_stream and found.record.get("began")):
            return computed
        epoch, first_step = self._began = found.record["began"]
        return epoch, (state.global_step - first_step) * args.gradient_accumulation_steps

    def enter(self, epoch: int) -> None:
        if epoch != self._began[0]:
            self._began = epoch, self._trainer.state.global_step

    def record(self) -> dict[str, Any]:
        """What a step must keep for `resume`."""
        trainer, began = self._trainer, self._began
        if trainer.args.save_strategy == "epoch" and not trainer.control.should_training_stop:
            began = began[0] + 1, trainer.state.global_step
        return self._order() | {"began": began if self._is_stream else None}

    def _order(self) -> dict[str, Any]:
        args = self._trainer.args
        seed = args.seed if args.data_seed is None else args.data_seed
        is_shuffled = not self._is_stream and args.train_sampling_strategy != "sequential"
        batch = self._trainer.get_total_train_batch_size(args)
        return {"batch": batch, "seed": seed if is_shuffled else None}

    def _check_order(self, found: Found) -> None:
        own, batch, seed = self._order(), found.record.get("batch"), found.record.get("seed")
        if batch not in (None, own["batch"]):
            raise spaces.SettingError(
                f"Step {found.step} was trained with {batch} samples in each step, and this job "
                f"takes {own['batch']}, so it would skip or repeat data. Adjust `gradient_"
                "accumulation_steps` or the batch size, or pass ignore_data_skip=True."
            )
        if None not in (seed, own["seed"]) and seed != own["seed"]:
            raise spaces.SettingError(
                f"Step {found.step} shuffled its data with the seed {seed}, and this job has "
                f"{own['seed']}, so it would skip and repeat data. Pass data_seed={seed}, or "
                "ignore_data_skip=True."
            )
