"""Warns when one version number may mean different steps on the ranks that a read has used.

Ranks that do not number their updates agree only by counting them.
"""

from __future__ import annotations

import warnings
from collections.abc import Collection

from spaces_client.locate.directory import Directory
from spaces_client.locate.peer import Peer
from spaces_client.runtime.operation import Operation
from spaces_core.manifest import NUMBERING_ADVICE
from spaces_core.wording import list_ranks


def check_numbering(
    holders: Collection[Peer], version: int, directory: Directory, op: Operation
) -> None:
    if len(holders) < 2:
        return
    if unsure := [peer.rank for peer in holders if 0 < peer.numbering.unsure_since <= version]:
        _warn(f"An update raised on {list_ranks(sorted(unsure))}, and may not have been repeated")
    elif _counts_differ(holders, version):
        # One of the manifests may only be older than the others.
        answered = directory.refresh(holders, op, op.stall_timeout)
        fresh = answered and all(peer.last_error is None for peer in holders)
        if fresh and _counts_differ(holders, version):
            _warn("Repeated calls of snapshot() have raised the version of only some ranks")


def _counts_differ(holders: Collection[Peer], version: int) -> bool:
    numberings = [peer.numbering for peer in holders]
    known = all(numbering.counted_at <= version for numbering in numberings)
    return known and len({numbering.snapshot_raises for numbering in numberings}) > 1


def _warn(cause: str) -> None:
    warnings.warn(f"{cause}, so this read may mix two steps. {NUMBERING_ADVICE}", stacklevel=2)
