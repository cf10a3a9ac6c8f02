"""The garbage collector is paused for some work, and never left off."""

import gc
import os
import time

import pytest

from spaces_core.threads.collector import without_collector
from spaces_core.threads.workers import call_aside


def test_it_is_off_during_the_work_and_on_after_a_failure():
    assert without_collector(lambda: without_collector(int) or gc.isenabled()) is False
    with pytest.raises(ZeroDivisionError):
        without_collector(lambda: 1 / 0)
    assert gc.isenabled()


def test_it_is_on_while_the_work_waits_for_another_thread():
    def work():
        was_on = call_aside(lambda: any(time.sleep(0.01) or gc.isenabled() for _ in range(500)))
        return was_on, gc.isenabled()

    assert without_collector(work) == (True, False)
    assert gc.isenabled()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_meanwhile_has_it_on():
    def fork():
        return os.fork() or os._exit(gc.isenabled())

    assert os.waitstatus_to_exitcode(os.waitpid(without_collector(fork), 0)[1]) == 1
