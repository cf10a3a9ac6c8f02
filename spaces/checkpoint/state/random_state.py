"""`RandomState`: the global random generators of a process, as an entry of a state."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from spaces.checkpoint.state.values import identify

_GENERATORS = ("torch", "devices", "numpy", "python")


class RandomState:
    """Put it in a state to save and restore the generators of torch, its devices, NumPy and Python.

    Every rank puts one under the same key. Each save takes the generators' states at that moment,
    and a load sets each rank's generators to its own. At a larger world size, a new rank continues
    the stream that all ranks shared, or else gets a stream of its own.
    """

    def state_dict(self) -> dict[str, Any]:
        """The states that this process's generators have now."""
        return {
            "seed": torch.initial_seed(),
            "torch": torch.get_rng_state(),
            "devices": _device_states(),
            # Inside a tuple, the dict is one saved value whichever algorithm NumPy uses.
            "numpy": (_without_arrays(np.random.get_state(legacy=False)),),
            "python": random.getstate(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Set the generators to what `state_dict` gave."""
        torch.set_rng_state(state["torch"])
        np.random.set_state(state["numpy"][0])
        random.setstate(state["python"])
        if state["devices"]:
            for device, device_state in zip(_devices(), state["devices"]):
                torch.get_device_module(device).set_rng_state(device_state, device)


def for_new_size(saved: Sequence[Any], rank: int, world_size: int) -> dict[str, Any]:
    """The `resize` function of a `RandomState`."""
    if rank < len(saved) and saved[rank] is not None:
        return dict(saved[rank])
    known = [state for state in saved if state is not None]
    first = known[0]
    # One saved rank cannot show whether the job seeds all its ranks alike, but its seed can.
    may_share = len(known) > 1 or first["seed"] == torch.initial_seed()
    new = _seeded(f"{identify('state', first)} {rank}", has_devices=bool(first["devices"]))
    for name in _GENERATORS:
        if may_share and len({identify(name, state[name]) for state in known}) == 1:
            new[name] = first[name]
    return new


def _seeded(text: str, *, has_devices: bool) -> dict[str, Any]:
    seed = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest(), "little")
    algorithm = type(np.random.get_bit_generator())  # type: ignore[attr-defined]
    devices = _devices() if has_devices else []
    return {
        "torch": torch.Generator().manual_seed(seed).get_state(),
        "devices": tuple(
            torch.Generator(device).manual_seed(seed + index).get_state()
            for index, device in enumerate(devices)
        ),
        "numpy": (np.random.RandomState(algorithm(seed)).get_state(legacy=False),),
        "python": random.Random(seed).getstate(),
    }


def _devices() -> list[torch.device]:
    """The current device comes first, since a restart may give a rank another one."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return []
    module = torch.get_device_module(accelerator)
    current, count = module.current_device(), module.device_count()
    return [torch.device(accelerator.type, (current + step) % count) for step in range(count)]


def _device_states() -> tuple[torch.Tensor, ...]:
    """Asking a device that the job has not used would initialize it."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return ()
    module = torch.get_device_module(accelerator)
    if hasattr(module, "is_initialized") and not module.is_initialized():
        return ()
    return tuple(module.get_rng_state(device) for device in _devices())


def _without_arrays(state: Any) -> Any:
    """Lists can be unpickled without running any of NumPy's code."""
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
