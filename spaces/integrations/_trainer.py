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
from contextlib import ExitStack, contextmanager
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
from spaces.integrations._trainer_data import DataPosition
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

    vars(outermost)["is_in_scratch"] = True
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

    # These are set only while `train` runs. Two underscores keep them apart from a trainer's own.
    __run: Run | None = None
    __found: Found | None = None
    __scratch: str | None = None
    __random_state: dict[str, Any] | None = None
    __last_persisted: int | None = None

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
        if not hasattr(cls._save_checkpoint, "is_in_scratch"):
            cls._save_checkpoint = _in_scratch(cls._save_checkpoint)  # type: ignore[method-assign]

    def __init__(
        self,
        *args: Any,
        checkpoint_root: str | os.PathLike[str] | None = None,
        persist_steps: int | None = None,
        checkpoint_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        # vLLM 0.35, which TRL needs for its servers, allows no later release.
        _require("transformers", "5.25")
        for name in (*_HOOKS, *_REPLACED):
            if not hasattr(Trainer, name):
                raise spaces.SettingError(f"This Trainer has no {name}. Install transformers 5.27.")
        if persist_steps is not None and integer(persist_steps, "persist_steps") < 1:
            raise spaces.SettingError(f"`persist_steps` is {persist_steps}. Pass 1 or more.")
        self.__root, self.__persist_steps = checkpoint_root, persist_steps
        self.__options = dict(checkpoint_options or {})
        if "keep" in self.__options:
            raise spaces.SettingError(
                "Pass `save_total_limit` to the training arguments for `keep`."
            )
        super().__init__(*args, **options)
        _runs.refuse_unknown_backend(self.accelerator)
        if is_sagemaker_mp_enabled():
            raise spaces.SettingError("CheckpointMixin does not work with SageMaker's parallelism.")

    @property
    def checkpoints(self) -> spaces.Checkpoints | None:
        """The run's `spaces.Checkpoints` during `train`, so that a callback can `wait` on it."""
        return None if self.__run is None else self.__run.checkpoints

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **options: Any
    ) -> Any:
        """Train as Trainer does. When this returns, the last save is in the root.

        `resume_from_checkpoint` is True for the newest checkpoint, "auto" for the newest if there
        is one, or the path of a `step-<n>` or of a stock `checkpoint-<n>`.
        """
        folder, limit = self._get_output_dir(trial), self.args.save_total_limit
        root = folder if self.__root is None else os.fspath(self.__root)
        if self.__root is not None and folder != self.args.output_dir:
            root = f"{root.rstrip('/')}/{os.path.basename(folder)}"
        run = Run(root, limit if limit and limit > 0 else None, **self.__options)
        with ExitStack() as stack:
            stack.callback(self.__forget_run)
            stack.enter_context(run.checkpoints)
            self.__run, self.__folder = run, folder
            source = self.__choose(run, resume_from_checkpoint or None)
            if isinstance(source, Found):
                self.__found = source
                source = stack.enter_context(tempfile.TemporaryDirectory(prefix="spaces-"))
                self.__unpack(self.__found, source)
            return super().train(source, trial, *args, **options)

    def __forget_run(self) -> None:
        self.__run = self.__found = self.__random_state = None

    def __choose(self, run: Run, asked: Any) -> Found | str | None:
        """What to resume from: one of our checkpoints, a stock folder, or nothing."""
        if asked is True or asked == "auto":
            found, stock = run.newest(), _stock_trainer.newest_stock(self.__folder)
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

    def __unpack(self, found: Found, folder: str) -> None:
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

    def _init_training_state(self, max_steps: int, length: int, epochs: int, *args: Any) -> Any:
        position = super()._init_training_state(max_steps, length, epochs, *args)
        state, found, self.__data = self.state, self.__found, DataPosition(self, epochs)
        position = self.__data.resume(found, position)
        self.__last_saved, self.__last_persisted = state.global_step, None
        if found is None or self.__run is None:
            return position
        if not found.record.get("files"):
            state.compute_steps(self.args, max_steps)
        for callback in (*self.callback_handler.callbacks, self.control):
            # Trainer's next save expects an entry for each, which another framework's step lacks.
            if isinstance(callback, ExportableState):
                state.stateful_callbacks.setdefault(type(callback).__name__, callback.state())
        checkpoints, best = self.__run.checkpoints, found.record.get("best")
        is_from_memory = found.path is None and checkpoints.restored_from == "memory"
        if is_from_memory and found.record.get("persist"):
            # The last job may have died while it wrote this step, which may be the best.
            checkpoints.protected = set() if best is None else {best}
            checkpoints.persist()
        # Trainer forgets a best step that is in a bucket, or whose root has moved.
        if found.path is None and best is not None and best in checkpoints.steps():
            state.best_model_checkpoint = self.__run.path_of(best)
        return position

    def _prepare_for_training(self, max_steps: int, loader: Any, checkpoint: str | None) -> Any:
        found = self.__found
        prepared = super()._prepare_for_training(max_steps, loader, None if found else checkpoint)
        if found is not None and found.record.get("names"):
            self.__names = found.record["names"]
        else:
            saves = self.args.save_strategy != "no"
            self.__names = _adapters_only.changing_names(self.model) if saves else None
        if found is None or self.__run is None:
            return prepared
        state = self.__state(found.record.get("names"))
        if found.record.get("scheduler") == self.__scheduler_kind():
            self.__run.load(state, found)
        else:
            with _runs.replayed(state.pop("scheduler"), found.step):
                self.__run.load(state, found)
        self.__random_state = spaces.RandomState().state_dict()
        if self.is_deepspeed_enabled:
            # Trainer insists on this file.
            torch.save(self.lr_scheduler.state_dict(), f"{checkpoint}/scheduler.pt")
        # Trainer finds nothing to load there, but a subclass finds its own files.
        self._load_optimizer_and_scheduler(checkpoint)
        return prepared

    def __scheduler_kind(self) -> str:
        return type(_runs.unwrapped(self.lr_scheduler)).__name__

    def __weights(self, names: tuple[str, ...] | None) -> dict[str, Any]:
        """With `names`, the model stands for only those of its tensors."""
        if names is not None:
            return {"model": _adapters_only.part_of(self.model, names)}
        return {"model": self.model if self.is_deepspeed_enabled else self.model_wrapped}

    def __state(self, names: tuple[str, ...] | None) -> dict[str, Any]:
        state = {"optimizer": self.optimizer}
        if self.is_deepspeed_enabled:
            state = _runs.deepspeed_parts(self.model_wrapped)
        state = state | self.__weights(names)
        state |= {"scheduler": self.lr_scheduler, "rng": spaces.RandomState()}
        if self.accelerator.scaler is not None:
            state["scaler"] = self.accelerator.scaler
        return state

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if self.__found is None and not self.__load_stock_weights(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def __load_stock_weights(self, path: str) -> bool:
        """Trainer would skip weights that `save_pretrained` has renamed, such as experts."""
        names = {"model.safetensors", "model.safetensors.index.json"}
        is_plain = not (self.is_fsdp_enabled or self.is_deepspeed_enabled)
        # Another class may have its own layout of files.
        is_plain &= super()._load_from_checkpoint.__func__ is Trainer._load_from_checkpoint  # noqa: SLF001
        if is_plain and names.intersection(os.listdir(path)):
            spaces.load(self.model, path, cast=True)
            return True
        return False

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self.__random_state is None:
            super()._load_rng_state(checkpoint)
        else:
            spaces.RandomState().load_state_dict(self.__random_state)

    def _run_epoch(self, model: Any, epoch: int, *args: Any, **options: Any) -> Any:
        self.__data.enter(epoch)
        # Some callbacks read their settings only when training begins.
        if self.args.save_strategy != "no":
            _stock_trainer.refuse_readers_of_folders(self)
        return super()._run_epoch(model, epoch, *args, **options)

    def _get_output_dir(self, trial: Any) -> str:
        return self.__scratch or super()._get_output_dir(trial)

    @contextmanager
    def __redirected(self) -> Iterator[str]:
        with tempfile.TemporaryDirectory(prefix="spaces-") as self.__scratch:
            try:
                yield self.__scratch
            finally:
                self.__scratch = None

    @contextmanager
    def _saving_step(self) -> Iterator[None]:
        run, step = self.__run, self.state.global_step
        if self.__scratch is not None:
            yield
            return
        if run is None:
            raise spaces.SettingError("Only `train` saves checkpoints. Call `save_model` instead.")
        _stock_trainer.refuse_readers_of_folders(self)
        stock, best = Path(self.__folder, f"checkpoint-{step}"), self.state.best_model_checkpoint
        was_there = stock.exists() or self.args.enable_jit_checkpoint
        with self.__redirected() as scratch:
            folder = Path(scratch, stock.name)
            folder.mkdir()
            yield
            best_step = self.state.best_global_step
            if best_step and best_step in (step, self.__last_persisted):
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
        self.__save_step(run, step, files)

    def __save_step(self, run: Run, step: int, files: tuple[tuple[str, bytes], ...]) -> None:
        if self.__names is not None:
            self.__names = _adapters_only.with_trained(self.model, self.__names)
        state, best = self.__state(self.__names), run.step_of(self.state.best_model_checkpoint)
        if self.args.save_only_model:
            state = self.__weights(self.__names)
        span = self.__persist_steps
        persist = span is None or step == best or step // span > self.__last_saved // span
        record: dict[str, Any] = {
            **self.__data.record(),
            "names": self.__names,
            "scheduler": self.__scheduler_kind(),
            "best": best,
            "persist": persist,
        }
        if files:
            record["files"] = {self.args.process_index: files}
        run.checkpoints.protected = set() if best is None else {best}
        run.save(state, step, record, persist=persist)
        self.__last_saved = step
        if persist:
            self.__last_persisted = step

    @_in_scratch
    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        super()._save_checkpoint(model, trial)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write the model as Trainer does, in a folder that `from_pretrained` reads."""
        if not (_internal_call and self.__scratch):
            super().save_model(output_dir, _internal_call)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        pass

    _save_scaler = _save_rng_state = _save_optimizer_and_scheduler

    def _finalize_training(self, *args: Any, **options: Any) -> Any:
        if self.__run is not None:
            checkpoints = self.__run.checkpoints
            checkpoints.wait()
            if self.__persist_steps is not None or checkpoints.restored_from == "memory":
                best = self.__run.step_of(self.state.best_model_checkpoint)
                checkpoints.protected = set() if best is None else {best}
                checkpoints.persist()
        # Trainer would compare the stock folders with a best step that may be in a bucket.
        with self.__redirected():
            return super()._finalize_training(*args, **options)

    def _load_best_model(self) -> None:
        path = self.state.best_model_checkpoint
        if not _stock_trainer.is_stock(path):
            saved: dict[str, Any] = {_runs.RECORD: {}}
            spaces.load(saved, path)
            # Under DeepSpeed, the step has the master weights, which may be in another dtype.
            weights = self.__weights(saved[_runs.RECORD].get("names"))
            spaces.load(weights, path, cast=True, trust=self.__options.get("trust", False))
        elif not self.__load_stock_weights(path):
            super()._load_best_model()
