"""One large tensor encrypted and through NIXL, each beside its library alone."""

from __future__ import annotations

import os
import socket
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import trustme
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from benchmarks import rivals
from benchmarks.certificates import certify
from benchmarks.harness import Contenders, Row, Table, Timings, race_reads
from benchmarks.reads import busy_turn
from spaces import TLS, Spaces, dist_run
from spaces_core.geometry.arrays import ints
from spaces_core.net.nixl_agent import HOST, Agent, Allocation
from spaces_core.net.own_certificates import context_of
from spaces_core.net.sealed import KEY_BYTES, MAX_RECORD_BYTES, TAG_BYTES

_SOCKET, _GLOO, _NIXL = "bare `ssl` socket", "gloo in clear text", "bare NIXL"
_GRPC, _IDLE = "encrypted `grpc`", "both idle"
_PARTS = "a read in clear text, and the cipher alone on both ends"


def _tensors(mib: int) -> tuple[torch.Tensor, torch.Tensor]:
    source = torch.arange(mib << 18, dtype=torch.int32)
    return source, torch.zeros_like(source)


def _from_holder(value: object) -> object:
    dist.broadcast_object_list(shared := [value], src=1)
    return shared[0]


def _bare_socket(stack: ExitStack, tls: TLS, tensor: torch.Tensor) -> Callable[[], None]:
    """Rank 1 sends the tensor, and rank 0 receives it."""
    data = tensor.numpy().data.cast("B")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = _from_holder(listener.getsockname())
        if dist.get_rank() == 1:
            sock = context_of(tls, server=True).wrap_socket(listener.accept()[0], server_side=True)
            return partial(stack.enter_context(sock).sendall, data)
    plain = socket.create_connection(address)
    sock = context_of(tls, server=False).wrap_socket(plain, server_hostname=address[0])
    stack.enter_context(sock)

    def receive() -> None:
        done = 0
        while done < len(data):
            done += sock.recv_into(data[done:])

    return receive


def _cipher_alone(tensor: torch.Tensor) -> Callable[[], None]:
    """Seal the tensor's bytes and discard them. To open them takes just as long."""
    data, cipher = tensor.numpy().data.cast("B"), AESGCM(bytes(KEY_BYTES))
    out = memoryview(bytearray(MAX_RECORD_BYTES + TAG_BYTES))

    def seal() -> None:
        for start in range(0, len(data), MAX_RECORD_BYTES):
            record = data[start : start + MAX_RECORD_BYTES]
            cipher.encrypt_into(bytes(12), record, None, out[: len(record) + TAG_BYTES])

    return seal


def _beside_python(work: Callable[[], object]) -> None:
    """The work runs on another thread, while this one runs Python."""
    (thread := threading.Thread(target=work)).start()
    while thread.is_alive():
        pass


def _encrypted(certificates: TLS, mib: int, rounds: int) -> Timings:
    """The spaces derive their certificates from their tokens, as they do between hosts."""
    (source, out), owns = _tensors(mib), dist.get_rank() == 1
    with ExitStack() as stack:
        reader: Contenders = {}
        for name in "live", "snapshot", "clear", _GRPC:
            routes = ["grpc" if name == _GRPC else "stream"]
            space = stack.enter_context(Spaces(name, tls=name != "clear", routes=routes))
            if owns:
                (space.snapshot if name == "snapshot" else space.register_state_dict)({"x": source})
            reader[name] = partial(space.get_tensor("x").local_copy, out)
        beside_busy, spin = busy_turn(stack)
        bare = _bare_socket(stack, certificates, source if owns else out)
        read_clear, cipher = reader.pop("clear"), _cipher_alone(source)
        reader |= {
            _PARTS: lambda: (cipher(), read_clear()),
            "busy reader": partial(_beside_python, reader["live"]),
            "busy holder": partial(beside_busy, reader["live"]),
            _SOCKET: bare,
            _GLOO: partial(dist.recv, out, 1),
        }
        holder = {"busy holder": spin, _SOCKET: bare, _GLOO: partial(dist.send, source, 0)}
        return race_reads(reader, holder | {_PARTS: cipher}, rounds, {"x": source}, {"x": out})


def tls(smoke: bool) -> Table:
    mib, rounds = (4, 2) if smoke else (256, 21)
    with tempfile.TemporaryDirectory() as scratch:
        certificates = certify(Path(scratch, "tls"), trustme.CA())
        timings = dist_run(_encrypted, 2, (certificates, mib, rounds))[0]
    timings[_IDLE] = timings["live"]
    snapshot, live = (f"{mib} MiB {kind}, encrypted on `stream`" for kind in ("snapshot", "live"))
    lines = [
        (snapshot, "snapshot", _SOCKET, 2.0),
        (snapshot, "snapshot", _GLOO, 0.7),
        (snapshot, "snapshot", _PARTS, None),
        (live, "live", _SOCKET, 2.0),
        (live, "live", _GLOO, 0.7),
        (live, "live", _PARTS, None),
        (live, "live", _GRPC, None),
        ("The same, reader busy in Python", "busy reader", _IDLE, 0.4),
        ("The same, holder busy in Python", "busy holder", _IDLE, None),
    ]
    return Table.of([Row.of(w, timings, c, b, t, mib << 20) for w, c, b, t in lines])


def _bare_nixl(tensor: torch.Tensor) -> Callable[[], None]:
    """One read of the whole tensor, straight into its place."""
    agent = Agent(serving=dist.get_rank() == 1)
    agent.register(own := Allocation(tensor.data_ptr(), tensor.nbytes, HOST))
    (metadata,), address = _from_holder((agent.metadata([own]), own.address))
    name = agent.meet(metadata) if dist.get_rank() == 0 else b""

    def read() -> None:
        here, there = ((ints([at]), HOST) for at in (own.address, address))
        started = agent.start_read(name, here, there, ints([own.nbytes]))
        while not agent.has_ended(started):
            pass

    return read


def _one_sided(mib: int, rounds: int) -> Timings:
    (source, out), owns = _tensors(mib), dist.get_rank() == 1
    with Spaces(routes=["nixl"]) as space:
        if owns:
            space.register("x", source)
        reader: Contenders = {
            "nixl": partial(space.get_tensor("x").local_copy, out),
            _NIXL: _bare_nixl(source if owns else out),
        }
        return race_reads(reader, {}, rounds, {"x": source}, {"x": out})


def nixl(smoke: bool) -> Table | str:
    if os.environ.get(rivals.ISOLATED) != "1":
        return "Left out, for want of a network namespace: NIXL listens on every interface."
    mib, rounds = (4, 2) if smoke else (256, 15)
    os.environ.setdefault("UCX_TLS", "tcp")
    timings = dist_run(_one_sided, 2, (mib, rounds))[0]
    work = f"{mib} MiB on `nixl`, with `UCX_TLS={os.environ['UCX_TLS']}`"
    return Table.of([Row.of(work, timings, "nixl", _NIXL, 0.8, mib << 20)])
