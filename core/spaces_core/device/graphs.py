"""Watches the job's CUDA graphs, for the two things that neither CUDA nor torch will tell.

- Whether any thread is capturing. A call that covers all of a device's streams breaks the capture.
- When a graph is replayed. A replay changes memory, and runs none of the hooks of its capture.

torch has no hook for either, so `watch` wraps three methods of `torch.cuda.CUDAGraph`.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.cuda import CUDAGraph

from spaces_core.threads.interrupts import with_cleanup


@dataclass(eq=False)
class Capture:
    """Identifies one capture of a graph. A graph that is captured again gets a new `Capture`."""

    # By `time.monotonic`, or minus infinity for a capture from before `watch`.
    began: float = -math.inf


# Gets a capture and a function that replays it, and must call that function.
ReplayHook = Callable[[Capture, Callable[[], object]], object]

# torch hands out the streams of each priority in turn, from a pool of this size.
_POOL_SIZE = 32

replay_hooks: list[ReplayHook] = []
_captures: WeakKeyDictionary[CUDAGraph, Capture] = WeakKeyDictionary()
# The capture that each thread has under way.
_under_way: dict[int, Capture] = {}

# No capture begins while a thread holds this lock. It also guards the three names below.
_lock = threading.RLock()
_is_watching = False
# The streams that may be capturing.
_streams: list[torch.cuda.Stream] = []
# The actions that wait for a capture to end.
_postponed: list[Callable[[], object]] = []


def watch(device: torch.device) -> None:
    """Start watching, for the rest of the process. `device` is a GPU that the process uses."""
    global _is_watching
    with _lock:
        if _is_watching:
            return
        CUDAGraph.capture_begin = _watched_begin(CUDAGraph.capture_begin)  # type: ignore[method-assign]
        CUDAGraph.capture_end = _watched_end(CUDAGraph.capture_end)  # type: ignore[method-assign]
        # In the base class, the wrapper also sees calls of a `graph.replay` that was bound earlier.
        native: Any = CUDAGraph.__base__
        native.replay = _watched_replay(native.replay)
        _streams.extend(filter(_is_capturing, _torchs_streams(device)))
        _is_watching = True


def _torchs_streams(device: torch.device) -> list[torch.cuda.Stream]:
    """The streams on which a capture may have begun before `watch`."""
    if torch.version.hip:
        # ROCm makes a pool's streams only when they are taken, as each is expensive.
        usual = torch.cuda.graph.default_capture_stream
        return [] if usual is None else [usual]
    # Taking every stream of a pool once leaves torch's round-robin position unchanged.
    least, greatest = torch.cuda.current_stream(device).priority_range()
    priorities = range(greatest, least + 1)
    return [torch.cuda.Stream(device, one) for one in priorities for _ in range(_POOL_SIZE)]


def current_capture() -> Capture | None:
    """The capture that this thread takes part in, or None if that began before `watch`."""
    captures = _under_way.copy()
    # Autograd's threads take part in the capture of the thread that calls `backward`.
    return captures.get(threading.get_ident()) or next(iter(captures.values()), None)


def between_captures(action: Callable[[], object]) -> Callable[[], bool]:
    """Run `action` now, or else once the capture that is under way has ended.

    Returns a function that tells whether the action has run. The caller must poll that function.
    """

    def has_run() -> bool:
        with _lock:
            _run_postponed()
            return action not in _postponed

    with _lock:
        _postponed.append(action)
        _run_postponed()
    return has_run


def _run_postponed() -> None:
    if _postponed:
        _streams[:] = filter(_is_capturing, _streams)
    while _postponed and not _streams:
        _postponed.pop(0)()


def _is_capturing(stream: torch.cuda.Stream) -> bool:
    def ask() -> bool:
        torch.cuda.set_stream(stream)
        return torch.cuda.is_current_stream_capturing()

    # A Ctrl-C must not leave the job's thread on another stream.
    with torch.cuda.device(stream.device):
        return with_cleanup(ask, partial(torch.cuda.set_stream, torch.cuda.current_stream()))


def _watched_begin(begin: Callable[..., None]) -> Callable[..., None]:
    @wraps(begin)
    def capture_begin(graph: CUDAGraph, *arguments: Any, **options: Any) -> None:
        with _lock:
            # A job that captures one graph after another must not postpone an action for ever.
            _run_postponed()
            if (stream := torch.cuda.current_stream()) not in _streams:
                _streams.append(stream)
            # If torch refuses, as for a graph that was not reset, the graph keeps its old capture.
            begin(graph, *arguments, **options)
            _captures[graph] = _under_way[threading.get_ident()] = Capture(time.monotonic())

    return capture_begin


def _watched_end(end: Callable[[CUDAGraph], None]) -> Callable[..., None]:
    @wraps(end)
    def capture_end(graph: CUDAGraph) -> None:
        try:
            end(graph)
        finally:
            _under_way.pop(threading.get_ident(), None)
            # The job may destroy a stream of its own once the capture has ended.
            with _lock:
                _streams[:] = filter(_is_capturing, _streams)

    return capture_end


def _watched_replay(unwatched: Callable[[CUDAGraph], None]) -> Callable[..., None]:
    @wraps(unwatched)
    def replay(graph: CUDAGraph) -> None:
        run: Callable[[], object] = partial(unwatched, graph)
        for hook in list(replay_hooks):
            run = partial(hook, _captures.setdefault(graph, Capture()), run)
        run()

    return replay
