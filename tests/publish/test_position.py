"""Which counters may show that a rank has missed a call."""

from spaces.publish.position import CounterRange, PositionLog


def after(*calls):
    """A log of successful calls, each given as every rank's counters, this rank's first."""
    log = PositionLog()
    for ranks in calls:
        log.advance(ranks[0])
        log.succeeded(CounterRange.of(ranks))
    return log


def test_a_step_that_grows_shows_a_missed_call():
    position = after([{"step": 1, "seed": 7}] * 2).advance({"step": 3, "seed": 7})
    assert position.is_past({"step": 2, "seed": 7})
    assert not position.is_past({"step": 3, "seed": 0})
    assert not position.is_past({})


def test_a_number_that_never_grew_shows_nothing():
    log = PositionLog()
    for _ in range(2):
        assert not log.advance({"path 0": 1}).is_past({"path 0": 0})


def test_all_counters_that_grew_must_be_past():
    position = after([{"step": 1, "tokens": 1}] * 2).advance({"step": 2, "tokens": 9})
    assert not position.is_past({"step": 2, "tokens": 8})


def test_a_counter_that_has_gone_down_is_no_longer_believed():
    log = after(*([{"slot": slot}] * 2 for slot in (0, 1, 0)))
    assert not log.advance({"slot": 1}).is_past({"slot": 0})


def test_a_clock_counts_once_the_ranks_have_agreed_on_it_and_until_they_have_not():
    def is_past(*calls):
        log = after(*([{"version": version} for version in ranks] for ranks in calls))
        return log.advance({"version": 9}).is_past({"version": 8})

    assert is_past((1, 1))
    assert not is_past()
    assert not is_past((0, 0))
    assert not is_past((1, 1), (2, 2), (3, 4), (5, 5))


def test_ranks_have_parted_only_if_no_counter_that_has_grown_says_otherwise():
    def parted(own, other):
        log = after([{"version": 1, "collectives": 1, "step": 1}] * 2)
        return log.advance(own).parted_by(CounterRange.of([own, other]))

    assert parted({"version": 3}, {"version": 2}) == "the space's version (2 and 3)"
    assert parted({"version": 2}, {"version": 3})
    assert not parted({"version": 3}, {"version": 1})
    assert not parted({"version": 3, "collectives": 2}, {"version": 2, "collectives": 2})
    assert not parted({"version": 3, "step": 2}, {"version": 2, "step": 2})
