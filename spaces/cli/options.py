"""The options that commands share, and how they come to mean one space."""

from __future__ import annotations

import inspect
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from spaces.cli.catalog import Catalog
from spaces.job import discovery
from spaces.job.connect import enter
from spaces_client.directory.directory import RETRY_SECONDS, Directory
from spaces_core import settings
from spaces_core.arguments import local_path
from spaces_core.errors import AuthenticationError, PeerUnavailableError, SettingError
from spaces_core.net.network import TLS, context_of
from spaces_core.threads.operation import check_timeout

if TYPE_CHECKING:
    from spaces_client.client import Client

_WAIT = 3.0
_ADDRESS = re.compile(r"(\[[^\]]*:[^\]]*\]|[\w.-]+):\d+")


def _pem(name: str, text: str) -> object:
    variable = f"SPACES_TLS_{name.upper()}"
    return typer.Option(f"--tls-{name}", envvar=variable, metavar="PEM", help=text)


def seconds(text: str) -> object:
    def check(value: float | None) -> float | None:
        if value is not None and not value > 0:
            raise typer.BadParameter("give a number of seconds above 0")
        return value and check_timeout(value)

    return typer.Option(metavar="SECONDS", callback=check, help=text)


Address = Annotated[
    str | None,
    typer.Argument(
        metavar="ADDRESS",
        help="host:port of any rank. By default, your only space on this host.",
    ),
]
AddressOrCheckpoint = Annotated[
    str | None,
    typer.Argument(
        metavar="ADDRESS",
        help="host:port of any rank, or a checkpoint's path or URL. By default, your only space on "
        "this host.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Token = Annotated[
    str | None,
    typer.Option(
        "--token", metavar="TEXT", help="The space's token. SPACES_TOKEN keeps it out of ps."
    ),
]
Ca = Annotated[Path | None, _pem("ca", "Use TLS, and trust this authority.")]
Cert = Annotated[Path | None, _pem("cert", "This side's certificate.")]
Key = Annotated[Path | None, _pem("key", "The certificate's private key.")]


def looks_like_address(word: str) -> bool:
    return _ADDRESS.fullmatch(word.strip()) is not None


def take_address(
    first: str | None, rest: Sequence[str], required: str | None, many: bool = False
) -> tuple[str | None, list[str]]:
    """The address and the arguments after it. Without an address, all have moved up by one."""
    if first is None:
        if required:
            raise SettingError(f"{required} is missing. See --help.")
        return None, []
    if rest:
        is_address = not many or looks_like_address(first)
    else:
        is_address = not required and looks_like_address(first)
    return (first, list(rest)) if is_address else (None, [first, *rest])


def tls_of(
    ca: Path | None, cert: Path | None, key: Path | None, mutual: bool = False
) -> TLS | None:
    if not (ca or cert or key or mutual):
        return None
    if (cert is None) != (key is None):
        raise SettingError("Pass --tls-cert and --tls-key together.")
    if mutual and not (ca and cert):
        raise SettingError("--tls-mutual needs --tls-ca, --tls-cert and --tls-key.")
    ca, cert, key = (path and local_path(path) for path in (ca, cert, key))
    # Before any slow step.
    context_of(tls := TLS(cert, key, ca, mutual), server=False)
    return tls


def spaces_here() -> list[discovery.Listing]:
    """For each of the user's spaces on this host, its lowest rank."""
    by_rank = sorted(discovery.listings(), key=lambda listing: -listing.rank)
    return sorted({one.id: one for one in by_rank}.values(), key=lambda one: one.name)


@dataclass(frozen=True)
class ConnectOptions:
    """How the user wants to get into a space."""

    token: str | None = field(repr=False)
    tls: TLS | None
    wait: float | None
    timeout: float

    @property
    def wait_seconds(self) -> float:
        """How long to wait for what should be there already."""
        return self.wait or _WAIT

    def find(self, address: str | None) -> str:
        """The address given, or else SPACES_ADDRESS, or else that of the only space here."""
        if address := address or settings.variable("ADDRESS"):
            return address
        deadline = time.monotonic() + (self.wait or 0)
        while not (found := spaces_here()) and time.monotonic() < deadline:
            time.sleep(RETRY_SECONDS)
        if not found:
            raise PeerUnavailableError(
                "You have no space running on this host. Give the address of one of a space's "
                "ranks first, as host:port."
            )
        if len(found) > 1:
            listed = ", ".join(f"{one.address} ({one.name!r}, PID {one.pid})" for one in found)
            raise SettingError(
                f"You have {len(found)} spaces on this host. Give the address of one: {listed}."
            )
        return found[0].address

    @contextmanager
    def directory(self, address: str | None) -> Iterator[Directory]:
        """What a space holds, with no means to read it, and so with no torch."""
        address = self.find(address)
        try:
            roster, bootstrap = enter(address, self.token, self.tls, self.wait_seconds)
        except AuthenticationError:
            given = settings.token(self.token) is not None
            raise AuthenticationError(
                f"The space at {address} {'refused the token' if given else 'needs its token'}. "
                "Pass the job's `space.token` in SPACES_TOKEN or --token."
            ) from None
        with closing(Directory(roster, bootstrap.credentials, None, bootstrap)) as directory:
            yield directory

    def catalog(self, directory: Directory) -> Catalog:
        return Catalog(directory, self.timeout, self.wait)

    @contextmanager
    def client(self, address: str | None) -> Iterator[Client]:
        address = self.find(address)
        # A wrong address or token is reported after `wait`, and before torch is loaded.
        with self.directory(address):
            from spaces.reader import client_of_reader, connect
        with connect(address, self.token, self.tls, timeout=self.timeout) as reader:
            yield client_of_reader(reader)


def _connect_options(
    token: Token = None,
    ca: Ca = None,
    cert: Cert = None,
    key: Key = None,
    wait: Annotated[float | None, seconds("Wait for a space that is starting.")] = None,
    timeout: Annotated[float, seconds("The limit for each read.")] = 60.0,
) -> ConnectOptions:
    return ConnectOptions(token, tls_of(ca, cert, key), wait, timeout)


def with_connect_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the options for getting into a space in place of the command's first parameter."""
    _, *own = inspect.signature(command, eval_str=True).parameters.values()
    shared = inspect.signature(_connect_options, eval_str=True).parameters

    @wraps(command)
    def run(**given: Any) -> None:
        connection = _connect_options(**{name: given.pop(name) for name in shared})
        command(connection, **given)

    parameters = [*own, *shared.values()]
    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
