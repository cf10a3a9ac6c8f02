"""The block that `update()` gives, which can tell that it was left without its `__exit__`.

A Ctrl-C during the last line of a block is raised on the way into `__exit__`, before any of its
code. The update would stay open, and all later ones would count as nested in it. But a `with`
statement holds its bound `__exit__` for just as long as it runs, so a weak reference to that shows
whether it still does.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from functools import partial, wraps
from typing import Any, Protocol


class Brackets(Protocol):
    def begin(self, update: Hashable, is_open: Callable[[], bool], version: int | None) -> None: ...

    def finish(self, update: Hashable) -> None: ...

    def fail(self, update: Hashable) -> None: ...


class _WatchedExit:
    def __get__(self, block: UpdateBlock | None, kind: object) -> Callable[..., None]:
        if block is None:
            return UpdateBlock.leave
        bound = partial(block.leave)
        block.statement = weakref.ref(bound)
        return bound


class UpdateBlock:
    """A context manager, and a decorator."""

    __exit__ = _WatchedExit()

    def __init__(self, brackets: Brackets, version: int | None) -> None:
        self._brackets, self._version, self._update = brackets, version, object()
        self.statement: Callable[[], object] = lambda: None

    def __enter__(self) -> None:
        # A block that is entered by hand is open until it is left or dropped.
        holder = weakref.ref(self) if self.statement() is None else self.statement
        self._brackets.begin(self._update, lambda: holder() is not None, self._version)

    def leave(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self._brackets.finish(self._update)
        else:
            self._brackets.fail(self._update)

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def updating(*arguments: Any, **options: Any) -> Any:
            with UpdateBlock(self._brackets, self._version):
                return function(*arguments, **options)

        return updating
