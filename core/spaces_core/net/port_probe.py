"""Finds out how a port is protected, after a connection to it has failed.

The probe presents no credentials and verifies nothing, so its answer must never weaken a
connection to another host.
"""

from __future__ import annotations

import socket
import ssl
from typing import NamedTuple

from spaces_core.net import network

# What OpenSSL reports, depending on its version, if the answer to its greeting is not TLS.
_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE", "PACKET_LENGTH_TOO_LONG")


class ProbedPort(NamedTuple):
    # The port's address, with the host as a number.
    address: str
    # The certificate that it shows, in DER form, or None if it answers in clear text.
    certificate: bytes | None


def probe_port(address: str, seconds: float) -> ProbedPort | None:
    """Gives None if nothing answers."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    try:
        with socket.create_connection(network.split_address(address), seconds) as sock:
            reached = network.join_address(*sock.getpeername()[:2])
            try:
                with context.wrap_socket(sock) as secured:
                    return ProbedPort(reached, secured.getpeercert(binary_form=True))
            except ssl.SSLError as error:
                return ProbedPort(reached, None) if error.reason in _NOT_TLS else None
    except (OSError, UnicodeError):
        return None
