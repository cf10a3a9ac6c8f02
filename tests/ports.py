"""Ports and raw connections on loopback."""

import secrets
import socket
from contextlib import suppress
from functools import cached_property

import grpc
import msgpack

from spaces_core.limits import PROTOCOL
from spaces_core.net.network import split_address
from spaces_protos import spaces_pb2 as pb
from spaces_protos import stream_frames

SERVICE = pb.DESCRIPTOR.services_by_name["Space"]


def free_port():
    """Below those that the kernel hands out, so that no other socket takes it by chance."""
    while True:
        port = 10_000 + secrets.randbelow(10_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


class RawClient:
    """Talks to one rank as a client would that has only the .proto and the protocol page."""

    def __init__(self, address, token):
        self.address, self.token = address, token
        options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
        self.channel = grpc.insecure_channel(address, options)
        self.metadata = [("authorization", f"Bearer {token}")]
        self._sockets = []

    def method(self, name):
        """What a generated stub has under this name."""
        rpc = SERVICE.methods_by_name[name]
        make = self.channel.unary_stream if name == "Read" else self.channel.unary_unary
        reply = getattr(pb, rpc.output_type.name)
        return make(
            f"/{SERVICE.full_name}/{name}", lambda m: m.SerializeToString(), reply.FromString
        )

    def call(self, method, request, timeout=30):
        return self.method(method)(request, metadata=self.metadata, timeout=timeout)

    def manifest(self):
        return self.call("GetManifest", pb.ManifestRequest())

    @cached_property
    def _stream_address(self):
        return split_address(self.address)[0], self.manifest().access.stream_port

    def dial_stream(self):
        self._sockets.append(socket.create_connection(self._stream_address, 30))
        return self._sockets[-1]

    def stream(self, **hello):
        """A connection that has sent its hello, and the error that this got, if any."""
        sock = self.dial_stream()
        send(sock, {"protocol": PROTOCOL, "token": self.token} | hello)
        return sock, status(sock)

    def close(self):
        self.channel.close()
        for sock in self._sockets:
            sock.close()


def send(sock, body):
    sock.sendall(stream_frames.frame(msgpack.packb(body)))


def receive(sock, nbytes):
    data = bytearray()
    while len(data) < nbytes:
        if not (more := sock.recv(min(nbytes - len(data), 1 << 20))):
            raise ConnectionResetError
        data += more
    return bytes(data)


def status(sock):
    """The error text of the next status on a stream connection, or None if it has none."""
    magic, size, *_ = stream_frames.STATUS.unpack(receive(sock, stream_frames.STATUS.size))
    assert magic == stream_frames.MAGIC
    return receive(sock, size).decode() if size else None
