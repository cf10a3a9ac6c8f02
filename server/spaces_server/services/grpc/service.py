"""The handlers of the Space service in spaces.proto."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import suppress

from spaces_core import limits
from spaces_core.errors import LimitError, PeerUnavailableError
from spaces_core.faults import fault_point
from spaces_core.manifest import PinTerms, ReadTerms, Region, Roster, RouteInfo
from spaces_core.net.network import split_address
from spaces_core.seqlock import State, sequence_of
from spaces_protos import spaces_pb2 as pb
from spaces_protos.codec import (
    decode_relay,
    decode_state,
    encode_manifest,
    encode_pieces,
    encode_roster,
    encode_state,
)
from spaces_server.services.nixl import NixlService
from spaces_server.store.relays import RelayChains
from spaces_server.store.store import RankStore
from spaces_server.store.usage import reader_name

_MAX_QUERIES = 16

# Answers a locality query for the whole space. The server has no client, so it is handed one.
LocalitySource = Callable[[str, Sequence[slice], float | None], Future[pb.LocalityReply]]


class SpaceService:
    """Lives on the server loop. Other threads only call `wake`."""

    def __init__(self, store: RankStore, access: RouteInfo, nixl: NixlService | None) -> None:
        self._store, self._access, self._nixl = store, access, nixl
        self._loop = asyncio.get_running_loop()
        self._waiters: set[asyncio.Future[None]] = set()
        # The last answer in each form, with the manifest version that it starts at and its state.
        self._encoded: dict[tuple[bool, bool], tuple[int, State, pb.Manifest]] = {}
        self.joined: tuple[Roster, LocalitySource] | None = None
        # Each locality query that runs has a thread.
        self._queries = asyncio.Semaphore(_MAX_QUERIES)
        self._relays = RelayChains()
        self.closing = False
        self.leavers: set[int] = set()
        store.subscribe(self.wake)

    def wake(self) -> None:
        if self._waiters:
            self._loop.call_soon_threadsafe(self._wake_waiters)

    def _wake_waiters(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)

    async def _wait_until(self, ready: Callable[[], bool], seconds: float) -> None:
        deadline = self._loop.time() + seconds
        while True:
            waiter = self._loop.create_future()
            # Listed before the test, so that a change on another thread cannot fall in between.
            self._waiters.add(waiter)
            try:
                if ready() or not self._loop.time() < deadline:
                    return
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(waiter, min(deadline - self._loop.time(), 3600))
            finally:
                self._waiters.discard(waiter)

    async def _membership(self) -> tuple[Roster, LocalitySource]:
        await self._wait_until(lambda: self.joined is not None, limits.STALL_SECONDS)
        if self.joined is None:
            raise PeerUnavailableError("its space is still waiting for other ranks to join")
        return self.joined

    async def describe(self, request: pb.DescribeRequest, seconds: float | None) -> pb.Roster:
        return encode_roster((await self._membership())[0])

    async def get_manifest(self, request: pb.ManifestRequest, seconds: float | None) -> pb.Manifest:
        table, known = self._store.table, decode_state(request.known)
        if request.HasField("old_version"):
            old = table.old_records(request.old_version, self._access)
            return encode_manifest(old, guards=not request.without_guards)
        # A reader may be waiting for a hold to end that has only run out.
        table.trim()
        if request.wait_seconds > 0:
            wait = min(request.wait_seconds, limits.MAX_WAIT_SECONDS)
            await self._wait_until(lambda: self._store.state() != known, wait)
        form, since = (request.columns, request.without_guards), known.manifest_version
        # Every other rank asks for the same, and encoding it each time would starve training.
        if self._encoded.get(form, ())[:2] != (since, self._store.state()):
            manifest = table.manifest(since, self._access, by_id=not request.columns)
            if request.columns:
                message = encode_manifest(manifest, guards=not request.without_guards)
            else:
                message = encode_pieces(manifest)
            self._encoded[form] = since, manifest.state, message
        fault_point("server.manifest", self._encoded[form][2])
        return self._encoded[form][2]

    async def get_locality(
        self, request: pb.LocalityRequest, seconds: float | None
    ) -> pb.LocalityReply:
        limits.check_name(request.name)
        slices = [
            slice(
                s.start if s.HasField("start") else None,
                s.stop if s.HasField("stop") else None,
                s.step if s.HasField("step") else None,
            )
            for s in request.slices
        ]
        _, localities = await self._membership()
        async with self._queries:
            return await asyncio.wrap_future(localities(request.name, slices, seconds))

    async def read(
        self, request: pb.ReadRequest, end: Callable[[], Coroutine[None, None, None]]
    ) -> AsyncGenerator[int | bytes, None]:
        """The rank's version, and then the replies. `end` is how it is stopped from outside."""
        regions = [
            (r.piece, Region(tuple(r.start), tuple(r.step), tuple(r.length)))
            for r in request.regions
        ]
        base = request.base if request.HasField("base") else None
        checked = self._store.check_request(regions, ReadTerms(request.old, request.dtype, base))
        reader = reader_name(request.reader)
        with checked.holding(lambda: asyncio.run_coroutine_threadsafe(end(), self._loop)) as renew:
            yield (before := checked.check()).version
            for reply in checked.replies(before):
                if isinstance(reply, State):
                    yield pb.ReadReply(state=encode_state(reply)).SerializeToString()
                else:
                    renew()
                    self._store.usage.served(reader, reply[1])
                    yield reply[0]

    async def pin(self, request: pb.PinRequest, seconds: float | None) -> pb.PinReply:
        terms = PinTerms(*(getattr(request, field) for field in PinTerms._fields))
        version = self._store.pin(terms._replace(reader=(reader := reader_name(terms.reader))))
        self._store.usage.served(reader, 0)
        return pb.PinReply(version=version, state=encode_state(self._store.state()))

    async def unpin(self, request: pb.UnpinRequest, seconds: float | None) -> pb.UnpinReply:
        self._store.unpin(request.lease)
        self._wake_waiters()
        return pb.UnpinReply()

    async def watch_pin(self, request: pb.UnpinRequest, seconds: float | None) -> pb.WatchPinReply:
        store, lease = self._store, request.lease

        def has_ended() -> bool:
            return not store.is_pinned(lease) or bool(store.why_ended(lease))

        try:
            # Nothing tells of a lease that runs out.
            while not has_ended():
                await self._wait_until(has_ended, 1.0)
        except asyncio.CancelledError:
            store.unpin(lease)
            raise
        return pb.WatchPinReply(cause=store.why_ended(lease))

    async def get_metrics(self, request: pb.MetricsRequest, seconds: float | None) -> pb.Metrics:
        store, usage = self._store, self._store.usage
        if request.copied_bytes:
            usage.served(reader_name(request.reader), request.copied_bytes)
            return pb.Metrics()
        return pb.Metrics(
            numbers=store.metrics(),
            readers=usage.readers(),
            pinned_by=store.versions.pinned_by(),
            snapshotting=usage.snapshotting,
        )

    async def find_relay(self, request: pb.RelayRequest, seconds: float | None) -> pb.RelayReply:
        if max(len(request.key), request.reader.ByteSize()) > limits.MAX_NAME_BYTES:
            raise LimitError(f"A relay's key or address has over {limits.MAX_NAME_BYTES} bytes.")
        split_address(request.reader.address)
        checked = self._store.check_request((), ReadTerms(request.old), request.pieces)
        # An offer that was begun at one version must not join the chain of another.
        began = State(sequence_of(request.version, writing=False))
        state = checked.check(began if checked.live and request.HasField("version") else None)
        key = request.key, checked.live and state.version
        source = self._relays.source_for(key, decode_relay(request.reader), request.failed)
        found = None if source is None else pb.Relay(**source._asdict())
        return pb.RelayReply(state=encode_state(state), source=found)

    async def lease_memory(self, request: pb.LeaseRequest, seconds: float | None) -> pb.LeaseReply:
        if self._nixl is None:
            raise PeerUnavailableError("it does not offer the nixl route")
        return self._nixl.lease(request)

    async def leave(self, request: pb.LeaveRequest, seconds: float | None) -> pb.LeaveReply:
        roster, _ = await self._membership()
        if request.rank < len(roster.members):
            self.leavers.add(request.rank)
        await self._wait_until(lambda: self.closing, float("inf"))
        return pb.LeaveReply()
