"""When a follower leaves its relay."""

import pytest

from spaces_client.routes.relay.slow_relays import SlowRelayDetector, Verdict


def follow(rates, owner, hops=0):
    """A second at each rate. Gives the second in which it leaves, and how many samples it takes."""
    pace, samples = SlowRelayDetector(1.0, 0.0), 0
    for now, rate in enumerate(rates, 1):
        if rate:
            pace.heard(hops, now)
        verdict = pace.moved(rate, now)
        if verdict is Verdict.LEAVE:
            return now, samples
        if verdict is Verdict.SAMPLE:
            pace.sampled(owner, now)
            samples += 1
    return None, samples


def test_a_good_relay_or_a_slow_link_of_its_own_costs_one_sample():
    assert follow([90] * 50, owner=100) == follow([3] * 50, owner=3) == (None, 1)


@pytest.mark.parametrize("hops", range(4))
def test_the_first_behind_a_slow_relay_leaves_first(hops):
    assert follow([10] * 50, owner=100, hops=hops) == (2 + 2 * hops, 1)


def test_one_further_behind_stays_once_that_has_cured_it():
    assert follow([10, 10] + [100] * 50, owner=100, hops=1)[0] is None


def test_a_relay_that_falls_silent_is_left_whatever_it_has_said():
    assert follow([100] * 5 + [0] * 50, owner=100, hops=9)[0] <= 8


def test_a_relay_is_kept_if_the_owner_has_gone():
    assert follow([100] * 5 + [1] * 50, owner=0)[0] is None
