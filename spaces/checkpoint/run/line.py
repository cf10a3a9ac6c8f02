"""Keeps the steps under a root on one line, on which each step continues the one before it.

A job may save a step that is later than all in the root, or save its own newest step again. To go
back, it restores an earlier step. That changes nothing in the root, since the job may only be an
evaluator. Its next save sets aside the later steps that the restore saw, before it writes.

The steps are set aside from the oldest to the newest, and each is whole in its new folder before it
leaves the old one. So a crash at any point loses nothing, and leaves as the newest step either the
end of the old line or the step that was restored. The new line begins only when all are gone.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Hashable, Mapping, Sequence

from spaces.checkpoint.run.retention import Retention
from spaces.checkpoint.run.root import Root, step_of
from spaces.sources.dcp.metadata import NAME
from spaces.storage.base import Location
from spaces_core.errors import CheckpointError
from spaces_core.faults import fault_point
from spaces_core.wording import first_few

_log = logging.getLogger("spaces")

# For each root, the line on which this process has gone back and has not saved since.
_gone_back: dict[Location, Line] = {}


class Line:
    """One job's place in a run. Restores and saves take turns, so it needs no lock.

    Only rank 0 changes the root, and only there is all of this state kept up to date.
    """

    def __init__(self, root: Root, keep: int | None) -> None:
        self._root, self._retention = root, Retention(root, keep)
        # The step that was restored, until the next save has been admitted.
        self._restored: int | None = None
        # The steps that this job has restored or begun to save since then.
        self._own: set[int] = set()
        # The stamps of the steps that the next save abandons.
        self._later: dict[int, Hashable] = {}
        # The root's step folders when the running save began.
        self._numbers: list[int] = []
        self.damaged: set[int] = set()

    def restored(self, step: int, later: Mapping[int, Hashable]) -> None:
        self._restored, self._own, self._later = step, {step}, dict(later)
        self.damaged.discard(step)
        self._retention.forget()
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
        self._retention.clear_killed_saves(step, self._numbers)
        if self._restored is not None and self._root.stamp(self._restored) is not None:
            # The job before this one may have been killed before it had deleted its old steps.
            self._retention.prune(self._restored, self._numbers, self.damaged)
        self._restored = None

    def committed(self, step: int) -> None:
        self._own = {step}
        self.damaged.discard(step)
        self._retention.prune(step, self._numbers, self.damaged)

    def admit_plain_save(self, step: int) -> None:
        """A save among the later steps shows that the job has gone back, by whichever call."""
        if self._later and self._restored is not None and self._restored < step <= max(self._later):
            self._set_aside(self._root.numbers())

    def _is_abandoned(self, step: int) -> bool:
        """A step that has been saved again since the restore is not the one that it saw."""
        return step in self._later and self._root.stamp(step) == self._later[step]

    def _set_aside(self, numbers: Sequence[int]) -> list[int]:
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


def admit_plain_save(folder: Location) -> None:
    """For `spaces.save`, whose folder may be a step of a run that this process took back."""
    line, step = _gone_back.get(folder.parent), step_of(folder.name)
    if line is not None and step is not None:
        line.admit_plain_save(step)
