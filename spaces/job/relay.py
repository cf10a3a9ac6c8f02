"""Opens the port on which an outside reader serves other readers."""

from __future__ import annotations

import secrets
from dataclasses import replace
from functools import partial

from spaces.job import addresses
from spaces_client.directory.channel import BootstrapAddress
from spaces_client.routes.relay.buffer import RelayBuffers
from spaces_core import settings
from spaces_core.errors import SettingError, SpacesError
from spaces_core.limits import STALL_SECONDS
from spaces_core.manifest import Relay, Roster
from spaces_core.net import network
from spaces_server.services import relay as relay_service
from spaces_server.services.auth import Authenticator
from spaces_server.services.stream.listener import StreamListener


def check_relay_tls(tls: network.TLS | None) -> None:
    if isinstance(tls, network.TLS) and tls.cert is None:
        raise SettingError(
            "A relay serves other readers, so its TLS needs cert and key. Pass both to TLS(), "
            "with a certificate for this host's address."
        )


def open_relay(bootstrap: BootstrapAddress, roster: Roster) -> RelayBuffers:
    """It listens on the interface that leads to the space, unless SPACES_HOST says otherwise."""
    towards = network.split_address(bootstrap.address)[0]
    binding = addresses.choose_binding(
        settings.variable("HOST"),
        addresses.without_port(settings.variable("ADVERTISE")),
        addresses.source_towards(towards) is None,
        [towards],
    )
    offers, incarnation = RelayBuffers(), secrets.randbits(63) | 1
    auth = Authenticator("A relay", incarnation, lambda: bootstrap.credentials.token)
    answer, tls = partial(relay_service.answer, offers.find), bootstrap.credentials.tls
    if tls is not None and roster.mutual_tls:
        tls = replace(tls, mutual=True)
    try:
        listener = StreamListener((binding.listen, 0), auth, tls, answer)
    except OSError as error:
        raise SpacesError(
            f"The relay cannot listen on {binding.listen}: {error}. Check that SPACES_HOST is this "
            "machine's."
        ) from error
    address = network.join_address(binding.advertise, listener.port)
    offers.relay = Relay(address, incarnation, network.host_id())
    # Its followers are only a few parts behind it.
    offers.stop, offers.abandon = partial(listener.close, STALL_SECONDS), listener.abandon
    return offers
