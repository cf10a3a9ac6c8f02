"""Runs a call under a cap on memory and time, to show that a refusal is quick."""

import resource
import time
from pathlib import Path

import pytest

from tests.ranks import Process

# Only a call that hangs takes this long. The cap on time counts the CPU's, which load leaves alone.
_HANG_SECONDS = 120


def cap(me, memory=256 << 20, seconds=5):
    """Let this process allocate only `memory` more bytes, and use only `seconds` more of CPU."""
    status = Path("/proc/self/status").read_text()
    used = int(status.partition("VmData:")[2].split()[0]) << 10
    for kind, limit in (
        (resource.RLIMIT_DATA, used + memory),
        (resource.RLIMIT_CPU, int(time.process_time() + seconds) + 1),
        (resource.RLIMIT_CORE, 0),
    ):
        resource.setrlimit(kind, (limit, resource.getrlimit(kind)[1]))


def capped(fn, *args, memory=256 << 20, seconds=5):
    """Give the result of `fn(*args)` from a new process under `cap`, or raise what it raised.

    Past the cap on memory, the call gets a `MemoryError`. Past the cap on time, the test fails.
    The modules that `fn` imports as it runs count against both.
    """

    def call(me):
        cap(me, memory, seconds)
        return fn(*args)

    process = Process()
    try:
        process.start(call)
        if process.busy(_HANG_SECONDS):
            pytest.fail("The call hangs.")
        return process.result()
    except EOFError as error:
        if error.__cause__:
            raise
        pytest.fail(f"The call crashed, or took more than {seconds} s of CPU time.")
    finally:
        process.kill()
