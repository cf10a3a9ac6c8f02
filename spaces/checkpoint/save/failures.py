"""Makes sure that somebody learns of a background save that has failed.

The next save raises such a failure, unless the program has looked at it on some rank. The ranks
decide that together, in the first round of the next save. So either all of them make that save or
none does, and the call counts on every rank.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from spaces_core.errors import CheckpointError
from spaces_core.threads.future import SpacesFuture
from spaces_core.threads.wakeups import Wakeups

# How long the next save waits for a failed save's callbacks, which may look at the failure.
_CALLBACK_SECONDS = 1.0


class SaveFuture(SpacesFuture[Any]):
    """Remembers whether the program has been given its failure."""

    def __init__(self) -> None:
        super().__init__()
        self.failure: BaseException | None = None
        self.was_seen = False
        # Whether a later save has raised the failure.
        self.was_raised = False
        self._callbacks_ended, self._changes = False, Wakeups()

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.was_seen = True
        return error

    def set_exception(self, exception: BaseException | None) -> None:
        try:
            super().set_exception(exception)
        finally:
            self._callbacks_ended = True
            self._changes.notify()

    def await_callbacks(self) -> None:
        self._changes.wait_until(lambda: self._callbacks_ended, _CALLBACK_SECONDS)


class LastOutcome(NamedTuple):
    """What a rank tells the others about its previous save."""

    # Whether that save failed, and the program on this rank knows so.
    is_known_failure: bool = False
    # The message to raise, if it failed and the program on this rank does not know.
    unseen_failure: str | None = None


class FailureLog:
    """One rank's previous save in a group. Only the thread that is inside a save uses it."""

    def __init__(self) -> None:
        # None if that save was not in the background, or if its call raised.
        self._future: SaveFuture | None = None
        self._path = ""
        self._call_raised = False

    def save_began(self, path: object, future: SaveFuture | None) -> None:
        self._path, self._future, self._call_raised = str(path), future, False

    def call_raised(self) -> None:
        """An earlier save that may yet fail unseen stays, for the call after this one."""
        future = self._future
        has_succeeded = future is not None and future.done() and future.failure is None
        if future is None or future.was_seen or has_succeeded:
            self._future, self._call_raised = None, True

    def last_outcome(self) -> LastOutcome:
        """Call it once the previous save has ended."""
        future = self._future
        if future is None or future.failure is None:
            return LastOutcome(is_known_failure=self._call_raised)
        future.await_callbacks()
        if future.was_seen:
            return LastOutcome(is_known_failure=True)
        return LastOutcome(
            unseen_failure=(
                f"The background save to {self._path} failed: {str(future.failure).rstrip('.')}. "
                "Nothing had looked at that failure, so this call raises it and saves nothing. "
                "Remove the cause, and save again."
            )
        )

    def raise_unseen(self) -> None:
        message = self.last_outcome().unseen_failure
        if self._future is not None and message is not None:
            self._future.was_seen = self._future.was_raised = True
            error = CheckpointError(message)
            error.errno = getattr(self._future.failure, "errno", None)
            raise error from self._future.failure


def refuse_after_unseen_failure(outcomes: Sequence[LastOutcome]) -> None:
    """Rank 0's decision, from the outcomes of all ranks."""
    if any(outcome.is_known_failure for outcome in outcomes):
        return
    for outcome in outcomes:
        if outcome.unseen_failure is not None:
            raise CheckpointError(outcome.unseen_failure)
