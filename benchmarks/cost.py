"""Calibrated estimates beside measured pulls, and the time that a large estimate takes."""

from __future__ import annotations

import os
import statistics
import time
from typing import Any

import torch.distributed as dist

from benchmarks import placed
from benchmarks.harness import Table, Timings, duration, race, slowest
from spaces import Spaces, dist_run
from spaces.cost import Cluster, calibrate, estimate
from spaces.cost.layout import as_layout
from spaces.cost.models.loading import load_model
from spaces.cost.traffic.flows import Side

RANKS, RANKS_PER_HOST = 4, 2
# The first stays inside the hosts, the second crosses between them, and the third does both.
PULLS = [("tp=2,dp=2", "dp=4"), ("pp=2,tp=2", "tp=2,dp=2"), ("tp=4", "pp=2,dp=2")]
LARGE = [
    ("pp=4,tp=8,dp=32", "tp=4,dp=256", 0),
    ("pp=4,tp=8,dp=32", "tp=4,dp=256", "after"),
    ("pp=16,tp=8,dp=8", "dp=1024", 0),
    ("tp=8,dp=128", "dp=1024", "after"),
]
LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "torch_dtype": "bfloat16",
}


def _rank(config: dict[str, Any], rounds: int) -> tuple[Cluster, Timings, dict[str, int]]:
    os.environ["SPACES_HOST_ID"] = f"host{dist.get_rank() // RANKS_PER_HOST}"
    model, targets, moved = load_model(config), {}, {}
    with Spaces(host="127.0.0.1") as space:
        for source, target in PULLS:
            placed.publish(space, model, Side(as_layout(source), 0), f"{source}/")
            dist.barrier()
            targets[source] = placed.Target(space, model, Side(as_layout(target), 0), f"{source}/")
            routes = targets[source].pull().bytes_by_route
            moved[source] = sum(routes.values()) - routes.get("local", 0)
        cluster = calibrate(space, rounds=rounds)
        pulls = {name: target.pull for name, target in targets.items()}
        timings = race(pulls, rounds, lambda name: targets[name].clear())
        for target in targets.values():
            target.check()
        return cluster, timings, moved


def against_real_pulls(smoke: bool) -> Table:
    # Layers as wide as Llama-3.2-1B's.
    width, layers, rounds = (64, 2, 2) if smoke else (2048, 4, 9)
    config = LLAMA_70B | {"hidden_size": width, "intermediate_size": 4 * width, "vocab_size": 32000}
    config |= {"num_attention_heads": 32, "num_hidden_layers": layers}
    clusters, timings, moved = zip(*dist_run(_rank, RANKS, (config, rounds)))
    header = ["From", "To", "Bytes: predicted, real", "Predicted", "Measured", "Error"]
    note = f"{load_model(config).nbytes / 1e6:.0f} MB on {RANKS} ranks. {clusters[0]}"
    table = Table(header, [], [note])
    for source, target in PULLS:
        predicted = estimate(config, source, target, clusters[0])
        median = statistics.median(slowest(timings)[source])
        nbytes = f"{predicted.bytes_moved:,}, {sum(rank[source] for rank in moved):,}"
        times = duration(predicted.seconds), duration(median)
        table.rows.append(
            [source, target, nbytes, *times, f"{predicted.seconds / median - 1:+.0%}"]
        )
    return table


def planning_time(smoke: bool) -> Table:
    table = Table(["Llama-70B from", "To", "Ranks", "Transfers", "Time to estimate"], [])
    for source, target, start in LARGE[: 1 if smoke else None]:
        started = time.perf_counter()
        found = estimate(LLAMA_70B, source, target, target_rank=start)
        seconds, ranks = time.perf_counter() - started, "separate" if start else "the same"
        table.rows.append([source, target, ranks, f"{found.transfers:,}", duration(seconds)])
    return table
