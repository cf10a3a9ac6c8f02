"""Fills a state dict or a module from a space, as one batch at one version."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from spaces.adapters.leaves import Leaf, flatten, localize, mark
from spaces.adapters.local import Local
from spaces.adapters.modules import module_leaves
from spaces_client import targets
from spaces_client.client import Client
from spaces_client.engine import Batch
from spaces_client.operation import Operation
from spaces_client.tensor import RemoteTensor, client_of, view_of
from spaces_client.views import View
from spaces_protos.errors import DtypeError, LayoutError, SpacesError
from spaces_protos.limits import check_name
from spaces_protos.manifest import TensorInfo

Origin = str | RemoteTensor
NameMap = Mapping[str, Origin | None] | Callable[[str], Origin | None]
Target = Mapping[Any, Any] | nn.Module

_LISTED = 8


@dataclass(frozen=True)
class PullReport:
    """What a pull did."""

    version: int
    bytes_by_route: dict[str, int]
    seconds: float
    # The names under the prefix that the pull did not read.
    unused: list[str]


class Pull:
    """Made on the caller's thread, so the target's tensors are the ones it held at the call."""

    def __init__(
        self, client: Client, target: Target, prefix: str, mapping: NameMap | None, cast: bool
    ) -> None:
        self._client, self._prefix = client, prefix
        self._advice = None if cast else "Pass cast=True to convert the values."
        self._started = time.perf_counter()
        if not isinstance(target, (nn.Module, Mapping)):
            raise LayoutError(
                f"pull fills a module or a dict of tensors, not a {type(target).__name__}."
            )
        leaves = module_leaves(target) if isinstance(target, nn.Module) else flatten(target)
        if isinstance(mapping, Mapping) and (strays := mapping.keys() - leaves.keys()):
            raise LayoutError(
                f"The mapping names {sorted(strays)[:_LISTED]}, which the target does not have. "
                "Its keys are the target's names."
            )
        self._wanted: dict[str, tuple[Leaf, Local, Origin]] = {}
        for name, leaf in leaves.items():
            if (origin := self._origin(name, mapping)) is not None:
                self._wanted[name] = leaf, localize(leaf, f"The target {name!r}"), origin
        self._touched = False

    def run(self, op: Operation, min_version: int | None) -> PullReport:
        self._client.locator.meet_everyone(op)
        wanted = self._untied()
        names = list(dict.fromkeys(o for _, o in wanted.values() if isinstance(o, str)))

        def fetch(infos: list[TensorInfo]) -> PullReport:
            known = {info.name: View.whole(info) for info in infos}
            views = {
                name: known[origin] if isinstance(origin, str) else view_of(origin, op)
                for name, (_, origin) in wanted.items()
            }
            batch = self._batch({name: local for name, (local, _) in wanted.items()}, views)
            try:
                outcome = self._client.engine.read(batch, op, min_version or 0)
            finally:
                self._touched |= batch.touched
            unused = self._unused(views.values())
            return PullReport(*outcome, time.perf_counter() - self._started, unused)

        try:
            return self._client.with_infos(names, op, fetch)
        except SpacesError as error:
            if self._touched:
                error.args = (f"{error} The target is incomplete: pull again before using it.",)
            raise

    def _origin(self, name: str, mapping: NameMap | None) -> Origin | None:
        origin: Origin | None = self._prefix + name
        if mapping is not None:
            origin = mapping.get(name, origin) if isinstance(mapping, Mapping) else mapping(name)
        if isinstance(origin, RemoteTensor):
            if client_of(origin) is not self._client:
                raise LayoutError(f"The mapping gives {name!r} a view of another space.")
        elif origin is not None:
            check_name(origin)
        return origin

    def _untied(self) -> dict[str, tuple[Local, Origin]]:
        """One name for each piece of memory: the last whose source exists, as sources drop some."""
        directory = self._client.directory
        chosen: dict[Hashable, str] = {}
        for name, (leaf, local, origin) in self._wanted.items():
            memory = mark(leaf) if local.boxes else name
            if not isinstance(origin, str) or directory.holders(origin).claims:
                chosen[memory] = name
            else:
                chosen.setdefault(memory, name)
        return {name: self._wanted[name][1:] for name in chosen.values()}

    def _batch(self, wanted: dict[str, Local], sources: dict[str, View]) -> Batch:
        views: list[View] = []
        tensors: list[torch.Tensor] = []
        problems: list[LayoutError] = []
        for name, local in wanted.items():
            source, label = sources[name], f"The target {name!r}"
            try:
                targets.check_match(local.shape, local.dtype, source, label, self._advice)
                for box, tensor in local.boxes:
                    targets.check_writable(tensor, label)
                    views.append(source.crop(box))
                    tensors.append(tensor)
            except LayoutError as problem:
                problems.append(type(problem)(str(problem)))
        if problems:
            kind = DtypeError if all(isinstance(p, DtypeError) for p in problems) else LayoutError
            more = len(problems) - _LISTED
            raise kind(" ".join(map(str, problems[:_LISTED])) + f" And {more} more." * (more > 0))
        return Batch(views, tensors, new=False)

    def _unused(self, views: Iterable[View]) -> list[str]:
        used = {part.info.name for view in views for part in view.parts}
        used.update(o if isinstance(o, str) else o.name for _, _, o in self._wanted.values())
        known = self._client.directory.known_names()
        return sorted(name for name in known - used if name.startswith(self._prefix))
