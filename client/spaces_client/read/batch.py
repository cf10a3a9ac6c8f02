"""What a read is asked for, and what it gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import torch

from spaces_client.plan.views import View
from spaces_client.read import targets
from spaces_client.routes.destinations import Destinations
from spaces_core.device import devices


class VersionConstraint(NamedTuple):
    """The versions that will do: `least` and, unless it is `exact`, all later ones."""

    least: int = 0
    exact: bool = False
    # By run id, a higher least version that applies only in that run.
    after: Mapping[str, int] = MappingProxyType({})
    # If set, an exact version counts only in this run.
    run_id: str = ""

    def floor_in(self, run_id: str) -> int:
        return max(self.least, self.after.get(run_id, 0))


ANY = VersionConstraint()


class Outcome(NamedTuple):
    """The version that a read has delivered, and the run that it belongs to."""

    version: int
    run_id: str


class Batch(Destinations):
    """Views, and the destinations that they go into. The caller has checked that they match."""

    def __init__(self, views: Sequence[View], tensors: Sequence[torch.Tensor], new: bool) -> None:
        self.key = tuple(views), tuple(map(targets.layout_of, tensors, views))
        self.tensors, self.devices = tensors, devices.devices_of(tensors)
        # Whether the destinations were made for this read, so that nothing else refers to them.
        self.new = new
        # Whether an attempt may have written to the destinations.
        self.touched = False
