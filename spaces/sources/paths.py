"""A place in a state tree, and the flat key that stock DCP gives it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from numbers import Integral
from typing import Any, cast

from spaces_core.errors import LayoutError

# A step is a dict's text key, a list's index, or a 1-tuple around a dict's number key.
Path = tuple[str | int | tuple[int | float], ...]


def stock_path(path: Path) -> tuple[str | int, ...]:
    """The path as stock DCP records it, with every key of a dict as text."""
    if tuple not in map(type, path):
        return cast(tuple[str | int, ...], path)
    return tuple(str(step[0]) if isinstance(step, tuple) else step for step in path)


def key_of(path: Path) -> str:
    try:
        return ".".join(path)  # type: ignore[arg-type]
    except TypeError:
        return ".".join(map(str, stock_path(path)))


def stem_of(path: Path) -> str:
    """What the keys inside a path begin with."""
    return f"{key_of(path)}." if path else ""


def is_inside(path: Path, places: Collection[Path]) -> bool:
    return bool(places) and any(path[:depth] in places for depth in range(len(path) + 1))


def nest(values: Iterable[tuple[Path, Any]]) -> Any:
    """Dicts and lists that have these values at these paths."""
    top: list[Any] = []
    for path, value in values:
        node: Any = top
        steps: Path = (0, *path)
        for step, following in zip(steps, (*path, None)):
            key: Any = step[0] if isinstance(step, tuple) else step
            if not isinstance(node, (list, dict) if isinstance(step, int) else dict):
                raise LayoutError(
                    f"{key_of(path)!r} was saved inside something that another key has saved as "
                    "a different kind of value. Load the two keys separately."
                )
            if isinstance(node, list):
                node += [None] * (key + 1 - len(node))
            if following is None:
                node[key] = value
            elif (node[key] if isinstance(node, list) else node.get(key)) is None:
                node[key] = [] if isinstance(following, int) else {}
            node = node[key]
    return top[0]


def step_into(path: Path, branch: object, key: Any) -> Path:
    """The path of the item that a dict or a list at `path` has under `key`."""
    if type(key) is str or not isinstance(branch, Mapping):
        return (*path, key)
    if type(key) is float:
        return (*path, (key,))
    # Booleans and enums are integers too, but their text is not that of their number.
    is_number = isinstance(key, Integral) and str(key) == str(int(key))
    return (*path, (int(key),) if is_number else str(key))
