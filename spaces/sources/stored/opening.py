"""Tells the format of a checkpoint and opens it, also while another job is saving over it."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable
from typing import TypeVar

from spaces.sources.folder import STANDARD_NAMES
from spaces.sources.formats import DCP_INDEX, DCP_RANK_INDEX
from spaces.sources.stored.base import StoredCheckpoint, stamp_of
from spaces.storage.base import Location, unreadable
from spaces_core.errors import CheckpointError
from spaces_core.wording import abbreviate

Result = TypeVar("Result")

# A reader keeps its files open where it can, so a save rarely makes it start over.
_ATTEMPTS = 20


def open_stored(path: Location) -> StoredCheckpoint:
    """Open a checkpoint of any format in order to list or verify it."""
    return despite_saves(path, lambda: open_as(path, _dcp, _files))


def _dcp(path: Location) -> StoredCheckpoint:
    from spaces.sources.stored.dcp import StoredDcp

    return StoredDcp(path)


def _files(path: Location) -> StoredCheckpoint:
    from spaces.sources.stored.files import StoredFiles

    return StoredFiles(path)


def open_as(
    path: Location, dcp: Callable[[Location], Result], files: Callable[[Location], Result]
) -> Result:
    """Call the opener that fits. It raises if a save replaces the checkpoint just then."""
    path = path.parent if path.name == DCP_INDEX else path
    try:
        names = path.names()
        if not names and not path.exists():
            raise CheckpointError(
                f"{path} does not exist, so it holds no checkpoint. Give a checkpoint's folder or "
                "file."
            )
        is_dcp = DCP_INDEX in names or any(map(DCP_RANK_INDEX.fullmatch, names))
        steps = sorted(fnmatch.filter(names, "step-[0-9]*"))
        has_weights = fnmatch.filter(names, "*.safetensors") or set(STANDARD_NAMES) & set(names)
        if not is_dcp and steps and not has_weights:
            raise CheckpointError(f"{path} holds {abbreviate(steps)}. Give one of those folders.")
        return dcp(path) if is_dcp else files(path)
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
