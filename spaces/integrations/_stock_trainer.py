"""Finds and checks the stock Trainer's `checkpoint-<n>` folders, and what depends on them."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback

import spaces

STATE_FILE = "trainer_state.json"
_FOLDER = re.compile(r"checkpoint-([0-9]+)")
# For each of transformers' callbacks with an `on_save`, the attribute that makes it upload folders,
# and the value that does so. None stands for any true value.
_UPLOADS: dict[str, tuple[str, object]] = {
    "WandbCallback": ("_log_model", "checkpoint"),
    "MLflowCallback": ("_log_artifacts", None),
    "NeptuneCallback": ("_log_checkpoints", None),
    "ClearMLCallback": ("_log_model", None),
    "FlyteCallback": ("sync_checkpoints", None),
    "DVCLiveCallback": ("_log_model", "all"),
    "SwanLabCallback": ("", None),
    "TrackioCallback": ("", None),
}


def is_stock(path: str) -> bool:
    return os.path.isfile(os.path.join(path, STATE_FILE))


def newest_stock(folder: str) -> tuple[int, str] | None:
    """Trainer writes its state file last, so a folder without one is of a save that was killed."""
    names = os.listdir(folder) if os.path.isdir(folder) else []
    found = filter(None, map(_FOLDER.fullmatch, names))
    steps = [(int(name[1]), os.path.join(folder, name[0])) for name in found]
    return max((step for step in steps if is_stock(step[1])), default=None)


def check_stock(path: str, trainer: Any) -> None:
    """Refuse a folder that Trainer would resume from with a fresh optimizer, or not at all."""
    names = os.listdir(path)
    if any(name.startswith("global_step") for name in names):
        saved = "DeepSpeed"
    elif {"optimizer.bin", "optimizer_0"}.intersection(names) and "scheduler.pt" in names:
        saved = "FSDP"
    elif {"optimizer.pt", "scheduler.pt"}.issubset(names):
        saved = "an unsharded model"
    else:
        raise no_optimizer(path)
    here = "FSDP" if trainer.is_fsdp_enabled else "an unsharded model"
    here = "DeepSpeed" if trainer.is_deepspeed_enabled else here
    if saved != here:
        raise spaces.CheckpointError(
            f"The stock Trainer saved {path} with {saved}, and this job trains with {here}. Resume "
            f"once with {saved}. The step that this saves will load under any layout."
        )


def no_optimizer(path: str) -> spaces.CheckpointError:
    return spaces.CheckpointError(
        f"{path} has no optimizer or no scheduler, as with `save_only_model`, so a run cannot "
        "resume from it. Load its weights with `spaces.load`, and start a new run."
    )


def refuse_readers_of_folders(trainer: Any) -> None:
    """Refuse what would upload, read or extend a folder that is never written."""
    args = trainer.args
    if args.push_to_hub and args.hub_strategy != "end":
        raise spaces.SettingError(
            f"hub_strategy={args.hub_strategy.value!r} pushes the files of checkpoint-<n> folders, "
            'which this trainer does not write. Pass hub_strategy="end".'
        )
    for callback in trainer.callback_handler.callbacks:
        if _needs_folder(callback):
            raise spaces.SettingError(
                f"{type(callback).__name__}.on_save may expect a checkpoint-<n> folder, but this "
                "trainer saves step-<n> in the background. Turn off the callback's use of "
                "checkpoints. If it touches no such folder, set its `needs_checkpoint_folder` to "
                "False."
            )


def _needs_folder(callback: Any) -> bool:
    on_save: Callable[..., object] = getattr(callback.on_save, "__func__", callback.on_save)
    if on_save is TrainerCallback.on_save or not getattr(callback, "needs_checkpoint_folder", True):
        return False
    owner = getattr(on_save, "__qualname__", "").partition(".")[0]
    if owner not in _UPLOADS or not on_save.__module__.startswith("transformers."):
        return True
    attribute, value = _UPLOADS[owner]
    setting = getattr(callback, attribute, None)
    return bool(setting) if value is None else setting == value
