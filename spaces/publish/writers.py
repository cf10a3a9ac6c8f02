"""Finds out which optimizers and loads write to a rank's published memory."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor, nn
from torch.optim import Optimizer

from spaces.adapters import hooks, modules
from spaces.adapters.fingerprint import TensorPointers
from spaces.adapters.leaves import PLAIN, is_leaf, split
from spaces.publish.publisher import Publisher
from spaces_core.host.tensors import has_memory


def parameters_of(optimizer: Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class _Finding(NamedTuple):
    """Whether an optimizer writes published memory. It holds while `key` stays the same."""

    # The publisher's revision, the count of additions, and the optimizer's number of parameters.
    key: tuple[int, int, int]
    writes: bool


class Writers:
    """Caches its answers, since every step asks for them. Only the threads that train use it."""

    def __init__(self, publisher: Publisher) -> None:
        self._publisher = publisher
        self._models: WeakSet[nn.Module] = WeakSet()
        self._tracked: WeakSet[Optimizer] = WeakSet()
        # Rises when a model or an optimizer is added.
        self._additions = 0
        self._findings: WeakKeyDictionary[Optimizer, _Finding] = WeakKeyDictionary()
        self._partners: WeakKeyDictionary[Optimizer, WeakSet[Optimizer]] = WeakKeyDictionary()
        # A revision, and the ids of the tensors and storages that were published at that revision.
        self._published: tuple[object, set[int]] = None, set()

    def add_model(self, model: nn.Module) -> None:
        self._additions += model not in self._models
        self._models.add(model)

    def add_optimizer(self, optimizer: Optimizer) -> None:
        self._additions += optimizer not in self._tracked
        self._tracked.add(optimizer)
        hooks.note_optimizer(optimizer)

    def writes(self, optimizer: Optimizer) -> bool:
        """Whether the optimizer's steps are updates."""
        size = sum(len(group["params"]) for group in optimizer.param_groups)
        key = self._publisher.revision, self._additions, size
        known = self._findings.get(optimizer)
        if known is None or known.key != key:
            writes = optimizer in self._tracked or self._holds(parameters_of(optimizer))
            found = _Finding(key, writes)
            hooks.note_optimizer(optimizer)
            # A new revision alone leaves the partners as they are, unless the answer has changed.
            is_news = known is None or (known.key[1:], known.writes) != (key[1:], found.writes)
            if is_news and (found.writes or known is not None):
                self._partners.clear()
            known = self._findings[optimizer] = found
        return known.writes

    def is_published(self, things: hooks.Written) -> bool:
        """Whether loading into these modules, optimizers or tensors changes what readers get."""
        if isinstance(things, TensorPointers):
            ids = self._published_ids()
            return not (
                ids.isdisjoint(things.storage_ids) and ids.isdisjoint(map(id, things.tensors))
            )
        if not PLAIN.issuperset(map(type, things)):
            inside = (modules.module_leaves(one) for one in things if isinstance(one, nn.Module))
            things = [*things, *(leaf for leaves in inside for leaf in leaves.values())]
        return self._holds(things)

    def partners(self, optimizer: Optimizer) -> Iterable[Optimizer]:
        """The other optimizers that train the rest of this one's model."""
        if optimizer not in self._partners:
            self._partners[optimizer] = WeakSet(self._find_partners(optimizer))
        return self._partners[optimizer]

    def _find_partners(self, optimizer: Optimizer) -> list[Optimizer]:
        own = set(map(id, parameters_of(optimizer)))
        models = [list(model.parameters()) for model in self._models]
        models = [model for model in models if not own.isdisjoint(map(id, model))]
        rest = {id(one) for model in models for one in model if one.requires_grad} - own
        if models and not rest:
            return []
        partners = []
        for other in hooks.all_optimizers():
            theirs = set(map(id, parameters_of(other)))
            if models:
                is_partner = not rest.isdisjoint(theirs)
            else:
                # With no module to go by, all that a rank publishes counts as one model.
                is_partner = not theirs <= own and self.writes(other)
            if is_partner:
                partners.append(other)
        return partners

    def _published_ids(self) -> set[int]:
        revision = self._publisher.revision, self._additions
        if self._published[0] != revision:
            ids = self._publisher.live_ids()
            # A registered module's parameters count even after `to` has given them other memory.
            for model in self._models:
                ids.update(map(id, model.modules()), map(id, model.parameters()))
            self._published = revision, ids
        return self._published[1]

    def _holds(self, things: Collection[Any]) -> bool:
        """Whether any of these objects is published, or is a tensor on a published storage."""
        ids = self._published_ids()
        if not ids.isdisjoint(map(id, things)):
            return True
        if not PLAIN.issuperset(map(type, things)):
            things = [tensor for thing in filter(is_leaf, things) for tensor in split(thing)[0]]
        try:
            return not ids.isdisjoint(map(id, map(Tensor.untyped_storage, things)))
        except (RuntimeError, ValueError):
            # Sparse and lazy tensors have no storage.
            return any(id(one.untyped_storage()) in ids for one in filter(has_memory, things))
