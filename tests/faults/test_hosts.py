"""A job on several hosts, each a network namespace."""

import logging
import os
import socket
from contextlib import suppress
from logging.handlers import BufferingHandler

import pytest
import torch

import spaces
from benchmarks.hosts import NoNamespacesError, network
from spaces_core.limits import STALL_SECONDS
from tests.data import arange
from tests.ranks import Job

SIZE = 4_000_000


@pytest.fixture
def hosts():
    try:
        with network(3) as made:
            yield made
    except NoNamespacesError as error:
        pytest.skip(f"network namespaces need root and iproute2: {error}")


def processes_on(lab, hosts):
    job = Job(lab.process() for _ in hosts)
    for process, host in zip(job, hosts):
        process.run(lambda me, host: host.enter(), host)
    return job


@pytest.mark.slow
def test_ranks_find_each_other_stream_and_fail_over_when_a_link_is_cut(lab, hosts):
    def join(me, rank):
        # On the rendezvous host its own name resolves to loopback, as Debian sets it up.
        master = hosts[0].address if rank else "127.0.1.1"
        os.environ.update(RANK=str(rank), WORLD_SIZE="3", MASTER_ADDR=master, MASTER_PORT="29500")
        me.space = spaces.Spaces()
        me.space.register(f"from {rank}", torch.tensor(rank))
        if rank:
            me.space.register("x", arange(SIZE))
        assert [me.space.get_tensor(f"from {r}").local_copy() for r in range(3)] == [0, 1, 2]
        return me.space.address.rpartition(":")[0]

    def read(me):
        before = me.space.stats()["stream"]
        assert torch.equal(me.space.get_tensor("x").local_copy(), arange(SIZE))
        return [r for r, nbytes in me.space.stats()["stream"].items() if nbytes > before[r]]

    job = processes_on(lab, hosts)
    for rank, process in enumerate(job):
        process.start(join, rank)
    assert [process.result() for process in job] == [host.address for host in hosts]
    job[0].run(lambda me: me.space.names())
    (first,) = job[0].run(read)
    assert hosts[0].received_bytes() > 4 * SIZE

    hosts[first].set_link("down")
    assert job[0].run(read) == [3 - first]
    with pytest.raises(
        spaces.PeerUnavailableError, match=f"Rank {first} at {hosts[first].address}"
    ):
        job[0].run(lambda me: me.space.get_tensor(f"from {first}").local_copy(timeout=1))
    hosts[first].set_link("up")
    assert job[0].run(lambda me: me.space.get_tensor(f"from {first}").local_copy()) == first


def test_with_a_file_store_ranks_advertise_their_interface(lab, hosts):
    job = lab.open(processes_on(lab, hosts[:2]))
    job[1].run(lambda me: me.space.register("x", arange(2)))
    assert job.run(lambda me: me.space.address.rpartition(":")[0]) == [h.address for h in hosts[:2]]
    assert job[0].run(lambda me: me.space.pull({"x": torch.empty(2)}).bytes_by_route) == {
        "stream": 8
    }


def _fleet_on(lab, trainer_host, hosts):
    def publish(me):
        me.space = spaces.Spaces(host=trainer_host.address, token="t")
        me.space.snapshot({"x": arange(SIZE)})
        return me.space.address

    address = processes_on(lab, [trainer_host])[0].run(publish)
    relays = processes_on(lab, hosts)
    relays.run(lambda me: setattr(me, "reader", spaces.connect(address, "t", relay=True)))
    return relays


def _pull(me):
    report = me.reader.pull(target := {"x": torch.empty(SIZE)})
    me.target = target
    assert torch.equal(target["x"], arange(SIZE))
    return report


def test_relays_on_one_host_cross_the_network_once(lab, hosts):
    trainer, first, second = hosts
    _fleet_on(lab, trainer, [first, second, first, second, second]).run(_pull)
    for nbytes in trainer.sent_bytes(), first.received_bytes(), second.received_bytes():
        assert 1 < nbytes / (4 * SIZE) < 1.5


@pytest.mark.slow
def test_a_relay_on_a_slow_link_is_left_for_the_trainer(lab, hosts):
    slow, follower = _fleet_on(lab, hosts[0], hosts[1:])
    slow.run(_pull)
    hosts[1].limit(500e3)
    routes = follower.run(_pull).bytes_by_route
    assert routes["stream"] > 3 * SIZE and sum(routes.values()) == 4 * SIZE


@pytest.mark.slow
def test_a_host_that_cannot_be_reached_costs_one_wait_and_a_warning(lab, hosts):
    def pull_and_log(me):
        logging.getLogger("spaces.client").addHandler(kept := BufferingHandler(100))
        return list(_pull(me).bytes_by_route), [record.getMessage() for record in kept.buffer]

    *lost, follower = _fleet_on(lab, hosts[0], [hosts[1], hosts[1], hosts[1], hosts[2]])
    Job(lost).run(_pull)
    hosts[1].set_link("down")
    routes, (message,) = follower.run(pull_and_log)
    assert routes == ["stream"] and f"reach the relay at {hosts[1].address}" in message


def _start_capture(me):
    """Keep a copy of every packet that this host sends or receives."""
    every_protocol, so_rcvbufforce = socket.htons(3), 33
    me.tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, every_protocol)
    me.tap.setsockopt(socket.SOL_SOCKET, so_rcvbufforce, 64 << 20)
    me.tap.bind(("eth0", 0))


def _captured(me):
    packets = []
    with suppress(BlockingIOError):
        while True:
            packets.append(me.tap.recv(1 << 17, socket.MSG_DONTWAIT))
    return b"".join(packets)


@pytest.mark.parametrize("tls", [None, False])
def test_the_network_sees_neither_token_nor_weights_unless_the_user_opts_out(lab, hosts, tls):
    """The middle host has a rank, a relay that another host follows, and a reader on `grpc`."""
    weights = torch.tensor(list(b"secret weights! " * 20_000), dtype=torch.uint8)

    def join(me, rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR=hosts[0].address)
        me.space = spaces.Spaces(tls=tls)
        me.space.snapshot({} if rank else {"x": weights})
        return me.space.address, me.space.token

    def pull(me, **options):
        me.reader = spaces.connect(address, token, tls, **options)
        me.target = {"x": torch.empty_like(weights)}
        report = me.reader.pull(me.target)
        assert torch.equal(me.target["x"], weights)
        return list(report.bytes_by_route)

    *ranks, plain, relay, follower = processes_on(lab, [hosts[n] for n in (0, 1, 1, 1, 2)])
    plain.run(_start_capture)
    for rank, process in enumerate(ranks):
        process.start(join, rank)
    (address, token), _ = (process.result() for process in ranks)
    assert plain.run(lambda me: pull(me, routes=["grpc"])) == ["grpc"]
    assert relay.run(lambda me: pull(me, relay=True)) == ["stream"]
    assert follower.run(lambda me: pull(me, relay=True)) == ["relay"]
    wire = plain.run(_captured)
    assert len(wire) > 3 * weights.nbytes
    assert (b"secret weights!" in wire, token.encode() in wire) == (tls is False,) * 2
    other = False if tls is None else None
    with pytest.raises(spaces.SettingError, match="tls=False"):
        follower.run(lambda me: spaces.connect(address, token, other, timeout=600))


@pytest.mark.slow
def test_a_link_on_which_one_record_outlasts_the_stall_limit_is_not_taken_for_silent(lab, hosts):
    def publish(me):
        me.space = spaces.Spaces(host=hosts[0].address, token="t")
        me.space.snapshot({"x": arange(1 << 20)})
        return me.space.address

    def pull(me):
        with spaces.connect(address, "t", routes=["stream"]) as reader:
            return torch.equal(reader.get_tensor("x").local_copy(), arange(1 << 20))

    holder, reader = processes_on(lab, hosts[:2])
    address = holder.run(publish)
    hosts[1].limit(8 * (4 << 20) / (1.5 * STALL_SECONDS))
    assert reader.run(pull)
