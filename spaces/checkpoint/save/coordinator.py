"""One save, as two rounds: offer and assign, then write and commit.

Nothing is written until all ranks' metadata agree and cover every tensor. Nothing is committed
until every rank has synced its files and all have read the same version. So a failure at any point,
on any rank, leaves the checkpoint that was there.
"""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import lru_cache
from typing import Any

import torch

from spaces.adapters.shards import shared_box
from spaces.checkpoint import assignment
from spaces.checkpoint.assignment import LocalTensorMeta, Policy
from spaces.checkpoint.save import differences, stages
from spaces.checkpoint.save.batches import Fetch, WriteBatcher
from spaces.checkpoint.save.task import SaveTask
from spaces.checkpoint.state import replicas
from spaces.checkpoint.state.views import SLOWEST_BYTES_PER_SECOND, decode_value
from spaces.checkpoint.writers.base import CheckpointWriter, Contents, Write, WriteChunk
from spaces.checkpoint.writers.prefetch import prefetch
from spaces.group.rounds import SingleRankGroup
from spaces.sources.paths import Path
from spaces_client.client import Pinned
from spaces_core.dtypes import VALUE
from spaces_core.errors import CheckpointError, SettingError, VersionConflictError
from spaces_core.faults import fault_point
from spaces_core.geometry.boxes import Box, Shape


class Save:
    """`committed` is called on rank 0, before the others hear that the save is done."""

    def __init__(
        self,
        task: SaveTask,
        writer: CheckpointWriter,
        policy: Policy,
        exchange: SingleRankGroup,
        committed: Callable[[], None],
    ) -> None:
        self._task, self._writer, self._exchange = task, writer, exchange
        self._policy = policy if writer.has_chunks else assignment.majority
        self._committed = committed
        self._save_id = secrets.token_hex(8)

    def run(self) -> int:
        """Gives the bytes of the tensors that all ranks have written."""
        exchange, failure = self._exchange, None
        try:
            plan = exchange.round(self._offer, self._assign, self._writer.seconds_to_prepare)
            seconds = plan["nbytes"] / SLOWEST_BYTES_PER_SECOND
            exchange.round(lambda: self._write(plan), self._commit, seconds)
            fault_point("save.done")
            return int(plan["nbytes"])
        except BaseException as error:
            failure = error
            raise
        finally:
            try:
                if exchange.rank == 0:
                    self._writer.close()
            finally:
                exchange.leave(failure)

    def _offer(self) -> dict[str, Any]:
        fault_point("save.offer")
        self._contents = contents = self._task.state()
        self._metas = contents.metas(share=self._writer.has_chunks)
        if self._policy is assignment.majority:
            # A tensor that some rank has all of is never fetched.
            self._exchange.share(
                {
                    key: local
                    for key, local in contents.tensors.items()
                    if 0 < sum(box.volume for box, _ in local.boxes) < Box.whole(local.shape).volume
                }
            )
        return {
            "terms": f"{type(self._writer).__name__} and {self._policy.__name__}",
            "metas": self._metas,
            "paths": contents.paths,
            "models": contents.models,
            "optimizers": contents.optimizers,
            **self._comparisons(),
            "spaces": {space: source.client.rank for space, source in contents.sources.items()},
        }

    def _comparisons(self) -> dict[str, Any]:
        """What rank 0 needs to find the tensors that differ by rank."""
        contents, has_peers = self._contents, self._exchange.size > 1
        # A file of whole tensors is an export, and has no place for each rank's buffers.
        buffers = contents.keys_of_kind("own") if has_peers and self._writer.has_chunks else []
        return {
            "samples": contents.samples() if has_peers else {},
            "exact": contents.keys_of_kind("exact"),
            "unchanged": contents.unchanged,
            "buffers": {k: differences.checksum(contents.tensors[k]) for k in buffers},
            "rank_key": contents.rank_key,
        }

    def _assign(self, offers: list[Any]) -> list[dict[str, Any]]:
        for rank, offer in enumerate(offers):
            if offer["terms"] != offers[0]["terms"]:
                raise SettingError(f"Ranks 0 and {rank} must save with the same policy and format.")
        originals = stages.renumber_groups(offers)
        differences.drop_stale(offers)
        differences.add_own_buffers(offers, originals)
        by_key = assignment.agree(
            [{key: _meta(*fields) for key, fields in offer["metas"].items()} for offer in offers]
        )
        replicas.compare([offer["samples"] for offer in offers])
        chosen = assignment.assign(by_key, len(offers), self._policy)
        paths: dict[str, Path] = {}
        models: dict[str, dict[str, str]] = {}
        present: dict[str, list[int | None]] = {}
        for offer in offers:
            paths |= offer["paths"]
            models = offer["models"] | models
            for space, rank in offer["spaces"].items():
                present.setdefault(space, []).append(rank)
        self._index = Contents(chosen, paths, models)
        self._writer.prepare(chosen, self._save_id)
        fault_point("save.assigned")
        common = {"save_id": self._save_id, "nbytes": chosen.nbytes, "present": present}
        common |= {
            "folder": os.fsencode(str(self._writer.folder)),
            "claim": self._writer.claim_name,
        }
        return [
            {**common, "writes": [(own.get(key, key), box) for key, box in writes], "exact": exact}
            for writes, own, exact in zip(chosen.writes, originals, differences.to_checksum(offers))
        ]

    def _write(self, plan: dict[str, Any]) -> tuple[Any, dict[str, int], dict[str, int]]:
        fault_point("save.write")
        folder = os.fsdecode(plan["folder"])
        if folder != str(self._writer.folder) and not self._writer.sees(plan["claim"]):
            raise CheckpointError(
                f"Rank {self._exchange.rank} saves to {self._writer.folder}, but rank 0 to "
                f"{folder}. All ranks must pass one folder of a shared file system, and none may "
                "skip a save."
            )
        writes = [Write(key, self._metas[key], shared_box(*box)) for key, box in plan["writes"]]
        writes = self._writer.order(writes)
        with ExitStack() as stack:
            fetch = self._pin(writes, plan["present"], stack)
            checksums = self._start_checksums(plan["exact"], stack)
            contents = self._contents
            own = {key: local.boxes for key, local in contents.tensors.items()}
            batcher = WriteBatcher(writes, fetch, own, contents.values, contents.device)
            batches = self._checked(stack.enter_context(closing(prefetch(batcher.batches()))))
            report = self._writer.write(plan["save_id"], self._exchange.rank, writes, batches)
            crcs = dict(next(checksums, []))
        fault_point("save.written")
        return report, self._contents.versions, crcs

    def _start_checksums(
        self, keys: list[str], stack: ExitStack
    ) -> Iterator[list[tuple[str, int]]]:
        """Checksum these tensors on a thread, while this one waits for the disk."""
        if not keys:
            return iter(())

        def compute() -> Iterator[list[tuple[str, int]]]:
            yield []
            found = []
            for key in keys:
                self._task.check()
                found.append((key, differences.checksum(self._contents.tensors[key])))
            yield found

        checksums = stack.enter_context(closing(prefetch(compute())))
        # Asking for the first item starts the thread.
        next(checksums)
        return checksums

    def _pin(self, writes: list[Write], present: dict[str, Any], stack: ExitStack) -> Fetch:
        """Pin the views that this rank writes. Gives the fetch for them and for all else."""
        sources, pins = self._contents.sources, dict[str, Pinned]()
        for space, source in sources.items():
            if own := [(source.views[key], box) for key, _, box in writes if key in source.views]:
                source.check_whole([view for view, _ in own], present[space])
            if views := [view.crop(box) for view, box in own if box.volume]:
                # A rank that has left the save may be at a version that the others never reach.
                pin = source.client.pin(views, guard=self._exchange.guard())
                pins[space] = stack.enter_context(pin)
                self._contents.versions[space] = pins[space].version

        def fetch(wanted: Sequence[tuple[str, Box, torch.Tensor]]) -> None:
            for space, pin in pins.items():
                source = sources[space]
                if own := [one for one in wanted if one[0] in source.views]:
                    views = [source.views[key].crop(box) for key, box, _ in own]
                    pin.read(views, [into for _, _, into in own])
            if shared := [one for one in wanted if one[0] in self._contents.tensors]:
                self._exchange.fetch(shared)

        for source in sources.values():
            for key, meta, box in writes:
                if meta.dtype == VALUE and key in source.views:
                    fetch([(key, box, data := source.blank(key, box))])
                    self._contents.values[key] = decode_value(key, data)
        return fetch

    def _checked(self, batches: Iterator[list[WriteChunk]]) -> Iterator[list[WriteChunk]]:
        for batch in batches:
            self._task.check()
            yield batch

    def _commit(self, messages: list[Any]) -> list[None]:
        fault_point("save.commit")
        first: dict[str, tuple[int, int]] = {}
        for rank, (_, versions, _) in enumerate(messages):
            for space, version in versions.items():
                other, known = first.setdefault(space, (rank, version))
                if known != version:
                    raise VersionConflictError(
                        f"Rank {other} saved version {known} of its views, and rank {rank} version "
                        f"{version}. Every rank must make the same updates before it saves."
                    )
        differences.compare_checksums([crcs for _, _, crcs in messages])
        reports = [report for report, _, _ in messages]
        self._writer.commit(self._index, reports)
        self._committed()
        return [None] * len(messages)


def _meta(shape: Any, dtype: str, boxes: Any, *rest: Any) -> LocalTensorMeta:
    return LocalTensorMeta(shape, dtype, _boxes(boxes), *rest)


@lru_cache(1024)
def _boxes(boxes: tuple[tuple[Shape, Shape], ...]) -> tuple[Box, ...]:
    return tuple(Box(*box) for box in boxes)
