"""The hosts and the links that an estimate is priced on."""

from __future__ import annotations

import math
from dataclasses import dataclass

from spaces.cost.inputs import whole_number
from spaces_core.errors import LayoutError

BYTES_PER_GBIT = 1e9 / 8


@dataclass(frozen=True)
class Cluster:
    """Rank r is on host r // ranks_per_host. A bandwidth is one rank's, each way, in Gbit/s.

    `transfer_seconds` is the fixed cost of one box of one tensor. Without `local_gbits`, what a
    rank already holds is free.
    """

    ranks_per_host: int = 8
    intra_host_gbits: float = 1800.0
    inter_host_gbits: float = 200.0
    transfer_seconds: float = 10e-6
    local_gbits: float | None = None

    def __post_init__(self) -> None:
        ranks = whole_number(self.ranks_per_host, "ranks_per_host")
        object.__setattr__(self, "ranks_per_host", ranks)
        rates = ["intra_host_gbits", "inter_host_gbits"]
        for field in rates + ([] if self.local_gbits is None else ["local_gbits"]):
            if not (_is_finite(value := getattr(self, field)) and value > 0):
                raise LayoutError(f"{field} is {value!r}, and must be a finite number above 0.")
        if not (_is_finite(value := self.transfer_seconds) and value >= 0):
            raise LayoutError(f"transfer_seconds is {value!r}, and must be finite and at least 0.")


def _is_finite(value: object) -> bool:
    return isinstance(value, (int, float)) and math.isfinite(value)
