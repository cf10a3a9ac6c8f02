"""Whatever arrives on either port, the holder lives on and serves only bytes inside a piece."""

import socket
import struct
from contextlib import suppress

import grpc
import msgpack
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import spaces
from benchmarks.harness import resident_mib
from spaces_core import errors, limits
from spaces_protos import spaces_pb2 as pb
from spaces_protos import stream_frames
from tests.client.routes import WITH_NIXL
from tests.ports import SERVICE, RawClient, receive, send, status

FENCE = 255
_NO_SUCH_MEMORY = "PieceGoneError" if WITH_NIXL else "PeerUnavailableError"


def pieces():
    """Small values, in memory that is otherwise all FENCE."""
    frame = torch.full((12, 600), FENCE, dtype=torch.uint8)
    made = {"rows": frame[1:4, 10:500], "columns": frame[5:9, 10:30:3].T, "scalar": frame[10, 5]}
    for tensor in made.values():
        tensor.copy_((torch.arange(tensor.numel()) % 250).view(tensor.shape))
    return made | {"empty": frame[11:11]}


@pytest.fixture(scope="module")
def client(module_lab):
    (holder,) = module_lab.job(1)
    holder.run(lambda me: [me.space.register(*item) for item in pieces().items()])
    client = module_lab.keep(RawClient(*holder.run(lambda me: (me.space.address, me.space.token))))
    listed = client.call("ListPieces", pb.ListPiecesRequest()).pieces
    client.tensors = {piece.id: pieces()[piece.name] for piece in listed}
    yield client
    with spaces.connect(client.address, routes=["stream"]) as reader:
        assert torch.equal(reader.get_tensor("rows").local_copy(), pieces()["rows"])


def expected_bytes(client, regions):
    """What the protocol says that the regions are, or None if it says that they are refused."""
    data = b""
    for piece, start, step, length in regions:
        tensor = client.tensors.get(piece)
        if tensor is None or not tensor.ndim == len(start) == len(step) == len(length):
            return None
        for at, by, count, size in zip(start, step, length, tensor.shape):
            if at < 0 or by < 1 or count < 1 or at + (count - 1) * by >= size:
                return None
        order = sorted(range(tensor.ndim), key=lambda dim: -tensor.stride(dim))
        key = tuple(
            slice(a, a + (n - 1) * s + 1, s if n > 1 else 1) for a, s, n in zip(start, step, length)
        )
        data += tensor[key].permute(order).contiguous().numpy().tobytes()
    assert FENCE not in data
    return data


def regions(signed):
    edges = [0, 489, 490, 491, 2**31, 2**63 - 1, 2**64 - 1] + [-1, -(2**63)] * signed
    number = st.one_of(*[st.integers(1, 2)] * 6, st.integers(0, 8), st.sampled_from(edges))
    numbers = st.one_of(*[st.tuples(number, number)] * 5, st.lists(number, max_size=3).map(tuple))
    region = st.tuples(st.sampled_from([1, 1, 1, 2, 2, 2, 4, 3, 0, 99]), numbers, numbers, numbers)
    return st.lists(region | st.just((3, (), (), ())), max_size=2)


@pytest.mark.slow
@settings(max_examples=300)
@given(regions(signed=True))
def test_stream_regions(client, wanted):
    sock, error = client.stream()
    with sock:
        assert error is None
        send(sock, {"regions": wanted})
        expected, error = expected_bytes(client, wanted), status(sock)
        assert (error is None) == (expected is not None)
        if expected is not None:
            assert receive(sock, len(expected)) == expected
            assert status(sock) is None


@pytest.mark.slow
@settings(max_examples=300)
@given(regions(signed=False))
def test_grpc_regions(client, wanted):
    messages = [pb.Region(piece=p, start=a, step=s, length=n) for p, a, s, n in wanted]
    replies = client.call("Read", pb.ReadRequest(regions=messages))
    if (expected := expected_bytes(client, wanted)) is None:
        with pytest.raises(grpc.RpcError) as caught:
            next(replies)
        assert caught.value.code() in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.ABORTED)
    else:
        *data, last = replies
        assert b"".join(reply.data for reply in data) == expected and last.HasField("state")


@pytest.mark.parametrize("more", [(1, 1), (2, 1, 2), (2, 3), (4,), (99,)])
def test_a_region_is_checked_and_sent_for_each_of_its_further_pieces(client, more):
    start, step, length = numbers = (1, 0), (1, 2), (2, 2)
    expected = expected_bytes(client, [(piece, *numbers) for piece in (1, *more)])
    sock, _ = client.stream()
    with sock:
        send(sock, {"regions": [(1, *numbers, more)]})
        assert (status(sock) is None) == (expected is not None)
        if expected is not None:
            assert receive(sock, len(expected)) == expected
    region = pb.Region(piece=1, start=start, step=step, length=length, more=more)
    replies = client.call("Read", pb.ReadRequest(regions=[region]))
    if expected is None:
        with pytest.raises(grpc.RpcError):
            next(replies)
    else:
        assert b"".join(reply.data for reply in replies) == expected


def test_further_pieces_count_as_regions(client):
    more = [3] * (limits.MAX_REGIONS // 2)
    with pytest.raises(grpc.RpcError, match="the limit is 65,536"):
        next(client.call("Read", pb.ReadRequest(regions=[pb.Region(piece=3, more=more)] * 2)))
    sock, _ = client.stream()
    with sock:
        send(sock, {"regions": [(3, (), (), (), more)] * 2})
        assert "the limit is 65,536" in status(sock)


values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-3, 5)
    | st.floats()
    | st.text(max_size=3)
    | st.binary(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.dictionaries(
            st.sampled_from(["protocol", "token", "incarnation", "regions", "base"]), inner
        )
    ),
)
frames = (values.map(msgpack.packb) | st.binary(max_size=40)).map(stream_frames.frame) | st.binary(
    max_size=40
)


@settings(max_examples=200)
@given(st.booleans(), st.lists(frames, max_size=3))
def test_stream_garbage_gets_only_statuses(client, greeted, sent):
    sock = client.stream()[0] if greeted else client.dial_stream()
    with suppress(OSError):  # the holder may already have hung up
        sock.sendall(b"".join(sent))
        sock.shutdown(socket.SHUT_WR)
    with sock, suppress(ConnectionError):
        while True:
            error = status(sock)
            assert greeted or error is not None
            assert error is None or issubclass(
                getattr(errors, error.split(":")[0]), spaces.SpacesError
            )


@pytest.mark.slow
@settings(max_examples=300)
@given(st.sampled_from(sorted(set(SERVICE.methods_by_name) - {"Leave"})), st.data())
def test_grpc_garbage_gets_an_answer_or_a_refusal(client, method, data):
    """Leave is left out, because a valid one is answered only when the rank closes."""
    field = st.builds(
        lambda number, kind, body: (
            bytes([number << 3 | kind]) + bytes([len(body)]) * (kind == 2) + body
        ),
        st.integers(1, 4),
        st.sampled_from([0, 1, 2]),
        st.binary(max_size=10) | st.just(b"rows") | st.floats().map(struct.Struct("<d").pack),
    )
    request = data.draw(st.binary(max_size=30) | st.lists(field, max_size=4).map(b"".join))
    call = client.channel.unary_stream(f"/tensor_spaces.v1.Space/{method}")
    try:
        replies = list(call(request, metadata=client.metadata, timeout=10))
        assert method != "Read" or all(
            FENCE not in pb.ReadReply.FromString(r).data for r in replies
        )
    except grpc.RpcError as error:
        if method == "Follow" and error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
            assert pb.FollowRequest.FromString(request).wait_seconds > 5
        else:
            assert "spaces-error" in dict(error.trailing_metadata()), error


def test_requests_past_the_limits_are_refused(client):
    count = limits.MAX_REGIONS + 1
    with pytest.raises(grpc.RpcError, match="the limit is 65,536"):
        next(client.call("Read", pb.ReadRequest(regions=[pb.Region(piece=3)] * count)))
    with pytest.raises(grpc.RpcError, match="the limit is 4096"):
        client.call("GetLocality", pb.LocalityRequest(name="x" * 4097))
    with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
        client.call("GetLocality", pb.LocalityRequest(name="x" * limits.MAX_REQUEST_BYTES))
    sock, _ = client.stream()
    send(sock, {"regions": [(3, (), (), ())] * count})
    assert "limit of 65536" in status(sock)
    sock.sendall(stream_frames.FRAME.pack(stream_frames.MAGIC, limits.MAX_REQUEST_BYTES + 1))
    assert status(sock).startswith("LimitError")


def _relay(**fields):
    return pb.RelayRequest(**{"reader": pb.Relay(address="127.0.0.1:9", buffer_id=1)} | fields)


# For each RPC, requests that parse but make no sense, each with the error that it gets. None says
# that the request has a harmless answer.
NONSENSE = {
    "Describe": [],
    "ListPieces": [(pb.ListPiecesRequest(prefix="\0" * 5000), None)],
    "GetManifest": [
        (pb.ManifestRequest(known=pb.State(manifest_version=2**64 - 1)), None),
        (pb.ManifestRequest(wait_seconds=float("nan")), None),
        (pb.ManifestRequest(old_version=2**64 - 1), None),
    ],
    "GetLocality": [
        (pb.LocalityRequest(), "TensorNotFoundError"),
        (pb.LocalityRequest(name="rows", slices=[pb.Slice()] * 3), "IndexingError"),
    ],
    "Read": [
        (pb.ReadRequest(regions=[pb.Region(piece=99)]), "PieceGoneError"),
        (pb.ReadRequest(regions=[pb.Region(piece=1, start=[0])]), "LayoutError"),
        (pb.ReadRequest(regions=[pb.Region(piece=3)], dtype="nothing"), "DtypeError"),
        (
            pb.ReadRequest(regions=[pb.Region(piece=3)], dtype="nothing", checksums=True),
            "DtypeError",
        ),
    ],
    "Pin": [
        *((pb.PinRequest(ttl=ttl), "LimitError") for ttl in (-1, 61, float("nan"))),
        (pb.PinRequest(pin_id=7, ttl=0), None),
        (pb.PinRequest(pin_id=7, ttl=1, renew=True, live=True), None),
        (pb.PinRequest(ttl=1, version=2**64 - 1, snapshot="none", layout_ids=[2**64 - 1]), None),
    ],
    "WatchPin": [(pb.WatchPinRequest(pin_id=2**64 - 1), None)],
    "PinMemory": [
        (pb.PinMemoryRequest(pieces=[99]), _NO_SUCH_MEMORY),
        (pb.PinMemoryRequest(), _NO_SUCH_MEMORY),
    ],
    "GetMetrics": [(pb.MetricsRequest(reader="\n" * 5000, copied_bytes=2**64 - 1), None)] * 2,
    "FindRelay": [
        (pb.RelayRequest(), "SettingError"),
        (_relay(key=b"k" * 5000), "LimitError"),
        (_relay(pieces=[99]), "PieceGoneError"),
        (_relay(pieces=[1], version=2**64 - 1), "RacedError"),
    ],
    "Follow": [
        (pb.FollowRequest(wait_seconds=float("nan"), reader="\n" * 5000), None),
        (pb.FollowRequest(follower_id=2**64 - 1, leave=True), None),
    ],
    "Leave": [(pb.LeaveRequest(rank=1), "ProtocolError")],
}


def _error_of(client, method, request):
    call = client.channel.unary_stream(f"/{SERVICE.full_name}/{method}")
    try:
        list(call(request, metadata=client.metadata, timeout=30))
    except grpc.RpcError as error:
        return dict(error.trailing_metadata()).get("spaces-error", error)
    return None


@pytest.mark.parametrize("method", list(SERVICE.methods_by_name))
def test_every_rpc_survives_malformed_requests(client, method):
    assert method in NONSENSE, f"Add malformed requests for {method} to NONSENSE."
    assert _error_of(client, method, b"\xff\xff\xff") == "ProtocolError"
    for request, error in NONSENSE[method]:
        assert _error_of(client, method, request.SerializeToString()) == error, request
    assert _error_of(client, "GetMetrics", b"") is None


def test_a_stream_request_must_be_a_map(client):
    sock, _ = client.stream()
    for request in [(3, (), (), ())], {}, {"regions": [], "base": "1"}:
        send(sock, request)
        assert status(sock).startswith("ProtocolError")


def test_a_plain_client_lists_tensors_and_reads_a_range(client):
    (piece,) = client.call("ListPieces", pb.ListPiecesRequest(prefix="ro")).pieces
    assert (piece.name, piece.geometry.shape, piece.geometry.dtype) == ("rows", [3, 490], "uint8")
    region = pb.Region(piece=piece.id, start=[1, 5], step=[1, 1], length=[2, 3])
    data, _ = client.call("Read", pb.ReadRequest(regions=[region]))
    assert list(data.data) == pieces()["rows"][1:, 5:8].flatten().tolist()


@pytest.mark.parametrize("other", [1, 3])
def test_a_caller_of_another_protocol_is_told_so_on_both_ports(client, other):
    message = f"protocol {other} and the other protocol 2"
    assert message in client.stream(protocol=other)[1]
    metadata = [*client.metadata, ("spaces-protocol", str(other))]
    with pytest.raises(grpc.RpcError, match=message):
        client.method("Describe")(pb.DescribeRequest(), metadata=metadata)


def test_stalled_readers_cost_little_and_block_nobody(lab):
    (holder,) = lab.job(1)
    holder.run(lambda me: me.space.register("x", torch.ones(1 << 27)))
    client = lab.keep(RawClient(*holder.run(lambda me: (me.space.address, me.space.token))))
    before, stalled = holder.run(lambda me: resident_mib("VmRSS")), []
    for step in (1, 1, 2, 2):
        region = (1, (0,), (step,), (1 << 26,))
        sock, _ = client.stream()
        send(sock, {"regions": [region]})
        assert status(sock) is None
        request = pb.ReadRequest(
            regions=[pb.Region(**dict(zip(("piece", "start", "step", "length"), region)))]
        )
        stalled.append(client.call("Read", request, timeout=100))
        next(stalled[-1])
    for route in ("stream", "grpc"):
        reader = lab.keep(spaces.connect(client.address, routes=[route]))
        assert reader.get_tensor("x")[: 1 << 22].local_copy().all()
    assert holder.run(lambda me: (me.space.update()(lambda: None)(), me.space.version)[1]) == 1
    assert holder.run(lambda me: resident_mib("VmRSS")) - before < 100
