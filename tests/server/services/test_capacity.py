"""Readers never use up the descriptors or the threads of the job that they read."""

import os
import resource
import threading
from contextlib import ExitStack

import pytest
import torch

import spaces
from spaces_core.faults import inject
from spaces_protos import spaces_pb2 as pb
from spaces_server.services import capacity
from spaces_server.services.grpc import server as grpc_server
from tests.events import eventually
from tests.ports import RawClient, send, status
from tests.ranks import Job


def holder_with(lab, descriptors, size=2, idle_ms=grpc_server._IDLE_MS):
    def limit(me):
        grpc_server._IDLE_MS = idle_ms
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, hard))

    (holder := lab.process()).run(limit)
    lab.open(Job([holder]))
    holder.run(lambda me: me.space.register("x", torch.ones(size)))
    return holder, *holder.run(lambda me: (me.space.address, me.space.token))


def open_files(me, count):
    with ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(open(__file__))


def pull(reader, size=2):
    report = reader.pull(target := {"x": torch.zeros(size)})
    assert target["x"].all()
    return set(report.bytes_by_route)


def test_rank_0_has_room_for_every_rank_of_a_large_job(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1 << 20, 1 << 20))
    assert capacity.grpc_connections() > 4 * 16_000


def test_idle_streams_are_shed_and_their_readers_reconnect(lab):
    holder, address, token = holder_with(lab, 128)
    reader = lab.keep(spaces.connect(address, routes=["stream"]))
    assert pull(reader) == {"stream"}
    client = lab.keep(RawClient(address, token))
    with ExitStack() as stack:
        for number in range(200):
            stack.enter_context(client.stream()[0] if number % 2 else client.dial_stream())
        holder.run(open_files, 32)
        assert holder.run(lambda me: threading.active_count()) < 50
        with inject("channel.call", lambda method: pytest.fail(f"{method} was called")):
            assert pull(reader) == {"stream"}


def test_busy_streams_are_kept_and_further_reads_use_grpc(lab):
    _, address, token = holder_with(lab, 128, 1 << 23)
    client = lab.keep(RawClient(address, token))
    with ExitStack() as stack:
        for _ in range(32):
            sock = stack.enter_context(client.stream()[0])
            send(sock, {"regions": [(1, (0,), (1,), (1 << 23,))]})
            assert status(sock) is None
        assert "the limit is 32" in status(client.dial_stream())
        reader = lab.keep(spaces.connect(address, routes=["stream", "grpc"]))
        assert pull(reader, 1 << 23) == {"grpc"}


def test_a_rank_that_can_start_no_thread_says_so_and_serves_over_grpc(lab):
    holder, address, token = holder_with(lab, 1024)
    holder.run(lambda me: threading.stack_size(1 << 60))
    with lab.keep(RawClient(address, token)).dial_stream() as sock:
        assert "is exiting or out of threads" in status(sock)
    assert pull(lab.keep(spaces.connect(address, routes=["stream", "grpc"]))) == {"grpc"}
    holder.run(lambda me: me.space.close())


@pytest.mark.slow
@pytest.mark.parametrize(("descriptors", "count", "size"), [(1024, 251, 1 << 21), (192, 200, 2)])
def test_the_trainer_can_open_files_among_idle_readers(lab, descriptors, count, size):
    holder, address, _ = holder_with(lab, descriptors, size, idle_ms=1000)
    readers = []
    for _ in range(count):
        readers.append(lab.keep(spaces.connect(address, routes=["stream"])))
        pull(readers[-1], size)
        holder.run(open_files, descriptors // 16)
    assert all(pull(reader, size) == {"stream"} and reader.names() for reader in readers[:20])


def test_an_idle_readers_reports_keep_no_connection(lab, monkeypatch):
    def count_descriptors(me):
        return len(os.listdir("/proc/self/fd"))

    monkeypatch.setattr("spaces_client.read.reports._PERIOD_SECONDS", 0.05)
    monkeypatch.setattr("spaces_client.read.reports.REPORT_SECONDS", 0.1)
    holder, address, _ = holder_with(lab, 1024, idle_ms=1000)
    before = holder.run(count_descriptors)
    for _ in range(8):
        pull(lab.keep(spaces.connect(address, routes=["grpc"])))
    assert eventually(lambda: holder.run(count_descriptors) < before + 4)


def test_a_flood_of_locality_queries_gets_few_threads(lab):
    holder, silent = job = lab.job(2)
    holder.run(lambda me: me.space.register("x", torch.ones(2)))
    client = lab.keep(RawClient(*job[0].run(lambda me: (me.space.address, me.space.token))))
    silent.freeze()
    request = pb.LocalityRequest(name="x")
    start = client.method("GetLocality").future
    calls = [start(request, metadata=client.metadata) for _ in range(100)]
    client.manifest()
    # Sixteen queries run at a time, on two threads each. All of them at once would take 200.
    assert holder.run(lambda me: threading.active_count()) < 70
    silent.thaw()
    assert all(call.result().shares[0] == 1 for call in calls)
