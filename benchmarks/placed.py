"""Real tensors in a (pp, tp, dp) layout, for comparing a pull with its estimate."""

from __future__ import annotations

import zlib
from collections.abc import Iterator

import torch

from spaces import PullReport, Spaces
from spaces.cost.models.model import Model
from spaces.cost.traffic.flows import Side
from spaces_core.geometry.boxes import Box
from spaces_core.manifest import TensorInfo


def _own(model: Model, side: Side, rank: int) -> Iterator[tuple[TensorInfo, Box]]:
    for info, box, group in model.pieces(side.layout):
        if rank in side.ranks(group):
            yield info, box


def _values(info: TensorInfo, box: Box) -> torch.Tensor:
    """They depend on the name and the position, and are exact in bfloat16."""
    dtype = getattr(torch, info.dtype)
    values = torch.tensor(zlib.crc32(info.name.encode()), dtype=torch.int64)
    for start, length in zip(*box):
        steps = torch.arange(start, start + length) % 127
        values = (3 * values.long() % 127).to(dtype)[..., None] + steps.to(dtype)
    return values if info.shape else (values % 127).to(dtype)


def publish(space: Spaces, model: Model, side: Side, prefix: str) -> None:
    for info, box in _own(model, side, space.rank):
        space.register_shard(prefix + info.name, info.shape, *box, _values(info, box))


class Target:
    """This rank's tensors in a layout. Make it once every rank has published."""

    def __init__(self, space: Spaces, model: Model, side: Side, prefix: str) -> None:
        # A reader chooses only among the replicas that it has heard of.
        space.names()
        self._space = space
        self._boxes = {
            f"{info.name}{box}": (info, box) for info, box in _own(model, side, space.rank)
        }
        self._tensors, self._views = {}, {}
        for key, (info, box) in self._boxes.items():
            self._tensors[key] = torch.full(box.length, -1, dtype=getattr(torch, info.dtype))
            slices = tuple(slice(start, start + length) for start, length in zip(*box))
            self._views[key] = space.get_tensor(prefix + info.name)[slices]

    def pull(self) -> PullReport:
        return self._space.pull(self._tensors, mapping=self._views)

    def check(self) -> None:
        for key, place in self._boxes.items():
            if not torch.equal(self._tensors[key], _values(*place)):
                raise RuntimeError(f"{key} has other values than its source")

    def clear(self) -> None:
        for tensor in self._tensors.values():
            tensor.fill_(-1)
