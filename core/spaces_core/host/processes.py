"""Asks the kernel about another process on this host."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal


def state(pid: int) -> Literal["running", "stopped", "dead"]:
    """A process that has ended is dead, even while its parent has not collected it."""
    try:
        with suppress(PermissionError):
            os.kill(pid, 0)
    except ProcessLookupError:
        return "dead"
    with suppress(OSError):
        letter = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1]
        if letter in (b"T", b"t"):
            return "stopped"
        if letter == b"Z":
            return "dead"
    return "running"
