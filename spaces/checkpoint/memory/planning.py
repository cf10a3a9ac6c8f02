"""Rank 0's plan for a save to memory, which later saves reuse for as long as it fits.

Checking the ranks' keys takes seconds in a large job, which is too long for every step. But a plan
depends only on each rank's layout, and on which copies of a chunk are alike. So a rank whose layout
has not changed sends just a table with the place, size and CRC of each chunk. Rank 0 compares the
copies in a few array operations, and asks for the full descriptions only if the outcome differs.
"""

from __future__ import annotations

import hashlib
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgpack
import numpy as np

from spaces.checkpoint import assignment
from spaces.checkpoint.memory.parts import Chunk, companions_key
from spaces.checkpoint.memory.placement import ChunkId, place
from spaces.checkpoint.save.plans import LocalPlan, WriteReport, compare_reports, settle
from spaces.checkpoint.state import replicas
from spaces_core.dtypes import VALUE
from spaces_core.geometry.arrays import Ints
from spaces_core.geometry.boxes import Box


class MemoryRequest(NamedTuple):
    """What all ranks must pass alike."""

    step: int
    persist: bool
    replicas: int


class Held(NamedTuple):
    """What a rank adds to its LocalPlan."""

    request: MemoryRequest
    host: str
    # The fields of `Buffers` of these names.
    kept: Sequence[str]
    serial: int
    versions: dict[str, int]
    # Why the rank has no file, in a save that can do without.
    problem: str | None
    # The start, size and CRC of each chunk, as `pack_rows` gives them.
    rows: bytes
    # The id of the plan that fits the rank's layout. If there is none, the next fields are set.
    plan_id: str | None
    # The rank's own key and the box of each row, and the CRCs of the keys that must be exact.
    names: Sequence[ChunkId] = ()
    exact: Mapping[str, int] = {}


class Duty(NamedTuple):
    """One rank's part of a plan."""

    plan_id: str
    # The packed description of the whole step, which `source.py` reads.
    contents: bytes
    # The key, box and writer of each chunk that the rank stores: first its own, then its replicas.
    chunks: Sequence[tuple[str, Any, int]]
    # The rank from which each of the replicas comes, and whether any rank fetches from this one.
    senders: Sequence[int]
    is_sender: bool
    # The rank's keys whose replicas have drifted, and have to be compared in every save.
    drifting: Sequence[str]

    def chunks_with(self, rows: bytes) -> list[Chunk]:
        places = unpack_rows([rows]).tolist()
        return [
            Chunk(key, box and Box(*box), start, size, crc, writer)
            for (key, box, writer), (start, size, crc) in zip(self.chunks, places, strict=True)
        ]


def pack_rows(chunks: Sequence[Chunk]) -> bytes:
    return np.array([chunk[2:5] for chunk in chunks], np.int64).tobytes()


def unpack_rows(packed: Sequence[bytes]) -> Ints:
    return np.frombuffer(b"".join(packed), np.int64).reshape(-1, 3)


def layout_of(plan: LocalPlan, host: str) -> bytes:
    """A digest of all that a plan depends on. A plain value may change, unless it names a group."""
    metas = {
        key: meta if meta.dtype != VALUE or key.endswith(".params") else meta.boxes
        for key, meta in plan.metas.items()
    }
    layout = plan._replace(last_outcome=None, metas={}, samples={}), metas, host
    return hashlib.blake2b(msgpack.packb(layout)).digest()


class Plan:
    """Making one checks the ranks' full descriptions. Its rows are those of all ranks, in order."""

    def __init__(self, plans: list[LocalPlan], ranks: Sequence[Held], replica_count: int) -> None:
        self.id = secrets.token_hex(8)
        own_keys, contents = settle(plans, assignment.in_place)
        compare_reports([WriteReport(None, {}, dict(held.exact)) for held in ranks])
        chosen, table = contents.chosen, unpack_rows([held.rows for held in ranks])
        # In these chunks, `start` is the number of the row.
        chunks: list[list[Chunk]] = []
        rows = enumerate(table.tolist())
        for plan, held, renamed in zip(plans, ranks, own_keys):
            by_key: dict[str, list[tuple[Any, int, int, int]]] = {}
            for (key, box), (row, (_, size, crc)) in zip(held.names, rows):
                by_key.setdefault(key, []).append((box and Box(*box), row, size, crc))
            chunks.append(
                [
                    Chunk(key, *fields)
                    for key in (*plan.metas, *map(companions_key, plan.companions))
                    if key not in chosen.aliases
                    for fields in by_key.get(renamed.get(key, key), ())
                ]
            )
        writers: dict[ChunkId, int]
        writers = {write: rank for rank, writes in enumerate(chosen.writes) for write in writes}
        placed = place(chunks, [held.host for held in ranks], replica_count, writers)
        self.nbytes, self.distinct = chosen.nbytes, placed.distinct

        # Each further copy's row, with the row of the lowest rank's copy.
        pairs = [(copy.start, first.start) for copy, first in placed.copies]
        self._pairs = np.array(pairs, np.int64).reshape(-1, 2)
        self._alike = self._compare(table)
        differing = [copy for (copy, _), alike in zip(placed.copies, self._alike) if not alike]
        # Two pickles of one value may differ. Only a description tells that from two values.
        self._is_reusable = all(copy.box is not None for copy in differing)
        drifting = {copy.key for copy in differing}

        kinds = {key: meta[:2] for key, meta in chosen.contents.items()}
        packed = msgpack.packb((kinds, chosen.aliases, contents.paths, contents.models))
        all_senders = {sender for fetched in placed.fetched for sender, _ in fetched}
        self.duties: list[Duty] = []
        self._picks: list[Ints] = []
        for rank, (own, fetched) in enumerate(zip(placed.own, placed.fetched)):
            stored = [*own, *(chunk for _, chunk in fetched)]
            named = [(chunk.key, chunk.box, chunk.writer) for chunk in stored]
            senders, sampled = [one[0] for one in fetched], drifting & plans[rank].samples.keys()
            self.duties.append(
                Duty(self.id, packed, named, senders, rank in all_senders, sorted(sampled))
            )
            self._picks.append(np.array([chunk.start for chunk in stored], np.int64))
        self.most_fetched = max(sum(chunk.size for _, chunk in own) for own in placed.fetched)

    def fits(self, plans: Sequence[LocalPlan], ranks: Sequence[Held]) -> bool:
        """Whether the plan serves for a save whose ranks have sent only their tables."""
        if not self._is_reusable or any(held.plan_id != self.id for held in ranks):
            return False
        replicas.compare([plan.samples for plan in plans])
        table = unpack_rows([held.rows for held in ranks])
        return np.array_equal(self._compare(table), self._alike)

    def rows_for(self, ranks: Sequence[Held]) -> list[bytes]:
        """For each rank, the rows of the chunks in its duty."""
        table = unpack_rows([held.rows for held in ranks])
        return [table[picks].tobytes() for picks in self._picks]

    def _compare(self, table: Ints) -> Any:
        return (table[self._pairs[:, 0], 1:] == table[self._pairs[:, 1], 1:]).all(axis=1)


class PlanCache:
    """What one rank remembers from save to save. Only rank 0 has the `plan`."""

    def __init__(self) -> None:
        self.plan: Plan | None = None
        # The rank's duty, and the layout that it was made for.
        self.duty: Duty | None = None
        self.layout = b""
