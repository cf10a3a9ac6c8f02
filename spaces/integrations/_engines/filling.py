"""Moves one version of a feed into a worker's model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

import spaces
from spaces.integrations._engines.feed import Feed, Fetch, Samples, Views, shape_of, whole
from spaces.integrations._engines.model import Model, Place, Plan, Weights
from spaces_core.wording import abbreviate


class Filled(NamedTuple):
    report: spaces.PullReport
    # The parameters that the engine's loader has filled. None if it does not tell.
    loaded: set[str] | None
    # For all that has not gone straight into the model's memory.
    samples: Samples


class Filling:
    """What the updates of one feed and one plan have in common."""

    def __init__(self, feed: Feed, plan: Plan) -> None:
        self.feed, self.plan = feed, plan
        # The tensors that go whole through the engine's loader.
        self.loaded = [name for name in feed.specs if name not in plan]
        places = [(name, place) for name in feed.specs for place in plan.get(name, ())]
        self.copied = [(name, place) for name, place in places if name in feed.copied]
        self.computed = [(name, place) for name, place in places if name not in feed.copied]
        self.planned = {place.parameter for _, place in places}
        self._target, self._mapping = alike(self.copied, feed.sources)
        self._repacked: set[str] | None = None

    def repacked(self, model: Model) -> set[str]:
        if self._repacked is None:
            self._repacked = set(filter(model.is_repacked, self.planned))
        return self._repacked

    def run(
        self,
        model: Model,
        reader: spaces.Reader,
        base: spaces.PullReport | None,
        options: Mapping[str, Any],
    ) -> Filled:
        target, mapping, sources = self._target, self._mapping, self.feed.sources
        how = {**options, "newer_than": base, "group": model.group}
        samples: Samples = []
        if not self.loaded and not self.computed:
            return Filled(reader.pull(target, mapping=mapping, cast=True, **how), set(), samples)
        with reader.pin(views=sources, **how) as pinned:
            report = spaces.PullReport(pinned.version, {}, 0.0, [], pinned.run_id)
            if target:
                report = pinned.pull(target, mapping, cast=True, newer_than=base)
            try:
                loaded = self._compute_and_load(model, Fetch(pinned, sources, samples))
            finally:
                self.feed.end()
        return Filled(report, loaded, samples)

    def _compute_and_load(self, model: Model, fetch: Fetch) -> set[str] | None:
        feed = self.feed

        def weights() -> Weights:
            ahead = fetch.all([name for name in self.loaded if name in feed.copied])
            for name in self.loaded:
                if name in feed.copied:
                    yield name, next(ahead)
                else:
                    yield name, feed.read(name, whole(feed.specs[name].shape), model.device, fetch)

        feed.start(fetch)
        for name, (box, tensor, _) in self.computed:
            if tensor.is_contiguous() and tensor.dtype == feed.specs[name].dtype:
                feed.fill(name, box, tensor.view(shape_of(box)), fetch)
            else:
                tensor.copy_(feed.read(name, box, tensor.device, fetch).reshape(tensor.shape))
        reported = model.load(weights()) if self.loaded else ()
        return None if reported is None else set(reported)

    def check_complete(self, model: Model, ties: Mapping[str, int], loaded: Iterable[str]) -> None:
        """Raise if a parameter got no weights. `ties` has one number for tied parameters."""
        filled = {ties.get(name) for name in (*self.planned, *loaded)}
        missing = [name for name, tie in ties.items() if tie not in filled]
        if missing := [name for name in missing if not model.is_kept(name)]:
            raise spaces.TensorNotFoundError(
                f"The space has no weights for {abbreviate(missing)}. Check `prefix` and `exclude`."
            )


def alike(
    places: Iterable[tuple[str, Place]], sources: Views
) -> tuple[dict[str, torch.Tensor], dict[str, spaces.RemoteTensor]]:
    """A target with an entry for each place, and its mapping to views of the same shapes."""
    target, mapping = {}, {}
    for index, (name, (box, tensor, _)) in enumerate(places):
        key, view = f"{name}#{index}", sources[name][box]
        try:
            target[key], mapping[key] = tensor.view(view.shape), view
        except RuntimeError:
            # Reshaping the view cuts it into rows, so that is the second choice.
            target[key], mapping[key] = tensor, view.reshape(tensor.shape)
    return target, mapping
