"""The error for a checkpoint's files, and the wording of lists of keys."""

from collections.abc import Sequence

from spaces_protos.errors import SpacesError

_LISTED = 8


class CheckpointError(SpacesError, OSError):
    """A checkpoint's files cannot be written, or are missing or damaged."""


def some(items: Sequence[str], separator: str = ", ") -> str:
    """The first few, and how many more there are."""
    more = len(items) - _LISTED
    return separator.join(items[:_LISTED]) + f" and {more} more" * (more > 0)
