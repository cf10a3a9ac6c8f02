"""What a space shows to standard tools: health, reflection, counters, the profiler and logging."""

import json
import logging
import shutil
import subprocess

import grpc
import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

import spaces
from tests.data import arange

SERVICE = "tensor_spaces.v1.Space"
needs_grpcurl = pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl on PATH")


@pytest.fixture(scope="module")
def job(module_lab):
    def publish(me):
        start, length = [(0, 3), (3, 1)][me.rank]
        me.space.register_linear("w", (4, 2), 2 * start, 2 * length, arange(2 * length))
        return me.space.address, me.space.token

    return module_lab.job(2).run(publish)[0]


@pytest.fixture
def channel(job):
    with grpc.insecure_channel(job[0], [("grpc.enable_http_proxy", 0)]) as channel:
        yield channel


def _grpcurl(*arguments):
    command = ["grpcurl", "-plaintext", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("service", ["", SERVICE])
def test_health_needs_no_token(channel, service):
    request = health_pb2.HealthCheckRequest(service=service)
    reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=30)
    assert reply.status == reply.SERVING


def test_reflection_needs_the_token(channel, job):
    def services(token):
        request = reflection_pb2.ServerReflectionRequest(list_services="")
        (reply,) = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(
            iter([request]), timeout=30, metadata=[("authorization", f"Bearer {token}")]
        )
        return {service.name for service in reply.list_services_response.service}

    assert services(job[1]) >= {SERVICE, "grpc.health.v1.Health"}
    with pytest.raises(grpc.RpcError) as refusal:
        services("wrong")
    assert refusal.value.code() is grpc.StatusCode.UNAUTHENTICATED


@needs_grpcurl
def test_grpcurl_asks_for_locality_and_health_with_no_proto_file(job):
    address, token = job
    bearer = ["-H", f"authorization: Bearer {token}"]
    query = '{"name": "w", "slices": [{"start": 2}]}'
    done = _grpcurl(*bearer, "-d", query, address, f"{SERVICE}/GetLocality")
    assert json.loads(done.stdout) == {
        "shares": {"0": 0.5, "1": 0.5},
        "shape": ["2", "2"],
        "dtype": "float32",
    }
    assert SERVICE in _grpcurl(*bearer, address, "list").stdout.split()
    health = _grpcurl(*bearer, address, "grpc.health.v1.Health/Check")
    assert json.loads(health.stdout) == {"status": "SERVING"}
    assert "the token is missing or wrong" in _grpcurl(address, "list").stderr


@pytest.mark.parametrize("route", ["stream", "grpc"])
def test_stats_count_bytes_by_route_and_peer(job, route):
    with spaces.connect(*job, routes=[route]) as reader:
        assert reader.stats() == {}
        reader.get_tensor("w").local_copy()
        reader.get_tensor("w")[3].local_copy()
        assert reader.stats() == {route: {0: 24, 1: 16}}


def test_reads_show_in_the_profiler(job):
    with spaces.connect(*job) as reader, torch.profiler.profile() as profile:
        reader.get_tensor("w").local_copy()
        reader.pull({"w": torch.empty(4, 2)})
    assert [event.name for event in profile.events()].count("spaces.read") == 2


def test_normal_use_is_silent_and_leaves_logging_alone(lab, capfd, caplog):
    caplog.set_level(logging.INFO, "spaces")
    with spaces.Spaces() as space, spaces.connect(space.address) as reader:
        space.register("w", torch.ones(2))
        with space.update():
            pass
        reader.get_tensor("w").local_copy()
    assert not caplog.records and tuple(capfd.readouterr()) == ("", "")
    assert not logging.getLogger("spaces").handlers
