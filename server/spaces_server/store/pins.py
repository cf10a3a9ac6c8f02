"""A rank's one table of pins. It has no I/O, threads or clocks.

A pin asks a rank to keep some data at one version for `ttl` seconds, and its reader renews it while
bytes move. So a reader that dies or stalls costs the rank one ttl at most. What a pin keeps depends
on its fields:

- A `live` pin delays the rank's next update. version_rules has the rules for that.
- A pin with `layout_ids` keeps those frozen pieces once they are replaced. snapshots has the rules.
- A request that is being served, or a NIXL read, has a pin of the second kind with an `on_end`,
  through which the rank stops the transfer if it drops the snapshot. A transfer uses its memory
  until it ends, and may resume after a stall. So such a pin stays in the table once it has run out,
  though it keeps nothing until it is renewed.

Pins only help a read to finish. That its bytes are of one version rests on spaces_core.seqlock.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from spaces_core import limits
from spaces_core.errors import LimitError

_CAUSES_KEPT = 2048


@dataclass(eq=False)
class Pin:
    version: int
    ttl: float
    reader: str = ""
    live: bool = False
    # The frozen pieces that it keeps. Other snapshots may have the same version.
    layout_ids: frozenset[int] = frozenset()
    # Called under the store's lock if the rank ends the pin. It must not wait.
    on_end: Callable[[], object] | None = None
    expires: float = 0.0

    def renew(self, now: float) -> None:
        self.expires = now + self.ttl


class PinTable(dict[Hashable, Pin]):
    """The pins by their ids. A pin that has `on_end` is its own id. The store's lock guards it."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        # Why the rank has ended the last few pins that it did not keep for their full ttl.
        self.causes: dict[Hashable, str] = {}

    def find(self, pin_id: Hashable, now: float) -> Pin | None:
        """Give the pin, unless it has ended or run out."""
        pin = self.get(pin_id)
        return pin if pin is not None and pin.expires > now else None

    def place(self, pin_id: Hashable, pin: Pin, now: float) -> None:
        """Add a pin, or replace the one with this id, and start its ttl."""
        if pin_id not in self and len(self) >= limits.MAX_PINS:
            self.expire(now)
            if len(self) >= limits.MAX_PINS:
                raise LimitError(
                    f"Rank {self._rank} already has {limits.MAX_PINS} pins. Run fewer reads."
                )
        pin.renew(now)
        self.causes.pop(pin_id, None)
        self[pin_id] = pin

    def end(self, pin_id: Hashable, cause: str) -> None:
        """Remove a pin whose reader has not asked for that, and let the reader know."""
        on_end = self[pin_id].on_end
        if on_end is not None:
            on_end()
        else:
            self.causes[pin_id] = cause
            if len(self.causes) > _CAUSES_KEPT:
                del self.causes[next(iter(self.causes))]
        del self[pin_id]

    def expire(self, now: float) -> None:
        """Remove the readers' pins that have run out."""
        for pin_id, pin in list(self.items()):
            if pin.expires <= now and pin.on_end is None:
                del self[pin_id]
