"""`Checkpoints`: a run's numbered checkpoints under one root."""

from __future__ import annotations

import logging
import math
import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, Literal

import spaces
from spaces.checkpoint import assignment
from spaces.checkpoint.memory import files
from spaces.checkpoint.memory.buffers import Buffers
from spaces.checkpoint.memory.planning import MemoryRequest, PlanCache
from spaces.checkpoint.memory.recovery import Attempt, Recovery, saves_of_run
from spaces.checkpoint.memory.restoring import Restore
from spaces.checkpoint.memory.saving import MemorySave
from spaces.checkpoint.run.line import Line
from spaces.checkpoint.run.root import Root
from spaces.checkpoint.save.failures import LastOutcome
from spaces.checkpoint.save.rounds import Rounds
from spaces.checkpoint.save.steps import SaveRequest
from spaces.checkpoint.save.task import SaveTask, copies
from spaces.checkpoint.save.together import Together
from spaces.checkpoint.saving import SaveCall, SaveReport
from spaces.checkpoint.state.views import SLOWEST_BYTES_PER_SECOND
from spaces.checkpoint.writers.dcp import DcpWriter
from spaces.group.base import counted
from spaces.storage.local import LocalPath
from spaces.storage.locations import locate
from spaces_core.arguments import expect, integer
from spaces_core.errors import CheckpointError, SettingError
from spaces_core.threads.future import SpacesFuture

_log = logging.getLogger("spaces")


class Checkpoints:
    """Saves each step to `<root>/step-<n>` or to memory, and resumes from the newest.

    `root` is a folder or a bucket's URL. `keep` is how many steps stay there, and with None nothing
    is deleted. `space` and `policy` are as for `spaces.save`, and `trust` is as for `spaces.load`.
    Every rank makes the same calls in the same order, except that any process may call `steps`.

    `memory` is the folder in which each host keeps its part of the newest steps, and is /dev/shm by
    default. `replicas` is how many other hosts get a copy. A job uses no such memory until it has
    passed `memory`, saved with `persist=False`, or restored a step from there.
    """

    # Where the last `restore` found its step.
    restored_from: Literal["memory", "storage"] | None = None

    # Steps that later saves do not delete, such as the best so far. They count towards `keep`.
    protected: set[int]

    def __init__(
        self,
        root: str | os.PathLike[str],
        keep: int | None = 3,
        space: spaces.Reader | None = None,
        policy: str = "in_place",
        *,
        memory: str | os.PathLike[str] | None = None,
        replicas: int = 1,
        trust: bool = False,
    ) -> None:
        if keep is not None and integer(keep, "keep") < 1:
            raise SettingError(f"`keep` is {keep}. Keep at least 1, or pass None to keep all.")
        self._replicas = integer(replicas, "replicas")
        if self._replicas < 0:
            raise SettingError(f"`replicas` is {replicas}. Pass 0 or more.")
        self._space, self._policy = space, assignment.policy_named(policy)
        expect(trust, bool, "trust")
        self._trust = trust
        self._root = Root(locate(root, "root"))
        self._line = Line(self._root, keep)
        self._ranks = Together(space, self._root.path)
        self._buffers = Buffers(_memory_folder(memory), self._root.identity())
        self._uses_memory, self._plans = memory is not None, PlanCache()
        self._pending: SaveTask | None = None
        # Whether this object has restored a step or begun to save one.
        self._has_begun = False
        # Whether it has done that, or has tried a restore that found nothing.
        self._knows_memory = False
        # The last step of dead jobs that `close` also frees. A job that has not saved frees only
        # what it has persisted, since an evaluator may run between a job's death and its restart.
        self._heir_up_to: float | None = None
        self._has_warned = False
        self.protected = set()

    def __enter__(self) -> Checkpoints:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """Close, unless an exception ends the block: the restarted job will need the memory.

        That includes `SystemExit`, which a handler of the launcher's SIGTERM may have raised.
        """
        if error is None:
            self.close()
        else:
            self._buffers.let_go()

    @counted(lambda self, **_: SaveCall(self._space))
    def save(self, state: Any, step: int) -> SaveReport:
        """Save the state to the root as this step, and delete the earlier steps that are not kept.

        The step must be later than all of the run's, or the one that was just restored or saved.
        After a restore of an earlier step, this first moves the later ones to `abandoned-step-<n>`.
        """
        call, step = SaveCall(self._space), _step(step)
        self._look_at_memory(step)
        self._has_begun, self._knows_memory, self._heir_up_to = True, True, math.inf
        report = call.make(state, self._request(step)).result()
        self._line.later_bytes = 0
        return report

    @counted(lambda self, **_: SaveCall(self._space))
    def save_async(
        self, state: Any, step: int, *, persist: bool = True, overlap: bool = False
    ) -> SpacesFuture[SaveReport]:
        """Copy the state, and `save` it in the background. The state may change at once.

        Every rank calls this, and it first waits for the previous save. Without `persist`, the step
        stays in memory alone, where it outlives the job's processes. The future is done once the
        step is on its `replicas`, and in the root if it is persisted.

        With `overlap`, the call returns before it has copied the parameters and the optimizer's
        state. The next optimizer step waits for that copy, and until then nothing else may change
        them.
        """
        call, step = SaveCall(self._space, background=True), _step(step)
        expect(persist, bool, "persist")
        expect(overlap, bool, "overlap")
        if not self._has_begun:
            self._refuse_second_run(step)
        self._look_at_memory(step)
        self._uses_memory |= not persist
        if self._uses_memory:
            request = self._request_with_memory(step, persist=persist, overlap=overlap)
        else:
            request = self._request(step)._replace(
                detach=lambda own, size: own.detach(copies.divide, size, overlapped=overlap)
            )
        future, self._pending = call.make(state, request), call.task
        self._has_begun, self._knows_memory, self._heir_up_to = True, True, math.inf
        future.add_done_callback(partial(_note_end, self._line))
        return future

    def persist(self) -> int | None:
        """Write the newest step in memory to the root, unless the root already has it.

        Every rank calls this, for example when the job has been told that it will be preempted. It
        reads only the memory, so the state may have moved on. It gives the newest step that the
        root has afterwards, or None if there is none.
        """
        recovery, line = Recovery(self._buffers, self._root, self._ranks), self._line

        def choose(surveys: list[Any]) -> tuple[int | None, list[Attempt], bool]:
            with self._root.reachable():
                newest = line.newest_in_root()
            attempts = [
                attempt
                for attempt in recovery.choose(surveys)
                if line.lacks(attempt.save.step, newest)
                and (line.has_saved(attempt.save.line, attempt.save.id) or not self._knows_memory)
            ]
            is_due = line.in_memory is not None and line.lacks(line.in_memory, newest)
            return newest, attempts, is_due

        step, attempts, is_due = self._ranks.agree(recovery.survey, choose)
        if self._pending is not None:
            # The last save's failure must not stop this one. `wait` still raises it.
            self._pending.future.was_seen = True
        for attempt in map(Attempt.of, attempts):
            if self._write_out(recovery, attempt):
                step, is_due = attempt.save.step, False
                break
        if is_due:
            cause = next(iter(recovery.damage), "Its files have been removed.")
            raise CheckpointError(
                f"No step in memory can be persisted. {cause} Call `save` with the state instead."
            )
        recovery.warn(step)
        if self.restored_from == "memory" and self._heir_up_to != math.inf:
            self._heir_up_to = step
        return None if step is None else int(step)

    def close(self) -> None:
        """Wait for the last save, and free the run's memory on this host.

        Every rank calls this when the run is over. Steps that were not persisted are gone
        afterwards. If the last save has failed and nothing has looked at that failure, this call
        raises it and frees nothing.
        """
        if self._pending is not None:
            self._pending.wait()
            if not self._pending.future.was_seen:
                self.wait()
        if self._buffers.free(leftovers_up_to=self._heir_up_to):
            self._line.end()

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
        """The steps whose saves to the root have finished, in rising order."""
        with self._root.reachable():
            folders = self._root.scan(below=None)
            if not folders or not folders[-1].is_whole:
                return []
            newest = folders[-1].step
            earlier = [step for step in self._root.numbers() if step < newest]
            return [*(step for step in earlier if self._root.look(step).is_whole), newest]

    def restore(self, state: Any, step: int | None = None, *, strict: bool = True) -> int | None:
        """Load that step, or else the newest that is not damaged. All ranks get the same one.

        It fills `state` in place, and gives the step, or None if there is no checkpoint. It takes
        the step from memory if the ranks' hosts have all of it, and else from the root, and sets
        `restored_from`. It raises if all steps are damaged. It changes no checkpoint, so it may run
        beside a job that saves. With `strict`, it also raises if a module's saved key has no place
        on any rank.
        """
        self.restored_from = None
        restore = Restore(self._root, self._line, self._buffers, self._ranks)
        found = restore.run(state, step, strict=strict, trust=self._trust)
        self._knows_memory = True
        if found is None:
            self._line.start(())
            self._buffers.restored(None)
            return None
        self._ranks.queue().positions.forget_steps()
        save_id = None if found.save is None else found.save.id
        self._line.restored(found.step, found.later, save_id, is_chosen=step is not None)
        self._buffers.restored(found.save)
        self._has_begun, self._line.later_bytes = True, found.later_bytes
        self.restored_from = "storage" if found.save is None else "memory"
        self._uses_memory |= found.save is not None
        return found.step

    def _refuse_second_run(self, step: int) -> None:
        """Each rank checks the step itself, so that the call raises, and not only its future."""
        try:
            self._line.check(step, self._root.numbers())
        except CheckpointError:
            raise
        except OSError:
            # Rank 0 looks again during the save, and reports to all what is wrong with the storage.
            return

    def _look_at_memory(self, step: int) -> None:
        """A job that has not restored must not save over the steps that another left in memory."""
        if self._knows_memory:
            return
        sealed = {found.save for found in self._buffers.folder.files() if found.save is not None}
        saves = []
        with suppress(OSError):
            saves = saves_of_run(self._root, sealed)
        if in_the_way := sorted({save.step for save in saves if save.step >= step}):
            raise self._line.refusal(step, in_the_way, " in memory")
        self._line.start([save.id for save in saves])
        self._buffers.keep([save.id for save in saves], 0)

    def _request(self, step: int) -> SaveRequest:
        return SaveRequest(
            self._root.folder(step),
            DcpWriter,
            self._policy,
            admit=partial(self._line.admit, step, frozenset(self.protected)),
            admit_seconds=self._line.later_bytes / SLOWEST_BYTES_PER_SECOND,
            committed=partial(self._line.committed, step),
        )

    def _request_with_memory(self, step: int, *, persist: bool, overlap: bool) -> SaveRequest:
        request, terms = self._request(step), MemoryRequest(step, persist, self._replicas)
        save = MemorySave(terms, self._buffers, self._plans, self._line, self._warn_once)

        def before(rounds: Rounds, last_outcome: LastOutcome) -> int | None:
            nbytes = save.run(rounds, last_outcome, request.admit_seconds)
            return None if persist else nbytes

        return request._replace(
            detach=partial(save.detach, overlap=overlap),
            before=before,
            committed=lambda: self._line.committed(step, is_in_memory=save.is_committed),
        )

    def _warn_once(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            _log.warning("Steps that are persisted go to the root alone. %s", problem)

    def _write_out(self, recovery: Recovery, attempt: Attempt) -> bool:
        """Persist a step in memory. Gives False if the step has a hole."""
        found = recovery.own_part(attempt)
        if found is not None:
            step, (state, check_unchanged) = attempt.save.step, found
            request = self._request(step)._replace(
                policy=assignment.in_place,
                admit=partial(self._line.admit, step, frozenset(self.protected), as_copy=True),
                written=check_unchanged,
                committed=partial(self._line.committed, step, is_in_memory=True),
            )
            self._save_copy(state, request)
        return found is not None

    @counted(lambda self, **_: SaveCall(self._space))
    def _save_copy(self, state: object, request: SaveRequest) -> None:
        SaveCall(self._space).make(state, request)


def _note_end(line: Line, future: Any) -> None:
    # `exception` would count as the program's look at a failure.
    if future.failure is None:
        line.later_bytes = 0


def _step(step: object) -> int:
    number = integer(step, "step")
    if not 0 <= number < 10**19:
        raise SettingError(f"The step is {number}, and cannot be negative or have 20 digits.")
    return number


def _memory_folder(memory: str | os.PathLike[str] | None) -> Path:
    folder = locate(files.DEFAULT if memory is None else memory, "memory")
    if not isinstance(folder, LocalPath):
        raise SettingError(f"`memory` is {folder}. Pass a folder of this host, on a tmpfs.")
    return folder.path
