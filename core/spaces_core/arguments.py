"""Catches an argument in the wrong place, before it fails somewhere deep inside."""

from spaces_core.errors import ArgumentError


def expect(value: object, kind: type, name: str, *, optional: bool = False) -> None:
    if not isinstance(value, kind) and not (optional and value is None):
        raise ArgumentError(
            f"`{name}` must be of type {kind.__name__}, not {type(value).__name__}. Check the "
            "order of the arguments."
        )
