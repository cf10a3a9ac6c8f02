"""What torch's process groups know and do not make public."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

# For each group, how much of its count of operations has come from sends and receives.
_messages: WeakKeyDictionary[dist.ProcessGroup, int] = WeakKeyDictionary()


def collectives_so_far() -> int:
    """How many collectives the default group has begun, or 0 if it cannot say.

    Every rank takes part in each collective, so the count tells how far the job has come. Sends and
    receives would spoil that, because the stages of a pipeline make different numbers of them. From
    the first call of this function on, they are left out of the count.
    """
    group = dist.group.WORLD
    if group is None:
        return 0
    _leave_out_messages()
    return _count(group) - _messages.get(group, 0)


def _count(group: dist.ProcessGroup) -> int:
    # Only some backends count.
    with suppress(RuntimeError):
        return int(group._get_sequence_number_for_group())  # type: ignore[attr-defined]
    return 0


@cache
def _leave_out_messages() -> None:
    for name in ("send", "recv", "recv_anysource"):
        setattr(dist.ProcessGroup, name, _uncounted(getattr(dist.ProcessGroup, name)))


def _uncounted(call: Callable[..., Any]) -> Callable[..., Any]:
    def send_or_receive(group: dist.ProcessGroup, *arguments: Any, **options: Any) -> Any:
        before = _count(group)
        work = call(group, *arguments, **options)
        _messages[group] = _messages.get(group, 0) + _count(group) - before
        return work

    return send_or_receive
