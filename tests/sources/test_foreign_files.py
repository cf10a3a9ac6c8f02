"""Safetensors files, indexes and files of `torch.save` that are damaged or made to do harm."""

import io
import json
import os
import pickle
import random
import zipfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load as library_load

import spaces
from spaces import CheckpointError, LimitError
from tests.caps import capped
from tests.data import arange, same_bits
from tests.sources.mutations import ARCHIVE, INDEX, PARSERS, TENSORS, loads, with_pickle

SINGLE, BIN = "model.safetensors", "pytorch_model.bin"


def header(text, data=b""):
    text = text if isinstance(text, bytes) else json.dumps(text).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(shape, name="x", dtype="U8", nbytes=0):
    return header({name: {"dtype": dtype, "shape": shape, "data_offsets": [0, nbytes]}})


def of_state(state):
    torch.save(state, stream := io.BytesIO())
    return stream.getvalue()


def doubling(kind):
    node = kind([("x", 1)])
    for _ in range(60):
        node = {"a": node, "b": node} if kind is dict else [node, node]
    return with_pickle(pickle.dumps({"x": node}, 2))


def cyclic():
    state = {}
    state["x"] = state
    return of_state(state)


def compressed():
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data.pkl", bytes(1 << 20))
    return stream.getvalue()


def with_shape(shape):
    """The tensor of ARCHIVE that has the shape (4, 6), with another one."""
    pickled = PARSERS["pickle"][0]
    new = b"(" + b"".join(pickle.dumps(n, 2)[2:-1] for n in shape) + b"t"
    return with_pickle(pickled.replace(b"K\x04K\x06\x86", new, 1))


def long_directory():
    size = 40 << 20
    end = b"PK\x05\x06" + bytes(8) + size.to_bytes(4, "little") + bytes(6)
    return b"PK\x03\x04", size + 4, end


def cases():
    """A file's name, its bytes, and what the refusal says. A number stands for so many zeros."""
    index = {"weight_map": {str(at): str(at) for at in range(70_000)}}
    deep = b"\x80\x02}K\x01" + b")" + b"\x85" * 200_000 + b"s."
    return [
        (SINGLE, entry([2] * 100_000), LimitError, "100,000 dimensions"),
        (SINGLE, entry([0, 10**30]), LimitError, "too large"),
        (SINGLE, entry([0, 2**62, 2**62]), LimitError, "too large"),
        (SINGLE, entry([-1]), CheckpointError, "negative"),
        (SINGLE, entry([True], nbytes=1) + b"x", CheckpointError, "not understood"),
        (SINGLE, entry([3], dtype="F4", nbytes=1) + b"x", CheckpointError, "inside a byte"),
        (SINGLE, entry([0], dtype="x" * 10**6), CheckpointError, "not understood"),
        (SINGLE, entry([0], name="x" * 5000), LimitError, "limit is 4096"),
        (SINGLE, entry([0], name="\ud800"), CheckpointError, "not valid Unicode"),
        (SINGLE, header(b"[" * 100_000), LimitError, "nested"),
        (SINGLE, header(b'{"x":[' + b"0," * 10**7 + b"0]}"), LimitError, "values"),
        (SINGLE, ((8 << 30).to_bytes(8, "little"), 9 << 30), LimitError, "100,000,000"),
        (INDEX, (8 << 30,), LimitError, "8,589,934,592 bytes"),
        (INDEX, b'{"weight_map":' + b"[" * 100_000, LimitError, "nested"),
        (INDEX, json.dumps(index).encode(), LimitError, "70,000 files"),
        (BIN, cyclic(), CheckpointError, "nested"),
        (BIN, with_pickle(deep), CheckpointError, "nested"),
        (BIN, doubling(dict), CheckpointError, "more time or memory"),
        (BIN, doubling(list), CheckpointError, "more time or memory"),
        (BIN, with_pickle(b"\x80\x02}r\xff\xff\xff\x7f."), CheckpointError, "memo"),
        (BIN, with_shape([1] * 100), LimitError, "100 dimensions"),
        (BIN, with_shape([0, 10**30]), LimitError, "too large"),
        (BIN, with_shape([4, 7]), CheckpointError, "larger than its storage"),
        (BIN, of_state({"x": torch.ones(1).expand(1 << 40)}), LimitError, "expanded"),
        (BIN, of_state({"x" * 5000: 1}), LimitError, "limit is 4096"),
        (BIN, compressed(), CheckpointError, "compressed"),
        (BIN, long_directory(), LimitError, "directory"),
        (
            BIN,
            (PARSERS["old format"][0][:15], b"\x80\x02B\0\0\0\x7f", 8 << 30),
            LimitError,
            "pickle",
        ),
        (BIN, (ARCHIVE[:100], 8 << 30), CheckpointError, "truncated"),
    ]


def refusal(folder):
    try:
        spaces.load({}, folder)
    except spaces.SpacesError as error:
        return type(error), str(error)


def test_each_limit_gives_a_quick_and_short_refusal(tmp_path):
    listed = cases()
    folders = [tmp_path / str(at) for at in range(len(listed))]
    for folder, (name, parts, _, _) in zip(folders, listed):
        folder.mkdir()
        with open(folder / name, "wb") as file:
            for part in parts if isinstance(parts, tuple) else [parts]:
                if isinstance(part, int):
                    file.truncate(file.seek(part, os.SEEK_CUR))
                else:
                    file.write(part)
    refusals = capped(lambda: list(map(refusal, folders)), memory=512 << 20, seconds=10)
    for (_, _, kind, cause), (found, message) in zip(listed, refusals):
        assert issubclass(found, kind) and cause in message and len(message) < 1000, message


def test_many_large_headers_are_refused_together(tmp_path):
    for at in range(4):
        with open(tmp_path / f"{at}.safetensors", "wb") as file:
            file.write((90 << 20).to_bytes(8, "little"))
            file.truncate(91 << 20)
    assert "bytes of headers" in capped(refusal, tmp_path)[1]


@pytest.mark.parametrize("field", ["index", "config"])
def test_a_name_in_a_file_chooses_no_path_outside_the_folder(tmp_path, field):
    (outside := tmp_path / "outside.safetensors").write_bytes(TENSORS)
    (folder := tmp_path / "folder" / "inner").mkdir(parents=True)
    for name in (
        str(outside),
        "../outside.safetensors",
        "inner/../../outside.safetensors",
        "",
        "\0",
    ):
        if field == "index":
            (folder.parent / INDEX).write_text(json.dumps({"weight_map": {"w": name}}))
        else:
            (folder.parent / "config.json").write_text(json.dumps({"transformers_weights": name}))
        assert "not a path inside its folder" in refusal(folder.parent)[1]


def test_the_links_of_the_hubs_cache_are_followed(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (folder := tmp_path / "snapshots" / "main").mkdir(parents=True)
    (blobs / "1").write_bytes(TENSORS)
    (blobs / "2").write_text(json.dumps({"weight_map": {"w": "shard.safetensors"}}))
    (folder / "shard.safetensors").symlink_to("../../blobs/1")
    (folder / INDEX).symlink_to("../../blobs/2")
    spaces.load(state := {}, folder)
    assert torch.equal(state["w"], arange(2, 3))


@pytest.mark.parametrize("name", [SINGLE, INDEX, BIN])
def test_a_pipe_or_a_device_is_refused(tmp_path, name):
    for folder, make in (
        ("pipe", os.mkfifo),
        ("device", lambda path: path.symlink_to("/dev/zero")),
    ):
        (tmp_path / folder).mkdir()
        make(tmp_path / folder / name)
    assert all(capped(lambda: [refusal(tmp_path / folder) for folder in ("pipe", "device")]))


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, other = rng.randrange(len(data)), rng.randrange(len(data))
        new = [bytes([rng.randrange(256)]), bytes([data[at] ^ 1]), data[other : other + 8], b"9"]
        data[at : at + rng.choice([1, 1, 1, 0, 3])] = rng.choice(new)
    return bytes(data)


def load_mutations(folder):
    rng = random.Random(0)
    for parser, (valid, _) in PARSERS.items():
        assert loads(parser, valid, folder), parser
        assert sum(loads(parser, mutated(valid, rng), folder) for _ in range(100)) < 100


def test_mutated_files_load_or_raise_a_typed_error(tmp_path):
    capped(load_mutations, tmp_path, memory=512 << 20, seconds=30)


_sizes = st.integers(-1, 4) | st.sampled_from([2**62, 2**64, 1.0, None, "2"])
_entries = st.fixed_dictionaries(
    {
        "dtype": st.sampled_from(["U8", "U8", "F16", "F7", 3]),
        "shape": st.lists(st.integers(0, 2), max_size=2) | st.lists(_sizes, max_size=3),
        "data_offsets": st.sampled_from([[0, 0], [0, 2], [2, 4], [0, 4]]) | st.lists(_sizes),
    }
)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.dictionaries(st.sampled_from("abc"), _entries, max_size=2), st.sampled_from([0, 2, 4]))
def test_a_header_means_what_it_means_to_the_library(tmp_path_factory, entries, nbytes):
    data = header(entries, bytes(range(nbytes)))
    (file := tmp_path_factory.getbasetemp() / "header.safetensors").write_bytes(data)
    try:
        spaces.load(found := {}, file)
    except spaces.SpacesError:
        # The library takes an empty tensor with sizes that are past this library's limit.
        if "4611686018427387904" not in str(entries):
            with pytest.raises(Exception, match="deserializ"):
                library_load(data)
    else:
        wanted = library_load(data)
        assert found.keys() == wanted.keys() and all(same_bits(found[k], wanted[k]) for k in found)
