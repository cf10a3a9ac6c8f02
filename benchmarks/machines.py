"""Hosts that have a /dev/shm of their own as well as a network. Needs root and util-linux."""

from __future__ import annotations

import ctypes
import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks.hosts import Host, NoNamespacesError, network

_CLONE_FS, _CLONE_NEWNS = 0x200, 0x20000


class Machine(NamedTuple):
    host: Host
    # An idle process that keeps the machine's mounts.
    pid: int

    @property
    def shm(self) -> Path:
        """The machine's /dev/shm, as seen from outside."""
        return Path(f"/proc/{self.pid}/root/dev/shm")

    def enter(self) -> None:
        """Move the calling process here. Threads that it has already started stay behind."""
        self.host.enter()
        libc, folder = ctypes.CDLL(None, use_errno=True), os.getcwd()
        with open(f"/proc/{self.pid}/ns/mnt") as handle:
            if libc.unshare(_CLONE_FS) or libc.setns(handle.fileno(), _CLONE_NEWNS):
                raise OSError(ctypes.get_errno(), "setns failed")
        os.chdir(folder)

    def command(self, *words: object) -> list[str]:
        """A command line that runs on this machine."""
        places = f"--net=/run/netns/{self.host.namespace}", f"--mount=/proc/{self.pid}/ns/mnt"
        return ["nsenter", *places, f"--wd={os.getcwd()}", *map(str, words)]


@contextmanager
def machines(count: int, shm_bytes: int = 1 << 30) -> Iterator[list[Machine]]:
    """Each tmpfs is mounted in a namespace of its own, and is gone with its last process."""
    script = f"mount -t tmpfs -o size={shm_bytes} tmpfs /dev/shm && echo mounted && exec cat"
    with ExitStack() as stack:
        made = []
        for host in stack.enter_context(network(count)):
            try:
                keeper = subprocess.Popen(
                    ["unshare", "--mount", "sh", "-c", script],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                )
            except OSError as error:
                raise NoNamespacesError(str(error)) from None
            # Forked ranks may have inherited the pipe, so closing it would not end the process.
            stack.enter_context(keeper)
            stack.callback(keeper.kill)
            if keeper.stdout is None or not keeper.stdout.readline():
                raise NoNamespacesError("A tmpfs cannot be mounted.")
            made.append(Machine(host, keeper.pid))
        yield made
