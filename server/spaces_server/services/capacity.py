"""How much of this process's descriptors and threads its readers may use up.

The job that owns the process comes first: a quarter of `ulimit -n` is never the readers'.
"""

from spaces_core import limits


def grpc_connections() -> int:
    return min(limits.descriptor_share(2), limits.MAX_CONNECTIONS)


def stream_connections() -> int:
    """Each of them has a thread."""
    return min(limits.descriptor_share(4), limits.MAX_STREAM_CONNECTIONS)


def export_connections() -> int:
    """Readers beyond these take another route."""
    return min(limits.descriptor_share(16), limits.MAX_STREAM_CONNECTIONS)


def running_short(newest_descriptor: int) -> bool:
    """The kernel hands out the lowest free number, so all below the newest are in use."""
    return newest_descriptor >= 3 * limits.descriptor_share(4)
