"""Works out which of a checkpoint's tensors are quantized, and how. Pure, with no I/O."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

from spaces.adapters.scales import SMALL_FLOATS, activation_scale_names, is_coded
from spaces.sources.catalog import CheckpointCatalog
from spaces_core.geometry.boxes import Shape
from spaces_core.manifest import TensorInfo

WIDE_FLOATS = ("bfloat16", "float16", "float32", "float64")
# A byte of these dtypes holds two 4-bit floats, the first one in its low bits.
PACKED = ("int8", "uint8", "float4_e2m1fn_x2")

_FP8 = SMALL_FLOATS - {"float8_e8m0fnu", *PACKED}
_SCALE_DTYPES = (*WIDE_FLOATS, "float8_e8m0fnu", "uint8")
_FP8_METHODS = ("fp8", "mxfp8")


class Weight(NamedTuple):
    """A weight whose elements are its codes, each times the scale of its block."""

    # The weight as a model of higher precision has it.
    info: TensorInfo
    codes: TensorInfo
    scale: TensorInfo
    # The length of a block in each dimension, in the order of the stored codes.
    block: Shape
    # True for MXFP4 experts. Their codes have a last dimension for the bytes of one block, and the
    # model has the transpose of each stored matrix.
    is_mxfp4: bool = False

    @property
    def stored_names(self) -> list[str]:
        """The names that the weight stands in for. A checkpoint need not have all of them."""
        return [self.codes.name, self.scale.name, *activation_scale_names(self.codes.name)]


class Quantization(NamedTuple):
    # What can be dequantized, by the weights' names.
    weights: dict[str, Weight]
    # For each other quantized tensor, a clause that says why it cannot be.
    refusals: dict[str, str]


class _Scheme(NamedTuple):
    """What a model's config.json says. `method` is None if it does not speak of quantization."""

    method: str | None = None
    block: Shape = ()
    dtype: str = "bfloat16"


class _UnfitError(Exception):
    """A tensor is quantized in a way that is not understood."""


def find_quantization(catalog: CheckpointCatalog, configs: Mapping[str, Any]) -> Quantization:
    """`configs` has the parsed config.json of each model, by the prefix of the model's names."""
    schemes = {prefix: _scheme_of(config) for prefix, config in configs.items()}
    found = Quantization({}, {})
    for name, info in catalog.infos.items():
        if not is_coded(info.shape, info.dtype) or not all(info.shape):
            continue
        prefix = max(filter(name.startswith, schemes), key=len, default="")
        try:
            weight = _weight_of(info, catalog.infos, schemes.get(prefix, _Scheme()))
        except _UnfitError as error:
            found.refusals[name] = f"{name!r} {error}"
            continue
        if weight and (catalog.holes(name) or catalog.holes(weight.scale.name)):
            found.refusals[name] = f"a part of {name!r} or of its scale was not saved"
        elif weight:
            found.weights[weight.info.name] = weight
    return found


def _scheme_of(config: Any) -> _Scheme:
    if not isinstance(config, dict):
        return _Scheme()
    text = config.get("text_config")
    settings = {**(text if isinstance(text, dict) else {}), **config}
    named = settings.get("dtype") or settings.get("torch_dtype")
    dtype = named if named in WIDE_FLOATS else _Scheme().dtype
    quantization = settings.get("quantization_config")
    if not quantization or not isinstance(quantization, dict):
        return _Scheme(dtype=dtype)
    block = quantization.get("weight_block_size")
    is_block = isinstance(block, list) and [type(n) is int and n > 0 for n in block] == [True] * 2
    method = str(quantization.get("quant_method", "an unnamed scheme"))[:80]
    return _Scheme(method, tuple(block or ()) if is_block else (), dtype)


def _weight_of(
    codes: TensorInfo, infos: Mapping[str, TensorInfo], scheme: _Scheme
) -> Weight | None:
    """None if the tensor is no quantized weight, as far as the names and the config tell."""
    name, method = codes.name, scheme.method
    if method not in (None, "mxfp4", *_FP8_METHODS):
        raise _UnfitError(f"is quantized with {method!r}")
    if name.endswith("_proj_blocks") and codes.dtype == "uint8":
        return _mxfp4_weight(codes, infos, scheme)
    is_declared = method in _FP8_METHODS
    if codes.dtype not in _FP8 and not (is_declared and codes.dtype in PACKED):
        return None
    # Without a config, only this name says for certain that the scale is a multiplier.
    names = [f"{name}_scale_inv"]
    if is_declared:
        names.append(f"{name}_scale")
        if name.endswith(".weight"):
            names += (name.removesuffix("weight") + own for own in ("scale", "qscale_weight"))
    scale = next(filter(None, map(infos.get, names)), None)
    if scale is None:
        if is_declared and codes.dtype in _FP8:
            raise _UnfitError(f"has no scale, which would be {names[0]!r}")
        return None
    shape, block = codes.shape, scheme.block
    if codes.dtype in PACKED:
        shape, block = (*shape[:-1], 2 * shape[-1]), ()
    lengths = _block_of(shape, scale.shape, block, is_declared=is_declared)
    if lengths is None or scale.dtype not in _SCALE_DTYPES:
        raise _misfit(codes, scale)
    return Weight(TensorInfo(name, shape, scheme.dtype), codes, scale, lengths)


def _mxfp4_weight(codes: TensorInfo, infos: Mapping[str, TensorInfo], scheme: _Scheme) -> Weight:
    name = codes.name.removesuffix("_blocks")
    scale = infos.get(f"{name}_scales")
    if scale is None:
        raise _UnfitError(f"has no scale, which would be {name + '_scales'!r}")
    if name in infos:
        raise _UnfitError(f"is stored beside {name!r}")
    if len(codes.shape) != 4 or (scale.shape, scale.dtype) != (codes.shape[:-1], "uint8"):
        raise _misfit(codes, scale)
    experts, rows, blocks, nbytes = codes.shape
    info = TensorInfo(name, (experts, 2 * nbytes * blocks, rows), scheme.dtype)
    return Weight(info, codes, scale, (1, 1, 2 * nbytes), is_mxfp4=True)


def _block_of(shape: Shape, grid: Shape, named: Shape, *, is_declared: bool) -> Shape | None:
    """The block that gives a weight this `grid` of scales, or None if that cannot be told.

    The config's block comes first. The last block of a dimension may be cut short, and dividing
    the lengths would then give blocks that the weight was not quantized in.
    """
    if prod(grid) == 1:
        return shape
    if grid == shape[:1]:
        return 1, *shape[1:]
    if len(grid) != len(shape) or not all(grid):
        return None
    if named:
        block = (*[1] * (len(shape) - 2), *named)
        if grid == tuple(-(-length // each) for length, each in zip(shape, block)):
            return block
    lengths: list[int] = []
    for length, count in zip(shape, grid):
        fitting = set() if length % count else {length // count}
        # With no config, a block is taken to be a power of two unless equal blocks fit too.
        power = 1 << (-(-length // count) - 1).bit_length()
        if not is_declared and count > 1 and -(-length // power) == count:
            fitting.add(power)
        if len(fitting) != 1:
            return None
        lengths += fitting
    return tuple(lengths)


def _misfit(codes: TensorInfo, scale: TensorInfo) -> _UnfitError:
    return _UnfitError(
        f"has shape {list(codes.shape)}, and neither config.json nor the shapes tell how its scale "
        f"{scale.name!r} ({scale.dtype}, {list(scale.shape)}) applies"
    )
