"""Tells quickly that loading a model takes nothing but filling its parameters and buffers."""

from __future__ import annotations

from operator import itemgetter

from torch import nn

from spaces.adapters import fsdp1, huggingface
from spaces.adapters.load_hooks import is_users
from spaces.adapters.modules import Visited

_HOOKS = itemgetter(
    "_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"
)


def are_plain(visited: Visited) -> bool:
    """False for any model that may have hooks, extra state or conversions. It errs on that side."""
    modules = list(map(itemgetter(1), visited))
    if not all(map(_is_plain_class, set(map(type, modules)))):
        return False
    # Few modules have hooks, so those are found by a loop in C.
    for state_hooks, *load_hooks in filter(any, map(_HOOKS, map(vars, modules))):
        if state_hooks or any(is_users(hook) for hooks in load_hooks for hook in hooks.values()):
            return False
    return True


def _is_plain_class(kind: type[nn.Module]) -> bool:
    inherited = ("state_dict", "load_state_dict", "_save_to_state_dict", "get_extra_state")
    return (
        not issubclass(kind, (fsdp1.unit_class(), huggingface.model_class()))
        and all(getattr(kind, name) is getattr(nn.Module, name) for name in inherited)
        and not is_users(kind._load_from_state_dict)
    )
