"""What the plug-ins for Trainer and accelerate share: a run's steps, each with a record of itself.

A step may be another framework's, and may lack any key but "model" and "optimizer". So a resume
reads the record first, and builds the state that fits the step.
"""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any, NamedTuple

import spaces
from spaces.adapters import schedulers

RECORD = "huggingface"
# The entries that only some precisions and backends have. A step may lack DeepSpeed's.
OPTIONAL = frozenset({"scaler", "deepspeed", "grad_scaler"})
_STEP = re.compile(r"(?:(?P<root>.*)/)?step-(?P<step>0|[1-9][0-9]*)/*")


class Found(NamedTuple):
    """A checkpoint that a job is about to resume from."""

    step: int
    # It is empty if another framework, or a plain loop, has saved the step.
    record: dict[str, Any]
    # None for one of the run's own steps, which may be in memory.
    path: str | None = None


class Run:
    """A root and its `Checkpoints`. Every rank makes the same calls."""

    def __init__(self, root: str | os.PathLike[str], keep: int | None, **options: Any) -> None:
        self.checkpoints = spaces.Checkpoints(root, keep, **options)
        self.root, self._trust = os.fspath(root).rstrip("/"), options.get("trust", False)

    def path_of(self, step: int) -> str:
        return f"{self.root}/step-{step}"

    def step_of(self, path: str | None) -> int | None:
        """The step that a path names, if it is one of this run's."""
        named = _STEP.fullmatch(path or "")
        is_own = named and os.path.realpath(named["root"] or ".") == os.path.realpath(self.root)
        return int(named["step"]) if named and is_own else None

    def newest(self) -> Found | None:
        state: dict[str, Any] = {RECORD: {}}
        step = self.checkpoints.restore(state)
        return None if step is None else Found(step, state[RECORD])

    def find(self, path: str) -> Found:
        state: dict[str, Any] = {RECORD: {}}
        step = self.step_of(path)
        if step is not None:
            self.checkpoints.restore(state, step)
            return Found(step, state[RECORD])
        spaces.load(state, path, trust=self._trust)
        named = _STEP.fullmatch(path)
        step = state[RECORD].get("step", named and int(named["step"]))
        if step is None:
            raise spaces.CheckpointError(
                f"{path} does not say which step it holds. To resume from it, name it step-<n>. To "
                "start from its weights, load them with `spaces.load`."
            )
        self.refuse_steps_after(step)
        return Found(step, state[RECORD], path)

    def refuse_steps_after(self, step: int) -> None:
        """The first save would refuse them too, but that may be hours away."""
        newest = self.newest()
        if newest is not None and newest.step > step:
            raise spaces.CheckpointError(
                f"{self.root} already has step {newest.step} of a run, and this job starts at step "
                f"{max(step, 0)}. Resume from that run, or save this one to another folder."
            )

    def load(self, state: dict[str, Any], found: Found) -> None:
        """Fill the model, the optimizer, and what the step has of the state's other entries."""
        keys = {*found.record.get("keys", ("model", "optimizer")), *OPTIONAL - {"scaler"}}
        wanted = {key: value for key, value in state.items() if key in keys}
        if found.path is not None:
            spaces.load(wanted, found.path, trust=self._trust)
            return
        try:
            self.checkpoints.restore(wanted, found.step)
        except spaces.CheckpointError as error:
            earlier = [step for step in self.checkpoints.steps() if step < found.step]
            if not earlier:
                raise
            raise spaces.CheckpointError(
                f"Step {found.step} cannot be restored. To go back, resume from "
                f"{self.path_of(earlier[-1])}. The cause: {error}"
            ) from error

    def save(
        self, state: dict[str, Any], step: int, record: Mapping[str, Any], **how: bool
    ) -> spaces.SpacesFuture[spaces.SaveReport]:
        record = {**record, "step": step, "keys": tuple(state)}
        return self.checkpoints.save_async({**state, RECORD: record}, step, **how)


def deepspeed_parts(engine: Any) -> dict[str, Any]:
    """A DeepSpeed engine's state, without its scheduler. The caller lists its own."""
    state: dict[str, Any] = import_module("spaces.integrations.deepspeed").training_state(engine)
    state.pop("scheduler", None)
    return state


def unwrapped(scheduler: Any) -> Any:
    """The scheduler inside accelerate's wrapper."""
    return scheduler.scheduler if hasattr(scheduler, "step_with_optimizer") else scheduler


def refuse_unknown_backend(accelerator: Any) -> None:
    kind = accelerator.distributed_type.value
    if kind not in ("NO", "FSDP", "DEEPSPEED") and not kind.startswith("MULTI_"):
        raise spaces.SettingError(
            f"These checkpoints do not work under {kind}. Use DDP, FSDP or DeepSpeed, or the "
            "framework's own checkpoints."
        )


@contextmanager
def replayed(scheduler: Any, count: int) -> Iterator[None]:
    """Bring a scheduler to `count` steps, for a load that brings no state that suits it.

    The learning rates that it arrives at replace those that the block loads into its optimizer.
    """
    scheduler = unwrapped(scheduler)
    if schedulers.needs_metrics(scheduler):
        # The optimizer's rates are all that is left of the past evaluations.
        yield
        return
    schedulers.advance(scheduler, count)
    rates = [
        {key: copy.copy(group[key]) for key in ("lr", "initial_lr") if key in group}
        for group in scheduler.optimizer.param_groups
    ]
    yield
    for group, own in zip(scheduler.optimizer.param_groups, rates):
        group.update(own)
