"""`Spaces`, through which one rank of a job publishes its tensors and reads those of others."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from math import inf
from numbers import Real
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn

from spaces.adapters import modules, peft
from spaces.adapters.leaves import Leaf, map_leaves
from spaces.adapters.optimizers import optimizer_tree, to_hook
from spaces.adapters.shards import BoxShard, FlatShard, as_shape, shared_box
from spaces.binding.cache import BindingCache
from spaces.job import lifecycle
from spaces.job.identity import find_job
from spaces.job.join import Listening
from spaces.job.rank import Rank
from spaces.publish.items import ModuleItems, optimizer_items, state_dict_items
from spaces.publish.merged import AdaptedSnapshot, FactorExchange
from spaces.publish.model_files import ModelFiles
from spaces.publish.snapshot import Snapshots
from spaces.reader import Reader
from spaces_client.plan.views import View
from spaces_client.tensor import RemoteTensor
from spaces_core.arguments import expect, integer
from spaces_core.device.devices import Device, usable
from spaces_core.errors import ArgumentError, LayoutError, SettingError, TensorNotFoundError
from spaces_core.limits import check_name, check_version
from spaces_core.net.own_certificates import TLS
from spaces_core.threads.operation import check_timeout
from spaces_core.wording import warn

Size = Sequence[int] | int


class Spaces(Reader):
    """Joins the ranks of a job into a space, in which each rank publishes tensors and reads any.

    Every rank makes one, and the call returns when all have joined. Ranks that open several spaces
    must open them in the same order. The ranks are those of `group`, or those that meet in `store`.
    Without either, they are those of the default process group, or else of the launcher. A process
    with none of these is a space of one rank.

    The methods that publish act on this rank alone. They never wait for the network, except to
    merge sharded LoRA factors. The space keeps published memory alive until `unregister` or
    `close`.

    Args:
        name: Tells the spaces of one job apart.
        group: The process group whose ranks form the space.
        rank: This process's rank, if neither a group nor the launcher gives it.
        world_size: The number of ranks, likewise. 1 makes a space of one rank inside any job.
        store: The `torch.distributed` store in which the ranks meet.
        host: The address to listen on. By default it is loopback for a job on one host.
        port: The gRPC port. 0 takes any free port.
        advertise: The host or `host:port` under which others reach this rank, if that differs.
        token: The secret that readers must have. By default, rank 0 makes one up.
        tls: By default, the token encrypts the ports that other hosts can reach. True encrypts
            all ports, False none, and a `TLS` encrypts all with your own certificates.
        routes: The names of the routes that this rank may read and serve over.
        timeout: The most seconds for joining, for `close`, and by default for each read.
        version: This rank's first version. A job that resumes passes its step.
        max_hold: The most seconds by which readers may delay an update. Their reads then fail. By
            default there is no limit.
        stream_port: The port of the `stream` route. 0 takes any free port.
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
        tls: TLS | bool | None = None,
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
        wanted = Listening(host, port, advertise, token, tls, routes, stream_port)
        job = find_job(group, rank, world_size, store, timeout)
        max_hold = inf if max_hold is None else max_hold
        self._rank = Rank(name, job, wanted, timeout, version, max_hold, has_followers=True)
        try:
            super().__init__(self._rank.client, self._rank.steps)
            self._store, self._publisher = self._rank.store, self._rank.publisher
            self._model_files = ModelFiles(self._store.table, job.rank)
            factors = FactorExchange(self._rank.call_log("merge"))
            self._snapshots = Snapshots(
                self._store, self._publisher, self._rank.updates, job.world_size, factors
            )
            lifecycle.opened(self._rank)
            self._rank.list_on_host(with_token=wanted.token is None)
        except BaseException:
            self._rank.close(wait=False)
            raise

    @property
    def rank(self) -> int:
        """This process's rank in the space."""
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
        """An id that is the same on all ranks, and new at every start of the job."""
        return self._rank.roster.id

    def metrics(self) -> dict[str, float]:
        """What readers have cost this rank so far, as a flat dict of numbers for any logger."""
        self._client.lifetime.check()
        return self._store.metrics()

    def register(self, name: str, tensor: torch.Tensor) -> None:
        """Publish a tensor, or this rank's part of a DTensor or a ShardedTensor, without a copy.

        Each rank that holds the tensor or a part of it calls this. Afterwards, the tensor may
        change only in an optimizer's step, in a load, or inside `update()`.

        Args:
            name: The name under which readers find the tensor.
            tensor: The tensor. Ranks that register the same part under one name are replicas.
        """
        self._register(name, _without_history(tensor))

    def register_shard(
        self, name: str, global_size: Size, offset: Size, length: Size, local_tensor: torch.Tensor
    ) -> None:
        """Publish a rectangular piece of a larger tensor, without a copy.

        Each rank calls this for each piece that it holds. Afterwards, the piece may change only as
        for `register`.

        Args:
            name: The name of the whole tensor.
            global_size: The shape of the whole tensor.
            offset: Where the piece begins, in each dimension.
            length: The shape of the piece.
            local_tensor: The piece's values, in a tensor of that shape.
        """
        label = repr(name)
        box = shared_box(as_shape(offset, "offset", label), as_shape(length, "length", label))
        shape = as_shape(global_size, "global size", label)
        self._register(name, BoxShard(shape, box, _without_history(local_tensor)))

    def register_linear(
        self, name: str, global_size: Size, offset: int, length: int, local_tensor: torch.Tensor
    ) -> None:
        """Publish a range of a larger tensor that is flattened in row-major order, without a copy.

        Each rank calls this for each range that it holds. Afterwards, the range may change only as
        for `register`.

        Args:
            name: The name of the whole tensor.
            global_size: The shape of the whole tensor, before it was flattened.
            offset: The index of the range's first element in the flattened tensor.
            length: The number of elements in the range.
            local_tensor: Exactly those elements, with no padding.
        """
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

        Each rank calls this with its own state. It returns the same tree with views in place of the
        tensors. The space keeps `state_dict`, and publishes what it contains at the end of each
        update, so entries may be added, replaced or removed inside `update()`.

        Args:
            state_dict: The tree to publish.
            prefix: Text to put in front of each path.
        """
        self._client.lifetime.check()
        _check_key(prefix, "prefix")
        if not isinstance(state_dict, Mapping):
            raise LayoutError(
                f"register_state_dict takes a dict, not a {type(state_dict).__name__}."
            )
        self._publisher.follow(partial(state_dict_items, state_dict, prefix), state_dict, prefix)
        self._rank.steps.watch()
        views: dict[Any, Any] = map_leaves(state_dict, self._following, prefix)
        return views

    def register_module(self, model: nn.Module, prefix: str = "") -> dict[str, RemoteTensor]:
        """Publish this rank's part of a model's parameters and buffers.

        Each rank that holds a part of the model calls this, but it makes no collective. It returns
        views of the whole tensors, under the keys of the unwrapped model's state dict. From now on,
        each optimizer step and each load that changes the model makes a new version. Make any other
        change inside `update()`.

        Args:
            model: The model, which may be wrapped by FSDP, DDP or `torch.compile`.
            prefix: Text to put in front of each key to make its published name.
        """
        self._client.lifetime.check()
        expect(model, nn.Module, "model")
        expect(prefix, str, "prefix")
        modules.warn_of_hidden_state(model)
        items = ModuleItems(model, prefix, self._publisher.may_write)
        with_files = self._model_files.along_with(items, model, prefix)
        names = self._publisher.follow(with_files, model, prefix)
        self._rank.steps.watch(model)
        modules.after_lazy_init(model, self._publisher.refresh)
        return {name.removeprefix(prefix): self._following(name) for name in names}

    def register_optimizer(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, prefix: str = "optim."
    ) -> Mapping[str, Any]:
        """Publish this rank's part of an optimizer's state, including what later steps add to it.

        Each rank that holds a part of the state calls this. It returns a mapping that follows the
        optimizer: `["state"][parameter name][key]` is a view of the whole tensor, and
        `["param_groups"]` has the hyperparameters. From now on, each step makes a new version.

        Args:
            model: The module that holds all of the optimizer's parameters, and gives their names.
            optimizer: The optimizer.
            prefix: Text to put in front of each dotted path to make its published name.
        """
        self._client.lifetime.check()
        expect(model, nn.Module, "model")
        optimizer = to_hook(optimizer)
        _check_key(prefix, "prefix")
        items = partial(optimizer_items, model, optimizer, prefix)
        self._publisher.follow(items, optimizer, prefix)
        self._rank.steps.track(optimizer)

        def views(key: str) -> Any:
            self._client.lifetime.check()
            self._publisher.refresh_tree(id(optimizer), prefix)
            tree = optimizer_tree(model, optimizer)[key]
            return map_leaves(tree, self._following, f"{prefix}{key}.")

        return OptimizerViews(views, f"{type(optimizer).__name__}, prefix={prefix!r}")

    def unregister(self, name: str) -> None:
        """Withdraw this rank's pieces of `name`, and let go of their memory.

        The pieces of other ranks stay. This rank's older snapshots that contain the name go too.
        """
        self._client.lifetime.check()
        _check_key(name, "name")
        if not self._publisher.knows(name):
            raise TensorNotFoundError(
                f"Rank {self.rank} holds no piece of {name!r}. A rank can only unregister what "
                "it has registered itself."
            )
        self._snapshots.withdraw(name)

    def get_tensor(self, name: str) -> RemoteTensor:
        """Return a view of the whole tensor `name` at once, even if it is not published yet."""
        unbound = super().get_tensor(name)
        own = self._store.table.pieces(name)
        return RemoteTensor(self._client, name, View.whole(own[0].info)) if own else unbound

    def update(self, version: int | None = None) -> AbstractContextManager[None]:
        """Open a block inside which this rank's published memory may be changed, moved or freed.

        Each rank that holds a part of what changes opens one, since a read needs all of its holders
        at one version. Readers are kept out until the block ends. If it raises, they stay out until
        another update succeeds. Nested blocks make one update.

        Args:
            version: The version to publish when the block ends. By default it is the next one.
        """
        self._client.lifetime.check()
        return self._rank.steps.block(None if version is None else integer(version, "version"))

    def track(
        self, optimizer: torch.optim.Optimizer, *, version: Callable[[], int] | None = None
    ) -> None:
        """Make each step of an optimizer an update, even if it writes no published memory.

        Each rank calls this for its own optimizer. It lasts until the space closes.

        Args:
            optimizer: The optimizer whose steps make versions.
            version: A function that is called after each step and returns that step's version. The
                numbers must rise, and may have gaps. By default, each step adds 1.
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
        lora: Literal["merge", "adapter"] | None = None,
    ) -> None:
        """Publish a frozen copy of this rank's pieces, whose readers never delay an update.

        Each rank that holds a part calls this at the same step. The original may change as soon as
        the call returns. The copy stays as it is until a later snapshot replaces it.

        Args:
            model_or_state_dict: What to copy.
            prefix: Text to put in front of each key to make its published name.
            dtype: The dtype to which floating-point tensors are converted.
            version: The copy's version, to which this rank moves. By default it is this rank's
                version, which first rises by 1 if the copy would replace one of that same version.
            keep: How many versions stay readable, including this one.
            device: Where the copy lies.
            delta: Whether readers on other hosts that hold a recent version get only the changes.
            lora: For a PEFT model, "merge" publishes the merged weights under the base model's
                keys. Ranks that shard the LoRA factors then wait for each other, for at most the
                space's timeout. "adapter" publishes the active adapter under the keys of its file,
                with the text of its config as "adapter_config.json".
        """
        self._client.lifetime.check()
        if integer(keep, "keep") < 1:
            raise SettingError(f"`keep` is {keep}, but counts this snapshot too. Pass 1 or more.")
        version = None if version is None else check_version(version)
        expect(prefix, str, "prefix")
        expect(dtype, torch.dtype, "dtype", optional=True)
        expect(delta, bool, "delta")
        peft.check_mode(lora)
        if dtype is not None and not (dtype.is_floating_point or dtype.is_complex):
            warn(
                f"dtype={dtype} drops the fractions of the weights. To quantize, scale them first."
            )
        place = usable(device)
        if delta and place.type != "cpu":
            raise SettingError(
                f"delta=True compares snapshots in host memory, but this one is for {place}. Leave "
                "out device=, or delta=."
            )
        self._rank.steps.end_round()
        state: nn.Module | Mapping[Any, Any] | AdaptedSnapshot = model_or_state_dict
        if lora is None:
            self._model_files.publish(state, prefix)
        else:
            state = AdaptedSnapshot(state, lora)
            self._model_files.publish(state.plain_model, prefix)
        self._model_files.publish_recipe(model_or_state_dict, prefix, lora)
        self._snapshots.take(state, prefix, dtype, place, version, keep, delta)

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


class OptimizerViews(Mapping[str, Any]):
    """{"state": {parameter name: {key: view}}, "param_groups": [...]}, made anew at each access."""

    _KEYS = ("state", "param_groups")

    def __init__(self, views: Callable[[str], Any], label: str) -> None:
        self._views, self._label = views, label

    def __getitem__(self, key: str) -> Any:
        return self._views(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._KEYS)

    def __len__(self) -> int:
        return len(self._KEYS)

    def __repr__(self) -> str:
        return f"OptimizerViews({self._label})"


def rank_of(space: Spaces) -> Rank:
    """The parts behind a space, for the library's own modules."""
    return space._rank  # noqa: SLF001


def fsdp_remote_tensor_state_dict(model: nn.Module, space: Spaces) -> dict[str, RemoteTensor]:
    """Publish a model and return its state dict as views, like `space.register_module(model)`."""
    return space.register_module(model)


def _check_key(value: object, name: str) -> None:
    """Refuse a value that cannot be a dict's key. Any other, such as a number, is formatted."""
    if not isinstance(value, Hashable):
        expect(value, str, name)


def _without_history(tensor: torch.Tensor) -> torch.Tensor:
    """Detach a tensor that has an autograd graph, which the space would otherwise keep alive.

    A leaf tensor is kept as it is, so that the space can follow a later `tensor.data = ...`.
    """
    return tensor.detach() if getattr(tensor, "grad_fn", None) is not None else tensor
