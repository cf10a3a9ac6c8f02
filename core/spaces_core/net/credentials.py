"""The token and the `tls=` setting, and how they protect the connections to one port.

A port is protected in one of three ways, and neither side ever falls back on another:

- `tls` is True: TLS with certificates that follow from the token, which itself is never sent.
- `tls` is a `TLS`: TLS with the user's certificates. The token is sent inside it.
- `tls` is False: clear text, with the token.

The default, None, stands for False on a port that only this host can reach, and otherwise for True.
Only encrypted ports import `cryptography`, so that commands on one host start quickly.
"""

from __future__ import annotations

import os
import socket
import ssl
from collections.abc import Collection
from functools import lru_cache, partial
from typing import NamedTuple

from spaces_core import settings
from spaces_core.errors import ArgumentError, SettingError
from spaces_core.host import libc
from spaces_core.net import network
from spaces_core.net.own_certificates import TLS, context_of, new_context, read_pem
from spaces_core.net.sockets import Socket

TlsSetting = TLS | bool | None


def tls_setting(given: TlsSetting) -> TlsSetting:
    """The `tls=` that was given, or else SPACES_TLS, or else None."""
    if not isinstance(given, TlsSetting):
        raise ArgumentError(f"`tls` must be a TLS, a bool or None, not {type(given).__name__}.")
    if given is None and settings.variable("TLS"):
        return settings.flag("TLS")
    return given


def check_routes(routes: Collection[str], tls: TlsSetting) -> None:
    if tls and "nixl" in routes:
        raise SettingError(
            "The nixl route cannot be encrypted. Leave it out, or if you trust the network, pass "
            "tls=False or set SPACES_TLS=0."
        )


def describe_tls(tls: TlsSetting) -> str:
    """Name a setting as the user would make it."""
    if isinstance(tls, TLS):
        return "certificates of the user's own (tls=TLS(...) or --tls-ca)"
    if tls is None:
        return "the default encryption (neither tls= nor SPACES_TLS)"
    if tls:
        return "encryption on every port (tls=True or SPACES_TLS=1)"
    return "clear text (tls=False or SPACES_TLS=0)"


class Credentials(NamedTuple):
    """What a process shows to others, and demands of them. The methods need `for_port` first."""

    token: str
    tls: TlsSetting

    def __repr__(self) -> str:
        return f"Credentials(tls={self.tls})"

    def for_port(self, address: str, encrypted: bool = False) -> Credentials:
        """Settle the default for the port at `address`, of which others may say it is `encrypted`.

        Nothing that others say leads to clear text beyond this host.
        """
        if self.tls is not None:
            return self
        return self._replace(tls=encrypted or not network.is_loopback(address))

    @property
    def sends_token(self) -> bool:
        """Whether a caller presents the token. If not, its certificate has shown that it has it."""
        return self.tls is not True

    @property
    def is_mutual(self) -> bool:
        """Whether a port demands a certificate from its callers."""
        return self.tls.mutual if isinstance(self.tls, TLS) else bool(self.tls)

    @property
    def certified_name(self) -> str | None:
        """The name to expect in a port's certificate, if that is not the port's own host."""
        if isinstance(self.tls, TLS):
            return None
        from spaces_core.net.token_certificates import HOST_NAME

        return HOST_NAME

    def pems(self) -> tuple[bytes | None, bytes | None, bytes | None]:
        """The trusted authority, this side's key and its certificate, as gRPC takes them."""
        if isinstance(self.tls, TLS):
            ca, key, cert = map(read_pem, (self.tls.ca, self.tls.key, self.tls.cert))
            return ca, key, cert
        from spaces_core.net.token_certificates import certificates_for

        return certificates_for(self.token)

    def authority(self) -> bytes | None:
        """The public key of the token's authority, if that is in use. It is no secret."""
        if self.tls is not True:
            return None
        from spaces_core.net.token_certificates import authority_key

        return authority_key(self.token)

    def context(self, *, server: bool) -> ssl.SSLContext:
        """The same, as the `ssl` module takes it."""
        if isinstance(self.tls, TLS):
            return context_of(self.tls, server=server)
        return _token_context(self.token, server)

    def protect(self, sock: socket.socket, tick: float, host: str | None = None) -> Socket:
        """Wrap a stream connection. The side that has dialled gives the `host` that it dialled."""
        if not self.tls:
            return Socket(sock, tick)
        from spaces_core.net.sealed import SealedSocket

        name = host and (self.certified_name or host)
        return SealedSocket(sock, tick, partial(self.context, server=host is None), name)


@lru_cache(64)
def _token_context(token: str, server: bool) -> ssl.SSLContext:
    from spaces_core.net.token_certificates import certificates_for

    ca, key, cert = certificates_for(token)
    context = new_context(server=server)
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=ca.decode())
    # `ssl` reads a key only from a file. A file in memory keeps the key off the disk.
    with os.fdopen(libc.new_memfd(b"spaces-key"), "wb", buffering=0) as file:
        file.write(key + cert)
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context
