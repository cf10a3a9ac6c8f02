"""The one walk through nested dicts, lists and tuples. Each caller has its own rules for keys."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from spaces_core.documents import too_deep
from spaces_core.limits import MAX_DEPTH

Where = TypeVar("Where")


def check_depth(depth: int) -> None:
    """Refuse a container of a user's state at this depth. That of the state itself is 1."""
    if depth > MAX_DEPTH:
        raise too_deep("The state")


def copy_of(where: object, branch: Any, results: dict[Any, Any]) -> Any:
    """A plain container of the branch's kind, with the results in place of its items."""
    if isinstance(branch, Mapping):
        return results
    return list(results.values()) if isinstance(branch, list) else tuple(results.values())


def walk(
    branch: Any,
    where: Where,
    is_branch: Callable[[Any], bool],
    step: Callable[[Where, Any, Any], Where],
    visit: Callable[[Where, Any], Any],
    join: Callable[[Where, Any, dict[Any, Any]], Any] = copy_of,
    depth: int = 1,
) -> Any:
    """Call `visit` for each item that is no branch, and `join` with each branch's results by key.

    `step(where, branch, key)` says where an item is, given where its branch is.
    """
    check_depth(depth)
    results = {}
    for key, item in branch.items() if isinstance(branch, Mapping) else enumerate(branch):
        at = step(where, branch, key)
        if is_branch(item):
            results[key] = walk(item, at, is_branch, step, visit, join, depth + 1)
        else:
            results[key] = visit(at, item)
    return join(where, branch, results)
