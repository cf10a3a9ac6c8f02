"""Brings one rank into a space: it agrees on the token, starts to listen, and learns the roster."""

from __future__ import annotations

import secrets
from collections.abc import Iterable
from numbers import Integral

from spaces.job import addresses
from spaces.job.identity import JobIdentity
from spaces.job.rendezvous import Record, Rendezvous
from spaces_core import settings
from spaces_core.arguments import expect
from spaces_core.errors import AuthenticationError, SettingError
from spaces_core.manifest import Member, Roster
from spaces_core.net import network
from spaces_core.net.credentials import (
    Credentials,
    TlsSetting,
    check_routes,
    describe_tls,
    tls_setting,
)
from spaces_core.net.own_certificates import TLS, context_of
from spaces_server.server import Server


class Listening:
    """The user's choices of this rank's addresses, token, TLS and routes, once they are checked.

    Those that were left out come from the SPACES_* variables.
    """

    def __init__(
        self,
        host: str | None = None,
        port: int = 0,
        advertise: str | None = None,
        token: str | None = None,
        tls: TlsSetting = None,
        routes: Iterable[str] | None = None,
        stream_port: int = 0,
    ) -> None:
        expect(host, str, "host", optional=True)
        expect(port, Integral, "port")
        expect(advertise, str, "advertise", optional=True)
        tls = tls_setting(tls)
        expect(stream_port, Integral, "stream_port")
        for what, number in ("port", port), ("stream port", stream_port):
            if not 0 <= number < 1 << 16:
                raise SettingError(
                    f"The {what} is {number}. Pass 1 to 65535, or 0 for any free one."
                )
        if port and port == stream_port:
            raise SettingError(f"`port` and `stream_port` are both {port}. They must differ.")
        if isinstance(tls, TLS):
            if tls.cert is None:
                raise SettingError("A rank's TLS needs cert and key. Pass both to TLS().")
            context_of(tls, server=True)
        self.host = host or settings.variable("HOST")
        self.advertise = advertise or settings.variable("ADVERTISE")
        self.port, self.stream_port = port, int(stream_port)
        self.token, self.tls = settings.token(token), tls
        self.routes = settings.routes(routes)
        check_routes(self.routes, tls)

    @staticmethod
    def for_second_space() -> Listening:
        """The choices for a space of the library's own, which cannot have the user's port."""
        wanted = Listening()
        wanted.advertise = addresses.without_port(wanted.advertise)
        return wanted


def start_rank(
    job: JobIdentity, name: str, server: Server, wanted: Listening, timeout: float
) -> tuple[Roster, str]:
    """Meet the other ranks and start the server. Returns the roster and the space's token.

    The ranks exchange two messages through the store. The first tells where each rank runs, from
    which each chooses its address. The second tells the address at which each now listens. If this
    raises, the caller must stop the server.
    """
    rendezvous, store_host = Rendezvous(job, name, timeout), job.store_host()
    hello: Record = {
        "host": network.host_id(),
        "has_token": wanted.token is not None,
        "tls": describe_tls(wanted.tls),
    }
    if store_host and job.world_size > 1:
        hello["landmark"] = addresses.source_towards(store_host)
    try:
        hellos, token = _introduce(rendezvous, job, hello, wanted.token)
        strangers = [other for other in hellos if other["host"] != hello["host"]]
        landmarks = [store_host, *(other.get("landmark") for other in strangers)]
        chosen = addresses.choose_binding(wanted.host, wanted.advertise, not strangers, landmarks)
        tls = chosen.is_exposed if wanted.tls is None else wanted.tls
        check_routes(wanted.routes, tls)
        credentials = Credentials(token, tls)
        server.start(chosen.listen, wanted.port, credentials, wanted.routes, wanted.stream_port)
        address = network.join_address(chosen.advertise, chosen.advertised_port or server.port)
        records = rendezvous.conclude(
            {
                "address": address,
                "incarnation": server.store.seqlock.incarnation,
                "encrypted": bool(tls),
                "authority": credentials.authority(),
            }
        )
        _check_same_authority(records)
        members = tuple(
            Member(
                rank,
                record["address"],
                record["incarnation"],
                hellos[rank]["host"],
                record["encrypted"],
            )
            for rank, record in enumerate(records)
        )
        mutual = isinstance(tls, TLS) and tls.mutual
        return Roster(name, rendezvous.id, members, job.rank, mutual), token
    except BaseException as error:
        rendezvous.withdraw(error)
        raise


def _introduce(
    rendezvous: Rendezvous, job: JobIdentity, hello: Record, token: str | None
) -> tuple[list[Record], str]:
    """Give every rank's first message, and the token. If the user gave none, rank 0 makes one up.

    The store has no protection, so a user's token never enters it, and a made-up one only sealed.
    """
    if token is not None or job.world_size == 1:
        return _check_alike(rendezvous.introduce(hello)), token or secrets.token_urlsafe(32)
    from spaces.job import token_delivery

    recipient, made_up = token_delivery.Recipient(), secrets.token_urlsafe(32)

    def add_token(other: Record) -> Record:
        if other["has_token"]:
            return other
        return other | {"token": token_delivery.seal(made_up, other["public_key"])}

    hellos = rendezvous.introduce(hello | {"public_key": recipient.public_key}, add_token)
    return _check_alike(hellos), recipient.open(hellos[job.rank]["token"])


def _check_alike(hellos: list[Record]) -> list[Record]:
    given = [hello["has_token"] for hello in hellos]
    if any(given) and not all(given):
        raise AuthenticationError(
            f"Rank {given.index(True)} was given a token and rank {given.index(False)} was not. "
            "Give all ranks the same token, or none of them."
        )
    for rank, hello in enumerate(hellos):
        if hello["tls"] != hellos[0]["tls"]:
            raise SettingError(
                f"Rank 0 uses {hellos[0]['tls']}, but rank {rank} uses {hello['tls']}. Give all "
                "ranks the same setting."
            )
    return hellos


def _check_same_authority(records: list[Record]) -> None:
    """Ranks whose tokens differ would otherwise see only that their handshakes fail."""
    ranks = {one["authority"]: rank for rank, one in enumerate(records) if one["authority"]}
    if len(ranks) > 1:
        first, second, *_ = sorted(ranks.values())
        raise AuthenticationError(
            f"Ranks {first} and {second} were given different tokens. Give all ranks the same "
            "token= or SPACES_TOKEN."
        )
