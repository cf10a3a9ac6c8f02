from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DescribeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Roster(_message.Message):
    __slots__ = ("name", "id", "members", "rank", "mutual_tls")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    MUTUAL_TLS_FIELD_NUMBER: _ClassVar[int]
    name: str
    id: str
    members: _containers.RepeatedCompositeFieldContainer[Member]
    rank: int
    mutual_tls: bool
    def __init__(self, name: _Optional[str] = ..., id: _Optional[str] = ..., members: _Optional[_Iterable[_Union[Member, _Mapping]]] = ..., rank: _Optional[int] = ..., mutual_tls: bool = ...) -> None: ...

class Member(_message.Message):
    __slots__ = ("rank", "address", "incarnation", "host", "encrypted")
    RANK_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    ENCRYPTED_FIELD_NUMBER: _ClassVar[int]
    rank: int
    address: str
    incarnation: int
    host: str
    encrypted: bool
    def __init__(self, rank: _Optional[int] = ..., address: _Optional[str] = ..., incarnation: _Optional[int] = ..., host: _Optional[str] = ..., encrypted: bool = ...) -> None: ...

class ListPiecesRequest(_message.Message):
    __slots__ = ("prefix",)
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    def __init__(self, prefix: _Optional[str] = ...) -> None: ...

class PieceList(_message.Message):
    __slots__ = ("pieces",)
    PIECES_FIELD_NUMBER: _ClassVar[int]
    pieces: _containers.RepeatedCompositeFieldContainer[Piece]
    def __init__(self, pieces: _Optional[_Iterable[_Union[Piece, _Mapping]]] = ...) -> None: ...

class Piece(_message.Message):
    __slots__ = ("id", "name", "geometry")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    GEOMETRY_FIELD_NUMBER: _ClassVar[int]
    id: int
    name: str
    geometry: Geometry
    def __init__(self, id: _Optional[int] = ..., name: _Optional[str] = ..., geometry: _Optional[_Union[Geometry, _Mapping]] = ...) -> None: ...

class Geometry(_message.Message):
    __slots__ = ("shape", "dtype", "offset", "length", "strides", "conj", "neg", "frozen", "direct", "export")
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    STRIDES_FIELD_NUMBER: _ClassVar[int]
    CONJ_FIELD_NUMBER: _ClassVar[int]
    NEG_FIELD_NUMBER: _ClassVar[int]
    FROZEN_FIELD_NUMBER: _ClassVar[int]
    DIRECT_FIELD_NUMBER: _ClassVar[int]
    EXPORT_FIELD_NUMBER: _ClassVar[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    dtype: str
    offset: _containers.RepeatedScalarFieldContainer[int]
    length: _containers.RepeatedScalarFieldContainer[int]
    strides: _containers.RepeatedScalarFieldContainer[int]
    conj: bool
    neg: bool
    frozen: bool
    direct: bool
    export: str
    def __init__(self, shape: _Optional[_Iterable[int]] = ..., dtype: _Optional[str] = ..., offset: _Optional[_Iterable[int]] = ..., length: _Optional[_Iterable[int]] = ..., strides: _Optional[_Iterable[int]] = ..., conj: bool = ..., neg: bool = ..., frozen: bool = ..., direct: bool = ..., export: _Optional[str] = ...) -> None: ...

class State(_message.Message):
    __slots__ = ("sequence", "free_count", "manifest_version")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    FREE_COUNT_FIELD_NUMBER: _ClassVar[int]
    MANIFEST_VERSION_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    free_count: int
    manifest_version: int
    def __init__(self, sequence: _Optional[int] = ..., free_count: _Optional[int] = ..., manifest_version: _Optional[int] = ...) -> None: ...

class ManifestRequest(_message.Message):
    __slots__ = ("known", "wait_seconds", "without_guards", "old_version")
    KNOWN_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    WITHOUT_GUARDS_FIELD_NUMBER: _ClassVar[int]
    OLD_VERSION_FIELD_NUMBER: _ClassVar[int]
    known: State
    wait_seconds: float
    without_guards: bool
    old_version: int
    def __init__(self, known: _Optional[_Union[State, _Mapping]] = ..., wait_seconds: _Optional[float] = ..., without_guards: bool = ..., old_version: _Optional[int] = ...) -> None: ...

class Manifest(_message.Message):
    __slots__ = ("state", "complete", "numbers", "guards", "described", "geometries", "removed", "access", "numbering", "old_snapshots")
    STATE_FIELD_NUMBER: _ClassVar[int]
    COMPLETE_FIELD_NUMBER: _ClassVar[int]
    NUMBERS_FIELD_NUMBER: _ClassVar[int]
    GUARDS_FIELD_NUMBER: _ClassVar[int]
    DESCRIBED_FIELD_NUMBER: _ClassVar[int]
    GEOMETRIES_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    ACCESS_FIELD_NUMBER: _ClassVar[int]
    NUMBERING_FIELD_NUMBER: _ClassVar[int]
    OLD_SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    state: State
    complete: bool
    numbers: bytes
    guards: bytes
    described: bytes
    geometries: _containers.RepeatedCompositeFieldContainer[Geometry]
    removed: _containers.RepeatedScalarFieldContainer[int]
    access: RouteInfo
    numbering: Numbering
    old_snapshots: _containers.RepeatedCompositeFieldContainer[OldSnapshot]
    def __init__(self, state: _Optional[_Union[State, _Mapping]] = ..., complete: bool = ..., numbers: _Optional[bytes] = ..., guards: _Optional[bytes] = ..., described: _Optional[bytes] = ..., geometries: _Optional[_Iterable[_Union[Geometry, _Mapping]]] = ..., removed: _Optional[_Iterable[int]] = ..., access: _Optional[_Union[RouteInfo, _Mapping]] = ..., numbering: _Optional[_Union[Numbering, _Mapping]] = ..., old_snapshots: _Optional[_Iterable[_Union[OldSnapshot, _Mapping]]] = ...) -> None: ...

class OldSnapshot(_message.Message):
    __slots__ = ("version", "first_id", "last_id", "pinned")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    FIRST_ID_FIELD_NUMBER: _ClassVar[int]
    LAST_ID_FIELD_NUMBER: _ClassVar[int]
    PINNED_FIELD_NUMBER: _ClassVar[int]
    version: int
    first_id: int
    last_id: int
    pinned: bool
    def __init__(self, version: _Optional[int] = ..., first_id: _Optional[int] = ..., last_id: _Optional[int] = ..., pinned: bool = ...) -> None: ...

class Numbering(_message.Message):
    __slots__ = ("failures", "extra_versions", "counted_at", "rates_since", "rates")
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    EXTRA_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    COUNTED_AT_FIELD_NUMBER: _ClassVar[int]
    RATES_SINCE_FIELD_NUMBER: _ClassVar[int]
    RATES_FIELD_NUMBER: _ClassVar[int]
    failures: int
    extra_versions: int
    counted_at: int
    rates_since: int
    rates: _containers.RepeatedCompositeFieldContainer[CollectiveRate]
    def __init__(self, failures: _Optional[int] = ..., extra_versions: _Optional[int] = ..., counted_at: _Optional[int] = ..., rates_since: _Optional[int] = ..., rates: _Optional[_Iterable[_Union[CollectiveRate, _Mapping]]] = ...) -> None: ...

class CollectiveRate(_message.Message):
    __slots__ = ("version", "collectives", "per_version")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    COLLECTIVES_FIELD_NUMBER: _ClassVar[int]
    PER_VERSION_FIELD_NUMBER: _ClassVar[int]
    version: int
    collectives: int
    per_version: int
    def __init__(self, version: _Optional[int] = ..., collectives: _Optional[int] = ..., per_version: _Optional[int] = ...) -> None: ...

class RouteInfo(_message.Message):
    __slots__ = ("stream_port", "pid", "pid_namespace", "words", "size_word", "export_socket", "export_key", "nixl", "makes_deltas")
    STREAM_PORT_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    PID_NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    WORDS_FIELD_NUMBER: _ClassVar[int]
    SIZE_WORD_FIELD_NUMBER: _ClassVar[int]
    EXPORT_SOCKET_FIELD_NUMBER: _ClassVar[int]
    EXPORT_KEY_FIELD_NUMBER: _ClassVar[int]
    NIXL_FIELD_NUMBER: _ClassVar[int]
    MAKES_DELTAS_FIELD_NUMBER: _ClassVar[int]
    stream_port: int
    pid: int
    pid_namespace: str
    words: int
    size_word: int
    export_socket: str
    export_key: bytes
    nixl: bool
    makes_deltas: bool
    def __init__(self, stream_port: _Optional[int] = ..., pid: _Optional[int] = ..., pid_namespace: _Optional[str] = ..., words: _Optional[int] = ..., size_word: _Optional[int] = ..., export_socket: _Optional[str] = ..., export_key: _Optional[bytes] = ..., nixl: bool = ..., makes_deltas: bool = ...) -> None: ...

class LocalityRequest(_message.Message):
    __slots__ = ("name", "slices")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SLICES_FIELD_NUMBER: _ClassVar[int]
    name: str
    slices: _containers.RepeatedCompositeFieldContainer[Slice]
    def __init__(self, name: _Optional[str] = ..., slices: _Optional[_Iterable[_Union[Slice, _Mapping]]] = ...) -> None: ...

class Slice(_message.Message):
    __slots__ = ("start", "stop", "step")
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    start: int
    stop: int
    step: int
    def __init__(self, start: _Optional[int] = ..., stop: _Optional[int] = ..., step: _Optional[int] = ...) -> None: ...

class LocalityReply(_message.Message):
    __slots__ = ("shares", "shape", "dtype")
    class SharesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    SHARES_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    shares: _containers.ScalarMap[int, float]
    shape: _containers.RepeatedScalarFieldContainer[int]
    dtype: str
    def __init__(self, shares: _Optional[_Mapping[int, float]] = ..., shape: _Optional[_Iterable[int]] = ..., dtype: _Optional[str] = ...) -> None: ...

class Region(_message.Message):
    __slots__ = ("piece", "start", "step", "length", "more")
    PIECE_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    piece: int
    start: _containers.RepeatedScalarFieldContainer[int]
    step: _containers.RepeatedScalarFieldContainer[int]
    length: _containers.RepeatedScalarFieldContainer[int]
    more: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, piece: _Optional[int] = ..., start: _Optional[_Iterable[int]] = ..., step: _Optional[_Iterable[int]] = ..., length: _Optional[_Iterable[int]] = ..., more: _Optional[_Iterable[int]] = ...) -> None: ...

class ReadRequest(_message.Message):
    __slots__ = ("regions", "old", "dtype", "reader", "base", "checksums")
    REGIONS_FIELD_NUMBER: _ClassVar[int]
    OLD_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    READER_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    CHECKSUMS_FIELD_NUMBER: _ClassVar[int]
    regions: _containers.RepeatedCompositeFieldContainer[Region]
    old: bool
    dtype: str
    reader: str
    base: int
    checksums: bool
    def __init__(self, regions: _Optional[_Iterable[_Union[Region, _Mapping]]] = ..., old: bool = ..., dtype: _Optional[str] = ..., reader: _Optional[str] = ..., base: _Optional[int] = ..., checksums: bool = ...) -> None: ...

class ReadReply(_message.Message):
    __slots__ = ("data", "state")
    DATA_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    state: State
    def __init__(self, data: _Optional[bytes] = ..., state: _Optional[_Union[State, _Mapping]] = ...) -> None: ...

class PinRequest(_message.Message):
    __slots__ = ("pin_id", "version", "ttl", "renew", "reader", "live", "layout_ids", "snapshot", "old")
    PIN_ID_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TTL_FIELD_NUMBER: _ClassVar[int]
    RENEW_FIELD_NUMBER: _ClassVar[int]
    READER_FIELD_NUMBER: _ClassVar[int]
    LIVE_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_IDS_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    OLD_FIELD_NUMBER: _ClassVar[int]
    pin_id: int
    version: int
    ttl: float
    renew: bool
    reader: str
    live: bool
    layout_ids: _containers.RepeatedScalarFieldContainer[int]
    snapshot: str
    old: bool
    def __init__(self, pin_id: _Optional[int] = ..., version: _Optional[int] = ..., ttl: _Optional[float] = ..., renew: bool = ..., reader: _Optional[str] = ..., live: bool = ..., layout_ids: _Optional[_Iterable[int]] = ..., snapshot: _Optional[str] = ..., old: bool = ...) -> None: ...

class PinReply(_message.Message):
    __slots__ = ("version", "state")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    version: int
    state: State
    def __init__(self, version: _Optional[int] = ..., state: _Optional[_Union[State, _Mapping]] = ...) -> None: ...

class WatchPinRequest(_message.Message):
    __slots__ = ("pin_id",)
    PIN_ID_FIELD_NUMBER: _ClassVar[int]
    pin_id: int
    def __init__(self, pin_id: _Optional[int] = ...) -> None: ...

class WatchPinReply(_message.Message):
    __slots__ = ("cause",)
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    cause: str
    def __init__(self, cause: _Optional[str] = ...) -> None: ...

class PinMemoryRequest(_message.Message):
    __slots__ = ("pin_id", "pieces", "old", "reader", "copied_bytes", "end")
    PIN_ID_FIELD_NUMBER: _ClassVar[int]
    PIECES_FIELD_NUMBER: _ClassVar[int]
    OLD_FIELD_NUMBER: _ClassVar[int]
    READER_FIELD_NUMBER: _ClassVar[int]
    COPIED_BYTES_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    pin_id: int
    pieces: _containers.RepeatedScalarFieldContainer[int]
    old: bool
    reader: str
    copied_bytes: int
    end: bool
    def __init__(self, pin_id: _Optional[int] = ..., pieces: _Optional[_Iterable[int]] = ..., old: bool = ..., reader: _Optional[str] = ..., copied_bytes: _Optional[int] = ..., end: bool = ...) -> None: ...

class PinMemoryReply(_message.Message):
    __slots__ = ("state", "metadata", "addresses", "devices")
    STATE_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    state: State
    metadata: _containers.RepeatedScalarFieldContainer[bytes]
    addresses: _containers.RepeatedScalarFieldContainer[int]
    devices: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, state: _Optional[_Union[State, _Mapping]] = ..., metadata: _Optional[_Iterable[bytes]] = ..., addresses: _Optional[_Iterable[int]] = ..., devices: _Optional[_Iterable[int]] = ...) -> None: ...

class MetricsRequest(_message.Message):
    __slots__ = ("reader", "copied_bytes", "report", "with_reports")
    READER_FIELD_NUMBER: _ClassVar[int]
    COPIED_BYTES_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    WITH_REPORTS_FIELD_NUMBER: _ClassVar[int]
    reader: str
    copied_bytes: int
    report: ReaderReport
    with_reports: bool
    def __init__(self, reader: _Optional[str] = ..., copied_bytes: _Optional[int] = ..., report: _Optional[_Union[ReaderReport, _Mapping]] = ..., with_reports: bool = ...) -> None: ...

class Metrics(_message.Message):
    __slots__ = ("numbers", "readers", "pinned_by", "snapshotting", "reports")
    class NumbersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class ReadersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    NUMBERS_FIELD_NUMBER: _ClassVar[int]
    READERS_FIELD_NUMBER: _ClassVar[int]
    PINNED_BY_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOTTING_FIELD_NUMBER: _ClassVar[int]
    REPORTS_FIELD_NUMBER: _ClassVar[int]
    numbers: _containers.ScalarMap[str, float]
    readers: _containers.ScalarMap[str, int]
    pinned_by: _containers.RepeatedScalarFieldContainer[str]
    snapshotting: bool
    reports: _containers.RepeatedCompositeFieldContainer[ReaderReport]
    def __init__(self, numbers: _Optional[_Mapping[str, float]] = ..., readers: _Optional[_Mapping[str, int]] = ..., pinned_by: _Optional[_Iterable[str]] = ..., snapshotting: bool = ..., reports: _Optional[_Iterable[_Union[ReaderReport, _Mapping]]] = ...) -> None: ...

class ReaderReport(_message.Message):
    __slots__ = ("id", "name", "closed", "age", "version", "run_id", "tensor", "phase", "total", "recent", "routes", "detour", "detour_fix", "computing_in", "error", "relay", "sources")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    CLOSED_FIELD_NUMBER: _ClassVar[int]
    AGE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    RECENT_FIELD_NUMBER: _ClassVar[int]
    ROUTES_FIELD_NUMBER: _ClassVar[int]
    DETOUR_FIELD_NUMBER: _ClassVar[int]
    DETOUR_FIX_FIELD_NUMBER: _ClassVar[int]
    COMPUTING_IN_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    RELAY_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    id: int
    name: str
    closed: bool
    age: float
    version: int
    run_id: str
    tensor: str
    phase: str
    total: ReaderWork
    recent: ReaderWork
    routes: _containers.RepeatedScalarFieldContainer[str]
    detour: str
    detour_fix: str
    computing_in: str
    error: str
    relay: Relay
    sources: _containers.RepeatedCompositeFieldContainer[RelaySource]
    def __init__(self, id: _Optional[int] = ..., name: _Optional[str] = ..., closed: bool = ..., age: _Optional[float] = ..., version: _Optional[int] = ..., run_id: _Optional[str] = ..., tensor: _Optional[str] = ..., phase: _Optional[str] = ..., total: _Optional[_Union[ReaderWork, _Mapping]] = ..., recent: _Optional[_Union[ReaderWork, _Mapping]] = ..., routes: _Optional[_Iterable[str]] = ..., detour: _Optional[str] = ..., detour_fix: _Optional[str] = ..., computing_in: _Optional[str] = ..., error: _Optional[str] = ..., relay: _Optional[_Union[Relay, _Mapping]] = ..., sources: _Optional[_Iterable[_Union[RelaySource, _Mapping]]] = ...) -> None: ...

class ReaderWork(_message.Message):
    __slots__ = ("reads", "failures", "retries", "moved_bytes", "bytes_by_route", "seconds")
    class BytesByRouteEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class SecondsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    READS_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    RETRIES_FIELD_NUMBER: _ClassVar[int]
    MOVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    BYTES_BY_ROUTE_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    reads: int
    failures: int
    retries: int
    moved_bytes: int
    bytes_by_route: _containers.ScalarMap[str, int]
    seconds: _containers.ScalarMap[str, float]
    def __init__(self, reads: _Optional[int] = ..., failures: _Optional[int] = ..., retries: _Optional[int] = ..., moved_bytes: _Optional[int] = ..., bytes_by_route: _Optional[_Mapping[str, int]] = ..., seconds: _Optional[_Mapping[str, float]] = ...) -> None: ...

class RelaySource(_message.Message):
    __slots__ = ("address", "problem")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    address: str
    problem: str
    def __init__(self, address: _Optional[str] = ..., problem: _Optional[str] = ...) -> None: ...

class Relay(_message.Message):
    __slots__ = ("address", "incarnation", "host", "buffer_id", "encrypted")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    BUFFER_ID_FIELD_NUMBER: _ClassVar[int]
    ENCRYPTED_FIELD_NUMBER: _ClassVar[int]
    address: str
    incarnation: int
    host: str
    buffer_id: int
    encrypted: bool
    def __init__(self, address: _Optional[str] = ..., incarnation: _Optional[int] = ..., host: _Optional[str] = ..., buffer_id: _Optional[int] = ..., encrypted: bool = ...) -> None: ...

class RelayRequest(_message.Message):
    __slots__ = ("key", "pieces", "old", "reader", "failed", "version")
    KEY_FIELD_NUMBER: _ClassVar[int]
    PIECES_FIELD_NUMBER: _ClassVar[int]
    OLD_FIELD_NUMBER: _ClassVar[int]
    READER_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    key: bytes
    pieces: _containers.RepeatedScalarFieldContainer[int]
    old: bool
    reader: Relay
    failed: int
    version: int
    def __init__(self, key: _Optional[bytes] = ..., pieces: _Optional[_Iterable[int]] = ..., old: bool = ..., reader: _Optional[_Union[Relay, _Mapping]] = ..., failed: _Optional[int] = ..., version: _Optional[int] = ...) -> None: ...

class RelayReply(_message.Message):
    __slots__ = ("state", "source")
    STATE_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    state: State
    source: Relay
    def __init__(self, state: _Optional[_Union[State, _Mapping]] = ..., source: _Optional[_Union[Relay, _Mapping]] = ...) -> None: ...

class FollowRequest(_message.Message):
    __slots__ = ("follower_id", "reader", "wait_seconds", "knows_end", "leave")
    FOLLOWER_ID_FIELD_NUMBER: _ClassVar[int]
    READER_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    KNOWS_END_FIELD_NUMBER: _ClassVar[int]
    LEAVE_FIELD_NUMBER: _ClassVar[int]
    follower_id: int
    reader: str
    wait_seconds: float
    knows_end: bool
    leave: bool
    def __init__(self, follower_id: _Optional[int] = ..., reader: _Optional[str] = ..., wait_seconds: _Optional[float] = ..., knows_end: bool = ..., leave: bool = ...) -> None: ...

class FollowReply(_message.Message):
    __slots__ = ("finished", "state")
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    finished: bool
    state: State
    def __init__(self, finished: bool = ..., state: _Optional[_Union[State, _Mapping]] = ...) -> None: ...

class LeaveRequest(_message.Message):
    __slots__ = ("rank",)
    RANK_FIELD_NUMBER: _ClassVar[int]
    rank: int
    def __init__(self, rank: _Optional[int] = ...) -> None: ...

class LeaveReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
