"""`Proof`: why one worker's weights are those of a version, with no weight moved again.

Memory that holds a box of a published tensor as it is gets compared with the holders' checksums,
and so does the worker's copy of an adapter. An engine also repacks, quantizes and merges weights,
and the holders have no checksum of the results. Those pass if an update of that very version and
run has made them, if the samples that it kept of its inputs are right, and if their parameters
still have the seals that they got then. Anything else is not checked, and `check` then raises.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

import spaces
from spaces.integrations._engines.feed import Feed, Samples, sample_of
from spaces.integrations._engines.filling import Filled, Filling, alike
from spaces.integrations._engines.model import Model, Place
from spaces_core.wording import abbreviate

_Places = Sequence[tuple[str, Place]]
# A seal has one sum for this many words of 8 bytes.
_WORDS = 1024


class Proof:
    def __init__(self, form: object, live: _Places, samples: Samples) -> None:
        self.form, self._live, self._samples = form, live, samples
        self.is_sealed = False
        self._seals: dict[str, torch.Tensor] = {}
        # The version and the run that the samples stand for, unless they are whole.
        self._origin: tuple[int, str] | None = None
        # The feed's tensors that nothing vouches for.
        self._unchecked: list[str] = []

    @classmethod
    def of_update(cls, model: Model, filling: Filling, filled: Filled, form: object) -> Proof:
        """Call it before the engine repacks anything, and call `seal` afterwards."""
        changed = filling.repacked(model) | {place.parameter for _, place in filling.computed}
        changed |= filling.planned if filled.loaded is None else filled.loaded
        live, samples = filling.copied, filled.samples
        if changed:
            live = [one for one in live if one[1].parameter not in changed]
            others = (one for one in filling.copied if one[1].parameter in changed)
            samples = samples + [(name, sample_of(place)) for name, place in others]
        proof = cls(form, live, samples)
        if changed and not filling.feed.is_all_adapter:
            proof._origin = filled.report.version, filled.report.run_id
        return proof

    @classmethod
    def at_rest(cls, model: Model, feed: Feed, form: object) -> Proof:
        """For weights that no update of this form has brought."""
        plan = model.plan_at_rest(feed.specs)
        plain = {
            name
            for name in feed.copied & plan.keys()
            if not any(model.is_repacked(place.parameter) for place in plan[name])
        }
        proof = cls(form, [(n, place) for n in feed.specs if n in plain for place in plan[n]], [])
        proof._unchecked = [name for name in feed.specs if name not in plain]
        return proof

    def seal(self, model: Model) -> None:
        if not self.is_sealed:
            self._seals = {name: _seal_of(one) for name, one in self._not_live(model).items()}
            self.is_sealed = True

    def check(self, model: Model, feed: Feed, pinned: spaces.Pinned) -> None:
        """Raise unless the weights are those of the pin's version."""
        self._compare(feed, pinned)
        others = self._not_live(model)
        for name, tensor in others.items():
            if name in self._seals and not torch.equal(_seal_of(tensor), self._seals[name]):
                raise spaces.WeightsDifferError(
                    f"Its parameter {name!r} has changed since its last update. Update it again."
                )
        unsealed = [name for name in others if name not in self._seals and not model.is_kept(name)]
        if unchecked := self._unchecked or unsealed:
            raise spaces.SettingError(
                f"It does not hold {abbreviate(unchecked)} as the trainer publishes them, so they "
                "can be checked only after an update from this trainer. Call `update` first."
            )
        if self._origin not in (None, (pinned.version, pinned.run_id)):
            run = "" if self._origin[1] == pinned.run_id else " of another run"
            raise spaces.WeightsDifferError(
                f"Its parameter {next(iter(self._seals), '')!r} was made from version "
                f"{self._origin[0]}{run}, and not from version {pinned.version}. Update it again."
            )

    def _compare(self, feed: Feed, pinned: spaces.Pinned) -> None:
        order = {name: index for index, name in enumerate(feed.specs)}
        held = sorted([*self._live, *self._samples], key=lambda one: order.get(one[0], len(order)))
        target, mapping = alike(held, feed.sources)
        try:
            if target:
                pinned.verify(target, mapping, cast=True)
        except spaces.WeightsDifferError as error:
            differing = set(error.names)
            first = next(name for (name, _), key in zip(held, target) if key in differing)
            raise spaces.WeightsDifferError(
                f"{first!r} is not as in version {pinned.version}. Update the engine."
            ) from None

    def _not_live(self, model: Model) -> dict[str, torch.Tensor]:
        """The parameters whose present memory is not compared with the holders' directly."""

        def memory(tensor: torch.Tensor) -> int:
            return tensor.untyped_storage().data_ptr()

        parameters = model.parameters()
        one_each = {place.parameter: place.tensor for _, place in self._live}
        live = {
            parameters[name].data_ptr()
            for name, tensor in one_each.items()
            if name in parameters and memory(tensor) == memory(parameters[name])
        }
        return {name: one for name, one in parameters.items() if one.data_ptr() not in live}


def _seal_of(tensor: torch.Tensor) -> torch.Tensor:
    """Sums of a tensor's bytes. They stay on its device, so an update does not wait for them."""
    dims = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    data = tensor.detach().permute(dims).reshape(-1).view(torch.uint8)
    if data.storage_offset() % 8:
        data = data.clone()
    end = len(data) - len(data) % (8 * _WORDS)
    sums = data[:end].view(torch.int64).view(-1, _WORDS).sum(1)
    return torch.cat([sums.view(torch.uint8), data[end:]])
