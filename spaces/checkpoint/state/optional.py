"""`IfSaved`, which marks state that a checkpoint may lack."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass
class IfSaved:
    """A save takes `value` as if it had no marker. A load fills it in place, if it was saved.

    If the source has nothing under its key, `value` stays as it is, and the report lists the key as
    missing. A plug-in marks its own keys, so that it can load another framework's checkpoint.
    """

    value: Any
