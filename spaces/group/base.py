"""`Group`: one member's part in a call that several processes make together.

Saves, restores, collectives and group pulls all rest on it. Each member numbers its calls, and the
calls with one number belong together. Within a call, the members `exchange` messages in rounds.

There is one rule for failure: a call that fails on one member fails on all, and says why.

- A member whose call raises tells the others with `fail`. Their error names that member. It has the
  same class if that is one of the library's, and is otherwise a `PeerUnavailableError`.
- A call counts however early it raises, or the members would pair the wrong calls from then on.
  `counted` sees to that, even for a wrong argument or an interrupt in the call's first line.
- A member that passes on another member's failure leaves it unchanged.
- A member that is dead, or that has not come by the deadline, is named by those that wait for it.

`MailboxGroup` carries the messages in a space, and `StoreGroup` in a torch.distributed store.
"""

from __future__ import annotations

import functools
import inspect
import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple, ParamSpec, Protocol, TypeVar

from spaces_core.errors import PeerUnavailableError, SpacesError, error_named
from spaces_core.threads.operation import Operation
from spaces_core.wording import list_ranks

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
# Tells whether the member with this rank has done what a wait is for.
IsReady = Callable[[int], bool]

_log = logging.getLogger("spaces")

_TEXT_CHARACTERS = 4000
# A wait is logged once it has lasted this long and has used up half of its time.
_SLOW_SECONDS = 10.0


# The form in which a `Failure` arrives.
FAILURE_FORM = str, str, int | None


class Failure(NamedTuple):
    """An error, in a form that can be sent to the other members."""

    kind: str
    text: str
    errno: int | None = None

    @classmethod
    def of(cls, error: SpacesError, lead: str = "") -> Failure:
        text = (lead + str(error))[:_TEXT_CHARACTERS]
        return cls(type(error).__name__, text, getattr(error, "errno", None))

    @classmethod
    def unavailable(cls, text: str) -> Failure:
        return cls.of(PeerUnavailableError(text))

    def as_error(self) -> SpacesError:
        error = error_named(self.kind, self.text)
        if isinstance(error, OSError):
            error.errno = self.errno
        return error


class Group(ABC):
    """A subclass supplies the transport, and `exchange` on top of it."""

    # Names the call in messages, as "the save" does.
    subject: str
    # What to do about a member that does not come.
    advice = "Check that all ranks are running and make the same calls, or allow a longer timeout."

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        # The first failure that this member has had or has heard of.
        self._failure: Failure | None = None

    def fail(self, error: BaseException) -> None:
        """Tell the other members that the call has failed. Only the first failure counts."""
        if isinstance(error, SpacesError):
            failure = Failure.of(error, f"Rank {self.rank} gave up {self.subject}: ")
        else:
            failure = Failure.unavailable(
                f"Rank {self.rank} was stopped by {error!r} in {self.subject}."
            )
        self.pass_on(failure)
        self._announce_failure()

    def pass_on(self, failure: Failure) -> None:
        """Have `fail` send this failure as it is, because its text already says who is at fault."""
        if self._failure is None:
            self._failure = failure

    def wait_for(self, ranks: Iterable[int], is_ready: IsReady, op: Operation) -> list[int]:
        """Wait until these members are ready. Gives those that were not ready by the deadline."""
        started, has_warned = time.monotonic(), False
        missing = [rank for rank in ranks if not is_ready(rank)]
        while missing:
            waited = time.monotonic() - started
            if waited > _SLOW_SECONDS and op.remaining() < op.timeout / 2 and not has_warned:
                _log.warning("%s It goes on waiting.", self._waited(waited, missing, "in"))
                has_warned = True
            self._sleep(missing, is_ready, op, waited)
            missing = [rank for rank in missing if not is_ready(rank)]
            if not op.remaining():
                break
        return missing

    def too_late(self, ranks: list[int], op: Operation, action: str) -> SpacesError:
        """The error for members that have not done an `action`, such as "to join", in time."""
        return PeerUnavailableError(f"{self._waited(op.timeout, ranks, action)} {self.advice}")

    def _waited(self, seconds: float, ranks: list[int], action: str) -> str:
        who = f"{list_ranks(ranks)} {action} {self.subject}"
        return f"Rank {self.rank} waited {round(seconds, 1):g} s for {who}."

    @abstractmethod
    def _announce_failure(self) -> None:
        """Make `_failure` known to the other members. This may be called more than once."""

    @abstractmethod
    def _sleep(self, missing: list[int], is_ready: IsReady, op: Operation, waited: float) -> None:
        """Wait until one of these members is ready, for a moment at most. Raises as `op` does."""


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
