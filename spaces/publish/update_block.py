"""The block that `update()` returns, which can tell that it was left without its `__exit__`.

A Ctrl-C during the last line of a block is raised on the way into `__exit__`, before any of that
method's code. The update would stay open, and all later updates would count as nested in it. But a
`with` statement keeps the bound `__exit__` for exactly as long as the statement runs. So a weak
reference to the bound method shows whether the block is still running.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from functools import partial, wraps
from typing import Any


class _WatchedExit:
    """Binds `__exit__`, and notes a weak reference to the result in the block's `statement`."""

    def __get__(self, block: UpdateBlock | None, kind: object) -> Callable[..., None]:
        if block is None:
            return UpdateBlock.leave
        bound = partial(block.leave)
        block.statement = weakref.ref(bound)
        return bound


class UpdateBlock:
    """A context manager and a decorator, which passes the key of its update to three functions.

    `begin` also gets a test of whether the block still runs. `finish` is called when the block
    ends, or `fail` if it raises.
    """

    __exit__ = _WatchedExit()

    def __init__(
        self,
        begin: Callable[[Hashable, Callable[[], bool]], None],
        finish: Callable[[Hashable], None],
        fail: Callable[[Hashable], None],
    ) -> None:
        self._begin, self._finish, self._fail, self._update = begin, finish, fail, object()
        self.statement: Callable[[], object] = lambda: None

    def __enter__(self) -> None:
        # A block whose `__enter__` is called by hand stays open until it is left or freed.
        alive = weakref.ref(self) if self.statement() is None else self.statement
        self._begin(self._update, lambda: alive() is not None)

    def leave(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self._finish(self._update)
        else:
            self._fail(self._update)

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def updating(*arguments: Any, **options: Any) -> Any:
            with UpdateBlock(self._begin, self._finish, self._fail):
                return function(*arguments, **options)

        return updating
