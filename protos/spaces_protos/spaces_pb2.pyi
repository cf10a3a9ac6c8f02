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
    __slots__ = ("rank", "address", "incarnation", "host")
    RANK_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    rank: int
    address: str
    incarnation: int
    host: str
    def __init__(self, rank: _Optional[int] = ..., address: _Optional[str] = ..., incarnation: _Optional[int] = ..., host: _Optional[str] = ...) -> None: ...

class State(_message.Message):
    __slots__ = ("stamp", "epoch", "revision")
    STAMP_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    stamp: int
    epoch: int
    revision: int
    def __init__(self, stamp: _Optional[int] = ..., epoch: _Optional[int] = ..., revision: _Optional[int] = ...) -> None: ...

class ManifestRequest(_message.Message):
    __slots__ = ("known", "wait_seconds", "columns", "without_guards", "old_version")
    KNOWN_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    WITHOUT_GUARDS_FIELD_NUMBER: _ClassVar[int]
    OLD_VERSION_FIELD_NUMBER: _ClassVar[int]
    known: State
    wait_seconds: float
    columns: bool
    without_guards: bool
    old_version: int
    def __init__(self, known: _Optional[_Union[State, _Mapping]] = ..., wait_seconds: _Optional[float] = ..., columns: bool = ..., without_guards: bool = ..., old_version: _Optional[int] = ...) -> None: ...

class Manifest(_message.Message):
    __slots__ = ("state", "complete", "pieces", "removed", "access", "numbering", "columns", "old_snapshots")
    STATE_FIELD_NUMBER: _ClassVar[int]
    COMPLETE_FIELD_NUMBER: _ClassVar[int]
    PIECES_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    ACCESS_FIELD_NUMBER: _ClassVar[int]
    NUMBERING_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    OLD_SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    state: State
    complete: bool
    pieces: _containers.RepeatedCompositeFieldContainer[Piece]
    removed: _containers.RepeatedScalarFieldContainer[int]
    access: Access
    numbering: Numbering
    columns: Columns
    old_snapshots: _containers.RepeatedCompositeFieldContainer[OldSnapshot]
    def __init__(self, state: _Optional[_Union[State, _Mapping]] = ..., complete: bool = ..., pieces: _Optional[_Iterable[_Union[Piece, _Mapping]]] = ..., removed: _Optional[_Iterable[int]] = ..., access: _Optional[_Union[Access, _Mapping]] = ..., numbering: _Optional[_Union[Numbering, _Mapping]] = ..., columns: _Optional[_Union[Columns, _Mapping]] = ..., old_snapshots: _Optional[_Iterable[_Union[OldSnapshot, _Mapping]]] = ...) -> None: ...

class OldSnapshot(_message.Message):
    __slots__ = ("version", "first_id", "last_id", "held")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    FIRST_ID_FIELD_NUMBER: _ClassVar[int]
    LAST_ID_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    version: int
    first_id: int
    last_id: int
    held: bool
    def __init__(self, version: _Optional[int] = ..., first_id: _Optional[int] = ..., last_id: _Optional[int] = ..., held: bool = ...) -> None: ...

class Columns(_message.Message):
    __slots__ = ("numbers", "guards", "described", "geometries")
    NUMBERS_FIELD_NUMBER: _ClassVar[int]
    GUARDS_FIELD_NUMBER: _ClassVar[int]
    DESCRIBED_FIELD_NUMBER: _ClassVar[int]
    GEOMETRIES_FIELD_NUMBER: _ClassVar[int]
    numbers: bytes
    guards: bytes
    described: bytes
    geometries: _containers.RepeatedCompositeFieldContainer[Geometry]
    def __init__(self, numbers: _Optional[bytes] = ..., guards: _Optional[bytes] = ..., described: _Optional[bytes] = ..., geometries: _Optional[_Iterable[_Union[Geometry, _Mapping]]] = ...) -> None: ...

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

class Numbering(_message.Message):
    __slots__ = ("failures", "extra_versions", "counted_at", "paces_since", "paces")
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    EXTRA_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    COUNTED_AT_FIELD_NUMBER: _ClassVar[int]
    PACES_SINCE_FIELD_NUMBER: _ClassVar[int]
    PACES_FIELD_NUMBER: _ClassVar[int]
    failures: int
    extra_versions: int
    counted_at: int
    paces_since: int
    paces: _containers.RepeatedCompositeFieldContainer[Pace]
    def __init__(self, failures: _Optional[int] = ..., extra_versions: _Optional[int] = ..., counted_at: _Optional[int] = ..., paces_since: _Optional[int] = ..., paces: _Optional[_Iterable[_Union[Pace, _Mapping]]] = ...) -> None: ...

class Pace(_message.Message):
    __slots__ = ("version", "collectives", "per_version")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    COLLECTIVES_FIELD_NUMBER: _ClassVar[int]
    PER_VERSION_FIELD_NUMBER: _ClassVar[int]
    version: int
    collectives: int
    per_version: int
    def __init__(self, version: _Optional[int] = ..., collectives: _Optional[int] = ..., per_version: _Optional[int] = ...) -> None: ...

class Access(_message.Message):
    __slots__ = ("stream_port", "pid", "pid_namespace", "words", "size_word", "export_socket", "export_key", "keeps_snapshots", "casts", "tls_stream_port", "finds_relays", "nixl", "makes_deltas")
    STREAM_PORT_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    PID_NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    WORDS_FIELD_NUMBER: _ClassVar[int]
    SIZE_WORD_FIELD_NUMBER: _ClassVar[int]
    EXPORT_SOCKET_FIELD_NUMBER: _ClassVar[int]
    EXPORT_KEY_FIELD_NUMBER: _ClassVar[int]
    KEEPS_SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    CASTS_FIELD_NUMBER: _ClassVar[int]
    TLS_STREAM_PORT_FIELD_NUMBER: _ClassVar[int]
    FINDS_RELAYS_FIELD_NUMBER: _ClassVar[int]
    NIXL_FIELD_NUMBER: _ClassVar[int]
    MAKES_DELTAS_FIELD_NUMBER: _ClassVar[int]
    stream_port: int
    pid: int
    pid_namespace: str
    words: int
    size_word: int
    export_socket: str
    export_key: bytes
    keeps_snapshots: bool
    casts: bool
    tls_stream_port: int
    finds_relays: bool
    nixl: bool
    makes_deltas: bool
    def __init__(self, stream_port: _Optional[int] = ..., pid: _Optional[int] = ..., pid_namespace: _Optional[str] = ..., words: _Optional[int] = ..., size_word: _Optional[int] = ..., export_socket: _Optional[str] = ..., export_key: _Optional[bytes] = ..., keeps_snapshots: bool = ..., casts: bool = ..., tls_stream_port: _Optional[int] = ..., finds_relays: bool = ..., nixl: bool = ..., makes_deltas: bool = ...) -> None: ...

class Piece(_message.Message):
    __slots__ = ("id", "name", "shape", "dtype", "offset", "length", "strides", "conj", "neg", "frozen_version", "address", "guard", "storage_address", "storage_bytes")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    STRIDES_FIELD_NUMBER: _ClassVar[int]
    CONJ_FIELD_NUMBER: _ClassVar[int]
    NEG_FIELD_NUMBER: _ClassVar[int]
    FROZEN_VERSION_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    GUARD_FIELD_NUMBER: _ClassVar[int]
    STORAGE_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    STORAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    id: int
    name: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    dtype: str
    offset: _containers.RepeatedScalarFieldContainer[int]
    length: _containers.RepeatedScalarFieldContainer[int]
    strides: _containers.RepeatedScalarFieldContainer[int]
    conj: bool
    neg: bool
    frozen_version: int
    address: int
    guard: int
    storage_address: int
    storage_bytes: int
    def __init__(self, id: _Optional[int] = ..., name: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., dtype: _Optional[str] = ..., offset: _Optional[_Iterable[int]] = ..., length: _Optional[_Iterable[int]] = ..., strides: _Optional[_Iterable[int]] = ..., conj: bool = ..., neg: bool = ..., frozen_version: _Optional[int] = ..., address: _Optional[int] = ..., guard: _Optional[int] = ..., storage_address: _Optional[int] = ..., storage_bytes: _Optional[int] = ...) -> None: ...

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
    __slots__ = ("piece", "start", "step", "length")
    PIECE_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    piece: int
    start: _containers.RepeatedScalarFieldContainer[int]
    step: _containers.RepeatedScalarFieldContainer[int]
    length: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, piece: _Optional[int] = ..., start: _Optional[_Iterable[int]] = ..., step: _Optional[_Iterable[int]] = ..., length: _Optional[_Iterable[int]] = ...) -> None: ...

class ReadRequest(_message.Message):
    __slots__ = ("regions", "old", "dtype", "reader", "base")
    REGIONS_FIELD_NUMBER: _ClassVar[int]
    OLD_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    READER_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    regions: _containers.RepeatedCompositeFieldContainer[Region]
    old: bool
    dtype: str
    reader: str
    base: int
    def __init__(self, regions: _Optional[_Iterable[_Union[Region, _Mapping]]] = ..., old: bool = ..., dtype: _Optional[str] = ..., reader: _Optional[str] = ..., base: _Optional[int] = ...) -> None: ...

class ReadReply(_message.Message):
    __slots__ = ("data", "state")
    DATA_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    state: State
    def __init__(self, data: _Optional[bytes] = ..., state: _Optional[_Union[State, _Mapping]] = ...) -> None: ...

class PinRequest(_message.Message):
    __slots__ = ("lease", "version", "seconds", "renew", "reader", "snapshot", "snapshot_only", "old", "entries")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    RENEW_FIELD_NUMBER: _ClassVar[int]
    READER_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_ONLY_FIELD_NUMBER: _ClassVar[int]
    OLD_FIELD_NUMBER: _ClassVar[int]
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    lease: int
    version: int
    seconds: float
    renew: bool
    reader: str
    snapshot: str
    snapshot_only: bool
    old: bool
    entries: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, lease: _Optional[int] = ..., version: _Optional[int] = ..., seconds: _Optional[float] = ..., renew: bool = ..., reader: _Optional[str] = ..., snapshot: _Optional[str] = ..., snapshot_only: bool = ..., old: bool = ..., entries: _Optional[_Iterable[int]] = ...) -> None: ...

class PinReply(_message.Message):
    __slots__ = ("version", "state")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    version: int
    state: State
    def __init__(self, version: _Optional[int] = ..., state: _Optional[_Union[State, _Mapping]] = ...) -> None: ...

class UnpinRequest(_message.Message):
    __slots__ = ("lease",)
    LEASE_FIELD_NUMBER: _ClassVar[int]
    lease: int
    def __init__(self, lease: _Optional[int] = ...) -> None: ...

class UnpinReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WatchPinReply(_message.Message):
    __slots__ = ("cause",)
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    cause: str
    def __init__(self, cause: _Optional[str] = ...) -> None: ...

class MetricsRequest(_message.Message):
    __slots__ = ("reader", "copied_bytes")
    READER_FIELD_NUMBER: _ClassVar[int]
    COPIED_BYTES_FIELD_NUMBER: _ClassVar[int]
    reader: str
    copied_bytes: int
    def __init__(self, reader: _Optional[str] = ..., copied_bytes: _Optional[int] = ...) -> None: ...

class Metrics(_message.Message):
    __slots__ = ("numbers", "readers", "pinned_by", "snapshotting")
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
    numbers: _containers.ScalarMap[str, float]
    readers: _containers.ScalarMap[str, int]
    pinned_by: _containers.RepeatedScalarFieldContainer[str]
    snapshotting: bool
    def __init__(self, numbers: _Optional[_Mapping[str, float]] = ..., readers: _Optional[_Mapping[str, int]] = ..., pinned_by: _Optional[_Iterable[str]] = ..., snapshotting: bool = ...) -> None: ...

class Relay(_message.Message):
    __slots__ = ("address", "incarnation", "host", "offer")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    address: str
    incarnation: int
    host: str
    offer: int
    def __init__(self, address: _Optional[str] = ..., incarnation: _Optional[int] = ..., host: _Optional[str] = ..., offer: _Optional[int] = ...) -> None: ...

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

class LeaseRequest(_message.Message):
    __slots__ = ("lease", "pieces", "old", "reader", "copied_bytes", "end")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    PIECES_FIELD_NUMBER: _ClassVar[int]
    OLD_FIELD_NUMBER: _ClassVar[int]
    READER_FIELD_NUMBER: _ClassVar[int]
    COPIED_BYTES_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    lease: int
    pieces: _containers.RepeatedScalarFieldContainer[int]
    old: bool
    reader: str
    copied_bytes: int
    end: bool
    def __init__(self, lease: _Optional[int] = ..., pieces: _Optional[_Iterable[int]] = ..., old: bool = ..., reader: _Optional[str] = ..., copied_bytes: _Optional[int] = ..., end: bool = ...) -> None: ...

class LeaseReply(_message.Message):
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

class LeaveRequest(_message.Message):
    __slots__ = ("rank",)
    RANK_FIELD_NUMBER: _ClassVar[int]
    rank: int
    def __init__(self, rank: _Optional[int] = ...) -> None: ...

class LeaveReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
