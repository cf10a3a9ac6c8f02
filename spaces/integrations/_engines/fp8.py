"""Quantizes a trainer's weights for an engine of an fp8 checkpoint, as that one's config says."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import spaces
from spaces.integrations._engines.feed import Feed, Fetch, has_codes, in_order, whole
from spaces.integrations._engines.heads import setting
from spaces.integrations._engines.model import Model, Slices, Spec
from spaces_core.dtypes import dtype_name
from spaces_core.manifest import TensorInfo
from spaces_core.wording import abbreviate

_CODES = torch.float8_e4m3fn
_LARGEST = torch.finfo(_CODES).max
# The weights are widened to float32 about this many at a time.
_STEP_ELEMENTS = 1 << 20


class Scheme(NamedTuple):
    # The rows and the columns that share a scale. 0 stands for all.
    block: tuple[int, int]
    # What a scale's name adds to its weight's.
    ending: str
    has_powers_of_two: bool = False


def quantized(feed: Feed, model: Model) -> Feed:
    """The feed that a quantized checkpoint would be, if the engine has one. It may refuse."""
    settings = setting(model.config, "quantization_config")
    infos = (TensorInfo(n, shape, dtype_name(dtype)) for n, (shape, dtype) in feed.specs.items())
    if not settings or has_codes(model, infos):
        return feed
    scheme = _scheme_of(settings)
    matrices = [name for name, spec in feed.specs.items() if len(spec.shape) == 2]
    wanted = {name for name, live in model.parameters().items() if model.is_fp8(name, live)}
    found = {name: own for name, own in model.parameters_for(matrices).items() if own in wanted}
    if left := sorted(own for own in wanted - set(found.values()) if not model.is_kept(own)):
        raise _refusal(f"no published matrix has the name for {abbreviate(left)}")
    return _Quantized(feed, list(found), scheme)


def _scheme_of(settings: Mapping[str, Any]) -> Scheme:
    method = settings.get("quant_method")
    if method == "compressed-tensors":
        return _compressed_scheme(settings)
    if method != "fp8":
        raise _refusal(f"its method is {method!r}")
    plain = {"activation_scheme": "dynamic", "fmt": "e4m3", "store_dtype": "fp8"}
    for field, value in {**plain, "kv_cache_scheme": None}.items():
        if (settings.get(field) or value) != value:
            raise _refusal(f"its {field} is {settings[field]!r}")
    if settings.get("scale_fmt") not in (None, "float", "ue8m0"):
        raise _refusal(f"its scale_fmt is {settings['scale_fmt']!r}")
    if block := settings.get("weight_block_size"):
        return Scheme((block[0], block[1]), "_scale_inv", settings.get("scale_fmt") == "ue8m0")
    return Scheme((0, 0), "_scale")


def _compressed_scheme(settings: Mapping[str, Any]) -> Scheme:
    groups = list((settings.get("config_groups") or {}).values())
    extras = ("kv_cache_scheme", "sparsity_config", "transform_config")
    if len(groups) != 1 or any(map(settings.get, extras)):
        raise _refusal("it has more than one way of compressing tensors")
    weights, inputs = groups[0].get("weights") or {}, groups[0].get("input_activations")
    blocks = {"tensor": (0, 0), "channel": (1, 0), "block": weights.get("block_structure")}
    block = blocks.get(weights.get("strategy", ""))
    if (weights.get("type"), weights.get("num_bits")) != ("float", 8) or not block:
        raise _refusal("its weights are not fp8 by tensor, channel or block")
    if (inputs and inputs.get("dynamic") is not True) or groups[0].get("output_activations"):
        raise _refusal("its activations have static scales")
    return Scheme((block[0], block[1]), "_scale")


def _refusal(reason: str) -> spaces.SpacesError:
    return spaces.DtypeError(
        f"The engine's checkpoint is quantized, and the trainer's weights cannot be made like it: "
        f"{reason}. Only fp8 with dynamic activations can be made. Publish the quantized tensors, "
        "or start the engine from unquantized files."
    )


def quantize(
    weight: torch.Tensor, block: tuple[int, int], *, has_powers_of_two: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes of a matrix, and the scale of each block. The last blocks may be cut short."""
    (rows, columns), (height, width) = weight.shape, block
    codes = torch.empty_like(weight, dtype=_CODES, memory_format=torch.contiguous_format)
    step, scales = height * max(1, _STEP_ELEMENTS // (height * columns)), []
    for start in range(0, rows, step):
        part = weight[start : start + step].to(torch.float32, copy=True)
        length = len(part)
        if length % height or columns % width:
            part = F.pad(part, (0, -columns % width, 0, -length % height))
        tiles = part.reshape(len(part) // height, height, -1, width)
        largest = torch.maximum(tiles.amax((1, 3)), -tiles.amin((1, 3)))
        scale = torch.where(largest > 0, largest / _LARGEST, 1.0)
        if has_powers_of_two:
            scale = scale.log2().ceil().exp2()
        tiles.div_(scale[:, None, :, None]).clamp_(-_LARGEST, _LARGEST)
        codes[start : start + step] = tiles.view(part.shape)[:length, :columns]
        scales.append(scale)
    return codes, torch.cat(scales)


class _Quantized(Feed):
    """It reads only the blocks that a box touches, so a worker may need less than a matrix."""

    def __init__(self, inner: Feed, weights: list[str], scheme: Scheme) -> None:
        self._inner, self._scheme = inner, scheme
        self.sources, self.copied = inner.sources, inner.copied - set(weights)
        specs, self.is_all_adapter = dict(inner.specs), inner.is_all_adapter
        self._blocks: dict[str, tuple[int, int]] = {}
        for name in weights:
            rows, columns = shape = specs[name].shape
            height, width = self._blocks[name] = scheme.block[0] or rows, scheme.block[1] or columns
            grid = (-(-rows // height), -(-columns // width)) if any(scheme.block) else ()
            specs[name], specs[name + scheme.ending] = (
                Spec(shape, _CODES),
                Spec(grid, torch.float32),
            )
        self.specs = in_order(specs)
        # The last weight, its blocks that were read, and their codes and scales.
        self._last: tuple[str, Slices, torch.Tensor, torch.Tensor] | None = None

    def refresh(self, reader: spaces.Reader) -> None:
        self._inner.refresh(reader)

    def check_heads(self, reader: spaces.Reader) -> None:
        self._inner.check_heads(reader)

    def start(self, fetch: Fetch) -> None:
        self._inner.start(fetch)

    def end(self) -> None:
        self._last = None
        self._inner.end()

    def fill(self, name: str, box: Slices, out: torch.Tensor, fetch: Fetch) -> None:
        weight = name.removesuffix(self._scheme.ending)
        if weight not in self._blocks:
            self._inner.fill(name, box, out, fetch)
            return
        block, shape = self._blocks[weight], self.specs[weight].shape
        if name == weight:
            cells = tuple(slice(s.start // n, -(-s.stop // n)) for s, n in zip(box, block))
        else:
            cells = box or whole((1, 1))
        if self._last is None or self._last[:2] != (weight, cells):
            spans = zip(cells, block, shape)
            outer = tuple(slice(s.start * n, min(s.stop * n, length)) for s, n, length in spans)
            wide = self._inner.read(weight, outer, out.device, fetch)
            powers = self._scheme.has_powers_of_two
            self._last = weight, cells, *quantize(wide, block, has_powers_of_two=powers)
        codes, scales = self._last[2:]
        if name == weight:
            first = [cell.start * length for cell, length in zip(cells, block)]
            out.copy_(codes[tuple(slice(s.start - at, s.stop - at) for s, at in zip(box, first))])
        else:
            out.copy_(scales.view(out.shape))
