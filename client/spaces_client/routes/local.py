"""The local route for memory that the kernel cannot copy, such as a device's: torch copies it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch

from spaces_client.directory.peer import OwnRequest
from spaces_client.plan.copies import Copies
from spaces_client.routes.base import ReadAttempt, Route, TransferFn
from spaces_client.routes.lowering import lower, torch_limits
from spaces_client.routes.staged import pair_of
from spaces_core.device.copying import Copier
from spaces_core.manifest import ReadTerms
from spaces_core.seqlock import State

_LIMITS = torch_limits(lambda copies: copies)


class OwnRoute(Route):
    """Reads the pieces of the rank in this process."""

    name = "local"
    waits = False

    def prepare(self, copies: Copies) -> TransferFn:
        own, steps, total = self.peer.own, list(lower(copies, _LIMITS)), copies.nbytes
        assert own is not None

        def transfer(attempt: ReadAttempt) -> State:
            regions = [region for step, _ in steps for region in step.regions(attempt.records)]
            request = own.check_request(regions, ReadTerms(attempt.old))
            before, first = request.check(), 0
            for step, nbytes in steps:
                attempt.check()
                _queue(step, request, first, attempt)
                first += len(step)
                attempt.progress(nbytes)
            attempt.pipeline.wait()
            after = request.check(before)
            attempt.count(self, total)
            return after

        return transfer


def _queue(step: Copies, request: OwnRequest, first: int, attempt: ReadAttempt) -> None:
    """Hand a step's copies to their devices. They are the request's regions from `first` on."""
    pairs = [(pattern, attempt.tensors[dest_index]) for pattern, dest_index in step.listed()]
    by_device: dict[torch.device, list[int]] = {}
    for region, (_, tensor) in enumerate(pairs, first):
        device = request.device_of(region) if tensor.is_cpu else tensor.device
        by_device.setdefault(device, []).append(region)

    def copy(regions: list[int], sources: Sequence[torch.Tensor]) -> None:
        Copier(pair_of(*pairs[region - first], bits) for region, bits in zip(regions, sources))()

    for device, regions in by_device.items():
        attempt.pipeline.add(device, partial(request.with_views, regions, partial(copy, regions)))
