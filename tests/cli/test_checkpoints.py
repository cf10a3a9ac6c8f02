"""The commands that take a checkpoint in place of an address."""

import json
import os

import pytest
import torch
import torch.distributed.checkpoint as dcp

from spaces import save
from tests.checkpoint.test_huggingface import assert_same_folder, build
from tests.checkpoint.test_ranges import flip
from tests.checkpoint.test_safetensors import load_folder
from tests.data import arange
from tests.sources.pickles.values import Phase

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture
def folder(tmp_path):
    save({"w": arange(40, 30), "step": 7, "odd": Phase.DECAY}, tmp_path / "saved")
    return tmp_path / "saved"


def test_ls_and_get_look_inside(spaces, folder):
    listed = json.loads(spaces("ls", folder, "--json").out)
    assert listed["w"] == {
        "shape": [40, 30],
        "dtype": "float32",
        "bytes": 4800,
        "chunks": 1,
        "holes": [],
    }
    assert "1 of 3 names match 'w*'" in spaces("ls", folder, "w*").out
    for text, expected in (
        ("w[3, 1:9:3]", arange(40, 30)[3, 1:9:3]),
        ("w[-2:]", arange(40, 30)[-2:]),
    ):
        assert json.loads(spaces("get", folder, text, "--json").out)["values"] == expected.tolist()
    assert spaces("get", folder, "step").out == "7\n"
    assert "would run code" in spaces("get", folder, "odd").err
    assert "has no tensor 'ww'. Similar: 'w'" in spaces("get", folder, "ww").err
    assert "does not exist" in spaces("ls", folder / "nothing").err


def test_verify_reports_each_checkpoint(spaces, folder, tmp_path):
    save({"w": arange(3)}, plain := tmp_path / "plain", format="safetensors")
    dcp.save(
        {"w": arange(4000), "step": 1}, checkpoint_id=(stock := tmp_path / "stock"), no_dist=True
    )
    status, out, _ = spaces("verify", folder, plain, stock)
    assert (status, out.count("is intact"), out.count("has no checksums")) == (0, 2, 1)
    for damaged in (folder, stock):
        flip(damaged, 3000)
    status, out, _ = spaces("verify", folder, plain, stock, "--json")
    assert (status, [one["ok"] for one in json.loads(out).values()]) == (1, [False, True, False])


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_one_command_gives_what_from_pretrained_opens(spaces, tmp_path, kind):
    model = build(kind)
    save({"model": model, "other": arange(2), "step": 1}, tmp_path / "ours")
    dcp.save({"net": model.state_dict()}, checkpoint_id=tmp_path / "stock", no_dist=True)
    model.save_pretrained(tmp_path / "full")
    model.bfloat16().save_pretrained(tmp_path / "half")
    assert spaces("export", tmp_path / "ours", tmp_path / "a", "--dtype", "bfloat16").status == 0
    assert_same_folder(tmp_path / "a", tmp_path / "half")
    assert spaces("export", tmp_path / "full", tmp_path / "b", "--dtype", "bfloat16").status == 0
    assert_same_folder(tmp_path / "b", tmp_path / "half")

    stock = "export", tmp_path / "stock", tmp_path / "c", "--config", tmp_path / "half"
    assert "Check --prefix" in spaces(*stock).err and not os.path.exists(tmp_path / "c")
    assert spaces(*stock, "--prefix", "net.").status == 0
    found, wanted = load_folder(tmp_path / "c"), load_folder(tmp_path / "full")
    assert found.keys() == wanted.keys()
    assert all(torch.equal(found[key], wanted[key]) for key in wanted)
    assert json.loads((tmp_path / "c" / "config.json").read_text())["dtype"] == "float32"


def test_a_damaged_checkpoint_exports_nothing(spaces, folder, tmp_path):
    flip(folder, 3000)
    assert "is damaged" in spaces("export", folder, tmp_path / "out").err
    assert not (tmp_path / "out").exists()


def test_near_misses_are_named(spaces, tmp_path):
    save({"model": {"w": arange(2)}}, tmp_path / "run" / "step-3")
    spaces.process.run(lambda me: os.chdir(tmp_path))
    assert "holds step-3. Give one" in spaces("ls", "run").failure()
    assert "does not exist" in spaces("ls", "run/step-4").failure()
    assert "does not exist" in spaces("ls", "rum/step-3").failure()
    torch.save(arange(2), tmp_path / "old.pt")
    assert "read it with torch.load" in spaces("ls", "./old.pt").failure()
    assert (
        "its dot: 'model.'" in spaces("export", "run/step-3", "out", "--prefix", "model").failure()
    )
    assert spaces("verify", "run/step-3/.metadata").status == 0
    spaces.process.run(lambda me: os.chdir("/"))
