"""Addresses, host identity and the gRPC settings that both ends must agree on."""

from __future__ import annotations

import hashlib
import ipaddress
import os
import socket
from contextlib import suppress
from pathlib import Path

from spaces_core import settings
from spaces_core.arguments import expect
from spaces_core.errors import ClosedError, SettingError

AUTHORIZATION_KEY = "authorization"
PROTOCOL_KEY = "spaces-protocol"
INCARNATION_KEY = "spaces-incarnation"
VERSION_KEY = "spaces-version"
ERROR_KEY = "spaces-error"

_grpc_process: int | None = None


def prepare_grpc() -> None:
    """Call before making a server or a channel."""
    global _grpc_process
    if _grpc_process not in (None, os.getpid()):
        raise ClosedError(
            "This process was forked from one that uses a space, and gRPC does not survive a "
            "fork. Start it with the 'spawn' or 'forkserver' method."
        )
    _grpc_process = os.getpid()
    # gRPC's fork handlers crash or stall a DataLoader that forks while calls are in flight.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    # Otherwise gRPC writes a line to stderr for each connection that a peer ends.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    expect(address, str, "address")
    host, _, port = address.strip().rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise SettingError(f"{address!r} is not an address. Write it as host:port or [::1]:port.")
    return host.strip("[]"), int(port)


def is_loopback(address: str) -> bool:
    """Whether a host:port leads each host to itself."""
    host = address.rpartition(":")[0].strip("[]")
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _namespace(kind: str) -> str:
    with suppress(OSError):
        return os.readlink(f"/proc/self/ns/{kind}")
    return ""


def pid_namespace() -> str:
    return _namespace("pid")


def process_name() -> str:
    """The name under which a reader appears in a holder's metrics."""
    return f"{socket.gethostname()}:{os.getpid()}"


def host_id() -> str:
    """The same text in all processes that share a kernel and a loopback interface."""
    given = settings.variable("HOST_ID")
    if given:
        return given
    kernel = socket.gethostname()
    with suppress(OSError):
        kernel = Path("/proc/sys/kernel/random/boot_id").read_text()
    return hashlib.sha256((kernel + _namespace("net")).encode()).hexdigest()[:16]
