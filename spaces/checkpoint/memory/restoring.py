"""One call of `restore`: it tries the steps in memory and in the root, newest first."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from spaces.adapters.hooks import Loading
from spaces.checkpoint.load.plan import LoadPlan, Options, unions
from spaces.checkpoint.loading import fill
from spaces.checkpoint.memory.buffers import Buffers
from spaces.checkpoint.memory.files import Save
from spaces.checkpoint.memory.recovery import Attempt, Recovery
from spaces.checkpoint.run.line import Line
from spaces.checkpoint.run.root import Root
from spaces.checkpoint.run.search import Candidate, Search
from spaces.checkpoint.save.together import Together
from spaces.checkpoint.state.tree import Tree
from spaces.sources.source import Source
from spaces.storage.base import DamageError, Location
from spaces_core.arguments import integer
from spaces_core.errors import CheckpointError
from spaces_core.faults import fault_point
from spaces_core.wording import warn

# How often a restore looks at the memory again, if a running job keeps taking the steps away.
_MOST_LOOKS = 20


class Restored(NamedTuple):
    step: int
    # None if the step has come from the root.
    save: Save | None
    # The stamps of the root's later steps, which only rank 0 knows, and an estimate of their bytes.
    later: Mapping[int, Hashable]
    later_bytes: int


class Restore:
    """Every rank makes one. If both have the same step, the memory's is taken."""

    _plan: LoadPlan

    def __init__(self, root: Root, line: Line, buffers: Buffers, ranks: Together) -> None:
        self._root, self._ranks = root, ranks
        self._search, self._recovery = Search(root, line.damaged), Recovery(buffers, root, ranks)
        # What the last load has left in doubt, on this rank and on all ranks together.
        self._own_doubts: tuple[list[str], list[str]] = [], []
        self._all_doubts: list[list[str]] = []

    def run(self, state: Any, step: int | None, *, strict: bool, trust: bool) -> Restored | None:
        self._state, self._trust = state, trust
        with Loading() as self._loading:
            found = self._load_newest(step)
            self._recovery.warn(None if found is None else found.step, is_newest=step is None)
            if found is not None:
                if strict:
                    self._plan.check_all_taken(self._all_doubts, self._ranks.agree)
                self._plan.finish()
            return found

    def _load_newest(self, asked: int | None) -> Restored | None:
        search, recovery, looks = self._search, self._recovery, 0

        def survey() -> tuple[int | None, Any]:
            return None if asked is None else integer(asked, "step"), recovery.survey()

        while True:
            fields, attempts, notes = self._ranks.agree(survey, self._choose)
            recovery.hear(*notes)
            candidate = Candidate(*fields)
            saves = (attempt.save for attempt in map(Attempt.of, attempts) if self._read(attempt))
            save = next(saves, None)
            for step, message in candidate.warnings:
                if save is None or step > save.step:
                    warn(message)
            if save is not None:
                later = {step: stamp for step, stamp in search.later.items() if step > save.step}
                return Restored(save.step, save, later, candidate.later_bytes)
            if candidate.step is not None:
                # A rank checks only the bytes that it needs, so the others must hear of any damage.
                load = partial(self._load_folder, candidate.step)
                if self._agree_on_load(load, search.judge, candidate.nbytes):
                    return Restored(candidate.step, None, search.later, candidate.later_bytes)
            elif attempts and looks < _MOST_LOOKS:
                looks += 1
            else:
                self._raise_if_lost(candidate)
                return None

    def _choose(self, said: list[Any]) -> tuple[Candidate, list[Attempt], Any]:
        """Rank 0's choice: the root's next step, and the saves in memory to try before it."""
        asked = [step for step, _ in said]
        attempts = self._recovery.choose([survey for _, survey in said])
        attempts = [attempt for attempt in attempts if asked[0] in (None, attempt.save.step)]
        candidate = self._search.next(asked, {attempt.save.step for attempt in attempts})
        attempts = [attempt for attempt in attempts if attempt.save.step >= (candidate.step or 0)]
        return candidate, attempts, self._recovery.notes()

    def _raise_if_lost(self, candidate: Candidate) -> None:
        """None would mean "start afresh", which is wrong for a run that had a step."""
        if candidate.failure is not None:
            raise CheckpointError(candidate.failure)
        if self._recovery.damage:
            raise CheckpointError(
                f"No checkpoint of {self._root} can be restored. {self._recovery.damage[0]} To "
                "start afresh, run `spaces memory --free` on the job's hosts."
            )
        if self._recovery.was_overtaken:
            raise CheckpointError(
                f"Another job replaces the steps of {self._root} in memory faster than they can be "
                "read, and the state may be partly loaded. Have that job persist a step."
            )

    def _read(self, attempt: Attempt) -> bool:
        return self._recovery.read(attempt, self._fill, self._agree_on_load)

    def _agree_on_load(
        self, load: Callable[[], Any], judge: Callable[[list[Any]], bool], nbytes: int
    ) -> bool:
        """The round that ends a load. It also gathers the ranks' doubts, which spares a round."""

        def decide(said: list[Any]) -> tuple[bool, list[list[str]]]:
            results, doubts = map(list, zip(*said))
            return judge(results), unions(doubts)

        agreed = self._ranks.agree(lambda: (load(), self._own_doubts), decide, nbytes)
        is_loaded, self._all_doubts = agreed
        return bool(is_loaded)

    def _fill(self, where: Location | Source) -> None:
        tree = Tree(self._state, self._ranks.space)
        self._plan = fill(tree, where, Options(), self._loading, trust=self._trust)
        self._own_doubts = self._plan.doubts()

    def _load_folder(self, step: int) -> str | None:
        """Gives why the root's step cannot be read, if another step may do."""
        fault_point("restore.chosen")
        try:
            self._fill(self._root.folder(step))
        except DamageError as error:
            # The cause, if there is one, does not add that the state is partly loaded.
            return str(error.__cause__ if isinstance(error.__cause__, DamageError) else error)
        except CheckpointError as error:
            if not self._is_gone(step):
                raise
            return str(error)
        return None

    def _is_gone(self, step: int) -> bool:
        with suppress(OSError):
            return self._root.stamp(step) is None
        return False
