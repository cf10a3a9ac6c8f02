"""The options that commands share, and how those lead to a space or a checkpoint."""

from __future__ import annotations

import inspect
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeGuard

import typer

from spaces.job import discovery
from spaces.job.connect import enter
from spaces.sources.catalog import Catalog, CheckpointCatalog
from spaces.sources.space_catalog import SpaceCatalog
from spaces_client.lookup import RETRY_SECONDS, Directory, Locator
from spaces_core import settings
from spaces_core.arguments import local_path
from spaces_core.errors import AuthenticationError, PeerUnavailableError, SettingError
from spaces_core.net.own_certificates import TLS, context_of
from spaces_core.threads.collector import import_without_collector
from spaces_core.threads.operation import Lifetime, Operation, check_timeout

if TYPE_CHECKING:
    from spaces.sources.checkpoint import CheckpointSource
    from spaces.sources.source import Source
    from spaces.sources.stored.base import StoredCheckpoint
    from spaces_client.client import Client

_WAIT = 3.0
_ADDRESS = re.compile(r"(\[[^\]]*:[^\]]*\]|[\w.-]+):\d+")
_CHECKPOINT_FILE = re.compile(r".*\.(metadata|safetensors|distcp|bin|pt|pth|ckpt)|step-\d+")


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
Ca = Annotated[Path | None, _pem("ca", "Trust this authority, in place of the token's.")]
Cert = Annotated[Path | None, _pem("cert", "This side's certificate.")]
Key = Annotated[Path | None, _pem("key", "The certificate's private key.")]


def looks_like_address(word: str) -> bool:
    return _ADDRESS.fullmatch(word.strip()) is not None


def names_checkpoint(word: str | None) -> TypeGuard[str]:
    """Whether a first argument is a checkpoint. It could also be an address, a name or a glob."""
    if word is None:
        return False
    if "://" in word or word.startswith(("/", "./", "../", "~")):
        return True
    path = local_path(word)
    if os.path.isdir(path):
        return "/" in word or any(map(_CHECKPOINT_FILE.fullmatch, os.listdir(path)))
    if "/" in word and not set(word) & set("*?["):
        return os.path.isdir(path.parent) or _CHECKPOINT_FILE.fullmatch(path.name) is not None
    is_named_so = word.lower().endswith(".json") or _CHECKPOINT_FILE.fullmatch(word.lower())
    return os.path.isfile(path) and bool(is_named_so)


def open_checkpoint(path: str) -> closing[CheckpointSource]:
    import_without_collector("torch")
    from spaces.sources.opening import open_files
    from spaces.storage.locations import locate

    return closing(open_files(locate(path)))


def open_to_inspect(path: str) -> closing[StoredCheckpoint]:
    """`open_checkpoint` for listing and verifying. This does not import torch."""
    from spaces.sources.stored.opening import open_stored
    from spaces.storage.locations import locate

    return closing(open_stored(locate(path)))


def take_address(
    first: str | None, rest: Sequence[str], required: str | None, many: bool = False
) -> tuple[str | None, list[str]]:
    """Split positional arguments into the address, if the user has given one, and the others.

    `required` names the argument that must follow the address, and `many` allows several of it.
    """
    if first is None:
        if required:
            raise SettingError(f"{required} is missing. See --help.")
        return None, []
    if rest:
        is_address = not many or looks_like_address(first)
    else:
        is_address = not required and (looks_like_address(first) or names_checkpoint(first))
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
    tls = TLS(cert, key, ca, mutual)
    # A bad file is reported now, before any slow step.
    context_of(tls, server=False)
    return tls


def spaces_here() -> list[discovery.Listing]:
    """The listing of the lowest rank of each space that the user has on this host."""
    by_rank = sorted(discovery.listings(), key=lambda listing: -listing.rank)
    return sorted({one.id: one for one in by_rank}.values(), key=lambda one: one.name)


@dataclass(frozen=True)
class ConnectOptions:
    """Opens the space or the checkpoint that a command's ADDRESS argument stands for."""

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
        address = address or settings.variable("ADDRESS")
        if address:
            return address
        deadline = time.monotonic() + (self.wait or 0)
        found = spaces_here()
        while not found and time.monotonic() < deadline:
            time.sleep(RETRY_SECONDS)
            found = spaces_here()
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
        """Connect to a space in order to look at it. This does not import torch."""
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

    def survey(self, directory: Directory) -> SpaceCatalog:
        """Ask every rank what it holds. With --wait, repeat that until there is a first name."""
        catalog = SpaceCatalog(directory, Locator(directory))
        deadline = time.monotonic() + (self.wait or 0)
        while True:
            catalog.survey(Operation(Lifetime(), self.timeout))
            if directory.names() or time.monotonic() >= deadline:
                return catalog
            time.sleep(RETRY_SECONDS)

    def catalog(self, address: str | None) -> SpaceCatalog | CheckpointCatalog:
        """What a space or a checkpoint holds right now. This does not import torch."""
        if names_checkpoint(address):
            with open_to_inspect(address) as source:
                return source.catalog()
        with self.directory(address) as directory:
            return self.survey(directory)

    @contextmanager
    def source(
        self, address: str | None, *, is_path: bool = False
    ) -> Iterator[tuple[Source, Catalog]]:
        """Open a space or a checkpoint for reading. `is_path` rules out a space."""
        if address is not None and (is_path or names_checkpoint(address)):
            with open_checkpoint(address) as source:
                yield source, source.catalog()
        else:
            with self.client(address) as client:
                from spaces.sources.space import SpaceSource

                yield SpaceSource(client), self.survey(client.directory)

    @contextmanager
    def client(self, address: str | None) -> Iterator[Client]:
        address = self.find(address)
        # A wrong address or token is reported after `wait`, and before torch is loaded.
        with self.directory(address):
            import_without_collector("torch")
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
    """Give a command the connection options, which it receives as its first parameter."""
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
