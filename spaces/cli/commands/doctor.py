"""`spaces doctor`: which routes and relays are closed, which readers are slow, why, and the fix."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import typer
from rich.text import Text

from spaces.cli import options
from spaces.cli.output import count, print_json, print_table, printable, say, spans, table
from spaces.monitoring.overview import Overview, survey
from spaces.monitoring.relays import examine_relays
from spaces_core import settings
from spaces_core.host import libc
from spaces_core.net.obstacles import NETWORK_FIX, NO_PROCESS_VM_READV, Finding

if TYPE_CHECKING:
    from spaces_client.client import Client

_LEFT_OUT = Finding(False, "SPACES_ROUTES leaves it out", "Add it there.")
_USUAL_ROUTES = [route for route in settings.ROUTES if route != "local"]


@options.with_connect_options
def doctor(
    connection: options.ConnectOptions,
    address: options.Address = None,
    as_json: options.Json = False,
) -> None:
    """Try every route and relay, say why readers are slow, and give the fixes.

    With no space to try, check this host alone. The status is 1 if a rank has no open route.
    """
    here = options.spaces_here()
    ranks: dict[int, dict[str, Finding]] = {}
    found, relays = Overview("", "", {}, {}), dict[str, Finding]()
    if address or connection.wait or settings.variable("ADDRESS") or len(here) == 1:
        with connection.client(address) as client:
            ranks = _examine_ranks(client)
            found = survey(client.directory)
            relays = examine_relays(found.readers, client)
    host = _examine_host()
    if as_json:
        spaces = [{"name": one.name, "address": one.address} for one in here]
        by_rank = {rank: _as_dicts(findings) for rank, findings in ranks.items()}
        routes = {"host": _as_dicts({"direct": host}), "spaces": spaces, "ranks": by_rank}
        print_json(routes | {"relays": _as_dicts(relays), "readers": found.readers_as_dicts()})
    elif ranks:
        _print_findings(ranks)
        _print_readers(found, relays)
    else:
        _print_findings({}, host)
        say(f"You have {count(len(here), 'space')} on this host. Give an address to try its ranks.")
        for one in here:
            say(printable(f"  {one.address}  {one.name}"))
    if not all(any(finding.open for finding in tried.values()) for tried in ranks.values()):
        raise typer.Exit(1)


def _as_dicts(findings: dict[str, Finding]) -> dict[str, object]:
    return {route: finding._asdict() for route, finding in findings.items()}


def _examine_ranks(client: Client) -> dict[int, dict[str, Finding]]:
    live, ranks = client.locator.survey(client.begin()), {}
    for peer in client.directory.peers:
        if peer.rank in live:
            tried = client.router.examine(peer, client.begin)
            ranks[peer.rank] = dict.fromkeys(_USUAL_ROUTES, _LEFT_OUT) | tried
        else:
            cause = str(peer.last_error or "it did not answer in time")
            silent = Finding(False, cause, NETWORK_FIX.format(peer.channel.address))
            ranks[peer.rank] = dict.fromkeys(_USUAL_ROUTES, silent)
    return ranks


def _examine_host() -> Finding:
    """Whether two processes of this user on this host could use the direct route."""
    if not libc.can_read_self():
        return Finding(False, *NO_PROCESS_VM_READV)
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


def _print_findings(ranks: dict[int, dict[str, Finding]], host: Finding | None = None) -> None:
    """Print one row for all the ranks on which a route gave the same finding."""
    alike: dict[tuple[str, Finding], list[int]] = {("direct", host): []} if host else {}
    for route in settings.ALL_ROUTES:
        for rank, found in ranks.items():
            if route in found:
                alike.setdefault((route, found[route]), []).append(rank)
    rows: list[list[Text | str]] = []
    for (route, finding), group in alike.items():
        rows += _rows([route, spans(group) or "this host"], finding)
    print_table(["route", "ranks", "state", ""], rows)


def _print_readers(found: Overview, relays: dict[str, Finding]) -> None:
    rows: list[list[Text | str]] = []
    for name, status in found.readers.items():
        if status.relay is not None:
            rows += _rows([name, status.relay.address], relays[name])
    if rows:
        say("", *table(["relay", "address", "state", ""], rows))
    rows = []
    for name, status in found.readers.items():
        for cause in status.causes:
            rows += [[name, cause.reason], ["", f"Fix: {cause.fix}"]]
    if rows:
        say("", *table(["reader", "why it is slow"], rows))


def _rows(subject: list[str], finding: Finding) -> list[list[Text | str]]:
    state = Text("open", "green") if finding.open else Text("closed", "yellow")
    row: list[Text | str] = [*subject, state, finding.reason or ""]
    return [row, ["", "", "", f"Fix: {finding.fix}"]] if finding.fix else [row]
