"""`Checkpoints`: a run's numbered checkpoints under one root."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from spaces.adapters.hooks import Loading
from spaces.checkpoint import assignment
from spaces.checkpoint.load.plan import Options
from spaces.checkpoint.load.strictness import check_all_taken
from spaces.checkpoint.loading import fill
from spaces.checkpoint.run.line import Line
from spaces.checkpoint.run.root import Root
from spaces.checkpoint.run.search import Candidate, RestoreResult, Search
from spaces.checkpoint.save.queue import queue_for
from spaces.checkpoint.save.rounds import SingleRankRounds
from spaces.checkpoint.save.task import SaveTask
from spaces.checkpoint.saving import SaveCall, SaveReport, SaveRequest
from spaces.checkpoint.state.tree import Tree
from spaces.checkpoint.state.views import SLOWEST_BYTES_PER_SECOND
from spaces.group.counting import counted
from spaces.reader import Reader
from spaces.storage.base import DamageError
from spaces.storage.locations import locate
from spaces_core.arguments import integer
from spaces_core.errors import CheckpointError, SettingError
from spaces_core.faults import fault_point
from spaces_core.threads.future import SpacesFuture
from spaces_core.wording import warn

# How often a restore starts over because another job has deleted the step that it was reading.
_MOST_RESTARTS = 50


class Checkpoints:
    """Saves each step to `<root>/step-<n>`, keeps the last few, and resumes from the newest.

    `root` is a folder or a bucket's URL. `keep` is how many steps stay, and with None nothing is
    deleted. `space` and `policy` are as for `spaces.save`. Every rank makes the same calls in the
    same order, except that any process may call `steps`.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        keep: int | None = 3,
        space: Reader | None = None,
        policy: str = "in_place",
    ) -> None:
        if keep is not None and integer(keep, "keep") < 1:
            raise SettingError(f"`keep` is {keep}. Keep at least 1, or pass None to keep all.")
        assignment.policy_named(policy)
        self._root = Root(locate(root, "root"))
        self._space, self._policy = space, policy
        self._line = Line(self._root, keep)
        self._pending: SaveTask | None = None
        # Whether this object has restored a step or begun to save one.
        self._has_begun = False
        # An estimate of the bytes of the steps that the next save sets aside.
        self._later_bytes = 0

    @counted(lambda self, **_: SaveCall(self._space))
    def save(self, state: Any, step: int) -> SaveReport:
        """Save the state as this step, and then delete the earlier steps that are not kept.

        The step must be later than all in the root, or the one that was just restored or saved.
        After a restore of an earlier step, this first moves the later ones to `abandoned-step-<n>`.
        """
        call = SaveCall(self._space)
        self._has_begun = True
        report = call.make(state, self._request(step)).result()
        self._later_bytes = 0
        return report

    @counted(lambda self, **_: SaveCall(self._space))
    def save_async(self, state: Any, step: int) -> SpacesFuture[SaveReport]:
        """Copy the state, and `save` it in the background. The state may change at once."""
        call, request = SaveCall(self._space, background=True), self._request(step)
        if not self._has_begun:
            self._refuse_second_run(integer(step, "step"))
        future, self._pending = call.make(state, request), call.task
        self._has_begun = True
        future.add_done_callback(self._note_end)
        return future

    def wait(self) -> None:
        """Wait for the last `save_async`. Raise its failure, unless a later save has done so."""
        task = self._pending
        if task is not None:
            task.wait()
            self._pending = None
            if not task.future.was_raised:
                task.future.was_seen = True
                task.result()

    def steps(self) -> list[int]:
        """The steps whose saves have finished, in rising order."""
        with self._root.reachable():
            folders = self._root.scan(below=None)
            if not folders or not folders[-1].is_whole:
                return []
            newest = folders[-1].step
            earlier = [step for step in self._root.numbers() if step < newest]
            return [*(step for step in earlier if self._root.look(step).is_whole), newest]

    def restore(self, state: Any, step: int | None = None, *, strict: bool = True) -> int | None:
        """Load that step, or else the newest that is not damaged. All ranks get the same one.

        It fills `state` in place, and gives the step, or None if there is no checkpoint. It raises
        if all are damaged. It changes nothing in the root, so it may run beside a job that saves
        there. With `strict`, it also raises if a module's saved key has no place on any rank.
        """
        asked = None if step is None else integer(step, "step")
        with Loading() as loading:
            return self._restore(state, asked, strict, loading)

    def _restore(self, state: Any, asked: int | None, strict: bool, loading: Loading) -> int | None:
        search = Search(self._root)
        causes: list[str] = []
        restarts = 0
        while not (causes and asked is not None):
            candidate = Candidate(*self._agree(lambda: asked, search.next))
            for message in candidate.passed_over:
                warn(message)
            causes += candidate.losses
            if candidate.step is None:
                break
            fault_point("restore.chosen")
            plan, cause, failure = None, None, None
            try:
                folder = self._root.folder(candidate.step)
                plan = fill(Tree(state, self._space), folder, Options(), loading)
            except DamageError as error:
                # The cause, if there is one, does not add that the state is partly loaded.
                cause = str(error.__cause__ if isinstance(error.__cause__, DamageError) else error)
            except Exception as error:
                if isinstance(error, CheckpointError) and self._is_gone(candidate.step):
                    cause = str(error)
                else:
                    failure = error
            # A rank checks only the bytes that it needs, so the others must hear of the damage.
            say = partial(_outcome, cause, failure)
            result = RestoreResult(*self._agree(say, search.judge, candidate.nbytes, failure))
            if result.is_overtaken:
                restarts += 1
                if restarts > _MOST_RESTARTS:
                    raise CheckpointError(
                        f"Another job deletes the steps in {self._root} faster than they can be "
                        "read, and the state may be partly loaded. Give that job a larger `keep`."
                    )
                continue
            if result.damage is None:
                assert plan is not None
                check_all_taken(plan, self._agree, strict=strict)
                plan.finish()
                queue_for(self._space, ()).positions.forget_steps()
                self._line.restored(candidate.step, search.later)
                self._has_begun, self._later_bytes = True, candidate.later_bytes
                return candidate.step
            self._line.damaged.add(candidate.step)
            causes.append(result.damage)
            if asked is None:
                warn(f"Step {candidate.step} is passed over. {result.damage}")
        if causes or restarts:
            cause = causes[0] if causes else "Its steps were deleted while they were being read."
            raise CheckpointError(
                f"No checkpoint in {self._root} can be restored, and the state may be partly "
                f"loaded. {cause}"
            )
        return None

    def _note_end(self, future: Any) -> None:
        # `exception` would count as the program's look at a failure.
        if future.failure is None:
            self._later_bytes = 0

    def _is_gone(self, step: int) -> bool:
        with suppress(OSError):
            return self._root.stamp(step) is None
        return False

    def _refuse_second_run(self, step: int) -> None:
        """Each rank checks the step itself, so that the call raises, and not only its future."""
        try:
            self._line.check(step, self._root.numbers())
        except CheckpointError:
            raise
        except OSError:
            # Rank 0 looks again during the save, and reports to all what is wrong with the storage.
            return

    def _request(self, step: int) -> SaveRequest:
        step = integer(step, "step")
        if step < 0:
            raise SettingError(f"The step is {step}, and cannot be negative.")
        return SaveRequest(
            self._root.folder(step),
            self._policy,
            admit=lambda _: self._line.admit(step),
            admit_seconds=self._later_bytes / SLOWEST_BYTES_PER_SECOND,
            committed=partial(self._line.committed, step),
        )

    def _agree(
        self,
        say: Callable[[], Any],
        decide: Callable[[list[Any]], Any],
        nbytes: int = 0,
        failure: Exception | None = None,
    ) -> Any:
        """Give what rank 0 decides from what all ranks say.

        The ranks wait for each other as long as reading `nbytes` may take. If `say` raises this
        rank's own `failure`, that is raised here as it is.
        """
        task, queue = SaveTask(self._root.path), queue_for(self._space, ())
        seconds = nbytes / SLOWEST_BYTES_PER_SECOND

        def run(rounds: SingleRankRounds) -> Any:
            return rounds.round(say, lambda said: [decide(said)] * len(said), seconds)

        try:
            queue.start(task, queue.read_clocks(), run)
            return task.result()
        except BaseException as error:
            task.stop(error)
            if failure is not None and isinstance(error, Exception):
                raise failure from None
            raise


def _outcome(cause: str | None, failure: Exception | None) -> str | None:
    if failure is not None:
        raise failure
    return cause
