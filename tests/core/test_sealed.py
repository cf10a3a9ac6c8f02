"""The records of an encrypted socket, and what happens to those that a network has altered."""

import random
import socket
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from spaces_core.host import libc
from spaces_core.host.iovec import Vectors
from spaces_core.net import sealed
from spaces_core.net.credentials import Credentials

OVERHEAD = sealed.LENGTH.size + sealed.TAG_BYTES


@pytest.fixture
def pair(lab):
    """A caller and a port, after their handshake."""
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        dialled = socket.create_connection(listener.getsockname())
        caller = lab.keep(Credentials("t", True).protect(dialled, 0.01, "127.0.0.1"))
        port = lab.keep(Credentials("t", True).protect(listener.accept()[0], 0.01))
        started = pool.submit(port.start, 30)
        caller.start(30)
        started.result()
    return caller, port


def move(call, vectors):
    while (done := call(vectors)) < vectors.nbytes:
        vectors = vectors.after(done)


def receive(sock, nbytes):
    move(sock.receive, libc.vectors_of(data := bytearray(nbytes)))
    return data


def intercept(sender, receiver, data):
    """The record that carries the data, taken off the wire before the receiver has seen it."""
    move(sender.send, libc.vectors_of(data))
    wire = bytearray(len(data) + OVERHEAD)
    move(lambda rest: libc.receive_some(receiver._sock.fileno(), rest), libc.vectors_of(wire))
    return wire


def cut_at_random(data, rng):
    """Calls of a few vectors each that cover the data."""
    cuts = sorted({0, len(data), *rng.sample(range(len(data)), 12)})
    base, runs = libc.address_of(data), list(pairwise(cuts))
    while runs:
        count = rng.randint(1, 4)
        taken, runs = runs[:count], runs[count:]
        yield Vectors.of([base + start for start, _ in taken], [b - a for a, b in taken])


@pytest.mark.parametrize("nbytes", [13, 70_000, 3 * sealed.MAX_RECORD_BYTES + 1])
def test_bytes_arrive_however_each_side_divides_them(pair, nbytes, monkeypatch):
    monkeypatch.setattr(sealed, "BYTES_PER_KEY", nbytes // 2)
    rng, first_key = random.Random(nbytes), pair[0]._outgoing._key
    for (sender, receiver), stable in (pair, True), (pair[::-1], False), (pair, False):
        data, out = rng.randbytes(nbytes), bytearray(nbytes)

        def send(calls, sender=sender, stable=stable):
            for vectors in calls:
                move(lambda rest: sender.send(rest, False, stable), vectors)

        with ThreadPoolExecutor(1) as pool:
            sent = pool.submit(send, list(cut_at_random(data, rng)))
            for vectors in cut_at_random(out, rng):
                move(receiver.receive, vectors)
            sent.result()
        assert out == data and receiver.buffered == 0
    assert pair[0]._outgoing._key != first_key


def test_a_record_that_trickles_in_shows_its_progress(pair):
    caller, port = pair
    wire, out, seen = intercept(port, caller, b"x" * 40), bytearray(40), []
    for byte in wire[:-1]:
        port._sock.sendall(bytes([byte]))
        assert caller.receive(libc.vectors_of(out)) == 0 and not any(out)
        seen.append(caller.buffered)
    port._sock.sendall(wire[-1:])
    assert receive(caller, 40) == b"x" * 40
    assert seen == sorted(seen) and seen[-1] > 30


@pytest.mark.parametrize("at", [0, 3, 4, 30, -1])
def test_a_changed_record_ends_the_connection_and_leaves_none_of_its_bytes(pair, at):
    caller, port = pair
    wire, out = intercept(port, caller, b"weights!" * 8), bytearray(100)
    assert b"weights" not in wire
    wire[at] ^= 1
    port._sock.sendall(wire + bytes(8))
    with pytest.raises(ConnectionAbortedError, match="changed on the way"):
        move(caller.receive, libc.vectors_of(out))
    assert not any(out)


@pytest.mark.parametrize("fault", ["repeated", "dropped", "reflected"])
def test_a_record_is_valid_only_once_and_in_its_place(pair, fault):
    caller, port = pair
    first, second = (intercept(port, caller, b"same") for _ in range(2))
    assert first != second
    if fault == "repeated":
        port._sock.sendall(first * 2)
        assert receive(caller, 4) == b"same"
    else:
        port._sock.sendall(second if fault == "dropped" else intercept(caller, port, b"same"))
    with pytest.raises(ConnectionAbortedError):
        receive(caller, 4)
