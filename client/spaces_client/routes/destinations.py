"""What a route may know about the tensors that it fills."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from spaces_client.routes.base import ReadAttempt


class Destinations:
    """The tensors that a read fills, and what its caller knows about them."""

    tensors: Sequence[torch.Tensor] = ()
    # Whether the tensors are a pull's target, and so outlast the read.
    is_pull = False
    # Indices of the tensors that are scratch buffers of the pull, and not the user's tensors.
    buffers: Container[int] = ()
    # The version, and the id of the run, that an earlier pull has left in the tensors.
    holds: tuple[int, str] | None = None
    # If it is set, a read of a pinned version only compares. It notes here, for each attempt, the
    # indices of the tensors that differ.
    differing: dict[ReadAttempt, set[int]] | None = None
