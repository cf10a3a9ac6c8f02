"""Rank 0's two decisions in a save: who writes what, and whether to commit.

Nothing is written until all ranks' metadata agree and cover every tensor. Nothing is committed
until every rank has synced its files and all have read the same version. So a failure at any point,
on any rank, leaves the checkpoint that was there.
"""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from spaces.checkpoint import assignment
from spaces.checkpoint.assignment import LocalTensorMeta, Policy
from spaces.checkpoint.save import differences, stages
from spaces.checkpoint.save.failures import LastOutcome, refuse_after_unseen_failure
from spaces.checkpoint.save.messages import LocalPlan, WritePlan, WriteReport
from spaces.checkpoint.state import replicas
from spaces.checkpoint.writers.base import Admit, CheckpointWriter, IndexContents
from spaces.sources.paths import Path
from spaces_core.errors import SettingError, VersionConflictError
from spaces_core.faults import fault_point
from spaces_core.geometry.boxes import Box, Shape


class Coordinator:
    """`committed` is called before the other ranks hear that the save is done."""

    def __init__(
        self, writer: CheckpointWriter, policy: Policy, admit: Admit, committed: Callable[[], None]
    ) -> None:
        self.writer = writer
        self.policy = policy if writer.has_chunks else assignment.majority
        self._admit, self._committed = admit, committed

    def assign(self, messages: list[Any]) -> list[WritePlan]:
        """Check the ranks' plans, choose the writers and claim the folder."""
        plans = [LocalPlan(*message) for message in messages]
        refuse_after_unseen_failure([LastOutcome(*plan.last_outcome) for plan in plans])
        for rank, plan in enumerate(plans):
            if plan.terms != plans[0].terms:
                raise SettingError(f"Ranks 0 and {rank} must save with the same policy and format.")
            plan.metas.update({key: _meta(*fields) for key, fields in plan.metas.items()})
        # For each rank, its own key for each key that is saved under another name.
        own_keys = stages.renumber_groups(plans)
        differences.drop_stale(plans)
        differences.add_own_buffers(plans, own_keys)
        by_key = assignment.agree([plan.metas for plan in plans])
        replicas.compare([plan.samples for plan in plans])
        chosen = assignment.assign(by_key, len(plans), self.policy)
        paths: dict[str, Path] = {}
        models: dict[str, dict[str, str]] = {}
        present: dict[str, list[int | None]] = {}
        for plan in plans:
            paths |= plan.paths
            models = plan.models | models
            for space, space_rank in plan.spaces.items():
                present.setdefault(space, []).append(space_rank)
        self._contents = IndexContents(chosen, paths, models)
        save_id = secrets.token_hex(8)
        self.writer.prepare(chosen, save_id, self._admit)
        fault_point("save.assigned")
        folder, claim = os.fsencode(str(self.writer.folder)), self.writer.claim.name
        answers = []
        for writes, own, exact in zip(chosen.writes, own_keys, differences.to_checksum(plans)):
            renamed = [(own.get(key, key), box) for key, box in writes]
            answers.append(
                WritePlan(save_id, chosen.nbytes, folder, claim, present, renamed, exact)
            )
        return answers

    def commit(self, messages: list[Any]) -> list[None]:
        fault_point("save.commit")
        reports = [WriteReport(*message) for message in messages]
        first: dict[str, tuple[int, int]] = {}
        for rank, report in enumerate(reports):
            for space, version in report.versions.items():
                other, known = first.setdefault(space, (rank, version))
                if known != version:
                    raise VersionConflictError(
                        f"Rank {other} saved version {known} of its views, and rank {rank} version "
                        f"{version}. Every rank must make the same updates before it saves."
                    )
        differences.compare_checksums([report.checksums for report in reports])
        self.writer.commit(self._contents, [report.files for report in reports])
        self._committed()
        return [None] * len(reports)


def _meta(shape: Any, dtype: str, boxes: Any, *rest: Any) -> LocalTensorMeta:
    return LocalTensorMeta(shape, dtype, _boxes(boxes), *rest)


@lru_cache(1024)
def _boxes(boxes: tuple[tuple[Shape, Shape], ...]) -> tuple[Box, ...]:
    return tuple(Box(*box) for box in boxes)
