"""A smoke run: each benchmark works, checks its own bytes, and reports figures that make sense.

No test here depends on how long anything took. The arithmetic is tested on made-up timings.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import chart, rivals, s3
from benchmarks.__main__ import GROUPS
from benchmarks.harness import Row, Table, slowest

_FIGURE = r"(\d[\d.e+]*) (GB/s|s|ms|µs)"
_RATIO = r"(\d+\.\d\d)x \((\d+\.\d\d) to (\d+\.\d\d)\)"

_MAIN_TABLE = list(GROUPS)
# `python -m benchmarks --smoke all` tries the remaining tables too.
_OTHER_TABLES = ["hosts", "scale", "deltas", "relays", "tls", "torchft", "cuda"]
_OTHER_TABLES += ["memory", "folders", "crowded", "snapshots"]
_OTHER_TABLES += ["loops", "turns"]
_OTHER_TABLES += ["first", "commands", "first_save", "small_saves"]


def _smoke(*names, isolated=False):
    command = [sys.executable, "-m", "tests.forked_benchmarks", "--smoke", *names]
    # Marked as not isolated, which leaves out the slow start of Ray.
    environment = os.environ | {rivals.ISOLATED: str(int(isolated))}
    done = subprocess.run(
        command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def reports():
    """The text of each table, by name. One run makes them all, since its start is slow."""
    main, *parts = re.split(r"^## (\w+)\n\n", _smoke(*_MAIN_TABLE, *_OTHER_TABLES), flags=re.M)
    assert parts[::2] == _OTHER_TABLES
    return {"main": main} | dict(zip(parts[::2], parts[1::2]))


def _rows(text):
    """The cells of each row below a table's header."""
    if text.startswith(("Left out, for want of network namespaces", "Left out, for want of a GPU")):
        pytest.skip(text)
    lines = [line.split("|")[1:-1] for line in text.splitlines() if line.startswith("|")]
    header, _, *rows = lines
    assert rows and all(len(row) == len(header) for row in rows), text
    return [[cell.strip() for cell in row] for row in rows]


def _baselines(text):
    """Check that each row of a table of ratios is consistent, and return the rows' baselines."""
    found = []
    for row in _rows(text):
        _, ours, theirs, ratio, *verdict = row
        baseline, _, figure = theirs.rpartition(": ")
        units = [re.fullmatch(_FIGURE, one)[2] for one in (ours, figure)]
        assert units.count("GB/s") != 1, row
        median, low, high = map(float, re.fullmatch(_RATIO, ratio).groups())
        assert low <= median <= high, row
        if any(verdict):
            target, outcome = verdict[0].split("x, ")
            # The printed median is rounded, so one that equals the target may have missed it.
            if median != float(target):
                assert outcome == ("met" if median > float(target) else "**missed**"), row
        found.append(baseline)
    return found


def test_a_row_shows_the_baselines_time_over_ours_round_by_round():
    ranks = [{"ours": [1, 0, 1], "rival": [2, 6, 0]}, {"ours": [0, 2, 0], "rival": [1, 1, 8]}]
    timings = slowest(ranks)
    rows = [
        Row.of("a", timings, "ours", "rival", target=3),
        Row.of("b", timings, "ours", "rival", target=3.1, nbytes=3 * 10**9),
        Row.of("c", timings, "rival", "ours"),
    ]
    assert _rows(str(Table.of(rows))) == [
        ["a", "1 s", "rival: 6 s", "3.00x (2.50 to 5.50)", "3x, met"],
        ["b", "3.00 GB/s", "rival: 0.50 GB/s", "3.00x (2.50 to 5.50)", "3.1x, **missed**"],
        ["c", "6 s", "ours: 1 s", "0.33x (0.23 to 0.42)", ""],
    ]


@pytest.mark.slow
@pytest.mark.timeout(600)
class TestReports:
    def test_the_main_table_compares_each_kind_of_work_with_its_baseline(self, reports):
        baselines = _baselines(reports["main"])
        assert len(baselines) == 50 + 2 * s3.is_installed()
        assert set(baselines) >= {
            "memcpy",
            "gloo",
            "bare gRPC",
            "gloo round trip",
            "local loop of `copy_`",
            "warm pull",
            "separate pulls",
            "`pull`",
            "each shard sent over gloo",
            "`redistribute` on gloo",
            "DCP",
            "`dcp.async_save`",
            "`dcp.load`",
            "`HuggingFaceStorageReader`",
            "no space",
        }
        assert baselines.count("DCP over fsspec") == 2 * s3.is_installed()

    def test_saves_on_many_hosts_have_a_row_for_each_policy(self, reports):
        ways = [row[0] for row in _rows(reports["hosts"])]
        assert ways == ["Sharded state dict and DCP", "`in_place`", "`majority`"]

    def test_planning_at_scale_counts_its_pieces_and_copies(self, reports):
        results = [row[2] for row in _rows(reports["scale"])]
        assert results == ["160 pieces", "10 copies", "20 copies", "160 copies"]

    def test_a_delta_sends_a_small_share_of_the_bytes(self, reports):
        assert _baselines(reports["deltas"]) == ["full pull", "plain snapshot"]
        # A step changes 2% of the elements, so no delta can save more than 50 times.
        assert 20 <= float(re.search(r"([\d.]+) times fewer bytes", reports["deltas"])[1]) <= 50

    def test_the_trainer_sends_less_to_relays_than_one_model_each(self, reports):
        alone, relayed, one_killed, deltas = (float(row[1]) for row in _rows(reports["relays"]))
        assert alone == 1
        # A relay that falls behind is passed over, so the exact figures depend on the load.
        assert 1 <= relayed < 4 and 1 <= one_killed < 4 and 0 < deltas < 1

    def test_tls_is_compared_with_a_bare_socket_and_with_grpc(self, reports):
        parts = "a read in clear text, and the cipher alone on both ends"
        bare = ["bare `ssl` socket", "gloo in clear text", parts]
        assert _baselines(reports["tls"]) == [
            *bare * 2,
            "encrypted `grpc`",
            "both idle",
            "both idle",
        ]

    def test_memory_and_model_folders_are_compared_with_their_peers(self, reports):
        assert len(_baselines(reports["memory"])) >= 5
        assert len(_baselines(reports["folders"])) == 9

    def test_small_calls_and_snapshots_are_compared_with_their_baselines(self, reports):
        assert set(_baselines(reports["crowded"])) == {"no other tensors"}
        assert _baselines(reports["snapshots"]) == ["`save_file` into /dev/shm", "a local copy"]

    def test_first_and_small_saves_are_compared_with_their_peers(self, reports):
        assert {"later ones", "the first `dcp.async_save`"} < {*_baselines(reports["first_save"])}
        assert {"`torch.save` with an fsync", "a new run"} < {*_baselines(reports["small_saves"])}

    def test_work_that_competes_is_compared_with_the_same_work_alone(self, reports):
        assert _baselines(reports["loops"]) == ["no loop"] * 9
        assert _baselines(reports["turns"]) == ["two such pulls, one after the other"]

    def test_first_calls_and_commands_are_compared_with_their_peers(self, reports):
        assert len(_baselines(reports["first"])) == 7
        assert set(_baselines(reports["commands"])) == {"`import torch`"}

    def test_torchft_is_compared_with_its_own_transport(self, reports):
        assert _baselines(reports["torchft"]) == ["torchft's `HTTPTransport`"] * 2

    def test_the_gpu_table_has_rows_if_there_is_a_gpu(self, reports):
        assert _rows(reports["cuda"])


@pytest.mark.nixl
def test_nixl_runs_beside_its_baseline():
    assert "| bare NIXL" in _smoke("nixl", isolated=True)


def test_the_chart_shows_the_tables_figures():
    drawn = re.findall(r">(\d+\.\d\d)x<", chart.CHART.read_text(encoding="utf-8"))
    assert drawn and drawn == [f"{ratio.median:.2f}" for _, ratio, _ in chart.aimed_rows()]
