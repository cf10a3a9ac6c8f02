"""`spaces memory`."""

import subprocess
import sys

import torch

from spaces import Checkpoints


def _save(me, root, memory, *steps):
    me.checkpoints = Checkpoints(root, memory=memory)
    for step in steps:
        me.checkpoints.save_async({"x": torch.ones(1 << 18)}, step, persist=False).result()


def test_it_lists_all_runs_and_frees_only_those_of_dead_jobs(spaces, lab, tmp_path):
    memory = tmp_path / "memory"
    memory.mkdir()
    assert spaces("memory", memory).lines() == [f"You have no checkpoints in {memory}."]
    for name, steps in ("dead", (4, 5)), ("also dead", (1,)), ("running", (7,)):
        process = lab.process()
        process.run(_save, tmp_path / name, memory, *steps)
        if name != "running":
            process.kill()
    header, *lines = spaces("memory", memory).lines()
    assert header == "root steps size last save job"
    assert sorted(lines) == [
        f"{tmp_path}/also dead 1 1.1 MB 0 min ago dead",
        f"{tmp_path}/dead 4-5 2.1 MB 0 min ago dead",
        f"{tmp_path}/running 7 1.1 MB 0 min ago running",
    ]
    (run,) = spaces("memory", memory, "--free", "--root", tmp_path / "dead", "--json").json()
    assert run["steps"] == [4, 5] and run["freed"] == run["bytes"] > 2 << 20
    assert sum(line.endswith("freed") for line in spaces("memory", memory, "--free").lines()) == 1
    assert [run["steps"] for run in spaces("memory", memory, "--json").json()] == [[7]]
    assert "is not a folder" in spaces("memory", tmp_path / "typo").failure()


def test_it_needs_no_torch(tmp_path):
    code = "import sys, spaces.cli.commands.memory; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
