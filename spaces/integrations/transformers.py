"""Checkpoints and a publishing callback for Hugging Face's Trainer, and so for TRL's trainers."""

from __future__ import annotations

from typing import Any

from spaces.integrations import _require
from spaces.integrations._publishing import Publishing

_require("transformers", "5.0")

from transformers import Trainer, TrainerCallback

from spaces.integrations._trainer import CheckpointMixin

__all__ = ["CheckpointMixin", "PublishCallback", "SpacesTrainer"]


class SpacesTrainer(CheckpointMixin, Trainer):  # type: ignore[misc]
    """`Trainer`, with the checkpoints and the further arguments of `CheckpointMixin`."""


class PublishCallback(Publishing, TrainerCallback):  # type: ignore[misc]
    """Publishes a snapshot of the model at the start, every `every` steps and at the last step.

    Give one to the trainer on every rank, with that rank's `space`. The snapshot's version is the
    global step. `prefix`, `dtype` and `lora` are those of `Spaces.snapshot`.
    """

    _is_training = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._is_training = True
        self._begin()
        self._publish(given["model"], state.global_step, always=True)

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._publish(given["model"], state.global_step, always=control.should_training_stop)

    def on_evaluate(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """An evaluation may end the training, and the best model then replaces these weights."""
        if args.load_best_model_at_end and self._is_training:
            self._publish(given["model"], state.global_step, always=True)

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._is_training = False
        if not args.load_best_model_at_end:
            self._publish(given["model"], state.global_step, always=True)
        self._end()
