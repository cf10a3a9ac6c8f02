"""What a job's saves do to the other steps under its root: refuse them, move them or delete them.

The steps must form one line, on which each step continues the one before it. So a job may save a
step that is later than all in the root, or save its own newest step again. To go back, it restores
an earlier step. The restore changes nothing in the root, since the job may only be an evaluator.
The job's next save abandons the later steps that the restore saw: before it writes, it moves each
of them to a folder named `abandoned-step-<n>`.

The steps are moved from the oldest to the newest, and each is whole in its new folder before it
leaves the old one. So a crash at any point loses nothing, and leaves as the newest step either the
end of the old line or the step that was restored. The new line begins only when all are gone.

Steps in memory are on the same line. The first save after a restore replaces the root's marker,
which abandons all steps in memory except the one that was restored.

A save also deletes the steps that the run does not keep, and the files of saves that were killed.
A failure to delete them never fails the save.
"""

from __future__ import annotations

import itertools
import logging
import math
import secrets
import time
from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import suppress

from spaces.checkpoint.run.marker import MARKER, Marker
from spaces.checkpoint.run.root import Root, step_of
from spaces.checkpoint.writers import leftovers
from spaces.sources.formats import DCP_INDEX
from spaces.storage.base import Location
from spaces_core.errors import CheckpointError
from spaces_core.faults import fault_point
from spaces_core.wording import first_few

_log = logging.getLogger("spaces")

# The other ranks wait while rank 0 deletes steps. What takes longer is left to the next save.
_DELETION_SECONDS = 5.0
# For each root, the line on which this process has restored a step and not saved since.
_gone_back: dict[Location, Line] = {}
# For each root, the id in its marker, as this process last saw it.
_marked: dict[Location, str | None] = {}


class Line:
    """One job's place in a run. Restores and saves take turns, so it needs no lock.

    Only rank 0 changes the root, and only on rank 0 are all the fields kept up to date. `keep` is
    how many steps stay, or None if all do.
    """

    def __init__(self, root: Root, keep: int | None) -> None:
        self._root, self._keep = root, keep
        # The step that was restored. It is None again once the next save has been admitted.
        self._restored: int | None = None
        # Whether the job named that step, which may then be older than the newest in memory.
        self._is_chosen = False
        # The steps that this job may overwrite: the last that it restored or committed, and those
        # that it has begun to save since.
        self._own: set[int] = set()
        # The steps that the next save abandons, each with the stamp that the restore saw.
        self._later: dict[int, Hashable] = {}
        # The numbers of the root's step folders at the start of the running save.
        self._numbers: list[int] = []
        # The steps that the running save does not delete.
        self._protected: frozenset[int] = frozenset()
        # Old steps whose folders may still be there, but hold nothing more that can be deleted.
        self._settled: set[int] = set()
        # The steps that a restore could not read. They do not count towards `keep`.
        self.damaged: set[int] = set()
        # An estimate of the bytes of the steps that the next save sets aside. All ranks have it.
        self.later_bytes = 0
        # Whether the root has a whole step, as of the last save.
        self.has_steps = False
        self._serial = 0
        self.start(())

    def start(self, continues: Collection[str]) -> None:
        """Have the next save begin a line in memory, which goes on from the saves of these ids."""
        self._continues = sorted(continues)
        # The id that this job has put in the marker, and whether it has been admitted since.
        self._id: str | None = None
        self._has_saved = False
        # The newest step of this job, and the newest that it has in memory.
        self._newest: int | None = None
        self.in_memory: int | None = None
        # Whether the newest step in memory was saved after the root's step of its number.
        self._is_unwritten = False

    def restored(
        self, step: int, later: Mapping[int, Hashable], save_id: str | None, *, is_chosen: bool
    ) -> None:
        """Note that this step was restored, from the save in memory that has this id if any.

        `later` has the stamps of the root's steps after it.
        """
        self.start([] if save_id is None else [save_id])
        self._newest, self.in_memory = step, None if save_id is None else step
        self._restored, self._own, self._later = step, {step}, dict(later)
        self._is_chosen = is_chosen
        self.damaged.discard(step)
        # A run that has gone back may use the folders of old steps again.
        self._settled.clear()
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
            raise self.refusal(step, in_the_way)

    def refusal(self, step: int, in_the_way: Sequence[int], where: str = "") -> CheckpointError:
        return CheckpointError(
            f"Step {step} cannot be saved, as {self._root} already has step "
            f"{first_few(in_the_way)}{where}. To continue that run, call `restore` on this "
            "Checkpoints first, with `step=` to go back. To start another run, give it a root "
            "of its own."
        )

    def admit_to_memory(self, step: int, kept: Collection[str], serial: int) -> tuple[str, int]:
        """Check the step, and give the line's id and a serial number that is above `serial`.

        Only the first save of a line touches the root. `kept` has the ids of the saves that stay.
        """
        if self._newest is not None and step < self._newest:
            raise self.refusal(step, [self._newest])
        if self._id is None or _marked.get(self._root.path) != self._id:
            numbers = self._root.numbers()
            self.check(step, numbers)
            self._set_aside(numbers)
            self.has_steps = self.newest_in_root() is not None
            self._mark(kept)
        assert self._id is not None
        self._serial = max(self._serial, serial) + 1
        return self._id, self._serial

    def saved_in_memory(self, step: int) -> None:
        self._newest = self.in_memory = step
        self._is_unwritten = True

    def has_saved(self, line: str, save_id: str) -> bool:
        """Whether a save in memory is this job's own, or one that it goes on from."""
        return line == self._id or save_id in self._continues

    def newest_in_root(self) -> int | None:
        """The root's newest whole step, apart from those that the next save abandons."""
        steps = (step for step in reversed(self._root.numbers()) if not self._is_abandoned(step))
        return next((step for step in steps if self._root.look(step).is_whole), None)

    def lacks(self, step: int, newest_in_root: int | None) -> bool:
        """Whether this step in memory is newer than the root's newest."""
        if newest_in_root is None or step > newest_in_root:
            return True
        return step == newest_in_root and (self._is_unwritten or step in self.damaged)

    def end(self) -> None:
        """Remove this job's marker, so that no host's leftovers count any more."""
        if self._id is not None:
            if self._is_unwritten:
                message = "Step %d was only in memory, and is freed. To keep one, call persist()."
                _log.warning(message, self.in_memory)
            with suppress(OSError):
                if self._own_marker() is not None:
                    self._root.path.delete([MARKER])
        self.start(())

    def _mark(self, continues: Collection[str]) -> None:
        marker = Marker(secrets.token_hex(8), sorted(continues))
        fault_point("line.marking")
        self._root.set_marker(marker)
        self._continues, self._has_saved = sorted(continues), True
        self._id = _marked[self._root.path] = marker.line

    def _own_marker(self) -> Marker | None:
        """The root's marker, unless this job has written none or another job has replaced it."""
        marker = None if self._id is None else self._root.marker()
        return marker if marker is not None and marker.line == self._id else None

    def _mark_first_step(self) -> None:
        """Note in the marker that the root has had a step, which older saves in memory omit."""
        with suppress(OSError):
            marker = self._own_marker()
            if marker is not None:
                self._root.set_marker(marker._replace(wrote_first_step=True))

    def _abandon_memory(self) -> None:
        """For a save to the root. It also notices if another job has replaced the marker."""
        if self._id is not None or not self._has_saved:
            marker = self._root.marker()
            _marked[self._root.path] = None if marker is None else marker.line
            if marker is not None and not self._has_saved:
                self._mark(self._continues)
            self._has_saved = True

    def admit(self, step: int, protected: frozenset[int], *, as_copy: bool = False) -> None:
        """Check the step and make room for it, before anything of it is written.

        A copy of a step in memory may be made for another job, whose line it must leave alone.
        Only after a restore that may have gone back does the copy end that line.
        """
        if self.in_memory is not None and step < self.in_memory and not as_copy:
            raise self.refusal(step, [self.in_memory], " in memory")
        numbers = self._root.numbers()
        self.check(step, numbers)
        abandoned = self._set_aside(numbers)
        if not as_copy or (self._restored is not None and self._is_chosen):
            self._abandon_memory()
        self._numbers = [other for other in numbers if other not in abandoned]
        self._own.add(step)
        self._clear_killed_saves(step)
        self._protected = protected
        # Until this save is committed, the run may still need a step that it protected before.
        restored = None if protected else self._restored
        if restored is not None and self._root.stamp(restored) is not None:
            # The job before this one may have been killed before it had deleted its old steps.
            self._delete_before(restored)
        self._restored = None

    def committed(self, step: int, *, is_in_memory: bool = False) -> None:
        """Note that the step is saved, and delete the old steps that it makes unnecessary."""
        if step == self.in_memory and not is_in_memory:
            # A restore would prefer the step of this number in memory, which is now out of date.
            self._mark(())
            self.in_memory = None
        self._own, self._newest, self._is_unwritten = {step}, step, False
        if not self.has_steps:
            self._mark_first_step()
        self.has_steps = True
        self.damaged.discard(step)
        self._delete_before(step)

    def admit_plain_save(self, step: int) -> None:
        """Abandon the later steps if `spaces.save` writes among them, as `admit` would."""
        if self._restored is not None and self._restored < step:
            if self._later and step <= max(self._later):
                self._set_aside(self._root.numbers())
            self._abandon_memory()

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
                folder.move_folder(target, DCP_INDEX)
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
        protected = {step for step in self._protected.intersection(self._numbers) if step < newest}
        room, deadline = max(0, self._keep - 1 - len(protected)), math.inf
        for step in reversed(self._numbers):
            if step >= newest or step in self._settled or step in protected:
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
    claim = folder.claim(secrets.token_hex(8), DCP_INDEX)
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
