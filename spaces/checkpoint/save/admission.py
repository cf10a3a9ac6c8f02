"""A save that goes ahead only if no earlier failure is still to be raised."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from spaces.checkpoint.assignment import Policy
from spaces.checkpoint.save.coordinator import Save
from spaces.checkpoint.save.failures import LastOutcome, refuse_after_unseen_failure
from spaces.checkpoint.save.task import SaveTask
from spaces.checkpoint.writers.base import CheckpointWriter
from spaces.group.rounds import SingleRankGroup


class AdmittedSave(Save):
    """Each rank's last outcome travels with its offer, and so costs no round of its own."""

    def __init__(
        self,
        task: SaveTask,
        writer: CheckpointWriter,
        policy: Policy,
        exchange: SingleRankGroup,
        committed: Callable[[], None],
        last_outcome: LastOutcome,
    ) -> None:
        super().__init__(task, writer, policy, exchange, committed)
        self._last_outcome = last_outcome

    def _offer(self) -> dict[str, Any]:
        return super()._offer() | {"last_outcome": self._last_outcome}

    def _assign(self, offers: list[Any]) -> list[dict[str, Any]]:
        refuse_after_unseen_failure([LastOutcome(*offer["last_outcome"]) for offer in offers])
        return super()._assign(offers)

    def _write(self, plan: dict[str, Any]) -> tuple[Any, dict[str, int], dict[str, int]]:
        self._task.agree()
        return super()._write(plan)
