"""Looks at a process's mappings, and takes away its right to read memory through the kernel."""

import resource
from pathlib import Path

from spaces_core.host import libc


def refuse_kernel_copies(me):
    """As a seccomp filter does, so that torch has to make this process's copies."""

    def refuse(*_):
        raise OSError(38, "Function not implemented")

    libc.can_read_self, libc.read_process = (lambda: False), refuse


def shared_mappings(pid="self"):
    """The size and rights of each export that a process maps, but for the owners' version pages."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    found = ((line.split()[0].split("-"), line.split()[1]) for line in lines if "d:spaces" in line)
    sizes = ((int(end, 16) - int(start, 16), rights) for (start, end), rights in found)
    return [(size, rights) for size, rights in sizes if size > resource.getpagesize()]
