"""What a pull tells its caller."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PullReport:
    """What a pull did."""

    version: int
    bytes_by_route: dict[str, int]
    seconds: float
    # The names under the prefix that the pull did not read.
    unused: list[str]
    # Of the start of the trainer that the version is from.
    run_id: str = ""
    # Those of its seconds in which nothing was moved or computed.
    waited: float = 0.0
    attempts: int = 1
    # Those of spoiled attempts included.
    wire_bytes: int = 0
