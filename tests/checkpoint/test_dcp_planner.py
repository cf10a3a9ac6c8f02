import io
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.checkpoint._extension import (
    ExtensionRegistry,
    StreamTransformExtension,
    ZStandard,
)

import spaces
from spaces import RemoteTensorPlanner, Spaces
from tests.checkpoint.stock import data_bytes, stock_fill, stock_load, writers
from tests.data import arange, same_bits

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Detected an exist")


@pytest.fixture
def job(ranks):
    ranks.run(lambda me: setattr(me, "space", Spaces(timeout=30)))
    yield ranks
    ranks.run(lambda me: me.space.close())


def split(me, name, lengths):
    """Register `arange` with so many elements on each rank."""
    start, length = sum(lengths[: me.rank]), lengths[me.rank]
    whole = arange(sum(lengths))
    me.space.register_shard(name, whole.shape, start, length, whole[start : start + length])
    return me.space.get_tensor(name)


def with_planner(state, path, policy="majority", **options):
    dcp.save(state, checkpoint_id=path, planner=RemoteTensorPlanner(policy), **options)


def with_save(state, path, policy="majority"):
    spaces.save(state, path, policy=policy)


def with_save_async(state, path, policy="majority"):
    spaces.save_async(state, path, policy=policy).result()


def failure(save, *args, **options):
    """What a save raises, out of DCP's wrapper."""
    with pytest.raises((dcp.CheckpointException, spaces.SpacesError)) as caught:
        save(*args, **options)
    if isinstance(caught.value, dcp.CheckpointException):
        return next(iter(caught.value.failures.values()))[0]
    return caught.value


every_way = pytest.mark.parametrize("save", [with_planner, with_save, with_save_async])
both_policies = pytest.mark.parametrize("policy", ["majority", "in_place"])


@every_way
def test_each_tensor_is_written_once_by_its_largest_holder(job, tmp_path, save):
    layouts = {
        "most": (1, 1, 7, 1),
        "no_majority": (2, 2, 2, 3),
        "only": (0, 5, 0, 0),
        "tie_by_load": (0, 4, 4, 0),
        "tie_by_load_again": (0, 4, 4, 0),
        "tie_of_all": (1, 1, 1, 1),
    }
    job.run(lambda me: save({k: split(me, k, v) for k, v in layouts.items()}, tmp_path))
    assert [writers(tmp_path)[key] for key in layouts] == [[2], [3], [1], [1], [2], [0]]
    for key, tensor in stock_load(tmp_path).items():
        assert torch.equal(tensor, arange(sum(layouts[key])))


@every_way
def test_in_place_fetches_nothing(job, tmp_path, save):
    def run(me):
        me.space.register("replica", arange(3))
        state = {"x": split(me, "x", (2, 0, 3, 1)), "replica": me.space.get_tensor("replica")}
        save(state, tmp_path, "in_place")
        return set(me.space.stats())

    assert set().union(*job.run(run)) == {"local"}
    assert writers(tmp_path) == {"x": [0, 2, 3], "replica": [1]}
    assert torch.equal(stock_load(tmp_path)["x"], arange(6))


@every_way
@both_policies
def test_awkward_geometry_is_exact(job, tmp_path, save, policy):
    def run(me):
        space, rank = me.space, me.rank
        for name, lengths in {"a": (2, 2, 2, 0), "b": (3, 2, 2, 0), "c": (0, 1, 0, 0)}.items():
            split(me, name, lengths)
        start, width = (0, 2, 5, 9)[rank], rank + 2
        columns = arange(2, 14)[:, start : start + width]
        space.register_shard("columns", (2, 14), (0, start), (2, width), columns)
        space.register("scalar", torch.tensor(7.0))
        space.register("empty", torch.empty(0, 3))
        if rank == 1:
            space.register("lone", arange(3))
        space.register_shard("overlap", 5, rank, 2, arange(5)[rank : rank + 2])
        padded = torch.cat([arange(6), torch.full((2,), -1.0)])[2 * rank : 2 * rank + 2]
        length = 2 * (rank < 3)
        space.register_linear("flat", (2, 3), 2 * rank * (rank < 3), length, padded[:length])
        state = {name: space.get_tensor(name) for name in expected if name != "derived"}
        state["derived"] = spaces.cat([state["columns"].T[1::3], state["flat"].T])
        save(state, tmp_path, policy)

    expected = {
        "a": arange(6),
        "b": arange(7),
        "c": arange(1),
        "columns": arange(2, 14),
        "scalar": torch.tensor(7.0),
        "empty": torch.empty(0, 3),
        "lone": arange(3),
        "overlap": arange(5),
        "flat": arange(2, 3),
        "derived": torch.cat([arange(2, 14).T[1::3], arange(2, 3).T]),
    }
    job.run(run)
    loaded = {}
    spaces.load(loaded, tmp_path)
    for found in (stock_load(tmp_path), loaded):
        assert found.keys() == expected.keys()
        assert [key for key in expected if not same_bits(found[key], expected[key])] == []


@every_way
def test_aliases_all_load_and_a_half_takes_half_the_bytes(space, tmp_path, save):
    buffer = arange(1 << 18)
    tensors = {"one": buffer, "two": buffer, "low": buffer[: 1 << 17], "high": buffer[1 << 17 :]}
    for name, tensor in tensors.items():
        space.register(name, tensor)
    save({name: space.get_tensor(name) for name in tensors}, tmp_path / "all")
    assert all(torch.equal(t, tensors[key]) for key, t in stock_load(tmp_path / "all").items())
    for half in (space.get_tensor("high"), tensors["high"]):
        save({"high": half}, tmp_path / "half")
        assert 0 < data_bytes(tmp_path / "half") - buffer.nbytes / 2 < 4096


@every_way
@both_policies
def test_a_view_of_a_published_value_is_saved_as_the_value(job, tmp_path, save, policy):
    def run(me):
        me.space.register_state_dict({"step": 3} | ({"betas": (0.5, "x")} if me.rank == 2 else {}))
        save({name: me.space.get_tensor(name) for name in ("step", "betas")}, tmp_path, policy)

    job.run(run)
    assert stock_load(tmp_path) == {"step": 3, "betas": (0.5, "x")}


@every_way
def test_stale_views_fail_the_save(space, tmp_path, save):
    space.register("x", arange(4))
    old = space.get_tensor("x")
    space.unregister("x")
    space.register("x", arange(6))
    assert isinstance(failure(save, {"x": old}, tmp_path), spaces.LayoutError)
    view = space.get_tensor("x")
    save({"x": view}, tmp_path)
    assert torch.equal(stock_load(tmp_path)["x"], arange(6))
    with Spaces(timeout=0.2) as brief:
        brief.register("x", freed := arange(6))
        view = brief.get_tensor("x")
        freed.untyped_storage().resize_(0)
        assert isinstance(failure(save, {"x": view}, tmp_path), spaces.SpacesError)


class Counter:
    def __init__(self, count):
        self.count = count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


PLAIN_LOAD = """
import io, sys, torch, torch.distributed.checkpoint as dcp
state = {
    "nested": {"view": torch.empty(8)}, "list": [torch.empty(3), {"in": torch.empty(8)}, None],
    "plain": torch.empty(2), "sharded": torch.empty(7, 2), "numbers": [], "blob": io.BytesIO(),
    "counter": {"count": 0},
}
dcp.load(state, checkpoint_id=sys.argv[1] + "/planner")
first = repr({**state, "blob": state["blob"].getvalue()})
for key in ("plain", "sharded"):
    state[key].zero_()
state.update(nested={"view": torch.zeros(8)}, numbers=[], counter={"count": 0})
dcp.load(state, checkpoint_id=sys.argv[1] + "/save")
assert first == repr({**state, "blob": state["blob"].getvalue()})
assert not [name for name in sys.modules if name.startswith("spaces")]
print(first)
"""


@pytest.mark.slow
def test_a_mixed_state_loads_in_a_process_that_never_imports_this_package(job, tmp_path):
    def run(me):
        view = split(me, "x", (2, 2, 2, 2))
        spec = ChunkShardingSpec(0, [f"rank:{rank}/cpu" for rank in range(4)])
        sharded = sharded_tensor.empty(spec, 7, 2)
        sharded.local_tensor().copy_(arange(7, 2).chunk(4)[me.rank])
        state = {
            "nested": {"view": view},
            "list": [view[1:4], {"in": view}, 5],
            "plain": arange(2),
            "sharded": sharded,
            "numbers": [1, 2],
            "blob": io.BytesIO(b"raw"),
            "counter": Counter(3),
        }
        with_planner(state, tmp_path / "planner")
        with_save(state, tmp_path / "save")

    job.run(run)
    command = [sys.executable, "-c", PLAIN_LOAD, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.strip() == repr(
        {
            "nested": {"view": arange(8)},
            "list": [arange(8)[1:4], {"in": arange(8)}, 5],
            "plain": arange(2),
            "sharded": arange(7, 2),
            "numbers": [1, 2],
            "blob": b"raw",
            "counter": {"count": 3},
        }
    )


@both_policies
def test_no_dist_saves_everything_from_one_rank_or_from_outside(job, lab, tmp_path, policy):
    job.run(lambda me: split(me, "x", (1, 2, 3, 4)) and None)

    def alone(me):
        with_planner({"x": me.space.get_tensor("x")}, tmp_path / "rank", policy, no_dist=True)
        return me.space.address, me.space.token

    reader = lab.keep(spaces.connect(*job[2].run(alone)))
    with_planner({"x": reader.get_tensor("x")}, tmp_path / "outside", policy, no_dist=True)
    for path in tmp_path.iterdir():
        assert torch.equal(stock_load(path)["x"], arange(10))


def hole(me):
    if me.rank != 2:
        me.space.register_shard("x", 4, me.rank, 1, torch.ones(1))
    return {"x": me.space.get_tensor("x")}


def registered(shape_of, dtype_of=lambda rank: torch.float32):
    def state(me):
        me.space.register("x", torch.ones(shape_of(me.rank), dtype=dtype_of(me.rank)))
        return {"x": me.space.get_tensor("x")}

    return state


def hidden_disagreement(me):
    """Only rank 0 saves the name, and it holds all of it."""
    me.space.register("x", torch.ones(4 + (me.rank == 3)))
    return {"x": me.space.get_tensor("x")} if me.rank == 0 else {}


BAD_STATES = {
    "hole": (hole, spaces.IncompleteTensorError, "[2:3]"),
    "shape": (registered(lambda rank: 4 + (rank == 3)), spaces.LayoutError, "[5]"),
    "dtype": (
        registered(lambda rank: 4, lambda rank: torch.int8 if rank else torch.uint8),
        TypeError,
        "uint8",
    ),
    "plain shape": (lambda me: {"x": torch.ones(1 + me.rank)}, spaces.LayoutError, "[2]"),
    "value": (lambda me: {"x": 0.1 * (me.rank + 1)}, spaces.LayoutError, "0.2"),
    "slices": (lambda me: {"x": split(me, "x", (1,) * 4)[me.rank]}, spaces.LayoutError, "rank 1"),
    "hidden": (hidden_disagreement, spaces.LayoutError, "[5]"),
}


@pytest.mark.parametrize(
    ("save", "case"),
    [
        (save, case)
        for save in (with_planner, with_save, with_save_async)
        for case in BAD_STATES
        # An asynchronous save reads only the saving ranks' own pieces.
        if (save, case) != (with_save_async, "hidden")
    ],
)
def test_holes_and_disagreements_fail_and_leave_the_old_checkpoint(job, tmp_path, save, case):
    make, kind, detail = BAD_STATES[case]

    def run(me):
        save({"x": arange(2)}, tmp_path)
        return failure(save, make(me), tmp_path)

    for error in job.run(run):
        assert isinstance(error, kind), error
        assert "'x'" in str(error) and detail in str(error)
    assert torch.equal(stock_load(tmp_path)["x"], arange(2))


def test_a_one_process_save_of_a_sharded_tensor_is_a_hole(job, tmp_path):
    def run(me):
        spec = ChunkShardingSpec(0, [f"rank:{rank}/cpu" for rank in range(4)])
        state = {"x": sharded_tensor.ones(spec, 4, 2)}
        return failure(with_planner, state, tmp_path / str(me.rank), no_dist=True)

    assert all(isinstance(error, spaces.IncompleteTensorError) for error in job.run(run))


def test_a_planner_on_only_some_ranks_fails(job, tmp_path):
    def run(me):
        planner = RemoteTensorPlanner() if me.rank != 1 else None
        return failure(dcp.save, {"x": arange(2)}, checkpoint_id=tmp_path, planner=planner)

    assert all("Ranks [1] must pass" in str(error) for error in job.run(run))


@pytest.mark.parametrize("wrap", [lambda view: view, lambda view: [view]])
def test_a_forgotten_planner_fails(space, tmp_path, wrap):
    space.register("x", arange(4))
    error = failure(dcp.save, {"x": wrap(space.get_tensor("x"))}, checkpoint_id=tmp_path)
    assert "RemoteTensorPlanner" in str(error)
    assert not (tmp_path / ".metadata").exists()


def test_a_forgotten_planner_fails_before_writer_threads_can_swallow_it(space, tmp_path):
    space.register("x", arange(4))
    writer = dcp.FileSystemWriter(tmp_path, thread_count=2)
    error = failure(dcp.save, {"x": space.get_tensor("x")}, storage_writer=writer)
    assert "RemoteTensorPlanner" in str(error)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("own_writer", [False, True])
@pytest.mark.parametrize("wrap", [lambda view: view, lambda view: [view]])
def test_stock_async_save_refuses_views(space, tmp_path, wrap, own_writer):
    space.register("x", arange(4))
    writer = dcp.FileSystemWriter(tmp_path) if own_writer else None
    with pytest.raises(spaces.SpacesError, match="async_save"):
        dcp.async_save(
            {"x": wrap(space.get_tensor("x"))},
            checkpoint_id=tmp_path,
            storage_writer=writer,
            planner=RemoteTensorPlanner(),
        ).result()


class Inverted(StreamTransformExtension):
    """A user's own extension."""

    TABLE = bytes(range(255, -1, -1))

    @staticmethod
    def registry_name():
        return "stream.inverted"

    @staticmethod
    def from_descriptor(version):
        return Inverted()

    def get_descriptor(self):
        return "stream.inverted/1"

    def transform_to(self, output):
        class Writer(io.RawIOBase):
            def write(self, data):
                return output.write(bytes(data).translate(Inverted.TABLE))

        return Writer()

    def transform_from(self, input):
        return io.BytesIO(input.read().translate(self.TABLE))


@both_policies
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("extension", [None, ZStandard, Inverted])
def test_stock_writer_options_keep_working(job, tmp_path, threads, extension, policy):
    def run(me):
        state = {name: split(me, name, (9, 3, 4, 4)) for name in "abc"}
        state |= {"blob": io.BytesIO(b"raw"), "counter": Counter(3)}
        extensions = extension and [extension()]
        writer = dcp.FileSystemWriter(tmp_path, thread_count=threads, _extensions=extensions)
        dcp.save(state, storage_writer=writer, planner=RemoteTensorPlanner(policy))

    def check(load):
        state = {name: torch.empty(20) for name in "abc"} | {"blob": None, "counter": Counter(0)}
        load(state)
        assert all(torch.equal(state[name], arange(20)) for name in "abc")
        assert (state["blob"].getvalue(), state["counter"].count) == (b"raw", 3)

    job.run(run)
    registry = ExtensionRegistry()
    registry.register(Inverted)
    check(lambda state: stock_fill(state, tmp_path, _extension_registry=registry))
    if extension is Inverted:
        with pytest.raises(spaces.SpacesError, match="stream.inverted"):
            spaces.load({}, tmp_path)
    else:
        check(lambda state: spaces.load(state, tmp_path))


def test_a_failed_fetch_is_not_swallowed_by_writer_threads(lab, tmp_path):
    space, (other,) = lab.space(2, timeout=5)
    other.run(lambda me: me.space.register("x", arange(4)))

    class DyingPeer(dcp.FileSystemWriter):
        def prepare_global_plan(self, plans):
            other.kill()
            return super().prepare_global_plan(plans)

    state = {"a": arange(100), "x": space.get_tensor("x")}
    writer = DyingPeer(tmp_path, thread_count=2)
    error = failure(dcp.save, state, storage_writer=writer, planner=RemoteTensorPlanner())
    assert isinstance(error, spaces.PeerUnavailableError)
    assert not (tmp_path / ".metadata").exists()


@pytest.mark.parametrize("save", [with_planner, with_save])
def test_ranks_at_different_versions_never_make_a_checkpoint(ranks, tmp_path, save):
    def run(me):
        with Spaces(timeout=1) as me.space:
            state = {"x": split(me, "x", (1, 1, 1, 1))}
            if me.rank == 1:
                with me.space.update():
                    pass
            error = failure(save, state, tmp_path, "in_place")
            dist.barrier()
            return error

    assert all(isinstance(error, spaces.VersionConflictError) for error in ranks.run(run))
    assert not (tmp_path / ".metadata").exists()


def test_an_unknown_policy_is_refused():
    with pytest.raises(ValueError, match="majority, in_place"):
        RemoteTensorPlanner("largest")
