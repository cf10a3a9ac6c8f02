"""How the ranks of one save talk: through frozen tensors of a space, with no process group.

A round gathers a message from each rank at rank 0, which answers each. A message is msgpack,
published under a name with the save's number in it. Waiting is the directory's watch, so it costs
nothing and ends at once if the peer dies. A rank that fails still sends its error, so that all
ranks raise the same one.

The others withdraw their names once they have the last answer. Rank 0 takes that as their receipt
and withdraws its own, which they wait for: when a save returns, no rank has anything left of it.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

import msgpack
import torch

from spaces.adapters.shards import LocalShards
from spaces.publish.publisher import shards_of
from spaces_client.client import Client
from spaces_client.locate.peer import Peer
from spaces_client.plan.views import View
from spaces_client.read.engine import Batch
from spaces_core.boxes import Box
from spaces_core.errors import (
    CheckpointError,
    PeerUnavailableError,
    SettingError,
    SpacesError,
    TensorNotFoundError,
    WrongPeerError,
    error_named,
)
from spaces_core.limits import INTERNAL_PREFIX
from spaces_core.system.tensors import allocate
from spaces_server.store.store import RankStore

# Gives an answer for each rank, from each rank's message.
Decide = Callable[[list[Any]], Sequence[Any]]

# The others wait this much longer than rank 0, to hear from it which rank was late.
_GRACE_SECONDS = 5.0
_OWN_ERRORS = {kind.__name__: kind for kind in (CheckpointError, SettingError)}


def _unpack(data: Any) -> Any:
    return msgpack.unpackb(data, use_list=False)


def _explained(error: Exception, rank: int) -> SpacesError:
    if isinstance(error, SpacesError):
        return error
    advice = "Check the disk and the folder." if isinstance(error, OSError) else "Check its state."
    explained = CheckpointError(
        f"Rank {rank} cannot save: {type(error).__name__}: {error}. {advice}"
    )
    explained.__cause__ = error
    return explained


class Alone:
    """The exchange of a save that has one rank, and so needs no space."""

    rank, size = 0, 1

    def round(self, work: Callable[[], Any], decide: Decide, seconds: float = 0.0) -> Any:
        """Run `work` on each rank and `decide` on rank 0. `seconds` is added to the timeout."""
        try:
            return _unpack(msgpack.packb(decide([_unpack(msgpack.packb(work()))])[0]))
        except SpacesError:
            raise
        except Exception as error:
            raise _explained(error, 0) from error

    def share(self, tensors: Mapping[str, LocalShards]) -> None:
        """Let the other ranks fetch these tensors, which stay unchanged until `leave`."""

    def fetch(self, wanted: Sequence[tuple[str, Box, torch.Tensor]]) -> None:
        raise NotImplementedError("A single rank holds all of its own tensors.")

    def leave(self, *, wait: bool) -> None:
        """End the save. `wait` lets the others hear its outcome first."""


class Exchange(Alone):
    def __init__(self, client: Client, number: int) -> None:
        directory = client.directory
        assert directory.me is not None
        self.rank, self.size = directory.me.rank, len(directory.peers)
        self._client, self._table = client, cast(RankStore, directory.me.own).table
        self._prefix = f"{INTERNAL_PREFIX}save/{number}/"
        self._names: list[str] = []
        self._round = 0
        # The ranks that were heard in the last round, and since when others have been in trouble.
        self._heard: list[Peer] = []
        self._failing: dict[Peer, float] = {}

    def round(self, work: Callable[[], Any], decide: Decide, seconds: float = 0.0) -> Any:
        self._client.lifetime.check()
        self._round += 1
        self._heard = []
        peers, seconds = self._client.directory.peers, seconds + self._client.timeout
        failure, message = self._attempt(lambda: msgpack.packb((None, work())))
        if self.rank:
            self._post({self.rank: message or self._bad_news(failure)})
            try:
                self._await(peers[:1], seconds + _GRACE_SECONDS)
                return self._receive(peers[0], seconds)
            except SpacesError:
                if failure is None:
                    raise
            raise failure

        def conclude() -> list[bytes]:
            messages = [_unpack(message)[1], *(self._receive(p, seconds) for p in peers[1:])]
            return [msgpack.packb((None, answer)) for answer in decide(messages)]

        # Even after a failure: the others may be fetching from this rank, and have files open.
        self._await(peers[1:], seconds)
        if failure is None:
            failure, answers = self._attempt(conclude)
        if failure is not None:
            self._post(dict.fromkeys(range(1, self.size), self._bad_news(failure)))
            raise failure
        self._post(dict(list(enumerate(answers))[1:]))
        return _unpack(answers[0])[1]

    def share(self, tensors: Mapping[str, LocalShards]) -> None:
        self._publish({f"{self._prefix}data/{key}": local for key, local in tensors.items()})

    def fetch(self, wanted: Sequence[tuple[str, Box, torch.Tensor]]) -> None:
        client, op = self._client, self._client.begin()
        infos = (client.locator.describe(f"{self._prefix}data/{key}", op) for key, _, _ in wanted)
        views = [View.whole(info).crop(box) for info, (_, box, _) in zip(infos, wanted)]
        try:
            client.engine.read(
                Batch(views, [into for _, _, into in wanted], new=True), op, once=True
            )
        except SpacesError as error:
            error.args = (str(error).replace(repr(f"{self._prefix}data/")[1:-1], ""),)
            raise

    def leave(self, *, wait: bool) -> None:
        if self.rank:
            self._table.withdraw(self._names)
        try:
            with suppress(SpacesError):
                heard = self._heard * wait
                self._client.directory.wait_for(
                    lambda: all(self._is_lost(p) or not self._has(p, 1) for p in heard),
                    self._client.begin(),
                    watching=heard,
                )
        finally:
            self._table.withdraw(self._names)
            self._client.directory.sync_own()

    def _attempt(self, work: Callable[[], Any]) -> tuple[SpacesError | None, Any]:
        try:
            return None, work()
        except Exception as error:
            return _explained(error, self.rank), None

    def _bad_news(self, error: SpacesError | None) -> bytes:
        text = str(error).encode(errors="replace").decode()
        if self.rank and not text.startswith(f"Rank {self.rank} "):
            text = f"On rank {self.rank}: {text}"
        return bytes(msgpack.packb(((type(error).__name__, text), None)))

    def _name(self, number: int, sender: int, receiver: int) -> str:
        return f"{self._prefix}{number}/{sender}/{receiver}"

    def _post(self, messages: Mapping[int, bytes]) -> None:
        """Messages go between rank 0 and another rank, and are given by that other rank."""
        tensors = {}
        for rank, data in messages.items():
            tensor, shape = torch.frombuffer(bytearray(data), dtype=torch.uint8), (len(data),)
            name = self._name(self._round, self.rank, 0 if self.rank else rank)
            tensors[name] = LocalShards(shape, torch.uint8, [(Box.whole(shape), tensor)])
        self._publish(tensors)

    def _publish(self, tensors: Mapping[str, LocalShards]) -> None:
        self._names += tensors
        shards = [shard for name, local in tensors.items() for shard in shards_of(name, local)]
        self._table.publish(shards, frozen_version=0)

    def _has(self, peer: Peer, number: int) -> bool:
        return bool(self._client.directory.holders(self._name(number, peer.rank, self.rank)).claims)

    def _has_left(self, peer: Peer) -> bool:
        return self._round > 1 and not self._has(peer, 1)

    def _is_lost(self, peer: Peer) -> bool:
        if peer.last_error is None:
            self._failing.pop(peer, None)
            return False
        silence = time.monotonic() - self._failing.setdefault(peer, time.monotonic())
        return isinstance(peer.last_error, WrongPeerError) or silence > self._client.timeout

    def _await(self, peers: list[Peer], seconds: float) -> None:
        def settled(peer: Peer) -> bool:
            return self._has(peer, self._round) or self._has_left(peer) or self._is_lost(peer)

        op = self._client.begin(seconds)
        self._client.directory.wait_for(lambda: all(map(settled, peers)), op, watching=peers)
        self._heard = [peer for peer in peers if self._has(peer, self._round)]

    def _receive(self, peer: Peer, waited: float) -> Any:
        if peer not in self._heard:
            raise self._silence(peer, waited)
        op = self._client.begin()
        try:
            info = self._client.locator.describe(self._name(self._round, peer.rank, self.rank), op)
            data = allocate(info.shape, torch.uint8)
            self._client.engine.read(Batch([View.whole(info)], [data], new=True), op, once=True)
        except (TensorNotFoundError, PeerUnavailableError):
            # It has given up on this rank, or died, since it was heard.
            raise self._silence(peer, waited) from None
        failure, message = _unpack(data.numpy().data)
        if failure is None:
            return message
        kind, text = failure
        raise _OWN_ERRORS[kind](text) if kind in _OWN_ERRORS else error_named(kind, text)

    def _silence(self, peer: Peer, waited: float) -> SpacesError:
        unsure = self.rank > 0 and self._round > 1
        outcome = f"The path holds what it held before{', or all of this save' * unsure}."
        if peer.last_error is not None:
            return peer.unavailable(peer.last_error, outcome)
        what = f"did not {'finish' if self._round > 1 else 'join'} the save within {waited:.0f} s"
        return PeerUnavailableError(
            f"Rank {peer.rank} {'left the save' if self._has_left(peer) else what}. {outcome} "
            "Every rank must make the same saves in the same order. For a longer wait, pass a "
            "space with a longer timeout."
        )
