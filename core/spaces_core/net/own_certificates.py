"""The user's own certificates, and the `ssl` contexts that are made of them."""

from __future__ import annotations

import codecs
import os
import ssl
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from spaces_core.arguments import expect
from spaces_core.documents import read_file
from spaces_core.errors import SettingError, SpacesError


@dataclass(frozen=True)
class TLS:
    """Your own PEM files, to encrypt with in place of the token. Pass it as `tls=`.

    Each rank and each reader makes its own. It cannot be changed afterwards.

    Args:
        cert: The path of this process's certificate. A rank or a relay needs one.
        key: The path of that certificate's private key, which must not be encrypted.
        ca: The path of the authority that verifies the other side. By default, the system's public
            authorities do.
        mutual: Whether a rank talks only to clients that show a certificate signed by `ca`.
    """

    cert: str | os.PathLike[str] | None = None
    key: str | os.PathLike[str] | None = None
    ca: str | os.PathLike[str] | None = None
    mutual: bool = False

    def __post_init__(self) -> None:
        for name in ("cert", "key", "ca"):
            path = getattr(self, name)
            if not isinstance(path, os.PathLike):
                expect(path, str, name, optional=True)
        if (self.cert is None) != (self.key is None):
            raise SettingError("TLS needs cert and key together.")
        if self.mutual and (self.ca is None or self.cert is None):
            raise SettingError("Mutual TLS needs cert, key and ca.")


class MissingFileError(SpacesError, FileNotFoundError):
    """A file that a setting names does not exist."""

    __str__ = OSError.__str__


def read_pem(path: str | os.PathLike[str] | None) -> bytes | None:
    try:
        return None if path is None else read_file(Path(path)).removeprefix(codecs.BOM_UTF8)
    except FileNotFoundError as error:
        raise MissingFileError(
            error.errno, "TLS needs this PEM file. Check its path", error.filename
        ) from None


def new_context(*, server: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    if server:
        # No session is ever resumed.
        context.num_tickets = 0
    return context


def context_of(tls: TLS, *, server: bool) -> ssl.SSLContext:
    """The SSL context of the stream route. This raises if a file cannot be used."""
    return _context(tls, server, *map(read_pem, (tls.cert, tls.key, tls.ca)))


@lru_cache(8)
def _context(tls: TLS, server: bool, *_contents: bytes | None) -> ssl.SSLContext:
    """The files' contents are part of the cache's key, so that a renewed certificate is used."""
    context = new_context(server=server)
    # As in gRPC, `ca` may be an intermediate authority.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if server and tls.mutual:
        context.verify_mode = ssl.CERT_REQUIRED
    try:
        if tls.cert is not None:
            what = f"{tls.cert} and {tls.key} are not a certificate and its key"
            # Without a password, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(tls.cert, tls.key, password=b"")
        if tls.ca is not None:
            what = f"{tls.ca} is not an authority's certificate"
            context.load_verify_locations(tls.ca)
        elif not server:
            context.load_default_certs()
    except ssl.SSLError as error:
        raise SettingError(
            f"{what} ({error.reason or 'unreadable'}). Pass unencrypted PEM files."
        ) from None
    return context
