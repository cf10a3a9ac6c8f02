"""The views of one space in one save: what this rank offers, and the fetch of what it writes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from spaces_client import targets
from spaces_client.client import Client
from spaces_client.engine import Batch
from spaces_client.planner import Chooser, Holders, plan_part
from spaces_client.tensor import RemoteTensor, view_of
from spaces_client.views import View
from spaces_protos.boxes import Box
from spaces_protos.errors import VersionConflictError

# A save takes no timeout, so its fetch gets the space's, plus time for its bytes at this rate.
_SLOWEST_BYTES_PER_SECOND = 50e6


class Offer(NamedTuple):
    """A rank's views of one space, and the boxes of each that it holds."""

    space: str
    rank: int | None
    # The newest version that the rank knows these views to have.
    version: int
    views: dict[str, View]
    held: dict[str, list[Box]]


class Source:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._op = client.begin()
        self.views: dict[str, View] = {}
        client.refresh_own()

    def add(self, key: str, tensor: RemoteTensor) -> None:
        self.views[key] = view_of(tensor, self._op)

    def offer(self) -> Offer:
        client, directory = self._client, self._client.directory
        if client.rank is None:
            client.locator.survey(self._op)
        directory.sync_own()
        version, held = 0, {}
        for key, view in self.views.items():
            held[key] = boxes = list[Box]()
            for part in view.parts:
                holdings = [
                    holding
                    for replicas in directory.holders(part.info.name).replicas.values()
                    for holding in replicas
                    if holding.piece.info == part.info and holding.piece.box.volume
                ]
                for rank, piece in holdings:
                    live = directory.peers[rank].state.version
                    version = max(
                        version, live if piece.frozen_version is None else piece.frozen_version
                    )
                own = Holders.of(holding for holding in holdings if holding.rank == client.rank)
                copies, _ = plan_part(part, own, Chooser(lambda _: 0, 0))
                boxes += (copy.box_in_view() for copy in copies)
        return Offer(directory.roster.id, client.rank, version, self.views, held)

    def check_whole(self, offers: Sequence[Offer]) -> None:
        """Raise if any rank's view has a hole, or if its holders disagree about it."""
        client, op = self._client, self._client.begin()
        # Once every rank has come to the save, nobody is left to fill a hole.
        late = {peer.rank for peer in client.directory.peers} - {offer.rank for offer in offers}
        client.locator.survey(op)
        for view in {view for offer in offers for view in offer.views.values()}:
            client.locator.cover(view, op, wait=bool(late))

    def fetch(self, wanted: Sequence[tuple[str, Box]], version: int | None) -> list[torch.Tensor]:
        """Copies of boxes of the views, all of one version: `version`, if that is given."""
        client = self._client
        views = [self.views[key].crop(box) for key, box in wanted]
        tensors = [targets.allocate(v.shape, targets.torch_dtype(v.dtype)) for v in views]
        nbytes = sum(tensor.nbytes for tensor in tensors)
        op = client.begin(client.timeout + nbytes / _SLOWEST_BYTES_PER_SECOND)
        found = client.engine.read(Batch(views, tensors, new=True), op, version or 0).version
        if version is not None and found != version:
            raise VersionConflictError(
                f"The save began at version {version}, but {wanted[0][0]!r} has moved on to "
                f"{found}. Do not update during a save, or save a snapshot."
            )
        return tensors
