"""`save` and `save_async`, and the export of views as a Hugging Face folder."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from spaces.checkpoint import assignment
from spaces.checkpoint.formats.dcp_writer import DcpWriter
from spaces.checkpoint.formats.safetensors_writer import SafetensorsWriter
from spaces.checkpoint.formats.writer import CheckpointWriter
from spaces.checkpoint.state.local import LocalState
from spaces.checkpoint.write.coordinator import Progress, Save
from spaces.checkpoint.write.group import SaveGroup, group_for
from spaces.checkpoint.write.rounds import Alone
from spaces.reader import Reader
from spaces_client.runtime.future import SpacesFuture
from spaces_client.tensor import RemoteTensor
from spaces_core.errors import SettingError
from spaces_core.system.buffers import BufferPool

_log = logging.getLogger("spaces")

_FORMATS: dict[str, Callable[[Path], CheckpointWriter]] = {
    "dcp": DcpWriter,
    "safetensors": SafetensorsWriter,
}
# Keeps the buffer of the last asynchronous save for the next.
_copies = BufferPool(0)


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
    call = _SaveCall(state, path, space, policy, format)
    with call.save_group.calling(), call.save_group.lock:
        call.run()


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
    call, saving = _SaveCall(state, path, space, policy, format), SpacesFuture[None]()

    def run() -> None:
        try:
            call.run()
        except BaseException as error:
            # Nobody may ever look at the future.
            _log.error("The save to %s failed: %s", path, error)
            raise
        finally:
            call.save_group.lock.release()

    with call.save_group.calling():
        call.save_group.lock.acquire()
        try:
            call.detach()
            threading.Thread(
                target=saving.fulfil, args=(run,), name="spaces-save", daemon=True
            ).start()
        except BaseException:
            call.save_group.lock.release()
            raise
    return saving


def write_safetensors(
    tensors: Mapping[str, RemoteTensor],
    folder: str | os.PathLike[str],
    progress: Progress | None = None,
) -> int:
    """Write views of one space as a Hugging Face folder, from this process alone.

    All tensors have one version, which is returned: the holders' next update waits until the last
    is read. Memory use does not depend on their size. The result is model.safetensors, or shards
    of up to 5 GB with an index. The folder may hold other files, such as config.json, but not such
    a result. A failure leaves nothing behind. `progress(done, total)` is called with bytes.
    """
    writer = SafetensorsWriter(_folder(folder))
    versions = Save(
        lambda: LocalState(tensors), writer, assignment.majority, Alone(), progress
    ).run()
    return max(versions.values(), default=0)


def _folder(path: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(path) or not os.fspath(path):
        raise SettingError(
            f"The path {os.fspath(path)!r} is not a folder of a file system. For other storage, "
            "use dcp.save with a RemoteTensorPlanner."
        )
    # A background save must not follow a later change of directory.
    return Path(path).absolute()


class _SaveCall:
    """A state that cannot be saved still takes part, to tell the other ranks so."""

    def __init__(
        self,
        state: Any,
        path: str | os.PathLike[str],
        space: Reader | None,
        policy: str,
        format: str,
    ) -> None:
        if format not in _FORMATS:
            raise SettingError(f"The format is {format!r}. Choose one of {', '.join(_FORMATS)}.")
        self._writer, self._policy = (
            _FORMATS[format](_folder(path)),
            assignment.policy_named(policy),
        )
        self._contents: LocalState | Exception
        try:
            self._contents = LocalState(state)
            viewed = [source.client for source in self._contents.sources.values()]
        except Exception as error:
            self._contents, viewed = error, []
        self.save_group: SaveGroup = group_for(space, viewed)

    def detach(self) -> None:
        try:
            self._get().detach(_copies, self.save_group.size)
        except Exception as error:
            self._contents = error

    def run(self) -> None:
        try:
            Save(self._get, self._writer, self._policy, self.save_group.begin()).run()
        finally:
            # The copy's buffer goes back to the pool.
            del self._contents

    def _get(self) -> LocalState:
        if isinstance(self._contents, Exception):
            raise self._contents
        return self._contents
