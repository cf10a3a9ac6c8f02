"""One rank's save to memory: a copy on the caller's thread, and then two rounds.

In the first round each rank describes its chunks, and rank 0 checks them and places the replicas.
In the second each rank seals its file and fetches replicas, and rank 0 commits. A rank seals its
own file first, so a slow network delays only the replicas. A save that is also persisted then
writes the same copy to the root.
"""

from __future__ import annotations

import logging
import secrets
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import msgpack
import torch

from spaces.adapters.shards import LocalShards
from spaces.checkpoint import assignment
from spaces.checkpoint.memory.buffers import Buffers
from spaces.checkpoint.memory.files import Save
from spaces.checkpoint.memory.parts import Chunk, PartWriter, bytes_of, checksums, companions_key
from spaces.checkpoint.memory.placement import ChunkId, place
from spaces.checkpoint.run.line import Line
from spaces.checkpoint.save.failures import LastOutcome
from spaces.checkpoint.save.plans import LocalPlan, WriteReport, compare_reports, describe, settle
from spaces.checkpoint.save.rounds import Rounds
from spaces.checkpoint.save.task import copies
from spaces.checkpoint.state.local import LocalState
from spaces.checkpoint.state.values import serialize
from spaces.checkpoint.state.views import SLOWEST_BYTES_PER_SECOND
from spaces.sources.checksums import crc32
from spaces_core.errors import CheckpointError, SettingError
from spaces_core.faults import fault_point
from spaces_core.geometry.boxes import Box
from spaces_core.host.buffers import ALIGNMENT, Kinds, starts_of, tensors_in

_log = logging.getLogger("spaces")


class MemoryRequest(NamedTuple):
    """What all ranks must pass alike."""

    step: int
    persist: bool
    replicas: int


class _Held(NamedTuple):
    """What a rank adds to its LocalPlan."""

    request: MemoryRequest
    host: str
    # The fields of `Buffers` of these names.
    kept: Sequence[str]
    serial: int
    # Each of the rank's own keys with its chunks.
    chunks: dict[str, Sequence[Chunk]]
    versions: dict[str, int]
    # Why the rank has no file, in a save that can do without.
    problem: str | None


class _Answer(NamedTuple):
    # The saves that must stay, and the serial number of the newest.
    kept: Sequence[str]
    serial: int
    # The bytes of the step's tensors.
    nbytes: int
    # None if the step is only persisted, since a rank has no file.
    save: Save | None = None
    # The packed description of the whole step, which `source.py` reads.
    contents: bytes = b""
    own: Sequence[Chunk] = ()
    fetched: Sequence[tuple[int, Chunk]] = ()
    # Whether any rank fetches from this one, and the most bytes that any rank fetches.
    is_sender: bool = False
    most_fetched: int = 0


class MemorySave:
    """`detach` runs on the caller's thread, and `run` on the task's.

    `warn_once` gets the reason why a step that is being persisted cannot be kept in memory too.
    """

    def __init__(
        self, request: MemoryRequest, buffers: Buffers, line: Line, warn_once: Callable[[str], None]
    ) -> None:
        self._request, self._buffers, self._line, self._warn = request, buffers, line, warn_once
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
        self._rounds, buffers = rounds, self._buffers
        said = rounds.round(partial(self._describe, last_outcome), self._assign, admit_seconds)
        answer = _Answer(*said)
        buffers.keep(answer.kept, answer.serial)
        if answer.save is not None:
            save = Save(*answer.save)
            store = partial(self._tolerating, partial(self._store, save, answer))
            if rounds.round(store, self._commit, answer.most_fetched / SLOWEST_BYTES_PER_SECOND):
                fault_point("memory.committed")
                self.is_committed = True
                self._line.saved_in_memory(save.step)
                buffers.committed(save)
            buffers.is_in_doubt = False
        return answer.nbytes

    def _describe(self, last_outcome: LastOutcome) -> LocalPlan:
        state = self._rounds.task.ready_state()
        chunks, buffers = self._tensor_chunks(state), self._buffers
        state.check_copies()

        def crcs(keys: Sequence[str]) -> dict[str, int]:
            return {key: _joint_crc(chunks[key]) for key in keys}

        plan = describe(state, "memory", last_outcome, self._rounds.size > 1, True, crcs)
        held = _Held(
            *(self._request, buffers.host(), sorted(buffers.kept), buffers.serial),
            *(chunks | self._value_chunks(state), state.versions, self._problem),
        )
        return plan._replace(in_memory=held)

    def _tensor_chunks(self, state: LocalState) -> dict[str, Sequence[Chunk]]:
        data, base = bytes_of(self._data), self._data.data_ptr()
        places = {
            key: [(box, tensor.data_ptr() - base, tensor.nbytes) for box, tensor in local.boxes]
            for key, local in state.tensors.items()
        }
        # Tied tensors share their bytes.
        ranges = list({place[1:] for some in places.values() for place in some if place[2]})
        crcs = dict(zip(ranges, checksums([data[at : at + size] for at, size in ranges])))
        return {
            key: [Chunk(key, box, at, size, crcs[at, size]) for box, at, size in some if size]
            for key, some in places.items()
        }

    def _value_chunks(self, state: LocalState) -> dict[str, Sequence[Chunk]]:
        chunks: dict[str, Sequence[Chunk]] = {}
        values = {key: _with_crc(serialize(value)) for key, value in state.values.items()}
        # The tokenizers come last, since most ranks will not have to store them.
        values |= {
            companions_key(at): _encoded(one.packed()) for at, one in state.companions.items()
        }
        self._values, start = [packed for packed, _ in values.values()], 0
        for key, (packed, crc) in values.items():
            chunks[key] = [Chunk(key, None, start, len(packed), crc)]
            start += len(packed)
        return chunks

    def _assign(self, messages: list[Any]) -> list[_Answer]:
        """Check the ranks' plans, admit the step to its run, and place the replicas."""
        plans = [LocalPlan(*message) for message in messages]
        ranks = [_Held(*plan.in_memory) for plan in plans if plan.in_memory is not None]
        requests = [MemoryRequest(*held.request) for held in ranks]
        if requests != [self._request] * len(plans):
            raise SettingError(_disagreement(plans))
        own_keys, contents = settle(plans, assignment.in_place)
        chosen = contents.chosen
        exact = [
            {key: _joint_crc(held.chunks[key]) for key in plan.exact}
            for plan, held in zip(plans, ranks)
        ]
        compare_reports([WriteReport(None, h.versions, crcs) for h, crcs in zip(ranks, exact)])
        serial = max(held.serial for held in ranks)
        kept = sorted({save for held in ranks if held.serial == serial for save in held.kept})
        if problem := next(filter(None, (held.problem for held in ranks)), None):
            self._warn(problem)
            return [_Answer(kept, serial, chosen.nbytes)] * len(plans)
        line, number = self._line.admit_to_memory(self._request.step, kept, serial)
        chunks = [
            [
                Chunk.of((key, *fields[1:]))
                for key in (*plan.metas, *map(companions_key, plan.companions))
                if key not in chosen.aliases
                for fields in held.chunks.get(own.get(key, key), ())
            ]
            for plan, held, own in zip(plans, ranks, own_keys)
        ]
        writers: dict[ChunkId, int]
        writers = {write: rank for rank, writes in enumerate(chosen.writes) for write in writes}
        placed = place(chunks, [held.host for held in ranks], self._request.replicas, writers)
        save = Save(self._request.step, number, secrets.token_hex(8), line, placed.distinct)
        kinds = {key: meta[:2] for key, meta in chosen.contents.items()}
        packed = msgpack.packb((kinds, chosen.aliases, contents.paths, contents.models))
        senders = {sender for fetched in placed.fetched for sender, _ in fetched}
        most = max(sum(chunk.size for _, chunk in fetched) for fetched in placed.fetched)
        fault_point("memory.assigned")
        return [
            _Answer(kept, serial, chosen.nbytes, save, packed, own, fetched, rank in senders, most)
            for rank, (own, fetched) in enumerate(zip(placed.own, placed.fetched))
        ]

    def _store(self, save: Save, answer: _Answer) -> None:
        rounds = self._rounds
        rounds.task.agree()
        own = list(map(Chunk.of, answer.own))
        end = max((chunk.start + chunk.size for chunk in own if chunk.box is None), default=0)
        starts = accumulate(map(len, self._values), initial=0)
        values = bytearray().join(one for one, at in zip(self._values, starts) if at < end)
        if answer.is_sender:
            whole = {_name(rounds.rank, False): self._data}
            if values:
                whole[_name(rounds.rank, True)] = torch.frombuffer(values, dtype=torch.uint8)
            rounds.share({name: _as_shards(data) for name, data in whole.items() if len(data)})
        if self._part is None:
            self._take(len(self._data))
            assert self._part is not None
            self._part.data[: len(self._data)].copy_(self._data)
            copies.clear()
        self._buffers.is_in_doubt = True
        seal = partial(self._seal, save, answer.contents)
        seal(self._part, own, bytes(values), is_replica=False)
        fault_point("memory.sealed")
        if answer.fetched:
            fetched = [(sender, Chunk.of(fields)) for sender, fields in answer.fetched]
            seal(*self._replicate(fetched), is_replica=True)

    def _replicate(self, fetched: list[tuple[int, Chunk]]) -> tuple[PartWriter, list[Chunk], bytes]:
        """Copy other ranks' chunks, in few ranges. Gives the file, its chunks and its values."""
        chunks: list[Chunk] = []
        runs: list[_Run] = []
        # The bytes of the tensors and of the plain values, by whether they are values.
        ends = {False: 0, True: 0}
        for sender, chunk in sorted(fetched, key=lambda one: (_source_of(*one), one[1].start)):
            is_value = chunk.box is None
            if not runs or not runs[-1].reaches(sender, chunk):
                to = ends[is_value] + -ends[is_value] % ALIGNMENT
                runs.append(_Run(sender, is_value, chunk.start, chunk.start, to))
            run = runs[-1] = runs[-1]._replace(stop=max(runs[-1].stop, chunk.start + chunk.size))
            chunks.append(chunk._replace(start=run.to + chunk.start - run.start))
            ends[is_value] = run.to + run.stop - run.start
        part = self._buffers.take(ends[False], replica=True)
        into = {False: part.data, True: torch.zeros(ends[True], dtype=torch.uint8, device="cpu")}
        self._rounds.fetch(
            [
                (_name(sender, is_value), Box((start,), (stop - start,)), target[: stop - start])
                for sender, is_value, start, stop, to in runs
                for target in [into[is_value][to:]]
            ]
        )
        fault_point("memory.fetched")
        return part, chunks, bytes(bytes_of(into[True]))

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


class _Run(NamedTuple):
    """A range of a sender's tensors or plain values, and where it goes in the replica."""

    sender: int
    is_value: bool
    start: int
    stop: int
    to: int

    def reaches(self, sender: int, chunk: Chunk) -> bool:
        return self[:2] == _source_of(sender, chunk) and chunk.start < self.stop + ALIGNMENT


def _source_of(sender: int, chunk: Chunk) -> tuple[int, bool]:
    return sender, chunk.box is None


def _name(sender: int, is_value: bool) -> str:
    """No key of a state has this name, under which a rank shares all of its bytes."""
    return f"\0{'values' if is_value else 'tensors'} of rank {sender}"


def _as_shards(data: torch.Tensor) -> LocalShards:
    return LocalShards((len(data),), torch.uint8, [(Box.whole((len(data),)), data)])


def _with_crc(data: bytes) -> tuple[bytes, int]:
    return data, crc32(data)


@lru_cache(4)
def _encoded(text: str) -> tuple[bytes, int]:
    return _with_crc(text.encode())


def _joint_crc(chunks: Sequence[Sequence[Any]]) -> int:
    return crc32(repr([chunk[4] for chunk in chunks]).encode())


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
