"""`Worker`: the steps of an update, as each of an engine's workers takes them."""

from __future__ import annotations

import json
import logging
import operator
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch

import spaces
from spaces.adapters.peft import ADAPTER_CONFIG
from spaces.integrations._engines.adapters import adapted_feed
from spaces.integrations._engines.base_files import check_parts
from spaces.integrations._engines.connection import TrainerConnection
from spaces.integrations._engines.feed import Feed, looked_up, plain_feed, skeleton
from spaces.integrations._engines.filling import Filling
from spaces.integrations._engines.fp8 import quantized
from spaces.integrations._engines.heads import setting
from spaces.integrations._engines.messages import described, together
from spaces.integrations._engines.model import Model, Plan
from spaces.integrations._engines.proof import Proof
from spaces.integrations._engines.recipes import find_recipes, read_recipe

_PULL_OPTIONS = ("version", "min_version", "timeout")
_log = logging.getLogger("spaces")


class _Reached(NamedTuple):
    feed: Feed
    # It is equal for feeds that are made in the same way of the same tensors.
    form: object
    # The arguments that apply to this one call only.
    options: dict[str, Any]
    newest: int
    # The digests of the recipes that the feed merges an adapter by.
    recipes: set[str]


class Worker:
    """One for each process. The engine calls it on one thread, and in all workers of a group."""

    def __init__(self) -> None:
        self.trainer = TrainerConnection()
        # The version of the model's weights. None unless all of them have come from the space.
        self.version: int | None = None
        # Why the last update has failed.
        self.failure: Exception | None = None
        # Whether an update has paused the engine, and none has resumed it yet.
        self.owes_resume = False
        self._is_intact = True
        self._last_pull: spaces.PullReport | None = None
        # The last feed, and where and what was published when it was made.
        self._feed: tuple[object, object, Feed] | None = None
        self._filling: Filling | None = None
        self._proof: Proof | None = None

    def answer(self, model: Model, request: str) -> str:
        """Reply to the calling process. It changes no weight, and never raises."""
        try:
            asked = json.loads(request)
            steps = {"prepare": self._prepare, "outcome": self._outcome}
            steps |= {"where": self._where, "verify": self._verify}
            return json.dumps({"error": None, **steps[asked["step"]](model, asked)})
        except Exception as error:
            return json.dumps({"error": described(error)})

    def write(self, model: Model, request: str) -> None:
        """Bring the model to one version. It never raises, and sets `failure` instead."""
        try:
            reached = self._reach(model, json.loads(request)["info"])
            self._write(model, reached, only_loads=False)
        except Exception as error:
            _log.error("The update has failed: %s", error)
            self.failure = error

    def load_first(self, model: Model, info: Mapping[str, Any]) -> None:
        """Fill a model that the engine has just built."""
        self._write(model, self._reach(model, info), only_loads=not model.plans_first_load)
        # Its places would keep memory alive that the engine may replace now.
        self._filling = None

    def seal(self, model: Model) -> None:
        """Note the weights for `verify`, once the engine has finished a load or an update."""
        if self._proof is not None:
            self._proof.seal(model)

    def _prepare(self, model: Model, asked: Mapping[str, Any]) -> dict[str, Any]:
        """Find what can be refused, while the engine still serves."""
        newest = self._reach(model, asked["info"]).newest
        self.owes_resume |= asked["is_running"]
        self.failure = spaces.SpacesError("The update has not reached the engine's workers.")
        return {"newest": newest}

    def _outcome(self, model: Model, asked: Mapping[str, Any]) -> dict[str, Any]:
        # Another replica may have failed, which this one cannot know.
        self._is_intact &= not asked["is_doubted"]
        self.seal(model)
        resumes = self.owes_resume and self._is_intact
        self.owes_resume &= not resumes
        failure = None if self.failure is None else described(self.failure)
        state = {"is_intact": self._is_intact, "resumes": resumes}
        run_id = self._last_pull and self._last_pull.run_id
        return {"version": self.version, "run_id": run_id, "failure": failure, **state}

    def _where(self, model: Model, asked: Mapping[str, Any]) -> dict[str, Any]:
        return {"address": self.trainer.address, "prefix": self.trainer.settings.prefix}

    def _verify(self, model: Model, asked: Mapping[str, Any]) -> dict[str, Any]:
        """Unlike an update, it leaves the remembered settings as they were."""

        def find_proof() -> Proof:
            if not self._is_intact:
                raise spaces.WeightsDifferError("Its last update has failed. Update it again.")
            if self._proof is not None and self._proof.form == form and self._proof.is_sealed:
                return self._proof
            return Proof.at_rest(model, feed, form)

        def check() -> int:
            reader = self.trainer.reader()
            with reader.pin(views=feed.sources, group=model.group, **options) as pinned:
                proof.check(model, feed, pinned)
                return pinned.version

        before = asdict(self.trainer.settings)
        try:
            feed, form, options, *_ = self._reach(model, asked["info"])
            proof = together(model.group, find_proof)
            return {"version": together(model.group, check)}
        finally:
            self.trainer.configure(before)

    def _reach(self, model: Model, info: Mapping[str, Any]) -> _Reached:
        """Apply the settings, and wait for the trainer. If that fails, the old settings return."""
        trainer = self.trainer
        given, before = dict(info), asdict(trainer.settings)
        options = {name: given.pop(name) for name in _PULL_OPTIONS if name in given}

        def find() -> _Reached:
            if model.is_asleep:
                raise spaces.SettingError("The engine's weights are asleep. Wake them first.")
            trainer.configure(given)
            if trainer.settings.relay and model.can_sleep:
                raise spaces.SettingError(
                    "A relay reads its weights whenever a follower asks, and sleep mode unmaps "
                    "them. Leave out one of the two."
                )
            least = max(operator.index(options.get(name) or 0) for name in _PULL_OPTIONS[:2])
            newest = trainer.await_version(least, options.get("timeout"))
            views = trainer.published()
            recipes, first = find_recipes(trainer.reader(), trainer.settings.prefix)
            if least < first:
                if "version" in options:
                    raise _other_adapter(least)
                newest = trainer.await_version(first, options.get("timeout"))
                options["min_version"] = first
            feed, form = self._current_feed(model, views, recipes)
            model.rehearse(feed.specs)
            if "version" in options:
                # A version that has gone must show before the first write.
                sample = dict(islice(feed.sources.items(), 1))
                with trainer.reader().pin(views=sample, group=False, **options):
                    pass
            return _Reached(feed, form, options, newest, set(recipes))

        try:
            return together(model.group, find)
        except Exception:
            trainer.configure(before)
            raise

    def _current_feed(
        self, model: Model, views: dict[str, spaces.RemoteTensor], recipes: Mapping[str, str]
    ) -> tuple[Feed, object]:
        """It gives the same feed for as long as the same tensors are published."""
        reader, prefix = self.trainer.reader(), self.trainer.settings.prefix
        views.pop(ADAPTER_CONFIG, None)
        tensors = [(name, view.shape, view.dtype) for name, view in looked_up(views).items()]
        form = prefix, tensors, sorted(recipes)
        if self._feed is None or self._feed[:2] != (reader, form):
            if recipes:
                recipe = read_recipe(reader, list(recipes.values()))
                feed = adapted_feed(views, recipe, model, prefix)
            else:
                feed = plain_feed(views, model)
            if skeleton(model.config, len(views)) is None:
                check_parts(feed.specs, model)
            self._feed = reader, form, quantized(feed, model)
        feed = self._feed[2]
        feed.refresh(reader)
        return feed, form

    def _write(self, model: Model, reached: _Reached, *, only_loads: bool) -> None:
        # A loader may untie the parameters while it runs.
        ties = {name: id(tensor) for name, tensor in model.parameters().items()}

        def begin() -> tuple[Filling, spaces.PullReport | None]:
            """All that may fail in one worker alone, for which the others' reads would wait."""
            feed, filling = reached.feed, self._filling
            plan: Plan = {}
            if not only_loads:
                model.begin()
                plan = model.plan(feed.specs)
            if filling is None or filling.feed is not feed or filling.plan is not plan:
                filling = self._filling = Filling(feed, plan)
            return filling, self.trainer.delta_base(self._last_pull, reached.options.get("version"))

        self.version, self._is_intact, self._proof = None, False, None
        try:
            fill = partial(self._fill, model, reached, ties, *together(model.group, begin))
            version, proof = together(model.group, fill)
        except Exception:
            if not only_loads:
                model.abandon()
            raise
        if not only_loads:
            together(model.group, model.finish)
        self.version, self.failure, self._is_intact, self._proof = version, None, True, proof

    def _fill(
        self,
        model: Model,
        reached: _Reached,
        ties: Mapping[str, int],
        filling: Filling,
        base: spaces.PullReport | None,
    ) -> tuple[int, Proof]:
        feed, form, options, *_ = reached
        reader = self.trainer.reader()
        with torch.no_grad():
            filled = filling.run(model, reader, base, options)
        self._last_pull = filled.report
        # The version that has arrived may be later than the one whose heads were checked.
        feed.check_heads(reader)
        if reached.recipes:
            reader.names()
            recipes, first = find_recipes(reader, self.trainer.settings.prefix)
            if recipes.keys() != reached.recipes and 0 < first <= filled.report.version:
                raise _other_adapter(filled.report.version)
        # A quantized model has parameters that no checkpoint holds.
        is_quantized = model.quantizes or setting(model.config, "quantization_config")
        if filled.loaded is not None and not is_quantized:
            filling.check_complete(model, ties, filled.loaded)
        return filled.report.version, Proof.of_update(model, filling, filled, form)


def _other_adapter(version: int) -> spaces.SpacesError:
    return spaces.VersionConflictError(
        "The trainer has merged, unmerged, scaled or switched its adapter, so the settings of "
        f"version {version} are not at hand. Update to the newest version."
    )
