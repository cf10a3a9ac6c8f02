"""A callback and a strategy for Lightning."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

import spaces
from spaces.integrations import _require
from spaces.integrations._publishing import Publishing
from spaces.sources.formats import DCP_INDEX
from spaces.sources.pickles.archive import load_archive
from spaces.sources.pickles.trust import Trust
from spaces.sources.stored.dcp import MAX_VALUE_BYTES
from spaces.storage.base import unreadable
from spaces.storage.locations import locate

_require("lightning", "2.6")

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector

__all__ = ["PublishCallback", "SpacesStrategy"]

# The key of Lightning's own state, as rank 0 has it. As a second file, it would not be atomic.
_REST = "lightning"
_STOCK_FILE = "meta.pt"
_ADVICE = (
    "If you trust the checkpoint, pass weights_only=False to the trainer's call, which stands for "
    "trust=True."
)


class PublishCallback(Publishing, Callback):  # type: ignore[misc]
    """Publishes a snapshot of the module at the start, every `every` steps and at the end.

    Give one to the trainer on every rank, with that rank's `space`. The snapshot's version is the
    global step. `prefix` and `dtype` are those of `Spaces.snapshot`.
    """

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin()
        self._publish(pl_module, trainer.global_step, always=True)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        self._publish(pl_module, trainer.global_step)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._publish(pl_module, trainer.global_step, always=True)
        self._end()

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        """A resumed run that had already finished calls none of the other hooks."""
        self.on_train_end(trainer, pl_module)


class SpacesStrategy(ModelParallelStrategy):  # type: ignore[misc]
    """`ModelParallelStrategy`, with its checkpoints saved and loaded by `spaces`."""

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """Nothing is copied or gathered: the save takes the module itself."""
        return {}

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        return {}

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise spaces.SettingError(
                "SpacesStrategy takes a store's settings from the environment."
            )
        if not self._save_distributed_checkpoint:
            raise spaces.SettingError("SpacesStrategy needs save_distributed_checkpoint=True.")
        state = self._state(with_optimizers="optimizer_states" in checkpoint)
        if self.global_rank == 0:
            rest = io.BytesIO()
            torch.save(checkpoint, rest)
            state[_REST] = torch.frombuffer(rest.getbuffer(), dtype=torch.uint8)
            # Another strategy may have left a file here, which a save is expected to replace.
            if os.path.isfile(filepath):
                os.remove(filepath)
        path = self.broadcast(filepath)
        spaces.save(state, path, policy="in_place")
        if self.global_rank == 0:
            Path(path, _STOCK_FILE).unlink(missing_ok=True)
        # Lightning names and deletes checkpoints by fsspec's listings, which lack this save.
        if "://" in str(path):
            _forget_listings(path)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> Any:
        """Only `weights_only=False` lets the checkpoint run code."""
        path, trusts = self.broadcast(checkpoint_path), weights_only is False
        if os.path.isfile(path):
            return super().load_checkpoint(path, not trusts)
        rest = {_REST: torch.empty(0, dtype=torch.uint8)}
        # Lightning's own loader would unpickle the index of a stock folder without any check.
        is_stock = spaces.load(rest, path, allow_missing=True).missing
        data = _read_stock(path) if is_stock else rest[_REST].numpy().tobytes()
        trust, where = Trust(trusts, self._own_values), f"Lightning's state in {path}"
        checkpoint = load_archive(data, where, trust, device="cpu", advice=_ADVICE)
        has_optimizers = "optimizer_states" in checkpoint
        if is_stock:
            with spaces.open_checkpoint(path) as saved:
                has_optimizers = any(name.startswith("optimizer_0.") for name in saved.names())
        state = self._state(with_optimizers=has_optimizers)
        allow_missing = not self.lightning_module.strict_loading
        spaces.load(state, path, allow_missing=allow_missing, trust=trusts)
        return checkpoint

    def _own_values(self) -> Iterator[object]:
        """What this run would put in Lightning's own state, apart from plain data."""
        module = self.lightning_module
        trainer = module.trainer
        yield module.hparams
        if trainer.datamodule is not None:
            yield from (trainer.datamodule.hparams, trainer.datamodule.state_dict())
        yield from (callback.state_dict() for callback in trainer.callbacks)
        yield from (config.scheduler.state_dict() for config in self.lr_scheduler_configs)

    def _state(self, *, with_optimizers: bool) -> dict[str, Any]:
        optimizers = self.optimizers if with_optimizers else []
        return {"state_dict": self.model} | {f"optimizer_{n}": o for n, o in enumerate(optimizers)}


def _forget_listings(url: Any) -> None:
    """A program that calls `save_checkpoint` itself may have no fsspec package for its store."""
    with suppress(ImportError, ValueError):
        get_filesystem(url).invalidate_cache()


def _last_candidates(trainer: Any) -> Iterator[str]:
    """The paths that Lightning would consider for "last", each with its URL's scheme."""
    for callback in trainer.callbacks:
        if isinstance(callback, OnExceptionCheckpoint):
            yield str(callback.ckpt_path)
        elif isinstance(callback, ModelCheckpoint):
            folder = str(callback._ModelCheckpoint__resolve_ckpt_dir(trainer))  # noqa: SLF001
            files = get_filesystem(folder)
            files.invalidate_cache()
            for path in files.ls(folder, detail=False) if files.exists(folder) else ():
                name = Path(path)
                is_last = re.match(callback.CHECKPOINT_NAME_LAST, name.stem)
                if is_last and name.suffix == callback.FILE_EXTENSION:
                    yield os.path.join(folder, name.name)


def _find_last(trainer: Any) -> str | None:
    """The newest whole checkpoint. A bucket's folder has no time, but the index in it has."""
    found = []
    for path in _last_candidates(trainer):
        files = get_filesystem(path)
        for file in filter(files.isfile, (os.path.join(path, DCP_INDEX), path)):
            # A bucket's times are whole seconds. Of two that tie, "last-v1" came after "last".
            found.append((files.modified(file).timestamp(), len(path), path))
    return max(found)[2] if found else None


def _parse_ckpt_path(connector: Any, state_fn: Any, path: Any, *more: Any, **options: Any) -> Any:
    """Lightning's own search for "last" drops a URL's scheme, finds nothing, and starts anew."""
    trainer = connector.trainer
    if isinstance(trainer.strategy, SpacesStrategy):
        # With this callback, Lightning resumes unasked, unless Slurm has left a checkpoint.
        has_callback = any(isinstance(one, OnExceptionCheckpoint) for one in trainer.callbacks)
        is_unasked = has_callback and path is None and state_fn == "fit"
        if path == "last" or (is_unasked and not connector._hpc_resume_path):  # noqa: SLF001
            path = _find_last(trainer) or path
    return _stock_parse_ckpt_path(connector, state_fn, path, *more, **options)


# A strategy has no hook that runs before the path is chosen.
_stock_parse_ckpt_path = _CheckpointConnector._parse_ckpt_path  # noqa: SLF001
_CheckpointConnector._parse_ckpt_path = _parse_ckpt_path  # noqa: SLF001


def _read_stock(path: Any) -> bytes:
    file = locate(path) / _STOCK_FILE
    try:
        return file.read_bytes(MAX_VALUE_BYTES)
    except spaces.CheckpointError:
        raise
    except OSError as error:
        raise unreadable(file, error) from None
