"""examples/rl_loop.py, on a few layers of its model."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.models import save_first_layers
from tests.ports import free_port


@pytest.mark.download
@pytest.mark.timeout(900)
def test_both_generators_follow_the_trainer_through_its_restart(tmp_path):
    save_first_layers(tmp_path)
    script = Path(__file__).parents[2] / "examples" / "rl_loop.py"
    command = [sys.executable, script, "--port", str(free_port()), "--model", tmp_path]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    for label in ("plain", "parallel"):
        syncs = re.findall(rf"{label}: version (\d) of run (\w+) checked", output)
        assert len({run for _, run in syncs}) == 2 and syncs[-1][0] == "8"
    assert "'seconds_held': 0.0" in output
