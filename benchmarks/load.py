"""Loads into FSDP2 from a folder, a Hugging Face folder and S3, beside stock DCP.

Loads from a running space are measured beside a pull.
"""

from __future__ import annotations

import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from zlib_ng.zlib_ng import crc32

import spaces
from benchmarks import s3
from benchmarks.checkpoints import model
from benchmarks.harness import Contenders, Row, Timings, race, race_reads, slowest

_STOCK, _HF_READER, _FSSPEC = "`dcp.load`", "`HuggingFaceStorageReader`", "DCP over fsspec"
_CHECKED, _UNCHECKED = "a bare read and CRC-32", "a bare read"
_POLICIES = ("in_place", "majority")


def _sharded(width: int, layers: int) -> nn.Module:
    warnings.simplefilter("ignore")
    sharded, mesh = model(width, layers), DeviceMesh.from_group(dist.group.WORLD, "cpu")
    for module in (*sharded.children(), sharded):
        fully_shard(module, mesh=mesh)
    return sharded


def _shards(sharded: nn.Module) -> list[torch.Tensor]:
    return [param.to_local().detach() for param in sharded.parameters()]


def bare_read(tensors: Iterable[torch.Tensor], path: Path, *, checked: bool) -> Callable[[], None]:
    """Write the tensors' bytes to a file, and give a function that only reads them back.

    It uses one thread, and steps that stay in the cache until their CRC is computed.
    """
    memories = [tensor.view(-1).view(torch.uint8).numpy().data for tensor in tensors]
    steps = [one[at : at + (1 << 19)] for one in memories for at in range(0, len(one), 1 << 19)]
    # Starts that are aligned as in memory are the kernel's best case.
    starts = list(accumulate((len(step) + -len(step) % 64 for step in steps), initial=0))
    path.write_bytes(b"".join(bytes(step) + bytes(-len(step) % 64) for step in steps))
    with path.open("rb") as file:
        os.fsync(file)

    def read() -> None:
        with path.open("rb") as file:
            for step, start in zip(steps, starts):
                os.preadv(file.fileno(), [step], start)
                if checked:
                    crc32(step)

    return read


def _race_loads(sharded: nn.Module, contenders: Contenders, rounds: int) -> Timings:
    """Each turn starts from zeros, and must end with the weights that the model has now."""
    shards = _shards(sharded)
    expected = [shard.clone() for shard in shards]

    def check(name: str) -> None:
        if not all(map(torch.equal, shards, expected)):
            raise RuntimeError(f"{name} loaded other bytes")

    return race(contenders, rounds, lambda _: [shard.zero_() for shard in shards], check)


def _stock_load(sharded: nn.Module, path: object) -> None:
    dcp.load(sharded.state_dict(), checkpoint_id=path)


def _on_two_ranks(width: int, layers: int, rounds: int, folder: Path) -> Timings:
    sharded = _sharded(width, layers)
    bare = partial(bare_read, _shards(sharded), folder / f"bare{dist.get_rank()}")
    contenders: Contenders = {_CHECKED: bare(checked=True)}
    for policy in _POLICIES:
        spaces.save(sharded, folder / policy, policy=policy)
        contenders[policy] = partial(spaces.load, sharded, folder / policy)
        contenders[_STOCK + policy] = partial(_stock_load, sharded, folder / policy)
    timings = _race_loads(sharded, contenders, rounds)
    if dist.get_rank() == 0:
        (folder / "hf").mkdir()
        save_file(model(width, layers).state_dict(), folder / "hf" / "model.safetensors")
        # Otherwise the kernel writes the file back during some of the turns.
        with open(folder / "hf" / "model.safetensors", "rb") as file:
            os.fsync(file)
    contenders = {
        "hf": partial(spaces.load, sharded, folder / "hf"),
        _UNCHECKED: bare(checked=False),
    }
    contenders[_HF_READER] = lambda: dcp.load(
        sharded.state_dict(), storage_reader=dcp.HuggingFaceStorageReader(str(folder / "hf"))
    )
    # These turns are so short that scheduling changes them by a quarter, so they need more rounds.
    return timings | _race_loads(sharded, contenders, 4 * rounds)


def _on_four_ranks(width: int, layers: int, rounds: int, path: Path) -> tuple[Timings, float]:
    """Also gives the bytes that this rank reads, over those that it holds."""
    sharded = _sharded(width, layers)
    contenders = {
        "ours": partial(spaces.load, sharded, path),
        _STOCK: partial(_stock_load, sharded, path),
    }
    own = sum(param.to_local().nbytes for param in sharded.parameters())
    return _race_loads(sharded, contenders, rounds), spaces.load(sharded, path).bytes_read / own


def _from_a_space(count: int, rows: int, rounds: int) -> Timings:
    """Rank 1 publishes a model. Rank 0 reads it from outside, with an old reader or a new one."""
    torch.manual_seed(0)
    source, target = (
        nn.ModuleList(nn.Linear(64, rows, bias=False) for _ in range(count)) for _ in range(2)
    )
    with spaces.Spaces() as space, ExitStack() as stack:
        if space.rank == 1:
            space.register_module(source)
        dist.barrier()
        connect = partial(spaces.connect, space.address, space.token)
        warm, fresh = stack.enter_context(connect()), [connect()]
        stack.callback(lambda: fresh.pop().close())

        def prepare(name: str) -> None:
            if name.startswith("first"):
                fresh.pop().close()
                fresh.append(connect())

        tensors = target.state_dict()
        contenders: Contenders = {
            "warm load": partial(spaces.load, tensors, warm),
            "warm pull": partial(warm.pull, tensors),
            "warm module load": partial(spaces.load, target, warm),
            "warm module pull": partial(warm.pull, target),
            "first load": lambda: spaces.load(tensors, fresh[0]),
            "first pull": lambda: fresh[0].pull(tensors),
        }
        return race_reads(contenders, {}, rounds, source.state_dict(), tensors, prepare)


def _beside_pulls(smoke: bool) -> list[Row]:
    sizes = {"8 x 16 MiB": (8, 1 << 16, 15), "2,000 x 16 KiB": (2000, 64, 21)}
    calls = {"warm": "warm", "first": "first call", "warm module": "warm, into a module"}
    rows = []
    for work, size in sizes.items():
        timings = spaces.dist_run(_from_a_space, 2, (4, 4, 2) if smoke else size)[0]
        for call, how in calls.items():
            label = f"{work} `load` from a reader, {how}"
            rows.append(_row(label, timings, f"{call} load", f"{call} pull", "`pull`", 0.9))
        if smoke:
            break
    return rows


def _sizes(smoke: bool) -> tuple[int, int, int]:
    return (64, 2, 2) if smoke else (3000, 20, 5)


def _row(work: str, timings: Timings, ours: str, stock: str, label: str, target: float) -> Row:
    return Row.of(work, {ours: timings[ours], label: timings[stock]}, ours, label, target)


def loads(smoke: bool) -> list[Row]:
    """The files come from the page cache."""
    with tempfile.TemporaryDirectory(prefix="spaces-load-") as scratch:
        two = slowest(spaces.dist_run(_on_two_ranks, 2, (*_sizes(smoke), Path(scratch))))
        path = Path(scratch, "in_place")
        four, shares = zip(*spaces.dist_run(_on_four_ranks, 4, (*_sizes(smoke), path)))
    resharded = f"Load on 4 ranks of a save by 2, each reading {max(shares):.2f} times its bytes"
    return [
        *(_row(f"FSDP2 load, saved `{p}`", two, p, _STOCK + p, _STOCK, 2) for p in _POLICIES),
        Row.of("The first of these, beside reading its bytes alone", two, "in_place", _CHECKED),
        Row.of(resharded, slowest(four), "ours", _STOCK, 2),
        Row.of("Hugging Face folder into FSDP2", two, "hf", _HF_READER, 2),
        Row.of("The same, beside reading its bytes alone", two, "hf", _UNCHECKED),
        *_beside_pulls(smoke),
    ]


def _with_s3(width: int, layers: int, rounds: int) -> Timings:
    sharded = _sharded(width, layers)
    ours, stock = (f"s3://{s3.BUCKET}/{name}" for name in ("ours", "stock"))
    saves = {
        "save": partial(spaces.save, sharded, ours, policy="in_place"),
        "stock save": lambda: dcp.save(sharded.state_dict(), checkpoint_id=stock),
    }
    reads = {
        "load": partial(spaces.load, sharded, ours),
        "stock load": partial(_stock_load, sharded, stock),
    }
    return race(saves, rounds) | _race_loads(sharded, reads, rounds)


def object_store(smoke: bool) -> list[Row]:
    """The server shares the ranks' cores."""
    if not s3.is_installed():
        print(f"S3 is left out: {s3.MISSING}", file=sys.stderr)
        return []
    with s3.serve() as endpoint, mock.patch.dict(os.environ, s3.client_environment(endpoint)):
        timings = slowest(spaces.dist_run(_with_s3, 2, _sizes(smoke)))
    return [
        _row(f"FSDP2 {work} S3", timings, kind, f"stock {kind}", _FSSPEC, 1.5)
        for kind, work in (("save", "save to"), ("load", "load from"))
    ]
