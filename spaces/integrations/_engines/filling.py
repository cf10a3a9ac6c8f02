"""Moves one version of a feed into a worker's model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import Any

import torch

import spaces
from spaces.integrations._engines.feed import Feed, whole
from spaces.integrations._engines.model import Model, Place, Plan, Slices, Weights
from spaces_core.wording import abbreviate


class Filling:
    """What the updates of one feed and one plan have in common."""

    def __init__(self, feed: Feed, plan: Plan) -> None:
        self.feed, self.plan = feed, plan
        # The tensors that go whole through the engine's loader.
        self.loaded = [name for name in feed.specs if name not in plan]
        places = [(name, place) for name in feed.specs for place in plan.get(name, ())]
        self.copied = [(name, place) for name, place in places if name in feed.copied]
        self.computed = [(name, place) for name, place in places if name not in feed.copied]
        self._planned = {place.parameter for _, place in places}
        self._target: dict[str, torch.Tensor] = {}
        self._mapping: dict[str, spaces.RemoteTensor] = {}
        for index, (name, place) in enumerate(self.copied):
            key = f"{name}#{index}"
            self._target[key], self._mapping[key] = _alike(place, feed.sources[name])

    def run(
        self,
        model: Model,
        reader: spaces.Reader,
        base: spaces.PullReport | None,
        options: Mapping[str, Any],
    ) -> tuple[spaces.PullReport, set[str] | None]:
        """Gives the report, and the parameters that the loader has filled, if it tells."""
        target, mapping = self._target, self._mapping
        how = {**options, "newer_than": base, "group": model.group}
        if not self.loaded and not self.computed:
            return reader.pull(target, mapping=mapping, cast=True, **how), set()
        with reader.pin(views=self.feed.sources, **how) as pinned:
            report = spaces.PullReport(pinned.version, {}, 0.0, [], pinned.run_id)
            if target:
                report = pinned.pull(target, mapping, cast=True, newer_than=base)
            return report, self._compute_and_load(model, pinned)

    def _compute_and_load(self, model: Model, pinned: spaces.Pinned) -> set[str] | None:
        feed = self.feed

        def fetch(key: str, box: Slices, device: torch.device) -> torch.Tensor:
            view = feed.sources[key][box]
            out = torch.empty(view.shape, dtype=view.dtype, device=device)
            pinned.read(view, out)
            return out

        def weights() -> Any:
            ahead = pinned.items([name for name in self.loaded if name in feed.copied])
            for name in self.loaded:
                if name in feed.copied:
                    yield next(ahead)
                else:
                    yield name, feed.read(name, whole(feed.specs[name].shape), model.device, fetch)

        feed.start(fetch)
        for name, (box, tensor, _) in self.computed:
            tensor.copy_(feed.read(name, box, tensor.device, fetch).reshape(tensor.shape))
        if not self.loaded:
            return set()
        stream: Weights
        with closing(weights()) as stream:
            reported = model.load(stream)
        return None if reported is None else set(reported)

    def check_complete(self, model: Model, ties: Mapping[str, int], loaded: Iterable[str]) -> None:
        """Raise if a parameter got no weights. `ties` has one number for tied parameters."""
        filled = {ties.get(name) for name in (*self._planned, *loaded)}
        missing = [name for name, tie in ties.items() if tie not in filled]
        if missing := [name for name in missing if not model.is_kept(name)]:
            raise spaces.TensorNotFoundError(
                f"The space has no weights for {abbreviate(missing)}. Check `prefix` and `exclude`."
            )


def _alike(place: Place, source: spaces.RemoteTensor) -> tuple[torch.Tensor, spaces.RemoteTensor]:
    """Give both one shape. Reshaping the view cuts it into rows, so that is the second choice."""
    view = source[place.box]
    try:
        return place.tensor.view(view.shape), view
    except RuntimeError:
        return place.tensor, view.reshape(place.tensor.shape)
