"""Moves chunks to other hosts. A sender shares all of its bytes, and a receiver reads ranges."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from spaces.adapters.shards import LocalShards
from spaces.checkpoint.memory.buffers import Buffers
from spaces.checkpoint.memory.parts import Chunk, PartWriter, bytes_of
from spaces.checkpoint.save.rounds import Rounds
from spaces_core.faults import fault_point
from spaces_core.geometry.boxes import Box
from spaces_core.host.buffers import ALIGNMENT


def share(rounds: Rounds, data: torch.Tensor, values: bytearray) -> None:
    """Let the other ranks `fetch` from this rank's tensors and plain values."""
    whole = {_name(rounds.rank, False): data}
    if values:
        whole[_name(rounds.rank, True)] = torch.frombuffer(values, dtype=torch.uint8)
    rounds.share({name: _as_shards(one) for name, one in whole.items() if len(one)})


def fetch(
    rounds: Rounds, fetched: Sequence[tuple[int, Chunk]], buffers: Buffers
) -> tuple[PartWriter, list[Chunk], bytes]:
    """Copy chunks from their senders into a file. Gives the file, its chunks and its values."""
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
    part = buffers.take(ends[False], replica=True)
    into = {False: part.data, True: torch.zeros(ends[True], dtype=torch.uint8, device="cpu")}
    wanted = []
    for sender, is_value, start, stop, to in runs:
        box = Box((start,), (stop - start,))
        wanted.append((_name(sender, is_value), box, into[is_value][to : to + box.volume]))
    rounds.fetch(wanted)
    fault_point("memory.fetched")
    return part, chunks, bytes(bytes_of(into[True]))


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
