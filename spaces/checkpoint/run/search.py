"""Rank 0's side of a restore: which step to try next, and what came of the try."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from spaces.checkpoint.run.root import Root, StepFolder
from spaces.sources.dcp.metadata import NAME
from spaces_core.errors import CheckpointError, SettingError


class Candidate(NamedTuple):
    # None if no step is left to try.
    step: int | None
    nbytes: int
    # An estimate of the bytes of the later steps, which a save would set aside.
    later_bytes: int
    # A message for each later folder that is passed over.
    passed_over: list[str]
    # Those of the messages whose folders may hold a finished save.
    losses: list[str]


class RestoreResult(NamedTuple):
    # Whether another job deleted or replaced the step while the ranks were reading it.
    is_overtaken: bool
    damage: str | None


class Search:
    """It lasts for one call of `restore`, which calls `next` and `judge` in turn."""

    def __init__(self, root: Root) -> None:
        self._root = root
        # The step that is being tried, and the stamp that it had before any rank read it.
        self._step: int | None = None
        self._stamp: Hashable = None
        # The stamps of the later steps, which are damaged or were not asked for.
        self.later: dict[int, Hashable] = {}
        self._later_bytes = self._nbytes = 0

    def next(self, asked: list[int | None]) -> Candidate:
        if len(set(asked)) > 1:
            raise SettingError(f"The ranks restore different steps: {asked}. Pass the same one.")
        with self._root.reachable():
            return self._newest() if asked[0] is None else self._exactly(asked[0])

    def judge(self, causes: list[str | None]) -> RestoreResult:
        """`causes` has, for each rank, why it could not read the step."""
        assert self._step is not None
        damage = next(filter(None, causes), None)
        with self._root.reachable():
            stamp = self._root.stamp(self._step)
        was_deleted = stamp is None and damage is not None
        # The ranks may then have read different saves, even if none of them has failed.
        was_replaced = stamp is not None and stamp != self._stamp
        if was_deleted or was_replaced:
            self._step, self.later, self._later_bytes = None, {}, 0
            return RestoreResult(is_overtaken=True, damage=None)
        if damage is not None:
            self.later[self._step] = stamp
            self._later_bytes += self._nbytes
        return RestoreResult(is_overtaken=False, damage=damage)

    def _newest(self) -> Candidate:
        folders = self._root.scan(below=self._step)
        passed_over, losses = [], []
        for folder in folders:
            if folder.is_whole or not (folder.data or folder.refusal):
                continue
            passed_over.append(_why_passed_over(folder))
            if folder.has_lost_index or folder.refusal:
                losses.append(passed_over[-1])
            if folder.has_lost_index:
                self.later[folder.step] = None
        if not folders or not folders[-1].is_whole:
            return Candidate(None, 0, 0, passed_over, losses)
        return self._try(folders[-1], passed_over, losses)

    def _exactly(self, step: int) -> Candidate:
        folder = self._root.look(step)
        numbers = self._root.numbers()
        if folder.refusal is not None:
            raise CheckpointError(folder.refusal)
        if not folder.is_whole:
            steps = [other for other in numbers if self._root.look(other).is_whole]
            raise CheckpointError(f"{self._root} has no step {step}. It has {steps}.")
        for other in numbers:
            later = self._root.look(other) if other > step else None
            if later is not None and (later.is_whole or later.has_lost_index):
                self.later[other] = self._root.stamp(other)
        self._later_bytes = len(self.later) * folder.estimate_bytes()
        return self._try(folder, [], [])

    def _try(self, folder: StepFolder, passed_over: list[str], losses: list[str]) -> Candidate:
        self._step, self._stamp = folder.step, self._root.stamp(folder.step)
        self._nbytes = folder.estimate_bytes()
        return Candidate(folder.step, self._nbytes, self._later_bytes, passed_over, losses)


def _why_passed_over(folder: StepFolder) -> str:
    if folder.refusal is not None:
        return f"Step {folder.step} is passed over. {folder.refusal} Check its permissions."
    lead = f"{folder.path} is passed over, as it has no {NAME}."
    if folder.has_lost_index:
        return f"{lead} If it is a copy, copy that hidden file too. Otherwise delete the folder."
    if folder.has_claim:
        return f"{lead} Its save has not finished."
    return f"{lead} Its save has not finished, or that hidden file was left out of a copy."
