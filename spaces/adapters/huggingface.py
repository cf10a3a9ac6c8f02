"""What transformers does between a model and its files: names, ties and configs.

This module imports transformers only once it is given one of that library's models or configs.
"""

from __future__ import annotations

import copy
import re
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from spaces.adapters import configs, deepspeed, fsdp2
from spaces.adapters.conversions import trace
from spaces.adapters.modules import WRAPPED, submodules
from spaces.adapters.renamings import add_rules_for_scales, renamed, transforms_of
from spaces.adapters.shards import loaded_class
from spaces_client.plan.views import View
from spaces_core.dtypes import dtype_name
from spaces_core.errors import LayoutError, SettingError
from spaces_core.threads.collector import without_collector

CONFIG, GENERATION_CONFIG = configs.CONFIG, "generation_config.json"

# For each model that lacks one of its tied weights, the ties of the whole model.
_whole_ties: weakref.WeakKeyDictionary[nn.Module, dict[str, str]] = weakref.WeakKeyDictionary()


def model_class() -> Any:
    """`PreTrainedModel`, or an empty tuple while transformers has not been imported."""
    return loaded_class("transformers.modeling_utils", "PreTrainedModel")


def models_in(module: nn.Module) -> dict[str, Any]:
    """The outermost transformers models in a module, by the prefixes of their keys."""
    kind, found = model_class(), dict[str, Any]()
    if isinstance(module, kind):
        return {"": module}
    if not kind:
        return {}
    for prefix, one in submodules(module):
        if isinstance(one, kind) and not prefix.startswith(tuple(found)):
            found[prefix] = one
    return found


def pretrained(module: nn.Module) -> Any:
    """The transformers model that a module is, under any wrappers, or None."""
    return models_in(module).get("")


def config_files(model: Any, dtype: torch.dtype | None) -> dict[str, str]:
    """The texts of the config files that `save_pretrained` would write, by file name."""
    config = copy.deepcopy(model.config)
    config.dtype = dtype_name(dtype or model.dtype)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    files = {CONFIG: config.to_json_string()}
    if model.can_generate():
        generation = copy.copy(model.generation_config)
        generation.compile_config = None
        files[GENERATION_CONFIG] = generation.to_json_string()
    return files


def without_weights(config: str, tensors: int = 0) -> Any:
    """The model that a config.json describes, on the meta device. See `configs.build`."""
    return configs.build(configs.parse(config), tensors)


def nearest_model(config: str, tensors: int = 0) -> Any:
    """Like `without_weights`, but an unknown class becomes its base model.

    None if that fails too.
    """
    with suppress(SettingError):
        return without_weights(config, tensors)
    with suppress(ImportError, SettingError, LookupError, TypeError):
        from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

        settings = configs.parse(config)
        name = MODEL_MAPPING_NAMES[settings["model_type"]]
        return configs.build(settings | {"architectures": [name]}, tensors)
    return None


def ties(model: Any) -> dict[str, str]:
    """For each key that the config ties to another, that other key. A stage may lack either."""
    expand: Any = getattr(model, "get_expanded_tied_weights_keys", lambda **_: {})
    with suppress(ValueError):
        return dict(expand(all_submodels=True))
    # The class's patterns miss a weight that another stage has, or that an adapter has moved.
    if model not in _whole_ties:
        _whole_ties[model] = {}
        with suppress(Exception):
            whole = without_weights(config_files(model, None)[CONFIG])
            _whole_ties[model] = dict(whole.get_expanded_tied_weights_keys(all_submodels=True))
    return _whole_ties[model]


def never_saved(model: Any) -> set[str]:
    """The keys that `from_pretrained` computes, such as a table of sines."""
    return set(model._keys_to_ignore_on_save or ())


def missing_keys(model: Any, saved: Iterable[str]) -> list[str]:
    """The keys for which `from_pretrained` would make values up, given files with these keys."""
    present = {key for keys in own_keys(model, saved).values() for key in keys}
    for key, other in ties(model).items():
        if key in present:
            present.add(other)
    present.update([key for key, other in ties(model).items() if other in present])
    optional = model._keys_to_ignore_on_load_missing or ()
    absent = model.state_dict().keys() - present - never_saved(model)
    return sorted(key for key in absent if not any(re.search(one, key) for one in optional))


def initial_value(model: Any, key: str) -> torch.Tensor:
    """The value that the model's initialiser gives to one key, on the CPU."""
    path, _, name = key.rpartition(".")
    module = bare_twin(model).get_submodule(path)
    places: Any = module._parameters if name in module._parameters else module._buffers
    places[name] = value = torch.zeros(places[name].shape, dtype=torch.float32, device="cpu")
    initialise(model, module)
    return value


def initialise(model: Any, module: nn.Module) -> None:
    with torch.no_grad(), torch.random.fork_rng([]):
        model._init_weights(module)


def is_ignored(model: Any, key: str) -> bool:
    """Whether `from_pretrained` silently skips this key of a file."""
    return any(re.search(one, key) for one in model._keys_to_ignore_on_load_unexpected or ())


def _find_keys(
    model: Any, saved: Iterable[str], own: Collection[str]
) -> tuple[dict[str, tuple[str, str | None]], dict[str, Any]]:
    """Rename saved keys as `from_pretrained` does, and keep those that lead to an `own` key.

    Returns two dicts. The first gives each saved key's own key, and the pattern of its converter if
    it has one. The second gives the converter of each pattern.
    """
    from transformers.core_model_loading import WeightConverter

    transforms = transforms_of(model, own)
    converters = [one for one in transforms if isinstance(one, WeightConverter)]
    found: dict[str, tuple[str, str | None]] = {}
    for key, name, pattern in renamed(model, transforms, saved, own):
        if name in own:
            found[key] = name, pattern
        elif key in own:
            found[key] = key, None
    return found, {pattern: one for one in converters for pattern in one.source_patterns}


def own_keys(model: Any, saved: Iterable[str]) -> dict[str, list[str]]:
    """For each saved key that `from_pretrained` takes, the keys of the model that it fills."""
    found, by_pattern = _find_keys(model, saved, model.state_dict().keys())
    filled = {}
    for key, (name, pattern) in found.items():
        # A converter that splits a tensor is found by the first of its results.
        targets = [""] if pattern is None else by_pattern[pattern].target_patterns
        filled[key] = [name.replace(targets[0], target) for target in targets]
    return filled


def from_files(model: Any, saved: Mapping[str, View], own: Collection[str]) -> dict[str, View]:
    """The `own` keys of a model as views of saved tensors, as `from_pretrained` would find them."""
    model = bare_twin(model)
    try:
        names, by_pattern = _find_keys(model, saved, own)
    except ImportError:
        return {key: view for key, view in saved.items() if key in own}
    found: dict[str, View] = {}
    joined: dict[str, dict[str, str]] = {}
    for key, (name, pattern) in names.items():
        if pattern is None:
            found[name] = saved[key]
        else:
            joined.setdefault(name, {})[key] = pattern

    def convert(tensors: dict[str, Any]) -> dict[str, Any]:
        results: dict[str, Any] = {}
        for name, patterns in joined.items():
            converter = copy.deepcopy(by_pattern[next(iter(patterns.values()))])
            for key, pattern in patterns.items():
                converter.add_tensor(name, key, pattern, tensors[key])
            results |= converter.convert(name, model=model, config=model.config)
        return {key: one[0] if isinstance(one, list) else one for key, one in results.items()}

    inputs = {key: saved[key] for patterns in joined.values() for key in patterns}
    return found | _trace(model, convert, inputs, "from_pretrained")


def to_files(
    model: Any, own: Mapping[str, View], are_one: Callable[[str, str], bool]
) -> dict[str, View]:
    """The keys that `save_pretrained` would write, as views of a model's `own` keys.

    `are_one` tells whether two keys are the same tensor, in which case a tied key is left out.
    """
    try:
        from transformers.core_model_loading import revert_weight_conversion
    except ImportError:
        raise SettingError(configs.NEEDS) from None
    tied = (pair for pair in ties(model).items() if set(pair) <= own.keys())
    dropped = {key for key, other in tied if are_one(key, other)} | never_saved(model)
    model = bare_twin(model)
    add_rules_for_scales(model, own)
    kept = {key: view for key, view in own.items() if key not in dropped}
    return _trace(model, lambda all: revert_weight_conversion(model, all), kept, "save_pretrained")


def _trace(
    model: Any, convert: Callable[[dict[str, Any]], Any], inputs: Mapping[str, View], instead: str
) -> dict[str, View]:
    may_step = instead == "from_pretrained"
    try:
        return without_collector(partial(trace, convert, inputs, may_step=may_step))
    except Exception as error:
        raise LayoutError(
            f"transformers' conversion between {type(model).__name__} and its files cannot be "
            f"followed: {str(error).rstrip('.')}. Check that the files are this model's, or use "
            f"{instead}."
        ) from error


def bare_twin(module: nn.Module) -> Any:
    """A copy of the module on the meta device, without FSDP's and other wrappers.

    transformers goes by the names of classes and the paths of modules, which wrappers change.
    """

    def blank(tensor: torch.Tensor | None) -> Any:
        return None if tensor is None else torch.empty(deepspeed.whole_shape(tensor), device="meta")

    def parameter(tensor: torch.Tensor | None) -> Any:
        return None if tensor is None else nn.Parameter(blank(tensor), requires_grad=False)

    module = deepspeed.inside(module)
    while wrapped := WRAPPED & module._modules.keys():
        module = module.get_submodule(min(wrapped))
    kind = type(module)
    if fsdp2.unit_class() in kind.__bases__:
        kind = kind.__bases__[-1]
    twin: nn.Module = object.__new__(kind)
    vars(twin).update(
        vars(module),
        _parameters={name: parameter(one) for name, one in module._parameters.items()},
        _buffers={name: blank(one) for name, one in module._buffers.items()},
        _modules={n: None if m is None else bare_twin(m) for n, m in module._modules.items()},
    )
    return twin
