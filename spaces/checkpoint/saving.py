"""`save` and `save_async`."""

from __future__ import annotations

import os
import re
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from spaces.checkpoint import assignment
from spaces.checkpoint.run.line import admit_plain_save
from spaces.checkpoint.save.admission import AdmittedSave
from spaces.checkpoint.save.group import SaveGroup, finish_saves, group_for
from spaces.checkpoint.save.task import SaveTask
from spaces.checkpoint.state.local import LocalState
from spaces.checkpoint.writers.base import CheckpointWriter
from spaces.checkpoint.writers.dcp import DcpWriter
from spaces.checkpoint.writers.safetensors import HuggingFaceWriter, SafetensorsWriter
from spaces.group.rounds import SingleRankGroup
from spaces.job import lifecycle
from spaces.publish.position import Counters
from spaces.reader import Reader
from spaces.storage.base import Location
from spaces.storage.locations import locate
from spaces_core.arguments import expect
from spaces_core.errors import ArgumentError, CheckpointError, DtypeError, SettingError, SpacesError
from spaces_core.threads.future import SpacesFuture

_FORMATS: dict[str, Callable[[Location], CheckpointWriter]] = {
    "dcp": DcpWriter,
    "safetensors": SafetensorsWriter,
    "hf": HuggingFaceWriter,
}
_MAX_COUNTERS = 16


@dataclass(frozen=True)
class SaveReport:
    """What a save did."""

    # Of the tensors that all ranks have written.
    bytes: int
    seconds: float


class Request(NamedTuple):
    path: str | os.PathLike[str] | Location
    policy: str
    format: str = "dcp"
    dtype: torch.dtype | None = None
    # Called on rank 0 before the folder is touched. It may raise, to refuse the save.
    admit: Callable[[Location], None] = admit_plain_save
    # How much longer than usual the other ranks wait for that.
    admit_seconds: float = 0.0
    # Called on rank 0 once the checkpoint is there.
    committed: Callable[[], None] = lambda: None


def save(
    state: Any,
    path: str | os.PathLike[str],
    space: Reader | None = None,
    policy: str = "majority",
    format: str = "dcp",
    *,
    dtype: torch.dtype | None = None,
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
    """
    call = None
    try:
        call = SaveCall(space, background=False)
        return call.make(state, Request(path, policy, format, dtype)).result()
    except BaseException as error:
        (call or SaveCall(space, background=False)).give_up(error)
        raise


def save_async(
    state: Any,
    path: str | os.PathLike[str],
    space: Reader | None = None,
    policy: str = "majority",
    format: str = "dcp",
    *,
    dtype: torch.dtype | None = None,
) -> SpacesFuture[SaveReport]:
    """Copy this rank's part of the state, and `save` the copy in the background.

    The state may change as soon as this returns. The process group is never used. An earlier save
    that is still running is waited for first, and so is this one when the process exits. If the
    save fails and no rank looks at its future, the next save raises that failure on all ranks.
    """
    call = None
    try:
        call = SaveCall(space, background=True)
        return call.make(state, Request(path, policy, format, dtype))
    except BaseException as error:
        (call or SaveCall(space, background=True)).give_up(error)
        raise


def _counters(folder: Location, values: Mapping[str, object]) -> Counters:
    """The numbers in a save's arguments that may count its job's steps."""
    in_path = map(int, re.findall(r"\d{1,18}", str(folder))[-_MAX_COUNTERS:])
    in_state = {
        k: value for k, value in values.items() if type(value) is int and 0 <= value < 2**63
    }
    return {f"path {index}": value for index, value in enumerate(in_path)} | {
        f"key {key}": in_state[key] for key in sorted(in_state, key=len)[:_MAX_COUNTERS]
    }


class SaveCall:
    """The caller's side of a save. Whatever goes wrong, the call counts and the others hear.

    So each public function must catch all exceptions from its first line on, and `give_up`.
    """

    def __init__(self, space: Reader | None, *, background: bool) -> None:
        self._space, self._started = space, time.perf_counter()
        self.task = SaveTask("its path", background=background)
        self._group: SaveGroup | None = None
        self._counters: Counters = {}
        self._nested = False

    def make(self, state: Any, request: Request) -> SpacesFuture[SaveReport]:
        """Unless it is in the background, the save has succeeded when this returns."""
        path, policy, format, dtype, admit, admit_seconds, committed = request
        self.task.path, space = path, self._space
        if format not in _FORMATS:
            raise SettingError(f"The format is {format!r}. Choose one of {', '.join(_FORMATS)}.")
        if not isinstance(path, (str, os.PathLike, Location)):
            raise ArgumentError(
                f"`path` is a {type(path).__name__}. Pass the state, then a folder."
            )
        expect(dtype, torch.dtype, "dtype", optional=True)
        if dtype is not None and not dtype.is_floating_point:
            raise DtypeError(f"dtype={dtype} cannot hold weights. Pass a floating-point one.")
        task, folder, chooser = self.task, locate(path), assignment.policy_named(policy)
        task.take(lambda: LocalState(state, space, dtype, as_pretrained=format == "hf"))
        self._group = group = group_for(self._space, task.viewed())
        self._counters = group.read_clocks() | _counters(folder, task.values())
        me = threading.get_ident()
        self._nested = me in group.callers
        if self._nested:
            raise CheckpointError(
                "This thread is already inside a save. In a signal handler, set a flag and save "
                "from the training loop."
            )

        def run(exchange: SingleRankGroup) -> SaveReport:
            writer = _FORMATS[format](folder)
            writer.require(admit, admit_seconds)
            nbytes = AdmittedSave(task, writer, chooser, exchange, committed, last_outcome).run()
            return SaveReport(nbytes, time.perf_counter() - self._started)

        try:
            group.callers.add(me)
            group.await_saves()
            last_outcome = group.failures.last_outcome()
            if task.background:
                task.copy_state(group.size)
                lifecycle.before_threads_end(finish_saves)
            group.start(task, self._counters, run)
            if last_outcome.unseen_failure is not None and not task.await_agreement():
                group.failures.raise_unseen()
            group.failures.save_began(folder, task.future if task.background else None)
            if not task.background:
                task.result()
            return task.future
        finally:
            group.callers.discard(me)

    def give_up(self, error: BaseException) -> None:
        if not self._nested:
            self.task.stop(error)
            self.task.future.was_seen = True
            with suppress(SpacesError):
                group = self._group or group_for(self._space, None)
                group.failures.call_raised()
                group.start(self.task, self._counters or group.read_clocks(), lambda _: None)
