"""The handlers of the Space service in spaces.proto."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NoReturn

import grpc

from spaces_core import errors, limits
from spaces_core.faults import fault_point
from spaces_core.manifest import Manifest, PinTerms, ReadTerms, Region, Roster, RouteInfo
from spaces_core.net import network
from spaces_core.seqlock import State, sequence_of
from spaces_protos import codec
from spaces_protos import spaces_pb2 as pb
from spaces_server.services.grpc.followers import Followers
from spaces_server.services.nixl import NixlService
from spaces_server.store.relays import RelayChains
from spaces_server.store.store import RankStore
from spaces_server.store.usage import reader_name

_MAX_QUERIES = 16
_CODES = (
    (errors.AuthenticationError, grpc.StatusCode.UNAUTHENTICATED),
    (errors.TensorNotFoundError, grpc.StatusCode.NOT_FOUND),
    (errors.LimitError, grpc.StatusCode.RESOURCE_EXHAUSTED),
    ((errors.RacedError, errors.PieceGoneError), grpc.StatusCode.ABORTED),
    ((errors.PeerUnavailableError, errors.ClosedError), grpc.StatusCode.UNAVAILABLE),
    ((errors.LayoutError, errors.ProtocolError), grpc.StatusCode.INVALID_ARGUMENT),
    (errors.SpacesError, grpc.StatusCode.FAILED_PRECONDITION),
)
# The text travels percent-encoded in metadata, which clients reject above 8 KB.
_MAX_ERROR_BYTES = 2000

Context = grpc.aio.ServicerContext[Any, Any]
# Answers a locality query for the whole space. The server has no client, so it is handed this.
LocalitySource = Callable[[str, Sequence[slice], float | None], Future[pb.LocalityReply]]


async def refuse(context: Context, error: errors.SpacesError) -> NoReturn:
    """End a call with the status, the text and the class name of an error."""
    code = next(code for kinds, code in _CODES if isinstance(error, kinds))
    text = str(error).encode()
    if len(text) > _MAX_ERROR_BYTES:
        text = text[: _MAX_ERROR_BYTES // 2] + b" ... " + text[-_MAX_ERROR_BYTES // 2 :]
    metadata = ((network.ERROR_KEY, type(error).__name__),)
    await context.abort(code, text.decode(errors="ignore"), metadata)


def _optional(message: Any, field: str) -> int | None:
    return getattr(message, field) if message.HasField(field) else None


class SpaceService:
    """Has a method for each RPC. It lives on the server loop; other threads only call `wake`."""

    def __init__(self, store: RankStore, access: RouteInfo, nixl: NixlService | None) -> None:
        self._store, self._access, self._nixl = store, access, nixl
        self._loop = asyncio.get_running_loop()
        self._waiters: set[asyncio.Future[None]] = set()
        # The last manifest with guards and the last without, each after the manifest version that
        # it starts at and the state that it shows.
        self._encoded: dict[bool, tuple[int, State, pb.Manifest]] = {}
        self.joined: tuple[Roster, LocalitySource] | None = None
        # Each locality query that runs takes a thread, so only so many run at once.
        self._queries = asyncio.Semaphore(_MAX_QUERIES)
        self._relays = RelayChains()
        self.closing = False
        self.leavers: set[int] = set()
        self.followers = Followers(store.state, self._wait_until, self.wake)
        store.subscribe(self.wake)

    def wake(self) -> None:
        """Have the calls that are waiting for something test their conditions again."""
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
            # The waiter is listed before the test, so that no change on another thread falls
            # between.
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
            raise errors.PeerUnavailableError("its space is still waiting for other ranks to join")
        return self.joined

    async def describe(self, request: pb.DescribeRequest, context: Context) -> pb.Roster:
        roster, _ = await self._membership()
        return codec.encode_roster(roster)

    async def list_pieces(self, request: pb.ListPiecesRequest, context: Context) -> pb.PieceList:
        reply = pb.PieceList()
        for piece in self._store.table.all_pieces():
            name = piece.name
            if name.startswith(request.prefix) and not name.startswith(limits.INTERNAL_PREFIX):
                reply.pieces.add(
                    id=piece.id, name=name, geometry=codec.encode_geometry(piece.geometry)
                )
        return reply

    async def get_manifest(self, request: pb.ManifestRequest, context: Context) -> pb.Manifest:
        table, guards = self._store.table, not request.without_guards
        if request.HasField("old_version"):
            records = table.old_records(request.old_version)
            old = Manifest(self._store.state(), False, records, [], [], [], [], self._access)
            return codec.encode_manifest(old, guards=guards)
        # The reader may be waiting for an old snapshot to go, whose pins have run out unnoticed.
        table.trim()
        known = codec.decode_state(request.known)
        if request.wait_seconds > 0:
            wait = min(request.wait_seconds, limits.MAX_WAIT_SECONDS)
            await self._wait_until(lambda: self._store.state() != known, wait)
        since = known.manifest_version
        # Every other rank asks for the same, and encoding it each time would starve training.
        if self._encoded.get(guards, ())[:2] != (since, self._store.state()):
            manifest = table.manifest(since, self._access)
            message = codec.encode_manifest(manifest, guards=guards)
            self._encoded[guards] = since, manifest.state, message
        fault_point("server.manifest", self._encoded[guards][2])
        return self._encoded[guards][2]

    async def get_locality(self, request: pb.LocalityRequest, context: Context) -> pb.LocalityReply:
        limits.check_name(request.name)
        limits.check_amount(len(request.slices), limits.MAX_DIMS, "The request", "slices")
        slices = [
            slice(_optional(s, "start"), _optional(s, "stop"), _optional(s, "step"))
            for s in request.slices
        ]
        _, localities = await self._membership()
        seconds = context.time_remaining()
        async with self._queries:
            return await asyncio.wrap_future(localities(request.name, slices, seconds))

    async def read(self, request: pb.ReadRequest, context: Context) -> AsyncGenerator[bytes, None]:
        """Yield the replies in their serialised form."""
        task = asyncio.current_task()

        async def end() -> None:
            # The task may be waiting for its reader, and cancelling alone would tell that nothing.
            assert task is not None
            task.cancel()
            with suppress(Exception):
                await refuse(context, errors.PieceGoneError("The snapshot was dropped."))

        count = len(request.regions) + sum(len(region.more) for region in request.regions)
        limits.check_amount(count, limits.MAX_REGIONS, "The request", "regions")
        regions = [
            ([r.piece, *r.more[:]], Region(tuple(r.start), tuple(r.step), tuple(r.length)))
            for r in request.regions
        ]
        terms = codec.decode(ReadTerms, request, base=_optional(request, "base"))
        checked, reader = self._store.check_request(regions, terms), reader_name(request.reader)
        with checked.pinned(lambda: asyncio.run_coroutine_threadsafe(end(), self._loop)) as renew:
            before = checked.check()
            await context.send_initial_metadata(((network.VERSION_KEY, str(before.version)),))
            for reply, nbytes in checked.replies(before):
                renew()
                self._store.usage.served(reader, nbytes)
                yield reply
            yield pb.ReadReply(state=codec.encode_state(checked.check(before))).SerializeToString()

    async def pin(self, request: pb.PinRequest, context: Context) -> pb.PinReply:
        terms = codec.decode(PinTerms, request, reader=reader_name(request.reader))
        version = self._store.pin(terms)
        if terms.ttl:
            self._store.usage.served(terms.reader, 0)
        else:
            self._wake_waiters()
        return pb.PinReply(version=version, state=codec.encode_state(self._store.state()))

    async def watch_pin(self, request: pb.WatchPinRequest, context: Context) -> pb.WatchPinReply:
        store, pin_id = self._store, request.pin_id

        def has_ended() -> bool:
            return store.table.pins.find(pin_id, time.monotonic()) is None

        fault_point("pin.watched")
        try:
            # Nothing announces that a pin has run out, so this looks again every second.
            while not has_ended():
                await self._wait_until(has_ended, 1.0)
        except asyncio.CancelledError:
            store.unpin(pin_id)
            raise
        return pb.WatchPinReply(cause=store.why_ended(pin_id))

    async def pin_memory(self, request: pb.PinMemoryRequest, context: Context) -> pb.PinMemoryReply:
        if self._nixl is None:
            raise errors.PeerUnavailableError("it does not offer the nixl route")
        return self._nixl.pin(request)

    async def get_metrics(self, request: pb.MetricsRequest, context: Context) -> pb.Metrics:
        store, usage = self._store, self._store.usage
        if request.HasField("report"):
            usage.take_report(request.report)
            return pb.Metrics()
        if request.copied_bytes:
            usage.served(reader_name(request.reader), request.copied_bytes)
            return pb.Metrics()
        return pb.Metrics(
            numbers=store.metrics(),
            readers=usage.readers(),
            pinned_by=store.versions.pinned_by(),
            snapshotting=usage.snapshotting,
            reports=usage.reports() if request.with_reports else (),
        )

    async def find_relay(self, request: pb.RelayRequest, context: Context) -> pb.RelayReply:
        limit = limits.MAX_NAME_BYTES
        if max(len(request.key), request.reader.ByteSize()) > limit:
            raise errors.LimitError(f"A relay's key or address has over {limit} bytes.")
        network.split_address(request.reader.address)
        checked = self._store.check_request((), ReadTerms(request.old), request.pieces)
        # A buffer that was begun at one version must not join the chain of another.
        began = State(sequence_of(request.version, writing=False))
        state = checked.check(began if checked.live and request.HasField("version") else None)
        key = request.key, checked.live and state.version
        source = self._relays.source_for(key, codec.decode_relay(request.reader), request.failed)
        found = None if source is None else source._asdict()
        return pb.RelayReply(state=codec.encode_state(state), source=found)

    async def follow(self, request: pb.FollowRequest, context: Context) -> pb.FollowReply:
        return await self.followers.answer(request)

    async def leave(self, request: pb.LeaveRequest, context: Context) -> pb.LeaveReply:
        roster, _ = await self._membership()
        if request.rank >= len(roster.members):
            raise errors.ProtocolError(f"The space has no rank {request.rank}.")
        self.leavers.add(request.rank)
        await self._wait_until(lambda: self.closing, float("inf"))
        return pb.LeaveReply()
