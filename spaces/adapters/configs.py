"""Builds the model that a config.json describes, on the meta device.

A config comes from outside, and transformers would build or download whatever it asks for. So its
counts are checked first, the settings that name code are dropped, and the build has a budget.
"""

from __future__ import annotations

import json
import math
import re
import reprlib
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from spaces.adapters.scales import is_quantized
from spaces_core.documents import parse_json
from spaces_core.errors import LimitError, SettingError, SpacesError
from spaces_core.limits import check_amount

CONFIG = "config.json"
NEEDS = "This needs transformers 5. Run: pip install 'tensor-spaces[transformers]'"

MAX_BYTES = 16 << 20
MAX_LAYERS, MAX_COUNT = 1 << 12, 1 << 18
# A model may have this many weights, and four more for each tensor that is to be exported.
MAX_WEIGHTS = 1 << 13

# Constructors make lists of these lengths, which no budget of calls would stop.
_LIMITS = (
    (re.compile(r"(^|_)(layers?|depths?|blocks|cycles)$|^num_layers_"), MAX_LAYERS),
    (re.compile(r"(^|_)(labels|experts|heads?|codebooks|groups|stages|levels)$"), MAX_COUNT),
)
# These name code on the Hub, or a file to load, and change no weight's name or shape.
_DROPPED = re.compile(r"(attn|experts)_implementation|^auto_map$|remote_code|^checkpoint_path$")
# How transformers writes the floats that JSON lacks.
_FLOATS = {"Infinity": math.inf, "-Infinity": -math.inf, "NaN": math.nan}

_kernels_lock = threading.RLock()


def parse(text: str) -> dict[str, Any]:
    """A config's settings, as they are written."""
    settings = parse_json(text, CONFIG, SettingError, most=MAX_BYTES)
    if not isinstance(settings, dict):
        raise SettingError(f"{CONFIG} must hold a JSON object, not {reprlib.repr(settings)}.")
    return settings


def build(settings: Mapping[str, Any], tensors: int = 0) -> Any:
    """The model, without weights. `tensors` is the number of those that the caller has for it."""
    try:
        import transformers
        from transformers import core_model_loading  # noqa: F401
    except ImportError:
        raise SettingError(NEEDS) from None
    names = settings.get("architectures")
    name = names[0] if isinstance(names, list) and names else None
    safe = _made_safe("", settings)
    try:
        kind: Any = getattr(transformers, name, None) if isinstance(name, str) else None
        if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
            raise SettingError(
                f"{CONFIG} does not describe one of transformers' own models. Its 'architectures' "
                f"must name the class, but is {reprlib.repr(names)}."
            )
        with _no_kernels(), torch.device("meta"), _Budget(MAX_WEIGHTS + 4 * tensors):
            config = kind.config_class.from_dict(safe)
            config._attn_implementation = "eager"
            return kind(config)
    except SpacesError:
        raise
    except Exception as error:
        raise SettingError(f"{CONFIG} does not build a {name}: {_cause(error, safe)}.") from None


def for_export(text: str, tensors: Collection[Any]) -> str:
    """The config without the settings that were only true of the files that it came with."""

    def is_stale(name: str, value: Any) -> bool:
        if name == "quantization_config":
            return not is_quantized(value, tensors)
        return name == "transformers_weights"

    def cleaned(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {name: cleaned(item) for name, item in value.items() if not is_stale(name, item)}

    if '"quantization_config"' not in text and '"transformers_weights"' not in text:
        return text
    settings = parse(text)
    kept = cleaned(settings)
    return text if kept == settings else json.dumps(kept, indent=2) + "\n"


def _made_safe(name: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_made_safe(name, item) for item in value]
    if isinstance(value, dict):
        if value.keys() == {"__float__"}:
            return _FLOATS.get(str(value["__float__"]), value)
        _refuse_downloads(value)
        kept = (key for key in value if not _DROPPED.search(key))
        return {key: _made_safe(key, value[key]) for key in kept}
    if type(value) is int and value > MAX_LAYERS:
        for pattern, most in _LIMITS:
            if pattern.search(name) and value > most:
                raise LimitError(
                    f"{CONFIG} sets {name[:100]!r} to {reprlib.repr(value)}, and the limit is "
                    f"{most:,}. Check that it is this model's config."
                )
    return value


def _refuse_downloads(settings: Mapping[str, Any]) -> None:
    """transformers looks a backbone's name up on the Hub, and timm a name that has a scheme."""
    is_timm = settings.get("use_timm_backbone") or settings.get("model_type") == "timm_backbone"
    is_given = is_timm or settings.get("backbone_config")
    for name in ("backbone", "architecture"):
        value = settings.get(name)
        if isinstance(value, str) and (":" in value or (name == "backbone" and not is_given)):
            raise SettingError(
                f"{CONFIG} sets {name!r} to {reprlib.repr(value)}, which would be downloaded. Use "
                "the config that save_pretrained writes for the model."
            )


@contextmanager
def _no_kernels() -> Iterator[None]:
    """On a host with a GPU, some constructors fetch a kernel from the Hub, and go on without it."""
    from transformers.integrations import hub_kernels

    builder = threading.get_ident()

    def get_kernel(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == builder:
            raise ImportError("a model without weights needs no kernel")
        return original(*args, **kwargs)

    with _kernels_lock:
        original: Any = getattr(hub_kernels, "get_kernel", None)
        try:
            vars(hub_kernels)["get_kernel"] = get_kernel
            yield
        finally:
            vars(hub_kernels)["get_kernel"] = original


class _Budget(TorchFunctionMode):
    """Stops a constructor on this thread once it has made too many weights."""

    def __init__(self, most: int) -> None:
        super().__init__()
        self._most, self._made = most, 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (torch.empty, torch.zeros, torch.ones, torch.full, torch.randn, torch.tensor):
            self._made += 1
            check_amount(self._made, self._most, f"The model of {CONFIG}", "weights or more")
        return func(*args, **kwargs or {})


def _cause(error: Exception, settings: Mapping[str, Any]) -> str:
    """One line. A `KeyError` has only a value, so this finds the setting that has that value."""
    if isinstance(error, KeyError) and error.args and isinstance(error.args[0], str):
        for name, value in _flattened(settings):
            if error.args[0] in (value if isinstance(value, list) else [value]):
                return (
                    f"{name!r} is {reprlib.repr(error.args[0])}, which transformers does not know"
                )
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400].rstrip('.')}"


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}"[:100], value
