"""One rank's save to memory: a copy on the caller's thread, and then two rounds.

In the first round each rank describes its chunks, and rank 0 plans (`planning.py`).
In the second each rank seals its file and fetches replicas, and rank 0 commits. A rank seals its
own file first, so a slow network delays only the replicas. A save that is also persisted then
writes the same copy to the root.
"""

from __future__ import annotations

import secrets
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from spaces.checkpoint.memory.buffers import Buffers
from spaces.checkpoint.memory.files import Save
from spaces.checkpoint.memory.parts import Chunk, PartWriter, bytes_of, checksums, companions_key
from spaces.checkpoint.memory.planning import (
    Duty,
    Held,
    MemoryRequest,
    Plan,
    PlanCache,
    layout_of,
    pack_rows,
)
from spaces.checkpoint.memory.replication import fetch, share
from spaces.checkpoint.run.line import Line
from spaces.checkpoint.save.failures import LastOutcome, refuse_after_unseen_failure
from spaces.checkpoint.save.plans import LocalPlan, WriteReport, compare_reports, describe
from spaces.checkpoint.save.rounds import Rounds
from spaces.checkpoint.save.task import copies
from spaces.checkpoint.state.local import LocalState
from spaces.checkpoint.state.values import serialize
from spaces.checkpoint.state.views import SLOWEST_BYTES_PER_SECOND
from spaces.sources.checksums import crc32
from spaces_core.errors import CheckpointError, SettingError
from spaces_core.faults import fault_point
from spaces_core.host.buffers import Kinds, starts_of, tensors_in


class _Answer(NamedTuple):
    # The saves that must stay, and the serial number of the newest.
    kept: Sequence[str]
    serial: int
    # The bytes of the step's tensors, and the most bytes that any rank fetches.
    nbytes: int
    most_fetched: int
    # None if the step is only persisted, since a rank has no file.
    save: Save | None
    # The rank's duty if the plan is new, and the rows of the duty's chunks.
    duty: Duty | None
    rows: bytes


class MemorySave:
    """`detach` runs on the caller's thread, and `run` on the task's.

    `warn_once` gets the reason why a step that is being persisted cannot be kept in memory too.
    """

    def __init__(
        self,
        request: MemoryRequest,
        buffers: Buffers,
        cache: PlanCache,
        line: Line,
        warn_once: Callable[[str], None],
    ) -> None:
        self._request, self._buffers, self._cache = request, buffers, cache
        self._line, self._warn = line, warn_once
        self._part: PartWriter | None = None
        self._problem: str | None = None
        self.is_committed = False

    def detach(self, state: LocalState, world_size: int, *, overlap: bool) -> None:
        state.on_release.append(self._release)
        state.detach(self._divide, world_size, overlapped=overlap)
        fault_point("memory.copied")

    def _release(self) -> None:
        self._part, self._data = None, torch.empty(0, device="cpu")

    def _divide(self, kinds: Kinds, device: torch.device) -> list[torch.Tensor]:
        starts = starts_of(kinds)
        nbytes = starts[-1]
        if not self._buffers.is_in_doubt:
            self._problem = self._tolerating(partial(self._take, nbytes))
        if self._part is None:
            self._data = copies.lend(max(nbytes, 1), device)[:nbytes]
        else:
            self._part.page_lock(device)
            self._data = self._part.data[:nbytes]
        return tensors_in(self._data, kinds, starts)

    def _take(self, nbytes: int) -> None:
        self._part = self._buffers.take(nbytes, replica=False)

    def _tolerating(self, work: Callable[[], None]) -> str | None:
        """A lack of memory must not cost the job a step that it is persisting. Gives the cause."""
        try:
            work()
        except CheckpointError as error:
            if not self._request.persist or error.errno is None:
                raise
            return str(error)
        return None

    def run(self, rounds: Rounds, last_outcome: LastOutcome, admit_seconds: float) -> int:
        """Gives the bytes of the step's tensors."""
        self._rounds, buffers, cache = rounds, self._buffers, self._cache
        self._chunks: list[Chunk] | None = None
        said = rounds.round(partial(self._describe, last_outcome), self._assign, admit_seconds)
        if said is None:
            cache.duty = None
            said = rounds.round(partial(self._describe, last_outcome), self._assign, admit_seconds)
        answer = _Answer(*said)
        buffers.keep(answer.kept, answer.serial)
        if answer.duty is not None:
            cache.duty, cache.layout = Duty(*answer.duty), self._layout
        if answer.save is not None:
            save = Save(*answer.save)
            store = partial(self._tolerating, partial(self._store, save, answer.rows))
            if rounds.round(store, self._commit, answer.most_fetched / SLOWEST_BYTES_PER_SECOND):
                fault_point("memory.committed")
                self.is_committed = True
                self._line.saved_in_memory(save.step)
                buffers.committed(save)
            buffers.is_in_doubt = False
        return answer.nbytes

    def _describe(self, last_outcome: LastOutcome) -> LocalPlan:
        """It leaves out all that rank 0 already knows from an earlier save."""
        state, buffers, duty = self._rounds.task.ready_state(), self._buffers, self._cache.duty
        chunks = self._tensor_chunks(state) if self._chunks is None else self._chunks
        state.check_copies()
        plan, host = (
            describe(state, "memory", last_outcome, False, True, lambda _: {}),
            buffers.host(),
        )
        if self._chunks is None:
            self._chunks = chunks = chunks + self._value_chunks(state)
        self._layout = layout_of(plan, host)
        held = Held(
            *(self._request, host, sorted(buffers.kept), buffers.serial, state.versions),
            *(self._problem, pack_rows(chunks), None),
        )
        if duty is not None and self._layout == self._cache.layout:
            brief = LocalPlan("memory", last_outcome, {}, {}, {}, (), {}, {}, (), {}, {}, "")
            held = held._replace(plan_id=duty.plan_id)
            return brief._replace(samples=state.samples(duty.drifting), in_memory=held)
        crcs: dict[str, int] = {}
        for chunk in chunks:
            crcs[chunk.key] = crc32(chunk.crc.to_bytes(4, "little"), crcs.get(chunk.key, 0))

        def crcs_of(keys: Sequence[str]) -> dict[str, int]:
            return {key: crcs.get(key, 0) for key in keys}

        if self._rounds.size > 1:
            plan = describe(state, "memory", last_outcome, True, True, crcs_of)
        names = [chunk[:2] for chunk in chunks]
        return plan._replace(in_memory=held._replace(names=names, exact=crcs_of(plan.exact)))

    def _tensor_chunks(self, state: LocalState) -> list[Chunk]:
        data, base = bytes_of(self._data), self._data.data_ptr()
        places = [
            (key, box, tensor.data_ptr() - base, tensor.nbytes)
            for key, local in state.tensors.items()
            for box, tensor in local.boxes
            if tensor.nbytes
        ]
        # Tied tensors share their bytes.
        ranges = list({place[2:] for place in places})
        crcs = dict(zip(ranges, checksums([data[at : at + size] for at, size in ranges])))
        return [Chunk(*place, crcs[place[2:]]) for place in places]

    def _value_chunks(self, state: LocalState) -> list[Chunk]:
        values = {key: _with_crc(serialize(value)) for key, value in state.values.items()}
        # The tokenizers come last, since most ranks will not have to store them.
        for prefix, companions in state.companions.items():
            values[companions_key(prefix)] = _encoded(companions.packed())
        self._values = [packed for packed, _ in values.values()]
        starts = accumulate(map(len, self._values), initial=0)
        return [
            Chunk(key, None, start, len(packed), crc)
            for (key, (packed, crc)), start in zip(values.items(), starts)
        ]

    def _assign(self, messages: list[Any]) -> Sequence[_Answer | None]:
        """Check the ranks' messages, and admit the step. None asks for their full descriptions."""
        plans, cache = [LocalPlan(*message) for message in messages], self._cache
        ranks = [Held(*plan.in_memory) for plan in plans if plan.in_memory is not None]
        if [MemoryRequest(*held.request) for held in ranks] != [self._request] * len(plans):
            raise SettingError(_disagreement(plans))
        refuse_after_unseen_failure([LastOutcome(*plan.last_outcome) for plan in plans])
        compare_reports([WriteReport(None, held.versions, {}) for held in ranks])
        is_new = all(held.plan_id is None for held in ranks)
        if is_new:
            cache.plan = Plan(plans, ranks, self._request.replicas)
        plan = cache.plan
        if plan is None or not (is_new or plan.fits(plans, ranks)):
            return [None] * len(plans)
        serial, save = max(held.serial for held in ranks), None
        kept = sorted({one for held in ranks if held.serial == serial for one in held.kept})
        if problem := next(filter(None, (held.problem for held in ranks)), None):
            self._warn(problem)
        else:
            line, number = self._line.admit_to_memory(self._request.step, kept, serial)
            names = secrets.token_hex(8), line
            save = Save(self._request.step, number, *names, plan.distinct, self._line.has_steps)
        fault_point("memory.assigned")
        for_all = kept, serial, plan.nbytes, plan.most_fetched, save
        return [
            _Answer(*for_all, duty if is_new else None, rows)
            for duty, rows in zip(plan.duties, plan.rows_for(ranks))
        ]

    def _store(self, save: Save, rows: bytes) -> None:
        rounds, duty = self._rounds, self._cache.duty
        assert duty is not None
        rounds.task.agree()
        chunks = duty.chunks_with(rows)
        own = chunks[: len(chunks) - len(duty.senders)]
        end = max((chunk.start + chunk.size for chunk in own if chunk.box is None), default=0)
        starts = accumulate(map(len, self._values), initial=0)
        values = bytearray().join(one for one, at in zip(self._values, starts) if at < end)
        if duty.is_sender:
            share(rounds, self._data, values)
        if self._part is None:
            self._take(len(self._data))
            assert self._part is not None
            self._part.data[: len(self._data)].copy_(self._data)
            copies.clear()
        self._buffers.is_in_doubt = True
        seal = partial(self._seal, save, duty.contents)
        seal(self._part, own, bytes(values), is_replica=False)
        fault_point("memory.sealed")
        if duty.senders:
            fetched = list(zip(duty.senders, chunks[len(own) :]))
            seal(*fetch(rounds, fetched, self._buffers), is_replica=True)

    def _seal(
        self,
        save: Save,
        contents: bytes,
        part: PartWriter,
        chunks: Sequence[Chunk],
        values: bytes,
        *,
        is_replica: bool,
    ) -> None:
        try:
            part.seal(save, self._rounds.rank, contents, chunks, values, is_replica=is_replica)
        except OSError as error:
            raise self._buffers.explain(error, len(values) + len(contents)) from None

    def _commit(self, problems: list[str | None]) -> list[bool]:
        fault_point("memory.commit")
        if problem := next(filter(None, problems), None):
            self._warn(problem)
        return [problem is None] * len(problems)


def _with_crc(data: bytes) -> tuple[bytes, int]:
    return data, crc32(data)


@lru_cache(4)
def _encoded(text: str) -> tuple[bytes, int]:
    return _with_crc(text.encode())


def _disagreement(plans: Sequence[LocalPlan]) -> str:
    said = [
        "to the root alone"
        if plan.in_memory is None
        else "step {} with persist={} and replicas={}".format(*plan.in_memory[0])
        for plan in plans
    ]
    other = next(rank for rank, text in enumerate(said) if text != said[0])
    return (
        f"Rank 0 saves {said[0]}, but rank {other} saves {said[other]}. Every rank must make the "
        "same saves, with the same arguments."
    )
