"""The metrics, as Prometheus's own parser reads them from a real HTTP server."""

import os
import signal
import socket
import sys
import urllib.request
from contextlib import suppress

import pytest
import torch

import spaces
from tests.cli.conftest import Shell
from tests.events import eventually
from tests.ports import free_port
from tests.sync import jobs

prometheus = pytest.importorskip("prometheus_client")


def scrape(port):
    """Each sample's value, by its name and the values of its labels in their keys' order."""
    from prometheus_client.parser import text_string_to_metric_families

    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/metrics", timeout=30) as reply:
        families = text_string_to_metric_families(reply.read().decode())
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in families
        for sample in family.samples
    }


def test_a_collector_gives_the_ranks_and_the_readers(lab):
    from spaces.integrations.prometheus import SpacesCollector

    job, registry = (
        jobs.trainer(lab, "snapshot", ranks=2, name='a"\n'),
        prometheus.CollectorRegistry(),
    )
    space, me = 'a"\n', f"{socket.gethostname()}:{os.getpid()}"
    server, _ = prometheus.start_http_server(0, "127.0.0.1", registry)
    with pytest.raises(spaces.ArgumentError):
        SpacesCollector(job.address)
    with server, spaces.connect(job.address, "t", routes=["stream"]) as reader:
        registry.register(SpacesCollector(reader))
        reader.pull({"w": torch.empty(job.size)})
        job.run(jobs.step, 4)
        reads = "spaces_reader_reads_total", me, space
        assert eventually(lambda: scrape(server.server_port).get(reads) == 1)
        found = scrape(server.server_port)
        assert found["spaces_reader_lag_versions", me, space] == 4
        assert found["spaces_reader_received_bytes_total", me, "stream", space] == 4 * job.size
        assert found["spaces_reader_seconds_total", "moving", me, space] > 0
        assert found["spaces_rank_served_bytes_total", "1", space] == 2 * job.size
        assert found["spaces_rank_version", "0", space] == 4
        job[1].kill()
        found = scrape(server.server_port)
        assert [found["spaces_rank_up", rank, space] for rank in "01"] == [1, 0]
        assert ("spaces_rank_version", "1", space) not in found
        reader.close()
        assert scrape(server.server_port) == {}
        server.shutdown()


def test_the_command_serves_across_a_restart_until_it_is_stopped(lab, shell):
    def version():
        with suppress(OSError):
            return scrape(port).get(("spaces_rank_version", "0", "default"))
        return None

    port, job_port, exporter = free_port(), free_port(), Shell(lab.process())
    job = jobs.trainer(lab, "live", port=job_port, version=5)
    command = "metrics", job.address, "--token", "t", "--port", port
    exporter.start(*command)
    assert eventually(lambda: version() == 5)
    assert "Pass another --host or --port" in shell(*command).failure()
    job[0].kill()
    assert scrape(port) == {("spaces_rank_up", "0", "default"): 0}
    jobs.trainer(lab, "live", port=job_port, version=3)
    assert eventually(lambda: version() == 3)
    os.kill(exporter.process.pid, signal.SIGTERM)
    assert exporter.result().lines() == [f"Serving http://127.0.0.1:{port}/metrics"]


def test_without_the_client_library_the_command_says_what_to_install(lab):
    shell = Shell(lab.process())
    shell.process.run(lambda me: sys.modules.update({"prometheus_client.core": None}))
    assert "pip install 'tensor-spaces[prometheus]'" in shell("metrics").failure()
