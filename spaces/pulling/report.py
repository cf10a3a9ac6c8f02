"""What a pull tells its caller."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PullReport:
    """What a pull did."""

    # The version that the target holds now.
    version: int
    bytes_by_route: dict[str, int]
    seconds: float
    # The names under the prefix that the pull did not ask for, as the ranks last listed them.
    unused: list[str]
    # Identifies the start of the trainer that the version is from.
    run_id: str = ""
    # The part of `seconds` in which nothing was moved or computed.
    waited: float = 0.0
    # More than 1 if an update, a new snapshot or a failure spoiled a transfer.
    attempts: int = 1
    # The bytes of tensors and deltas that moved, including those of spoiled attempts.
    wire_bytes: int = 0
