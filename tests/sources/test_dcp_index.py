"""DCP checkpoints that others have made: with extras of their own, or built to do harm."""

import collections
import copy
import gc
import io
import os
import pickle
import random
import struct
import sys
import types
import zlib

import msgpack
import pytest
import torch
import torch.distributed.checkpoint as dcp
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex

import spaces
from spaces.sources.catalog import CheckpointCatalog
from spaces.sources.dcp.metadata import decode
from spaces_core.geometry.boxes import Box
from spaces_core.manifest import TensorInfo
from tests.caps import cap, capped
from tests.checkpoint.stock import metadata
from tests.cli.conftest import Shell
from tests.data import arange
from tests.sources.pickles.test_unpickler import Call, seeded

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

STATE = {"x": arange(4, 2), "step": 7, "items": [{"y": arange(2)}, {3: None}]}
HUGE = 1 << 40


def framed(pickled, trailer):
    data = pickled + trailer + struct.pack("<Q", len(trailer))
    return data + struct.pack("<I", zlib.crc32(data)) + b"tspaces\n"


class Crafted:
    """A saved checkpoint whose index can be changed, and written with a checksum that fits."""

    def __init__(self, path, ours, has_table=False):
        spaces.save(STATE, path) if ours else dcp.save(STATE, checkpoint_id=path)
        self.path, self.file, self.trailer = path, path / ".metadata", None
        data, self.metadata = self.file.read_bytes(), metadata(path)
        if ours:
            (length,) = struct.unpack("<Q", data[-20:-12])
            self.trailer = msgpack.unpackb(data[-20 - length : -20])
            if not has_table:
                del self.trailer["table"]

    @property
    def x(self):
        return self.metadata.state_dict_metadata["x"]

    def place(self, key):
        return next(at for index, at in self.metadata.storage_data.items() if index.fqn == key)

    def write(self, pickled=None, packed=None):
        data = pickled or pickle.dumps(self.metadata)
        if self.trailer is not None:
            data = framed(data, packed or msgpack.packb(self.trailer))
        self.file.write_bytes(data)

    def set_path(self, key, path):
        (self.trailer["paths"] if self.trailer else self.metadata.planner_data)[key] = path

    def set_chunks(self, shape, boxes):
        """All the chunks lie in the record of `x`."""
        self.x.size, self.x.chunks = shape, [ChunkStorageMetadata(*box) for box in boxes]
        place = self.place("x")
        for offset, _ in boxes:
            if MetadataIndex("x", offset) not in self.metadata.storage_data:
                self.metadata.storage_data[MetadataIndex("x", offset)] = place
                if self.trailer:
                    self.trailer["checks"].append(self.trailer["checks"][0])


@pytest.fixture(params=[True, False], ids=["ours", "stock"])
def crafted(request, tmp_path):
    return Crafted(tmp_path / "saved", request.param)


def test_the_extras_of_other_writers_are_passed_over(tmp_path, monkeypatch):
    """megatron-core 0.16 adds `all_local_plans`, and earlier releases use a subclass."""
    crafted, made = Crafted(tmp_path / "saved", False), tmp_path / "made"
    planner = dcp.DefaultSavePlanner()
    planner.set_up_planner(STATE)
    writer = types.ModuleType("other_writer")
    writer.Metadata = type("Metadata", (dcp.Metadata,), {"__module__": writer.__name__})
    index = writer.Metadata(**vars(crafted.metadata))
    index.state_dict_metadata = collections.OrderedDict(index.state_dict_metadata)
    index.all_local_plans = [planner.create_local_plan()]
    index.mcore_data = {"x": {"orig_shape": (4, 2)}, "more": {Call(os.mkdir, str(made))}}
    for planner_data in (None, {"x": writer.Metadata}, [1]):
        index.planner_data = planner_data
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, writer.__name__, writer)
            crafted.write(pickle.dumps(index))
        spaces.load(state := {}, crafted.path)
        assert torch.equal(state["x"], STATE["x"]) and state["step"] == 7
        assert torch.equal(state["items.0.y"], STATE["items"][0]["y"]) and not made.exists()


def refuse_all(original):
    outside, data = original.path.parent / "outside", original.place("x").relative_path
    os.link(original.path / data, outside)
    comb = [((0, n), (8, 1)) for n in range(0, 4000, 2)]
    changes = [
        ("not inside its folder", lambda c: setattr(c.place("x"), "relative_path", "../outside")),
        ("not inside its folder", lambda c: setattr(c.place("x"), "relative_path", str(outside))),
        ("out of range", lambda c: setattr(c.place("x"), "offset", -1)),
        ("needs|do not fit", lambda c: setattr(c.place("step"), "length", HUGE)),
        ("limit is 64", lambda c: setattr(c.x, "size", (1,) * 100_000)),
        ("too large", lambda c: setattr(c.x, "size", (0, 10**30))),
        ("too large", lambda c: setattr(c.x, "size", (0, 2**62, 2**62))),
        ("negative", lambda c: setattr(c.x, "size", (4, -2))),
        ("has a chunk at", lambda c: setattr(c.x, "size", (2, 4))),
        ("was not saved", lambda c: setattr(c.x, "size", (HUGE, 2))),
        ("in a record of", lambda c: c.set_chunks((HUGE, 2), [((0, 0), (HUGE, 2))])),
        ("more pieces", lambda c: c.set_chunks((8, 4000), comb)),
        ("dtype", lambda c: setattr(c.x.properties, "dtype", torch.save)),
        ("limit is 4,096", lambda c: c.metadata.state_dict_metadata.update({"k" * 5000: c.x})),
        ("items in lists", lambda c: c.set_path("step", ("step", HUGE))),
        ("different kind", lambda c: c.set_path("step", ("x", "step"))),
        ("limit is 100", lambda c: c.set_path("step", ("step",) * 5000)),
        ("is damaged", lambda c: setattr(c.metadata, "storage_data", None)),
    ]
    if original.trailer:
        changes += [
            ("not text", lambda c: c.trailer.update(models={"": {"config.json": 1}})),
            ("bad places", lambda c: c.trailer["paths"].pop("x")),
            ("is damaged", lambda c: c.trailer["checks"].pop()),
            ("do not fit", lambda c: c.trailer["checks"][0].__setitem__(4, b"abc")),
        ]
    for cause, change in changes:
        change(changed := copy.deepcopy(original))
        changed.write()
        with pytest.raises(spaces.SpacesError, match=cause):
            spaces.load({}, original.path)
    doubling = b"})" + b"q\x00h\x00\x86" * 64 + b"Ns."
    for pickled, packed in ((b"Nr\xff\xff\xff\x7f.", None), (doubling, b"\xdc\xff\xff" * 50_000)):
        original.write(pickled, packed)
        with pytest.raises(spaces.CheckpointError):
            spaces.load({}, original.path)
    os.truncate(original.file, 8 << 30)
    with pytest.raises(spaces.LimitError, match="8,589,934,592 bytes"):
        spaces.load({}, original.path)
    original.write()
    for file in (original.path / data, original.file):
        for replace in (os.mkfifo, lambda path: path.symlink_to("/dev/zero")):
            file.unlink()
            replace(file)
            with pytest.raises(spaces.CheckpointError, match="Not a regular file"):
                spaces.load({}, original.path)


def test_a_bad_index_is_refused_quickly(crafted):
    capped(refuse_all, crafted, seconds=10)


def refuse_bad_tables(original):
    def x(table):
        return table["layouts"][table["keys"]["x"]]

    def set_record(field, value):
        return lambda table: table["records"][0].__setitem__(field, value)

    changes = [
        ("not inside its folder", lambda table: table["files"].update({"../outside": 1})),
        ("not numbers", lambda table: table["files"].update(more="1")),
        ("needs", lambda table: table["files"].update(dict.fromkeys(table["files"], HUGE))),
        ("out of range", set_record(1, -1)),
        ("out of range", set_record(1, HUGE)),
        ("wrong type", set_record(0, 5)),
        ("too few", lambda table: table["records"].pop()),
        ("too few", lambda table: x(table)[2].append([[4, 0], [0, 2]])),
        ("dtype", lambda table: x(table).__setitem__(0, "save")),
        ("in a record of", lambda table: x(table).__setitem__(0, "float64")),
        ("negative", lambda table: x(table).__setitem__(1, [4, -2])),
        ("was not saved", lambda table: x(table).__setitem__(1, [HUGE, 2])),
        ("its files have", lambda table: x(table).__setitem__(2, [[[0, 0], [HUGE, 2]]])),
    ]
    for cause, change in changes:
        changed = copy.deepcopy(original)
        change(changed.trailer["table"])
        changed.write()
        with pytest.raises(spaces.SpacesError, match=cause):
            spaces.load({}, original.path)


def test_a_bad_table_is_refused_quickly(tmp_path):
    capped(refuse_bad_tables, Crafted(tmp_path, True, has_table=True), seconds=10)


def test_the_table_lists_what_the_pickle_does(group, tmp_path):
    def save(me):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Shard, ones

        mesh = init_device_mesh("cpu", (4,))
        sharded = {
            f"s{rows}": ones(rows, 3, device_mesh=mesh, placements=[Shard(0)])
            for rows in (2, 1 << 19)
        }
        spaces.save(
            STATE | sharded | {"tied": sharded["s524288"], "none": torch.ones(0)},
            tmp_path,
            policy="in_place",
        )

    group(4).run(save)
    data = (tmp_path / ".metadata").read_bytes()
    (length,) = struct.unpack("<Q", data[-20:-12])
    trailer = msgpack.unpackb(data[-20 - length : -20])
    del trailer["table"]
    from_table = decode("It", data)
    from_pickle = decode("It", framed(data[: -20 - length], msgpack.packb(trailer)))
    assert from_table._replace(places=dict(from_table.places)) == from_pickle
    assert len(from_table.entries["tied"][1]) == 4


def refuse_large_records(crafted):
    zeros = io.BytesIO()
    with zstandard.ZstdCompressor(level=1).stream_writer(zeros, closefd=False) as stream:
        for _ in range(1024):
            stream.write(bytes(1 << 20))
    (crafted.path / "zeros").write_bytes(zeros.getvalue())
    with (crafted.path / "sparse").open("wb") as file:
        file.truncate(8 << 30)
    for key in ("x", "step"):
        for fields in (("zeros", 0, zeros.tell(), ["stream.zstd/1"]), ("sparse", 0, 8 << 30)):
            changed = copy.deepcopy(crafted)
            changed.place(key).__init__(*fields)
            changed.write()
            with pytest.raises(spaces.LimitError, match=f"'{key}'"):
                spaces.load({}, crafted.path)


def test_a_record_that_is_or_becomes_too_large_is_refused(tmp_path):
    capped(refuse_large_records, Crafted(tmp_path, False), seconds=10)


def test_verify_names_holes(lab, crafted):
    shell = Shell(lab.process())
    shell("verify", crafted.path).lines()
    shell.process.run(cap)
    # In the second layout, the chunks have as many elements as the tensor, since they overlap.
    for shape, starts, hole in (
        ((HUGE, 2), [0], f"[4:{HUGE}, 0:2]"),
        ((8, 2), [0, 1], "[5:8, 0:2]"),
    ):
        crafted.set_chunks(shape, [((start, 0), (4, 2)) for start in starts])
        crafted.write()
        assert f"'x' {hole} was not saved" in " ".join(shell("verify", crafted.path).lines(1))
    with pytest.raises(spaces.IncompleteTensorError):
        spaces.load({"x": torch.zeros(8, 2)}, crafted.path)


def test_restore_passes_over_a_damaged_index_but_not_one_that_is_too_large(tmp_path):
    checkpoints = spaces.Checkpoints(tmp_path)
    for step in (1, 2):
        checkpoints.save({"step": step}, step)
    os.truncate(tmp_path / "step-2" / ".metadata", 8 << 30)
    with pytest.raises(spaces.CheckpointError, match="the limit is"):
        checkpoints.restore({})
    (tmp_path / "step-2" / ".metadata").write_bytes(b"Nr\xff\xff\xff\x7f.")
    (tmp_path / f"step-{10**40}").mkdir()
    with pytest.warns(UserWarning, match="Step 2 is passed over"):
        assert checkpoints.restore({}) == 1


def test_a_save_never_commits_an_index_that_no_load_would_read(tmp_path, monkeypatch):
    spaces.save({"step": 1}, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("spaces.sources.dcp.metadata.MAX_BYTES", 1000)
        with pytest.raises(spaces.CheckpointError, match="majority"):
            spaces.save(STATE, tmp_path)
    spaces.load(state := {}, tmp_path)
    assert state == {"step": 1}


_spans = st.tuples(st.integers(0, 4), st.integers(0, 5)).map(lambda s: (s[0], min(s[1], 5 - s[0])))


@seeded
@given(st.lists(st.tuples(_spans, _spans, _spans), max_size=8))
def test_the_holes_are_exactly_what_no_chunk_has(spans):
    chunks, catalog = [Box(*zip(*one)) for one in spans], CheckpointCatalog("here")
    catalog.add(TensorInfo("x", (5, 5, 5), "uint8"), chunks)
    counts = torch.zeros(2, 5, 5, 5)
    for count, boxes in zip(counts, (chunks, catalog.holes("x"))):
        for box in boxes:
            count[tuple(slice(a, a + n) for a, n in zip(*box))] += 1
    assert torch.equal(counts[1], (counts[0] == 0).float())


def load_mutants(crafted):
    generator, loaded = random.Random(0), 0
    parts = [pickle.dumps(crafted.metadata), msgpack.packb(crafted.trailer)]
    for _ in range(250):
        changed = [bytearray(part) for part in parts]
        part = generator.choice(changed) if crafted.trailer else changed[0]
        if "table" in (crafted.trailer or ()):
            part = changed[1]
        at = generator.randrange(len(part))
        part[at] = generator.choice([part[at] + 1, part[at] - 1, generator.choice(part)]) % 256
        crafted.write(*changed)
        try:
            spaces.load({}, crafted.path)
            loaded += 1
        except spaces.SpacesError:
            pass
    return loaded


def test_a_changed_index_loads_or_raises_a_typed_error(crafted):
    assert 10 < capped(load_mutants, crafted, seconds=20) < 240


def test_a_changed_table_loads_or_raises_a_typed_error(tmp_path):
    assert 0 < capped(load_mutants, Crafted(tmp_path, True, has_table=True), seconds=20) < 240


@pytest.mark.parametrize("was_collecting", [False, True])
def test_reading_an_index_leaves_the_collector_as_it_was(tmp_path, was_collecting):
    spaces.save({"w": torch.ones(1)}, tmp_path)
    data = (tmp_path / ".metadata").read_bytes()
    (gc.enable if was_collecting else gc.disable)()
    try:
        assert list(decode("It", data).entries) == ["w"] and gc.isenabled() is was_collecting
        with pytest.raises(spaces.CheckpointError):
            decode("It", data[:50])
        assert gc.isenabled() is was_collecting
    finally:
        gc.enable()
