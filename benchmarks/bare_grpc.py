"""The baseline for the grpc route: a server-streamed run of bytes, with no protobuf or checks."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc

_CHUNK = 1 << 20


def serve(data: memoryview) -> tuple[grpc.Server, int]:
    def chunks(request: bytes, context: object) -> Iterator[bytes]:
        for start in range(0, len(data), _CHUNK):
            yield bytes(data[start : start + _CHUNK])

    methods = {"Get": grpc.unary_stream_rpc_method_handler(chunks)}
    handlers = [grpc.method_handlers_generic_handler("Bare", methods)]
    server = grpc.server(ThreadPoolExecutor(1), handlers)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    return server, port


def dial(port: int) -> grpc.Channel:
    return grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])


def fetch(channel: grpc.Channel, out: memoryview) -> None:
    at = 0
    for chunk in channel.unary_stream("/Bare/Get")(b""):
        out[at : at + len(chunk)] = chunk
        at += len(chunk)
