"""`save` and `save_async`, and the export of views as a Hugging Face folder."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from spaces.checkpoint import assignment
from spaces.checkpoint.formats.dcp_writer import DcpWriter
from spaces.checkpoint.formats.safetensors_writer import SafetensorsWriter
from spaces.checkpoint.formats.writer import CheckpointWriter
from spaces.checkpoint.write.coordinator import Progress, Save
from spaces.checkpoint.write.group import SaveGroup, finish_saves, group_for
from spaces.checkpoint.write.rounds import Alone
from spaces.checkpoint.write.task import SaveTask
from spaces.launch import lifecycle
from spaces.publish.position import Counters
from spaces.reader import Reader
from spaces_client.runtime.future import SpacesFuture
from spaces_client.tensor import RemoteTensor
from spaces_core.errors import ArgumentError, CheckpointError, SettingError, SpacesError

_FORMATS: dict[str, Callable[[Path], CheckpointWriter]] = {
    "dcp": DcpWriter,
    "safetensors": SafetensorsWriter,
}
_MAX_COUNTERS = 16


def save(
    state: Any,
    path: str | os.PathLike[str],
    space: Reader | None = None,
    policy: str = "majority",
    format: str = "dcp",
) -> None:
    """Save a tree of tensors, views, modules, optimizers, Stateful objects and plain values.

    Every rank calls this: those of `space`, or else of the default process group, of the views'
    space or of the launcher. `path` is a folder that all of them share. It holds the whole new
    checkpoint when the call returns, and the old one or the new one if it raises or is killed.

    With `policy="majority"` the largest holder of each tensor writes all of it, and with
    `"in_place"` each rank writes what it holds. `format="safetensors"` writes whole tensors for
    `from_pretrained`, and never overwrites. No other thread may change the state meanwhile, except
    for what is saved through views.
    """
    call = None
    try:
        call = _SaveCall(path, space, background=False)
        call.make(state, policy, format)
    except BaseException as error:
        (call or _SaveCall(path, space, background=False)).give_up(error)
        raise


def save_async(
    state: Any,
    path: str | os.PathLike[str],
    space: Reader | None = None,
    policy: str = "majority",
    format: str = "dcp",
) -> SpacesFuture[None]:
    """Copy this rank's part of the state, and `save` the copy in the background.

    The state may change as soon as this returns. The process group is never used. An earlier save
    that is still running is waited for first, and so is this one when the process exits.
    """
    call = None
    try:
        call = _SaveCall(path, space, background=True)
        call.make(state, policy, format)
        return call.task.future
    except BaseException as error:
        (call or _SaveCall(path, space, background=True)).give_up(error)
        raise


def write_safetensors(
    tensors: Mapping[str, RemoteTensor],
    folder: str | os.PathLike[str],
    progress: Progress | None = None,
) -> int:
    """Write views of one space as a Hugging Face folder, from this process alone.

    All tensors have one version, which is returned: the holders' next update waits until the last
    is read. Memory use does not depend on their size. The result is model.safetensors, or shards
    of up to 5 GB with an index. The folder may hold other files, such as config.json, but not such
    a result. A failure leaves all of it or nothing. `progress(done, total)` is called with bytes.
    """
    task = SaveTask(folder)
    writer = SafetensorsWriter(_folder(folder))
    export = Save(task, writer, assignment.majority, Alone(task), progress)
    try:
        task.take(tensors)
        task.start(export.run)
        task.result()
    except BaseException as error:
        task.stop(error)
        raise
    return max(export.versions.values(), default=0)


def _folder(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise ArgumentError(f"`path` is a {type(path).__name__}. Pass the state, then a folder.")
    if "://" in os.fspath(path) or not os.fspath(path):
        raise SettingError(
            f"The path {os.fspath(path)!r} is not a folder of a file system. For other storage, "
            "use dcp.save with a RemoteTensorPlanner."
        )
    # A background save must not follow a later change of directory.
    return Path(os.path.expanduser(path)).absolute()


def _counters(folder: Path, values: Mapping[str, object]) -> Counters:
    """The numbers in a save's arguments that may count its job's steps."""
    in_path = map(int, re.findall(r"\d{1,18}", str(folder))[-_MAX_COUNTERS:])
    in_state = {
        k: value for k, value in values.items() if type(value) is int and 0 <= value < 2**63
    }
    return {f"path {index}": value for index, value in enumerate(in_path)} | {
        f"key {key}": in_state[key] for key in sorted(in_state, key=len)[:_MAX_COUNTERS]
    }


class _SaveCall:
    """The caller's side of a save. Whatever goes wrong, the call counts and the others hear."""

    def __init__(
        self, path: str | os.PathLike[str], space: Reader | None, *, background: bool
    ) -> None:
        self._path, self._space = path, space
        self.task = SaveTask(path, background=background)
        self._group: SaveGroup | None = None
        self._counters: Counters = {}
        self._nested = False

    def make(self, state: Any, policy: str, format: str) -> None:
        if format not in _FORMATS:
            raise SettingError(f"The format is {format!r}. Choose one of {', '.join(_FORMATS)}.")
        task, folder, chooser = self.task, _folder(self._path), assignment.policy_named(policy)
        task.take(state)
        self._group = group = group_for(self._space, task.viewed())
        self._counters = group.read_clocks() | _counters(folder, task.values())
        me = threading.get_ident()
        self._nested = me in group.callers
        if self._nested:
            raise CheckpointError(
                "This thread is already inside a save. In a signal handler, set a flag and save "
                "from the training loop."
            )

        def run(exchange: Alone) -> None:
            Save(task, _FORMATS[format](folder), chooser, exchange).run()

        try:
            group.callers.add(me)
            group.await_saves()
            if task.background:
                task.copy_state(group.size)
                lifecycle.before_threads_end(finish_saves)
            group.start(task, self._counters, run)
            if not task.background:
                task.result()
        finally:
            group.callers.discard(me)

    def give_up(self, error: BaseException) -> None:
        if not self._nested:
            self.task.stop(error)
            with suppress(SpacesError):
                group = self._group or group_for(self._space, None)
                group.start(self.task, self._counters or group.read_clocks(), lambda _: None)
