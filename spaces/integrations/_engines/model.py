"""`Model`: what an engine tells about one worker's share of its model."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import torch
import torch.distributed as dist

Weights = Iterator[tuple[str, torch.Tensor]]
Slices = tuple[slice, ...]

_EXPERT = re.compile(r"(.*\.experts\.)\d+\.(\w+)\.weight")


class Spec(NamedTuple):
    """A tensor of the checkpoint that the engine loads."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Place(NamedTuple):
    """Where the engine's loader would copy one box of a checkpoint's tensor."""

    # One slice with a start and a stop for each dimension.
    box: Slices
    # A view of the live memory, with as many elements as the box, in the same order.
    tensor: torch.Tensor
    parameter: str


# The places of each tensor in this worker, which may be none. A tensor that the plan leaves out
# goes whole through `Model.load`.
Plan = Mapping[str, Sequence[Place]]


class Model(ABC):
    """An update calls `begin`, `plan`, `load` and `finish`, or `abandon` after a failure."""

    # The text of the engine's config.json.
    config: str
    device: torch.device
    # The gloo group of the engine's workers, if there are several.
    group: dist.ProcessGroup | None = None
    # The folder, or the name on the Hub, that the engine was started with.
    origin: str | None = None
    revision: str | None = None
    has_lora = False
    # Whether the engine quantizes what it loads.
    quantizes = False
    # Whether a first load takes the steps of an update. Otherwise it calls only `load`.
    plans_first_load = False
    # Whether the engine can unmap its weights, and whether they are unmapped now.
    can_sleep = False
    is_asleep = False
    # For each module that the engine fuses, the checkpoint's modules that go into it.
    fused: Mapping[str, Sequence[str]] = MappingProxyType(
        {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
    )

    @abstractmethod
    def parameters(self) -> Mapping[str, torch.Tensor]:
        """The live parameters that a checkpoint fills. A tied one is under each of its names."""

    @abstractmethod
    def load(self, weights: Weights) -> Iterable[str] | None:
        """Run the engine's loader, and give the names of the parameters that it reports."""

    def rehearse(self, tensors: Mapping[str, Spec]) -> None:  # noqa: B027
        """Raise if the loader would refuse these tensors. It must change nothing."""

    def begin(self) -> None:  # noqa: B027
        """Make the parameters writable in the checkpoint's layout."""

    def plan(self, tensors: Mapping[str, Spec]) -> Plan:
        """Find the places. `tensors` is the same object for as long as it has the same content."""
        return {}

    def finish(self) -> None:  # noqa: B027
        """Give the parameters the layout of their kernels."""

    def abandon(self) -> None:  # noqa: B027
        """Drop what a failed update has left half loaded."""

    def plan_at_rest(self, tensors: Mapping[str, Spec]) -> Plan:
        """Find the places between updates, for `verify`. It must change nothing."""
        return {}

    def is_repacked(self, parameter: str) -> bool:
        """Whether the engine may change a parameter's bytes after they have been loaded."""
        return False

    def is_kept(self, parameter: str) -> bool:
        """Whether an update may leave a parameter out."""
        return False

    def is_fp8(self, parameter: str, live: torch.Tensor) -> bool:
        """Whether the engine loads a parameter from fp8 codes."""
        return live.is_floating_point() and live.itemsize == 1

    def renamed(self, name: str) -> str:
        """A checkpoint's name, with the prefixes that the engine's modules have."""
        return name

    def parameters_for(self, names: Iterable[str]) -> dict[str, str]:
        """The parameter that each of a checkpoint's tensors goes into, where the names tell."""
        own, found = self.parameters(), {}
        parts = {part: whole for whole, listed in self.fused.items() for part in listed}
        experts = {
            (name.partition(".experts.")[0] + ".experts.", name.endswith(".w2_weight")): name
            for name in own
            if name.endswith((".w13_weight", ".w2_weight"))
        }
        for name in names:
            renamed = self.renamed(name)
            guesses = [renamed, ".".join(parts.get(part, part) for part in renamed.split("."))]
            if expert := _EXPERT.fullmatch(renamed):
                guesses.append(experts.get((expert[1], expert[2] in ("w2", "down_proj")), ""))
            if parameter := next(filter(own.__contains__, guesses), None):
                found[name] = parameter
        return found
