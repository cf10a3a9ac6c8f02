"""Opens the port on which an outside reader serves other readers."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from spaces.job import addresses
from spaces_client.client import RelayNode
from spaces_client.lookup import BootstrapAddress
from spaces_core import settings
from spaces_core.errors import SettingError, SpacesError
from spaces_core.manifest import Relay, Roster
from spaces_core.net import network
from spaces_core.net.credentials import Credentials, TlsSetting
from spaces_core.net.own_certificates import TLS
from spaces_server.services import relay as relay_service
from spaces_server.services.auth import Authenticator
from spaces_server.services.stream.listener import StreamListener


def check_relay_tls(tls: TlsSetting) -> None:
    if isinstance(tls, TLS) and tls.cert is None:
        raise SettingError(
            "A relay serves other readers, so its TLS needs cert and key. Pass both to TLS(), "
            "with a certificate for this host's address."
        )


def open_relay(bootstrap: BootstrapAddress, roster: Roster) -> RelayNode:
    """Listen on the interface that leads to the space, unless SPACES_HOST names another."""
    towards = network.split_address(bootstrap.address)[0]
    binding = addresses.choose_binding(
        settings.variable("HOST"),
        addresses.without_port(settings.variable("ADVERTISE")),
        addresses.source_towards(towards) is None,
        [towards],
    )
    incarnation, tls = secrets.randbits(63) | 1, bootstrap.credentials.tls
    if tls is None:
        tls = binding.is_exposed
    elif isinstance(tls, TLS) and roster.mutual_tls:
        tls = replace(tls, mutual=True)
    auth = Authenticator(
        "A relay", incarnation, lambda: Credentials(bootstrap.credentials.token, tls)
    )

    def listen(find: Callable[[object], Any]) -> tuple[StreamListener, Relay]:
        listener = StreamListener((binding.listen, 0), auth, partial(relay_service.answer, find))
        address = network.join_address(binding.advertise, listener.port)
        return listener, Relay(address, incarnation, network.host_id(), encrypted=bool(tls))

    try:
        return RelayNode(listen)
    except OSError as error:
        raise SpacesError(
            f"The relay cannot listen on {binding.listen}: {error}. Check that SPACES_HOST is this "
            "machine's."
        ) from error
