"""Locality from a rank, from outside, and from a bare gRPC client."""

import grpc
import pytest

import spaces
from spaces_protos import spaces_pb2 as pb
from tests.data import arange
from tests.ports import RawClient


@pytest.fixture
def job(lab):
    """Rows 0:1 on rank 0, rows 1:4 on rank 1, and nothing on rank 2."""
    space, others = lab.space(3)
    space.register_shard("x", (4, 6), (0, 0), (1, 6), arange(1, 6))
    others[0].run(lambda me: me.space.register_shard("x", (4, 6), (1, 0), (3, 6), arange(3, 6)))
    return space, others


def test_shares_are_of_the_view(job):
    view = job[0].get_tensor("x")
    assert [view.locality(rank) for rank in range(3)] == [0.25, 0.75, 0.0]
    assert view.locality() == view.get_localfyness() == 0.25
    assert view[::3, 1].localities() == {0: 0.5, 1: 0.5}
    assert view[2:].localities() == {1: 1.0}
    with pytest.raises(spaces.SpacesError, match="no rank 3"):
        view.locality(3)


@pytest.mark.slow
def test_late_replicas_count_and_dead_ranks_do_not(job):
    space, (second, third) = job
    view = space.get_tensor("x")
    view.local_copy()
    third.run(lambda me: (me.space.register("x", arange(4, 6)), me.space.register("y", arange(1))))
    assert view.locality(2) == 1.0
    assert view.localities() == {0: 0.25, 1: 0.75, 2: 1.0}
    assert space.names() == ["x", "y"]
    third.kill()
    second.freeze()
    assert view.localities() == {0: 0.25}
    assert space.names() == ["x"]


def test_an_outside_reader_holds_nothing(lab, job):
    reader = lab.keep(spaces.connect(job[1][1].run(lambda me: me.space.address), job[0].token))
    view = reader.get_tensor("x")
    assert (reader.world_size, reader.names(), view.locality()) == (3, ["x"], 0.0)
    assert view.localities() == {0: 0.25, 1: 0.75}
    assert view.local_copy()[:, 0].tolist() == [0, 0, 6, 12]
    assert not hasattr(reader, "register")


def test_any_rank_answers_any_grpc_client_for_all_ranks(lab, job):
    space, others = job
    client = lab.keep(RawClient(others[1].run(lambda me: me.space.address), space.token))
    reply = client.call("GetLocality", pb.LocalityRequest(name="x"))
    assert (dict(reply.shares), reply.shape, reply.dtype) == ({0: 0.25, 1: 0.75}, [4, 6], "float32")
    reply = client.call("GetLocality", pb.LocalityRequest(name="x", slices=[pb.Slice(stop=-2)]))
    assert (dict(reply.shares), reply.shape) == ({0: 0.5, 1: 0.5}, [2, 6])
    for request, code in [
        (pb.LocalityRequest(name="é" * 2000), grpc.StatusCode.NOT_FOUND),
        (pb.LocalityRequest(name="x", slices=[pb.Slice()] * 3), grpc.StatusCode.INVALID_ARGUMENT),
        (pb.LocalityRequest(name="x", slices=[pb.Slice(step=0)]), grpc.StatusCode.INVALID_ARGUMENT),
    ]:
        with pytest.raises(grpc.RpcError) as caught:
            client.call("GetLocality", request)
        assert caught.value.code() == code
