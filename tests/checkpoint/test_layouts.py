"""Whatever layout saved a tensor, every other one loads it."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import (
    ChunkShardingSpec,
    EnumerableShardingSpec,
    ShardMetadata,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import spaces
from benchmarks.harness import reset_peak_mib, resident_mib
from spaces.checkpoint.assignment import LocalTensorMeta
from spaces.checkpoint.save import batches
from spaces.checkpoint.writers.base import Write
from spaces_core.geometry.boxes import Box, carve, linear_boxes
from spaces_core.host.tensors import part_of
from tests.checkpoint.stock import writers
from tests.data import arange

SHAPE = (9, 7)


def sharded(spec):
    def make(me, whole):
        tensor = sharded_tensor.empty(spec(), *SHAPE)
        for shard in tensor.local_shards():
            box = Box(shard.metadata.shard_offsets, shard.metadata.shard_sizes)
            shard.tensor.copy_(part_of(whole, Box.whole(SHAPE), box))
        return tensor

    return make


def chunks(dim, *owners):
    return sharded(lambda: ChunkShardingSpec(dim, [f"rank:{rank}/cpu" for rank in owners]))


def listed(*shards):
    def spec():
        parts = [ShardMetadata(list(at), list(n), f"rank:{rank}/cpu") for at, n, rank in shards]
        return EnumerableShardingSpec(parts)

    return sharded(spec)


def distributed(*placements):
    def make(me, whole):
        return distribute_tensor(whole, me.meshes[len(placements)], placements, src_data_rank=None)

    return make


LAYOUTS = {
    "plain": lambda me, whole: whole.clone(),
    "transposed": lambda me, whole: whole.T.contiguous().T,
    "row chunks": chunks(0, 0, 1),
    "column chunks": chunks(1, 3, 2, 1, 0),
    "several chunks a rank": chunks(0, 1, 2, 1, 2, 1),
    "enumerated": listed(
        ((0, 0), (2, 7), 3), ((2, 0), (7, 1), 0), ((2, 1), (3, 6), 1), ((5, 1), (4, 6), 0)
    ),
    "rows, one shard empty": distributed(Shard(0)),
    "columns": distributed(Shard(1)),
    "blocks": distributed(Shard(0), Shard(1)),
    "replicated rows": distributed(Replicate(), Shard(0)),
}


def pieces(tensor):
    if isinstance(tensor, sharded_tensor.ShardedTensor):
        return [shard.tensor for shard in tensor.local_shards()]
    return [tensor.to_local() if hasattr(tensor, "to_local") else tensor]


@pytest.mark.parametrize("saver", ["majority", "in_place", "async", "stock"])
def test_each_layout_loads_under_every_other(ranks, tmp_path, saver):
    pairs = [(source, target) for source in LAYOUTS for target in LAYOUTS]

    def run(me):
        if not hasattr(me, "meshes"):
            me.meshes = {len(shape): init_device_mesh("cpu", shape) for shape in ((4,), (2, 2))}
            me.exact = {name: make(me, arange(*SHAPE)) for name, make in LAYOUTS.items()}
            me.blank = {name: make(me, arange(*SHAPE)) for name, make in LAYOUTS.items()}
        state = {name: make(me, arange(*SHAPE)) for name, make in LAYOUTS.items()}
        if saver == "stock":
            dcp.save(state, checkpoint_id=tmp_path)
        elif saver == "async":
            spaces.save_async(state, tmp_path).result()
        else:
            spaces.save(state, tmp_path, policy=saver)
        loaders = [spaces.load]
        if saver in ("majority", "in_place"):
            loaders.append(lambda state, path: dcp.load(state, checkpoint_id=path))
        wrong, names = [], list(LAYOUTS)
        for load in loaders:
            for shift in range(len(names)):
                # One load takes every source, each into another target.
                targets = dict(zip(names, names[shift:] + names[:shift]))
                for piece in (piece for tensor in me.blank.values() for piece in pieces(tensor)):
                    piece.fill_(-1)
                load({source: me.blank[target] for source, target in targets.items()}, tmp_path)
                for source, target in targets.items():
                    both = zip(pieces(me.blank[target]), pieces(me.exact[target]), strict=True)
                    wrong.append((source, target, not all(torch.equal(*two) for two in both)))
        dist.barrier()
        return wrong

    for results in ranks.run(run):
        assert {(source, target) for source, target, _ in results} == set(pairs)
        assert [result for result in results if result[2]] == []
    if saver == "majority":
        assert all(len(ranks) == 1 for ranks in writers(tmp_path).values())
        assert writers(tmp_path)["enumerated"] == [0]


@given(st.data())
def test_the_feed_gives_row_major_bytes_whatever_this_rank_holds(data):
    shape = tuple(data.draw(st.lists(st.integers(1, 6), max_size=3)))
    whole, everything = arange(*shape, dtype=torch.int16), Box.whole(shape)

    def draw_box():
        offset = tuple(data.draw(st.integers(0, n - 1)) for n in shape)
        return Box(offset, tuple(data.draw(st.integers(1, n - o)) for n, o in zip(shape, offset)))

    if data.draw(st.booleans()):
        start = data.draw(st.integers(0, whole.numel()))
        own = list(linear_boxes(shape, start, data.draw(st.integers(start, whole.numel()))))
    else:
        own = carve([draw_box()], draw_box())[data.draw(st.integers(0, 1))]
    arrange = data.draw(st.sampled_from([torch.Tensor.contiguous, lambda part: part]))

    held = {"x": [(box, arrange(part_of(whole, everything, box))) for box in own]}

    def fetch(wanted):
        for _, box, into in wanted:
            assert not any(box.intersect(held) for held in own)
            into.copy_(part_of(whole, everything, box))

    writes = [
        Write("x", LocalTensorMeta(shape, "int16", own), box) for box in (everything, draw_box())
    ]
    found, ends = [b"", b""], []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            batches, "BATCH_BYTES", limit := data.draw(st.sampled_from([2, 10, 64, 1000]))
        )
        for batch in batches.WriteBatcher(writes, fetch, held, {}, torch.device("cpu")).batches():
            assert sum(len(run.data) for run in batch) <= limit
            for run in batch:
                found[run.write] += run.data
                ends += [(run.write, len(found[run.write]))] * run.last
    expected = [part_of(whole, everything, write.box).numpy().tobytes() for write in writes]
    assert (found, ends) == (expected, list(enumerate(map(len, expected))))


@pytest.mark.parametrize("as_view", [False, True])
def test_a_large_tensor_is_fetched_and_written_in_little_memory(lab, tmp_path, as_view):
    def run(me):
        from torch.distributed.tensor import DTensor

        half = torch.arange(me.rank << 24, me.rank + 1 << 24, dtype=torch.int32).view(-1, 1024)
        tensor = DTensor.from_local(half, init_device_mesh("cpu", (2,)), [Shard(0)])
        if as_view:
            me.space = spaces.Spaces()
            me.space.register("x", tensor)
            tensor = me.space.get_tensor("x")
        spaces.save({"warm": 0}, tmp_path)
        before = reset_peak_mib()
        spaces.save({"x": tensor}, tmp_path)
        return resident_mib("VmHWM") - before

    assert max(lab.group(2).run(run)) < 64
    spaces.load(state := {}, tmp_path)
    assert torch.equal(state["x"].view(-1), torch.arange(1 << 25, dtype=torch.int32))
