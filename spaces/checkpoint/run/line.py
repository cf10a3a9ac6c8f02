"""What a job's saves do to the other steps under its root: refuse them, move them or delete them.

The steps must form one line, on which each step continues the one before it. So a job may save a
step that is later than all in the root, or save its own newest step again. To go back, it restores
an earlier step. The restore changes nothing in the root, since the job may only be an evaluator.
The job's next save abandons the later steps that the restore saw: before it writes, it moves each
of them to a folder named `abandoned-step-<n>`.

The steps are moved from the oldest to the newest, and each is whole in its new folder before it
leaves the old one. So a crash at any point loses nothing, and leaves as the newest step either the
end of the old line or the step that was restored. The new line begins only when all are gone.

A save also deletes the steps that the run does not keep, and the files of saves that were killed.
A failure to delete them never fails the save.
"""

from __future__ import annotations

import itertools
import logging
import math
import secrets
import time
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress

from spaces.checkpoint.run.root import Root, step_of
from spaces.checkpoint.writers import leftovers
from spaces.sources.dcp.metadata import NAME
from spaces.storage.base import Location
from spaces_core.errors import CheckpointError
from spaces_core.faults import fault_point
from spaces_core.wording import first_few

_log = logging.getLogger("spaces")

# The other ranks wait while rank 0 deletes steps. What takes longer is left to the next save.
_DELETION_SECONDS = 5.0
# For each root, the line on which this process has restored an earlier step and not saved since.
_gone_back: dict[Location, Line] = {}


class Line:
    """One job's place in a run. Restores and saves take turns, so it needs no lock.

    Only rank 0 changes the root, and only on rank 0 are all the fields kept up to date. `keep` is
    how many steps stay, or None if all do.
    """

    def __init__(self, root: Root, keep: int | None) -> None:
        self._root, self._keep = root, keep
        # The step that was restored. It is None again once the next save has been admitted.
        self._restored: int | None = None
        # The steps that this job may overwrite: the last that it restored or committed, and those
        # that it has begun to save since.
        self._own: set[int] = set()
        # The steps that the next save abandons, each with the stamp that the restore saw.
        self._later: dict[int, Hashable] = {}
        # The numbers of the root's step folders at the start of the running save.
        self._numbers: list[int] = []
        # Old steps whose folders may still be there, but hold nothing more that can be deleted.
        self._settled: set[int] = set()
        # The steps that a restore could not read. They do not count towards `keep`.
        self.damaged: set[int] = set()

    def restored(self, step: int, later: Mapping[int, Hashable]) -> None:
        """Note that this step was restored. `later` has the stamps of the steps after it."""
        self._restored, self._own, self._later = step, {step}, dict(later)
        self.damaged.discard(step)
        # A run that has gone back may use the folders of old steps again.
        self._settled.clear()
        _gone_back.pop(self._root.path, None)
        if later:
            _gone_back[self._root.path] = self

    def check(self, step: int, numbers: Sequence[int]) -> None:
        """Raise if a save of this step would overwrite another run's step, or be hidden by one."""
        in_the_way = [
            other
            for other in numbers
            if (other > step or (other == step and step not in self._own))
            and self._root.look(other).is_whole
            and not self._is_abandoned(other)
        ]
        if in_the_way:
            raise CheckpointError(
                f"Step {step} cannot be saved, as {self._root} already has step "
                f"{first_few(in_the_way)}. To continue that run, call `restore` on this "
                "Checkpoints first, with `step=` to go back. To start another run, give it a root "
                "of its own."
            )

    def admit(self, step: int) -> None:
        """Check the step and make room for it, before anything of it is written."""
        numbers = self._root.numbers()
        self.check(step, numbers)
        abandoned = self._set_aside(numbers)
        self._numbers = [other for other in numbers if other not in abandoned]
        self._own.add(step)
        self._clear_killed_saves(step)
        if self._restored is not None and self._root.stamp(self._restored) is not None:
            # The job before this one may have been killed before it had deleted its old steps.
            self._delete_before(self._restored)
        self._restored = None

    def committed(self, step: int) -> None:
        """Note that the step is saved, and delete the old steps that it makes unnecessary."""
        self._own = {step}
        self.damaged.discard(step)
        self._delete_before(step)

    def admit_plain_save(self, step: int) -> None:
        """Abandon the later steps if `spaces.save` writes among them, as `admit` would."""
        if self._later and self._restored is not None and self._restored < step <= max(self._later):
            self._set_aside(self._root.numbers())

    def _is_abandoned(self, step: int) -> bool:
        """Whether the restore saw this later step, and no job has saved it again since."""
        return step in self._later and self._root.stamp(step) == self._later[step]

    def _set_aside(self, numbers: Sequence[int]) -> list[int]:
        """Move the abandoned steps out of the line, and give their numbers."""
        steps = list(filter(self._is_abandoned, numbers))
        for step in steps:
            folder, target = self._root.folder(step), self._free_folder(step)
            fault_point("line.setting_aside", step)
            try:
                folder.move_folder(target, NAME)
            except OSError as error:
                raise CheckpointError(
                    f"The run has gone back to step {self._restored}, but {folder} cannot be moved "
                    f"to {target.name}: {error.strerror or error}. Move it yourself, or save to "
                    "another root."
                ) from error
            self.damaged.discard(step)
            _log.warning("The run has gone back, so %s is now %s.", folder, target.name)
        self._later = {}
        if _gone_back.get(self._root.path) is self:
            del _gone_back[self._root.path]
        return steps

    def _free_folder(self, step: int) -> Location:
        taken, first = self._root.path.names(), f"abandoned-step-{step}"
        names = itertools.chain([first], (f"{first}.{count}" for count in itertools.count(2)))
        return self._root.path / next(name for name in names if name not in taken)

    def _delete_before(self, newest: int) -> None:
        """Delete the steps before `newest` that are not kept. `newest` is whole, and stays."""
        if self._keep is None:
            return
        room, deadline = self._keep - 1, math.inf
        for step in reversed(self._numbers):
            if step >= newest or step in self._settled:
                continue
            try:
                folder = self._root.look(step)
                if room and folder.is_whole and step not in self.damaged:
                    room -= 1
                    continue
                if folder.refusal is None:
                    leftovers.remove_checkpoint(folder.path, folder.names)
                    self._settled.add(step)
            except OSError as error:
                if isinstance(error, PermissionError):
                    self._settled.add(step)
                _log.warning(
                    "%s cannot be deleted, so more than keep=%d steps stay: %s. Allow this job to "
                    "delete there, or pass keep=None.",
                    self._root.folder(step),
                    self._keep,
                    error.strerror or error,
                )
            # The time is counted from the first deletion on, so that every save makes progress.
            deadline = min(deadline, time.monotonic() + _DELETION_SECONDS)
            if time.monotonic() > deadline:
                break
        self._settled.intersection_update(self._numbers)

    def _clear_killed_saves(self, saving: int) -> None:
        """Delete the files of killed saves, from the newest folder down to the newest whole one."""
        if self._keep is None or not self._root.path.shows_claims:
            return
        for step in reversed(self._numbers):
            # The claim on a folder also raises an OSError if a running save holds that folder.
            with suppress(OSError):
                folder = self._root.look(step)
                if folder.has_claim and step != saving and not folder.path.is_link():
                    _clear(folder.path)
                if folder.is_whole:
                    return


def _clear(folder: Location) -> None:
    claim = folder.claim(secrets.token_hex(8), NAME)
    try:
        leftovers.clear(folder, claim.take())
    finally:
        claim.release()
        leftovers.clear_save(folder, claim.save_id)
    folder.remove_if_empty()


def admit_plain_save(folder: Location) -> None:
    """For `spaces.save`, whose folder may be a step of a run in which this process went back."""
    line, step = _gone_back.get(folder.parent), step_of(folder.name)
    if line is not None and step is not None:
        line.admit_plain_save(step)
