"""Keeps some views at one version across several reads, or across several processes."""

from __future__ import annotations

from collections.abc import Sequence

from spaces_client.plan.copies import TargetLayout
from spaces_client.plan.views import View
from spaces_client.read.batch import Batch, Outcome, VersionConstraint
from spaces_client.read.engine import Engine
from spaces_client.read.meter import Meter
from spaces_client.read.plan_cache import PlanKey
from spaces_client.read.rules import Goal
from spaces_client.read.schedule import REUSABLE, PlanOptions
from spaces_client.read.turns import Turn
from spaces_core.dtypes import ITEMSIZE
from spaces_core.geometry.boxes import row_major
from spaces_core.threads.operation import Operation


def key_of(views: Sequence[View]) -> PlanKey:
    """A plan key for views whose destinations do not exist yet."""
    layouts = (TargetLayout(row_major(view.shape), ITEMSIZE[view.dtype], True) for view in views)
    return tuple(views), tuple(layouts)


def _exactly(outcome: Outcome) -> VersionConstraint:
    return VersionConstraint(outcome.version, exact=True, run_id=outcome.run_id)


class VersionPin:
    """Pins the holders of some views at one version, for any number of reads.

    Call `settle` and then `read`. The members of a group first `propose`, until they agree. The
    pins last while bytes move or `pins.renew` is called, and run out after a pause of one ttl. Call
    `pins.release` whatever happens.
    """

    def __init__(
        self, engine: Engine, key: PlanKey, op: Operation, wanted: VersionConstraint
    ) -> None:
        self._engine, self._key = engine, key
        self._driver = engine.driver(op, wanted, REUSABLE, Goal.HELD)
        self._rules, self.pins = self._driver.rules, self._driver.pins
        self.pin_ttl = self._rules.pin_ttl

    @property
    def outcome(self) -> Outcome:
        return Outcome(self._rules.target, self._rules.plan.run_id)

    @property
    def is_empty(self) -> bool:
        return not self._rules.plan.shares

    @property
    def is_live(self) -> bool:
        return bool(self._rules.plan.live)

    @property
    def floor(self) -> int:
        return self._rules.floor

    def take(self, turn: Turn) -> None:
        """Start with the snapshot that the call has waited for, after an earlier pin was lost."""
        self._rules.join(turn.take())

    def fall_back(self, version: int) -> None:
        """Give up the pinned snapshot for an older one that another member has pinned."""
        if version < self._rules.target:
            self.pins.release()
        self._rules.retarget(_exactly(self.outcome._replace(version=version)), Goal.PINNED)

    def propose(self, least: int = 0) -> Outcome:
        """Pin at `least` or later, and give the version at which the holders will stop.

        The holders may not have reached that version yet.
        """
        rules = self._rules
        rules.goal = Goal.PINNED
        if least:
            after = {**rules.wanted.after, rules.plan.run_id: least}
            rules.retarget(rules.wanted._replace(after=after), Goal.PINNED)
        self._run()
        return self.outcome

    def settle(self, agreed: Outcome | None = None) -> Outcome:
        """Wait until the holders are at one version, which is `agreed` if that is given."""
        if agreed is not None:
            self._rules.retarget(_exactly(agreed), Goal.HELD)
        self._run()
        self._driver.check_numbering()
        return agreed or self.outcome

    def read(
        self, batch: Batch, op: Operation, meter: Meter | None = None, *, once: bool = True
    ) -> None:
        """Read some of the views at the pinned version. Without `once`, the plan is kept."""
        held = self.outcome
        ranks = frozenset(peer.rank for peer in self._rules.plan.live)
        compares = batch.differing is not None
        options = PlanOptions(held.version, once or compares, ranks, checksums=compares)
        self._engine.read(batch, op, _exactly(held), options, meter, self.pins)

    def _run(self) -> None:
        self._driver.run(self._engine.plans, self._key, lambda _: ())
