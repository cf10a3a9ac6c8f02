"""`verify`: it passes exactly when the target holds what a pull gives, and it moves no weights."""

import math
import os
import pickle
import zlib
from itertools import product

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, zeros

import spaces
from spaces.adapters.shards import BoxShard
from spaces.pulling.checksums import checksums_of
from spaces_core.faults import inject
from spaces_core.geometry.boxes import Box
from spaces_protos import spaces_pb2 as pb
from tests.events import eventually
from tests.ports import RawClient
from tests.ranks import inject_for_good
from tests.sync.jobs import KINDS, metrics, pull, readers, step, train, trainer

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def differing(reader, target, *args, **options):
    with pytest.raises(spaces.WeightsDifferError) as caught:
        reader.verify(target, *args, **options)
    error = pickle.loads(pickle.dumps(caught.value))
    assert str(error).startswith(f"{error.name!r} differs from version {error.version}")
    assert error.name == error.names[0]
    return error.names


def moved(reader):
    return sum(sum(ranks.values()) for ranks in reader.stats().values())


def publish_layouts(me, kind, device):
    whole, rank = (torch.arange(48.0).view(6, 8) / 7).to(device), me.rank
    state = {
        "rows": BoxShard((6, 8), Box((3 * rank, 0), (3, 8)), whole[3 * rank :][:3].clone()),
        "columns": BoxShard((6, 8), Box((0, 4 * rank), (6, 4)), whole[:, 4 * rank :][:, :4]),
        "transposed": whole.T.contiguous().T,
        "half": whole.bfloat16(),
    }
    (me.space.register_state_dict if kind == "live" else me.space.snapshot)(state)
    return me.space.address, me.space.token


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
def test_one_changed_element_is_found_in_any_layout_and_after_any_cast(lab, kind, device):
    reader = lab.keep(spaces.connect(*lab.job(2).run(publish_layouts, kind, device)[0]))
    cuts = [lambda v: v, lambda v: v[1:5, ::3].T, lambda v: spaces.cat([v[4:], v[:1]])]
    dtypes = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.float8_e4m3fn]
    target, mapping = {}, {}
    for name, cut, dtype, is_dense in product(reader.names(), cuts, dtypes, (True, False)):
        view, key = cut(reader.get_tensor(name)), str(len(target))
        rows, columns = view.shape
        gapped = torch.empty(columns, rows + 1, dtype=dtype, device=device).T[1:]
        target[key], mapping[key] = gapped.contiguous() if is_dense else gapped, view
    report = reader.pull(target, mapping=mapping, cast=True)
    assert reader.verify(target, mapping, cast=True) == report.version
    changed = list(target)[::3]
    for index, key in enumerate(changed):
        target[key][-(index % 3), -(index % 2)].copy_(torch.tensor(-1.0))
    assert differing(reader, target, mapping, cast=True) == changed


@pytest.mark.parametrize("kind", KINDS)
def test_a_large_target_costs_a_few_bytes_and_is_left_alone(lab, kind):
    job = trainer(lab, kind, mib=20, version=4)
    reader, target = lab.keep(spaces.connect(job.address, "t")), {"w": torch.full([job.size], 4.0)}
    wide = {"w": target["w"].double()}
    assert reader.verify(target) == reader.verify(wide, cast=True) == 4
    target["w"][job.size // 2] = 5
    writes = target["w"]._version
    assert differing(reader, target) == ["w"]
    assert (target["w"][job.size // 2], target["w"]._version) == (5, writes)
    assert 0 < moved(reader) < 100
    assert metrics(job)["bytes_served"] < 100


def test_a_file_that_is_mapped_as_the_target_is_not_written(space, tmp_path):
    path, size = tmp_path / "mapped", 8 << 20
    target = {"w": torch.from_file(str(path), shared=True, size=size, dtype=torch.uint8)}
    os.utime(path, (0, 0))
    space.snapshot({"w": torch.zeros(size, dtype=torch.uint8)})
    space.verify(target)
    assert path.stat().st_mtime == 0


def test_it_compares_with_the_version_that_is_asked_for(lab):
    job = trainer(lab, "snapshot", ranks=2, keep=2)
    reader, target = lab.keep(spaces.connect(job.address, "t")), {"w": torch.zeros(job.size)}
    job.run(step)
    assert reader.verify(target, version=0) == 0
    assert differing(reader, target) == differing(reader, target, version=1) == ["w"]
    with reader.pin(version=0) as pinned:
        assert pinned.verify(target) == 0
    job.run(step)
    with pytest.raises(spaces.VersionGoneError):
        reader.verify(target, version=0)
    with pytest.raises(spaces.VersionConflictError, match="did not reach version 9"):
        reader.verify(target, version=9, timeout=0.3)


def test_modules_ties_values_functions_and_odd_bits(lab, space, tmp_path):
    def tied():
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        model[1].weight = model[0].weight
        return model

    source, model = tied(), tied()
    space.register_module(source, "model.")
    nans = torch.tensor([0x7FC12345, -1] * 20, dtype=torch.int32).view(torch.float32)
    lazy = torch.randn(4, dtype=torch.complex64).conj()
    odd = {"nans": nans, "conj": lazy, "neg": lazy.imag, "none": torch.empty(0), "lr": math.nan}
    space.register_state_dict(odd | {"scalar": torch.tensor(True), "step": 3}, "odd.")
    assert space.verify(source, prefix="model.") == 0
    reader = lab.keep(spaces.connect(space.address))
    assert differing(reader, model, prefix="model.") == list(model.state_dict())
    reader.pull(model, "model.")
    reader.verify(model, prefix="model.")

    state = {}
    reader.pull(state, "odd.")
    state["nans"], state["doubled"] = torch.empty(80).bfloat16()[::2], torch.empty(3)
    mapping = {"doubled": spaces.apply(torch.mul, reader.get_tensor("model.0.bias"), 2)}
    reader.pull(state, "odd.", mapping, cast=True)
    reader.verify(state, mapping, "odd.", cast=True)
    state["step"], state["doubled"][1] = 4, 0
    assert differing(reader, state, mapping, "odd.", cast=True) == ["doubled", "step"]
    assert state["doubled"][1] == 0

    spaces.save(source, tmp_path / "saved")
    with spaces.open_checkpoint(tmp_path / "saved") as saved, saved.pin() as pinned:
        pinned.verify(model)
        model[1].bias.data[0] += 1
        assert differing(pinned, model) == differing(pinned, model) == ["1.bias"]


def test_a_dict_that_a_pull_would_fill_differs_while_it_is_empty(space):
    space.register_state_dict({"w": torch.zeros(2), "ema": {"w": torch.ones(2)}}, "a.")
    target = {"w": torch.zeros(2), "ema": {}, "none": {}}
    assert differing(space, target, prefix="a.") == ["ema.w"]
    space.pull(target, "a.")
    assert space.verify(target, prefix="a.") == 0


def test_tensors_and_arrays_inside_a_plain_value_are_compared_exactly(tmp_path):
    def state(scale=1.0, at=0):
        return {"a": (torch.tensor(scale), 1), "b": np.arange(2000) == 1000 + at}

    torch.distributed.checkpoint.save(state(), checkpoint_id=tmp_path, no_dist=True)
    with spaces.open_checkpoint(tmp_path) as saved, saved.pin() as pinned:
        pinned.verify(state())
        assert sorted(differing(pinned, state(1.00001, 1))) == ["a", "b"]


def test_an_adapter_that_the_source_lacks_does_not_pass_unchecked(space):
    peft = pytest.importorskip("peft")
    base = nn.Sequential(nn.Linear(3, 3))
    space.snapshot(base, version=1)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["0"]))
    space.pull(model)
    nn.init.ones_(base[0].lora_B["default"].weight)
    with pytest.raises(spaces.TensorNotFoundError, match="lora_.*map those entries to None"):
        space.verify(model)
    assert space.verify(model, {name: None for name in model.state_dict() if "lora" in name}) == 1


def test_each_rank_of_a_sharded_target_checks_its_own_part(lab, group):
    job = trainer(lab, "live", ranks=2)

    def check(me, address, size):
        target = {
            "w": zeros(size, device_mesh=init_device_mesh("cpu", (2,)), placements=[Shard(0)])
        }
        with spaces.connect(address, "t") as reader:
            if me.rank == 0:
                return reader.verify(target)
            target["w"].to_local()[-1] = 1
            return differing(reader, target)

    assert group(2).run(check, job.address, job.size) == [0, ["w"]]


def test_a_trainer_that_keeps_stepping_is_compared_at_one_version_and_goes_on(lab):
    job = trainer(lab, "live", mib=4, ranks=2)
    reader, target = lab.keep(spaces.connect(job.address, "t")), {"w": torch.empty(job.size)}
    job.run(train, 0)
    for _ in range(3):
        with reader.pin() as pinned:
            target["w"].fill_(pinned.version)
            assert pinned.verify(target) == pinned.version
        assert eventually(lambda: metrics(job)["version"] > pinned.version)
        assert differing(reader, target) == ["w"]


def test_a_reader_that_stops_or_is_interrupted_does_not_hang_the_trainer(lab):
    job = trainer(lab, "live")

    def interrupt(attempt):
        raise KeyboardInterrupt

    reader = lab.keep(spaces.connect(job.address, "t"))
    with inject("read.attempt", interrupt), pytest.raises(KeyboardInterrupt):
        reader.verify({"w": torch.zeros(job.size)})
    assert metrics(job)["pins"] == 0

    (stuck,) = readers(lab, job)
    stuck.run(pull)
    stuck.run(lambda me: setattr(me.reader._client.engine, "_pin_seconds", 0.5))
    stuck.run(inject_for_good, "read.attempt", lambda _: __import__("time").sleep(600))
    stuck.start(lambda me: me.reader.verify(me.target))
    assert eventually(lambda: metrics(job)["pins"])
    job.run(step)
    assert stuck.busy()


def test_a_plain_client_gets_crcs_of_a_bounded_amount(space):
    values = torch.arange(6, dtype=torch.uint8)
    space.register_state_dict({"a": values, "huge": values[:1].expand(1 << 40)})
    client = RawClient(space.address, space.token)
    ids = {p.name: p.id for p in client.call("ListPieces", pb.ListPiecesRequest()).pieces}

    def ask(name, length):
        region = pb.Region(piece=ids[name], start=[1], step=[1], length=[length])
        data, _ = client.call("Read", pb.ReadRequest(regions=[region], checksums=True))
        return data.data

    assert ask("a", 4) == zlib.crc32(bytes([1, 2, 3, 4])).to_bytes(4, "little")
    with pytest.raises(Exception, match="bytes to check"):
        ask("huge", 1 << 39)
    client.close()


def test_a_target_that_cannot_be_compared_is_refused(space):
    space.register("w", torch.zeros(2))
    for target, mapping, error in [
        ({}, None, spaces.SettingError),
        ({"w": torch.zeros(2)}, {"w": None}, spaces.SettingError),
        ({"w": torch.zeros(3)}, None, spaces.LayoutError),
        ({"w": torch.zeros(2).half()}, None, spaces.DtypeError),
        ({"v": torch.zeros(2)}, None, spaces.TensorNotFoundError),
    ]:
        with pytest.raises(error):
            space.verify(target, mapping, timeout=0.2)


@pytest.mark.parametrize("device", DEVICES)
def test_local_checksums_are_those_of_the_row_major_bytes(device):
    large = torch.arange(3_000_000, dtype=torch.int32, device=device).view(1000, -1)
    tensors = [
        large,
        large.T,
        large[3, 5],
        large[:0],
        large[:7, :3].to(torch.uint8)[:, 1],
        large[9],
    ]
    expected = [zlib.crc32(tensor.cpu().numpy().tobytes()) for tensor in tensors]
    assert checksums_of(tensors) == expected
