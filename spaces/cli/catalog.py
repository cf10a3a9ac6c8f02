"""What a space holds right now, from one answer of each rank. It does not import torch."""

from __future__ import annotations

import difflib
import time
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from spaces.cli.output import warn
from spaces.cli.subscripts import parse_index
from spaces_client.locate.directory import RETRY_SECONDS, Directory
from spaces_client.locate.locator import Locator
from spaces_client.plan.planner import Holders, Replica, ReplicaSelector, plan_part
from spaces_client.plan.views import View
from spaces_client.runtime.operation import Lifetime, Operation
from spaces_core.boxes import Box, carve
from spaces_core.errors import IndexingError, LayoutError, TensorNotFoundError
from spaces_core.manifest import TensorInfo


class Coverage(NamedTuple):
    """Who holds which boxes of a view, in the view's own coordinates."""

    view: View
    boxes: dict[int, list[Box]]

    def shares(self) -> dict[int, float]:
        numel = self.view.numel
        return {
            rank: sum(box.volume for box in boxes) / numel if numel else 1.0
            for rank, boxes in self.boxes.items()
        }

    def holes(self) -> list[Box]:
        left = [Box.whole(self.view.shape)] if self.view.numel else []
        for box in sorted({box for boxes in self.boxes.values() for box in boxes}):
            _, left = carve(left, box)
        return sorted(left)


def matching(names: Iterable[str], pattern: str) -> list[str]:
    return [name for name in names if name == pattern or fnmatchcase(name, pattern)]


class Catalog:
    """A rank that does not answer counts as holding nothing."""

    def __init__(self, directory: Directory, timeout: float, wait: float | None) -> None:
        """Waits up to `wait` seconds for a first name."""
        self.directory = directory
        self.address = directory.peers[directory.roster.rank].channel.address
        deadline = time.monotonic() + (wait or 0)
        while True:
            self.live = Locator(directory).survey(Operation(Lifetime(), timeout))
            if directory.names() or time.monotonic() >= deadline:
                break
            time.sleep(RETRY_SECONDS)
        self._replicas = {
            name: [
                replica
                for replicas in directory.holders(name).replicas.values()
                for replica in replicas
                if replica.rank in self.live
            ]
            for name in directory.names()
        }
        self.names = [name for name, found in self._replicas.items() if found]

    def silent_ranks(self) -> list[str]:
        """A sentence about each."""
        return [
            f"Rank {p.rank} at {p.channel.address} is silent: {p.last_error or 'timed out'}"
            for p in self.directory.peers
            if p.rank not in self.live
        ]

    def warn_of_silent_ranks(self) -> None:
        for sentence in self.silent_ranks():
            warn(f"{sentence}. What it holds is left out.")

    def claims(self, name: str) -> dict[TensorInfo, int]:
        """Each shape and dtype that the name has somewhere, with one rank that says so."""
        return Holders.of(self._replicas[name]).claims

    def whole(self, name: str) -> View:
        (info, rank), *others = self.claims(name).items()
        for other, other_rank in others:
            raise LayoutError(
                f"Rank {rank} registered {info}, but rank {other_rank} registered {other}. State "
                "that differs by rank needs a name per rank."
            )
        return View.whole(info)

    def versions(self, name: str) -> list[int]:
        peers = self.directory.peers
        return sorted(
            {
                peers[rank].state.version if piece.frozen_version is None else piece.frozen_version
                for rank, piece in self._replicas[name]
            }
        )

    def is_frozen(self, name: str) -> bool:
        return all(piece.frozen_version is not None for _, piece in self._replicas[name])

    def coverage(self, view: View) -> Coverage:
        if not view.numel:
            return Coverage(view, {rank: [] for rank in sorted(self.live)})
        boxes: dict[int, list[Box]] = {}
        for part in view.parts:
            by_rank: dict[int, list[Replica]] = {}
            for replica in self._replicas[part.info.name]:
                if replica.piece.info == part.info:
                    by_rank.setdefault(replica.rank, []).append(replica)
            for rank, own in by_rank.items():
                for copy in plan_part(part, Holders.of(own), ReplicaSelector(lambda _: 0, 0))[0]:
                    boxes.setdefault(rank, []).append(copy.box_in_view())
        return Coverage(view, dict(sorted(boxes.items())))

    def select(self, text: str) -> tuple[str, View]:
        """The name and the view that "name" or "name[0:4, 2:]" means."""
        if self._replicas.get(text):
            return text, self.whole(text)
        name, bracket, index = text.strip().rpartition("[")
        name = name.rstrip() if bracket else index
        if not self._replicas.get(name):
            similar = difflib.get_close_matches(name[:200], self.names[:10_000], 3)
            hint = f"Similar: {', '.join(map(repr, similar))}." if similar else "See 'spaces ls'."
            raise TensorNotFoundError(f"No rank that answers has registered {name!r}. {hint}")
        view = self.whole(name)
        try:
            return name, view.subscript(parse_index(f"[{index}")) if bracket else view
        except IndexingError as error:
            raise IndexingError(f"Bad slice of {name!r} {list(view.shape)}: {error}") from None
