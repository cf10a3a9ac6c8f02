"""`update` refuses what a server that is not vLLM sends back."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from spaces import LimitError, ProtocolError, SpacesError
from spaces.integrations.vllm import update
from tests.caps import capped

OK = b"HTTP/1.0 200 OK\r\n\r\n"


def answer(listener, head, is_endless):
    with listener.accept()[0] as sock, suppress(OSError):
        sock.sendall(head)
        while is_endless:
            sock.sendall(b" " * (1 << 20))
        sock.shutdown(socket.SHUT_WR)
        while sock.recv(1 << 16):
            pass


def test_a_strange_or_endless_reply_is_refused(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def run():
        for head, is_endless, error, message in [
            (OK, True, LimitError, "the limit is 67,108,864"),
            (b"HTTP/1.0 500 No\r\n\r\nout of memory", True, SpacesError, "500. out of memory"),
            (OK + b"[" * 10_000, False, LimitError, "nested"),
            (OK + b"<html>", False, ProtocolError, "not valid JSON"),
            (OK + b'{"results": []}', False, ProtocolError, "does not answer as vLLM"),
            (b"SSH-2.0\r\n", False, ProtocolError, "does not answer as vLLM"),
        ]:
            with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
                pool.submit(answer, listener, head, is_endless)
                with pytest.raises(error, match=message):
                    update(f"http://127.0.0.1:{listener.getsockname()[1]}")

    capped(run, memory=512 << 20)
