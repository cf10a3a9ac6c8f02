"""Every rank's part in a save: it describes its state, and then writes what it is assigned."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial

import torch

from spaces.adapters.shards import shared_box
from spaces.checkpoint import assignment
from spaces.checkpoint.save import differences
from spaces.checkpoint.save.batches import WriteBatcher
from spaces.checkpoint.save.coordinator import Coordinator
from spaces.checkpoint.save.failures import LastOutcome
from spaces.checkpoint.save.messages import LocalPlan, WritePlan, WriteReport
from spaces.checkpoint.save.rounds import SingleRankRounds
from spaces.checkpoint.save.task import SaveTask
from spaces.checkpoint.state.views import SLOWEST_BYTES_PER_SECOND, decode_value
from spaces.checkpoint.writers.base import Write
from spaces.sources.source import SourcePin
from spaces.sources.space import SpaceSource
from spaces_core.dtypes import VALUE
from spaces_core.errors import CheckpointError
from spaces_core.faults import fault_point
from spaces_core.geometry.boxes import Box
from spaces_core.threads.future import SpacesFuture
from spaces_core.threads.interrupts import start_thread
from spaces_core.threads.prefetch import prefetch


class RankSave:
    """Every rank has a `coordinator`, but only that of rank 0 is asked to decide."""

    def __init__(self, task: SaveTask, rounds: SingleRankRounds, coordinator: Coordinator) -> None:
        self._task, self._rounds, self._coordinator = task, rounds, coordinator
        self._writer = coordinator.writer
        # The pins on the views that this rank writes, by the id of their space.
        self._pins: dict[str, SourcePin] = {}

    def run(self, last_outcome: LastOutcome, admit_seconds: float) -> int:
        """Gives the bytes of the tensors that all ranks have written."""
        rounds, coordinator = self._rounds, self._coordinator
        with closing(self._writer):
            describe = partial(self._describe, last_outcome)
            plan = WritePlan(*rounds.round(describe, coordinator.assign, admit_seconds))
            seconds = plan.nbytes / SLOWEST_BYTES_PER_SECOND
            rounds.round(partial(self._write, plan), coordinator.commit, seconds)
            fault_point("save.done")
        return plan.nbytes

    def _describe(self, last_outcome: LastOutcome) -> LocalPlan:
        fault_point("save.describe")
        self._state = state = self._task.state()
        writer, policy, has_peers = self._writer, self._coordinator.policy, self._rounds.size > 1
        self._metas = state.metas(share=writer.has_chunks)
        if policy is assignment.majority:
            # A tensor that some rank has all of is never fetched.
            self._rounds.share(
                {
                    key: local
                    for key, local in state.tensors.items()
                    if 0 < sum(box.volume for box, _ in local.boxes) < Box.whole(local.shape).volume
                }
            )
        # A file of whole tensors is an export, and has no place for each rank's buffers.
        buffers = state.keys_of_kind("own") if has_peers and writer.has_chunks else []
        return LocalPlan(
            terms=f"{type(writer).__name__} and {policy.__name__}",
            last_outcome=last_outcome,
            metas=self._metas,
            paths=state.paths,
            models=state.models,
            optimizers=state.optimizers,
            spaces={space: source.client.rank for space, source in state.sources.items()},
            samples=state.samples() if has_peers else {},
            exact=state.keys_of_kind("exact"),
            unchanged=state.unchanged,
            buffer_checksums=self._checksums(buffers),
            rank_key=state.rank_key,
        )

    def _write(self, plan: WritePlan) -> WriteReport:
        self._task.agree()
        fault_point("save.write")
        state, writer, folder = self._state, self._writer, os.fsdecode(plan.folder)
        if folder != str(writer.folder) and not writer.sees(plan.claim):
            raise CheckpointError(
                f"Rank {self._rounds.rank} saves to {writer.folder}, but rank 0 to {folder}. All "
                "ranks must pass one folder of a shared file system, and none may skip a save."
            )
        writes = [Write(key, self._metas[key], shared_box(*box)) for key, box in plan.writes]
        writes = writer.order(writes)
        with ExitStack() as stack:
            self._pin_views(writes, plan, stack)
            checksums = SpacesFuture[dict[str, int]]()
            if plan.exact:
                # They are computed while this thread waits for the disk.
                compute = partial(checksums.fulfil, partial(self._checksums, plan.exact))
                stack.callback(start_thread(compute, "spaces-save").join)
            own = {key: local.boxes for key, local in state.tensors.items()}
            batcher = WriteBatcher(writes, self._fetch, own, state.values, state.device)
            batches = stack.enter_context(closing(prefetch(batcher.batches(), "spaces-save")))
            files = writer.write(
                plan.save_id, self._rounds.rank, writes, self._task.checked(batches)
            )
        fault_point("save.written")
        return WriteReport(files, state.versions, checksums.result() if plan.exact else {})

    def _checksums(self, keys: Sequence[str]) -> dict[str, int]:
        tensors = self._state.tensors
        return {key: differences.checksum(tensors[key]) for key in self._task.checked(keys)}

    def _pin_views(self, writes: list[Write], plan: WritePlan, stack: ExitStack) -> None:
        """Pin the views that this rank writes, and fetch those that are plain values."""
        state = self._state
        for space, source in state.sources.items():
            own = [write for write in writes if write.key in source.views]
            if own:
                source.check_whole([source.views[write.key] for write in own], plan.present[space])
            views = [source.views[key].crop(box) for key, _, box in own if box.volume]
            if views:
                # A rank that has left the save may be at a version that the others never reach.
                op = source.client.begin(None, self._rounds.canceller())
                self._pins[space] = stack.enter_context(SpaceSource(source.client).pin(views, op))
                state.versions[space] = self._pins[space].version
            for key, meta, box in own:
                if meta.dtype == VALUE:
                    data = source.blank(key, box)
                    self._fetch([(key, box, data)])
                    state.values[key] = decode_value(key, data)

    def _fetch(self, wanted: Sequence[tuple[str, Box, torch.Tensor]]) -> None:
        for space, pin in self._pins.items():
            views = self._state.sources[space].views
            own = [(views[key].crop(box), into) for key, box, into in wanted if key in views]
            if own:
                pin.read([view for view, _ in own], [into for _, into in own])
        shared = [one for one in wanted if one[0] in self._state.tensors]
        if shared:
            self._rounds.fetch(shared)
