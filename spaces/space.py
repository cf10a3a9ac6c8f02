"""Spaces: one rank's place in a space."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.hooks import RemovableHandle

from spaces.adapters import modules
from spaces.adapters.leaves import Leaf, flatten, map_leaves
from spaces.adapters.shards import BoxShard, FlatShard, as_shape
from spaces.adapters.values import pack_values
from spaces.launch import lifecycle
from spaces.launch.job import find_job
from spaces.membership import discovery
from spaces.membership.join import Listening, start_rank
from spaces.membership.leave import await_peers
from spaces.publish.optimizer_views import OptimizerViews
from spaces.publish.publisher import Publisher
from spaces.publish.snapshot import take_snapshot
from spaces.publish.updates import Updates
from spaces.reader import Reader
from spaces_client.client import Client
from spaces_client.locate.channel import Credentials
from spaces_client.plan.views import View
from spaces_client.runtime.operation import Operation, check_timeout
from spaces_client.tensor import RemoteTensor
from spaces_core.arguments import expect
from spaces_core.boxes import Box
from spaces_core.errors import LayoutError, TensorNotFoundError
from spaces_core.limits import check_name
from spaces_core.system import libc, network, settings
from spaces_protos import spaces_pb2 as pb
from spaces_server.store.store import RankStore

Size = Sequence[int] | int


class Spaces(Reader):
    """Joins the ranks of a job into a space, in which each publishes tensors and reads any.

    The ranks are those of `group`, of the default process group, of `store` with `rank` and
    `world_size`, or of the launcher. With none of these, this process is a space of one. The call
    waits for all ranks. `timeout` bounds that wait, `close`, and by default every read.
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
    ) -> None:
        check_name(name)
        timeout, lease = check_timeout(timeout), settings.lease_seconds()
        host, advertise = (
            host or settings.variable("HOST"),
            advertise or settings.variable("ADVERTISE"),
        )
        wanted = Listening(
            host, port, advertise, settings.token(token), tls, settings.routes(routes)
        )
        if settings.flag("ALLOW_PTRACE"):
            libc.allow_any_reader()
        network.prepare_grpc()
        job = find_job(group, rank, world_size, store, timeout)
        self._store = RankStore(job.rank)
        self._publisher = Publisher(self._store.table, self._store.updating_here)
        self._hooks: dict[Hashable, list[RemovableHandle]] = {}
        self._updates = Updates(self._store.versions, self._publisher)
        self._closing = threading.Lock()
        self._server, roster, self._token = start_rank(job, name, self._store, wanted, timeout)
        credentials = Credentials(self._token, tls)
        super().__init__(Client(roster, credentials, wanted.routes, timeout, lease, self._store))
        lifecycle.opened(self)
        self._client.refresh_own = self._publisher.refresh
        made_up = self._token if wanted.token is None else None
        self._listing = discovery.announce(name, roster.id, job.rank, self.address, made_up)
        self._server.join(roster, self._answer_locality)

    @property
    def rank(self) -> int:
        return self._store.rank

    @property
    def address(self) -> str:
        """This rank's gRPC address, as `connect` takes it."""
        return self._client.directory.roster.members[self.rank].address

    @property
    def token(self) -> str:
        """The secret that gives access to every tensor in the space."""
        return self._token

    @property
    def version(self) -> int:
        """The last version that this rank has published."""
        return self._store.state().version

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
        box = Box(as_shape(offset, "offset", label), as_shape(length, "length", label))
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
        if not isinstance(state_dict, Mapping):
            raise LayoutError(
                f"register_state_dict takes a dict, not a {type(state_dict).__name__}."
            )
        self._publisher.follow(
            lambda: pack_values(flatten(state_dict, prefix)), ("state", id(state_dict), prefix)
        )
        views: dict[Any, Any] = map_leaves(state_dict, self._following, prefix)
        return views

    def register_module(self, model: nn.Module, prefix: str = "") -> dict[str, RemoteTensor]:
        """Publish this rank's part of a model's parameters and buffers, with no collective.

        Gives views of the whole tensors under the keys of the unwrapped model's state dict. They
        are registered under those keys with `prefix` in front.
        """
        self._client.lifetime.check()
        expect(model, nn.Module, "model")
        expect(prefix, str, "prefix")
        modules.warn_of_hidden_state(model)
        names = self._publisher.follow(
            lambda: modules.module_leaves(model, prefix), ("module", id(model), prefix)
        )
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
        expect(optimizer, torch.optim.Optimizer, "optimizer")
        views = OptimizerViews(self._client, self._publisher, model, optimizer, prefix)
        self._unhook(views.identity)
        self._hooks[views.identity] = views.hook(lambda: self.version)
        return views

    def unregister(self, name: str) -> None:
        """Withdraw this rank's pieces of a name, and let go of their memory."""
        self._client.lifetime.check()
        if not self._publisher.knows(name):
            raise TensorNotFoundError(
                f"Rank {self.rank} holds no piece of {name!r}. A rank can only unregister what "
                "it has registered itself."
            )
        self._publisher.withdraw([name])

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
        return self._updates.update(version)

    def track(self, optimizer: torch.optim.Optimizer) -> None:
        """Make each step of the optimizer an update, until the space closes."""
        self._client.lifetime.check()
        expect(optimizer, torch.optim.Optimizer, "optimizer")
        self._updates.track(optimizer)

    def snapshot(
        self,
        model_or_state_dict: nn.Module | Mapping[Any, Any],
        prefix: str = "",
        dtype: torch.dtype | None = None,
    ) -> None:
        """Publish a frozen copy of this rank's pieces, whose readers never hold up an update.

        `dtype` converts the floating-point tensors. The copy has this rank's version. One that
        would replace a copy of the same version raises the version first.
        """
        self._client.lifetime.check()
        take_snapshot(
            model_or_state_dict, prefix, dtype, self._store, self._publisher, self._updates
        )

    def __repr__(self) -> str:
        name = self._client.directory.roster.name
        return f"Spaces({name!r}, rank {self.rank} of {self.world_size} at {self.address})"

    def _register(self, name: str, leaf: Leaf) -> None:
        self._client.lifetime.check()
        check_name(name)
        self._publisher.follow(lambda: {name: leaf})

    def _following(self, name: str) -> RemoteTensor:
        return RemoteTensor(self._client, name, follows=True)

    def _unhook(self, *identities: Hashable) -> None:
        for identity in identities:
            for hook in self._hooks.pop(identity, ()):
                hook.remove()

    def _answer_locality(
        self, name: str, slices: Sequence[slice], seconds: float | None
    ) -> Future[pb.LocalityReply]:
        client = self._client

        def answer(op: Operation) -> pb.LocalityReply:
            live = client.locator.survey(op)
            view = View.whole(client.locator.describe(name, op, wait=False))
            view = view.subscript(tuple(slices))
            shares = client.locator.shares(view, live, op)
            return pb.LocalityReply(shares=shares, shape=view.shape, dtype=view.dtype)

        # Half the caller's time leaves room to answer without the ranks that stay silent.
        return client.start(answer, min(client.timeout, (seconds or client.timeout) / 2))

    def _announce_closing(self) -> None:
        self._server.announce_closing()

    def _abandon(self) -> None:
        self._server.abandon()
        self._unhook(*self._hooks)
        self._updates.close()

    def _close(self, *, wait: bool) -> None:
        client = self._client
        if client.lifetime.inherited:
            return
        with self._closing:
            if client.lifetime.closed:
                return
            try:
                self._announce_closing()
                if wait:
                    peers = client.directory.peers
                    await_peers(self._server, peers, self.rank, client.timeout)
            finally:
                if self._listing is not None:
                    self._listing.unlink(missing_ok=True)
                super()._close(wait=wait)
                lifecycle.closed(self)
                self._server.stop()
                self._updates.close()
                self._unhook(*self._hooks)
                self._publisher.close()
                self._store.close()
                client.directory.sync_own()


def fsdp_remote_tensor_state_dict(model: nn.Module, space: Spaces) -> dict[str, RemoteTensor]:
    """The model's state dict as views: `space.register_module(model)`."""
    return space.register_module(model)


def _without_history(tensor: torch.Tensor) -> torch.Tensor:
    """A leaf is kept itself, to follow a later `.data = ...`. Others would keep their graph."""
    return tensor.detach() if getattr(tensor, "grad_fn", None) is not None else tensor
