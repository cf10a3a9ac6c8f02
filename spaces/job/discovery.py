"""Lets the user's own tools find the spaces on this host, through a private file for each rank."""

from __future__ import annotations

import json
import logging
import os
import secrets
import stat
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import get_type_hints

from spaces_core import settings
from spaces_core.documents import check_form, parse_json, read_file
from spaces_core.errors import ProtocolError
from spaces_core.net import network

_log = logging.getLogger("spaces")

_MAX_BYTES = 64 << 10
_LOOPBACK = {"localhost", "127.0.0.1", "::1"}


@dataclass(frozen=True)
class Listing:
    """One running rank. `token` is set only if the space made it up; a user's is never written."""

    name: str
    id: str
    rank: int
    address: str
    host: str
    pid: int
    pid_namespace: str
    token: str | None = field(repr=False)
    # Set if the rank listens on all addresses. If not, another user may have its port on loopback.
    loopback_port: int | None

    def is_at(self, address: str) -> bool:
        host, port = network.split_address(address)
        if host in _LOOPBACK and port == self.loopback_port:
            return True
        own_host, own_port = network.split_address(self.address)
        return port == own_port and (host == own_host or {host, own_host} <= _LOOPBACK)


_LISTING_FORM = get_type_hints(Listing)


def _folder() -> Path:
    """The folder of the files. Raises OSError if another user could write to it, as under /tmp."""
    # TMPDIR will not do, because batch systems set it for the job but not for the user's shell.
    folder = Path(settings.variable("RUNTIME_DIR") or f"/tmp/tensor-spaces-{os.getuid()}")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"{folder} is not a folder that only this user can write to")
    return folder


def announce(
    name: str,
    space_id: str,
    rank: int,
    address: str,
    token: str | None,
    *,
    loopback_port: int | None = None,
) -> Path | None:
    """Write the rank's file. A space works without one, so a failure is only logged."""
    host, namespace = network.host_id(), network.pid_namespace()
    listing = Listing(
        name, space_id, rank, address, host, os.getpid(), namespace, token, loopback_port
    )
    try:
        # The space's id has come through the rendezvous store, so it must not choose a path.
        path = _folder() / f"{os.getpid()}-{secrets.token_hex(8)}.json"
        _write(path, json.dumps(asdict(listing)))
    except OSError as error:
        _log.warning("Tools on this host will need the space's address and token: %s", error)
        return None
    return path


def _write(path: Path, text: str) -> None:
    """Write a file that only the user can read, and that has its name only once it is complete."""
    pending = path.with_suffix(".tmp")
    try:
        pending.touch(mode=0o600, exist_ok=False)
        pending.write_text(text)
        os.replace(pending, path)
    except BaseException:
        pending.unlink(missing_ok=True)
        path.unlink(missing_ok=True)
        raise


def listings() -> list[Listing]:
    """The user's ranks that run on this host. Files of dead processes are removed."""
    found, host = [], network.host_id()
    with suppress(OSError):
        for path in sorted(_folder().glob("*.json")):
            with suppress(OSError, ValueError, TypeError, OverflowError):
                fields = parse_json(read_file(path, _MAX_BYTES), str(path), ProtocolError)
                listing = Listing(**check_form(fields, _LISTING_FORM, str(path)))
                network.split_address(listing.address)
                if listing.host != host:
                    continue
                if listing.pid_namespace == network.pid_namespace() and not _runs(listing.pid):
                    path.unlink()
                else:
                    found.append(listing)
    return found


def token_for(address: str) -> str | None:
    """The token of the user's rank at this address, if it runs on this host and has listed one."""
    return next((one.token for one in listings() if one.token and one.is_at(address)), None)


def _runs(pid: int) -> bool:
    """Whether one of the user's processes has this id."""
    try:
        os.kill(pid, 0)
    except (ProcessLookupError, PermissionError):
        return False
    return True
