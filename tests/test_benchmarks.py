"""A smoke run: the benchmarks still work, and their own checks of the bytes pass."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import chart, rivals, s3


def _smoke(*names, isolated=False):
    command = [sys.executable, "-m", "tests.forked_benchmarks", "--smoke", *names]
    # Marked as not isolated, which leaves out the slow start of Ray.
    environment = os.environ | {rivals.ISOLATED: str(int(isolated))}
    done = subprocess.run(
        command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_the_benchmark_command_prints_a_ratio_for_every_row():
    rows = _smoke().splitlines()[2:]
    assert len(rows) == 34 + 2 * s3.is_installed()
    assert all(float(row.split("|")[4].partition("x")[0]) >= 0 for row in rows)


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_other_tables_have_rows_or_say_why_not():
    # `python -m benchmarks --smoke all` tries every table.
    names = ["hosts", "scale", "deltas", "relays", "tls", "torchft", "cuda"]
    _, *parts = re.split(r"^## (\w+)\n\n", _smoke(*names), flags=re.M)
    assert parts[::2] == names
    for name, text in zip(names, parts[1::2]):
        widths = [line.count("|") for line in text.splitlines() if line.startswith("|")]
        left_out = name in ("hosts", "deltas", "relays", "cuda") and text.startswith("Left out")
        assert left_out or (len(widths) > 2 and len(set(widths)) == 1), text


@pytest.mark.nixl
def test_nixl_runs_beside_its_baseline():
    assert "| bare NIXL" in _smoke("nixl", isolated=True)


def test_the_chart_shows_the_tables_figures():
    drawn = re.findall(r">(\d+\.\d\d)x<", chart.CHART.read_text(encoding="utf-8"))
    assert drawn and drawn == [f"{ratio.median:.2f}" for _, ratio, _ in chart.aimed_rows()]
