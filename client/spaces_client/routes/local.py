"""The local route for memory that the kernel cannot copy, such as a device's: torch copies it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch

from spaces_client.directory.peer import OwnRank, OwnRequest, Peer
from spaces_client.plan.copies import Copies
from spaces_client.routes.base import STEP_BYTES, ReadAttempt, Route, TransferFn
from spaces_client.routes.pairs import pair_of
from spaces_core.device.copying import JOB_BYTES, Copier
from spaces_core.manifest import ReadTerms
from spaces_core.seqlock import State


class OwnRoute(Route):
    name = "local"
    waits = False

    def __init__(self, peer: Peer, own: OwnRank) -> None:
        super().__init__(peer)
        self._own = own

    def task_count(self, nbytes: int) -> int:
        return 1

    def prepare(self, copies: Copies) -> TransferFn:
        steps: list[Copies] = []
        by_device = copies.sorted(copies.each(lambda pattern: pattern.device))
        for device, some in by_device.split(lambda pattern: pattern.device) if len(copies) else ():
            steps += some.steps(lambda p: (p.nbytes,), (STEP_BYTES if device < 0 else JOB_BYTES,))

        def transfer(attempt: ReadAttempt) -> State:
            regions = [region for step in steps for region in step.regions(attempt.records)]
            request = self._own.check_request(regions, ReadTerms(attempt.old))
            before, first = request.check(), 0
            for step in steps:
                attempt.check()
                _queue(step, request, first, attempt)
                first += len(step)
                attempt.progress(step.nbytes)
            attempt.pipeline.wait()
            return request.check(before)

        return transfer


def _queue(step: Copies, request: OwnRequest, first: int, attempt: ReadAttempt) -> None:
    """The step's copies are the request's regions from `first` on."""
    by_device: dict[torch.device, list[int]] = {}
    for at, dest_index in enumerate(step.dest_indices.tolist()):
        tensor = attempt.tensors[dest_index]
        device = request.device_of(first + at) if tensor.is_cpu else tensor.device
        by_device.setdefault(device, []).append(at)

    def copy(some: list[int], sources: Sequence[torch.Tensor]) -> None:
        patterns = (step.patterns[step.which[at]] for at in some)
        Copier(
            map(pair_of, patterns, (attempt.tensors[step.dest_indices[at]] for at in some), sources)
        )()

    for device, some in by_device.items():
        regions = [first + at for at in some]
        attempt.pipeline.add(device, partial(request.with_views, regions, partial(copy, some)))
