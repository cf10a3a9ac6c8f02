"""The four steps of a save, which take two rounds.

Each rank describes its state, and rank 0 assigns the writes. Each rank writes, and rank 0 commits.

Nothing is written until all ranks' metadata agree and cover every tensor. Nothing is committed
until every rank has synced its files and all have read the same version. So a failure at any point,
on any rank, leaves the checkpoint that was there.
"""

from __future__ import annotations

import os
import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NamedTuple

import torch

from spaces.adapters.companions import PACKED
from spaces.adapters.shards import shared_box
from spaces.checkpoint import assignment
from spaces.checkpoint.assignment import Policy
from spaces.checkpoint.save.batches import WriteBatcher
from spaces.checkpoint.save.failures import LastOutcome
from spaces.checkpoint.save.plans import (
    LocalPlan,
    WritePlan,
    WriteReport,
    checksum,
    compare_reports,
    describe,
    settle,
)
from spaces.checkpoint.save.rounds import Rounds
from spaces.checkpoint.save.task import copies
from spaces.checkpoint.state.local import LocalState
from spaces.checkpoint.state.views import SLOWEST_BYTES_PER_SECOND
from spaces.checkpoint.writers.base import CheckpointWriter, Write, ahead_of_disk
from spaces.sources.source import Source
from spaces.storage.base import Location
from spaces_core.dtypes import VALUE
from spaces_core.errors import CheckpointError
from spaces_core.faults import fault_point
from spaces_core.geometry.boxes import Box
from spaces_core.host.values import unpack
from spaces_core.threads.collector import without_collector
from spaces_core.threads.future import SpacesFuture
from spaces_core.threads.interrupts import start_thread


def _detach(state: LocalState, world_size: int) -> None:
    state.detach(copies.divide, world_size)


class SaveRequest(NamedTuple):
    """The checked arguments of a save, apart from the state and the space."""

    folder: Location
    writer_class: type[CheckpointWriter]
    policy: Policy
    # Called on rank 0 before the folder is touched. It may raise, to refuse the save.
    admit: Callable[[], None]
    # How much longer than usual the other ranks wait for `admit`.
    admit_seconds: float = 0.0
    # Called on rank 0 once the checkpoint is there, before the other ranks hear of it.
    committed: Callable[[], None] = lambda: None
    dtype: torch.dtype | None = None
    # Copies the state of a background save, on the caller's thread. It also gets the world size.
    detach: Callable[[LocalState, int], None] = _detach
    # Rounds that come first. If they give the bytes that they have saved, nothing is written.
    before: Callable[[Rounds, LastOutcome], int | None] = lambda *_: None
    # Called on each rank once it has written its files. It may raise, to refuse the save.
    written: Callable[[], None] = lambda: None


class SaveSteps:
    """One rank's attempt at a save, on its task's thread. Only rank 0 assigns and commits."""

    def __init__(self, request: SaveRequest, rounds: Rounds) -> None:
        self._request, self._rounds, self._task = request, rounds, rounds.task
        self._writer = request.writer_class(request.folder)
        self._policy = request.policy if self._writer.has_chunks else assignment.majority
        # The pins on the views that this rank writes, by the id of their space.
        self._pins: dict[str, Source] = {}

    def run(self, last_outcome: LastOutcome) -> int:
        """Gives the bytes of the tensors that all ranks have written."""
        nbytes = self._request.before(self._rounds, last_outcome)
        if nbytes is not None:
            return nbytes
        with closing(self._writer):
            work = partial(self._describe, last_outcome)
            answer = self._rounds.round_as_is(work, self._assign, self._request.admit_seconds)
            plan = WritePlan(*answer)
            seconds = plan.nbytes / SLOWEST_BYTES_PER_SECOND
            self._rounds.round_as_is(partial(self._write, plan), self._commit, seconds)
            fault_point("save.done")
        return plan.nbytes

    def _describe(self, last_outcome: LastOutcome) -> LocalPlan:
        fault_point("save.describe")
        self._state = state = self._task.ready_state()
        writer, policy, has_peers = self._writer, self._policy, self._rounds.size > 1
        if policy is assignment.majority and has_peers:
            self._rounds.share(state.to_share())
        terms = f"{type(writer).__name__} and {policy.__name__}"
        facts = state, terms, last_outcome, has_peers, writer.has_chunks, self._checksums
        plan = without_collector(partial(describe, *facts))
        self._metas = plan.metas
        state.check_copies()
        return plan

    def _assign(self, messages: list[Any]) -> list[WritePlan]:
        """Check the ranks' plans, choose the writers and claim the folder."""
        plans, writer = [LocalPlan(*message) for message in messages], self._writer
        own_keys, self._contents = without_collector(partial(settle, plans, self._policy))
        chosen = self._contents.chosen
        present: dict[str, list[int | None]] = {}
        for plan in plans:
            for space, space_rank in plan.spaces.items():
                present.setdefault(space, []).append(space_rank)
        save_id = secrets.token_hex(8)
        writer.prepare(chosen, save_id, self._request.admit)
        fault_point("save.assigned")
        for_all = save_id, chosen.nbytes, os.fsencode(str(writer.folder)), writer.claim.name
        holders = Counter(key for plan in plans for key in plan.exact)
        answers, asked = [], set[str]()
        for plan, writes, own in zip(plans, chosen.writes, own_keys):
            renamed = [(own.get(key, key), box) for key, box in writes] if own else writes
            to_compare = [key for key in plan.exact if holders[key] > 1]
            to_report = [prefix for prefix in plan.companions if prefix not in asked]
            asked.update(to_report)
            answers.append(WritePlan(*for_all, present, renamed, to_compare, to_report))
        return answers

    def _write(self, plan: WritePlan) -> WriteReport:
        self._task.agree()
        fault_point("save.write")
        state, writer, folder = self._state, self._writer, os.fsdecode(plan.folder)
        writer.folder.look_again()
        # Another path may lead to the same folder, which then has rank 0's claim in it.
        if folder != str(writer.folder) and not (writer.folder / plan.claim).exists():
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
            ready = ahead_of_disk(batcher.batches(), plan.nbytes)
            batches = stack.enter_context(closing(ready))
            files = writer.write(
                plan.save_id, self._rounds.rank, writes, self._task.checked(batches)
            )
        fault_point("save.written")
        self._request.written()
        packed = {prefix: state.companions[prefix].packed() for prefix in plan.companions}
        return WriteReport(files, state.versions, checksums.result() if plan.exact else {}, packed)

    def _commit(self, messages: list[Any]) -> list[None]:
        fault_point("save.commit")
        reports = [WriteReport(*message) for message in messages]
        compare_reports(reports)
        models = dict(self._contents.models)
        for report in reports:
            models |= {at: {**models[at], PACKED: text} for at, text in report.companions.items()}
        contents = self._contents._replace(models=models)
        self._writer.commit(contents, [report.files for report in reports])
        self._request.committed()
        return [None] * len(reports)

    def _checksums(self, keys: Sequence[str]) -> dict[str, int]:
        tensors = self._state.tensors
        return {key: checksum(tensors[key]) for key in self._task.checked(keys)}

    def _pin_views(self, writes: list[Write], plan: WritePlan, stack: ExitStack) -> None:
        """Pin the views that this rank writes, and fetch those that are plain values."""
        state = self._state
        for space, source in state.sources.items():
            own = [write for write in writes if write.key in source.views]
            if own:
                source.check_whole([source.views[write.key] for write in own], plan.present[space])
            views = [source.views[key].crop(box) for key, _, box in own if box.volume]
            if views:
                from spaces.sources.space import SpaceSource

                # A rank that has left the save may be at a version that the others never reach.
                op = source.client.begin(None, self._rounds.canceller())
                self._pins[space] = stack.enter_context(SpaceSource(source.client).pin(views, op))
                state.versions[space] = self._pins[space].version
            for key, meta, box in own:
                if meta.dtype == VALUE:
                    data = source.blank(key, box)
                    self._fetch([(key, box, data)])
                    state.values[key] = unpack(data, key)

    def _fetch(self, wanted: Sequence[tuple[str, Box, torch.Tensor]]) -> None:
        for space, pin in self._pins.items():
            views = self._state.sources[space].views
            own = [(views[key].crop(box), into) for key, box, into in wanted if key in views]
            if own:
                pin.read([view for view, _ in own], [into for _, into in own])
        self._state.complete(wanted, self._rounds.fetch)
