"""Makes sure that a call which raises on one rank still counts there, however early it raises.

Ranks pair their calls by counting them. So a rank that is interrupted in the first line of a call,
or that passes a wrong argument, must still take the call's number and tell the others.
"""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import ParamSpec, Protocol, TypeVar

from spaces_core.errors import SpacesError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class CountedCall(Protocol):
    def give_up(self, error: BaseException) -> None:
        """Take a number, unless the call has one, and tell the other ranks of the error."""


class _ThisThread(threading.local):
    # A call puts itself here as soon as it can `give_up`, and before it takes a number.
    call: CountedCall | None = None


this_thread = _ThisThread()


def counted(
    stand_in: Callable[..., CountedCall],
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Decorates a public function, so that its call gives up whatever the function raises.

    If the function has not made its call yet, `stand_in` makes one from the named arguments.
    """

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(function)
        def wrapper(*args: Arguments.args, **options: Arguments.kwargs) -> Result:
            # Nothing is called before the `try`, so no interrupt can land there. There is an outer
            # call if this one is made by a signal handler.
            outer, this_thread.call = this_thread.call, None
            try:
                return function(*args, **options)
            except BaseException as error:
                if this_thread.call is None:
                    # Arguments that name no open space name no ranks to tell.
                    with suppress(SpacesError, TypeError):
                        named = inspect.signature(function).bind_partial(*args, **options)
                        this_thread.call = stand_in(**named.arguments)
                if this_thread.call is not None:
                    this_thread.call.give_up(error)
                raise
            finally:
                this_thread.call = outer

        return wrapper

    return decorate
