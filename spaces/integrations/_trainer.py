"""`CheckpointMixin`: Trainer's checkpoints, saved and restored through `spaces.Checkpoints`.

Trainer and its subclasses keep small files in a checkpoint's folder, such as `trainer_state.json`.
They go on doing that, in a scratch folder. A save packs those files into the step, so that they are
committed together with the tensors, and a resume unpacks them before Trainer looks for them.
"""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import Trainer, TrainerState
from transformers.trainer_callback import ExportableState
from transformers.utils import is_sagemaker_mp_enabled

import spaces
from spaces.integrations import _adapters_only, _require, _runs, _stock_trainer
from spaces.integrations._runs import Found, Run
from spaces.integrations._stock_trainer import STATE_FILE
from spaces_core.arguments import integer

# At run time the mixin has no base, so that it fits in front of any trainer.
_Base: Any = Trainer if TYPE_CHECKING else object
# The mixin calls none of these while it saves, so what another class adds to them would be lost.
_REPLACED = ("_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state")
_HOOKS = ("_init_training_state", "_prepare_for_training", "_run_epoch", "_finalize_training")


def _in_scratch(save: Callable[..., None]) -> Callable[..., None]:
    """Make the outermost `_save_checkpoint` write to the scratch folder, and then save the step."""

    @functools.wraps(save)
    def outermost(self: CheckpointMixin, *args: Any, **options: Any) -> None:
        with self._saving_step():
            save(self, *args, **options)

    return outermost


class CheckpointMixin(_Base):  # type: ignore[misc]
    """Gives a trainer atomic checkpoints that are saved in the background and resume on any layout.

    List it first, as in `class MyTrainer(CheckpointMixin, SFTTrainer)`, and use that trainer on
    every rank. It takes three more arguments:

    Args:
        checkpoint_root: The folder or bucket URL for the `step-<n>` folders. The default is
            `output_dir`.
        persist_steps: If this is given, saves go to memory, and only the first in each span of so
            many steps also goes to the root. So do the best step and the last.
        checkpoint_options: More arguments for `spaces.Checkpoints`, such as `memory` or `trust`.
    """

    # These are set only while `train` runs.
    _run: Run | None = None
    _found: Found | None = None
    _scratch: str | None = None
    _random_state: dict[str, Any] | None = None
    _last_persisted: int | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        place = cls.__mro__.index(CheckpointMixin)
        if Trainer in cls.__mro__[:place]:
            raise spaces.SettingError(f"List CheckpointMixin first in the bases of {cls.__name__}.")
        for base in cls.__mro__[place + 1 :]:
            lost = [name for name in _REPLACED if name in vars(base) and base is not Trainer]
            if lost:
                raise spaces.SettingError(
                    f"CheckpointMixin replaces {base.__name__}.{lost[0]}, so what that method "
                    "saves would be lost. Save it in `_save_checkpoint` instead."
                )
        if "_save_checkpoint" in vars(cls):
            cls._save_checkpoint = _in_scratch(cls._save_checkpoint)  # type: ignore[method-assign]

    def __init__(
        self,
        *args: Any,
        checkpoint_root: str | os.PathLike[str] | None = None,
        persist_steps: int | None = None,
        checkpoint_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        _require("transformers", "5.27")
        for name in (*_HOOKS, *_REPLACED):
            if not hasattr(Trainer, name):
                raise spaces.SettingError(f"This Trainer has no {name}. Install transformers 5.27.")
        if persist_steps is not None and integer(persist_steps, "persist_steps") < 1:
            raise spaces.SettingError(f"`persist_steps` is {persist_steps}. Pass 1 or more.")
        self._root, self._persist_steps = checkpoint_root, persist_steps
        self._options = dict(checkpoint_options or {})
        if "keep" in self._options:
            raise spaces.SettingError(
                "Pass `save_total_limit` to the training arguments for `keep`."
            )
        super().__init__(*args, **options)
        _runs.refuse_unknown_backend(self.accelerator)
        if is_sagemaker_mp_enabled():
            raise spaces.SettingError("CheckpointMixin does not work with SageMaker's parallelism.")

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **options: Any
    ) -> Any:
        """Train as Trainer does. When this returns, the last save is in the root.

        `resume_from_checkpoint` is True for the newest checkpoint, "auto" for the newest if there
        is one, or the path of a `step-<n>` or of a stock `checkpoint-<n>`.
        """
        folder, limit = self._get_output_dir(trial), self.args.save_total_limit
        root = folder if self._root is None else os.fspath(self._root)
        if self._root is not None and folder != self.args.output_dir:
            root = f"{root.rstrip('/')}/{os.path.basename(folder)}"
        run = Run(root, limit if limit and limit > 0 else None, **self._options)
        with ExitStack() as stack:
            for name in ("_run", "_found", "_random_state"):
                stack.callback(setattr, self, name, None)
            stack.enter_context(run.checkpoints)
            self._run, self._folder = run, folder
            source = self._choose(run, resume_from_checkpoint or None)
            if isinstance(source, Found):
                self._found = source
                source = stack.enter_context(tempfile.TemporaryDirectory(prefix="spaces-"))
                self._unpack(self._found, source)
            return super().train(source, trial, *args, **options)

    def _choose(self, run: Run, asked: Any) -> Found | str | None:
        """What to resume from: one of our checkpoints, a stock folder, or nothing."""
        if asked is True or asked == "auto":
            found, stock = run.newest(), _stock_trainer.newest_stock(self._folder)
            if stock is None or (found is not None and found.step >= stock[0]):
                if found is None and asked is True:
                    raise spaces.SettingError(
                        f"No valid checkpoint found in {run.root}. To start afresh in that case, "
                        'pass resume_from_checkpoint="auto".'
                    )
                return found
            asked = stock[1]
        if asked is None:
            if self.args.save_strategy != "no":
                run.refuse_steps_after(-1)
            return None
        path: str = os.fspath(asked)
        if not _stock_trainer.is_stock(path):
            return run.find(path)
        _stock_trainer.check_stock(path, self)
        run.refuse_steps_after(TrainerState.load_from_json(f"{path}/{STATE_FILE}").global_step)
        return path

    def _unpack(self, found: Found, folder: str) -> None:
        if "optimizer" not in found.record.get("keys", ["optimizer"]):
            raise _stock_trainer.no_optimizer(found.path or f"Step {found.step}")
        for _, files in sorted(found.record.get("files", {}).items(), reverse=True):
            for name, data in files:
                path = Path(folder, name).resolve()
                if not path.is_relative_to(Path(folder).resolve()):
                    raise spaces.CheckpointError(f"Step {found.step} has a file named {name!r}.")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
        if not _stock_trainer.is_stock(folder):
            state = TrainerState(global_step=found.step, train_batch_size=self._train_batch_size)
            state.save_to_json(f"{folder}/{STATE_FILE}")

    def _init_training_state(self, max_steps: int, *args: Any) -> Any:
        position, found = super()._init_training_state(max_steps, *args), self._found
        state = self.state
        self._last_saved, self._last_persisted = state.global_step, None
        if found is None or self._run is None:
            return position
        if not found.record.get("files"):
            state.compute_steps(self.args, max_steps)
        for callback in (*self.callback_handler.callbacks, self.control):
            # Trainer's next save expects an entry for each, which another framework's step lacks.
            if isinstance(callback, ExportableState):
                state.stateful_callbacks.setdefault(type(callback).__name__, callback.state())
        # Trainer forgets a best step that is in a bucket, or whose root has moved.
        best = found.record.get("best")
        if found.path is None and best is not None and best in self._run.checkpoints.steps():
            state.best_model_checkpoint = self._run.path_of(best)
        batch, saved = self.get_total_train_batch_size(self.args), found.record.get("batch")
        if saved not in (None, batch) and not self.args.ignore_data_skip:
            raise spaces.SettingError(
                f"Step {found.step} was trained with {saved} samples in each step, and this job "
                f"takes {batch}, so it would skip or repeat data. Adjust `gradient_accumulation_"
                "steps` or the batch size, or pass ignore_data_skip=True."
            )
        return position

    def _prepare_for_training(self, max_steps: int, loader: Any, checkpoint: str | None) -> Any:
        found = self._found
        prepared = super()._prepare_for_training(max_steps, loader, None if found else checkpoint)
        self._names = (
            None if self.is_deepspeed_enabled else _adapters_only.changing_names(self.model)
        )
        if found is None or self._run is None:
            return prepared
        is_ours = bool(found.record.get("files"))
        state = self._state(found.record.get("names"))
        with nullcontext() if is_ours else _runs.replayed(self.lr_scheduler, found.step):
            if not is_ours:
                del state["scheduler"]
            self._run.load(state, found)
        self._random_state = spaces.RandomState().state_dict()
        if self.is_deepspeed_enabled:
            # Trainer insists on this file.
            torch.save(self.lr_scheduler.state_dict(), f"{checkpoint}/scheduler.pt")
        # Trainer finds nothing to load there, but a subclass finds its own files.
        self._load_optimizer_and_scheduler(checkpoint)
        return prepared

    def _weights(self, names: tuple[str, ...] | None) -> dict[str, Any]:
        """With `names`, the model stands for only those of its tensors."""
        if names is not None:
            return {"model": _adapters_only.part_of(self.model, names)}
        return {"model": self.model if self.is_deepspeed_enabled else self.model_wrapped}

    def _state(self, names: tuple[str, ...] | None) -> dict[str, Any]:
        state = {"model": self.model_wrapped} if names is None else self._weights(names)
        state["optimizer"] = self.optimizer
        state |= {"scheduler": self.lr_scheduler, "rng": spaces.RandomState()}
        if self.accelerator.scaler is not None:
            state["scaler"] = self.accelerator.scaler
        return state

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if self._found is None and not self._load_stock_weights(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_stock_weights(self, path: str) -> bool:
        """Trainer would skip weights that `save_pretrained` has renamed, such as experts."""
        names = {"model.safetensors", "model.safetensors.index.json"}
        is_plain = not (self.is_fsdp_enabled or self.is_deepspeed_enabled)
        if is_plain and names.intersection(os.listdir(path)):
            spaces.load(self.model, path, cast=True)
            return True
        return False

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self._random_state is None:
            super()._load_rng_state(checkpoint)
        else:
            spaces.RandomState().load_state_dict(self._random_state)

    def _run_epoch(self, *args: Any, **options: Any) -> Any:
        # Some callbacks read their settings only when training begins.
        if self.args.save_strategy != "no":
            _stock_trainer.refuse_readers_of_folders(self)
        return super()._run_epoch(*args, **options)

    def _get_output_dir(self, trial: Any) -> str:
        return self._scratch or super()._get_output_dir(trial)

    @contextmanager
    def _redirected(self) -> Iterator[str]:
        with tempfile.TemporaryDirectory(prefix="spaces-") as self._scratch:
            try:
                yield self._scratch
            finally:
                self._scratch = None

    @contextmanager
    def _saving_step(self) -> Iterator[None]:
        run, step = self._run, self.state.global_step
        if self._scratch is not None:
            yield
            return
        if run is None:
            raise spaces.SettingError("Only `train` saves checkpoints. Call `save_model` instead.")
        _stock_trainer.refuse_readers_of_folders(self)
        stock, best = Path(self._folder, f"checkpoint-{step}"), self.state.best_model_checkpoint
        was_there = stock.exists() or self.args.enable_jit_checkpoint
        with self._redirected() as scratch:
            folder = Path(scratch, stock.name)
            folder.mkdir()
            yield
            best_step = self.state.best_global_step
            if best_step and best_step in (step, self._last_persisted):
                best = run.path_of(best_step)
            if best != self.state.best_model_checkpoint:
                self.state.best_model_checkpoint = best
                if self.args.should_save:
                    self.state.save_to_json(folder / STATE_FILE)
            paths = sorted(path for path in folder.rglob("*") if path.is_file())
            files = tuple((str(path.relative_to(folder)), path.read_bytes()) for path in paths)
        if stock.exists() and not was_there:
            raise spaces.SettingError(
                f"{type(self).__name__} has written to {stock}, which no resume would read. Have "
                "it write to `self._get_output_dir(trial)` in place of `args.output_dir`."
            )
        self._save_step(run, step, files)

    def _save_step(self, run: Run, step: int, files: tuple[tuple[str, bytes], ...]) -> None:
        state, best = self._state(self._names), run.step_of(self.state.best_model_checkpoint)
        if self.args.save_only_model:
            state = self._weights(self._names)
        span = self._persist_steps
        persist = span is None or step == best or step // span > self._last_saved // span
        record: dict[str, Any] = {
            "batch": self.get_total_train_batch_size(self.args),
            "names": self._names,
            "best": best,
        }
        if files:
            record["files"] = {self.args.process_index: files}
        run.checkpoints.protected = set() if best is None else {best}
        run.save(state, step, record, persist=persist)
        self._last_saved = step
        if persist:
            self._last_persisted = step

    @_in_scratch
    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        super()._save_checkpoint(model, trial)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write the model as Trainer does, in a folder that `from_pretrained` reads."""
        if not (_internal_call and self._scratch):
            super().save_model(output_dir, _internal_call)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        pass

    _save_scaler = _save_rng_state = _save_optimizer_and_scheduler

    def _finalize_training(self, *args: Any, **options: Any) -> Any:
        if self._run is not None:
            checkpoints = self._run.checkpoints
            checkpoints.wait()
            if self._persist_steps is not None or checkpoints.restored_from == "memory":
                best = self._run.step_of(self.state.best_model_checkpoint)
                checkpoints.protected = set() if best is None else {best}
                checkpoints.persist()
        # Trainer would compare the stock folders with a best step that may be in a bucket.
        with self._redirected():
            return super()._finalize_training(*args, **options)

    def _load_best_model(self) -> None:
        path = self.state.best_model_checkpoint
        if not _stock_trainer.is_stock(path):
            saved: dict[str, Any] = {_runs.RECORD: {}}
            spaces.load(saved, path)
            # Under DeepSpeed, the step has the master weights, which may be in another dtype.
            weights = self._weights(saved[_runs.RECORD].get("names"))
            spaces.load(weights, path, cast=True, trust=self._options.get("trust", False))
        elif not self._load_stock_weights(path):
            super()._load_best_model()
