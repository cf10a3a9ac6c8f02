"""Snapshots of a model's adapter, or of the model with its adapters merged.

Each rank merges its own pieces of the weights, straight into the snapshot's memory. For that it
needs the whole LoRA factors, so ranks that shard them swap copies through a mailbox. No collective
is made, and the wait for another rank ends with the space's timeout.

The messages are named after the snapshot's version, so a rank never merges the factors of another
version. A call that fails withdraws its messages, because that version will be tried again. A call
that succeeds keeps them for slower ranks. Once the next call has read all ranks' messages, those
ranks are past the earlier one, and its messages go.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from spaces.adapters import huggingface, lora, precision
from spaces.adapters.leaves import PLAIN, Leaf, localize
from spaces.adapters.merging import Merge, MergeJob, merge_all
from spaces.adapters.peft import ADAPTER_CONFIG, Adapted, Mode
from spaces.adapters.shards import LocalShards
from spaces.publish.items import Packed
from spaces.publish.mailbox import EVERYONE, GREETING, CallLog, Mailbox
from spaces.publish.publisher import shards_of
from spaces.publish.snapshot_memory import Original
from spaces_client.plan.views import View
from spaces_core.device.copying import copy_all
from spaces_core.dtypes import dtype_name
from spaces_core.errors import LayoutError, PeerUnavailableError
from spaces_core.host.buffers import BufferPool
from spaces_core.host.values import encode
from spaces_core.manifest import TensorInfo
from spaces_core.wording import list_ranks

# Gives the whole tensors of these leaves.
Gather = Callable[[Mapping[str, Leaf]], Mapping[str, torch.Tensor]]


class AdaptedSnapshot:
    """What goes into one snapshot of a model with adapters."""

    def __init__(self, state: object, mode: Mode) -> None:
        if not isinstance(state, nn.Module):
            raise LayoutError(
                f"lora={mode!r} takes the model itself, not a {type(state).__name__}: a state dict "
                "does not say how its adapters are scaled."
            )
        self._model = model = Adapted(state)
        # The transformers model whose config describes the snapshot, if there is one.
        self.plain_model: nn.Module | None = None
        self._config: str | None = None
        if mode == "merge":
            self._merges = lora.merges_of(model)
            if not model.stem and isinstance(model.base, huggingface.model_class()):
                self.plain_model = lora.as_merged(model.base, model, self._merges)
        else:
            name = model.active()
            self._merges = {key: Merge(own) for key, own in model.adapter_keys(name).items()}
            self._config = model.adapter_config(name)

    def originals(self, prefix: str, dtype: torch.dtype | None) -> Iterator[Original]:
        model = self._model
        if self._config is not None:
            name = prefix + ADAPTER_CONFIG
            yield Original(Packed(encode(self._config, name)).shard(name), name)
        kept = model.kept_in_float32(dtype)
        for key, merge in self._merges.items():
            local = localize(model.leaves[merge.base], repr(prefix + key))
            narrowed = precision.narrowed(local.dtype, dtype, is_kept=merge.base in kept)
            same = lora.identity(model, merge)
            for shard in shards_of(prefix + key, local._replace(dtype=narrowed)):
                yield Original(shard, (same, narrowed, shard.box), bool(merge.updates))

    def compute(
        self, prefix: str, gather: Gather, wanted: Sequence[tuple[Original, torch.Tensor]]
    ) -> None:
        """Fill each tensor with the merged values of its original."""
        leaves, merges = self._model.leaves, self._merges
        factors = gather({key: leaves[key] for merge in merges.values() for key in merge.factors})
        merge_all(
            MergeJob(out, base, box, shape, merges[name[len(prefix) :]].updates, factors)
            for (((name, shape, _), box, base), _, _), out in wanted
        )


class FactorExchange:
    """Gives each rank the whole factors. Only the thread that trains uses it."""

    def __init__(self, log: CallLog) -> None:
        self._log, self._client = log, log.client
        self._pool = BufferPool(0)
        # For each prefix, the messages of its latest snapshot.
        self._kept: dict[str, Mailbox] = {}
        # The messages of the snapshot that is being taken.
        self._current: Mailbox | None = None

    def gather(
        self, prefix: str, version: int, leaves: Mapping[str, Leaf]
    ) -> dict[str, torch.Tensor]:
        """Call `end` afterwards, whatever happens."""
        whole: dict[str, Any] = {key: leaf for key, leaf in leaves.items() if type(leaf) in PLAIN}
        sharded = {key: localize(leaves[key], repr(key)) for key in leaves if key not in whole}
        if not sharded:
            return whole
        kinds = [(box.length, one.dtype) for one in sharded.values() for box, _ in one.boxes]
        blanks = self._pool.divide([*kinds, *(one[:2] for one in sharded.values())])
        copies, results = iter(blanks), blanks[len(kinds) :]
        messages = {
            key: LocalShards(shape, dtype, [(box, next(copies)) for box, _ in boxes])
            for key, (shape, dtype, boxes) in sharded.items()
        }
        copy_all(zip(blanks, (tensor for one in sharded.values() for _, tensor in one.boxes)))
        self._current = mailbox = Mailbox(self._log, version, f"/{prefix}")
        mailbox.post({GREETING: None})
        mailbox.post(messages, EVERYONE)
        views = [
            View.whole(TensorInfo(mailbox.name(EVERYONE, key), shape, dtype_name(dtype)))
            for key, (shape, dtype, _) in sharded.items()
        ]
        # A rank that gives up withdraws its messages, but is not the one to blame.
        absent = set(range(len(self._client.directory.peers)))

        def note_arrivals() -> None:
            absent.difference_update([rank for rank in absent if mailbox.has(rank, GREETING)])

        try:
            self._client.read(views, results, self._client.begin(None, note_arrivals))
        except (LookupError, PeerUnavailableError) as error:
            note_arrivals()
            raise self._explain(absent, version) from error
        return whole | dict(zip(sharded, results))

    def end(self, prefix: str, *, succeeded: bool) -> None:
        """Withdraw the messages that no rank may read any more."""
        if self._current is not None:
            stale = self._kept.get(prefix) if succeeded else self._current
            if stale is not None:
                stale.close()
            if succeeded:
                self._kept[prefix] = self._current
            self._current = None

    def _explain(self, absent: set[int], version: int) -> PeerUnavailableError:
        lost = {peer.rank for peer in self._client.directory.peers if peer.last_error}
        who = list_ranks(sorted(absent | lost)) if absent or lost else "the other ranks"
        return PeerUnavailableError(
            f"Rank {self._client.rank} cannot merge version {version}: it has not got the LoRA "
            f"factors of {who} within {self._client.timeout:g} s. Every rank that holds a part of "
            "the model must be in this space and take this snapshot. To recover from a skipped "
            "one, pass version=step."
        )
