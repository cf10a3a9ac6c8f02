"""What a load's source holds, and the small reads that a load makes while it plans."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from spaces.sources.source import ConfigFiles, Source, SourcePin
from spaces_client.plan.views import View
from spaces_core.dtypes import VALUE
from spaces_core.manifest import TensorInfo


class Contents:
    """Lists a source once, so that every plan of one load sees the same names."""

    def __init__(self, source: Source) -> None:
        self.source, self.catalog = source, source.catalog()
        infos = list(filter(None, map(self.catalog.find, self.catalog.names())))
        self.tensors: dict[str, TensorInfo] = {i.name: i for i in infos if i.dtype != VALUE}
        self.values = {info.name for info in infos if info.dtype == VALUE}
        # All keys in the order in which they were saved, including those of empty dicts.
        self.keys = list(self.catalog.paths or [*self.tensors, *sorted(self.values)])
        # Once this is set, all reads go through it.
        self.pin: SourcePin | None = None
        self.has_read = False

    def __str__(self) -> str:
        return str(self.source)

    def __contains__(self, name: object) -> bool:
        return name in self.tensors or name in self.values

    @cached_property
    def config_files(self) -> ConfigFiles:
        """The first plan reads these, because a pin holds only the names that are loaded."""
        return self.source.config_files()

    def view(self, origin: str | View) -> View:
        return View.whole(self.tensors[origin]) if isinstance(origin, str) else origin

    def read_tensor(self, origin: str | View) -> torch.Tensor:
        self.has_read, views = True, [self.view(origin)]
        return (self.pin.read(views) if self.pin else self.source.fetch(views).tensors)[0]

    def read_values(self, names: Sequence[str]) -> list[Any]:
        if not names:
            return []
        self.has_read = True
        return (self.pin or self.source).read_values(names)

    def same_values(self, one: View, other: View) -> bool:
        self.has_read = True
        if self.pin is not None:
            return self.pin.same_values(one, other)
        with self.source.pin([one, other]) as pin:
            return pin.same_values(one, other)
