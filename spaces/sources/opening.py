"""Opens a checkpoint of either format, also while another job is saving over it."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable
from typing import TypeVar

from spaces.sources.checkpoint import CheckpointSource, stamp_of
from spaces.sources.dcp.metadata import NAME, RANK_NAME
from spaces.sources.dcp.reader import DcpReader
from spaces.sources.files import FilesReader
from spaces.sources.folder import STANDARD_NAMES
from spaces.storage.base import Location, unreadable
from spaces_core.errors import CheckpointError
from spaces_core.wording import abbreviate

Result = TypeVar("Result")

# A reader keeps its files open where it can, so a save rarely makes it start over.
_ATTEMPTS = 20


def open_files(path: Location) -> CheckpointSource:
    """Open a folder of either format, a file of safetensors or torch.save, or an index."""
    return despite_saves(path, lambda: open_once(path))


def open_once(path: Location) -> CheckpointSource:
    """`open_files`, which raises if a save replaces the checkpoint just then."""
    path = path.parent if path.name == NAME else path
    try:
        names = path.names()
        if not names and not path.exists():
            raise CheckpointError(
                f"{path} does not exist, so it holds no checkpoint. Give a checkpoint's folder or "
                "file."
            )
        is_dcp = NAME in names or any(map(RANK_NAME.fullmatch, names))
        steps = sorted(fnmatch.filter(names, "step-[0-9]*"))
        has_weights = fnmatch.filter(names, "*.safetensors") or set(STANDARD_NAMES) & set(names)
        if not is_dcp and steps and not has_weights:
            raise CheckpointError(f"{path} holds {abbreviate(steps)}. Give one of those folders.")
        return DcpReader(path) if is_dcp else FilesReader(path)
    except CheckpointError:
        raise
    except OSError as error:
        raise unreadable(path, error) from None


def despite_saves(path: Location, attempt: Callable[[], Result]) -> Result:
    """Call `attempt`, and again if it fails because a save has replaced the checkpoint."""
    for _ in range(_ATTEMPTS - 1):
        stamp = stamp_of(path)
        try:
            return attempt()
        except CheckpointError:
            if stamp_of(path) == stamp:
                raise
    return attempt()
