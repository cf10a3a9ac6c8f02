"""Every call into the C library: system calls on I/O vectors, mappings, and raw addresses.

The kernel reads published memory wherever that is allowed, even inside the holder's own process. If
the holder frees the memory meanwhile, the kernel answers EFAULT where a plain copy would crash.
"""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import socket
import struct
import threading
from contextlib import suppress
from functools import cache
from socket import AF_INET, AF_INET6

from spaces_core.host.iovec import Vectors

# Taking the GIL back costs milliseconds in a busy process, so short copies keep it.
_KEEP_GIL_BYTES = 128 << 10
PEEK_BYTES = _KEEP_GIL_BYTES
HUGE_PAGE = 2 << 20
_MADV_POPULATE_WRITE, _MADV_COLLAPSE = 23, 25
_MREMAP_MAYMOVE = 1
_POLLRDHUP = 0x2000
_PR_SET_PTRACER = 0x59616D61
_SYNC_FILE_RANGE_WRITE = 2
_RETRY = (errno.EAGAIN, errno.EINTR)
_NO_SIGNAL, _MORE = int(socket.MSG_NOSIGNAL), int(socket.MSG_MORE)
_DONT_WAIT, _WAIT_ALL = int(socket.MSG_DONTWAIT), int(socket.MSG_WAITALL)

_Word = ctypes.c_size_t
# struct msghdr with each field widened to a word: name, namelen, iov, iovlen, control, ...
_Message = _Word * 7

_libc = ctypes.CDLL(None, use_errno=True)
_libc_with_gil = ctypes.PyDLL(None, use_errno=True)
for _library in (_libc, _libc_with_gil):
    for _name, _arguments in {
        "process_vm_readv": (ctypes.c_int, _Word, _Word, _Word, _Word, _Word),
        "sendmsg": (ctypes.c_int, ctypes.c_void_p, ctypes.c_int),
        "recvmsg": (ctypes.c_int, ctypes.c_void_p, ctypes.c_int),
        "madvise": (_Word, _Word, ctypes.c_int),
        "mincore": (_Word, _Word, _Word),
        "mmap": (_Word, _Word, ctypes.c_int, ctypes.c_int, ctypes.c_int, _Word),
        "mremap": (_Word, _Word, _Word, ctypes.c_int),
        "munmap": (_Word, _Word),
        "poll": (ctypes.c_char_p, _Word, ctypes.c_int),
        "prctl": (ctypes.c_int, _Word, _Word, _Word, _Word),
        "sync_file_range": (ctypes.c_int, _Word, _Word, ctypes.c_uint),
    }.items():
        getattr(_library, _name).argtypes = _arguments
        getattr(_library, _name).restype = ctypes.c_ssize_t
_new_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


def _failure(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def read_process(pid: int, local: Vectors, remote: Vectors) -> None:
    """Copy a process's `remote` ranges, of less than 2 GiB in all, to the start of `local`."""
    library = _libc_with_gil if remote.nbytes <= _KEEP_GIL_BYTES else _libc
    call = library.process_vm_readv
    done = call(pid, local.address, len(local.array), remote.address, len(remote.array), 0)
    if done != remote.nbytes:
        # A short count means that the copy ran into an unmapped page.
        raise _failure(ctypes.get_errno() if done < 0 else errno.EFAULT)


class _Scratch(threading.local):
    """Each thread's buffer for `peek`."""

    def __init__(self) -> None:
        self.data = bytearray(PEEK_BYTES)
        self.vectors = vectors_of(self.data)


def peek(pid: int, remote: Vectors) -> bytearray:
    """Return a few words of a process's memory, of at most PEEK_BYTES in all."""
    read_process(pid, _scratch.vectors, remote)
    return _scratch.data[: remote.nbytes]


def send_some(fd: int, vectors: Vectors, more: bool = False) -> int:
    """Send on a blocking socket until all is sent or SO_SNDTIMEO passes. Returns the bytes sent.

    With `more`, the kernel holds a last partial packet back for the next call.
    """
    message = _Message(0, 0, vectors.address, len(vectors.array))
    flags = _NO_SIGNAL | (_MORE if more else 0)
    if vectors.nbytes <= _KEEP_GIL_BYTES:
        done = _progress(_libc_with_gil.sendmsg(fd, message, flags | _DONT_WAIT))
        if done:
            return done
    return _progress(_libc.sendmsg(fd, message, flags))


def receive_some(fd: int, vectors: Vectors, likely_there: bool = False) -> int:
    """Receive on a blocking socket until all is in or SO_RCVTIMEO passes. Returns the count.

    If the bytes are `likely_there` already, a first try keeps the GIL and does not wait.
    """
    message, done = _Message(0, 0, vectors.address, len(vectors.array)), -1
    if likely_there and vectors.nbytes <= _KEEP_GIL_BYTES:
        done = _libc_with_gil.recvmsg(fd, message, _DONT_WAIT)
    if done < 0:
        done = _libc.recvmsg(fd, message, _WAIT_ALL)
    if done == 0:
        raise _failure(errno.ECONNRESET)
    return _progress(done)


def _progress(done: int) -> int:
    """The bytes that a socket call moved.

    A timeout or a signal counts as 0, and other errors raise.
    """
    if done < 0 and ctypes.get_errno() not in _RETRY:
        raise _failure(ctypes.get_errno())
    return max(done, 0)


@cache
def can_read_self() -> bool:
    """Whether the kernel lets this process use process_vm_readv on itself."""
    probe = bytearray(b"probe")
    try:
        return peek(os.getpid(), vectors_of(probe)) == probe
    except OSError:
        return False


def gather(address: int, vectors: Vectors) -> None:
    """Copy ranges of this process's memory to `address`, through the kernel if it allows that."""
    if can_read_self():
        read_process(os.getpid(), Vectors.one(address, vectors.nbytes), vectors)
        return
    for start, size in vectors.array.tolist():
        copy_memory(address, start, size)
        address += size


def scatter(address: int, vectors: Vectors) -> None:
    """Copy the bytes at `address` to ranges of this process's memory. This reverses `gather`."""
    if can_read_self():
        read_process(os.getpid(), vectors, Vectors.one(address, vectors.nbytes))
        return
    for start, size in vectors.array.tolist():
        copy_memory(start, address, size)
        address += size


def allow_any_reader() -> None:
    """Let this user's other processes read this one's memory where Yama would refuse."""
    _libc.prctl(_PR_SET_PTRACER, _Word(-1).value, 0, 0, 0)


def advise_huge_pages(address: int, nbytes: int, least: int = 2 * HUGE_PAGE) -> None:
    """Ask for huge pages under fresh memory: its page faults cost more than the copy into it."""
    if nbytes >= least:
        skipped = -address % mmap.PAGESIZE
        _libc.madvise(address + skipped, nbytes - skipped, mmap.MADV_HUGEPAGE)


def collapse_pages(address: int, nbytes: int) -> bool:
    """Move memory onto huge pages now. False if there are none, or before Linux 6.1."""
    return not _libc.madvise(address, nbytes, _MADV_COLLAPSE)


def populate_pages(address: int, nbytes: int) -> bool:
    """Take the faults of a write now, and change no byte. False before Linux 5.14."""
    return not _libc.madvise(address, nbytes, _MADV_POPULATE_WRITE)


def resident_pages(address: int, nbytes: int) -> bytearray:
    """For each page of a range, 0 if it has no memory yet. If the kernel does not say, all have."""
    pages = bytearray(nbytes // mmap.PAGESIZE)
    if _libc.mincore(address, nbytes, address_of(pages)):
        return bytearray(b"\1") * len(pages)
    return pages


def new_memfd(name: bytes) -> int:
    """Make a memory file that can be sealed.

    conda's builds of Python may lack `os.memfd_create`.
    """
    close_on_exec, allow_sealing = 1, 2
    fd: int = _libc.memfd_create(name, close_on_exec | allow_sealing)
    if fd < 0:
        raise _failure(ctypes.get_errno())
    return fd


def map_pages(nbytes: int, fd: int = -1, *, writable: bool = True) -> int:
    """Map the file `fd`, or else private memory, and return the address.

    The caller may close `fd` afterwards. A forked child does not inherit the mapping of a file.
    """
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS if fd < 0 else mmap.MAP_SHARED
    address: int = _libc.mmap(0, nbytes, protection, flags, fd, 0)
    if address == -1:
        raise _failure(ctypes.get_errno())
    advise_huge_pages(address, nbytes)
    if fd >= 0:
        hide_from_forks(address, nbytes)
    return address


def map_again(address: int, nbytes: int) -> int:
    """Map some pages of a shared mapping at a second address, with the same rights."""
    second: int = _libc.mremap(address, 0, nbytes, _MREMAP_MAYMOVE)
    if second == -1:
        raise _failure(ctypes.get_errno())
    return second


def hide_from_forks(address: int, nbytes: int) -> None:
    """Leave these pages unmapped in every child that is forked from now on."""
    _libc.madvise(address, nbytes, mmap.MADV_DONTFORK)


def unmap_pages(address: int, nbytes: int) -> None:
    _libc.munmap(address, nbytes)


def start_writeback(fd: int, offset: int, nbytes: int) -> None:
    """Have the kernel begin to write a range of a file to the disk, without waiting for it."""
    _libc.sync_file_range(fd, offset, nbytes, _SYNC_FILE_RANGE_WRITE)


def disown_port(port: int) -> None:
    """In a forked child: replace each socket on a local port by /dev/null.

    The descriptors stay taken, since inherited objects still refer to them. This makes no Python
    socket object, because that would change the blocking mode, which the parent shares.
    """
    # Both kinds of internet address start with their family and their port.
    wanted = {struct.pack("=H", kind) + port.to_bytes(2, "big") for kind in (AF_INET, AF_INET6)}
    with suppress(OSError), open(os.devnull, "rb") as nothing:
        for fd in map(int, os.listdir("/proc/self/fd")):
            name, size = ctypes.create_string_buffer(4), ctypes.c_uint32(4)
            if not _libc.getsockname(fd, name, ctypes.byref(size)) and name.raw in wanted:
                os.dup2(nothing.fileno(), fd, inheritable=False)


def has_hung_up(fd: int) -> bool:
    """Whether the other end of a Unix socket will send no more. This call keeps the GIL."""
    # struct pollfd
    entry = ctypes.create_string_buffer(struct.pack("ihh", fd, _POLLRDHUP, 0))
    return bool(_libc_with_gil.poll(entry, 1, 0) & 0xFFFFFFFF == 1)


def address_of(buffer: bytes | bytearray | mmap.mmap) -> int:
    """Where a buffer's bytes lie. The caller keeps the buffer alive."""
    if isinstance(buffer, bytes):
        return ctypes.c_void_p.from_buffer(ctypes.c_char_p(buffer)).value or 0
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def vectors_of(buffer: bytes | bytearray) -> Vectors:
    return Vectors.one(address_of(buffer), len(buffer))


# Cutting a view from another costs a fifth of making one. A view cannot begin at address 0.
_FIRST_ADDRESS = 1
_ALL_MEMORY = memoryview((ctypes.c_char * (1 << 62)).from_address(_FIRST_ADDRESS)).cast("B")


def memory_at(address: int, nbytes: int) -> memoryview:
    """A writable view of memory that the caller keeps alive."""
    start = address - _FIRST_ADDRESS
    return _ALL_MEMORY[start : start + nbytes]


def blank_bytes(nbytes: int) -> bytes:
    """Uninitialised bytes, which the caller fills through their address before it shares them."""
    blank: bytes = _new_bytes(None, nbytes)
    return blank


def copy_memory(target: int, source: int, nbytes: int) -> None:
    ctypes.memmove(target, source, nbytes)


_scratch = _Scratch()
