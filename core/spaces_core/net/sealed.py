"""An encrypted socket: a TLS handshake, and then large AES-GCM records.

TLS authenticates both sides and carries fresh keys. It does not carry the data, because its records
have at most 16 KiB and `ssl` takes the GIL for each. A record here is its length and its sealed
bytes. Each direction has its own key, and the nonce is the number of the record, so a record that
was changed, repeated, dropped or reflected fails its check and ends the connection. A connection
that is cut short cannot pass for a whole answer, since every answer ends with a status.
"""

from __future__ import annotations

import mmap
import secrets
import socket
import ssl
import struct
from collections import deque
from collections.abc import Callable

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand

from spaces_core.host import libc
from spaces_core.host.iovec import Vectors
from spaces_core.net.sockets import Socket

LENGTH = struct.Struct("<I")
TAG_BYTES = 16
KEY_BYTES = 16
# Each record costs either side two or three waits for the GIL, of 5 ms each in a busy process.
MAX_RECORD_BYTES = 8 << 20
# A key is replaced once it has sealed this much, well within the bound that TLS 1.3 sets.
BYTES_PER_KEY = 64 << 30


class _Buffer:
    """Room for one record. Making and using it needs no torch call, which would release the GIL."""

    def __init__(self) -> None:
        pages = mmap.mmap(-1, LENGTH.size + MAX_RECORD_BYTES + TAG_BYTES, mmap.MAP_PRIVATE)
        self.bytes, self.address = memoryview(pages), libc.address_of(pages)
        libc.advise_huge_pages(self.address, len(pages))


# A connection has a buffer only while a record is under way.
_idle_buffers: deque[_Buffer] = deque(maxlen=4)


def _take_buffer() -> _Buffer:
    try:
        return _idle_buffers.pop()
    except IndexError:
        return _Buffer()


class _Cipher:
    """Seals or opens the records of one direction, in their order."""

    def __init__(self, key: bytes) -> None:
        self._key, self._aead = key, AESGCM(key)
        self._records = self._bytes = 0

    def seal(self, plain: memoryview, out: memoryview) -> None:
        nonce = self._next_nonce(len(plain))
        self._aead.encrypt_into(nonce, plain, None, out)

    def open(self, sealed: memoryview, out: memoryview) -> None:
        nonce = self._next_nonce(len(out))
        try:
            self._aead.decrypt_into(nonce, sealed, None, out)
        except InvalidTag:
            # `out` may be a user's tensor, which must keep no byte that has failed the check.
            out[:] = bytes(len(out))
            raise ConnectionAbortedError("its bytes were changed on the way") from None

    def _next_nonce(self, nbytes: int) -> bytes:
        if self._bytes >= BYTES_PER_KEY:
            self._key = HKDFExpand(SHA256(), KEY_BYTES, b"tensor-spaces next key").derive(self._key)
            self._aead, self._bytes = AESGCM(self._key), 0
        self._records += 1
        self._bytes += nbytes
        return self._records.to_bytes(12, "little")


class _Record:
    """The bytes from `start` to `end` of a buffer, which are still to be filled or passed on."""

    def __init__(self, nbytes: int) -> None:
        self.buffer, self.start, self.end = _take_buffer(), 0, nbytes

    def rest(self, most: int = 1 << 62) -> Vectors:
        return Vectors.one(self.buffer.address + self.start, min(most, self.end - self.start))

    def whole(self) -> memoryview:
        return self.buffer.bytes[: self.end]

    def release(self) -> None:
        _idle_buffers.append(self.buffer)


class SealedSocket(Socket):
    def __init__(
        self,
        sock: socket.socket,
        tick: float,
        context: Callable[[], ssl.SSLContext],
        server: str | None,
    ) -> None:
        """The caller's side gives the name that it expects in the `server`'s certificate."""
        super().__init__(sock, tick)
        self.survives_frees = libc.can_read_self()
        self._context, self._server = context, server
        self._length = bytearray(LENGTH.size)
        self._length_vectors = self._length_due = libc.vectors_of(self._length)
        self._unsent: _Record | None = None
        self._arriving: _Record | None = None
        self._opened: _Record | None = None

    def start(self, seconds: float) -> None:
        self._sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        keys = self._exchange_keys(seconds)
        to_caller, from_caller = _Cipher(keys[:KEY_BYTES]), _Cipher(keys[KEY_BYTES:])
        if self._server is None:
            self._outgoing, self._incoming = to_caller, from_caller
        else:
            self._outgoing, self._incoming = from_caller, to_caller
        super().start(seconds)

    def _exchange_keys(self, seconds: float) -> bytes:
        """Neither side writes a record before the keys have passed, so TLS reads none of them."""
        serves, context = self._server is None, self._context()
        # TLS gets a second descriptor, so that `cut` can end the handshake through the first.
        with self._sock.dup() as duplicate:
            duplicate.settimeout(seconds)
            with context.wrap_socket(duplicate, serves, server_hostname=self._server) as tls:
                if serves:
                    keys = secrets.token_bytes(2 * KEY_BYTES)
                    tls.sendall(keys)
                    return keys
                keys = tls.recv(2 * KEY_BYTES)
        if len(keys) != 2 * KEY_BYTES:
            raise ConnectionResetError("it has closed the connection")
        return keys

    def send(self, vectors: Vectors, more: bool = False, stable: bool = True) -> int:
        record = self._unsent = self._unsent or self._seal(vectors.before(MAX_RECORD_BYTES), stable)
        before, overhead = record.start, LENGTH.size + TAG_BYTES
        record.start += super().send(record.rest(), more)
        if record.start == record.end:
            self._unsent = None
            record.release()
        # The overhead counts first, so that the caller's last byte is done only with the record.
        return max(record.start - overhead, 0) - max(before - overhead, 0)

    def _seal(self, vectors: Vectors, stable: bool) -> _Record:
        record = _Record(LENGTH.size + vectors.nbytes + TAG_BYTES)
        LENGTH.pack_into(record.buffer.bytes, 0, vectors.nbytes)
        sealed = record.whole()[LENGTH.size :]
        if stable and len(vectors.array) == 1:
            self._outgoing.seal(libc.memory_at(*vectors.array[0].tolist()), sealed)
        else:
            # The cipher would crash on memory that is freed, so the kernel copies it first.
            plain = _Record(vectors.nbytes)
            libc.gather(plain.buffer.address, vectors)
            self._outgoing.seal(plain.whole(), sealed)
            plain.release()
        return record

    def receive(self, vectors: Vectors, likely_there: bool = False) -> int:
        if self._opened is None:
            sealed = self._receive_record(likely_there)
            if sealed is None:
                return 0
            nbytes = sealed.end - TAG_BYTES
            address, room = vectors.array[0].tolist()
            if room >= nbytes:
                out = libc.memory_at(address, nbytes)
            else:
                self._opened = _Record(nbytes)
                out = self._opened.whole()
            self._incoming.open(sealed.whole(), out)
            sealed.release()
            if self._opened is None:
                self.buffered = 0
                return nbytes
        record = self._opened
        filled = vectors.before(record.end - record.start)
        libc.scatter(record.buffer.address + record.start, filled)
        record.start += filled.nbytes
        self.buffered = record.end - record.start
        if not self.buffered:
            self._opened = None
            record.release()
        return filled.nbytes

    def _receive_record(self, likely_there: bool) -> _Record | None:
        """Receive more of the next record, and give the record once all of it is there."""
        if self._arriving is None:
            done = super().receive(self._length_due, likely_there)
            if done < self._length_due.nbytes:
                self._length_due = self._length_due.after(done)
                return None
            self._length_due = self._length_vectors
            (nbytes,) = LENGTH.unpack(self._length)
            if not 0 < nbytes <= MAX_RECORD_BYTES:
                raise ConnectionAbortedError("its bytes were changed on the way")
            self._arriving = _Record(nbytes + TAG_BYTES)
        record = self._arriving
        record.start += super().receive(record.rest(), likely_there=True)
        self.buffered = max(record.start - TAG_BYTES, 0)
        if record.start < record.end:
            return None
        self._arriving = None
        return record

    def receive_any(self, most: int) -> bytes:
        data = bytearray(most)
        return bytes(data[: self.receive(libc.vectors_of(data))])
