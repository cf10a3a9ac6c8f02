"""What the ranks of a save tell each other in its two rounds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from spaces.checkpoint.assignment import LocalTensorMeta
from spaces.sources.paths import Path


class LocalPlan(NamedTuple):
    """What one rank has to save. Rank 0 edits the dicts, where it renames or drops a key."""

    # The format and the policy, in words.
    terms: str
    # The fields of a LastOutcome. They travel here so that they cost no round of their own.
    last_outcome: Any
    metas: dict[str, LocalTensorMeta]
    paths: dict[str, Path]
    # The config files of each transformers model, by the prefix of its keys.
    models: dict[str, dict[str, str]]
    # The keys under which the state has optimizers.
    optimizers: Sequence[str]
    # This process's rank in each space that it saves views of, or None if it is an outside reader.
    spaces: dict[str, int | None]
    # The rest is for `differences.py` and `state/replicas.py`.
    samples: dict[str, Any]
    exact: Sequence[str]
    unchanged: dict[str, int]
    buffer_checksums: dict[str, int]
    rank_key: str


class WritePlan(NamedTuple):
    """Rank 0's answer to a LocalPlan."""

    save_id: str
    # The bytes of the tensors that all ranks write.
    nbytes: int
    # The path of rank 0's folder, and the name of the claim that it has put there.
    folder: bytes
    claim: str
    # For each space whose views are saved, its ranks that take part in the save.
    present: dict[str, list[int | None]]
    # The keys and boxes that this rank writes, and the keys of which it reports a checksum.
    writes: Sequence[tuple[str, Any]]
    exact: Sequence[str]


class WriteReport(NamedTuple):
    """What one rank has written and synced."""

    # What the writer's `commit` needs to know of the rank's files.
    files: Any
    # The version at which the rank has read each space.
    versions: dict[str, int]
    checksums: dict[str, int]
