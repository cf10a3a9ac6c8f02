"""`python -m benchmarks`, with ranks that need not import torch, which is most of a smoke run."""

import multiprocessing
import os
import sys

from torch.multiprocessing.spawn import start_processes

from benchmarks.__main__ import main
from spaces.job import spawn


def _run(rank, environment, target, args):
    os.environ.clear()
    os.environ.update(environment)
    target(rank, *args)


def _fork(target, args, join):
    arguments = dict(os.environ), target, args
    return start_processes(_run, arguments, join=join, start_method="forkserver")


if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(["torch._dynamo", "benchmarks.__main__"])
    spawn.start_processes = _fork
    sys.exit(main())
