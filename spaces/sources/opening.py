"""Opens a checkpoint of either format as a source."""

from __future__ import annotations

from spaces.sources.checkpoint import CheckpointSource
from spaces.sources.stored.opening import despite_saves, open_as
from spaces.storage.base import Location


def open_files(path: Location) -> CheckpointSource:
    """Open a folder of either format, a file of safetensors or torch.save, or an index."""
    return despite_saves(path, lambda: open_once(path))


def open_once(path: Location) -> CheckpointSource:
    """`open_files`, which raises if a save replaces the checkpoint just then."""
    return open_as(path, _dcp, _files)


def _dcp(path: Location) -> CheckpointSource:
    from spaces.sources.dcp.reader import DcpReader

    return DcpReader(path)


def _files(path: Location) -> CheckpointSource:
    from spaces.sources.files import FilesReader

    return FilesReader(path)
