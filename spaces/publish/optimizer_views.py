"""Publishes a registered optimizer's state, and gives the user a live mapping of its views."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from torch import nn
from torch.optim import Optimizer

from spaces.adapters.leaves import Leaf, is_leaf, map_leaves
from spaces.adapters.optimizers import optimizer_leaves, optimizer_tree
from spaces.adapters.values import Packed, pack
from spaces.publish.publisher import Publisher
from spaces_client.client import Client
from spaces_client.tensor import RemoteTensor
from spaces_core.errors import DtypeError

_KEYS = ("state", "param_groups")


class OptimizerViews(Mapping[str, Any]):
    """{"state": {parameter name: {key: view}}, "param_groups": [...]}, made anew at each access."""

    def __init__(
        self,
        client: Client,
        publisher: Publisher,
        model: nn.Module,
        optimizer: Optimizer,
        prefix: str,
    ) -> None:
        self._client, self._publisher = client, publisher
        self._model, self._optimizer, self._prefix = model, optimizer, prefix
        publisher.follow(self._items, optimizer, prefix)

    def __getitem__(self, key: str) -> Any:
        self._client.lifetime.check()
        self._publisher.refresh_tree(id(self._optimizer), self._prefix)
        return map_leaves(
            optimizer_tree(self._model, self._optimizer)[key],
            lambda name: RemoteTensor(self._client, name, follows=True),
            f"{self._prefix}{key}.",
        )

    def __iter__(self) -> Iterator[str]:
        return iter(_KEYS)

    def __len__(self) -> int:
        return len(_KEYS)

    def __repr__(self) -> str:
        return f"OptimizerViews({type(self._optimizer).__name__}, prefix={self._prefix!r})"

    def _items(self) -> dict[str, Leaf | Packed]:
        items: dict[str, Leaf | Packed] = {}
        for name, item in optimizer_leaves(self._model, self._optimizer, self._prefix).items():
            if is_leaf(item):
                items[name] = item
                continue
            # An object that is no plain value is not published. A save still finds it in the
            # mapping.
            with suppress(DtypeError):
                items[name] = pack(item, name)
        return items
