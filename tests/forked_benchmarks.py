"""`python -m benchmarks`, with ranks that need not import torch, which is most of a smoke run."""

import multiprocessing
import os
import sys
from types import SimpleNamespace

from benchmarks.__main__ import main
from spaces.job import spawn

_context = multiprocessing.get_context("forkserver")


def _run(environment, target, args):
    os.environ.clear()
    os.environ.update(environment)
    target(*args)


def _process(target, args):
    return _context.Process(target=_run, args=(dict(os.environ), target, args))


if __name__ == "__main__":
    _context.set_forkserver_preload(["torch._dynamo", "benchmarks.__main__"])
    forking = SimpleNamespace(Pipe=_context.Pipe, Process=_process)
    spawn.multiprocessing = SimpleNamespace(get_context=lambda _: forking)
    sys.exit(main())
