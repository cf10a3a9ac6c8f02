"""Encrypted ports, with the user's own certificates and with those that follow from the token."""

import socket
import ssl
from contextlib import suppress
from functools import partial

import msgpack
import pytest
import torch
import trustme

import spaces
from benchmarks.certificates import certify
from spaces import TLS, PeerUnavailableError, Spaces
from spaces.reader import client_of_reader
from spaces.space import rank_of
from spaces_core.host import libc
from spaces_core.limits import PROTOCOL
from spaces_core.net import sockets
from spaces_core.net.credentials import Credentials
from spaces_core.net.own_certificates import new_context
from spaces_core.net.token_certificates import certificates_for
from spaces_protos import stream_frames
from spaces_server.services.auth import Authenticator
from tests.data import arange
from tests.events import after_each_step, eventually
from tests.memory import refuse_kernel_copies

SIZE = 5_000_000


@pytest.fixture
def tls(request, tmp_path):
    return getattr(request, "param", "own") == "token" or certify(tmp_path / "ours", trustme.CA())


either_kind = pytest.mark.parametrize("tls", ["own", "token"], indirect=True)


def holder_and_reader(lab, tls, routes=("stream",), **options):
    (holder,) = lab.job(1, tls=tls, token="t")
    holder.run(lambda me: me.space.register("x", arange(SIZE)))
    address = holder.run(lambda me: me.space.address)
    reader = lab.keep(spaces.connect(address, "t", tls, routes, **options))
    reader.names()
    return holder, reader


def stream_address(reader):
    return "127.0.0.1", client_of_reader(reader).directory.peers[0].access.stream_port


def greet(lab, reader, credentials, *requests):
    """Send a hello and the requests to the stream port, and give the socket."""
    sock = credentials.protect(
        socket.create_connection(stream_address(reader), 20), 20, "127.0.0.1"
    )
    lab.keep(sock).start(20)
    for body in {"protocol": PROTOCOL, "token": "t"}, *requests:
        frame = stream_frames.frame(msgpack.packb(body))
        assert sock.send(libc.vectors_of(frame)) == len(frame)
    return sock


@pytest.mark.parametrize("mutual", [False, True])
def test_with_tls_every_port_is_encrypted(lab, tmp_path, mutual):
    tls = certify(tmp_path / "ours", trustme.CA(), mutual)
    other = certify(tmp_path / "theirs", trustme.CA())
    space, (holder,) = lab.space(2, tls=tls, routes=["stream", "grpc"])
    holder.run(lambda me: me.space.register("x", arange(3)))
    assert space.pull({"x": torch.empty(3)}).bytes_by_route == {"stream": 12}
    for route in ("stream", "grpc"):
        ours = tls if mutual else TLS(ca=tls.ca)
        reader = lab.keep(spaces.connect(space.address, tls=ours, routes=[route]))
        assert torch.equal(reader.get_tensor("x").local_copy(), arange(3))
    strangers = [TLS(ca=tls.ca), TLS(other.cert, other.key, tls.ca)] if mutual else []
    for wrong in [TLS(ca=other.ca), *strangers]:
        with pytest.raises(PeerUnavailableError, match="accept any TLS certificates"):
            spaces.connect(space.address, tls=wrong, timeout=0.3)


def test_the_stream_port_answers_neither_plain_text_nor_a_stranger(lab, tmp_path):
    tls = certify(tmp_path / "ours", trustme.CA(), mutual=True)
    other = certify(tmp_path / "theirs", trustme.CA())
    _, reader = holder_and_reader(lab, tls)

    def answer(given):
        with suppress(OSError):
            return greet(lab, reader, Credentials("t", given)).receive_any(4)

    assert answer(tls) == stream_frames.MAGIC
    for wrong in False, True, TLS(ca=tls.ca), TLS(other.cert, other.key, tls.ca):
        assert answer(wrong) != stream_frames.MAGIC


def test_the_stream_port_demands_a_certificate_from_the_same_token(lab, monkeypatch, tmp_path):
    _, reader = holder_and_reader(lab, True)
    assert greet(lab, reader, Credentials("t", True)).receive_any(4) == stream_frames.MAGIC
    # These callers trust the port, so only the port can refuse them.
    anonymous = new_context(server=False)
    stranger = new_context(server=False)
    (tmp_path / "stranger").write_bytes(b"".join(certificates_for("stranger")[1:]))
    stranger.load_cert_chain(tmp_path / "stranger")
    for context in anonymous, stranger:
        context.load_verify_locations(cadata=certificates_for("t").ca.decode())
        monkeypatch.setattr(Credentials, "context", lambda *_, given=context, **__: given)
        with pytest.raises((ssl.SSLError, ConnectionError)) as caught:
            greet(lab, reader, Credentials("t", True))
        assert not isinstance(caught.value, ssl.SSLCertVerificationError)


def test_a_reader_checks_the_stream_ports_certificate_too(lab, tls, tmp_path):
    holder, reader = holder_and_reader(lab, tls, ["stream", "grpc"])
    other = certify(tmp_path / "theirs", trustme.CA())

    def swap(me):
        rank_of(me.space).server._stream._auth = Authenticator(
            "", 1, lambda: Credentials("t", other)
        )

    holder.run(swap)
    assert list(reader.pull({"x": torch.empty(SIZE)}).bytes_by_route) == ["grpc"]
    client = client_of_reader(reader)
    assert "certificate was refused" in client.router.why_closed(client.directory.peers[0])


@pytest.mark.parametrize("publish", ["register_state_dict", "snapshot"])
@pytest.mark.parametrize("by_kernel", [True, False])
@either_kind
def test_any_layout_arrives_exactly(lab, tls, by_kernel, publish):
    holder, reader = holder_and_reader(lab, tls)
    if not by_kernel:
        holder.run(refuse_kernel_copies)
    grid = arange(SIZE).view(5000, 1000)
    holder.run(
        lambda me: getattr(me.space, publish)({"grid": arange(SIZE).view(5000, 1000)}) and None
    )
    for key in ..., (slice(None), slice(100, 400)), (slice(1, None, 3), slice(None, None, 7)):
        assert torch.equal(reader.get_tensor("grid")[key].local_copy(), grid[key])
    wide = torch.zeros(5000, 1100)
    reader.pull({"grid": wide[:, 50:1050]})
    assert torch.equal(wide[:, 50:1050], grid) and wide[:, :50].sum() == wide[:, 1050:].sum() == 0
    reader.pull(narrow := {"grid": torch.empty(5000, 1000).bfloat16()}, cast=True)
    assert torch.equal(narrow["grid"], grid.bfloat16())


@either_kind
def test_memory_that_is_freed_under_a_read_does_not_crash_the_holder(lab, tls):
    holder, reader = holder_and_reader(lab, tls, timeout=5)
    holder.run(
        lambda me: setattr(me, "big", torch.ones(40 << 20)) or me.space.register("b", me.big)
    )
    once = [lambda me: me.big.untyped_storage().resize_(0) is None]

    def free(_):
        with suppress(IndexError):
            holder.run(once.pop())

    with after_each_step(free), pytest.raises(spaces.LayoutError, match="'b'"):
        reader.get_tensor("b").local_copy()
    assert torch.equal(reader.get_tensor("x").local_copy(), arange(SIZE))


@either_kind
def test_a_frozen_holder_gives_an_error_and_then_works_again(lab, tls):
    holder, reader = holder_and_reader(lab, tls)
    target = {"x": torch.empty(SIZE)}
    reader.pull(target)
    holder.freeze()
    with pytest.raises(PeerUnavailableError):
        reader.pull(target, timeout=1)
    holder.thaw()
    target["x"].zero_()
    reader.pull(target)
    assert torch.equal(target["x"], arange(SIZE))


@either_kind
def test_a_reader_that_takes_nothing_is_dropped(lab, tls):
    holder, reader = holder_and_reader(lab, tls)
    holder.run(lambda me: setattr(sockets, "STALLED_SECONDS", 1.0))
    sock = greet(lab, reader, Credentials("t", tls), {"regions": [[1, [0], [1], [SIZE]]]})

    def connections(me):
        return len(rank_of(me.space).server._stream._connections)

    assert eventually(lambda: holder.run(connections) == 1)
    assert eventually(lambda: holder.run(connections) == 0)
    received = 0
    with pytest.raises(ConnectionError):
        while received < 4 * SIZE:
            received += len(sock.receive_any(1 << 20))


def test_files_as_windows_saves_them_work(lab, tls):
    for path in tls.cert, tls.key, tls.ca:
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    _, reader = holder_and_reader(lab, tls)
    assert torch.equal(reader.get_tensor("x")[:9].local_copy(), arange(9))


def test_the_issuing_intermediate_will_do_as_the_authority(lab, tmp_path):
    _, reader = holder_and_reader(lab, certify(tmp_path / "tls", trustme.CA().create_child_ca()))
    assert torch.equal(reader.get_tensor("x")[:9].local_copy(), arange(9))


def test_a_bad_file_is_named_at_once(tls, tmp_path):
    other, binary = certify(tmp_path / "theirs", trustme.CA()), tmp_path / "ca.der"
    binary.write_bytes(ssl.PEM_cert_to_DER_cert(tls.ca.read_text()))
    for wrong, cause in (
        (TLS(tls.key, tls.cert), "not a certificate and its key"),
        (TLS(tls.cert, other.key), "theirs/key are not .* its key .KEY_VALUES_MISMATCH"),
        (TLS(tls.cert, tls.key, binary), "ca.der is not an authority's"),
    ):
        for start in Spaces, partial(spaces.connect, "127.0.0.1:9", timeout=600):
            with pytest.raises(spaces.SettingError, match=cause):
                start(tls=wrong)


def test_a_file_without_end_is_refused():
    with pytest.raises(spaces.LimitError, match="/dev/zero"):
        spaces.connect("127.0.0.1:9", tls=TLS(ca="/dev/zero"))


def test_incomplete_tls_settings_are_refused(tmp_path):
    with pytest.raises(ValueError, match="together"):
        TLS(cert="a")
    with pytest.raises(ValueError, match="Mutual TLS needs"):
        TLS("a", "b", mutual=True)
    with pytest.raises(ValueError, match="needs cert and key"):
        Spaces(tls=TLS())
    with pytest.raises(spaces.SpacesError, match="missing.pem"):
        Spaces(tls=TLS(tmp_path / "missing.pem", tmp_path / "missing.pem"))
