"""ls, locality and get, against a job of three ranks."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from spaces.cli.selection import parse_index
from tests.data import arange, same_bits

ODD = "odd [bold]\x1b[2J\nnamé[0]"
SPECIAL = torch.tensor([1.5, float("nan"), float("-inf")], dtype=torch.bfloat16)


def _publish(me):
    space, rank = me.space, me.rank
    space.register_shard("rows", (6, 4), (2 * rank, 0), (2, 4), arange(6, 4).chunk(3)[rank])
    space.register("everywhere", torch.tensor(7))
    if rank < 2:
        space.register_shard("holed", (2, 6), (0, 2 * rank), (2, 2), torch.ones(2, 2))
    if rank == 1:
        space.register(ODD, SPECIAL)
        space.register("empty", torch.zeros(0, 3))
        space.register("layer:0", torch.tensor([1 + 2j]))
        space.snapshot({"frozen": torch.ones(2)})
    space.register("disputed", torch.ones(3 if rank == 2 else 2))
    with space.update(5):
        pass
    return space.address


@pytest.fixture(scope="module")
def address(module_lab):
    return module_lab.job(3).run(_publish)[0]


def test_ls_gives_shapes_dtypes_versions_holders_and_holes(spaces, address):
    found = spaces("ls", address, "--json").json()
    assert found["rows"] == {
        "shape": [6, 4],
        "dtype": "float32",
        "bytes": 96,
        "versions": [5],
        "frozen": False,
        "holders": [0, 1, 2],
        "holes": [],
        "conflicts": [],
    }
    assert (found["holed"]["holders"], found["holed"]["holes"]) == ([0, 1], ["[0:2, 4:6]"])
    assert found["frozen"]["frozen"] and found["frozen"]["versions"] < [5]
    assert found["disputed"]["conflicts"] == [{"rank": 2, "shape": [3], "dtype": "float32"}]
    assert (found["empty"]["shape"], found["empty"]["holes"]) == ([0, 3], [])
    assert found[ODD]["dtype"] == "bfloat16"


def test_ls_prints_one_whole_line_a_name_however_narrow_the_screen(spaces, address):
    lines = spaces("ls", address, COLUMNS="20").lines()
    assert len(lines) == 1 + 8 + 1
    assert "rows [6, 4] float32 96 bytes 5 0-2 -" in lines
    assert "holed [2, 6] float32 48 bytes 5 0-1 [0:2, 4:6]" in lines
    assert r"odd [bold]\x1b[2J\nnamé[0] [3] bfloat16 6 bytes 5 1 -" in lines


def test_the_address_may_be_left_out(spaces, address):
    assert list(spaces("ls", "e*", "--json").json()) == ["empty", "everywhere"]
    assert list(spaces("ls", address, "nothing*", "--json").json()) == []
    assert list(spaces("locality", "rows", "holed", "--json").json()) == ["rows", "holed"]
    assert spaces("get", "layer:0", "--json").json()["values"] == [[1.0, 2.0]]


def test_locality_gives_each_holders_share(spaces, address):
    assert spaces("locality", address, "rows[1:3]", "h*d", "everywhere", "--json").json() == {
        "rows[1:3]": {"0": 0.5, "1": 0.5},
        "holed": {"0": 1 / 3, "1": 1 / 3},
        "everywhere": {"0": 1.0, "1": 1.0, "2": 1.0},
    }


def test_the_map_shows_holders_holes_and_replicas(spaces, address):
    assert spaces("locality", address, "holed", "everywhere").lines() == [
        "holed float32 [2, 6]",
        "0:1 000000111111......",
        "1:2 000000111111......",
        "dim 0 down, dim 1 across",
        "0 rank 0: 33.33%",
        "1 rank 1: 33.33%",
        ". nobody: 33.33%",
        "",
        "everywhere int64 []",
        "***",
        *(f"{rank} rank {rank}: 100%" for rank in range(3)),
        "* all of these ranks",
    ]
    assert "\x1b[30;46m0" in spaces("locality", address, "rows", FORCE_COLOR="1", TERM="xterm").out


def test_the_map_shows_a_hole_of_one_element(spaces, lab, no_spaces):
    space = lab.space(1)[0]
    space.register_linear("big", (1, 1000, 1000), 0, 999_999, torch.zeros(999_999))
    lines = spaces("locality", "big").lines()
    assert lines[-4].endswith("00.") and lines[-3] == "dim 1 down, dim 2 across"


@pytest.mark.parametrize("command", ["ls", "locality"])
def test_looking_does_not_import_torch(address, command):
    arguments = ["-X", "importtime", "-m", "spaces", command, address, "rows", "--json"]
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert list(json.loads(done.stdout)) == ["rows"]
    assert "grpc" in imported and "torch" not in imported


def test_a_dead_rank_is_named_and_leaves_a_hole(spaces, lab, no_spaces):
    job = lab.job(3)
    job.run(_publish)
    job[0].kill()
    outcome = spaces("ls", "rows", "--json")
    assert outcome.json()["rows"]["holes"] == ["[0:2, 0:4]"]
    assert "Rank 0" in outcome.err
    assert spaces("get", "rows[2:, 0]", "--json").json()["values"] == [8, 12, 16, 20]
    assert "Rank 0" in spaces("get", "rows").failure()


def test_get_prints_a_range(spaces, address):
    assert spaces("get", address, "rows[1:4, 2:]").lines() == [
        "rows[1:4, 2:] float32 [3, 2], version 5",
        "[[ 6. 7.]",
        "[10. 11.]",
        "[14. 15.]]",
    ]
    assert spaces("get", address, "everywhere", "--json").json()["values"] == 7
    assert spaces("get", address, ODD, "--json").json()["values"] == [1.5, "nan", "-inf"]
    assert spaces("get", address, ODD + "[0]", "--json").json()["values"] == 1.5


@pytest.mark.parametrize(
    ("suffix", "load"),
    [
        (".safetensors", lambda path: load_file(path)["rows"]),
        (".npy", lambda path: torch.from_numpy(np.load(path))),
        (".pt", torch.load),
    ],
)
def test_get_writes_a_file(spaces, address, tmp_path, suffix, load):
    path = tmp_path / f"part{suffix}"
    assert spaces("get", address, "rows[::2, -1]", "-o", path, "--json").json()["shape"] == [3]
    assert same_bits(load(path), arange(6, 4)[::2, -1])
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("wanted", "file", "cause"),
    [
        ("rows[6]", "a.pt", "Index 6 is outside dimension 0"),
        ("rows[0, 0, 0]", "a.pt", "Too many indices"),
        ("rows[::-1]", "a.pt", "a step above zero"),
        ("rows[0:x]", "a.pt", "'0:x' is not an integer"),
        ("rows[1.5]", "a.pt", "'1.5' is not an integer"),
        ("rows[]", "a.pt", "'' is not an integer"),
        ("rows[0:4,", "a.pt", "does not end with ']'"),
        ("row[0]", "a.pt", "Similar: 'rows'"),
        ("holed", "a.pt", "no holder for [0:2, 4:6]"),
        ("disputed", "a.pt", "rank 2 registered"),
        (ODD, "a.npy", "cannot hold torch.bfloat16"),
        ("rows", "a.txt", "End it in .safetensors"),
        ("rows", "missing/a.pt", "No such file or directory"),
    ],
)
def test_a_failed_get_is_one_line_and_leaves_nothing(
    spaces, address, tmp_path, wanted, file, cause
):
    assert cause in spaces("get", address, wanted, "-o", tmp_path / file).failure()
    assert not list(tmp_path.iterdir())


_BOUND = st.sampled_from(["", "None"]) | st.integers(-99, 99).map(" {} ".format)
_ITEM = (
    st.sampled_from(["...", "None"])
    | st.integers().map(str)
    | st.lists(_BOUND, min_size=2, max_size=3).map(":".join)
)


@given(st.lists(_ITEM, min_size=1, max_size=4).map(",".join))
def test_an_index_means_what_it_does_in_python(items):
    assert parse_index(f"[{items}]") == parse_index(f"[{items},]") == eval(f"np.s_[{items},]")
