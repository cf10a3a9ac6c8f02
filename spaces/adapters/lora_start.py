"""The values with which an adapter starts, for a model whose base weights are loaded afterwards.

PEFT derives some of an adapter's tensors from the base weights when it makes the adapter. Until the
adapter has been trained or loaded, those have to follow a load of the base. Each rank judges by its
own parts, which are enough to tell a new adapter from a trained one.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import Any

import torch

from spaces.adapters.leaves import localize
from spaces.adapters.peft import Adapted
from spaces_core.errors import LayoutError
from spaces_core.geometry.boxes import Box
from spaces_core.host.tensors import has_memory

# No trained factor has an element of this size.
_WILD = 1e4
# These take the adapter's first values out of the base weights, which they change.
_MUTATING = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


def changes_base(config: dict[str, Any]) -> str | None:
    """The setting by which an adapter has rewritten the base weights, if it has one."""
    start = config.get("init_lora_weights")
    if isinstance(start, str) and start.lower().startswith(_MUTATING):
        return f"init_lora_weights={start!r}"
    return "kasa_config" if config.get("kasa_config") else None


class Start:
    """Whether one adapter of a model is still as it started, and what its start should be."""

    def __init__(self, model: Adapted, name: str) -> None:
        self._model, self._name = model, name
        # For each LoRA layer, the keys of the factor that starts at random and of the zero one.
        self._pairs: dict[str, tuple[str, str]] = {}
        for path in model.layers:
            linear = f"{path}lora_A.{name}.weight", f"{path}lora_B.{name}.weight"
            embedding = f"{path}lora_embedding_B.{name}", f"{path}lora_embedding_A.{name}"
            for pair in (linear, embedding):
                if pair[0] in model.leaves:
                    self._pairs[path] = pair
        sizes = [tuple(map(self._largest, pair)) for pair in self._pairs.values()]
        known = [size for pair in sizes for size in pair if size is not None]
        # Whether the factors are uninitialised memory, as after `to_empty`.
        self.is_garbage = (0, 0) in sizes or not all(size < _WILD for size in known)
        # Whether the adapter changes no output yet.
        self.is_new = self.is_garbage or {zero for _, zero in sizes} - {None} == {0}

    def _largest(self, key: str) -> float | None:
        parts = [part for _, part in self._boxes(key)]
        return max((part.detach().abs().max().item() for part in parts), default=None)

    def _boxes(self, key: str) -> list[tuple[Box, torch.Tensor]]:
        boxes = localize(self._model.leaves[key], repr(key)).boxes
        return [(box, part) for box, part in boxes if has_memory(part)]

    def is_copy_of(self, key: str, original: str) -> bool:
        """Whether a tensor of `modules_to_save` has yet to part from its original."""
        if self.is_new:
            return True
        own, theirs = self._boxes(key), self._boxes(original)
        return len(own) == len(theirs) and all(
            box == other_box and torch.equal(part, other.to(part.dtype))
            for (box, part), (other_box, other) in zip(own, theirs)
        )

    def values(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The keys that need new values once the base is loaded, each with its whole tensor."""
        for path, (random, zero) in self._pairs.items():
            if self.is_garbage:
                yield random, self._random(random)
                for key in (zero, f"{path}lora_B.{self._name}.bias"):
                    if key in self._model.leaves:
                        yield key, torch.zeros(self._model.leaves[key].shape, device="cpu")
            magnitude = f"{path}lora_magnitude_vector.{self._name}.weight"
            if self.is_new and magnitude in self._model.leaves:
                yield from self._norms(path, magnitude)

    def _random(self, key: str) -> torch.Tensor:
        """A draw from PEFT's distribution, which is the same on all ranks."""
        values = torch.empty(self._model.leaves[key].shape, device="cpu")
        generator = torch.Generator().manual_seed(zlib.crc32(key.encode()))
        if "lora_embedding_B" in key:
            return values.normal_(generator=generator)
        if self._model.configs[self._name].init_lora_weights == "gaussian":
            return values.normal_(std=1 / len(values), generator=generator)
        bound = values[0].numel() ** -0.5
        return values.uniform_(-bound, bound, generator=generator)

    def _norms(self, path: str, key: str) -> Iterator[tuple[str, torch.Tensor]]:
        """DoRA's magnitudes start as the norms of the base weight's rows."""
        layer, weight = self._model.layers[path], f"{path}base_layer.weight"
        shape = self._model.leaves[weight].shape
        is_flipped = getattr(layer, "fan_in_fan_out", False) or self._name in layer.lora_embedding_A
        dim, others = int(is_flipped), [d for d in range(len(shape)) if d != int(is_flipped)]
        norms = torch.full((shape[dim],), torch.nan, device="cpu")
        for (offset, length), part in self._boxes(weight):
            if all(length[other] == shape[other] for other in others):
                rows = torch.linalg.vector_norm(part.detach().float(), dim=others)
                norms[offset[dim] : offset[dim] + length[dim]] = rows.to(part.dtype).cpu()
        whole = norms.view(self._model.leaves[key].shape)
        spans = ([slice(a, a + n) for a, n in zip(*box)] for box, _ in self._boxes(key))
        if any(whole[tuple(span)].isnan().any() for span in spans):
            raise LayoutError(
                f"DoRA's {key!r} cannot be computed from this rank's part of the base weight. "
                "Load the base model before you add DoRA, and then load any adapter."
            )
        yield key, whole
