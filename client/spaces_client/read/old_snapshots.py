"""Turns a plan for the newest snapshots into one for older ones that their holders still have."""

from __future__ import annotations

from spaces_client.directory.directory import Directory
from spaces_client.directory.peer import Peer, PeerFailedError
from spaces_client.read.schedule import ReadPlan
from spaces_core.errors import SpacesError
from spaces_core.geometry.arrays import Ints
from spaces_core.threads.operation import Operation
from spaces_protos import spaces_pb2 as pb
from spaces_protos.codec import decode_manifest


def at_version(plan: ReadPlan, version: int, directory: Directory, op: Operation) -> ReadPlan:
    """Pieces whose holders no longer have that version stay as they are."""
    ahead = {peer for newer, peers in plan.frozen.items() if newer > version for peer in peers}
    peers = [peer for peer in ahead if any(old.version == version for old in peer.old_snapshots)]
    found: dict[Peer, Ints] = {}
    answers = directory.call_all(
        [peer for peer in peers if peer.own is None],
        "GetManifest",
        pb.ManifestRequest(old_version=version),
        op,
    )
    for peer in peers:
        if peer.own is not None:
            found[peer] = peer.own.old_records(version).records
        elif isinstance(answer := answers[peer], SpacesError):
            raise PeerFailedError(peer, answer)
        else:
            found[peer] = decode_manifest(answer).records
    return plan.with_old_records(found) if found else plan
