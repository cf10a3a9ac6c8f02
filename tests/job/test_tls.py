"""TLS on both of a rank's ports."""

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
from spaces_core.limits import PROTOCOL
from spaces_core.net import network, sockets
from spaces_protos import stream_frames
from tests.data import arange
from tests.events import after_each_step, eventually
from tests.memory import refuse_kernel_copies

SIZE = 5_000_000


@pytest.fixture
def tls(tmp_path):
    return certify(tmp_path / "ours", trustme.CA())


def holder_and_reader(lab, tls, routes=("stream",), **options):
    (holder,) = lab.job(1, tls=tls, token="t")
    holder.run(lambda me: me.space.register("x", arange(SIZE)))
    address = holder.run(lambda me: me.space.address)
    reader = lab.keep(spaces.connect(address, "t", tls, routes, **options))
    reader.names()
    return holder, reader


def stream_address(reader):
    return "127.0.0.1", client_of_reader(reader).directory.peers[0].access.stream_port


def greeting():
    return stream_frames.frame(msgpack.packb({"protocol": PROTOCOL, "token": "t"}))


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
    for wrong in [None, TLS(ca=other.ca), *strangers]:
        with pytest.raises(PeerUnavailableError, match="agree on TLS"):
            spaces.connect(space.address, tls=wrong, timeout=0.3)


def test_the_stream_port_answers_neither_plain_text_nor_a_stranger(lab, tmp_path):
    tls = certify(tmp_path / "ours", trustme.CA(), mutual=True)
    other = certify(tmp_path / "theirs", trustme.CA())
    _, reader = holder_and_reader(lab, tls)

    def answer(given):
        with socket.create_connection(stream_address(reader), 20) as sock, suppress(OSError):
            if given is not None:
                context = network.context_of(given, server=False)
                sock = lab.keep(context.wrap_socket(sock, server_hostname="127.0.0.1"))
            sock.sendall(greeting())
            return sock.recv(4)

    assert answer(tls) == stream_frames.MAGIC
    for wrong in None, TLS(ca=tls.ca), TLS(other.cert, other.key, tls.ca):
        assert answer(wrong) != stream_frames.MAGIC


def test_a_reader_checks_the_stream_ports_certificate_too(lab, tls, tmp_path):
    holder, reader = holder_and_reader(lab, tls, ["stream", "grpc"])
    other = certify(tmp_path / "theirs", trustme.CA())

    def swap(me):
        rank_of(me.space).server._stream._context = network.context_of(other, server=True)

    holder.run(swap)
    assert list(reader.pull({"x": torch.empty(SIZE)}).bytes_by_route) == ["grpc"]
    client = client_of_reader(reader)
    assert "certificate was refused" in client.router.why_closed(client.directory.peers[0])


@pytest.mark.parametrize("publish", ["register_state_dict", "snapshot"])
@pytest.mark.parametrize("by_kernel", [True, False])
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


def test_a_reader_that_takes_nothing_is_dropped(lab, tls):
    holder, reader = holder_and_reader(lab, tls)
    holder.run(lambda me: setattr(sockets, "STALLED_SECONDS", 1.0))
    context = network.context_of(tls, server=False)
    sock = socket.create_connection(stream_address(reader), 20)
    sock = lab.keep(context.wrap_socket(sock, server_hostname="127.0.0.1"))
    request = {"regions": [[1, [0], [1], [SIZE]]]}
    sock.sendall(greeting() + stream_frames.frame(msgpack.packb(request)))

    def connections(me):
        return len(rank_of(me.space).server._stream._connections)

    assert eventually(lambda: holder.run(connections) == 1)
    assert eventually(lambda: holder.run(connections) == 0)
    with pytest.raises((ConnectionError, ssl.SSLError)):
        while sock.recv(1 << 20):
            pass
        raise ConnectionError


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


def test_incomplete_tls_settings_are_refused(tmp_path):
    with pytest.raises(ValueError, match="together"):
        TLS(cert="a")
    with pytest.raises(ValueError, match="Mutual TLS needs"):
        TLS("a", "b", mutual=True)
    with pytest.raises(ValueError, match="needs cert and key"):
        Spaces(tls=TLS())
    with pytest.raises(spaces.SpacesError, match="missing.pem"):
        Spaces(tls=TLS(tmp_path / "missing.pem", tmp_path / "missing.pem"))
