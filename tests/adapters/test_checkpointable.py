"""Objects that list their shards by DCP's protocol. Stock DCP is the oracle."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor._shards_wrapper import LocalShardsWrapper

import spaces
from tests.adapters.models import on_ranks
from tests.checkpoint.stock import stock_load

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
TABLE = torch.arange(24).view(4, 6).bfloat16()


class Columns:
    """Some columns of a table, kept as rows. It is no tensor, and gives new views at each call."""

    def __init__(self, table, columns):
        self.shape, self.columns, self.rows = table.shape, list(columns), table.T[list(columns)]

    def size(self):
        return self.shape

    def __create_chunk_list__(self):
        size = torch.Size([self.shape[0], 1])
        return [ChunkStorageMetadata(torch.Size([0, at]), size) for at in self.columns]

    def __create_write_items__(self, fqn, object):
        properties = TensorProperties.create_from_tensor(self.rows)
        return [
            WriteItem(
                MetadataIndex(fqn, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index):
        return self.rows[self.columns.index(index.offset[1])].unsqueeze(1)


def wrapped(table, columns):
    shards = [table[:, at : at + 1].clone() for at in columns]
    local = LocalShardsWrapper(shards, [(0, at) for at in columns])
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return DTensor.from_local(local, mesh, [Shard(1)], shape=table.shape, stride=table.stride())


def state_of(table):
    """The ranks take columns in turns, and on four ranks the last one has none."""
    rank, holders = dist.get_rank(), min(dist.get_world_size(), 3)
    columns = range(rank, 6, holders) if rank < holders else ()
    return {"wrapped": wrapped(table, columns), "list": [Columns(table, columns)]}


def assert_has_the_table(state):
    own = state["list"][0]
    assert torch.equal(own.rows, TABLE.T[own.columns])
    shards = state["wrapped"].to_local().local_shards()
    assert [shard.flatten().tolist() for shard in shards] == own.rows.tolist()


@pytest.mark.parametrize(("before", "after"), [(4, 2), (2, 4)])
def test_they_resume_on_another_world_size(group, tmp_path, before, after):
    def save(me):
        spaces.save(state := state_of(TABLE), tmp_path / "in_place", policy="in_place")
        dcp.save({"wrapped": state["wrapped"], "list": [TABLE]}, checkpoint_id=tmp_path / "stock")
        future = spaces.save_async(state, tmp_path / "async")
        state["list"][0].rows.zero_()
        future.result()

    def load(me):
        for name in ("in_place", "async", "stock"):
            spaces.load(state := state_of(TABLE * 0), tmp_path / name)
            assert_has_the_table(state)

    group(before).run(save)
    group(after).run(load)
    for name in ("in_place", "async"):
        saved = stock_load(tmp_path / name)
        assert torch.equal(saved["wrapped"], TABLE) and torch.equal(saved["list.0"], TABLE)


def test_they_are_published_snapshotted_and_pulled(group):
    def scenario(space):
        views = space.register_state_dict(state := state_of(TABLE * 0))
        space.register("alone", whole := Columns(TABLE * 0, range(6)))
        with space.update():
            for one in (state["list"][0], whole):
                one.rows = TABLE.T[one.columns]
        space.snapshot(state_of(TABLE), "frozen.")
        for view in (views["list"][0], space.get_tensor("alone")):
            assert torch.equal(view.local_copy(), TABLE)
        for fill in (space.pull, lambda target, prefix: spaces.load(target, space, prefix=prefix)):
            fill(target := state_of(TABLE * 0), prefix="frozen.")
            assert_has_the_table(target)
        dist.barrier()

    on_ranks(group(4), scenario)


def test_a_bare_wrapper_is_the_tensor_that_its_shards_make(tmp_path):
    def halves(table):
        return LocalShardsWrapper([half.clone() for half in table.chunk(2, 1)], [(0, 0), (0, 3)])

    spaces.save({"w": halves(TABLE)}, tmp_path)
    spaces.load(state := {"w": halves(TABLE * 0)}, tmp_path)
    assert torch.equal(torch.cat(state["w"].local_shards(), 1), TABLE)


def test_what_would_go_wrong_is_refused(tmp_path):
    class Copying(Columns):
        def __get_tensor_shard__(self, index):
            return super().__get_tensor_shard__(index).clone()

    class Broken(Columns):
        __get_tensor_shard__ = None

    spaces.save({"w": TABLE}, tmp_path)
    for leaf, message in [
        (Copying(TABLE, range(6)), "a new copy"),
        (Broken(TABLE, range(6)), "could not list its shards"),
        (LocalShardsWrapper([TABLE[2:]], [(2, 0)]), "DTensor.from_local"),
    ]:
        for call in (spaces.save, spaces.load):
            with pytest.raises(spaces.LayoutError, match=message):
                call({"w": leaf}, tmp_path)
    with pytest.raises(spaces.IncompleteTensorError):
        spaces.save({"w": Columns(TABLE, [0, 1])}, tmp_path)


@pytest.mark.gpu
def test_shards_on_a_gpu_are_saved_and_loaded(tmp_path):
    spaces.save_async({"w": Columns(TABLE.cuda(), range(6))}, tmp_path).result()
    spaces.load({"w": (own := Columns(TABLE.cuda() * 0, [4, 1]))}, tmp_path)
    assert torch.equal(own.rows.cpu(), TABLE.T[[4, 1]])
