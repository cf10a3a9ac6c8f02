"""Rank 0's side of a restore: it chooses the step to load, and judges whether that has worked."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from typing import NamedTuple

from spaces.checkpoint.run.root import Root, StepFolder
from spaces.sources.formats import DCP_INDEX
from spaces_core.errors import CheckpointError, SettingError

# How often a restore starts over because another job has deleted the step that it was reading.
_MOST_RESTARTS = 50


class Candidate(NamedTuple):
    """The step that all ranks load next."""

    # None if no step is left to try.
    step: int | None
    # Estimates of the bytes of this step, and of the later steps that a save would set aside.
    nbytes: int
    later_bytes: int
    # Each step that has been passed over since the last candidate, with a message.
    warnings: list[tuple[int, str]]
    # The error to raise if no step is left, although the root may have held a finished save.
    failure: str | None = None


class Search:
    """It lasts for one call of `restore`, which calls `next` and `judge` in turn.

    It adds the steps that the ranks cannot read to the set `damaged`.
    """

    def __init__(self, root: Root, damaged: set[int]) -> None:
        self._root, self._damaged = root, damaged
        # The step that is being tried, and the stamp that it had before any rank read it.
        self._step: int | None = None
        self._stamp: Hashable = None
        # The stamps of the later steps, which are damaged or were not asked for.
        self.later: dict[int, Hashable] = {}
        self._later_bytes = self._nbytes = self._restarts = 0
        # The warnings for the next candidate, and why each finished save could not be restored.
        self._warnings: list[tuple[int, str]] = []
        self._causes: list[str] = []

    def next(self, asked: list[int | None], in_memory: Collection[int]) -> Candidate:
        """`asked` has, for each rank, the `step` that its caller has passed.

        The root need not have that step if it is among those `in_memory`.
        """
        if len(set(asked)) > 1:
            raise SettingError(f"The ranks restore different steps: {asked}. Pass the same one.")
        with self._root.reachable():
            if asked[0] is None:
                folder = self._newest()
            elif self._causes:
                # The step that was asked for is damaged, and no other step will do.
                return Candidate(None, 0, 0, [], self._failure())
            else:
                folder = self._exactly(asked[0], is_needed=asked[0] not in in_memory)
            warnings, self._warnings = self._warnings, []
            if folder is None:
                return Candidate(None, 0, self._later_bytes, warnings, self._failure())
            self._step, self._stamp = folder.step, self._root.stamp(folder.step)
            self._nbytes = folder.estimate_bytes()
        return Candidate(folder.step, self._nbytes, self._later_bytes, warnings)

    def judge(self, causes: list[str | None]) -> bool:
        """Whether the step is restored. `causes` has, for each rank, why it could not read it."""
        assert self._step is not None
        damage = next(filter(None, causes), None)
        with self._root.reachable():
            stamp = self._root.stamp(self._step)
        was_deleted = stamp is None and damage is not None
        # If the step was saved again, the ranks may have read different saves without any error.
        was_replaced = stamp is not None and stamp != self._stamp
        if was_deleted or was_replaced:
            self._start_over()
            return False
        if damage is not None:
            self._damaged.add(self._step)
            self._causes.append(damage)
            self._warnings.append((self._step, f"Step {self._step} is passed over. {damage}"))
            self.later[self._step] = stamp
            self._later_bytes += self._nbytes
        return damage is None

    def _start_over(self) -> None:
        self._step, self.later, self._later_bytes = None, {}, 0
        self._restarts += 1
        if self._restarts > _MOST_RESTARTS:
            raise CheckpointError(
                f"Another job deletes the steps in {self._root} faster than they can be read, and "
                "the state may be partly loaded. Give that job a larger `keep`."
            )

    def _failure(self) -> str | None:
        if not (self._causes or self._restarts):
            return None
        cause = next(iter(self._causes), "Its steps were deleted while they were being read.")
        return (
            f"No checkpoint in {self._root} can be restored, and the state may be partly loaded. "
            f"{cause}"
        )

    def _newest(self) -> StepFolder | None:
        """The newest whole step that is older than the one which was tried last."""
        for folder in self._root.scan(below=self._step):
            if folder.is_whole:
                return folder
            if folder.data or folder.refusal:
                self._warnings.append((folder.step, _why_passed_over(folder)))
            if folder.has_lost_index or folder.refusal:
                self._causes.append(_why_passed_over(folder))
            if folder.has_lost_index:
                self.later[folder.step] = None
        return None

    def _exactly(self, step: int, *, is_needed: bool) -> StepFolder | None:
        folder = self._root.look(step)
        numbers = self._root.numbers()
        if folder.refusal is not None and is_needed:
            raise CheckpointError(folder.refusal)
        if not folder.is_whole and is_needed:
            steps = [other for other in numbers if self._root.look(other).is_whole]
            raise CheckpointError(f"{self._root} has no step {step}. It has {steps}.")
        for other in numbers:
            later = self._root.look(other) if other > step else None
            if later is not None and (later.is_whole or later.has_lost_index):
                self.later[other] = self._root.stamp(other)
        sample = folder if folder.is_whole or not self.later else self._root.look(max(self.later))
        self._later_bytes = len(self.later) * sample.estimate_bytes()
        return folder if folder.is_whole else None


def _why_passed_over(folder: StepFolder) -> str:
    if folder.refusal is not None:
        return f"Step {folder.step} is passed over. {folder.refusal} Check its permissions."
    lead = f"{folder.path} is passed over, as it has no {DCP_INDEX}."
    if folder.has_lost_index:
        return f"{lead} If it is a copy, copy that hidden file too. Otherwise delete the folder."
    if folder.has_claim:
        return f"{lead} Its save has not finished."
    return f"{lead} Its save has not finished, or that hidden file was left out of a copy."
