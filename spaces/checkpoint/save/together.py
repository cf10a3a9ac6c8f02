"""The rounds of a restore, whose work runs on the caller's thread because it changes the state."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from spaces.checkpoint.save.queue import SaveQueue, queue_for
from spaces.checkpoint.save.rounds import Rounds
from spaces.checkpoint.save.task import SaveTask
from spaces.checkpoint.state.views import SLOWEST_BYTES_PER_SECOND
from spaces_core.errors import SpacesError

if TYPE_CHECKING:
    from spaces.reader import Reader


class Together(NamedTuple):
    """The ranks that save with this `space`. `path` is only for messages."""

    space: Reader | None
    path: object

    def queue(self) -> SaveQueue:
        return queue_for(self.space, ())

    def agree(
        self, work: Callable[[], Any], decide: Callable[[list[Any]], Any], nbytes: int = 0
    ) -> Any:
        """Run `work` on the caller's thread, and give what rank 0 decides from all ranks' results.

        The ranks wait for each other as long as reading `nbytes` may take. If `work` raises, the
        other ranks hear of it, and this rank raises that error as it is.
        """
        task, queue = SaveTask(self.path, "restore"), self.queue()
        result, failure = None, None

        def say() -> Any:
            if failure is not None:
                raise failure
            return result

        def run(rounds: Rounds) -> Any:
            seconds = nbytes / SLOWEST_BYTES_PER_SECOND
            return rounds.round(say, lambda said: [decide(said)] * len(said), seconds)

        try:
            try:
                result = work()
            except Exception as error:
                failure = error
            queue.start(task, queue.read_clocks(), run)
            return task.result()
        except BaseException as error:
            # A task that is stopped before it begins only tells the other ranks.
            task.stop(error)
            with suppress(SpacesError):
                queue.start(task, queue.read_clocks(), run)
            if failure is not None and isinstance(error, Exception):
                raise failure from None
            raise
