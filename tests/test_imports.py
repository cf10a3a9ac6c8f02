"""A first call imports only what it needs, since imports are most of its time."""

import json
import os
import subprocess
import sys
import typing
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import spaces
from tests.checkpoint.test_ranges import flip
from tests.data import arange

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

FIXTURES = Path(__file__).parent / "checkpoint"
LIST_MODULES = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"


def run(code, *arguments, status=0):
    """What a new process prints, and the modules that it has imported by its end."""
    command = [sys.executable, "-c", f"{LIST_MODULES}\n{code}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert done.returncode == status, done.stderr
    return done.stdout, set(done.stderr.splitlines()[-1].split())


def command(*arguments, status=0):
    return run("from spaces.cli import main; main()", *arguments, status=status)


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


WRITERS = {
    "ours": spaces.save,
    "stock": lambda state, path: dcp.save(state, checkpoint_id=path),
    "model.pt": torch.save,
    "old.pt": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "model.safetensors": lambda state, path: save_file({"w": state["w"]}, path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_ls_and_verify_import_no_torch_and_run_no_code(tmp_path, name):
    path, trap = tmp_path / name, tmp_path / "trap"
    small = torch.ones(3, dtype=torch.float8_e4m3fn)
    WRITERS[name]({"w": arange(40, 30), "small": small, "trap": Trap(trap)}, path)
    listed, for_ls = command("ls", path, "--json")
    verdict, for_verify = command("verify", path, "--json")
    assert json.loads(listed)["w"]["shape"] == [40, 30]
    assert json.loads(verdict)[str(path)]["ok"] and not trap.exists()
    assert not {"torch"} & (for_ls | for_verify)


def test_verify_reads_every_released_format_and_finds_damage_without_torch(tmp_path):
    spaces.save({"w": arange(400, 300)}, tmp_path)
    flip(tmp_path, 5000)
    released = sorted(index.parent for index in FIXTURES.glob("format-*/**/.metadata"))
    verdicts, imported = command("verify", *released, tmp_path, "--json", status=1)
    *intact, damaged = json.loads(verdicts).values()
    assert len(intact) >= 2 and all(one["ok"] and one["checksums"] for one in intact)
    assert "checksum of 'w'" in damaged["summary"] and "torch" not in imported


def test_verify_asks_torch_about_a_stock_record_that_is_not_row_major(tmp_path):
    dcp.save({"w": arange(40, 30).T}, checkpoint_id=tmp_path)
    assert "is intact" in command("verify", tmp_path)[0]
    flip(tmp_path, 2500)
    assert "is not intact" in command("verify", tmp_path, status=1)[0]


def within(modules, *packages):
    return {name for name in modules if f"{name}.".startswith(tuple(f"{p}." for p in packages))}


SLOW = "grpc", "google.protobuf", "torch.distributed.checkpoint", "torch._dynamo"
READERS = {
    "ours": "spaces.sources.dcp.metadata",
    "model.pt": "spaces.sources.torch_save",
    "model.safetensors": "spaces.sources.safetensors",
}


@pytest.mark.parametrize("name", READERS)
def test_a_load_imports_only_what_its_files_need(tmp_path, name):
    WRITERS[name]({"w": arange(40, 30)}, tmp_path / name)
    code = "import spaces, torch; spaces.load({'w': torch.empty(40, 30)}, sys.argv[1], cast=True)"
    _, imported = run(code, tmp_path / name)
    others = {READERS["ours"], READERS["model.pt"]} - {READERS[name]}
    assert READERS[name] in imported and not within(imported, *SLOW, "numpy.random", *others)


SAVES_ALONE = """
import spaces, torch
state = {"model": torch.nn.Linear(2, 2), "epoch": 1}
spaces.save(state, sys.argv[1] + "/one")
spaces.save_async(state["model"], sys.argv[1] + "/two", format="safetensors").result()
with spaces.Checkpoints(sys.argv[1] + "/run") as checkpoints:
    checkpoints.save(state, 1)
    assert checkpoints.restore(state) == 1
"""


def test_a_process_that_saves_and_resumes_alone_imports_no_grpc(tmp_path):
    assert not within(run(SAVES_ALONE, tmp_path)[1], *SLOW)


@pytest.mark.parametrize(
    "function", [spaces.save, spaces.save_async, spaces.load, spaces.Checkpoints.__init__]
)
def test_the_types_that_a_call_on_files_does_not_import_can_still_be_evaluated(function):
    hints = typing.get_type_hints(function).values()
    assert any(spaces.Reader in typing.get_args(hint) for hint in hints)
