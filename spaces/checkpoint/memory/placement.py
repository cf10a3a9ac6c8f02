"""Rank 0's plan for a save to memory: which copies of a chunk count, and where replicas go.

It does no I/O. Several ranks may hold the same box of a key, as under DDP. The lowest rank's bytes
are the step's, and another rank's copy counts only if it has the same CRC. So a restore gives the
same values whichever copy it reads, and a chunk that enough hosts already have is never sent.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from spaces.checkpoint.memory.parts import COMPANIONS, Chunk
from spaces_core.geometry.boxes import Box

ChunkId = tuple[str, Box | None]


class Placement(NamedTuple):
    # For each rank, those of its own chunks that count.
    own: list[list[Chunk]]
    # For each rank, the chunks that it copies, each with the rank that it copies from.
    fetched: list[list[tuple[int, Chunk]]]
    # How many different chunks there are.
    distinct: int
    # Each copy of a chunk but the lowest rank's, with the lowest rank's.
    copies: list[tuple[Chunk, Chunk]]


def place(
    held: Sequence[Sequence[Chunk]],
    hosts: Sequence[str],
    replicas: int,
    writers: Mapping[ChunkId, int],
) -> Placement:
    """Put each chunk on `replicas + 1` hosts, or on all if there are fewer.

    `held` and `hosts` have an entry for each rank. A rank's replicas go to the ranks that have its
    position on the next hosts, so that each rank receives about as much as it holds.
    """
    holders: dict[ChunkId, list[tuple[int, Chunk]]] = {}
    copies = []
    for rank, chunks in enumerate(held):
        for chunk in chunks:
            alike = holders.setdefault(chunk[:2], [])
            if alike:
                copies.append((chunk, alike[0][1]))
            if not alike or alike[0][1][3:5] == chunk[3:5]:
                alike.append((rank, chunk))
    ranks_on: dict[str, list[int]] = {}
    for rank, host in enumerate(hosts):
        ranks_on.setdefault(host, []).append(rank)
    ring = list(ranks_on)
    # For each rank, its host's place in the ring and its own place on the host.
    places = {r: (h, at) for h, host in enumerate(ring) for at, r in enumerate(ranks_on[host])}
    placement = Placement([[] for _ in hosts], [[] for _ in hosts], len(holders), copies)
    for name, alike in holders.items():
        writer = writers.get(name, alike[0][0])
        if name[0].startswith(COMPANIONS):
            # A tokenizer is no part of a rank's share, so one copy on each host will do.
            alike = list({hosts[one[0]]: one for one in reversed(alike)}.values())
        for rank, chunk in alike:
            placement.own[rank].append(Chunk(*chunk[:5], writer))
        covered = {hosts[rank] for rank, _ in alike}
        # The writers are balanced, so among several holders the writer is the one to send.
        sender, chunk = next((one for one in alike if one[0] == writer), alike[0])
        home, position = places[sender]
        for distance in range(1, len(ring)):
            host = ring[(home + distance) % len(ring)]
            if len(covered) > replicas:
                break
            if host not in covered:
                covered.add(host)
                receiver = ranks_on[host][position % len(ranks_on[host])]
                placement.fetched[receiver].append((sender, Chunk(*chunk[:5], writer)))
    return placement
