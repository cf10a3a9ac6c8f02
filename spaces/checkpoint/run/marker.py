"""The small file in a run's root that says which of the steps in memory belong to the run.

Memory outlives a job, and a host may be away while the run goes back to an earlier step or its root
is deleted. Only the root is always in reach, so the root has the last word.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import NamedTuple

from spaces_core.documents import parse_json
from spaces_core.errors import CheckpointError, SpacesError

MARKER, MOST_BYTES = "memory.json", 1 << 20


class Marker(NamedTuple):
    # A random id that a job chooses at its first save, and again after each restore.
    line: str
    # The ids of the saves of earlier lines from which this one goes on.
    continues: Sequence[str]
    # Whether this line has written a step to the root, which had none before.
    wrote_first_step: bool = False

    def covers(self, line: str, save_id: str) -> bool:
        return line == self.line or save_id in self.continues

    def encode(self) -> bytes:
        return json.dumps(self._asdict()).encode()

    @staticmethod
    def decode(data: bytes) -> Marker | None:
        """None if the file is not one that this library has written."""
        try:
            marker = Marker(**parse_json(data, MARKER, CheckpointError))
        except (SpacesError, TypeError):
            return None
        is_valid = isinstance(marker.line, str) and isinstance(marker.continues, list)
        return marker if is_valid else None
