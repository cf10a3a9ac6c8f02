"""The garbage collector is paused for some work, and never left off."""

import gc
import os
import subprocess
import sys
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


IMPORT_TWICE = """
import gc, weakref
from spaces_core.threads.collector import import_without_collector

gc.collect()
def cycle(): pass
cycle.itself, garbage = cycle, weakref.ref(cycle)
del cycle
last = import_without_collector("first").lists[-1]
assert garbage() is None and gc.isenabled() and gc.get_freeze_count() < 1000
assert not any(one is last for one in gc.get_objects(0))

gc.freeze()
import_without_collector("second")
assert gc.get_freeze_count() > 5000
"""


def test_an_import_makes_its_objects_old_but_keeps_no_garbage_and_unfreezes_nothing(tmp_path):
    for name in ("first", "second"):
        (tmp_path / f"{name}.py").write_text("lists = [[] for _ in range(5000)]")
    subprocess.run([sys.executable, "-c", IMPORT_TWICE], cwd=tmp_path, check=True, timeout=60)
