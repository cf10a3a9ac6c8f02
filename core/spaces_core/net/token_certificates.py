"""The certificates that follow from a token. docs/reference/protocol.md gives the construction.

Everyone who has the token derives the same private key, which is that of a certificate authority.
Each process has this authority sign a random key of its own, and trusts no other authority. So an
ordinary mutual TLS handshake shows that both sides have the token, and neither side sends it.
"""

from __future__ import annotations

import threading
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
)

# Every certificate names this host, because it shows membership of a space and not an address.
HOST_NAME = "tensor-spaces"

_SALT = b"tensor-spaces authority 1"
_CURVE = ec.SECP256R1()
_AUTHORITY = x509.Name.from_rfc4514_string("CN=tensor-spaces authority")
_MEMBER = x509.Name.from_rfc4514_string(f"CN={HOST_NAME}")
# The certificates are always valid, so that hosts whose clocks differ still trust each other.
_VALID_FROM, _VALID_UNTIL = datetime(2000, 1, 1), datetime(9999, 12, 31)

# Threads that all need the same certificates wait for one derivation.
_deriving = threading.Lock()


class TokenCertificates(NamedTuple):
    """The authority's certificate, and this process's key and certificate, all as PEM."""

    ca: bytes
    key: bytes
    cert: bytes


def certificates_for(token: str) -> TokenCertificates:
    """The first call for a token takes a few tenths of a second, which is what slows a guesser."""
    with _deriving:
        return _derive(token)


def authority_key(token: str) -> bytes:
    authority = x509.load_pem_x509_certificate(certificates_for(token).ca)
    return authority.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)


def comes_from_a_token(certificate: bytes) -> bool:
    """Whether a certificate in DER form claims that the authority of some token has signed it."""
    return x509.load_der_x509_certificate(certificate).issuer == _AUTHORITY


def comes_from(token: str, certificate: bytes) -> bool:
    """Whether the authority of this token has signed a certificate in DER form."""
    authority = x509.load_pem_x509_certificate(certificates_for(token).ca)
    try:
        x509.load_der_x509_certificate(certificate).verify_directly_issued_by(authority)
    except (InvalidSignature, ValueError):
        return False
    return True


@lru_cache(64)
def _derive(token: str) -> TokenCertificates:
    # With 64 more bits than the curve's order has, the remainder is as good as uniform.
    seed = Scrypt(_SALT, length=40, n=1 << 15, r=8, p=3).derive(token.encode())
    secret = int.from_bytes(seed, "big") % (_CURVE.group_order - 1) + 1
    authority, member = ec.derive_private_key(secret, _CURVE), ec.generate_private_key(_CURVE)
    return TokenCertificates(
        ca=_sign(authority, _AUTHORITY, authority, x509.BasicConstraints(ca=True, path_length=0)),
        key=member.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
        cert=_sign(
            authority, _MEMBER, member, x509.SubjectAlternativeName([x509.DNSName(HOST_NAME)])
        ),
    )


def _sign(
    authority: ec.EllipticCurvePrivateKey,
    subject: x509.Name,
    key: ec.EllipticCurvePrivateKey,
    extension: x509.ExtensionType,
) -> bytes:
    builder = (
        x509.CertificateBuilder()
        .issuer_name(_AUTHORITY)
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(_VALID_FROM)
        .not_valid_after(_VALID_UNTIL)
        .add_extension(extension, critical=True)
    )
    return builder.sign(authority, hashes.SHA256()).public_bytes(Encoding.PEM)
