"""The pool and the prefetching iterator, on their own."""

import _thread
import itertools
import threading
import weakref
from contextlib import closing

import pytest

from spaces_core.threads.interrupts import start_thread_soon
from spaces_core.threads.prefetch import prefetch
from spaces_core.threads.workers import Lane, Workers, map_aside
from tests import interrupts

WAIT = 30


def test_prefetch_raises_an_error_after_the_items_before_it():
    def items():
        yield from (None, 1)
        raise ValueError("the third")

    fetched = prefetch(items(), "ahead")
    assert [next(fetched), next(fetched)] == [None, 1]
    with pytest.raises(ValueError, match="the third"):
        next(fetched)


def test_prefetch_runs_only_so_far_ahead():
    made, third = [], threading.Event()

    def items():
        for number in itertools.count():
            made.append(number)
            if number == 2:
                third.set()
            yield number

    with closing(prefetch(items(), "ahead", ahead=2)) as fetched:
        assert next(fetched) == 0
        assert third.wait(WAIT)
    assert made == [0, 1, 2]


def test_closing_a_prefetch_aborts_the_item_under_way_and_waits_for_it():
    began, aborted, ended = threading.Event(), threading.Event(), []

    def items():
        yield 0
        began.set()
        ended.append(aborted.wait(WAIT))

    with closing(prefetch(items(), "ahead", abort=aborted.set)) as fetched:
        next(fetched)
        assert began.wait(WAIT)
    assert ended == [True]


@pytest.mark.parametrize(
    "call",
    [lambda: list(prefetch(iter(range(4)), "spaces-load")), lambda: map_aside(str, range(4), 2)],
    ids=["prefetch", "map_aside"],
)
def test_an_interrupt_leaves_no_thread_behind(call):
    before = set(threading.enumerate())
    list(interrupts.everywhere(call))
    for thread in set(threading.enumerate()) - before:
        if thread.is_alive():
            thread.join(WAIT)
        assert not thread.is_alive()


def test_map_gives_its_results_in_order():
    last_done = threading.Event()

    def work(number):
        assert last_done.wait(WAIT) if number == 0 else True
        if number == 2:
            last_done.set()
        return number

    assert map_aside(work, range(3), 2) == [0, 1, 2]
    assert map_aside(work, [], 2) == []


def test_a_failed_map_leaves_a_stuck_call_behind_when_its_patience_ends():
    stuck, freed, workers = threading.Event(), threading.Event(), Workers()

    def work(number):
        if number == 0:
            stuck.set()
            freed.wait()
        assert stuck.wait(WAIT)
        raise ValueError(number)

    with pytest.raises(ValueError, match="1"):
        workers.map(work, [0, 1], 2, lambda: None, here=False, patience=0)
    freed.set()
    workers.close(WAIT)


def test_hurried_work_passes_the_work_that_blocks_its_lane():
    workers, freed = Workers(), threading.Event()
    lane = Lane(workers, 1)
    first, second, third = lane.add(freed.wait), lane.add(lambda: 2), lane.add(lambda: 3)
    assert lane.hurry(third).result(WAIT) == 3
    assert not second.done()
    freed.set()
    assert (first.result(WAIT), second.result(WAIT)) == (True, 2)
    workers.close(WAIT)


def test_the_caller_does_not_free_a_thread_that_ends_at_once(monkeypatch):
    """Freeing one runs a weak reference's callback, which would swallow a Ctrl-C."""
    start_new_thread, freed = _thread.start_new_thread, threading.Event()

    def start_and_fall_behind(*arguments):
        monkeypatch.undo()
        start_new_thread(*arguments)
        assert freed.wait(WAIT)

    monkeypatch.setattr(_thread, "start_new_thread", start_and_fall_behind)
    start_thread_soon(lambda: weakref.finalize(threading.current_thread(), freed.set), "brief")
