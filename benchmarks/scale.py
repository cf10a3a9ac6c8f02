"""What one reader does before its first byte, in a simulated job of many ranks.

Every rank holds some rows of every tensor, as under FSDP2, which gives the most pieces that a job
of that size commonly has. The manifests, their index and the planner are the real ones. There is no
network, so the times are lower bounds.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from benchmarks.harness import Table, duration, reset_peak_mib, resident_mib
from spaces_client.directory.index import ManifestIndex
from spaces_client.plan.copies import TargetLayout
from spaces_client.plan.planner import plan_copies
from spaces_client.plan.sharding import Holders
from spaces_client.plan.tiling import ReplicaSelector, Tiling, tile_part
from spaces_client.plan.views import View, ViewPart
from spaces_core.geometry.arrays import ints
from spaces_core.geometry.boxes import Box
from spaces_core.manifest import Geometry, Manifest, RouteInfo, TensorInfo
from spaces_core.seqlock import State
from spaces_protos import spaces_pb2 as pb
from spaces_protos.codec import decode_manifest, encode_manifest

_ROWS, _COLUMNS, _RANKS_PER_HOST = 8, 8192, 8
# A Llama has five shapes of weight.
_SHAPES = 5
_ADDRESS = 0x7F00_0000_0000


def _manifests(infos: list[TensorInfo], ranks: int) -> Iterator[bytes]:
    shapes = list(dict.fromkeys(info.shape for info in infos))
    names, geometry_of = [i.name for i in infos], [shapes.index(i.shape) for i in infos]
    ids, random = np.arange(1, len(infos) + 1), np.random.default_rng(0)
    for rank in range(ranks):
        boxes = (Box((rank * _ROWS, 0), (_ROWS, columns)) for _, columns in shapes)
        geometries = [
            Geometry(shape, "bfloat16", box, (shape[1], 1), direct=True)
            for shape, box in zip(shapes, boxes)
        ]
        at = _ADDRESS + 64 * random.integers(1 << 26, size=len(ids))
        records = ints([ids, ids, 0 * ids, at, at, at, 0 * ids + 2 * _ROWS * _COLUMNS, 0 * ids])
        manifest = Manifest(
            State(), True, records, names, geometries, geometry_of, [], RouteInfo(pid=1)
        )
        yield encode_manifest(manifest, guards=rank < _RANKS_PER_HOST).SerializeToString()


def _plan(infos: list[TensorInfo], rows: int, index: ManifestIndex) -> int:
    """Gives the number of copies."""
    selector = ReplicaSelector(lambda h: (h.rank > 0) + (h.rank >= _RANKS_PER_HOST), 0)

    def cover(part: ViewPart) -> tuple[Holders, Tiling]:
        holders = index.holders(part.info.name)
        return holders, tile_part(part, holders.sharding, selector)

    views = [View.whole(info).take(0, 0, rows) for info in infos]
    layouts = [TargetLayout((info.shape[1], 1), 2, True) for info in infos]
    return len(plan_copies(views, layouts, index.cached.__getitem__, cover, selector).copies)


def start_up(smoke: bool, count: int = 1000, shapes: int = _SHAPES) -> Table:
    ranks, count = (16, 10) if smoke else (1024, count)
    height, name = ranks * _ROWS, "model.layers.{}.self_attn.q_proj.weight".format
    infos = [TensorInfo(name(n), (height, _COLUMNS + n % shapes), "bfloat16") for n in range(count)]
    manifests, before = list(_manifests(infos, ranks)), reset_peak_mib()
    total = sum(map(len, manifests))
    note = (
        f"{ranks:,} ranks x {count:,} tensors of {shapes} shapes. A manifest has "
        f"{total / ranks / 1e3:.0f} kB, and a reader fetches {total / 1e6:.0f} MB."
    )
    table = Table(["Step, in one reader", "Time", "Result", "Peak memory so far"], [], [note])

    @contextmanager
    def row(step: str) -> Iterator[list[str]]:
        notes: list[str] = []
        started = time.perf_counter()
        yield notes
        seconds, peak = time.perf_counter() - started, resident_mib("VmHWM") - before
        table.rows.append([step, duration(seconds), ", ".join(notes), f"{peak:,.0f} MiB"])

    index = ManifestIndex()
    with row("Decode and index all manifests") as notes:
        for rank, data in enumerate(manifests):
            index.apply(rank, decode_manifest(pb.Manifest.FromString(data)))
        for info in infos:
            index.holders(info.name)
        notes.append(f"{ranks * count:,} pieces")
    for wanted, rows in (("its own rows", _ROWS), ("an eighth", height // 8), ("all", height)):
        with row(f"Plan {wanted} of every tensor") as notes:
            notes.append(f"{_plan(infos, rows, index):,} copies")
    return table
