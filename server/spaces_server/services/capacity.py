"""How much of this process's descriptors and threads its readers may use up.

The job that owns the process comes first: a quarter of `ulimit -n` is never the readers'.
"""

import resource
import sys

from spaces_core import limits


def _descriptors() -> int:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def grpc_connections() -> int:
    return min(_descriptors() // 2, limits.MAX_CONNECTIONS)


def stream_connections() -> int:
    """Each of them has a thread."""
    return min(_descriptors() // 4, limits.MAX_STREAM_CONNECTIONS)


def running_short(newest_descriptor: int) -> bool:
    """The kernel hands out the lowest free number, so all below the newest are in use."""
    return newest_descriptor >= _descriptors() * 3 // 4
