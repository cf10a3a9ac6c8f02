"""Ray's object store and torch.distributed.rpc, as ways to fetch another process's tensors."""

from __future__ import annotations

import os
import tempfile
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from importlib.util import find_spec

import torch
import torch.distributed as dist
from torch.distributed import rpc

from benchmarks.harness import State

# Set by the benchmark command once it is in a network namespace of its own.
ISOLATED = "BENCHMARKS_ISOLATED"

_served: State = {}


def _serve() -> State:
    return _served


def _on_loopback_only() -> bool:
    """Both rivals listen on every interface with no authentication, so they need isolation."""
    return os.environ.get(ISOLATED) == "1"


def contenders(stack: ExitStack, sources: State, targets: State) -> dict[str, Callable[[], None]]:
    """Functions with which rank 0 fills `targets` from rank 1's `sources`. Both ranks call this."""
    if not _on_loopback_only():
        return {}

    def fill(fetched: State) -> None:
        for name, tensor in fetched.items():
            targets[name].copy_(tensor)

    _start_rpc(stack, sources)
    found = {"torch.rpc": lambda: fill(rpc.rpc_sync("rank1", _serve))}
    if find_spec("ray") is not None:
        fetch = _start_ray(stack, sources) if dist.get_rank() == 0 else dict
        found["Ray"] = lambda: fill(fetch())
    return found


def _start_rpc(stack: ExitStack, sources: State) -> None:
    _served.update(sources)
    os.environ["TP_SOCKET_IFNAME"] = "lo"
    path = [os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "store")]
    dist.broadcast_object_list(path)
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{path[0]}")
    rank = dist.get_rank()
    warnings.filterwarnings("ignore", module="torch.distributed")
    rpc.init_rpc(f"rank{rank}", rank=rank, world_size=2, rpc_backend_options=options)
    stack.callback(dist.barrier)
    stack.callback(rpc.shutdown)


def _start_ray(stack: ExitStack, sources: State) -> Callable[[], State]:
    """Ray at its best: the arrays are in the store already, and a get maps them with no copy."""
    os.environ.update(
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ADDRESS="local",
        RAY_TMPDIR=stack.enter_context(tempfile.TemporaryDirectory()),
    )
    import ray

    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    ray.init(num_cpus=0, include_dashboard=False, logging_level="ERROR")
    stack.callback(ray.shutdown)
    reference = ray.put({name: tensor.numpy() for name, tensor in sources.items()})
    return lambda: {name: torch.from_numpy(array) for name, array in ray.get(reference).items()}
