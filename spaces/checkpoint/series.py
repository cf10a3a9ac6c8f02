"""`Checkpoints`: a run's numbered checkpoints under one root."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from spaces.checkpoint import assignment
from spaces.checkpoint.formats import leftovers
from spaces.checkpoint.formats.dcp_metadata import NAME
from spaces.checkpoint.loading import fill
from spaces.checkpoint.read.plan import Options
from spaces.checkpoint.saving import Request, SaveCall, SaveReport
from spaces.checkpoint.state.tree import Tree
from spaces.checkpoint.state.views import SLOWEST_BYTES_PER_SECOND
from spaces.checkpoint.storage.base import DamageError, Location, unreadable
from spaces.checkpoint.storage.locations import locate
from spaces.checkpoint.write.group import group_for
from spaces.checkpoint.write.rounds import Alone
from spaces.checkpoint.write.task import SaveTask
from spaces.reader import Reader
from spaces_client.runtime.future import SpacesFuture
from spaces_core.arguments import integer
from spaces_core.errors import CheckpointError, SettingError
from spaces_core.wording import warn

_log = logging.getLogger("spaces")

_STEP = re.compile(r"step-(0|[1-9][0-9]*)")


class Checkpoints:
    """Saves each step to `<root>/step-<n>`, keeps the last few, and resumes from the newest.

    `root` is a folder or a bucket's URL. With `keep=None`, nothing is deleted. Every rank makes the
    same calls in the same order, except that any process may call `steps`.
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
        self._root, self._keep, self._space, self._policy = (
            locate(root, "root"),
            keep,
            space,
            policy,
        )
        self._pending: SaveTask | None = None
        self._damaged: set[int] = set()

    def save(self, state: Any, step: int) -> SaveReport:
        """`spaces.save` this step, and then delete the earlier ones that are not kept."""
        call = None
        try:
            call = SaveCall(self._space, background=False)
            return call.make(state, self._request(step)).result()
        except BaseException as error:
            (call or SaveCall(self._space, background=False)).give_up(error)
            raise

    def save_async(self, state: Any, step: int) -> SpacesFuture[SaveReport]:
        """`save`, in the background as `spaces.save_async` does it."""
        call = None
        try:
            call = SaveCall(self._space, background=True)
            future, self._pending = call.make(state, self._request(step)), call.task
            return future
        except BaseException as error:
            (call or SaveCall(self._space, background=True)).give_up(error)
            raise

    def wait(self) -> None:
        """Wait for the last `save_async`, and raise if it has failed."""
        if (task := self._pending) is not None:
            task.wait()
            self._pending = None
            task.result()

    def steps(self) -> list[int]:
        """The steps whose saves have finished, in rising order."""
        with self._reachable():
            return [step for step in self._numbers() if NAME in self._folder(step).names()]

    def restore(self, state: Any, step: int | None = None) -> int | None:
        """Load that step, or else the newest that is not damaged. All ranks get the same one.

        Gives the step, or None if there is no checkpoint. It raises if all are damaged.
        """
        asked = None if step is None else integer(step, "step")
        causes: list[str] = []
        candidate = None
        while not (causes and asked is not None):
            candidate, nbytes, unfinished = self._agree(
                lambda: asked, partial(self._next, candidate)
            )
            for one in unfinished:
                warn(
                    f"{self._folder(one)} is passed over, as it has no {NAME}. Its save did not "
                    "finish, or that hidden file was left out of a copy."
                )
            if candidate is None:
                break
            plan, cause, failure = None, None, None
            try:
                plan = fill(Tree(state, self._space), self._folder(candidate), Options())
            except DamageError as error:
                cause = str(error).partition(" The state is partly")[0]
            except Exception as error:
                failure = error
            # A rank checks only the bytes that it needs, so the others must hear of the damage.
            cause = self._agree(partial(_outcome, cause, failure), _first, nbytes, failure)
            if plan is not None and cause is None:
                plan.finish()
                return int(candidate)
            self._damaged.add(candidate)
            causes.append(cause)
            if asked is None:
                warn(f"Step {candidate} is passed over. {cause}")
        if causes:
            raise CheckpointError(
                f"No checkpoint in {self._root} can be restored, and the state may be partly "
                f"loaded. {causes[0]}"
            )
        return None

    def _folder(self, step: int) -> Location:
        return self._root / f"step-{step}"

    def _numbers(self) -> list[int]:
        """Of all folders, in rising order. Looking into each may take a request."""
        if NAME in (names := self._root.names()):
            raise SettingError(
                f"{self._root} is itself a checkpoint. Pass the folder above it, or use `load`."
            )
        return sorted(int(found[1]) for found in map(_STEP.fullmatch, names) if found)

    @contextmanager
    def _reachable(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except OSError as error:
            raise unreadable(self._root, error) from None

    def _request(self, step: int) -> Request:
        if (step := integer(step, "step")) < 0:
            raise SettingError(f"The step is {step}, and cannot be negative.")
        prune = partial(self._prune, step)
        return Request(self._folder(step), self._policy, committed=prune)

    def _prune(self, saved: int) -> None:
        """Only earlier steps go, so the one that was just saved always stays."""
        self._damaged.discard(saved)
        try:
            steps = (step for step in self._numbers() if self._keep or step > saved)
            listing = {step: self._folder(step).names() for step in steps}
        except (OSError, SettingError) as error:
            _log.warning("No checkpoint in %s was deleted: %s", self._root, error)
            return
        whole = sorted(
            s for s, names in listing.items() if NAME in names and s not in self._damaged
        )
        if whole and whole[-1] > saved:
            _log.warning(
                "Step %d was saved to %s, where `restore` will prefer step %d. If the run has gone "
                "back, delete the later steps.",
                *(saved, self._root, whole[-1]),
            )
        if self._keep is not None:
            kept = [step for step in whole if step <= saved][-self._keep :]
            for step in sorted(step for step in listing if step < saved and step not in kept):
                with suppress(OSError):
                    leftovers.remove_checkpoint(self._folder(step), listing[step])

    def _next(
        self, tried: int | None, asked: list[int | None]
    ) -> tuple[int | None, int, list[int]]:
        """The step to try now, about its bytes, and the later ones that have data but no index."""
        if len(set(asked)) > 1:
            raise SettingError(f"The ranks restore different steps: {asked}. Pass the same one.")
        unfinished: list[int] = []
        with self._reachable():
            for step in reversed(self._numbers()):
                if asked[0] in (None, step) and (tried is None or step < tried):
                    names = (folder := self._folder(step)).names()
                    data = list(filter(leftovers.DCP_DATA.fullmatch, names))
                    if NAME in names:
                        return step, len(data) * _size(folder, data), unfinished
                    unfinished += [step] if data else []
        if asked[0] is not None:
            raise CheckpointError(f"{self._root} has no step {asked[0]}. It has {self.steps()}.")
        return None, 0, unfinished

    def _agree(
        self,
        say: Callable[[], Any],
        decide: Callable[[list[Any]], Any],
        nbytes: int = 0,
        failure: Exception | None = None,
    ) -> Any:
        """What rank 0 decides from what all ranks say. Each waits as long as `nbytes` may take."""
        task, group = SaveTask(self._root), group_for(self._space, ())

        def run(exchange: Alone) -> Any:
            error = None
            try:
                seconds = nbytes / SLOWEST_BYTES_PER_SECOND
                return exchange.round(say, lambda said: [decide(said)] * len(said), seconds)
            except BaseException as raised:
                error = raised
                raise
            finally:
                exchange.leave(error)

        try:
            group.start(task, group.read_clocks(), run)
            return task.result()
        except BaseException as error:
            task.stop(error)
            if failure is not None and isinstance(error, Exception):
                raise failure from None
            raise


def _size(folder: Location, names: list[str]) -> int:
    """Of one file, as the ranks' are alike."""
    with suppress(OSError, IndexError):
        return (folder / names[0]).size()
    return 0


def _outcome(cause: str | None, failure: Exception | None) -> str | None:
    if failure is not None:
        raise failure
    return cause


def _first(causes: list[str | None]) -> str | None:
    return next(filter(None, causes), None)
