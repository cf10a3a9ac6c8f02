"""A DTensor or a ShardedTensor is read as the tensor that was distributed."""

import io
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._shard import load_with_process_group, sharded_tensor, sharding_spec
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from spaces import LayoutError
from tests.adapters.models import assert_reads, grid, on_ranks
from tests.data import arange

SHAPES = [(8, 12), (7, 5), (1, 3), (9, 2), (0, 3)]


def assert_round_trip(space, tensors):
    """Each reads as `arange`, and takes other values from a pull."""
    for index, tensor in enumerate(tensors):
        space.register(str(index), tensor)
    expected = {str(index): arange(*tensor.shape) for index, tensor in enumerate(tensors)}
    views = {name: space.get_tensor(name) for name in expected}
    assert_reads(views, expected)
    negated = {name: -1 - whole for name, whole in expected.items()}
    space.register_state_dict(negated, "new.")
    space.pull(dict(enumerate(tensors)), "new.")
    assert_reads(views, negated)


def spread(shape, mesh, placements):
    return distribute_tensor(arange(*shape), mesh, placements, src_data_rank=None)


@pytest.mark.parametrize("mesh_shape", [(4,), (2, 2), (1, 4)])
def test_shard_and_replicate_on_any_mesh(group, mesh_shape):
    def scenario(space):
        mesh = init_device_mesh("cpu", mesh_shape)
        choices = itertools.product([Shard(0), Shard(1), Replicate()], repeat=mesh.ndim)
        tensors = [spread(shape, mesh, each) for each in choices for shape in SHAPES]
        assert_round_trip(space, [*tensors, spread((), mesh, [Replicate()] * mesh.ndim)])

    on_ranks(group(4), scenario)


def test_a_strided_shard_gives_a_rank_several_boxes(group):
    def scenario(space):
        line, square = init_device_mesh("cpu", (4,)), grid("a", "b")
        layouts = [
            (line, [_StridedShard(0, split_factor=2)]),
            (line, [_StridedShard(1, split_factor=3)]),
            (square, [_StridedShard(0, split_factor=2), Shard(0)]),
            (square, [_StridedShard(0, split_factor=3), Shard(0)]),
            (square, [_StridedShard(0, split_factor=2), _StridedShard(1, split_factor=3)]),
        ]
        assert_round_trip(space, [spread(shape, *each) for each in layouts for shape in SHAPES])

    on_ranks(group(4), scenario)


def test_ranks_outside_the_mesh_hold_nothing(group):
    def scenario(space):
        assert_round_trip(space, [spread((7, 5), DeviceMesh("cpu", [3, 1]), [Shard(0)])])
        return space.get_tensor("0")[:4].locality()

    assert on_ranks(group(4), scenario) == [0, 0, 0, 1]


def sharded_twice(mesh, rows, placement):
    layer = nn.Linear(1, 1, bias=False)
    layer.weight = nn.Parameter(spread((rows, 3), mesh["tp"], [placement]))
    return fully_shard(layer, mesh=mesh["dp"]).weight


def test_fsdp2_over_tensor_parallel_with_uneven_chunks(group):
    # With 3 x 2 ranks and 7 or 13 rows, reading the strided placement literally goes wrong.
    def scenario(space):
        mesh = grid("dp", "tp")
        assert_round_trip(space, [sharded_twice(mesh, rows, Shard(0)) for rows in range(1, 15)])

    on_ranks(group(6), scenario)


def test_fsdp2_over_a_strided_shard_is_refused(group):
    def scenario(space):
        weight = sharded_twice(grid("dp", "tp"), 24, _StridedShard(0, split_factor=3))
        with pytest.raises(LayoutError, match=r"'w'.*strided.*register_shard"):
            space.register("w", weight)

    on_ranks(group(4), scenario)


def test_partial_and_a_wrong_local_size_are_refused(group):
    def scenario(space):
        mesh, mine = init_device_mesh("cpu", (2,)), torch.tensor([1.0 + space.rank])
        partial = DTensor.from_local(mine, mesh, [Partial()])
        with pytest.raises(LayoutError, match=r"'p'.*Partial.*Redistribute"):
            space.register("p", partial)
        local = torch.zeros(1 + 2 * space.rank)
        lopsided = DTensor.from_local(local, mesh, [Shard(0)], shape=(4,), stride=(1,))
        with pytest.raises(LayoutError, match=r"'w'.*\[2\].*register_shard"):
            space.register("w", lopsided)
        space.register("p", partial.redistribute(mesh, [Replicate()], async_op=True))
        assert_reads({"p": space.get_tensor("p")}, {"p": torch.tensor([3.0])})

    on_ranks(group(2), scenario)


def sharded(spec, *shape):
    tensor, whole = sharded_tensor.empty(spec, *shape), arange(*shape)
    for shard in tensor.local_shards():
        (top, left), (rows, columns) = shard.metadata.shard_offsets, shard.metadata.shard_sizes
        shard.tensor.copy_(whole[top : top + rows, left : left + columns])
    return tensor


def test_sharded_tensors_of_each_spec_also_after_torch_load(group):
    def scenario(space):
        ranks = [f"rank:{rank}/cpu" for rank in (1, 0, 1, 0)]
        quarters = zip([[0, 0], [0, 2], [3, 0], [3, 2]], [[3, 2], [3, 3], [4, 2], [4, 3]], ranks)
        boxes = [sharding_spec.ShardMetadata(*quarter) for quarter in quarters]
        tensors = [
            sharded(sharding_spec.ChunkShardingSpec(0, ranks[:2]), 7, 5),
            sharded(sharding_spec.ChunkShardingSpec(0, ranks[:2]), 1, 5),
            sharded(sharding_spec.ChunkShardingSpec(1, ranks), 2, 6),
            sharded(sharding_spec.EnumerableShardingSpec(boxes), 7, 5),
        ]
        torch.save(tensors, file := io.BytesIO())
        with load_with_process_group(dist.group.WORLD):
            loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        assert_round_trip(space, tensors + loaded)

    on_ranks(group(2), scenario)
