"""What one reader does before its first byte, in a simulated job of many ranks.

Every rank holds some rows of every tensor, as under FSDP2, which gives the most pieces that a job
of that size commonly has. The manifests and the planner are the real ones; there is no network,
and none of the bookkeeping around them, so the times are lower bounds.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.harness import Table, duration, resident_mib
from spaces_client.plan.planner import Holders, Replica, ReplicaSelector, plan_part
from spaces_client.plan.views import View
from spaces_core.boxes import Box
from spaces_core.manifest import Guard, Manifest, Piece, RouteInfo, TensorInfo
from spaces_core.seqlock import State
from spaces_protos import spaces_pb2 as pb
from spaces_protos.codec import decode_manifest, encode_manifest

_ROWS, _COLUMNS, _RANKS_PER_HOST = 8, 8192, 8
_ADDRESS = 0x7F00_0000_0000


def _manifests(infos: list[TensorInfo], ranks: int) -> Iterator[bytes]:
    box, guard = Box.whole((_ROWS, _COLUMNS)), Guard(_ADDRESS, _ADDRESS, 2 * _ROWS * _COLUMNS)
    pieces = [
        Piece(number, info, box, (_COLUMNS, 1), address=_ADDRESS, guard=guard)
        for number, info in enumerate(infos)
    ]
    message = encode_manifest(Manifest(State(), True, pieces, [], RouteInfo(pid=1)))
    for rank in range(ranks):
        for piece in message.pieces:
            piece.offset[0] = rank * _ROWS
        yield message.SerializeToString()


def start_up(smoke: bool) -> Table:
    ranks, count = (16, 10) if smoke else (1024, 1000)
    shape = ranks * _ROWS, _COLUMNS
    infos = [
        TensorInfo(f"model.layers.{number}.self_attn.q_proj.weight", shape, "bfloat16")
        for number in range(count)
    ]
    manifests, before = list(_manifests(infos, ranks)), resident_mib("VmRSS")
    total = sum(map(len, manifests))
    note = (
        f"{ranks:,} ranks x {count:,} tensors. A manifest has {total / ranks / 1e3:.0f} kB, and a "
        f"reader fetches {total / 1e6:.0f} MB."
    )
    table = Table(["Step, in one reader", "Time", "Result"], [], [note])

    @contextmanager
    def row(step: str) -> Iterator[list[str]]:
        notes: list[str] = []
        started = time.perf_counter()
        yield notes
        table.rows.append([step, duration(time.perf_counter() - started), ", ".join(notes)])

    holdings: defaultdict[str, list[Replica]] = defaultdict(list)
    with row("Decode all manifests") as notes:
        for rank, data in enumerate(manifests):
            for piece in decode_manifest(pb.Manifest.FromString(data)).pieces:
                holdings[piece.info.name].append(Replica(rank, piece))
        notes.append(f"{ranks * count:,} pieces")
    with row("Index them by name") as notes:
        holders = {name: Holders.of(some) for name, some in holdings.items()}
        notes.append(f"{resident_mib('VmRSS') - before:,.0f} MiB in all")
    for wanted, rows in (("its own rows", _ROWS), ("an eighth", shape[0] // 8), ("all", shape[0])):
        selector = ReplicaSelector(lambda h: (h.rank > 0) + (h.rank >= _RANKS_PER_HOST), 0)
        with row(f"Plan {wanted} of every tensor") as notes:
            parts = (View.whole(info).take(0, 0, rows).parts[0] for info in infos)
            plans = [plan_part(part, holders[part.info.name], selector)[0] for part in parts]
            notes.append(f"{sum(map(len, plans)):,} copies")
    return table
