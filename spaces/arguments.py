"""Catches an argument in the wrong place, before it fails somewhere deep inside."""

from spaces_protos.errors import SpacesError


class ArgumentError(SpacesError, TypeError):
    """An argument is of the wrong type."""


def expect(value: object, kind: type, name: str, *, optional: bool = False) -> None:
    if not isinstance(value, kind) and not (optional and value is None):
        raise ArgumentError(
            f"`{name}` must be of type {kind.__name__}, not {type(value).__name__}. Check the "
            "order of the arguments."
        )
