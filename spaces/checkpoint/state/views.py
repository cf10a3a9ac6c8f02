"""The views of one space in one save: what this rank holds of them, and whether they are whole.

Most states have no view, so the methods import what they need of the client and the server.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Hashable, Sequence
from typing import TYPE_CHECKING, Literal

import torch

from spaces.checkpoint.assignment import LocalTensorMeta
from spaces_client.plan.views import View
from spaces_client.tensor import RemoteTensor, client_of, view_of
from spaces_core.dtypes import VALUE
from spaces_core.errors import read_inside_update
from spaces_core.geometry.boxes import Box, Shape
from spaces_core.host.tensors import allocate, torch_dtype

if TYPE_CHECKING:
    from spaces_client.client import Client


# A save takes no timeout, so each step gets the space's, plus time for its bytes at this rate.
SLOWEST_BYTES_PER_SECOND = 10e6


class SpaceViews:
    """The views of one space that are in a state, by their keys."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self.id = client.directory.roster.id
        self.views: dict[str, View] = {}
        self._op = client.begin()
        if client.rank is not None:
            from spaces.job.rank import Rank

            Rank.of(client).refresh_for_save()
        # Only the caller's thread can tell this, and the save goes on in another one.
        me = client.directory.me
        self._in_update = me is not None and me.own is not None and me.own.updating_here()
        client.directory.sync_own()
        if client.rank is None:
            client.locator.survey(self._op)

    def add(self, key: str, tensor: RemoteTensor) -> None:
        self.views[key] = view = view_of(tensor, self._op)
        # This raises if a tensor has since been registered with another shape or dtype.
        for part in view.parts:
            self.client.locator.holders(part, self._op)

    def metas(self) -> dict[str, LocalTensorMeta]:
        from spaces_client.lookup import Coverage

        directory, rank = self.client.directory, self.client.rank
        directory.sync_own()
        place: Literal["space", "outside"] = "outside" if rank is None else "space"
        metas, kinds = {}, dict[Hashable, tuple[Shape, Sequence[Box], str]]()
        for key, view in self.views.items():
            # Views that differ only in their names, of tensors that are held alike, are one kind.
            nameless = (view.shape, view.dtype, *[(p.info[1:], *p[1:]) for p in view.parts])
            kind = nameless, *[directory.holders(part.info.name).sharding for part in view.parts]
            if kind not in kinds:
                own = Coverage.of(view, directory.holders, [rank]).boxes.values()
                shape, held = view.shape, [box for boxes in own for box in boxes]
                if view.dtype == VALUE:
                    shape, held = (), [Box((), ())] if held else []
                kinds[kind] = shape, held, _digest((self.id, nameless))
            shape, boxes, digest = kinds[kind]
            metas[key] = LocalTensorMeta(
                shape, view.dtype, boxes, _identify(view, digest), "", place
            )
        return metas

    def newest_version(self) -> int:
        """The highest version that any piece of the views is known to have."""
        from spaces_client.lookup import replicas_of, versions

        directory = self.client.directory
        found = {0}
        for part in (part for view in self.views.values() for part in view.parts):
            holders = directory.holders(part.info.name)
            found |= versions(holders, replicas_of(part, holders.sharding), directory)
        return max(found)

    def check_whole(self, views: Sequence[View], present: Collection[int | None]) -> None:
        """Raise if a view has a hole, or if its holders disagree about it.

        Once every rank of the space is `present` at the save, nobody is left to fill a hole.
        """
        from spaces_client.lookup import replicas_of

        client, op = self.client, self.client.begin()
        late = any(peer.rank not in present for peer in client.directory.peers)
        client.locator.survey(op)
        client.locator.cover(views, op, wait=late)
        if self._in_update and any(
            replica.rank == client.rank and not replica.geometry.frozen
            for view in views
            for part in view.parts
            for replica in replicas_of(part, client.directory.holders(part.info.name).sharding)
        ):
            raise read_inside_update(client.directory.roster.rank)

    def blank(self, key: str, box: Box) -> torch.Tensor:
        """New memory for a box of a view, or for the bytes of a published plain value."""
        view = self.views[key].crop(box)
        return allocate(view.shape, torch_dtype(view.dtype))

    def fetch(
        self, wanted: Sequence[tuple[str, Box]], into: Sequence[torch.Tensor], min_version: int = 0
    ) -> int:
        """Fill new tensors with boxes of the views, all of one version. Gives that version."""
        views = [self.views[key].crop(box) for key, box in wanted]
        seconds = sum(tensor.nbytes for tensor in into) / SLOWEST_BYTES_PER_SECOND
        op = self.client.begin(self.client.timeout + seconds)
        return self.client.read(views, into, op, min_version=min_version).version


def _digest(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()


def _identify(view: View, digest: str) -> str:
    """Text that is equal on two ranks if their views are. `digest` covers all but the names."""
    if len(view.parts) == 1:
        return f"{view.parts[0].info.name!r} (digest {digest})"
    names = [part.info.name for part in view.parts]
    listed = ", ".join(map(repr, dict.fromkeys(names[:3])))
    return f"{listed or 'nothing'} (digest {_digest((digest, names))})"


class ViewsBySpace(dict[str, SpaceViews]):
    """All the views in a state, by the id of their space."""

    def add(self, key: str, tensor: RemoteTensor) -> None:
        client = client_of(tensor)
        space = client.directory.roster.id
        if space not in self:
            self[space] = SpaceViews(client)
        self[space].add(key, tensor)

    def metas(self) -> dict[str, LocalTensorMeta]:
        return {key: meta for source in self.values() for key, meta in source.metas().items()}
