"""Runs this library beside its baselines, and prints the tables of docs/performance.md."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from collections.abc import Callable
from importlib.util import find_spec

import torch

from benchmarks import (
    casts,
    cold,
    collectives,
    contention,
    cost,
    crowded,
    cuda,
    experts,
    first_calls,
    fleet,
    folders,
    following,
    frameworks,
    fsdp2_sync,
    growth,
    hosts,
    large_save,
    load,
    lora,
    megatron,
    memory,
    pickles,
    reads,
    rivals,
    save,
    scale,
    sglang,
    small_saves,
    snapshots,
    sync,
    torchtitan,
    trainer,
    training,
    transports,
    zero,
    zero_engine,
)
from benchmarks.harness import Row, Table


def _as_table(*parts: Callable[[bool], list[Row]]) -> Callable[[bool], Table]:
    return lambda smoke: Table.of([row for part in parts for row in part(smoke)])


# The parts of the main table.
GROUPS: dict[str, Callable[[bool], list[Row]]] = {
    "large": reads.large,
    "small": reads.small,
    "many": reads.many,
    "cold": cold.cold,
    "sync": sync.sync,
    "casts": casts.casts,
    "fsdp2": fsdp2_sync.from_fsdp2,
    "reshard": training.reshard,
    "save": save.saves,
    "load": load.loads,
    "s3": load.object_store,
    "step": training.step,
}
REPORTS: dict[str, Callable[[bool], Table | str]] = {
    "growth": growth.growth,
    "crowded": _as_table(crowded.beside_other_tensors),
    "fsdp1": large_save.on_one_host,
    "hosts": large_save.on_many_hosts,
    "zero": _as_table(zero.saves),
    "memory": _as_table(memory.speed),
    "replicas": memory.traffic,
    "scale": scale.start_up,
    "collectives": collectives.beside_gloo,
    "cost": cost.against_real_pulls,
    "estimate": cost.planning_time,
    "folders": _as_table(folders.folders),
    "experts": _as_table(experts.experts),
    "first": _as_table(first_calls.calls),
    "first_save": _as_table(small_saves.first_saves),
    "small_saves": _as_table(small_saves.small_saves),
    "commands": _as_table(first_calls.commands),
    "pickles": pickles.without_code,
    "deltas": fleet.deltas,
    "relays": fleet.relays,
    "snapshots": _as_table(snapshots.blocking),
    "follow": _as_table(following.proofs_and_lags),
    "loops": _as_table(contention.beside_loops),
    "turns": _as_table(contention.slow_readers),
    "tls": transports.tls,
    "nixl": transports.nixl,
    "lora": lora.merges,
    "vllm": frameworks.vllm_update,
    "sglang": sglang.updates,
    "torchft": frameworks.torchft_recovery,
    "trainer": trainer.checkpoints,
    "deepspeed": _as_table(zero_engine.saves_and_resumes),
    "megatron": _as_table(megatron.checkpoints),
    "torchtitan": _as_table(torchtitan.checkpoints),
    "cuda": cuda.everything,
}
# The tables that need the package of their name.
_NEEDS_PACKAGE = ("vllm", "sglang", "torchft", "deepspeed", "megatron", "torchtitan", "nixl")


def _report(name: str, smoke: bool) -> object:
    if name == "cuda" and not torch.cuda.is_available():
        return "Left out, for want of a GPU."
    if name in _NEEDS_PACKAGE and find_spec(name) is None:
        return f"Left out, as {name} is not installed."
    try:
        return REPORTS[name](smoke)
    except hosts.NoNamespacesError as error:
        return f"Left out, for want of network namespaces: {error}"


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        help=f"parts of the main table, which is the default ({', '.join(GROUPS)}), other tables "
        f"({', '.join(REPORTS)}), or all",
    )
    parser.add_argument("--smoke", action="store_true", help="tiny sizes, to see that it runs")
    options = parser.parse_args()
    if unknown := set(options.names) - {*GROUPS, *REPORTS, "all"}:
        parser.error(f"no such benchmark: {', '.join(sorted(unknown))}")
    names = [*GROUPS, *REPORTS] if "all" in options.names else options.names or list(GROUPS)
    if rivals.ISOLATED not in os.environ and {"large", "many", "nixl"} & set(names):
        try:
            command = hosts.isolated(sys.executable, "-m", "benchmarks", *sys.argv[1:])
            return subprocess.run(command, env=os.environ | {rivals.ISOLATED: "1"}).returncode
        except hosts.NoNamespacesError as error:
            print(f"Ray, torch.rpc and NIXL are left out, for want of a network namespace: {error}")
    if rows := [row for name in names if name in GROUPS for row in GROUPS[name](options.smoke)]:
        print(Table.of(rows), flush=True)
    for name in filter(REPORTS.__contains__, names):
        print(f"\n## {name}\n\n{_report(name, options.smoke)}", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
