"""What it costs to read a checkpoint's pickles without running their code."""

from __future__ import annotations

import io
import random
import tempfile
from functools import partial

import torch
import torch.distributed.checkpoint as dcp

import spaces
from benchmarks.harness import Row, Table, race
from spaces.checkpoint.state.values import serialize
from spaces.sources.pickles.archive import load_archive


def _index_row(count: int, rounds: int) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        spaces.save({f"layers.{n}.weight": torch.ones(8, 1 + n % 7) for n in range(count)}, folder)

        def ours() -> None:
            with spaces.open_checkpoint(folder) as saved:
                assert len(saved.names()) == count

        contenders = {"ours": ours, "DCP, unchecked": dcp.FileSystemReader(folder).read_metadata}
        return Row.of(f"List {count:,} tensors", race(contenders, rounds), *contenders)


def _value_row(work: str, value: object, rounds: int) -> Row:
    data = serialize(value)
    assert load_archive(data, work) == value
    contenders = {
        "ours": partial(load_archive, data, work),
        "torch.load": lambda: torch.load(io.BytesIO(data), weights_only=True),
    }
    return Row.of(work, race(contenders, rounds), *contenders)


def _rows(smoke: bool) -> list[Row]:
    rounds, many = (2, 100) if smoke else (7, 10_000)
    values = {
        "Unpickle a number": 7,
        "Unpickle a generator's state": random.Random(0).getstate(),
        f"Unpickle {10 * many:,} indices": list(range(10 * many)),
    }
    return [
        *(_index_row(count, rounds) for count in (many // 25, many)),
        *(_value_row(work, value, rounds) for work, value in values.items()),
    ]


def without_code(smoke: bool) -> Table:
    return Table.of(spaces.dist_run(_rows, 1, args=(smoke,))[0])
