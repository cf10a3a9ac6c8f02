"""What a running space holds, as its ranks last said. It needs no torch."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable

from spaces.sources.catalog import Catalog
from spaces_client.lookup import Coverage, Directory, Locator, Peer, is_live, source_key, versions
from spaces_client.plan.sharding import Replica
from spaces_client.plan.views import View
from spaces_core.errors import LayoutError
from spaces_core.manifest import TensorInfo
from spaces_core.threads.operation import Operation


class SpaceCatalog(Catalog):
    """It follows the directory, so its answers change as the ranks publish.

    After a `survey`, a rank that has not answered counts as holding nothing.
    """

    has_versions = True

    def __init__(self, directory: Directory, locator: Locator) -> None:
        self.directory, self._locator = directory, locator
        self._silent: set[int] = set()

    def __str__(self) -> str:
        return f"the space {self.directory.roster.name!r}"

    def survey(self, op: Operation) -> SpaceCatalog:
        """Ask every rank afresh."""
        answered = self._locator.survey(op)
        self._silent = {peer.rank for peer in self.directory.peers} - answered
        return self

    @property
    def layout(self) -> int:
        return self.directory.layout

    @property
    def revision(self) -> int:
        return self.directory.revision

    def names(self, prefix: str = "") -> list[str]:
        names = self.directory.names(prefix)
        return list(filter(self._replicas, names)) if self._silent else names

    def known_names(self, prefix: str = "") -> list[str]:
        return self.directory.known_names(prefix)

    def find(self, name: str) -> TensorInfo | None:
        for shape, dtype in self.directory.holders(name).sharding.claims:
            return TensorInfo(name, shape, dtype)
        return None

    def whole(self, name: str) -> View:
        claims = list(self.claims(name).items())
        if len(claims) > 1:
            (info, rank), (other, other_rank) = claims[:2]
            raise LayoutError(
                f"Rank {rank} registered {info}, but rank {other_rank} registered {other}. State "
                "that differs by rank needs a name per rank."
            )
        return View.whole(claims[0][0]) if claims else super().whole(name)

    def has(self, info: TensorInfo) -> bool:
        return info[1:] in self.directory.holders(info.name).sharding.claims

    def identity(self, source: str | View) -> Hashable:
        return source_key(source, self.directory)

    def await_names(self, missing: Callable[[], list[str]], op: Operation) -> None:
        self._locator.await_names(missing, op)

    def describe(self, names: Iterable[str], op: Operation) -> list[TensorInfo]:
        return self._locator.describe_all(names, op)

    def await_whole(self, views: Iterable[View], op: Operation, *, wait: bool = True) -> None:
        self._locator.cover(views, op, wait=wait)

    def is_live(self, views: Iterable[View]) -> bool:
        return is_live(self.directory.holders(p.info.name) for view in views for p in view.parts)

    def catch_up(self, op: Operation) -> None:
        self._locator.catch_up(op)

    def step(self, op: Operation) -> None:
        self._locator.step(op)

    def silent_ranks(self, prefix: str | None = None) -> list[str]:
        # A rank that has failed since the survey is left out of `names` too.
        peers = self.directory.peers
        silent = [peer for peer in peers if peer.rank in self._silent or peer.last_error]
        hidden: set[str] = set()
        if silent and prefix is not None:
            hidden = set(self.known_names(prefix)).difference(self.names(prefix))

        def may_hide(peer: Peer) -> bool:
            last_heard = self.directory.names_of(peer)
            return prefix is None or not last_heard or not hidden.isdisjoint(last_heard)

        return [
            f"Rank {peer.rank} at {peer.channel.address} is silent: "
            f"{peer.last_error or 'timed out'}"
            for peer in filter(may_hide, silent)
        ]

    def claims(self, name: str) -> dict[TensorInfo, int]:
        """Each shape and dtype that the name has somewhere, with one rank that says so."""
        claims: dict[TensorInfo, int] = {}
        for replica in self._replicas(name):
            claims.setdefault(TensorInfo(name, *replica.geometry[:2]), replica.rank)
        return claims

    def versions(self, name: str) -> list[int]:
        holders = self.directory.holders(name)
        return sorted(versions(holders, self._replicas(name), self.directory))

    def is_frozen(self, name: str) -> bool:
        """Whether all of the name's pieces are snapshots, which no update changes."""
        return all(replica.geometry.frozen for replica in self._replicas(name))

    def coverage(self, view: View) -> Coverage:
        """Which rank holds which boxes of a view. Every rank holds all of an empty one."""
        ranks = [peer.rank for peer in self.directory.peers if peer.rank not in self._silent]
        if not view.numel:
            return Coverage(view, {rank: [] for rank in ranks})
        return Coverage.of(view, self.directory.holders, set(ranks))

    def _replicas(self, name: str) -> list[Replica]:
        by_box = self.directory.holders(name).sharding.by_box
        replicas = (replica for alike in by_box.values() for replica in alike)
        return [replica for replica in replicas if replica.rank not in self._silent]
