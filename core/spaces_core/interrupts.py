"""Keeps a change whole when a KeyboardInterrupt, or any other signal's exception, lands in it.

Python raises those wherever a function starts or a C call returns, so also on the way into a
`finally` clause's clean-up, or into an `__exit__` that is written in Python.
"""

from collections.abc import Callable
from typing import TypeVar

from spaces_core.errors import SpacesError

Result = TypeVar("Result")


def completely(change: Callable[[], object]) -> None:
    """Make all of a change or none of it. It must do no harm to start the change over."""
    try:
        change()
    except SpacesError:
        raise
    except BaseException:
        change()
        raise


def with_cleanup(work: Callable[[], Result], cleanup: Callable[[], object]) -> Result:
    """`try` and `finally`, for a clean-up that is started over if it is interrupted."""
    try:
        result = work()
        cleanup()
        return result
    except BaseException:
        cleanup()
        raise
