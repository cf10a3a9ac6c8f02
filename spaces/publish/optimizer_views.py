"""The live mapping of views that `register_optimizer` returns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from spaces.adapters.leaves import map_leaves
from spaces.adapters.optimizers import optimizer_tree
from spaces.publish.publisher import Publisher
from spaces_client.client import Client
from spaces_client.tensor import RemoteTensor

_KEYS = ("state", "param_groups")


@dataclass(eq=False, repr=False)
class OptimizerViews(Mapping[str, Any]):
    """{"state": {parameter name: {key: view}}, "param_groups": [...]}, made anew at each access."""

    _client: Client
    _publisher: Publisher
    _model: nn.Module
    _optimizer: Optimizer
    _prefix: str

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
