"""Carries rank 0's made-up token through the rendezvous store, which anyone may be watching.

Each other rank posts a public key, and rank 0 seals the token to each key with HPKE (RFC 9180).
"""

from __future__ import annotations

from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_128_GCM)
_PURPOSE = b"tensor-spaces token"


class Recipient:
    """A key pair that lives for one meeting of the ranks."""

    def __init__(self) -> None:
        self._key = X25519PrivateKey.generate()
        self.public_key = self._key.public_key().public_bytes_raw()

    def open(self, sealed: bytes) -> str:
        return _SUITE.decrypt(sealed, self._key, info=_PURPOSE).decode()


def seal(token: str, public_key: bytes) -> bytes:
    recipient = X25519PublicKey.from_public_bytes(public_key)
    return _SUITE.encrypt(token.encode(), recipient, info=_PURPOSE)
