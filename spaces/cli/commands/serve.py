"""`spaces serve`: publish a checkpoint as a space, alone or as one rank of several."""

from __future__ import annotations

import os
import signal
import sys
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from spaces.cli import options
from spaces.cli.output import Terminated, count, print_json, progress_bar, say, size, warn
from spaces.sources.catalog import CheckpointCatalog
from spaces_client.plan.views import View
from spaces_core import settings
from spaces_core.dtypes import ITEMSIZE
from spaces_core.errors import TensorNotFoundError
from spaces_core.geometry.boxes import Box
from spaces_core.net.network import is_loopback
from spaces_core.threads.collector import import_without_collector

if TYPE_CHECKING:
    from spaces.sources.checkpoint import CheckpointSource
    from spaces_server.store.pieces import Shard

# A signal that another thread receives is only handled once the main thread wakes.
_TICK_SECONDS = 0.2
_MAX_PORT = 65535


def _port(text: str | int) -> int:
    # Kubernetes gives every pod such a variable if a Service is named `spaces`.
    if "://" in str(text) and text == os.environ.get("SPACES_PORT"):
        warn(f"SPACES_PORT is {text}, a Service's address, and is ignored. Choose one with --port.")
        return 0
    with suppress(ValueError):
        if 0 <= int(text) <= _MAX_PORT:
            return int(text)
    raise typer.BadParameter(f"{text!r} is not a number from 0 to {_MAX_PORT}")


def serve(
    path: Annotated[
        str, typer.Argument(metavar="PATH", help="A checkpoint's folder, file or URL.")
    ],
    host: Annotated[
        str | None,
        typer.Option("--host", metavar="HOST", help="Where to listen. On one host: loopback."),
    ] = None,
    port: Annotated[
        int,
        typer.Option(
            "--port",
            parser=_port,
            envvar="SPACES_PORT",
            metavar="PORT",
            help="The gRPC port, to which the local rank is added. 0 takes a free one.",
        ),
    ] = 0,
    advertise: Annotated[
        str | None, typer.Option(metavar="HOST[:PORT]", help="How others reach this rank.")
    ] = None,
    prefix: Annotated[str, typer.Option(metavar="TEXT", help="Put this before each name.")] = "",
    dequantize: Annotated[
        bool, typer.Option("--dequantize", help="Apply the scales of fp8 and MXFP4 weights.")
    ] = False,
    as_json: options.Json = False,
    token: options.Token = None,
    ca: options.Ca = None,
    cert: options.Cert = None,
    key: options.Key = None,
    mutual: Annotated[
        bool,
        typer.Option(
            "--tls-mutual", envvar="SPACES_TLS_MUTUAL", help="Demand certificates of readers."
        ),
    ] = False,
    timeout: Annotated[
        float, options.seconds("How long to wait for the other ranks to load.")
    ] = 600.0,
) -> None:
    """Publish a checkpoint as a space.

    Under a launcher, or with RANK, WORLD_SIZE and MASTER_ADDR set, the ranks divide it.
    """
    tls = options.tls_of(ca, cert, key, mutual)
    with suppress(Terminated, KeyboardInterrupt):
        import_without_collector("torch")
        from spaces.job.environment import find_launch
        from spaces.job.identity import find_job
        from spaces.sources.quantized.source import dequantized
        from spaces.space import Spaces, rank_of

        with options.open_checkpoint(path) as stored:
            files = dequantized(stored) if dequantize else stored
            names = len(files.catalog().chunks)
            if not names:
                raise TensorNotFoundError(f"{path} holds no tensor.")
            with _signals_kill():
                job = find_job(None, None, None, None, timeout)
            own = _divide(files.catalog(), job.world_size)[job.rank]
            shards = _load(files, prefix, own)
        with Spaces(
            os.path.basename(os.path.realpath(path)).encode(errors="replace").decode(),
            rank=job.rank,
            world_size=job.world_size,
            store=job.store,
            host=host,
            port=port and port + (find_launch().local_rank or 0),
            advertise=advertise,
            token=token,
            tls=tls,
            timeout=timeout,
        ) as space:
            # All names are published in one step, with empty pieces for what other ranks hold. So a
            # reader that sees any name sees all, and finds a hole where a rank is late or gone.
            rank_of(space).publisher.freeze(shards, 0)
            facts = {"address": space.address, "rank": job.rank, "world_size": job.world_size}
            nbytes = sum(chunk.nbytes for chunk in own)
            del files, stored
            if as_json:
                print_json(facts | {"tensors": names, "bytes": nbytes})
            else:
                say(
                    f"Serving {count(names, 'tensor')} at {space.address}. Rank {job.rank} of "
                    f"{job.world_size} holds {size(nbytes)}. Stop with Ctrl-C or SIGTERM.",
                    *_for_other_hosts(space.address, token),
                )
            while True:
                time.sleep(_TICK_SECONDS)
    # A signal just before the `with` leaves the space open, and the exit would wait for its peers.
    if (lifecycle := sys.modules.get("spaces.job.lifecycle")) is not None:
        lifecycle.close_all(wait=False)


def _for_other_hosts(address: str, token: str | None) -> list[str]:
    """A line on what readers on other hosts still need, if they need anything."""
    needs = ["--host 0.0.0.0"] if is_loopback(address) else []
    if settings.token(token) is None:
        needs.append("a SPACES_TOKEN that they also have")
    return [f"For readers on other hosts, start again with {' and '.join(needs)}."] if needs else []


class _Chunk(NamedTuple):
    nbytes: int
    # Tied weights that were saved once are served from one memory, so readers fetch them once.
    names: list[str]
    box: Box


def _divide(catalog: CheckpointCatalog, world_size: int) -> list[list[_Chunk]]:
    """Each rank's chunks. The largest one that is left goes to the rank with the fewest bytes."""
    chunks: dict[Hashable, _Chunk] = {}
    for name, boxes in catalog.chunks.items():
        for box in boxes:
            new = _Chunk(box.volume * ITEMSIZE.get(catalog.infos[name].dtype, 1), [], box)
            chunks.setdefault(catalog.place_of(name, box), new).names.append(name)
    shares: list[list[_Chunk]] = [[] for _ in range(world_size)]
    loads = [0] * world_size
    for chunk in sorted(chunks.values(), reverse=True):
        # Every rank takes a scalar, which has no empty piece by which a rank could name it.
        takers = [loads.index(min(loads))] if chunk.box.length else range(world_size)
        for rank in takers:
            shares[rank].append(chunk)
            loads[rank] += chunk.nbytes
    return shares


def _load(files: CheckpointSource, prefix: str, own: list[_Chunk]) -> list[Shard]:
    from spaces.adapters.shards import LocalShards
    from spaces.publish.publisher import shards_of
    from spaces_client.client import Meter, batch_of
    from spaces_core.host.tensors import allocate, check_dense, torch_dtype

    infos = {name: files.catalog().infos[name] for name in files.catalog().chunks}
    held = {name: LocalShards(i.shape, torch_dtype(i.dtype), []) for name, i in infos.items()}
    views, tensors = [], []
    for _, names, box in own:
        tensor = allocate(box.length, held[names[0]].dtype)
        check_dense(tensor, f"{names[0]!r} in {files}")
        views.append(View.of_box(infos[names[0]], box))
        tensors.append(tensor)
        for name in names:
            held[name].boxes.append((box, tensor))
    with progress_bar("Loading") as progress:
        files.fill(batch_of(views, tensors), files.begin(), meter=Meter(progress))
    return [shard for name, local in held.items() for shard in shards_of(prefix + name, local)]


@contextmanager
def _signals_kill() -> Iterator[None]:
    """Let a signal end the process at once. Python's handlers cannot run while torch waits."""
    handlers = {n: signal.signal(n, signal.SIG_DFL) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
