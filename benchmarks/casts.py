"""The most common sync of all: a trainer's fp32 weights into a generator's bf16 weights."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import torch
import torch.distributed as dist

from benchmarks.harness import Contenders, Row, State, Timings, race
from benchmarks.reads import small_tensors
from spaces import Spaces, dist_run
from spaces_core.host import libc
from spaces_core.host.iovec import Vectors
from spaces_core.host.memory import host_pages
from spaces_core.settings import CORES

_LOCAL, _ONE_THREAD = "a local cast", "a local cast on one thread"
_BARE, _UNCAST = "bare `process_vm_readv` and casts", "the same into fp32"
_BLOCK_ELEMENTS = 1 << 20


def _llama(layers: int, width: int) -> State:
    """The weights of a Llama with grouped queries and a head of its own."""
    inner, keys, vocabulary = width * 11 // 4, width // 4, width * 125 // 4
    layer = {"q": (width, width), "k": (keys, width), "v": (keys, width), "o": (width, width)}
    layer |= {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    shapes: dict[str, tuple[int, ...]] = {"embedding": (vocabulary, width)}
    for index in range(layers):
        shapes |= {f"{index}.{name}": shape for name, shape in layer.items()}
        shapes |= {f"{index}.input_norm": (width,), f"{index}.attention_norm": (width,)}
    shapes |= {"norm": (width,), "head": (vocabulary, width)}
    torch.manual_seed(0)
    return {name: torch.rand(shape) for name, shape in shapes.items()}


def _small(count: int) -> State:
    return small_tensors(count)[0]


def _bare(stack: ExitStack, pid: int, addresses: list[int], targets: State) -> partial[None]:
    """Live memory of another process can only be had through the kernel, so this is the limit."""
    blocks = [
        (Vectors.one(address + 4 * _BLOCK_ELEMENTS * index, 4 * len(block)), block)
        for address, target in zip(addresses, targets.values())
        for index, block in enumerate(target.view(-1).split(_BLOCK_ELEMENTS))
    ]
    buffers = [host_pages(4 * _BLOCK_ELEMENTS).view(torch.float32) for _ in range(CORES)]
    pool = stack.enter_context(ThreadPoolExecutor(CORES))

    def work(thread: int) -> None:
        buffer = buffers[thread]
        here = Vectors.one(buffer.data_ptr(), buffer.nbytes)
        for there, block in blocks[thread::CORES]:
            libc.read_process(pid, here, there)
            block.copy_(buffer[: len(block)])

    return partial(lambda: list(pool.map(work, range(CORES))))


def _casts(make: Callable[[], State], rounds: int) -> tuple[Timings, int]:
    """Rank 1 holds the weights, and rank 0 pulls them."""
    state, is_reader = make(), dist.get_rank() == 0
    expected = {name: tensor.bfloat16() for name, tensor in state.items() if is_reader}
    narrow = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    wide = {name: torch.zeros_like(state[name]) for name in narrow}
    # A trainer has torch's default, a thread for each core.
    torch.set_num_threads(CORES)
    holder = [os.getpid(), [tensor.data_ptr() for tensor in state.values()]]
    dist.broadcast_object_list(holder, 1)
    with ExitStack() as stack:
        near = stack.enter_context(Spaces("near"))
        far = stack.enter_context(Spaces("far", routes=["stream"]))
        if not is_reader:
            near.register_state_dict(state)
            near.snapshot(state, "frozen.")
            far.register_state_dict(state)
        local = partial(torch._foreach_copy_, list(narrow.values()), list(state.values()))
        contenders: Contenders = {
            "live": partial(near.pull, narrow, cast=True),
            "snapshot": partial(near.pull, narrow, "frozen.", cast=True),
            "stream": partial(far.pull, narrow, cast=True),
            _UNCAST: partial(far.pull, wide),
            _BARE: _bare(stack, *holder, narrow),
            _LOCAL: local,
            _ONE_THREAD: local,
        }
        if not is_reader:
            return race(dict.fromkeys(contenders, int), rounds), 0

        def reset(name: str) -> None:
            torch.set_num_threads(1 if name == _ONE_THREAD else CORES)
            torch._foreach_zero_(list((wide if name == _UNCAST else narrow).values()))

        def check(name: str) -> None:
            found, wanted = (wide, state) if name == _UNCAST else (narrow, expected)
            if not all(torch.equal(_words(found[key]), _words(wanted[key])) for key in state):
                raise RuntimeError(f"{name} delivered other bytes")

        return race(contenders, rounds, reset, check), sum(one.nbytes for one in state.values())


def _each_cast(models: Sequence[Callable[[], State]], rounds: int) -> list[tuple[Timings, int]]:
    return [_casts(make, rounds) for make in models]


def _words(tensor: torch.Tensor) -> torch.Tensor:
    """torch compares long integers several times as fast as bf16."""
    return tensor.view(torch.int64)


def casts(smoke: bool) -> list[Row]:
    layers, width, count, rounds = (1, 64, 20, 2) if smoke else (15, 1024, 2000, 5)
    models = partial(_llama, layers, width), partial(_small, count)
    (timings, nbytes), (small, _) = dist_run(_each_cast, 2, (models, rounds))[0]
    work = f"{nbytes / 1e6:.0f} MB of fp32 into bf16"
    lines = [
        (f"{work}, live, same host", "live", _LOCAL, 0.6),
        (f"{work}, live, same host", "live", _ONE_THREAD, None),
        (f"{work}, live, same host", "live", _BARE, None),
        (f"{work}, the limit: {_BARE}", _BARE, _LOCAL, None),
        (f"{work}, snapshot, same host", "snapshot", _LOCAL, 0.6),
        (f"{work}, live, on `stream`", "stream", _UNCAST, 1.0),
    ]
    rows = [Row.of(work, timings, ours, theirs, target) for work, ours, theirs, target in lines]
    work = f"{count:,} x 16 KiB of fp32 into bf16"
    return [
        *rows,
        Row.of(f"{work}, live, same host", small, "live", _LOCAL),
        Row.of(f"{work}, snapshot, same host", small, "snapshot", _LOCAL),
        Row.of(f"{work}, live, on `stream`", small, "stream", _UNCAST),
    ]
