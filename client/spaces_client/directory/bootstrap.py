"""The address at which an outside reader connects, and why a space there does not let it in."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from spaces_client.directory.channel import RankChannel
from spaces_core.errors import (
    AuthenticationError,
    PeerUnavailableError,
    SettingError,
    WrongPeerError,
)
from spaces_core.limits import STALL_SECONDS
from spaces_core.net.credentials import Credentials, TlsSetting, describe_tls
from spaces_core.net.network import is_loopback
from spaces_core.net.own_certificates import TLS
from spaces_core.net.port_probe import ProbedPort, probe_port

_POLL_SECONDS = 0.05


class BootstrapAddress(RankChannel):
    """The channel to that address, at which the reader also finds a job that has restarted.

    No roster says yet how the port is protected. A port on another host must be encrypted, unless
    the user has opted out. Behind a loopback address there may be either kind, since a rank that
    listens on all addresses encrypts for its own host too.
    """

    def __init__(self, address: str, tls: TlsSetting, find_token: Callable[[], str | None]) -> None:
        super().__init__(address, Credentials("", tls), None)
        self._find_token = find_token

    def call(self, method: str, request: Any, timeout: float) -> Any:
        """Call with the newest token, as a job that makes one up restarts with another."""
        try:
            return self._call_once(method, request, timeout)
        except AuthenticationError:
            if not self._awaits_new_token():
                raise
        return self._call_once(method, request, timeout)

    def _awaits_new_token(self) -> bool:
        """Whether another token replaces the refused one. A job listens before it lists its own."""
        refused, deadline = self.credentials.token, time.monotonic() + STALL_SECONDS
        while refused and time.monotonic() < deadline:
            if (token := self._find_token()) is not None:
                return token != refused
            time.sleep(_POLL_SECONDS)
        return False

    def _call_once(self, method: str, request: Any, timeout: float) -> Any:
        token = self._find_token() or self.credentials.token
        self.credentials = self.credentials._replace(token=token)
        self._retarget(self.address, self.port_credentials._replace(token=token))
        try:
            return super().call(method, request, timeout)
        except WrongPeerError:
            raise
        except PeerUnavailableError:
            port = probe_port(self.address, min(timeout, STALL_SECONDS))
            if port is None:
                raise
        self._adapt_to(port)
        return super().call(method, request, timeout)

    def _adapt_to(self, port: ProbedPort) -> None:
        """Protect the channel as the port is, or raise if this reader's settings forbid that."""
        from spaces_core.net import token_certificates

        token, tls = self.credentials
        if port.certificate is None:
            if tls is False or (tls is None and is_loopback(port.address)):
                # The number stands in for a name, which might lead to another host the next time.
                return self._retarget(port.address, Credentials(token, False))
            cure = "If it is a space with tls=False, give this reader that or SPACES_TLS=0 too"
            raise self._mismatch("answers in clear text", cure)
        if not token_certificates.comes_from_a_token(port.certificate):
            if isinstance(tls, TLS):
                return None
            cure = "Pass its authority as tls=TLS(ca=...) or --tls-ca"
            raise self._mismatch("has a certificate of its own", cure)
        if tls not in (None, True):
            cure = "Leave this reader's setting out, or give the space the same one"
            raise self._mismatch("encrypts with its token", cure)
        if not token_certificates.comes_from(token, port.certificate):
            raise AuthenticationError(
                f"The space at {self.address} cannot be reached: the token is missing or wrong. "
                "Pass the space's `space.token` as token=, or set SPACES_TOKEN."
            )
        return self._retarget(self.address, Credentials(token, True))

    def _mismatch(self, finding: str, cure: str) -> SettingError:
        return SettingError(
            f"The port at {self.address} {finding}, but this reader uses "
            f"{describe_tls(self.credentials.tls)}. {cure}."
        )

    def _retarget(self, address: str, credentials: Credentials) -> None:
        """Have the next call connect anew, if the address or the credentials have changed."""
        with self._lock:
            if (address, credentials) == (self.address, self.port_credentials):
                return
            self.address, self.port_credentials = address, credentials
            channel, self._channel = self._channel, None
        if channel is not None:
            channel.close()
