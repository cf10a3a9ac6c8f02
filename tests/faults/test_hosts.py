"""A job on several hosts, each a network namespace."""

import os

import pytest
import torch

import spaces
from benchmarks.hosts import NoNamespacesError, network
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
