"""Real rank processes that a test drives step by step, and can kill or freeze.

They are forked from a server that has already imported torch, so each starts in milliseconds.
"""

import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import cloudpickle
import torch
import torch.distributed as dist

from spaces import Spaces
from spaces_core.faults import inject

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "pytest",
        "hypothesis.strategies",
        "torch._dynamo",
        "torch.distributed.checkpoint",
        "torch.distributed.fsdp",
        "torch.distributed.tensor.parallel",
        "torch.profiler",
        "spaces.checkpoint.dcp_planner",
        "spaces.checkpoint.loading",
        "spaces.checkpoint.saving",
        "spaces.checkpoint.series",
        "spaces.cli",
        "spaces.collectives",
        "tests.ranks",
    ]
)
# A full collection would walk all of torch, and in a forked process copy its pages as well.
gc.freeze()


def _serve(pipe, environment):
    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    me = SimpleNamespace()
    while True:
        try:
            message = pipe.recv_bytes()
        except EOFError:
            os._exit(0)
        try:
            fn, args = cloudpickle.loads(message)
            reply = cloudpickle.dumps((True, fn(me, *args)))
        except BaseException as error:
            try:
                reply = cloudpickle.dumps((False, (error, traceback.format_exc())))
                cloudpickle.loads(reply)
            except Exception:
                reply = cloudpickle.dumps((False, (RuntimeError(error), traceback.format_exc())))
        sys.stdout.flush()
        pipe.send_bytes(reply)


class Process:
    """Runs `fn(me, *args)`, where `me` is a namespace that lasts from one call to the next."""

    def __init__(self, context=_context, **environment):
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, os.environ | environment))
        self._process.start()
        self.pid = self._process.pid
        theirs.close()

    def start(self, fn, *args):
        self._pipe.send_bytes(cloudpickle.dumps((fn, args)))

    def busy(self, seconds=0.0):
        return not self._pipe.poll(seconds)

    def result(self):
        ok, value = cloudpickle.loads(self._pipe.recv_bytes())
        if ok:
            return value
        raise value[0] from RuntimeError(f"in process {self.pid}:\n{value[1]}")

    def run(self, fn, *args):
        self.start(fn, *args)
        return self.result()

    def freeze(self):
        """The signal takes effect later, and until then any thread may still answer."""
        os.kill(self.pid, signal.SIGSTOP)
        deadline = time.monotonic() + 5
        while time.monotonic() < deadline:
            with suppress(OSError):
                stats = [path.read_text() for path in Path(f"/proc/{self.pid}/task").glob("*/stat")]
                if all(stat.rpartition(") ")[2][0] in "TZ" for stat in stats):
                    return
            time.sleep(0.001)

    def thaw(self):
        os.kill(self.pid, signal.SIGCONT)

    def kill(self):
        self._process.kill()
        self._process.join()
        self._pipe.close()


def inject_for_good(me, point, action):
    """Inject a fault into a process for as long as it lives."""
    vars(me).setdefault("faults", ExitStack()).enter_context(inject(point, action))


class Here:
    """The test's own process, with a Process's `run`."""

    def __init__(self, **attributes):
        self.me = SimpleNamespace(**attributes)

    def run(self, fn, *args):
        return fn(self.me, *args)


class Job(list):
    """Processes in rank order."""

    def run(self, fn, *args):
        """Run on all at once. Gives the results in order, or raises the first failure."""
        for process in self:
            process.start(fn, *args)
        results = {}
        while len(results) < len(self):
            for index, process in enumerate(self):
                if index not in results and not process.busy(0.005):
                    results[index] = process.result()
        return [results[index] for index in range(len(self))]


def _open(me, path, rank, world_size, options):
    me.rank, me.world_size = rank, world_size
    store = dist.FileStore(path, -1)
    if rank:
        # Only one rank can have the port, and readers connect to rank 0.
        options.pop("port", None)
    me.space = Spaces(store=store, rank=rank, world_size=world_size, **options)


def _init_group(me, path, rank, world_size):
    me.rank, me.world_size = rank, world_size
    store, timeout = dist.FileStore(path, -1), timedelta(seconds=60)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size, timeout=timeout)


class Lab:
    """Starts processes and spaces for a test, and ends them all afterwards."""

    def __init__(self):
        self._folder = tempfile.TemporaryDirectory()
        self._processes, self._readers, self._stores = [], [], 0

    def store_path(self):
        self._stores += 1
        return os.path.join(self._folder.name, f"store-{self._stores}")

    def process(self, context=_context, **environment):
        self._processes.append(Process(context, **environment))
        return self._processes[-1]

    def keep(self, reader):
        """Close a space or a reader when the test ends."""
        self._readers.append(reader)
        return reader

    def group(self, world_size):
        """Processes with `me.rank` and a gloo process group, and no space yet."""
        job, path = Job(self.process() for _ in range(world_size)), self.store_path()
        for rank, process in enumerate(job):
            process.start(_init_group, path, rank, world_size)
        for process in job:
            process.result()
        return job

    def job(self, world_size, **options):
        """Processes with `me.rank` and `me.space`, and no process group."""
        job = Job(self.process() for _ in range(world_size))
        return self.open(job, **options)

    def open(self, job, **options):
        path = self.store_path()
        for rank, process in enumerate(job):
            process.start(_open, path, rank, len(job), options)
        for process in job:
            process.result()
        return job

    def space(self, world_size, **options):
        """A space whose rank 0 is the test's process. Gives it, and ranks 1 and up."""
        others, path = Job(self.process() for _ in range(1, world_size)), self.store_path()
        for rank, process in enumerate(others, 1):
            process.start(_open, path, rank, world_size, options)
        here = Here()
        here.run(_open, path, 0, world_size, options)
        self.keep(here.me.space)
        for process in others:
            process.result()
        return here.me.space, others

    def close(self):
        for process in self._processes:
            process.kill()
        with ThreadPoolExecutor(max(1, len(self._readers))) as pool:
            list(pool.map(lambda reader: reader.close(), self._readers))
        self._folder.cleanup()


class Groups:
    """Process groups by size, shared between tests. A failure may leave a rank in a collective."""

    def __init__(self):
        self._lab, self._jobs = Lab(), {}

    def __call__(self, world_size):
        if world_size not in self._jobs:
            self._jobs[world_size] = self._lab.group(world_size)
        return self._jobs[world_size]

    def reset(self):
        self._lab.close()
        self.__init__()
