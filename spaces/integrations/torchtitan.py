"""A checkpoint manager for torchtitan."""

from __future__ import annotations

import re
import sys
import time
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import spaces
from spaces.integrations import _require

# torchtitan's base class for checkpoint managers changes with each minor version.
_require("torchtitan", "0.3", or_later=False)

from torchtitan.components import checkpointer as titan
from torchtitan.components.checkpointer import MODEL, OPTIMIZER, TRAIN_STATE
from torchtitan.config import TORCH_DTYPE_MAP
from torchtitan.tools import filesystem
from torchtitan.tools.logging import logger

from spaces.integrations._titan_model import Parts
from spaces.integrations._titan_state import RECORD, RNG, JobState, Saved

__all__ = ["SpacesCheckpointManager"]


class SpacesCheckpointManager(titan.BaseCheckpointManager):  # type: ignore[misc]
    """Saves and resumes a torchtitan job with `spaces.Checkpoints`.

    Set the job's `config.checkpoint` to this class's `Config`. The trainer then builds the manager
    on every rank, and makes all calls.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(titan.CheckpointManager.Config):  # type: ignore[misc]
        """All options of torchtitan's own manager, and those for checkpoints in memory."""

        async_mode: Literal["disabled", "async", "async_with_pinned_mem"] = "async_with_pinned_mem"
        """Whether a save waits for the storage, for its copy of the state, or for neither."""

        memory_interval: int = 0
        """Steps between saves to the hosts' memory, or zero for none."""

        memory: str | None = None
        """The folder on a tmpfs for saves to memory. By default it is /dev/shm."""

        replicas: int = 1
        """How many other hosts get a copy of a save to memory."""

        trust: bool = False
        """Whether a checkpoint may run code when it is loaded."""

        @classmethod
        def like(cls, config: Any, **changes: Any) -> SpacesCheckpointManager.Config:
            """The options of another checkpoint config, with these changes.

            torchtitan's default of saving in the foreground is not taken over.
            """
            options = {field.name: getattr(config, field.name) for field in fields(config)}
            if not isinstance(config, cls) and options.get("async_mode") == "disabled":
                del options["async_mode"]
            if unknown := sorted(options.keys() - {field.name for field in fields(cls)}):
                raise spaces.SettingError(
                    f"{type(config).__qualname__} has the options {unknown}, which this manager "
                    "lacks. Keep that config's own manager, or make this Config afresh."
                )
            return cls(**options | changes)

    def __init__(
        self,
        config: Config,
        *,
        dataloader: Any,
        model_parts: list[nn.Module],
        optimizers: Any,
        lr_schedulers: Any,
        states: dict[str, Any],
        sd_adapter: Any,
        base_folder: str = "",
    ) -> None:
        self.enable = config.enable
        self.save_future: spaces.SpacesFuture[spaces.SaveReport] | None = None
        # Where this job has last saved to, unless it has closed since.
        self._saved_to: Literal["memory", "storage"] | None = None
        if not self.enable:
            return
        self._config, self._parts, self._adapter = config, model_parts, sd_adapter
        self.folder = filesystem.join(base_folder, config.folder)
        states = states | {
            MODEL: Parts(model_parts),
            OPTIMIZER: optimizers,
            titan.DATALOADER: dataloader,
            titan.LR_SCHEDULER: lr_schedulers,
        }
        self._check_options([*states, RNG])
        self.states = {key: value for key, value in states.items() if value is not None}
        self._state = JobState(self.states, trust=config.trust)
        self.checkpoints = spaces.Checkpoints(
            self.folder,
            config.keep_latest_k or None,
            memory=config.memory,
            replicas=config.replicas,
            trust=config.trust,
        )

    def _check_options(self, keys: list[str]) -> None:
        config = self._config
        if unknown := sorted(set(config.exclude_from_loading).difference(keys)):
            raise spaces.SettingError(
                f"checkpoint.exclude_from_loading has {unknown}. Choose among {sorted(keys)}."
            )
        if config.memory_interval < 0:
            raise spaces.SettingError("checkpoint.memory_interval is negative. Pass 0 or more.")
        for option in ("initial_load_in_hf", "last_save_in_hf"):
            if getattr(config, option) and self._adapter is None:
                raise spaces.SettingError(
                    f"checkpoint.{option} needs a model that has a state_dict_adapter."
                )

    def _path_of(self, step: int) -> str:
        return str(filesystem.join(self.folder, f"step-{step}"))

    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        config, started = self._config, time.monotonic()
        is_first = curr_step == 1 and config.enable_first_step_checkpoint
        persist = last_step or is_first or curr_step % config.interval == 0
        to_memory = config.memory_interval > 0 and curr_step % config.memory_interval == 0
        if config.load_only or not (persist or to_memory):
            return False
        if last_step:
            self._save_last(curr_step)
        else:
            self.save_future = self.checkpoints.save_async(
                self._state.to_save(),
                curr_step,
                persist=persist,
                overlap=config.async_mode == "async_with_pinned_mem",
            )
            if config.async_mode == "disabled":
                self._wait_for_saving()
        self._saved_to = "storage" if persist else "memory"
        logger.info(f"Saving step {curr_step} blocked for {time.monotonic() - started:.2f} s.")
        return True

    def _save_last(self, step: int) -> None:
        """The model alone has the keys that torchtitan gives it, so that its tools can read it."""
        config, path = self._config, self._path_of(step)
        dtype = TORCH_DTYPE_MAP[config.export_dtype]
        self._wait_for_saving()
        if config.last_save_in_hf:
            weights = self._adapter.to_hf(titan.ModelWrapper(self._parts).state_dict())
            spaces.save(weights, path, format="safetensors", dtype=dtype)
        elif config.last_save_model_only:
            spaces.save(self.states[MODEL], path, policy="in_place", dtype=dtype)
        else:
            self.checkpoints.save(self._state.to_save(), step)
        # Nothing in memory is needed any more, even if the trainer fails before it closes.
        self.checkpoints.close()

    def _wait_for_saving(self) -> None:
        self.checkpoints.wait()
        self.save_future = None

    def _maybe_wait_for_staging(self) -> None:
        """The optimizer's step waits by itself for a copy that is still being made."""

    def _close(self) -> None:
        """torchtitan also closes when training has failed, and the next job needs the memory."""
        kind, error, traceback = sys.exc_info()
        saved_to, self._saved_to = self._saved_to, None
        if saved_to == "memory" and error is None:
            self.checkpoints.persist()
        if saved_to is not None:
            self.checkpoints.__exit__(kind, error, traceback)

    def _load(self, step: int = -1) -> bool:
        started = time.monotonic()
        where = self._resume(None if step == -1 else step) or self._load_initial()
        if where is None:
            logger.info("There is no checkpoint, so this is a fresh start.")
        else:
            logger.info(f"Loaded {where} in {time.monotonic() - started:.2f} s.")
        return where is not None

    def _resume(self, asked: int | None) -> str | None:
        """Load one of the run's own steps, and say where it was. None if the run has none."""
        config, first = self._config, dict[str, Any]({RECORD: {}})
        step = self.checkpoints.restore(first, asked)
        if step is None:
            return None
        in_memory = self.checkpoints.restored_from == "memory"
        where = f"step {step} in memory" if in_memory else self._path_of(step)
        if first[RECORD]:
            saved = Saved.of_record(where, first[RECORD])
        else:
            saved = Saved(where) if in_memory else self._state.describe(where)
        if step == 0 and not in_memory:
            self._fill(saved, {MODEL: self.states[MODEL]})
            return where
        if TRAIN_STATE in config.exclude_from_loading and not config.load_only:
            raise spaces.SettingError(
                f"checkpoint.exclude_from_loading has {TRAIN_STATE!r}, so this job would count "
                f"from 0 and save over the steps in {self.folder}. Give it another folder, and "
                "pass the checkpoint as checkpoint.initial_load_path."
            )
        # With no step given, `restore` passes over one whose tensors turn out to be damaged.
        restore = partial(self.checkpoints.restore, step=asked if saved.is_titans else step)
        self._load_all(saved, step, partial(self._fill, saved) if saved.is_bare else restore)
        return where

    def _load_initial(self) -> str | None:
        config = self._config
        path: str | None = config.initial_load_path
        if config.initial_load_in_hf:
            path = path or self._adapter.hf_assets_path
            if not path:
                raise spaces.SettingError(
                    "checkpoint.initial_load_in_hf needs checkpoint.initial_load_path or "
                    "hf_assets_path."
                )
            self._load_pretrained(path)
        elif path and config.initial_load_model_only:
            self._fill(self._state.describe(path), {MODEL: self.states[MODEL]})
        elif path:
            saved, named = self._state.describe(path), re.search(r"step-(\d+)/*$", path)
            self._load_all(saved, int(named[1]) if named else 0, partial(self._fill, saved))
        return path or None

    def _load_all(self, saved: Saved, step: int, fill: Any) -> None:
        excluded = self._config.exclude_from_loading
        if not saved.has_optimizer and OPTIMIZER in self.states and OPTIMIZER not in excluded:
            raise spaces.CheckpointError(
                f"{saved.where} has no optimizer, as after checkpoint.last_save_model_only, so "
                "training cannot resume from it. Choose an earlier checkpoint.load_step, or start "
                "from its weights in another folder with checkpoint.initial_load_path and "
                "checkpoint.initial_load_model_only."
            )
        self._state.resume(saved, step, excluded, fill)

    def _fill(self, saved: Saved, state: Any) -> None:
        """As in torchtitan, the saved dtypes need not be the job's."""
        spaces.load(
            state,
            saved.where,
            cast=True,
            mapping=(lambda key: key.removeprefix(f"{MODEL}.")) if saved.is_bare else None,
            strict=not self._state.is_pipelined,
            trust=self._config.trust,
        )

    @torch.no_grad()
    def _load_pretrained(self, path: str) -> None:
        model = titan.ModelWrapper(self._parts)
        weights = self._adapter.to_hf(model.state_dict())
        if self._config.initial_load_in_hf_quantized:
            # Each model's adapter knows how its quantized files are named and scaled.
            dcp.load(weights, storage_reader=self._adapter.get_hf_storage_reader(path, True))
        else:
            spaces.load(weights, path, cast=True, strict=False)
        model.load_state_dict(self._adapter.from_hf(weights))
