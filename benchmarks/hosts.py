"""Hosts made of network namespaces, joined by veth pairs to a bridge. Needs root and iproute2.

As a program, it runs a command where that sees only loopback.
"""

from __future__ import annotations

import ctypes
import json
import os
import secrets
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

_CLONE_NEWNET = 0x40000000


class NoNamespacesError(Exception):
    """This machine does not let the user make network namespaces."""


def _ip(*arguments: str) -> str:
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


def isolated(*command: str | os.PathLike[str]) -> list[str]:
    """The command in namespaces of its own, where it sees only loopback and leaves no process."""
    user = ["--map-root-user"] if os.geteuid() else []
    private = ["--net", "--pid", "--mount-proc", "--kill-child"]
    start = ["unshare", *user, *private, "sh", "-c", 'ip link set lo up && "$@"', "sh"]
    try:
        subprocess.run([*start, "true"], check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise NoNamespacesError(getattr(error, "stderr", None) or str(error)) from None
    return [*start, *map(os.fspath, command)]


class Host(NamedTuple):
    namespace: str
    address: str

    def enter(self) -> None:
        """Move the calling process here. Threads that it has already started stay behind."""
        with open(f"/run/netns/{self.namespace}") as handle:
            if ctypes.CDLL(None, use_errno=True).setns(handle.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "setns failed")
        os.environ["GLOO_SOCKET_IFNAME"] = "eth0"

    def set_link(self, state: str) -> None:
        _ip("-n", self.namespace, "link", "set", "eth0", state)

    def limit(self, bits_per_second: float) -> None:
        """In both directions: the switch's port sends what this host receives."""
        switch, _, index = self.namespace.rpartition("-")
        bucket = f"rate {bits_per_second:.0f}bit burst 128kb latency 20ms".split()
        for namespace, link in (self.namespace, "eth0"), (switch, f"port{index}"):
            command = ["tc", "-n", namespace, "qdisc", "replace", "dev", link, "root", "tbf"]
            subprocess.run([*command, *bucket], check=True, capture_output=True)

    def received_bytes(self) -> int:
        return self._counted("rx")

    def sent_bytes(self) -> int:
        return self._counted("tx")

    def _counted(self, direction: str) -> int:
        (link,) = json.loads(_ip("-n", self.namespace, "-s", "-j", "link", "show", "eth0"))
        return int(link["stats64"][direction]["bytes"])


@contextmanager
def network(count: int) -> Iterator[list[Host]]:
    """The bridge has a namespace of its own, so nothing here can reach the machine's network."""
    switch = f"spaces-{secrets.token_hex(4)}"
    hosts = [Host(f"{switch}-{index}", f"10.77.0.{index + 1}") for index in range(count)]
    with ExitStack() as stack:
        try:
            for name in (switch, *(host.namespace for host in hosts)):
                _ip("netns", "add", name)
                stack.callback(_ip, "netns", "delete", name)
            _ip("-n", switch, "link", "add", "name", "hub", "up", "type", "bridge")
        except (OSError, subprocess.CalledProcessError) as error:
            raise NoNamespacesError(getattr(error, "stderr", None) or str(error)) from None
        for index, host in enumerate(hosts):
            pair = ("type", "veth", "peer", "name", "eth0", "netns", host.namespace)
            _ip("-n", switch, "link", "add", "name", f"port{index}", *pair)
            _ip("-n", switch, "link", "set", f"port{index}", "master", "hub", "up")
            _ip("-n", host.namespace, "address", "add", f"{host.address}/24", "dev", "eth0")
            _ip("-n", host.namespace, "link", "set", "lo", "up")
            host.set_link("up")
        yield hosts


if __name__ == "__main__":
    try:
        sys.exit(subprocess.run(isolated(*sys.argv[1:])).returncode)
    except NoNamespacesError as error:
        print(f"NOT RUN, for want of a network namespace: {error}", file=sys.stderr)
