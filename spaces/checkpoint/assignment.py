"""Decides which rank of a save writes what. It does no I/O."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import Literal, NamedTuple

from spaces_core.dtypes import ITEMSIZE, VALUE
from spaces_core.errors import (
    ArgumentError,
    DtypeError,
    IncompleteTensorError,
    LayoutError,
    SettingError,
)
from spaces_core.geometry.boxes import Box, Shape, holes_in, tile
from spaces_core.wording import abbreviate, list_ranks

# For each rank that could write a tensor, the disjoint boxes of it that the rank holds.
Holdings = Mapping[int, Sequence[Box]]
# The bytes that have been assigned to each rank.
Load = Mapping[int, int]
# Tiles a tensor with boxes, each with its writer.
Policy = Callable[[Shape, Holdings, Load], list[tuple[int, Box]]]


@lru_cache(1024)
def _volume(*boxes: Box) -> int:
    return sum(box.volume for box in boxes)


def majority(shape: Shape, held: Holdings, load: Load) -> list[tuple[int, Box]]:
    """The rank that holds the most writes it all. Ties go by load, then by rank."""
    claims = [(-_volume(*boxes), load[rank], rank) for rank, boxes in held.items()]
    return [(min(claims)[2], Box.whole(shape))]


@lru_cache(256)
def _tiling(shape: Shape, *held: Box) -> tuple[list[tuple[Box, Box]], list[Box]]:
    return tile(Box.whole(shape), sorted(held))


def in_place(shape: Shape, held: Holdings, load: Load) -> list[tuple[int, Box]]:
    """Each box is written by its least loaded holder. What nobody holds goes by majority."""
    replicas: dict[Box, list[int]] = {}
    for rank, boxes in held.items():
        for box in boxes:
            replicas.setdefault(box, []).append(rank)
    found, left = _tiling(shape, *replicas)
    writes = [(min(replicas[box], key=lambda r: (load[r], r)), part) for part, box in found]
    return writes + [(majority(shape, held, load)[0][0], box) for box in left]


_POLICIES: dict[str, Policy] = {"majority": majority, "in_place": in_place}


def policy_named(name: str) -> Policy:
    if isinstance(name, str) and name in _POLICIES:
        return _POLICIES[name]
    kind = SettingError if isinstance(name, Hashable) else ArgumentError
    raise kind(f"The policy is {name!r}. Choose one of {', '.join(_POLICIES)}.")


class LocalTensorMeta(NamedTuple):
    """What one rank has under one key. A plain value counts as a scalar of dtype VALUE."""

    shape: Shape
    dtype: str
    boxes: Sequence[Box]
    # Tells one view or value from another. It is empty for any other tensor.
    identity: str = ""
    # If several of the rank's keys have this memory and the format lets them share it, the first.
    memory: str = ""
    # Where the bytes are: in the saving ranks, in a space of theirs, or in another job's space.
    place: Literal["own", "space", "outside"] = "own"
    # Whether the lowest rank's copy is the one to keep, as DDP does with a module's buffers.
    from_first: bool = False

    @staticmethod
    def of_value(identity: str) -> LocalTensorMeta:
        return LocalTensorMeta((), VALUE, [Box((), ())], identity)

    def __str__(self) -> str:
        if self.dtype == VALUE:
            return f"the value {self.identity}"
        kind = f"{self.dtype} {list(self.shape)}"
        return f"a {kind} view of {self.identity}" if self.identity else f"a {kind} tensor"


class Assignment(NamedTuple):
    # One rank's metadata for each key. All agree on its shape and dtype.
    contents: dict[str, LocalTensorMeta]
    # For each rank, the boxes that it writes.
    writes: list[list[tuple[str, Box]]]
    # Keys that are another key's memory on every rank, and are not written again.
    aliases: dict[str, str]
    # The bytes of the tensors that are written.
    nbytes: int


def agree(ranks: Sequence[Mapping[str, LocalTensorMeta]]) -> dict[str, dict[int, LocalTensorMeta]]:
    """Give each key's metadata by rank. Raise if ranks disagree on a key, or leave a hole in it."""
    by_key: dict[str, dict[int, LocalTensorMeta]] = {}
    for rank, metas in enumerate(ranks):
        for key, meta in metas.items():
            by_key.setdefault(key, {})[rank] = meta
    conflicts, only_dtypes = [], True
    for key, by_rank in by_key.items():
        if len(by_rank) == 1:
            continue
        (first, known), *others = by_rank.items()
        for rank, meta in others:
            if (meta[:2], meta.identity) != (known[:2], known.identity):
                conflicts.append(f"{key!r} is {known} on rank {first}, but {meta} on rank {rank}")
                only_dtypes &= meta.shape == known.shape and meta.dtype != known.dtype
                break
    if conflicts:
        raise (DtypeError if only_dtypes else LayoutError)(
            f"{abbreviate(conflicts, '; ')}. All ranks must mean the same by a key. Wrap state "
            "that differs by rank in spaces.PerRank, and give each pipeline stage its own keys."
        )
    for key, by_rank in by_key.items():
        _check_covered(key, by_rank)
    return by_key


def assign(
    by_key: Mapping[str, Mapping[int, LocalTensorMeta]], size: int, policy: Policy
) -> Assignment:
    """Give every element of every key to exactly one of `size` ranks."""
    contents: dict[str, LocalTensorMeta] = {}
    writes: list[list[tuple[str, Box]]] = [[] for _ in range(size)]
    aliases: dict[str, str] = {}
    written: dict[object, str] = {}
    load = dict.fromkeys(range(size), 0)
    for key, by_rank in by_key.items():
        first = next(iter(by_rank))
        contents[key] = meta = by_rank[first]
        if meta.memory:
            memory = tuple((rank, own.memory or key) for rank, own in by_rank.items() if own.boxes)
            if memory and written.setdefault(memory, key) != key:
                aliases[key] = written[memory]
                continue
        if len(by_rank) == 1 and _is_whole(meta):
            chosen = [(first, meta.boxes[0])]
        else:
            chosen = policy(meta.shape, _holdings(by_rank), load)
        for writer, box in chosen:
            writes[writer].append((key, box))
            load[writer] += prod(box.length) * ITEMSIZE[meta.dtype]
    values = [meta.dtype for meta in contents.values()].count(VALUE)
    return Assignment(contents, writes, aliases, sum(load.values()) - values * ITEMSIZE[VALUE])


def _is_whole(meta: LocalTensorMeta) -> bool:
    return len(meta.boxes) == 1 and meta.boxes[0].length == meta.shape


def _holdings(by_rank: Mapping[int, LocalTensorMeta]) -> Holdings:
    """The boxes of those ranks that may write a key."""
    meta = next(iter(by_rank.values()))
    if meta.place == "outside" and all(own.place == "outside" for own in by_rank.values()):
        # That job goes on training, and only a single reader gets one version of it.
        return {min(by_rank): []}
    if meta.from_first:
        return {min(by_rank): meta.boxes}
    return {rank: own.boxes for rank, own in by_rank.items()}


@lru_cache(256)
def _holes(shape: Shape, *held: tuple[Box, ...]) -> list[Box]:
    return holes_in(shape, held)


def _check_covered(key: str, by_rank: Mapping[int, LocalTensorMeta]) -> None:
    """A view is not checked here: it may be held by ranks that do not save it."""
    meta = next(iter(by_rank.values()))
    if meta.place != "own" or _is_whole(meta):
        return
    holes = _holes(meta.shape, *[tuple(own.boxes) for own in by_rank.values()])
    if holes:
        raise IncompleteTensorError(
            f"{key!r} {list(meta.shape)} has no holder for {abbreviate(list(map(str, holes)))}. It "
            f"is in the state of {list_ranks(list(by_rank))}. Every rank that holds a part of it "
            "must save it under this key."
        )
