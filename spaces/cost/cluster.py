"""The hosts and the links that an estimate is priced on."""

from __future__ import annotations

import math
from dataclasses import dataclass

from spaces.cost.inputs import whole_number
from spaces_core.errors import LayoutError

BYTES_PER_GBIT = 1e9 / 8


@dataclass(frozen=True)
class Cluster:
    """The hosts and links of a cluster. A bandwidth is that of one rank, each way, in Gbit/s.

    Args:
        ranks_per_host: Rank r is on host r // ranks_per_host.
        intra_host_gbits: The bandwidth between two ranks on one host.
        inter_host_gbits: The bandwidth between ranks on different hosts.
        transfer_seconds: The fixed cost of moving one box of one tensor.
        local_gbits: The bandwidth at which a rank copies what it holds itself. By default, such
            copies are free.
    """

    ranks_per_host: int = 8
    intra_host_gbits: float = 1800.0
    inter_host_gbits: float = 200.0
    transfer_seconds: float = 10e-6
    local_gbits: float | None = None

    def __post_init__(self) -> None:
        ranks = whole_number(self.ranks_per_host, "ranks_per_host")
        object.__setattr__(self, "ranks_per_host", ranks)
        for field in ("intra_host_gbits", "inter_host_gbits", "local_gbits"):
            value = getattr(self, field)
            is_free = field == "local_gbits" and value is None
            if not is_free and not (_is_finite(value) and value > 0):
                raise LayoutError(f"{field} is {value!r}, and must be a finite number above 0.")
        value = self.transfer_seconds
        if not (_is_finite(value) and value >= 0):
            raise LayoutError(f"transfer_seconds is {value!r}, and must be finite and at least 0.")


def _is_finite(value: object) -> bool:
    return isinstance(value, (int, float)) and math.isfinite(value)
