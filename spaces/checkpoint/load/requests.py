"""Collects what the parts of a load's plan ask of the source, and what they find wrong."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from spaces.adapters.fingerprint import TensorPointers
from spaces.adapters.leaves import Leaf
from spaces.binding.binding import Binding
from spaces.binding.mapping import Inputs, Origin, names_in
from spaces.binding.problems import Problem, raise_if_any
from spaces.binding.target import LocalTarget
from spaces.checkpoint.load.naming import KeyMatch
from spaces_core.errors import LayoutError, TensorNotFoundError
from spaces_core.host.tensors import allocate
from spaces_core.wording import abbreviate

_ADVICE = "Build the state as it was saved, or see `prefix`, `mapping`, `cast` and `allow_missing`."


class Requests:
    """Tensors are only listed here, and filled later. Plain values are read at once."""

    def __init__(self, saved: KeyMatch) -> None:
        self.saved = saved
        # The plain values that have been read, by their keys.
        self.values: dict[str, Any] = {}
        # The state's keys for which the source has nothing.
        self.missing: list[str] = []
        self._leaves: dict[str, Leaf] = {}
        self._origins: dict[str, Origin | Inputs | None] = {}
        self._problems: list[Problem] = []

    def fill(self, key: str, leaf: Leaf, saved_key: str | None = None) -> None:
        """Ask for a tensor to be filled, from its own key unless a `saved_key` is given."""
        saved, saved_key = self.saved, saved_key or key
        origin: Origin | Inputs | None = None
        if saved_key in saved:
            origin = saved.origins[saved_key]
        elif key in saved.mapped.computed:
            origin = saved.mapped.origins[key]
        self._leaves[key], self._origins[key] = leaf, origin
        saved.used.update(name for name in names_in(origin) if name in saved.contents)

    def new(self, key: str) -> Any:
        """What was saved under a key: a plain value, an empty dict, or a tensor to be filled."""
        if key not in self.saved.tensors:
            self.fetch([key])
            return self.values.get(key, {})
        if key not in self._leaves:
            self.fill(key, allocate(*self.saved.tensors[key]))
        return self._leaves[key]

    def fetch(self, keys: Iterable[str]) -> None:
        """Read the plain values among these keys together, as each read may be a request."""
        wanted = [key for key in keys if key in self.saved.values and key not in self.values]
        self.values.update(zip(wanted, self.saved.read_values(wanted)))

    def refuse(self, key: str, reason: object) -> None:
        self._problems.append(Problem(LayoutError, f"{key!r} ({reason})"))

    def bind(self, *, cast: bool, allow_missing: bool) -> tuple[Binding, list[torch.Tensor]]:
        """Match the tensors with the source, and raise for all that is wrong with the state.

        Returns the binding, and the plain tensors that it refers to.
        """
        contents, pointers = self.saved.contents, TensorPointers(self._leaves.values())
        target = LocalTarget(self._leaves, pointers)
        binding = Binding(target, self._origins, contents.catalog, cast)
        self.missing = binding.missing + self.missing
        problems = binding.problems + self._problems
        if self.missing and not allow_missing:
            text = f"nothing was saved for {abbreviate(list(map(repr, self.missing)))}"
            unused = self.saved.unused()
            hint = f"The source has other keys, such as {unused[0]!r}." if unused else ""
            problems.append(Problem(TensorNotFoundError, text, hint))
        raise_if_any(problems, f"The state does not fit {contents}, and was not changed", _ADVICE)
        return binding, pointers.tensors
