"""How many of this process's descriptors and threads its readers may use up.

The job that runs in the process comes first, so readers never get the last quarter of `ulimit -n`.
"""

from spaces_core import limits


def grpc_connections() -> int:
    return min(limits.descriptor_share(2), limits.MAX_GRPC_CONNECTIONS)


def stream_connections() -> int:
    """Each stream connection also takes a thread."""
    return min(limits.descriptor_share(4), limits.MAX_STREAM_CONNECTIONS)


def mapped_connections() -> int:
    """A reader that finds no room on the mapped route takes another route."""
    return min(limits.descriptor_share(16), limits.MAX_STREAM_CONNECTIONS)


def running_short(newest_descriptor: int) -> bool:
    """Whether three quarters of the descriptors are in use.

    The kernel hands out the lowest free number, so all numbers below the newest are in use.
    """
    return newest_descriptor >= 3 * limits.descriptor_share(4)
