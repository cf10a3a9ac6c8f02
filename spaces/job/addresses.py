"""Chooses where a rank listens, and which address it gives to the other ranks."""

from __future__ import annotations

import fcntl
import ipaddress
import socket
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import filterfalse
from typing import Any, NamedTuple

from spaces.job.environment import LOOPBACK
from spaces_core.errors import SettingError
from spaces_core.net.network import is_loopback, join_address, split_address

# The ioctl that gives a network interface's IPv4 address.
_SIOCGIFADDR = 0x8915


class ListenAddress(NamedTuple):
    """The host to which a rank binds its ports, and the host under which others reach it."""

    listen: str
    advertise: str
    # Set when others reach this rank through a forwarded port, and not the one that it binds.
    advertised_port: int | None = None

    @property
    def is_exposed(self) -> bool:
        """Whether other hosts may reach the ports, be it directly or through a gateway."""
        return not all(is_loopback(join_address(host, 0)) for host in (self.listen, self.advertise))


def source_towards(host: str | None) -> str | None:
    """This machine's address on the route to `host`, or None if no other host could use it.

    Connecting a UDP socket makes the kernel choose the route, and sends nothing.
    """
    for family, target in _resolve(host, 9):
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)
            source: str = probe.getsockname()[0]
            if _is_shared(source):
                return source
    return None


def choose_binding(
    host: str | None, advertise: str | None, one_host: bool, landmarks: Iterable[str | None]
) -> ListenAddress:
    """Apply the user's `host` and `advertise`, or else find an address that all ranks can reach.

    `landmarks` are hosts that take part in the job: the rendezvous host, and then the peers. An
    address on the route to one of them is likely to be on the job's network.
    """
    host = host and host.strip("[]")
    if advertise:
        name, port = _split(advertise)
        anywhere = "::" if ":" in name else "0.0.0.0"
        return ListenAddress(_bindable(host) if host else anywhere, name, port)
    if host and host not in ("0.0.0.0", "::"):
        return ListenAddress(_bindable(host), host)
    if one_host and not host:
        return ListenAddress(LOOPBACK, LOOPBACK)
    found = next(filter(None, _candidates(landmarks)), LOOPBACK if one_host else None)
    if found is None:
        raise SettingError(
            "This job spans several hosts, but this one has only a loopback address. Pass host= "
            "or set SPACES_HOST."
        )
    return ListenAddress(host or found, found)


def without_port(advertise: str | None) -> str | None:
    """The user's `advertise` for a second listener of this process, which has another port.

    It is None if `advertise` names a gateway, because a gateway forwards only the given port.
    """
    if not advertise:
        return None
    name, port = _split(advertise)
    return name if port is None or _is_own(name) else None


def _resolve(host: str | None, port: int = 0) -> list[tuple[socket.AddressFamily, Any]]:
    with suppress(OSError, UnicodeError):
        found = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)
        return [(family, target) for family, *_, target in found]
    return []


def _bindable(host: str) -> str:
    """The host itself, or its first usable address if it resolves to a link-local one first."""
    found = [target[0] for _, target in _resolve(host)]
    if found and _is_link_local(found[0]):
        return str(next(filterfalse(_is_link_local, found), host))
    return host


def _is_own(host: str) -> bool:
    """Whether the host is an address of this machine."""
    for family, target in _resolve(host):
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.bind(target)
            return True
    return False


def _split(advertise: str) -> tuple[str, int | None]:
    if advertise.count(":") == 1 or "]:" in advertise:
        return split_address(advertise)
    return advertise.strip("[]"), None


def _is_link_local(address: str) -> bool:
    """An fe80:: address works only with an interface's name, which differs from host to host."""
    return ":" in address and ipaddress.ip_address(address).is_link_local


def _is_shared(address: str) -> bool:
    """Whether other hosts could reach this machine at the address."""
    parsed = ipaddress.ip_address(address)
    return not (parsed.is_loopback or parsed.is_unspecified or _is_link_local(address))


def _candidates(landmarks: Iterable[str | None]) -> Iterator[str | None]:
    """This machine's addresses, best first. A None stands for a guess that gave nothing."""
    for landmark in filter(None, landmarks):
        yield source_towards(landmark)
    yield source_towards(socket.gethostname())
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, interface in socket.if_nameindex():
            with suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", interface.encode()))
                address = socket.inet_ntoa(reply[20:24])
                if _is_shared(address):
                    yield address
