"""How PEFT rearranges a model: which keys are the base model's, and which an adapter's.

Nothing here imports PEFT until it is given a model that PEFT has made.
"""

from __future__ import annotations

import json
import weakref
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import nn

from spaces.adapters import companions, fsdp1, huggingface, modules, precision
from spaces.adapters.leaves import tensor_of
from spaces.adapters.shards import is_instance, loaded_class
from spaces_core.errors import LayoutError, SettingError

Mode = Literal["merge", "adapter"]

ADAPTER_CONFIG = "adapter_config.json"
# What a PeftModel puts before its base model's keys. An adapter's files always have it.
PREFIX = "base_model.model."

_TUNERS, _OTHER = "peft.tuners.tuners_utils", "peft.utils.other"
_EMBEDDINGS = ("embed_tokens", "lm_head")

# For each model: its keys, and what PEFT has said about its adapters while it had those keys.
_asked: weakref.WeakKeyDictionary[nn.Module, tuple[list[str], dict[str, dict[str, str]]]]
_asked = weakref.WeakKeyDictionary()


def check_mode(lora: object) -> None:
    if lora is not None and lora not in ("merge", "adapter"):
        raise SettingError(f'`lora` is {lora!r}. Pass "merge", "adapter" or None.')


def is_peft_model(module: object) -> bool:
    return is_instance(module, "peft.peft_model", "PeftModel")


def is_copy(module: object) -> bool:
    """Whether PEFT trains copies of this module, as `modules_to_save` asks."""
    return is_instance(module, _OTHER, "ModulesToSaveWrapper")


def is_adapted(module: nn.Module) -> bool:
    """Whether a module, under any wrappers, comes from `get_peft_model` or `add_adapter`."""
    if not loaded_class(_TUNERS, "BaseTuner"):
        return False
    module = modules.unwrapped(module)
    return is_peft_model(module) or bool(vars(module).get("peft_config"))


class Wrapped(NamedTuple):
    """A module of the plain model, as it lies inside PEFT's wrappers."""

    # The prefix of its keys in the wrapped model.
    path: str
    # The layers that adapt it, outermost first, each with the prefix of its own keys.
    layers: list[tuple[str, Any]]


class Adapted:
    """A model with adapters as it is now. Its own keys are those of `leaves`."""

    def __init__(self, model: nn.Module) -> None:
        visited: modules.Visited = []
        self.leaves = modules.contents(model, "", visited).leaves
        # The module under each prefix, without the wrappers of FSDP and the like.
        self.modules = dict(visited)
        outer = loaded_class("peft.peft_model", "PeftModel")
        roots = [
            path
            for path, module in self.modules.items()
            if isinstance(module, outer) or vars(module).get("peft_config")
        ]
        if not roots:
            raise LayoutError(
                f"This {type(model).__name__} has no PEFT adapter. Leave out `lora`, or pass the "
                "model that get_peft_model has returned."
            )
        # The outermost module with adapters, and the prefix of its keys.
        self.root = cast(Any, self.modules[roots[0]])
        self.stem, self._is_only = roots[0], roots[-1].startswith(roots[0])
        self.configs: Mapping[str, Any] = self.root.peft_config
        # The model that was given to PEFT, and the prefix of its keys.
        self.base_stem = self.stem
        while step := _step_inside(self.modules[self.base_stem], trained=False):
            self.base_stem += f"{step}."
        self.base: Any = self.modules[self.base_stem]
        kind = loaded_class(_TUNERS, "BaseTunerLayer")
        kinds = {one for one in set(map(type, self.modules.values())) if issubclass(one, kind)}
        self.layers: dict[str, Any] = {p: m for p, m in self.modules.items() if type(m) in kinds}

    def active(self) -> str:
        """The name of the one adapter that is in use."""
        names: set[str] = {name for layer in self.layers.values() for name in layer.active_adapters}
        found = sorted(names & self.configs.keys()) or list(self.configs)
        if len(found) != 1:
            raise LayoutError(
                f"The adapters {found} are all active, but an adapter's files hold only one. "
                "Choose one with set_adapter."
            )
        return found[0]

    def plain_modules(self, *, trained: bool) -> dict[str, Wrapped]:
        """The modules that unloading would leave, by the prefixes that their keys would have.

        With `trained`, the active copies of `modules_to_save` take the place of the originals.
        """
        found, pending = {}, [("", "")]
        while pending:
            plain, path = pending.pop()
            layers = []
            while step := _step_inside(self.modules[path], trained):
                if path in self.layers:
                    layers.append((path, self.layers[path]))
                path += f"{step}."
            found[plain] = Wrapped(path, layers)
            children = self.modules[path]._modules
            names = [name for name in children if children[name] is not None]
            pending += ((f"{plain}{name}.", f"{path}{name}.") for name in reversed(names))
        return found

    def plain_keys(self, plain_modules: Mapping[str, Wrapped]) -> dict[str, str]:
        """For each key of the model that these modules make up, the own key of its tensor."""
        prefixes, found = {one.path: plain for plain, one in plain_modules.items()}, {}
        for key in self.leaves:
            path, dot, name = key.rpartition(".")
            if path + dot in prefixes:
                found[prefixes[path + dot] + name] = key
        return found

    def unloaded(self, *, trained: bool) -> Any:
        """The model without PEFT's layers. It shares this one's tensors and config."""
        plain_modules = self.plain_modules(trained=trained)
        if isinstance(self.base, huggingface.model_class()):
            # The twin then shares the tokenizer's files, and does not look for them again.
            companions.of(self.base)
        twins = {
            plain: shallow_twin(self.modules[one.path]) for plain, one in plain_modules.items()
        }
        for plain, twin in twins.items():
            params = {n: p for n, p in twin._parameters.items() if n != fsdp1.FLAT_PARAMETER}
            children = {name: twins.get(f"{plain}{name}.") for name in twin._modules}
            vars(twin).update(_parameters=params, _buffers=dict(twin._buffers), _modules=children)
            vars(twin).pop("peft_config", None)
        keys = self.plain_keys(plain_modules)
        for plain, key in keys.items():
            path, dot, name = plain.rpartition(".")
            twin = twins[path + dot]
            (twin._buffers if name in twin._buffers else twin._parameters)[name] = self.leaves[key]
        if any(isinstance(leaf, tuple) for leaf in self.leaves.values()):
            # transformers takes a model's dtype from its parameters, and FSDP1's are no tensors.
            tensors = [tensor_of(self.leaves[key]) for key in keys.values()]
            vars(twins[""])["parameters"] = lambda: iter(tensors)
        return twins[""]

    def kept_in_float32(self, dtype: torch.dtype | None) -> set[str]:
        """The own keys that a `dtype=` argument leaves in float32."""
        return precision.kept_keys(self.leaves, {"": self.modules[""]}, dtype)

    def adapter_keys(self, name: str) -> dict[str, str]:
        """For each key of an adapter's file, the own key of its tensor."""
        if not self._is_only:
            raise LayoutError("The module holds several models with adapters. Pass one of them.")
        keys = list(self.leaves)
        if _asked.get(self.root, [None])[0] != keys:
            _asked[self.root] = keys, {}
        answers = _asked[self.root][1]
        if name not in answers:
            answers[name] = self._ask_for_keys(name, self._saves_embeddings(name))
        return answers[name]

    def keys_with_embeddings(self, name: str) -> dict[str, str]:
        """`adapter_keys`, and the embeddings, which any adapter's file may also hold."""
        return self._ask_for_keys(name, embeddings=True)

    def _ask_for_keys(self, name: str, embeddings: bool) -> dict[str, str]:
        """Let PEFT choose among stand-ins, since it would gather the real tensors."""
        from peft import get_peft_model_state_dict

        own = (key for key in self.leaves if key.startswith(self.stem))
        stand_ins = {key[len(self.stem) :]: torch.empty(0, device="meta") for key in own}
        keys = {id(tensor): self.stem + key for key, tensor in stand_ins.items()}
        twin = huggingface.bare_twin(self.root)
        lead = "" if is_peft_model(twin) else PREFIX.removesuffix(self.base_stem[len(self.stem) :])
        try:
            chosen = get_peft_model_state_dict(
                twin, dict(stand_ins), name, save_embedding_layers=embeddings
            )
            return {lead + key: keys[id(tensor)] for key, tensor in chosen.items()}
        except Exception as error:
            raise LayoutError(
                f"The adapter {name!r} uses {method_of(self.configs[name])}, whose files hold "
                "values that PEFT has to compute. Use PEFT's save_pretrained and load_adapter."
            ) from error

    def _saves_embeddings(self, name: str) -> bool:
        """What PEFT's "auto" decides, but without a request to the Hub."""
        config = self.configs[name]
        targets = getattr(config, "target_modules", None) or ()
        if isinstance(targets, str):
            targets = [path.split(".")[-2] for path in self.layers]
        has_tokens = getattr(config, "trainable_token_indices", None) is not None
        if not has_tokens and any(one in targets for one in _EMBEDDINGS):
            return True
        settings = getattr(self.base, "config", None)
        size, origin = getattr(settings, "vocab_size", None), config.base_model_name_or_path
        return bool(size and origin) and _vocabulary(type(settings), origin) not in (None, size)

    def adapter_config(self, name: str) -> str:
        """The text of the adapter_config.json that `save_pretrained` would write."""
        config = self.configs[name]
        fields = config.to_dict()
        if is_peft_model(self.root):
            fields["inference_mode"] = True
            if fields.get("base_model_name_or_path") is None:
                fields["base_model_name_or_path"] = vars(self.base).get("name_or_path") or None
            if config.task_type is None:
                kind = modules.class_of(self.base)
                fields["auto_mapping"] = {
                    "base_model_class": kind.__name__,
                    "parent_library": kind.__module__,
                }
        # Sorting the sets gives all ranks the same text.
        return json.dumps(fields, indent=2, sort_keys=True, default=sorted)


def shallow_twin(module: nn.Module) -> Any:
    """A module with the same attributes, in the class that it had before fully_shard."""
    twin: nn.Module = object.__new__(modules.class_of(module))
    vars(twin).update(vars(module))
    return twin


def method_of(config: Any) -> str:
    return str(getattr(config.peft_type, "value", config.peft_type))


def _step_inside(module: Any, trained: bool) -> str | None:
    """The path from one of PEFT's wrappers to what it wraps. None for any other module."""
    kind: type = type(module)
    wrapped = _wrapped_attribute(kind)
    if wrapped is None or wrapped not in module._modules:
        return None
    if wrapped == "original_module" and trained and not module.disable_adapters:
        active = [name for name in module.active_adapters if name in module.modules_to_save]
        if active:
            return f"modules_to_save.{active[0]}"
    return wrapped


@cache
def _wrapped_attribute(kind: type) -> str | None:
    for home, name, attribute in (
        ("peft.peft_model", "PeftModel", "base_model"),
        ("peft.mixed_model", "PeftMixedModel", "base_model"),
        (_TUNERS, "BaseTuner", "model"),
        (_TUNERS, "BaseTunerLayer", "base_layer"),
        (_OTHER, "ModulesToSaveWrapper", "original_module"),
        (_OTHER, "TrainableTokensWrapper", "token_adapter"),
    ):
        if issubclass(kind, loaded_class(home, name)):
            return attribute
    return None


def _vocabulary(kind: Any, origin: str) -> int | None:
    """The size of the vocabulary in the folder, or the cached download, that a model came from."""
    with suppress(OSError, ValueError, AttributeError):
        return int(kind.from_pretrained(origin, local_files_only=True).vocab_size)
    return None
