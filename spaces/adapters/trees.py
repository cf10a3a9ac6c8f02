"""The one walk through nested dicts, lists and tuples. Each caller has its own rules for keys."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

Where = TypeVar("Where")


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
) -> Any:
    """Call `visit` for each item that is no branch, and `join` with each branch's results by key.

    `step(where, branch, key)` says where an item is, given where its branch is.
    """
    results = {}
    for key, item in branch.items() if isinstance(branch, Mapping) else enumerate(branch):
        at = step(where, branch, key)
        if is_branch(item):
            results[key] = walk(item, at, is_branch, step, visit, join)
        else:
            results[key] = visit(at, item)
    return join(where, branch, results)
