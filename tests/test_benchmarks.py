"""A smoke run: the benchmarks still work, and their own checks of the bytes pass."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import rivals


@pytest.mark.timeout(400)
def test_the_benchmark_command_prints_a_ratio_for_every_row():
    command = [sys.executable, "-m", "benchmarks", "--smoke"]
    # Marked as not isolated, which leaves out the slow start of Ray.
    environment = os.environ | {rivals.ISOLATED: "0"}
    done = subprocess.run(
        command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    rows = done.stdout.splitlines()[2:]
    assert len(rows) == 18
    assert all(float(row.split("|")[4].partition("x")[0]) >= 0 for row in rows)
