"""Whom a rank tells each relay to follow."""

from hypothesis import given
from hypothesis import strategies as st

from spaces_core.manifest import Relay
from spaces_server.store.relays import RelayChains


def relays_on(hosts):
    return [Relay(f"{host}:{n}", n, host, n) for n, host in enumerate(hosts, 1)]


@given(st.text("abcde", min_size=1, max_size=20))
def test_each_host_receives_once_and_sends_at_most_once(hosts):
    chains, relays = RelayChains(), relays_on(hosts)
    links = [(chains.source_for("key", relay, 0), relay) for relay in relays]
    crossing = [(s and s.host, relay.host) for s, relay in links if not s or s.host != relay.host]
    senders, receivers = zip(*crossing)
    assert sorted(receivers) == sorted(set(hosts)) and len(set(senders)) == len(senders)


def test_a_follower_keeps_its_place_and_nobody_is_sent_to_a_failed_relay():
    chains, (a, b, c, d) = RelayChains(), relays_on("abcd")
    assert [chains.source_for("key", relay, 0) for relay in (a, b, c, d)] == [None, a, b, c]
    assert chains.source_for("key", c, failed=b.buffer_id) == a
    assert chains.source_for("key", b, 0) == a
    assert chains.source_for("key", c, failed=a.buffer_id) is None
    assert chains.source_for("key", d, 0) == c
    assert chains.source_for("other", d, 0) is None


def test_nobody_is_sent_to_itself_or_to_another_hosts_loopback():
    chains, first = RelayChains(), Relay("127.0.0.1:5", 1, "a", 1)
    chains.source_for("key", first, 0)
    assert chains.source_for("key", first._replace(buffer_id=2), 0) is None
    assert chains.source_for("key", Relay("b:5", 2, "b", 3), 0) is None


def test_a_relay_that_pulls_again_replaces_its_buffer():
    chains, (first, second) = RelayChains(), relays_on("ab")
    for buffer_id in range(10, 20):
        chains.source_for("key", first._replace(buffer_id=buffer_id), 0)
    assert chains.source_for("key", second, 0).buffer_id == 19
