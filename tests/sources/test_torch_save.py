"""Files of `torch.save`, compared with what `torch.load` and `from_pretrained` make of them."""

import argparse
import json
import os
import random
from collections import OrderedDict
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import spaces
from spaces import CheckpointError
from spaces.adapters.shards import BoxShard
from spaces.sources import ranges
from spaces.sources.pickles.archive_format import STORAGE_CLASSES
from spaces.sources.safetensors.header import DTYPES
from spaces_core.dtypes import ITEMSIZE
from spaces_core.geometry.boxes import Box
from tests.checkpoint.test_huggingface import build
from tests.checkpoint.test_safetensors import load_folder
from tests.data import arange, same_bits

both_formats = pytest.mark.parametrize("is_zip", [True, False])


def saved(state, file, is_zip=True, **options):
    torch.save(state, file, _use_new_zipfile_serialization=is_zip, **options)
    return file


def loaded(path, **options):
    spaces.load(state := {}, path, **options)
    return state


def assert_equal(found, wanted):
    if isinstance(wanted, torch.Tensor):
        assert same_bits(found.to_dense().resolve_conj(), wanted.detach().to_dense().resolve_conj())
    elif isinstance(wanted, dict):
        assert list(found) == list(wanted)
        assert_equal(list(found.values()), list(wanted.values()))
    elif isinstance(wanted, (list, tuple)):
        assert (type(found), len(found)) == (type(wanted), len(wanted))
        for pair in zip(found, wanted):
            assert_equal(*pair)
    else:
        assert type(found) is type(wanted) and np.array_equal(found, wanted)


def varied_state():
    base, marked = arange(6, 8), arange(2)
    marked.note = "a tensor with an attribute"
    views = {"whole": base, "again": base, "rows": base[2:4], "columns": base[:, 1::3]}
    views |= {"T": base.T, "one": base[3, 4], "expanded": base[1].expand(3, 8), "none": base[:0]}
    return {
        "views": OrderedDict(views),
        "parameter": torch.nn.Parameter(arange(3)),
        "marked": marked,
        "numbered": {0: {"step": torch.tensor(2.0)}, 7: {}},
        "list": [arange(2), {"lr": 0.1, "betas": (0.9, 0.99)}, None],
        "plain": {"text": "größe", "bytes": b"\0\xff", "big": 2**70, "ids": [1, 2], "no": []},
        "tuple": (1, base[1]),
        "odd keys": {(1, 2): 3},
        "numpy": np.random.RandomState(0).get_state(),
        "python": random.Random(0).getstate(),
        "args": argparse.Namespace(size=torch.Size([2]), dtype=torch.bfloat16),
        "conjugate": torch.ones(2, dtype=torch.complex64).mul(1j).conj(),
    }


@both_formats
@pytest.mark.parametrize("protocol", [2, 4])
def test_a_state_comes_back_as_it_was_saved(tmp_path, is_zip, protocol):
    file = saved(state := varied_state(), tmp_path / "state.pt", is_zip, pickle_protocol=protocol)
    assert_equal(loaded(file), state)
    with spaces.open_checkpoint(file) as opened:
        assert opened.get_tensor("list.1.betas").local_copy() == (0.9, 0.99)
        assert torch.equal(
            opened.get_tensor("views.T")[1::2, 3].local_copy(), arange(6, 8)[3, 1::2]
        )


def test_every_dtype_and_a_list_at_the_top(tmp_path):
    noise = torch.randint(2, (3, 16), dtype=torch.uint8)
    tensors = {name: noise.clone().view(getattr(torch, name)) for name in DTYPES}
    assert_equal(loaded(saved((tensors, 5), tmp_path / "x.pt")), {0: tensors, 1: 5})


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.data())
def test_any_box_of_any_view_is_exact(tmp_path_factory, data):
    shape = data.draw(st.lists(st.integers(1, 5), max_size=4))
    base = arange(*(2 * n + 1 for n in shape)) if shape else torch.tensor(3.0)
    for dim, length in enumerate(shape):
        start, step = data.draw(st.integers(0, 1)), data.draw(st.integers(0, 2))
        base = base[(*[slice(None)] * dim, slice(start, None, step or 99))]
        base = (
            base.narrow(dim, 0, length)
            if step
            else base.expand(*[length if at == dim else -1 for at in range(len(shape))])
        )
    whole = base.permute(data.draw(st.permutations(range(len(shape)))))
    starts = tuple(data.draw(st.integers(0, n - 1)) for n in whole.shape)
    lengths = tuple(data.draw(st.integers(1, n - at)) for n, at in zip(whole.shape, starts))
    file = saved({"x": whole}, tmp_path_factory.mktemp("view") / "x.pt", data.draw(st.booleans()))
    shard = BoxShard(tuple(whole.shape), Box(starts, lengths), torch.zeros(lengths).double())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranges, "SLAB_BYTES", data.draw(st.sampled_from([40, 400, 1 << 20])))
        spaces.load({"x": shard}, file, cast=True)
    assert torch.equal(shard.tensor, whole[tuple(slice(a, a + n) for a, n in zip(starts, lengths))])


@both_formats
def test_a_shard_reads_only_its_rows(tmp_path, is_zip):
    file = saved({"other": arange(2048, 1024), "x": arange(2048, 1024)}, tmp_path / "x.pt", is_zip)
    shard = BoxShard((2048, 1024), Box((512, 0), (256, 1024)), torch.zeros(256, 1024))
    assert spaces.load({"x": shard}, file).bytes_read < 1.01 * shard.tensor.nbytes
    assert torch.equal(shard.tensor, arange(2048, 1024)[512:768])


@pytest.mark.parametrize(("kind", "shards"), [("llama", 1), ("mixtral", 3)])
def test_a_folder_of_bin_files_loads_as_from_pretrained_loads_it(tmp_path, kind, shards):
    (model := build(kind)).save_pretrained(tmp_path)
    # The state dict has a tied head under both of its names.
    tensors = model.state_dict() if shards == 1 else load_folder(tmp_path)
    os.remove(tmp_path / "model.safetensors")
    save_file(
        {k: torch.zeros_like(t) for k, t in tensors.items()}, tmp_path / "model.ema.safetensors"
    )
    saved(argparse.Namespace(), tmp_path / "training_args.bin")
    files = {key: f"pytorch_model-{at % shards}.bin" for at, key in enumerate(tensors)}
    if shards == 1:
        saved(tensors, tmp_path / "pytorch_model.bin")
    else:
        for name in set(files.values()):
            saved({key: t for key, t in tensors.items() if files[key] == name}, tmp_path / name)
        index = {"metadata": {}, "weight_map": files}
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    report = spaces.load(fresh := build(kind, seed=1), tmp_path)
    assert (report.unused, report.missing) == ([], [])
    assert_equal(fresh.state_dict(), type(model).from_pretrained(tmp_path).state_dict())
    assert_equal(fresh.state_dict(), model.state_dict())


def test_a_folder_gives_its_files_in_the_order_of_the_libraries(tmp_path):
    names = ["own.safetensors", "model.safetensors", "pytorch_model.bin"]
    names += ["adapter_model.safetensors", "adapter_model.bin", "model.fp16.safetensors"]
    for at, name in enumerate(names):
        (saved if name.endswith(".bin") else save_file)({"x": torch.tensor(at)}, tmp_path / name)
    (tmp_path / "config.json").write_text(json.dumps({"transformers_weights": names[0]}))
    for at, name in enumerate(names):
        assert loaded(tmp_path) == {"x": at}
        os.remove(tmp_path / name)
        (tmp_path / "config.json").write_text("not JSON")
    saved({}, tmp_path / "optimizer.pt")
    with pytest.raises(CheckpointError, match="such as 'optimizer.pt', give its own path"):
        loaded(tmp_path)


@dataclass
class Settings:
    scale: torch.Tensor


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@both_formats
def test_only_the_value_that_would_run_code_is_refused(tmp_path, is_zip):
    state = {"w": arange(3), "settings": Settings(arange(2)), "bad": MakesFolder(tmp_path / "made")}
    file = saved(state, tmp_path / "x.pt", is_zip)
    spaces.load(target := {"w": torch.zeros(3), "settings": Settings(torch.zeros(1))}, file)
    assert torch.equal(target["w"], arange(3)) and torch.equal(target["settings"].scale, arange(2))
    with pytest.raises(CheckpointError, match="'bad'.*mkdir.*trust=True"):
        spaces.load({"bad": None}, file)
    assert not (tmp_path / "made").exists()
    spaces.load({"bad": None}, file, trust=True)
    assert (tmp_path / "made").exists()


@both_formats
def test_what_cannot_be_read_is_named(tmp_path, is_zip):
    for state in (torch.nn.Linear(2, 2), arange(3)):
        with pytest.raises(CheckpointError, match="not a dict.*state_dict"):
            loaded(saved(state, tmp_path / "x.pt", is_zip))
    with pytest.raises(CheckpointError, match="two of its entries have the key 'a.b'"):
        loaded(saved({"a.b": 1, "a": {"b": 2}}, tmp_path / "x.pt", is_zip))
    file = saved({"x": arange(500)}, tmp_path / "x.pt", is_zip)
    os.truncate(file, file.stat().st_size - 100)
    with pytest.raises(CheckpointError, match="is truncated"):
        loaded(file)


def test_a_changed_byte_is_found_by_its_checksum(tmp_path):
    data = bytearray(saved({"x": arange(500)}, file := tmp_path / "x.pt").read_bytes())
    data[data.index(arange(500).numpy().tobytes()) + 99] ^= 1
    file.write_bytes(data)
    with pytest.raises(CheckpointError, match="checksum of 'x'"):
        loaded(file)


@pytest.mark.gpu
def test_views_are_read_into_a_gpu(tmp_path):
    views = varied_state()["views"]
    target = {key: torch.zeros(view.shape, device="cuda") for key, view in views.items()}
    spaces.load(target, saved(views, tmp_path / "x.pt"))
    assert all(torch.equal(target[key].cpu(), view) for key, view in views.items())


def test_trainers_optimizer_file_resumes_an_optimizer_exactly(tmp_path):
    def start():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Linear(3, 2))
        groups = [{"params": [getattr(one, kind) for one in model]} for kind in ("weight", "bias")]
        optimizer = torch.optim.AdamW(groups, lr=0.1)
        return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda at: 0.5**at)

    def train(model, optimizer, scheduler):
        for _ in range(2):
            optimizer.zero_grad()
            model(arange(2, 4)).square().sum().backward()
            optimizer.step()
            scheduler.step()
        return model.state_dict()

    train(*(first := start()))
    resumed = start()
    for name, old, new in zip(("model", "optimizer", "scheduler"), first, resumed):
        report = spaces.load(new, saved(old.state_dict(), tmp_path / f"{name}.pt"))
        assert (report.unused, report.missing) == ([], [])
    assert_equal(loaded(tmp_path / "optimizer.pt"), first[1].state_dict())
    assert_equal(train(*resumed), train(*first))


def test_the_table_of_storage_classes_is_that_of_torch():
    known = torch.storage._dtype_to_storage_type_map().items()
    named = {str(dtype).removeprefix("torch."): kind for dtype, kind in known}
    assert {name: named[name] for name in named.keys() & ITEMSIZE} == STORAGE_CLASSES
