"""`spaces doctor`: which routes to each rank are open, why the others are not, and the fix."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import typer
from rich.text import Text

from spaces.cli import options
from spaces.cli.output import count, print_json, print_table, printable, say, spans
from spaces_core import settings
from spaces_core.errors import SpacesError
from spaces_core.host import libc

if TYPE_CHECKING:
    from spaces_client.client import Client
    from spaces_client.directory.peer import Peer
    from spaces_client.routes.base import Route

_ROUTES = ("mapped", "direct", "stream", "grpc")
# By a phrase in the reason that a route gives for being closed.
_FIXES = {
    "another host": "None is needed: between hosts, stream is the fastest route.",
    "PID namespace": "Share the PID and network namespaces of the rank's container, as its user.",
    "Yama": "Run as the rank's user, and start the rank with SPACES_ALLOW_PTRACE=1.",
    "certificate": "List the rank's address in its certificate, with IP: if it is a number.",
    "does not offer": "Allow it in the rank's routes= or SPACES_ROUTES.",
    "no process_vm_readv": "Use Linux, with a seccomp profile that allows process_vm_readv.",
    "SPACES_CUDA_IPC": "To copy from GPU to GPU, set SPACES_CUDA_IPC=1 on both sides.",
    "cannot export": 'Publish `snapshot(model, device="cuda")`, whose memory can be exported.',
    "GPU": "Let the reader see the rank's GPU, and share the rank's IPC namespace.",
    "ulimit": "Raise the rank's `ulimit -n`, or snapshot more tensors in each call.",
    "could not allocate": "Check the rank's free memory, and its `ulimit -f` and `ulimit -v`.",
    "no room": "Raise the rank's `ulimit -n`.",
}
_MAPPED_FIX = "Check that the rank runs and has memory, and share its network namespace."
_NETWORK_FIX = (
    "Check that the rank runs, that no firewall blocks {}, and that its host= or advertise= is an "
    "address that this host can reach."
)


class Finding(NamedTuple):
    """A route that is open has a reason if it leaves out memory that it is meant for."""

    open: bool
    reason: str | None = None
    fix: str | None = None


@options.with_connect_options
def doctor(
    connection: options.ConnectOptions,
    address: options.Address = None,
    as_json: options.Json = False,
) -> None:
    """Try every route, and say how to open the closed ones.

    With no space to try, check this host alone. The status is 1 if a rank has no open route.
    """
    here = options.spaces_here()
    ranks: dict[int, dict[str, Finding]] = {}
    if address or connection.wait or settings.variable("ADDRESS") or len(here) == 1:
        with connection.client(address) as client:
            live = client.locator.survey(client.begin())
            ranks = {p.rank: _examine(client, p, p.rank in live) for p in client.directory.peers}
    host = _examine_host()
    if as_json:
        print_json(
            {
                "host": {"direct": host._asdict()},
                "spaces": [{"name": one.name, "address": one.address} for one in here],
                "ranks": {
                    r: {k: f._asdict() for k, f in found.items()} for r, found in ranks.items()
                },
            }
        )
    elif ranks:
        _tell(ranks)
    else:
        _tell({}, host)
        say(f"You have {count(len(here), 'space')} on this host. Give an address to try its ranks.")
        for one in here:
            say(printable(f"  {one.address}  {one.name}"))
    if not all(any(finding.open for finding in found.values()) for found in ranks.values()):
        raise typer.Exit(1)


def _examine(client: Client, peer: Peer, live: bool) -> dict[str, Finding]:
    if not live:
        cause = str(peer.last_error or "it did not answer in time")
        return dict.fromkeys(
            _ROUTES, Finding(False, cause, _NETWORK_FIX.format(peer.channel.address))
        )
    found = dict.fromkeys(_ROUTES, Finding(False, "SPACES_ROUTES leaves it out", "Add it there."))
    for route in client.router.routes(peer):
        is_open, reason = _try(client, route)
        number = peer.access.stream_port or getattr(peer.access, "tls_stream_port", 0)
        port = f"its stream port, {number}"
        otherwise = _NETWORK_FIX.format(port if route.name == "stream" else peer.channel.address)
        fixes = (fix for phrase, fix in _FIXES.items() if phrase in (reason or ""))
        fix = next(fixes, _MAPPED_FIX if route.name == "mapped" else otherwise)
        found[route.name] = Finding(is_open, reason, reason and fix)
    return found


def _try(client: Client, route: Route) -> tuple[bool, str | None]:
    from spaces_client.plan.copies import NO_COPIES
    from spaces_client.read.schedule import NO_RECORDS
    from spaces_client.routes.base import ReadAttempt
    from spaces_client.routes.mapped.route import MappedRoute

    if route.closed is not None:
        return False, route.closed
    try:
        # A request for nothing goes all the way, and cannot lose a race with an update.
        attempt = ReadAttempt([], NO_COPIES.dest_indices, NO_RECORDS, client.begin())
        route.prepare(NO_COPIES)(attempt)
        refusals = route.refusals(attempt.op) if isinstance(route, MappedRoute) else []
    except SpacesError as error:
        return False, str(error)
    return True, f"but not for all memory: {'; '.join(refusals)}" if refusals else None


def _examine_host() -> Finding:
    """Whether two processes of this user on this host could use the direct route."""
    if not libc.can_read_self():
        return Finding(False, "this system has no process_vm_readv", _FIXES["no process_vm_readv"])
    scope = 0
    with suppress(OSError, ValueError):
        scope = int(Path("/proc/sys/kernel/yama/ptrace_scope").read_text())
    reason = f"Yama's ptrace_scope is {scope}"
    if scope == 0 or (scope < 3 and _may_trace_any()):
        return Finding(True)
    if scope == 1:
        return Finding(False, reason, "Start the ranks with SPACES_ALLOW_PTRACE=1.")
    return Finding(False, reason, "Have kernel.yama.ptrace_scope set to 0 or 1.")


def _may_trace_any() -> bool:
    cap_sys_ptrace = 1 << 19
    with suppress(OSError):
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith("CapEff:"):
                return bool(int(line.split()[1], 16) & cap_sys_ptrace)
    return False


def _tell(ranks: dict[int, dict[str, Finding]], host: Finding | None = None) -> None:
    alike: dict[tuple[str, Finding], list[int]] = {("direct", host): []} if host else {}
    for route in settings.ALL_ROUTES:
        for rank, found in ranks.items():
            if route in found:
                alike.setdefault((route, found[route]), []).append(rank)
    rows: list[list[Text | str]] = []
    for (route, finding), some in alike.items():
        state = Text("open", "green") if finding.open else Text("closed", "yellow")
        rows.append([route, spans(some) or "this host", state, finding.reason or ""])
        if finding.fix:
            rows.append(["", "", "", f"Fix: {finding.fix}"])
    print_table(["route", "ranks", "state", ""], rows)
