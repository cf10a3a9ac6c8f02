"""Spaces: one rank's place in a space."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from math import inf
from numbers import Real
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn

from spaces.adapters import modules
from spaces.adapters.leaves import Leaf, flatten, map_leaves
from spaces.adapters.optimizers import to_hook
from spaces.adapters.shards import BoxShard, FlatShard, as_shape, shared_box
from spaces.adapters.values import pack_values
from spaces.binding.matching import BindingCache
from spaces.job import lifecycle
from spaces.job.identity import find_job
from spaces.job.join import Listening
from spaces.job.rank import Rank
from spaces.publish.buffers import BufferCopies
from spaces.publish.optimizer_views import OptimizerViews
from spaces.publish.snapshot import Snapshots
from spaces.publish.update_block import UpdateBlock
from spaces.reader import Reader
from spaces_client.plan.views import View
from spaces_client.tensor import RemoteTensor
from spaces_core.arguments import expect, integer
from spaces_core.device.devices import Device
from spaces_core.errors import ArgumentError, LayoutError, SettingError, TensorNotFoundError
from spaces_core.limits import check_name, check_version
from spaces_core.net import network
from spaces_core.threads.operation import check_timeout

Size = Sequence[int] | int


class Spaces(Reader):
    """Joins the ranks of a job into a space, in which each publishes tensors and reads any.

    The ranks are those of `group`, of the default process group, of `store` with `rank` and
    `world_size`, or of the launcher. With none of these, this process is a space of one. The call
    waits for all ranks. `timeout` bounds that wait, `close`, and by default every read.

    A job that resumes starts at its step's `version`. Readers can delay an update by at most
    `max_hold` seconds, after which their reads fail.
    """

    def __init__(
        self,
        name: str = "default",
        group: dist.ProcessGroup | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        store: dist.Store | None = None,
        host: str | None = None,
        port: int = 0,
        advertise: str | None = None,
        token: str | None = None,
        tls: network.TLS | None = None,
        routes: Iterable[str] | None = None,
        timeout: float = 60.0,
        *,
        version: int = 0,
        max_hold: float | None = None,
        stream_port: int = 0,
    ) -> None:
        check_name(name)
        version = check_version(version)
        expect(max_hold, Real, "max_hold", optional=True)
        if max_hold is not None and not max_hold >= 0:
            raise SettingError(f"`max_hold` is a number of seconds, 0 or more, not {max_hold!r}.")
        timeout = check_timeout(timeout)
        wanted = Listening.of(host, port, advertise, token, tls, routes, stream_port)
        job = find_job(group, rank, world_size, store, timeout)
        self._rank = Rank(
            name, job, wanted, timeout, version, inf if max_hold is None else max_hold
        )
        try:
            super().__init__(self._rank.client, self._rank.steps)
            self._store, self._publisher = self._rank.store, self._rank.publisher
            self._snapshots = Snapshots(
                self._store, self._publisher, self._rank.updates, job.world_size
            )
            lifecycle.opened(self._rank)
            self._rank.list_on_host(with_token=wanted.token is None)
        except BaseException:
            self._rank.close(wait=False)
            raise

    @property
    def rank(self) -> int:
        return self._store.rank

    @property
    def address(self) -> str:
        """This rank's gRPC address, as `connect` takes it."""
        return self._rank.address

    @property
    def token(self) -> str:
        """The secret that gives access to every tensor in the space."""
        return self._rank.token

    @property
    def version(self) -> int:
        """The last version that this rank has published."""
        return self._store.versions.version

    @property
    def run_id(self) -> str:
        """The same on all ranks, and new at every start of the job."""
        return self._rank.roster.id

    def metrics(self) -> dict[str, float]:
        """What this rank's readers have cost it so far, as numbers for any logger."""
        self._client.lifetime.check()
        return self._store.metrics()

    def register(self, name: str, tensor: torch.Tensor) -> None:
        """Publish a tensor, or this rank's part of a DTensor or a ShardedTensor.

        Nothing is copied, and the space keeps the memory alive.
        """
        self._register(name, _without_history(tensor))

    def register_shard(
        self, name: str, global_size: Size, offset: Size, length: Size, local_tensor: torch.Tensor
    ) -> None:
        """Publish `local_tensor` as the box at `offset` of a tensor of `global_size`."""
        label = repr(name)
        box = shared_box(as_shape(offset, "offset", label), as_shape(length, "length", label))
        shape = as_shape(global_size, "global size", label)
        self._register(name, BoxShard(shape, box, _without_history(local_tensor)))

    def register_linear(
        self, name: str, global_size: Size, offset: int, length: int, local_tensor: torch.Tensor
    ) -> None:
        """Publish `local_tensor` as `length` elements from `offset` of the flattened tensor."""
        label = repr(name)
        span = as_shape(offset, "offset", label) + as_shape(length, "length", label)
        if len(span) != 2:
            raise LayoutError(f"The offset and the length of {label} must be one number each.")
        shape = as_shape(global_size, "global size", label)
        self._register(name, FlatShard(shape, span[0], span[1], _without_history(local_tensor)))

    def register_state_dict(
        self, state_dict: Mapping[Any, Any], prefix: str = ""
    ) -> dict[Any, Any]:
        """Publish the tensors and plain values of nested dicts and lists, by their dotted paths.

        Gives the same tree with views in place of its tensors. The space keeps `state_dict`, and
        publishes what is in it at the end of each update.
        """
        self._client.lifetime.check()
        _check_key(prefix, "prefix")
        if not isinstance(state_dict, Mapping):
            raise LayoutError(
                f"register_state_dict takes a dict, not a {type(state_dict).__name__}."
            )
        self._publisher.follow(lambda: pack_values(flatten(state_dict, prefix)), state_dict, prefix)
        self._rank.steps.watch()
        views: dict[Any, Any] = map_leaves(state_dict, self._following, prefix)
        return views

    def register_module(self, model: nn.Module, prefix: str = "") -> dict[str, RemoteTensor]:
        """Publish this rank's part of a model's parameters and buffers, with no collective.

        Gives views of the whole tensors under the keys of the unwrapped model's state dict. They
        are registered under those keys with `prefix` in front. From now on, each optimizer step
        and each load that changes the model makes a new version.
        """
        self._client.lifetime.check()
        expect(model, nn.Module, "model")
        expect(prefix, str, "prefix")
        modules.warn_of_hidden_state(model)
        copies, publisher = BufferCopies(model), self._publisher

        def items() -> Mapping[str, Leaf]:
            return copies.substitute(modules.module_leaves(model, prefix), publisher.may_write())

        names = publisher.follow(items, model, prefix)
        self._rank.steps.watch(model)
        modules.after_lazy_init(model, self._publisher.refresh)
        return {name.removeprefix(prefix): self._following(name) for name in names}

    def register_optimizer(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, prefix: str = "optim."
    ) -> Mapping[str, Any]:
        """Publish this rank's part of an optimizer's state, also what later steps add to it.

        Gives a live mapping: `["state"][parameter name][key]` is a view of the whole tensor, and
        `["param_groups"]` has the hyperparameters. They are registered under their dotted paths
        with `prefix` in front.
        """
        self._client.lifetime.check()
        expect(model, nn.Module, "model")
        optimizer = to_hook(optimizer)
        _check_key(prefix, "prefix")
        views = OptimizerViews(self._client, self._publisher, model, optimizer, prefix)
        self._rank.steps.track(optimizer)
        return views

    def unregister(self, name: str) -> None:
        """Withdraw this rank's pieces of a name, and let go of their memory."""
        self._client.lifetime.check()
        _check_key(name, "name")
        if not self._publisher.knows(name):
            raise TensorNotFoundError(
                f"Rank {self.rank} holds no piece of {name!r}. A rank can only unregister what "
                "it has registered itself."
            )
        self._snapshots.withdraw(name)

    def get_tensor(self, name: str) -> RemoteTensor:
        unbound = super().get_tensor(name)
        own = self._store.table.pieces(name)
        return RemoteTensor(self._client, name, View.whole(own[0].info)) if own else unbound

    def update(self, version: int | None = None) -> AbstractContextManager[None]:
        """A block inside which published memory may be changed, moved or freed.

        Leaving it publishes the next version, or `version`. If it raises, readers are kept out
        until another update succeeds. Nested blocks make one update.
        """
        self._client.lifetime.check()
        block = UpdateBlock(
            self._rank.steps, None if version is None else integer(version, "version")
        )
        return cast(AbstractContextManager[None], block)

    def track(
        self, optimizer: torch.optim.Optimizer, *, version: Callable[[], int] | None = None
    ) -> None:
        """Number the optimizer's steps: `version` is called after each, and gives its number.

        Each step is then an update until the space closes, even if it writes no published memory.
        """
        self._client.lifetime.check()
        optimizer = to_hook(optimizer)
        if version is not None and not callable(version):
            raise ArgumentError(
                f"`version` must be a function that gives a step's number, not {version!r}. Pass "
                "one such as `lambda: step`."
            )
        self._rank.steps.track(optimizer, version)

    def snapshot(
        self,
        model_or_state_dict: nn.Module | Mapping[Any, Any],
        prefix: str = "",
        dtype: torch.dtype | None = None,
        *,
        version: int | None = None,
        keep: int = 1,
        device: Device = "cpu",
        delta: bool = False,
    ) -> None:
        """Publish a frozen copy of this rank's pieces, whose readers never hold up an update.

        `dtype` converts the floating-point tensors, and `device` is where the copy lies. It has
        `version`, to which this rank moves, or else this rank's. One that would replace a copy of
        the same version then raises that first. The last `keep` versions stay readable. With
        `delta`, readers on other hosts that hold a recent version get only what has changed.
        """
        self._client.lifetime.check()
        if integer(keep, "keep") < 1:
            raise SettingError(f"`keep` is {keep}, but counts this snapshot too. Pass 1 or more.")
        version = None if version is None else check_version(version)
        self._rank.steps.end_round()
        self._snapshots.take(model_or_state_dict, prefix, dtype, device, version, keep, delta)

    def __repr__(self) -> str:
        name = self._rank.roster.name
        return f"Spaces({name!r}, rank {self.rank} of {self.world_size} at {self.address})"

    def _register(self, name: str, leaf: Leaf) -> None:
        self._client.lifetime.check()
        check_name(name)
        self._publisher.follow_leaf(name, leaf)
        self._rank.steps.watch()

    def _following(self, name: str) -> RemoteTensor:
        return RemoteTensor(self._client, name, follows=True)

    def _close(self, *, wait: bool) -> None:
        self._rank.close(wait=wait)
        self._bindings = BindingCache()


def rank_of(space: Spaces) -> Rank:
    return space._rank  # noqa: SLF001


def fsdp_remote_tensor_state_dict(model: nn.Module, space: Spaces) -> dict[str, RemoteTensor]:
    """The model's state dict as views: `space.register_module(model)`."""
    return space.register_module(model)


def _check_key(value: object, name: str) -> None:
    """Refuse what cannot be looked up. A number will do for a prefix."""
    if not isinstance(value, Hashable):
        expect(value, str, name)


def _without_history(tensor: torch.Tensor) -> torch.Tensor:
    """A leaf is kept itself, to follow a later `.data = ...`. Others would keep their graph."""
    return tensor.detach() if getattr(tensor, "grad_fn", None) is not None else tensor
