"""Deletes the steps that a run does not keep, and what its killed saves have left."""

from __future__ import annotations

import logging
import math
import secrets
import time
from collections.abc import Collection, Sequence
from contextlib import suppress

from spaces.checkpoint.run.root import Root, StepFolder
from spaces.checkpoint.writers import leftovers
from spaces.sources.dcp.metadata import NAME

_log = logging.getLogger("spaces")

# The other ranks wait meanwhile. What is not deleted in this time is left to the next save.
_MOST_SECONDS = 5.0


class Retention:
    """Only rank 0 uses it, in one save at a time. None of its failures fails a save."""

    def __init__(self, root: Root, keep: int | None) -> None:
        self._root, self._keep = root, keep
        # Old steps whose folders stay, and hold nothing more that can be deleted.
        self._settled: set[int] = set()

    def forget(self) -> None:
        """The run has gone back, and may use old steps' folders again."""
        self._settled.clear()

    def prune(self, newest: int, numbers: Sequence[int], damaged: Collection[int]) -> None:
        """Delete what is not kept of the steps before `newest`, which is whole and always stays."""
        if self._keep is None:
            return
        room = self._keep - 1
        deadline = math.inf
        for step in reversed(numbers):
            if step >= newest or step in self._settled:
                continue
            try:
                folder = self._root.look(step)
                if room and folder.is_whole and step not in damaged:
                    room -= 1
                    continue
                if folder.refusal is None:
                    leftovers.remove_checkpoint(folder.path, folder.names)
                    self._settled.add(step)
            except OSError as error:
                self._report(step, error)
            # The time runs from the first old step on, so that every save makes progress.
            deadline = min(deadline, time.monotonic() + _MOST_SECONDS)
            if time.monotonic() > deadline:
                break
        self._settled.intersection_update(numbers)

    def clear_killed_saves(self, saving: int, numbers: Sequence[int]) -> None:
        """Free the room that killed saves take, in the folders from the newest whole step on."""
        if self._keep is None or not self._root.path.shows_claims:
            return
        for step in reversed(numbers):
            # This also leaves a folder alone if a living save holds it.
            with suppress(OSError):
                folder = self._root.look(step)
                if folder.has_claim and step != saving and not folder.path.is_link():
                    _clear(folder)
                if folder.is_whole:
                    return

    def _report(self, step: int, error: OSError) -> None:
        if isinstance(error, PermissionError):
            self._settled.add(step)
        _log.warning(
            "%s cannot be deleted, so more than keep=%d steps stay: %s. Allow this job to delete "
            "there, or pass keep=None.",
            self._root.folder(step),
            self._keep,
            error.strerror or error,
        )


def _clear(folder: StepFolder) -> None:
    claim = folder.path.claim(secrets.token_hex(8), NAME)
    try:
        leftovers.clear(folder.path, claim.take())
    finally:
        claim.release()
        leftovers.clear_save(folder.path, claim.save_id)
    folder.path.remove_if_empty()
