"""Deltas and relays between hosts whose links are limited. Bytes are counted at the interfaces."""

from __future__ import annotations

import multiprocessing
import os
import random
import signal
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

import spaces
from benchmarks import hosts, steps
from benchmarks.harness import Row, Table, Timings, duration
from spaces.cost import Cluster, estimate

_SHARE = 0.02
# Two cores must carry all the links at once.
_DELTA_GBITS, _RELAY_GBITS = 1.0, 0.2

# What the process on one host keeps between calls.
_me = SimpleNamespace(report=None)


def _enter(host: hosts.Host, file: Path) -> int:
    host.enter()
    torch.set_num_threads(1)
    _me.versions = torch.load(file, mmap=True)
    return os.getpid()


def _open(address: str) -> str:
    _me.space = spaces.Spaces(host=address, token="benchmark")
    return _me.space.address


def _snapshot(prefix: str = "", delta: bool = True) -> float:
    """The two versions take turns. Gives the seconds that it blocks."""
    started, version = time.perf_counter(), _me.space.version + 1
    _me.space.snapshot(_me.versions[version % 2], prefix, version=version, delta=delta)
    return time.perf_counter() - started


def _connect(address: str, relay: bool) -> None:
    _me.reader = spaces.connect(address, "benchmark", relay=relay)
    _me.target = {name: torch.zeros_like(tensor) for name, tensor in _me.versions[0].items()}


def _pull(newer: bool = False) -> float:
    _me.report = _me.reader.pull(_me.target, newer_than=_me.report if newer else None)
    return _me.report.seconds


def _check() -> None:
    if steps.changed_share(_me.target, _me.versions[_me.report.version % 2]):
        raise RuntimeError("a pull delivered other bytes")


class _Node(NamedTuple):
    host: hosts.Host
    pool: ProcessPoolExecutor
    pid: int

    def run(self, work: Callable[..., Any], *arguments: object) -> Any:
        return self.pool.submit(work, *arguments).result()


class _Measured(NamedTuple):
    """Of the slowest reader, and of the trainer's interface."""

    seconds: float
    sent: int


class _Fleet(NamedTuple):
    trainer: _Node
    readers: list[_Node]
    shapes: dict[str, list[int]]
    share: float

    @property
    def nbytes(self) -> int:
        return sum(2 * torch.Size(shape).numel() for shape in self.shapes.values())

    def sync(self, readers: list[_Node], newer: bool = False, doomed: float = 0.0) -> _Measured:
        """All pull the next version at once. After `doomed` seconds, a quarter are killed."""
        self.trainer.run(_snapshot)
        before, started = self.trainer.host.sent_bytes(), time.perf_counter()
        pulls = {node: node.pool.submit(_pull, newer) for node in readers}
        if doomed:
            time.sleep(doomed)
            for node in random.sample(readers, len(readers) // 4):
                os.kill(node.pid, signal.SIGKILL)
                del pulls[node]
        for pull in pulls.values():
            pull.result()
        found = _Measured(time.perf_counter() - started, self.trainer.host.sent_bytes() - before)
        for node in pulls:
            node.run(_check)
        return found

    def estimated(self, count: int, gbits: float, **options: Any) -> _Measured:
        cluster = Cluster(1, inter_host_gbits=gbits)
        cost = estimate(
            self.shapes, "dp=1", f"dp={count}", cluster, target_rank=1, dtype="bfloat16", **options
        )
        return _Measured(cost.seconds, cost.ranks[0].bytes_sent)


@contextmanager
def _fleet(smoke: bool, count: int, gbits: float, relay: bool) -> Iterator[_Fleet]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "spaces.space"])
    with ExitStack() as stack:
        network = stack.enter_context(hosts.network(1 + count))
        file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "versions.pt")
        torch.save(versions := steps.two_versions(smoke, _SHARE), file)
        nodes = []
        for host in network:
            host.limit(gbits * 1e9)
            pool = stack.enter_context(ProcessPoolExecutor(1, context))
            nodes.append(_Node(host, pool, pool.submit(_enter, host, file).result()))
        trainer, *readers = nodes
        address = trainer.run(_open, trainer.host.address)
        for reader in readers:
            reader.run(_connect, address, relay)
        shapes = {name: list(tensor.shape) for name, tensor in versions[0].items()}
        yield _Fleet(trainer, readers, shapes, steps.changed_share(*versions))


def _median(runs: list[_Measured]) -> _Measured:
    return _Measured(*map(statistics.median, zip(*runs)))


def deltas(smoke: bool) -> Table:
    rounds = 2 if smoke else 9
    with _fleet(smoke, 1, _DELTA_GBITS, relay=False) as fleet:
        runs = [
            [fleet.sync(fleet.readers, newer) for newer in (False, True)] for _ in range(rounds + 1)
        ]
        full, delta = map(list, zip(*runs[1:]))
        blocked: Timings = {"plain snapshot": [], "delta": []}
        for _ in range(2 * rounds + 2):
            for name, seconds in blocked.items():
                seconds.append(fleet.trainer.run(_snapshot, name, name == "delta"))
                # A training step, in which the comparison ends.
                time.sleep(0.01 if smoke else 0.3)
        for host in fleet.trainer.host, fleet.readers[0].host:
            host.limit(100e9)
        unlimited = _median([fleet.sync(fleet.readers, True) for _ in range(rounds)])
    pulls = {"delta": [run.seconds for run in delta], "full pull": [run.seconds for run in full]}
    blocked = {name: seconds[2:] for name, seconds in blocked.items()}
    table = Table.of(
        [
            Row.of(f"A delta at {_DELTA_GBITS:g} Gbit/s", pulls, "delta", "full pull", 5),
            Row.of("Time that `delta=True` blocks", blocked, "delta", "plain snapshot", 0.83),
        ]
    )
    whole, part = _median(full), _median(delta)
    planned = fleet.estimated(1, _DELTA_GBITS, delta=fleet.share)
    return table._replace(
        notes=[
            f"The step changed {fleet.share:.2%} of {fleet.nbytes / 1e6:.0f} MB. The trainer sent "
            f"{part.sent / 1e6:.2f} MB in place of {whole.sent / 1e6:.0f} MB, which is "
            f"{whole.sent / part.sent:.1f} times fewer bytes (target 20).",
            f"`spaces plan` gives {planned.sent / 1e6:.2f} MB and {duration(planned.seconds)}.",
            "With no limit on the link, a delta covers "
            f"{fleet.nbytes / unlimited.seconds / 1e9:.1f} GB of the model in a second.",
        ]
    )


def relays(smoke: bool) -> Table:
    count, rounds = (4, 1) if smoke else (16, 3)
    with _fleet(smoke, count, _RELAY_GBITS, relay=True) as fleet:
        everyone, runs = fleet.readers, []
        # The first pull plans.
        fleet.sync(everyone)
        for _ in range(rounds):
            runs.append(
                [fleet.sync(everyone[:1]), fleet.sync(everyone), fleet.sync(everyone, True)]
            )
        one, whole, delta = (_median(list(column)) for column in zip(*runs))
        survivors = fleet.sync(everyone, doomed=one.seconds / 2)
    lines = [
        ("1 reader", one, fleet.estimated(1, _RELAY_GBITS)),
        (f"{count} relays", whole, fleet.estimated(count, _RELAY_GBITS, relay=True)),
        (f"{count} relays, {count // 4} of them killed halfway", survivors, None),
        (
            f"{count} relays, with deltas",
            delta,
            fleet.estimated(count, _RELAY_GBITS, relay=True, delta=fleet.share),
        ),
    ]
    header = ["Readers", "Models that the trainer sent", "Slowest reader", "Times one reader's"]
    rows = [
        [
            work,
            f"{run.sent / fleet.nbytes:.2f}",
            duration(run.seconds),
            f"{run.seconds / one.seconds:.2f}",
            f"{plan.sent / fleet.nbytes:.2f} models, {duration(plan.seconds)}" if plan else "",
        ]
        for work, run, plan in lines
    ]
    return Table([*header, "`spaces plan`"], rows)
