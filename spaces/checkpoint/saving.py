"""`save` and `save_async`, and what happens in them on the caller's thread."""

from __future__ import annotations

import os
import re
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

import spaces
from spaces.adapters import deepspeed, peft
from spaces.checkpoint import assignment
from spaces.checkpoint.run.line import admit_plain_save
from spaces.checkpoint.save.queue import SaveQueue, queue_for
from spaces.checkpoint.save.rounds import Rounds
from spaces.checkpoint.save.steps import SaveRequest, SaveSteps
from spaces.checkpoint.save.task import SaveTask
from spaces.checkpoint.state.adapted import adapted_state
from spaces.checkpoint.state.local import LocalState
from spaces.checkpoint.writers.adapter import AdapterWriter
from spaces.checkpoint.writers.base import CheckpointWriter
from spaces.checkpoint.writers.dcp import DcpWriter
from spaces.checkpoint.writers.safetensors import HuggingFaceWriter, SafetensorsWriter
from spaces.group.base import counted, this_thread
from spaces.publish.position import Counters
from spaces.storage.base import Location
from spaces.storage.locations import locate
from spaces_core.arguments import expect
from spaces_core.errors import ArgumentError, CheckpointError, DtypeError, SettingError, SpacesError
from spaces_core.threads.collector import without_collector
from spaces_core.threads.future import SpacesFuture

_FORMATS: dict[str, type[CheckpointWriter]] = {
    "dcp": DcpWriter,
    "safetensors": SafetensorsWriter,
    "hf": HuggingFaceWriter,
}
_MAX_COUNTERS = 16


@dataclass(frozen=True)
class SaveReport:
    """What a save did."""

    # The bytes of the tensors that all ranks have written.
    bytes: int
    seconds: float


@counted(lambda space=None, **_: SaveCall(space))
def save(
    state: Any,
    path: str | os.PathLike[str],
    space: spaces.Reader | None = None,
    policy: str = "majority",
    format: str = "dcp",
    *,
    dtype: torch.dtype | None = None,
    lora: Literal["merge", "adapter"] | None = None,
) -> SaveReport:
    """Save a tree of tensors, views, modules, optimizers, Stateful objects and plain values.

    Every rank calls this: those of `space`, or else of the default process group, of the views'
    space or of the launcher. `path` is a folder that all of them share, or a bucket's URL. It holds
    the whole new checkpoint when the call returns, and the old one or the new one if it raises or
    is killed.

    With `policy="majority"` the largest holder of each tensor writes all of it, and with
    `"in_place"` each rank writes what it holds. `format="safetensors"` writes whole tensors, and
    `"hf"` what a transformers model's `save_pretrained` would. Neither overwrites. `dtype` converts
    floating-point tensors, except an optimizer's. No other thread may change the state meanwhile,
    except for what is saved through views.

    For a PEFT model, `"hf"` writes its adapters. `lora="adapter"` writes only the active one, and
    `lora="merge"` a plain model with the adapters merged. The model itself does not change.
    """
    return SaveCall(space).make(state, _request(path, policy, format, dtype), lora).result()


@counted(lambda space=None, **_: SaveCall(space))
def save_async(
    state: Any,
    path: str | os.PathLike[str],
    space: spaces.Reader | None = None,
    policy: str = "majority",
    format: str = "dcp",
    *,
    dtype: torch.dtype | None = None,
    lora: Literal["merge", "adapter"] | None = None,
) -> SpacesFuture[SaveReport]:
    """Copy this rank's part of the state, and `save` the copy in the background.

    Every rank calls this, with the arguments of `save`. The state may change as soon as the call
    returns, and the process group stays free for training. The call first waits for an earlier save
    that is still running, and the process waits for this one before it exits. If the save fails and
    no rank looks at its future, the next save raises that failure on all ranks.
    """
    call = SaveCall(space, background=True)
    return call.make(state, _request(path, policy, format, dtype), lora)


def _request(
    path: str | os.PathLike[str], policy: str, format: str, dtype: torch.dtype | None
) -> SaveRequest:
    if format not in _FORMATS:
        raise SettingError(f"The format is {format!r}. Choose one of {', '.join(_FORMATS)}.")
    if not isinstance(path, (str, os.PathLike, Location)):
        raise ArgumentError(f"`path` is a {type(path).__name__}. Pass the state, then a folder.")
    expect(dtype, torch.dtype, "dtype", optional=True)
    if dtype is not None and not dtype.is_floating_point:
        raise DtypeError(f"dtype={dtype} cannot hold weights. Pass a floating-point one.")
    folder, chooser = locate(path), assignment.policy_named(policy)
    admit = partial(admit_plain_save, folder)
    return SaveRequest(folder, _FORMATS[format], chooser, admit, dtype=dtype)


def _local_state(
    state: Any, space: spaces.Reader | None, request: SaveRequest, lora: peft.Mode | None
) -> tuple[LocalState, SaveRequest]:
    """This rank's part of the state, and the request with the writer that suits that state."""
    peft.check_mode(lora)
    as_pretrained = request.writer_class is HuggingFaceWriter
    if lora is not None and not as_pretrained:
        raise SettingError(f'lora={lora!r} is for exports. Also pass format="hf".')
    state = deepspeed.inside(state) if as_pretrained else state
    has_adapters = as_pretrained and isinstance(state, nn.Module) and peft.is_adapted(state)
    if lora is None and not has_adapters:
        return LocalState(state, space, request.dtype, as_pretrained), request
    if lora != "merge":
        request = request._replace(writer_class=AdapterWriter)
    return adapted_state(state, request.dtype, lora), request


def _counters(folder: Location, values: Mapping[str, object]) -> Counters:
    """The numbers in a save's arguments that may count its job's steps."""
    in_path = re.findall(r"\d{1,18}", str(folder))[-_MAX_COUNTERS:]
    counters = {f"path {index}": int(digits) for index, digits in enumerate(in_path)}
    ints = {
        key: value for key, value in values.items() if type(value) is int and 0 <= value < 2**63
    }
    return counters | {f"key {key}": ints[key] for key in sorted(ints, key=len)[:_MAX_COUNTERS]}


class SaveCall:
    """The caller's side of a save. Make it inside a `counted` function."""

    def __init__(self, space: spaces.Reader | None, *, background: bool = False) -> None:
        self._space, self._started = space, time.perf_counter()
        self.task = SaveTask("its path", background=background)
        self._queue: SaveQueue | None = None
        self._counters: Counters = {}
        self._nested = False
        this_thread.call = self

    def make(
        self, state: Any, request: SaveRequest, lora: peft.Mode | None = None
    ) -> SpacesFuture[SaveReport]:
        """Unless it is in the background, the save has succeeded when this returns."""
        task, folder = self.task, request.folder
        task.path = folder
        try:
            if not isinstance(state, LocalState):
                flatten = partial(_local_state, state, self._space, request, lora)
                state, request = without_collector(flatten)
            task.state = state
            viewed = [source.client for source in task.state.sources.values()]
            counters = _counters(folder, task.state.values)
        except Exception as error:
            task.state, viewed, counters = error, [], _counters(folder, {})
        self._queue = queue = queue_for(self._space, viewed)
        self._counters = queue.read_clocks() | counters
        me = threading.get_ident()
        self._nested = me in queue.callers
        if self._nested:
            raise CheckpointError(
                "This thread is already inside a save. In a signal handler, set a flag and save "
                "from the training loop."
            )

        def run(rounds: Rounds) -> SaveReport:
            nbytes = SaveSteps(request, rounds).run(last_outcome)
            return SaveReport(nbytes, time.perf_counter() - self._started)

        try:
            queue.callers.add(me)
            queue.await_saves()
            last_outcome = queue.failures.last_outcome()
            if task.background and isinstance(task.state, LocalState):
                try:
                    without_collector(partial(request.detach, task.state, queue.size))
                except Exception as error:
                    task.state.release()
                    task.state = error
            queue.start(task, self._counters, run)
            if last_outcome.unseen_failure is not None and not task.await_agreement():
                queue.failures.raise_unseen()
            queue.failures.save_began(folder, task.future if task.background else None)
            if not task.background:
                task.result()
            return task.future
        finally:
            queue.callers.discard(me)

    def give_up(self, error: BaseException) -> None:
        """Stop the task. If it has not begun, it runs only to tell the other ranks."""
        if not self._nested:
            self.task.stop(error)
            self.task.future.was_seen = True
            with suppress(SpacesError):
                queue = self._queue or queue_for(self._space, None)
                queue.failures.call_raised()
                queue.start(self.task, self._counters or queue.read_clocks(), lambda _: None)
