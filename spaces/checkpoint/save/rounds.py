"""The rounds of a save or a restore: each rank does some work, and rank 0 decides what follows."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import msgpack
import torch

from spaces.adapters.shards import LocalShards
from spaces.checkpoint.save.task import SaveTask
from spaces.publish.messages import unpack
from spaces_core.errors import CheckpointError, SpacesError
from spaces_core.geometry.boxes import Box
from spaces_core.threads.collector import without_collector

if TYPE_CHECKING:
    from spaces.group.mailbox_group import Decide


Result = TypeVar("Result")


class Rounds:
    """The rounds of a single rank, which needs no space. `GroupRounds` has those of several."""

    rank, size = 0, 1
    # The errors of `work` that need no explanation here.
    _explained: tuple[type[Exception], ...] = (SpacesError,)

    def __init__(self, task: SaveTask) -> None:
        self.task = task
        task.begin()

    def round(self, work: Callable[[], Any], decide: Decide, seconds: float = 0.0) -> Any:
        """Run `work` on each rank, and `decide` on rank 0. `seconds` is added to the timeout.

        The results of both travel as msgpack, so their lists and records arrive as plain tuples.
        """
        message = self._attempt(lambda: msgpack.packb(work()))
        return unpack(self._decide(decide, [message])[0])

    def round_as_is(self, work: Callable[[], Any], decide: Decide, seconds: float = 0.0) -> Any:
        """Like `round`, but a single rank hands its results to itself without packing them."""
        if self.size > 1:
            return self.round(work, decide, seconds)
        return self._attempt(partial(decide, [self._attempt(work)]))[0]

    def share(self, tensors: Mapping[str, LocalShards]) -> None:
        """Let the other ranks fetch these tensors, which stay unchanged until the save ends."""

    def fetch(self, wanted: Sequence[tuple[str, Box, torch.Tensor]]) -> None:
        """Fill each tensor with that box of what the ranks `share` under that key."""
        raise NotImplementedError("A single rank holds all of its own tensors.")

    def canceller(self) -> Callable[[], None]:
        """A check for a wait that begins now, which raises once the save cannot succeed."""
        return self.task.check

    def _decide(self, decide: Decide, messages: list[bytes]) -> list[bytes]:
        def answer() -> list[bytes]:
            received = without_collector(lambda: list(map(unpack, messages)))
            return list(map(msgpack.packb, decide(received)))

        return self._attempt(answer)

    def _attempt(self, work: Callable[[], Result]) -> Result:
        self.task.check()
        try:
            return work()
        except self._explained:
            raise
        except Exception as error:
            raise self._explain(error) from error

    def _explain(self, error: Exception) -> CheckpointError:
        what = "the storage and the path" if isinstance(error, OSError) else "its state"
        explained = CheckpointError(
            f"Rank {self.rank} cannot {self.task.verb}: {type(error).__name__}: {error}. "
            f"Check {what}."
        )
        explained.errno = getattr(error, "errno", None)
        return explained
