"""One save, or one round of a restore, on a thread of its own. Its caller only waits.

Ctrl-C reaches the main thread alone. So it cannot land in the middle of a message, a file or a
lock: the caller stops the task, and the task tells the other ranks and cleans up in order. All that
the caller's thread does here can be interrupted at any point, and repeated.
"""

from __future__ import annotations

import logging
import math
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, TypeVar

from spaces.checkpoint.save.failures import SaveFuture
from spaces.checkpoint.state.local import LocalState
from spaces_core.errors import CheckpointError
from spaces_core.faults import fault_point
from spaces_core.host.buffers import BufferPool
from spaces_core.threads.haste import in_haste
from spaces_core.threads.interrupts import start_thread
from spaces_core.threads.wakeups import Wakeups

Item = TypeVar("Item")
Verb = Literal["save", "restore"]

_log = logging.getLogger("spaces")

# Keeps the buffer of the last background save for the next.
copies = BufferPool(0)
# How long a caller waits for the task that it has stopped, which may be stuck in the file system.
_STOP_SECONDS = 3.0


class SaveTask:
    """`path` and `verb` are only for messages. A `background` task logs its failure."""

    def __init__(self, path: object, verb: Verb = "save", *, background: bool = False) -> None:
        self.path, self.verb, self.background = path, verb, background
        self.future = SaveFuture()
        self.ended = False
        # Whether all ranks have agreed to write.
        self._agreed = False
        # What the work has returned. If it has raised, the future has the `failure`.
        self._outcome: Any = None
        # A state that cannot be saved still takes part, to tell the other ranks so.
        self.state: LocalState | Exception = CheckpointError("The save has no state.")
        # What made the caller give up.
        self.stopped_by: BaseException | None = None
        self._wake: Callable[[], None] | None = None
        self._started, self._changes = threading.Lock(), Wakeups()

    def __str__(self) -> str:
        return f"{self.verb} {'to' if self.verb == 'save' else 'from'} {self.path}"

    def start(self, work: Callable[[], object]) -> None:
        """Run `work` on the task's thread. Only the first call counts."""

        def run() -> None:
            if self._started.acquire(blocking=False):
                try:
                    self._outcome = work()
                except BaseException as error:
                    self._end(error)
                else:
                    self._end(None)

        try:
            start_thread(in_haste(run), "spaces-save")
        except RuntimeError:
            # No thread is to be had, and a task that never ran would hold up all later ones.
            run()

    def begin(self, wake: Callable[[], None] = lambda: None) -> None:
        """Call this before the work reads the caller's state. `wake` makes its waits `check`."""
        self._wake = wake

    def ready_state(self) -> LocalState:
        """The state, with all of its copies made. Raises if it cannot be saved."""
        if isinstance(self.state, Exception):
            raise self.state
        self.state.finish_copies()
        return self.state

    def check(self) -> None:
        if self.stopped_by is not None:
            raise CheckpointError(f"The {self} was stopped by {self.stopped_by!r}.")

    def checked(self, items: Iterable[Item]) -> Iterator[Item]:
        """Yields the items until the task is stopped."""
        for item in items:
            self.check()
            yield item

    def stop(self, error: BaseException) -> None:
        """Once this returns, nothing that the task reads from the state can be committed."""
        if self.stopped_by is None and not self.ended:
            self.stopped_by = error
            fault_point("save.stopped")
            if self._wake is not None:
                self._wake()
                self.wait(_STOP_SECONDS)

    def wait(self, seconds: float = math.inf) -> None:
        self._changes.wait_until(lambda: self.ended, seconds)

    def agree(self) -> None:
        self._agreed = True
        self._changes.notify()

    def await_agreement(self) -> bool:
        """Gives False if the save has ended before the ranks agreed to write it."""
        self._changes.wait_until(lambda: self._agreed or self.ended, math.inf)
        return self._agreed

    def result(self) -> Any:
        self.wait()
        if self.future.failure is not None:
            raise self.future.failure
        return self._outcome

    def _end(self, failure: BaseException | None) -> None:
        # Neither the task nor a traceback may keep the copy's buffer from the next save.
        if isinstance(self.state, LocalState):
            self.state.release()
        self.future.failure = cause = failure
        if self.background and failure is not None:
            if self.stopped_by is None:
                # The program may neither look at the future nor save again.
                _log.error("The %s failed: %s", self, failure)
            while cause is not None:
                traceback.clear_frames(cause.__traceback__)
                cause = cause.__context__
        self.ended = True
        self._changes.notify()
        if failure is None:
            self.future.set_result(self._outcome)
        else:
            self.future.set_exception(failure)
