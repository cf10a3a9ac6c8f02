"""`Checkpoints`: a run's numbered checkpoints under one root."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from spaces.adapters.hooks import Loading
from spaces.checkpoint import assignment
from spaces.checkpoint.load.plan import LoadPlan, Options
from spaces.checkpoint.loading import fill
from spaces.checkpoint.run.line import Line
from spaces.checkpoint.run.root import Root
from spaces.checkpoint.run.search import Candidate, Search
from spaces.checkpoint.save.queue import queue_for
from spaces.checkpoint.save.rounds import Rounds
from spaces.checkpoint.save.steps import SaveRequest
from spaces.checkpoint.save.task import SaveTask
from spaces.checkpoint.saving import SaveCall, SaveReport
from spaces.checkpoint.state.tree import Tree
from spaces.checkpoint.state.views import SLOWEST_BYTES_PER_SECOND
from spaces.checkpoint.writers.dcp import DcpWriter
from spaces.group.base import counted
from spaces.reader import Reader
from spaces.storage.base import DamageError
from spaces.storage.locations import locate
from spaces_core.arguments import integer
from spaces_core.errors import CheckpointError, SettingError, SpacesError
from spaces_core.faults import fault_point
from spaces_core.threads.future import SpacesFuture
from spaces_core.wording import warn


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
        self._space, self._policy = space, assignment.policy_named(policy)
        self._root = Root(locate(root, "root"))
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
        search = Search(self._root, self._line.damaged)
        plan: LoadPlan | None = None

        def asked() -> int | None:
            return None if step is None else integer(step, "step")

        def load(chosen: int) -> str | None:
            """Gives why the step cannot be read, if another step may do."""
            nonlocal plan
            fault_point("restore.chosen")
            try:
                plan = fill(Tree(state, self._space), self._root.folder(chosen), Options(), loading)
            except DamageError as error:
                # The cause, if there is one, does not add that the state is partly loaded.
                return str(error.__cause__ if isinstance(error.__cause__, DamageError) else error)
            except CheckpointError as error:
                if not self._is_gone(chosen):
                    raise
                return str(error)
            return None

        with Loading() as loading:
            while True:
                candidate = Candidate(*self._agree(asked, search.next))
                for message in candidate.warnings:
                    warn(message)
                if candidate.failure is not None:
                    raise CheckpointError(candidate.failure)
                if candidate.step is None:
                    return None
                # A rank checks only the bytes that it needs, so the others must hear of any damage.
                if self._agree(partial(load, candidate.step), search.judge, candidate.nbytes):
                    break
            assert plan is not None
            plan.check_all_taken(self._agree, strict=strict)
            plan.finish()
            queue_for(self._space, ()).positions.forget_steps()
            self._line.restored(candidate.step, search.later)
            self._has_begun, self._later_bytes = True, candidate.later_bytes
            return candidate.step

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
            DcpWriter,
            self._policy,
            admit=partial(self._line.admit, step),
            admit_seconds=self._later_bytes / SLOWEST_BYTES_PER_SECOND,
            committed=partial(self._line.committed, step),
        )

    def _agree(
        self, work: Callable[[], Any], decide: Callable[[list[Any]], Any], nbytes: int = 0
    ) -> Any:
        """Run `work` on the caller's thread, and give what rank 0 decides from all ranks' results.

        The ranks wait for each other as long as reading `nbytes` may take. If `work` raises, the
        other ranks hear of it, and this rank raises that error as it is.
        """
        task, queue = SaveTask(self._root.path, "restore"), queue_for(self._space, ())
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
