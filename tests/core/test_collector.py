"""The garbage collector is paused for some work, and never left off."""

import gc
import os
import sys
import time
import weakref

import pytest

from spaces_core.threads.collector import import_without_collector, without_collector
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


@pytest.fixture
def new_module(tmp_path, monkeypatch):
    (tmp_path / "many_objects.py").write_text("lists = [[] for _ in range(5000)]")
    monkeypatch.syspath_prepend(tmp_path)
    yield "many_objects"
    del sys.modules["many_objects"]


def test_an_import_makes_its_objects_old_but_not_the_programs_garbage(new_module):
    gc.collect()

    def cycle():
        pass

    cycle.itself, garbage = cycle, weakref.ref(cycle)
    del cycle
    last = import_without_collector(new_module).lists[-1]
    assert garbage() is None and gc.isenabled() and gc.get_freeze_count() < 1000
    assert not any(one is last for one in gc.get_objects(0))


def test_an_import_leaves_frozen_what_the_program_has_frozen(new_module):
    gc.freeze()
    try:
        import_without_collector(new_module)
        assert gc.get_freeze_count() > 1000
    finally:
        gc.unfreeze()
