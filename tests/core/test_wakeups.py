"""Waits end, however short their time is."""

from spaces_core.threads.wakeups import Wakeups


def test_a_wait_whose_time_passes_as_it_starts_ends():
    wakeups = Wakeups()
    for _ in range(2000):
        wakeups.wait(0, 1e-6)
    assert not wakeups.wait_until(lambda: wakeups.count, 1e-6)
