"""Stands between a client and the tests' own object store, and spoils some of the requests."""

import http.client
import socket
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Proxy(ThreadingHTTPServer):
    """`fault(method, path)` gives None, a status, "drop", "reset", "cut", "unanswered" or "hang".

    `watch(handler)` sees each request first, and may give a fault too.
    """

    daemon_threads = True

    def __init__(self, endpoint):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.behind = endpoint.removeprefix("http://")
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.fault, self.spoiled, self.ended = lambda method, path: None, [], threading.Event()
        self.watch = lambda handler: None
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request, client_address):
        """Clients hang up, as they are meant to."""

    def close(self):
        self.ended.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def relay(self):
        if fault := self.server.watch(self) or self.server.fault(self.command, self.path):
            self.server.spoiled.append(fault)
        if fault == "hang":
            self.server.ended.wait(60)
        if fault in ("drop", "hang"):
            return self.hang_up()
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if fault == "reset":
            return self.reset()
        if fault and fault.isdigit():
            return self.answer(int(fault), [("Content-Length", "0")], b"")
        server = http.client.HTTPConnection(self.server.behind, timeout=60)
        server.request(self.command, self.path, body, dict(self.headers))
        with server.getresponse() as response:
            data = response.read()
        server.close()
        if fault == "unanswered":
            return self.hang_up()
        headers = [pair for pair in response.getheaders() if pair[0] != "Transfer-Encoding"]
        if response.getheader("Content-Length") is None:
            headers.append(("Content-Length", str(len(data))))
        self.answer(response.status, headers, data[: len(data) // 2] if fault == "cut" else data)
        return self.hang_up() if fault == "cut" else None

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay

    def answer(self, status, headers, data):
        self.send_response_only(status)
        for pair in headers:
            self.send_header(*pair)
        self.end_headers()
        self.wfile.write(data)

    def hang_up(self):
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)

    def reset(self):
        self.close_connection = True
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.rfile.close()
        self.connection.close()

    def log_message(self, *_):
        pass
