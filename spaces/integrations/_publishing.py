"""What the frameworks' callbacks share: a snapshot every so many steps."""

from __future__ import annotations

from typing import Literal

import torch
from torch import nn

import spaces
from spaces.space import rank_of


class Publishing:
    def __init__(
        self,
        space: spaces.Spaces,
        prefix: str = "",
        every: int = 1,
        dtype: torch.dtype | None = None,
        *,
        lora: Literal["merge", "adapter"] | None = None,
    ) -> None:
        if not isinstance(space, spaces.Spaces):
            raise spaces.ArgumentError(f"`space` must be a Spaces, not {type(space).__name__}.")
        if type(every) is not int or every < 1:
            raise spaces.SettingError(f"`every` is {every!r}. Pass a number of steps above 0.")
        if lora not in (None, "merge", "adapter"):
            raise spaces.SettingError(f'`lora` is {lora!r}. Pass "merge", "adapter" or None.')
        self._space, self._prefix, self._every, self._dtype = space, prefix, every, dtype
        self._lora = lora
        self._published: int | None = None

    def _begin(self) -> None:
        """Until `_end`, a close of the space is a crash, even if the error has been caught."""
        rank_of(self._space).unfinished.add(self)

    def _end(self) -> None:
        rank_of(self._space).unfinished.discard(self)

    def _publish(self, model: nn.Module, step: int, *, always: bool = False) -> None:
        """Take a snapshot if one is due.

        Since the last call, the step may have grown by several, or by none while gradients
        accumulate.
        """
        last = self._published
        if last is None or (step != last and (always or step // self._every > last // self._every)):
            self._space.snapshot(model, self._prefix, self._dtype, version=step, lora=self._lora)
            self._published = step
