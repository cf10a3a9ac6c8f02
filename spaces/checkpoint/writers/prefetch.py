"""Runs one stage of a save on a thread of its own, beside the next stage."""

from __future__ import annotations

import queue
import threading
from collections.abc import Generator, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def prefetch(items: Iterator[list[Item]]) -> Generator[list[Item], None, None]:
    """Run an iterator on a thread, at most two items ahead. Closing this waits for the thread."""
    handed: queue.Queue[list[Item] | BaseException | None] = queue.Queue(1)
    stop = threading.Event()

    def produce() -> None:
        outcome = None
        try:
            for item in items:
                handed.put(item)
                if stop.is_set():
                    break
        except BaseException as error:
            outcome = error
        handed.put(outcome)

    try:
        threading.Thread(target=produce, name="spaces-save", daemon=True).start()
    except RuntimeError:
        # The interpreter is exiting, and starts no more threads.
        yield from items
        return
    item: list[Item] | BaseException | None = []
    try:
        while isinstance(item := handed.get(), list):
            yield item
    finally:
        stop.set()
        while isinstance(item, list):
            item = handed.get()
    if item is not None:
        raise item
