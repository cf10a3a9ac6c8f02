"""The bytes on the disk, and what a load makes of damaged ones."""

import io
import pickle
import subprocess
import sys
import zipfile
import zlib

import pytest
import torch
import torch.distributed.checkpoint as dcp

import spaces
from spaces.sources.dcp import archive as dcp_archive
from spaces.sources.dcp import metadata as dcp_metadata
from spaces.sources.dcp.reader import DcpReader
from spaces.storage.locations import locate
from spaces_core.errors import CheckpointError
from spaces_core.geometry.boxes import Box
from tests.checkpoint.stock import metadata, stock_load
from tests.data import arange

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Detected an exist")

STATE = {"x": arange(2, 3), "step": 7}
SAVERS = {"ours": spaces.save, "stock": lambda state, path: dcp.save(state, checkpoint_id=path)}
by_either = pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)


def test_every_record_is_a_valid_zip_that_torch_loads(tmp_path):
    spaces.save(STATE | {"empty": torch.empty(0)}, tmp_path)
    for place in metadata(tmp_path).storage_data.values():
        record = (tmp_path / place.relative_path).read_bytes()[place.offset :][: place.length]
        assert zipfile.ZipFile(io.BytesIO(record)).testzip() is None
        assert repr(torch.load(io.BytesIO(record))) in map(repr, (*STATE.values(), torch.empty(0)))


def test_large_tensors_are_aligned_in_their_file(tmp_path):
    state = {f"x{at}": {"rows": arange(20_000 + at), "name": "n" * at} for at in range(5)}
    spaces.save(state, tmp_path)
    (data,) = (file.read_bytes() for file in tmp_path.glob("*.distcp"))
    for index, place in metadata(tmp_path).storage_data.items():
        record = data[place.offset :][: place.length]
        assert zipfile.ZipFile(io.BytesIO(record)).testzip() is None
        if index.fqn.endswith("rows"):
            rows = state[index.fqn[:2]]["rows"]
            assert torch.equal(torch.load(io.BytesIO(record)), rows)
            assert data.index(rows.numpy().tobytes(), place.offset) % 64 == 0


def test_a_record_may_be_larger_than_four_gibibytes(tmp_path):
    size = (1 << 32) + 5
    frame = dcp_archive.frame((size,), "uint8")
    with (tmp_path / "sparse").open("wb") as file:
        file.write(frame.head)
        file.seek(size - 1, io.SEEK_CUR)
        file.write(b"\x07" + frame.tail(0))
    tensor = torch.load(tmp_path / "sparse", mmap=True)
    assert (tensor.shape, tensor[-2:].tolist()) == ((size,), [0, 7])
    assert zipfile.ZipFile(tmp_path / "sparse").getinfo("archive/data/0").file_size == size


@by_either
def test_the_reader_lists_and_reads(tmp_path, save):
    save(STATE, tmp_path)
    checkpoint = DcpReader(locate(tmp_path))
    catalog = checkpoint.catalog()
    assert (catalog.names(), catalog.chunks) == (["x", "step"], {"x": [Box.whole((2, 3))]})
    assert (catalog.find("x"), checkpoint.read_values(["step"])) == (("x", (2, 3), "float32"), [7])
    assert torch.equal(checkpoint.read([catalog.whole("x")])[0], STATE["x"])


@pytest.mark.slow
def test_a_change_to_any_byte_is_found_and_the_file_is_named(tmp_path):
    spaces.save(STATE, tmp_path)
    for path in tmp_path.iterdir():
        with path.open("r+b", buffering=0) as file:
            for at, byte in enumerate(path.read_bytes()):
                file.seek(at)
                file.write(bytes([byte ^ 1 << at % 8]))
                with pytest.raises(CheckpointError, match=f"{path} is damaged"):
                    spaces.load({}, tmp_path)
                file.seek(at)
                file.write(bytes([byte]))


@by_either
def test_damaged_values_are_an_error_that_says_what_the_state_holds(tmp_path, save):
    save(STATE, tmp_path)
    (path,) = tmp_path.glob("*.distcp")
    path.write_bytes(path.read_bytes().replace(arange(6).numpy().tobytes(), b"\x01" * 24))
    assert not torch.equal(stock_load(tmp_path)["x"], STATE["x"])
    with pytest.raises(CheckpointError, match=f"{path} is damaged: .*'x'.* partly loaded"):
        spaces.load({"x": torch.zeros(2, 3)}, tmp_path)


@by_either
@pytest.mark.parametrize("pattern", ["*.distcp", ".metadata"])
def test_a_truncated_or_missing_file_is_named_before_anything_is_loaded(tmp_path, save, pattern):
    save(STATE, tmp_path)
    (path,) = tmp_path.glob(pattern)
    data, state = path.read_bytes(), {"x": torch.zeros(2, 3), "step": 0}
    for length in (len(data) - 1, len(data) // 2, 0, None):
        path.unlink() if length is None else path.write_bytes(data[:length])
        with pytest.raises(CheckpointError, match=str(path)):
            spaces.load(state, tmp_path)
    assert not state["x"].any() and state["step"] == 0


def test_a_hole_that_stock_dcp_saved_is_an_error(ranks, tmp_path):
    def save_one_shard(me):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Shard, ones

        tensor = ones(4, device_mesh=init_device_mesh("cpu", (4,)), placements=[Shard(0)])
        dcp.save({"x": tensor}, checkpoint_id=tmp_path / str(me.rank), no_dist=True)

    ranks.run(save_one_shard)
    with pytest.raises(spaces.IncompleteTensorError, match=r"'x' \[1:4\]"):
        spaces.load({"x": torch.zeros(4)}, tmp_path / "0")


def test_ours_and_stock_replace_each_other(tmp_path):
    for step, save in enumerate([SAVERS["stock"], SAVERS["ours"], SAVERS["stock"], SAVERS["ours"]]):
        save({"step": step}, tmp_path)
        spaces.load(state := {}, tmp_path)
        assert state == {"step": step}
    assert len(list(tmp_path.iterdir())) == 2


def test_a_later_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(dcp_metadata, "FORMAT", 3)
        spaces.save(STATE, tmp_path)
    with pytest.raises(CheckpointError, match="has format 3, and this release reads up to 2"):
        spaces.load({}, tmp_path)


def test_listing_a_checkpoint_builds_only_dcps_own_classes(tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(zlib.crc32))
    with pytest.raises(CheckpointError, match="'zlib.crc32', which is not DCP's"):
        DcpReader(locate(tmp_path))


def test_the_pickle_holds_what_stock_dcp_would_put_there(tmp_path):
    state = {f"t{n}": torch.ones(n + 1, dtype=torch.bfloat16) for n in range(300)}
    state |= {"\N{SNOWMAN}": [STATE, {"deep": torch.tensor(1)}]}
    for name, save in SAVERS.items():
        save(state, tmp_path / name)
    ours, stock = (metadata(tmp_path / name) for name in SAVERS)
    assert ours.state_dict_metadata == stock.state_dict_metadata
    assert (ours.planner_data, ours.version) == (stock.planner_data, stock.version)
    assert ours.storage_data.keys() == stock.storage_data.keys()


def test_a_save_and_a_load_do_not_import_dcp(tmp_path):
    script = (
        "import sys, torch, spaces; checkpoints = spaces.Checkpoints(sys.argv[1]);"
        "state = {'model': torch.nn.Linear(2, 2)}; checkpoints.save(state, 1);"
        "assert checkpoints.restore(state) == 1; assert 'sympy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, timeout=100)


def test_an_index_that_ends_anywhere_in_its_pickle_is_said_to_be_cut_short(tmp_path):
    spaces.save(STATE, tmp_path)
    data = (tmp_path / ".metadata").read_bytes()
    pickle.load(file := io.BytesIO(data))
    for length in range(file.tell()):
        with pytest.raises(CheckpointError, match="cut short"):
            dcp_metadata.decode("It", data[:length])
