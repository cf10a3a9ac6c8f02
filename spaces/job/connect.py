"""How a process outside the job finds out about a space. This module does not import torch."""

from __future__ import annotations

import time
from functools import partial

from spaces.job import discovery
from spaces_client.lookup import RETRY_SECONDS, BootstrapAddress
from spaces_core import settings
from spaces_core.errors import AuthenticationError, PeerUnavailableError
from spaces_core.manifest import Roster
from spaces_core.net import network
from spaces_core.net.credentials import TlsSetting, tls_setting
from spaces_core.net.own_certificates import TLS, context_of
from spaces_core.threads.haste import Haste
from spaces_protos import spaces_pb2 as pb
from spaces_protos.codec import decode_roster

_ONE_HOST = " A job on one host listens only on loopback, unless it has host= or SPACES_HOST."


def enter(
    address: str, token: str | None, tls: TlsSetting, timeout: float
) -> tuple[Roster, BootstrapAddress]:
    """Ask the rank at `address` for its space's roster. This waits for a rank that is starting."""
    tls = tls_setting(tls)
    if isinstance(tls, TLS):
        # Check the files now, since gRPC would report a bad one as a space that does not answer.
        context_of(tls, server=False)
    address = network.join_address(*network.split_address(address))
    given = settings.token(token)
    bootstrap = BootstrapAddress(
        address, tls, (lambda: given) if given else partial(discovery.token_for, address)
    )
    try:
        with Haste():
            return _describe(bootstrap, timeout), bootstrap
    except BaseException:
        bootstrap.close()
        raise


def _describe(bootstrap: BootstrapAddress, timeout: float) -> Roster:
    deadline = time.monotonic() + timeout
    # A rank listens a moment before it lists its token, so a refusal without a token is retried.
    chances = 5
    while True:
        remaining = deadline - time.monotonic()
        try:
            reply = bootstrap.call("Describe", pb.DescribeRequest(), max(remaining, RETRY_SECONDS))
            return decode_roster(reply)
        except AuthenticationError:
            chances -= 1
            if bootstrap.credentials.token or not chances:
                raise
        except PeerUnavailableError as error:
            if time.monotonic() + 2 * RETRY_SECONDS >= deadline:
                hint = "" if network.is_loopback(bootstrap.address) else _ONE_HOST
                raise PeerUnavailableError(
                    f"No space answered at {bootstrap.address} within {timeout:g} s: {error}. "
                    "Check the address, that the job is running, and that both sides accept any "
                    f"TLS certificates of the other.{hint}"
                ) from None
        time.sleep(RETRY_SECONDS)
