"""`spaces plan`: one estimate, a sweep, and the parts of a sweep."""

import csv
import json
import signal
from pathlib import Path

import pytest

from spaces.cli import main
from spaces.cost import Cluster, estimate
from tests.cost.models import LLAMA

SWEEP = "config.json --sweep --sizes 4,8"


@pytest.fixture
def plan(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder with a config.json. Gives stdout, or stderr if it `fails`."""
    monkeypatch.chdir(tmp_path)
    Path("config.json").write_text(json.dumps(LLAMA))
    handler = signal.getsignal(signal.SIGTERM)

    def run(arguments, fails=False):
        with pytest.raises(SystemExit) as end:
            main(["plan", *arguments.split()])
        out, err = capsys.readouterr()
        assert bool(end.value.code) == fails, err
        return err if fails else out

    yield run
    signal.signal(signal.SIGTERM, handler)


def test_json_has_the_estimate_and_what_it_assumed(plan):
    found = json.loads(
        plan(
            ". --from TP=4,pp=2 --to dp=3 --to-rank after --ranks-per-host 4 --dtype bf16 "
            "--intra-host-gbits 10 --inter-host-gbits 1 --transfer-seconds 0.5 --json"
        )
    )
    cluster = Cluster(4, 10, 1, 0.5)
    expected = estimate(LLAMA, (2, 4, 1), "dp=3", cluster, target_rank=8, dtype="bfloat16")
    assert found["bytes_moved"] == 3 * found["model"]["bytes"] == expected.bytes_moved
    assert (found["target"], found["target_rank"]) == ({"pp": 1, "tp": 1, "dp": 3}, 8)
    assert found["ranks"] == [vars(rank) for rank in expected.ranks]
    assert found["broadcast"]["seconds"] == expected.broadcast.seconds


def test_the_defaults_are_those_of_the_library(plan):
    found = json.loads(plan("config.json --from tp=2 --to tp=2 --json"))
    assert (found["cluster"], found["bytes_moved"]) == (vars(Cluster()), 0)


def test_the_table_has_both_schedules_and_the_slowest_ranks(plan):
    def first_words(text):
        return [line.split()[0] for line in text.splitlines() if line]

    command = "config.json --from tp=2 --from-rank 30 --to dp=20"
    words = first_words(plan(command))
    assert {"pull", "broadcast"} <= set(words)
    assert words[words.index("RANK") + 1 :][:2] == ["30", "31"] and words[-17] == "RANK"
    assert first_words(plan(f"{command} --all-ranks"))[-22:] == [*map(str, range(20)), "30", "31"]


def test_a_sweep_has_every_pair_that_divides_the_model(plan):
    whole = json.loads(plan(f"{SWEEP} --jobs 1 --json"))
    assert whole["skipped"] == {
        "pp=1,tp=8,dp=1": "tp=8 does not divide num_key_value_heads (4)",
        "pp=8,tp=1,dp=1": "pp=8 does not divide num_hidden_layers (4)",
    }
    sides = [
        [[row[f"{side}_{f}"] for f in ("pp", "tp", "dp")] for side in ("from", "to")]
        for row in whole["rows"]
    ]
    assert len(set(map(str, sides))) == len(sides) == 6**2 + 8**2
    for row, layouts in list(zip(whole["rows"], sides))[::7]:
        expected = estimate(LLAMA, *layouts)
        assert (row["bytes_moved"], row["seconds"]) == (expected.bytes_moved, expected.seconds)
        assert row["broadcast_seconds"] == expected.broadcast.seconds
    table = list(csv.DictReader(plan(f"{SWEEP} --jobs 2").splitlines()))
    assert table == [{key: str(value) for key, value in row.items()} for row in whole["rows"]]


@pytest.fixture
def parts(plan):
    for number in (1, 2, 3):
        plan(f". --sweep --sizes 4 --jobs 1 --part {number}/3 -o {number}.json")


@pytest.mark.parametrize("kind", ["json", "csv"])
def test_parts_merge_into_the_whole_in_any_order(plan, parts, kind):
    plan(f". --sweep --sizes 4 --jobs 1 -o whole.{kind}")
    plan(f"--merge 3.json 1.json 2.json 1.json -o merged.{kind}")
    assert Path(f"merged.{kind}").read_text() == Path(f"whole.{kind}").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("1.json 3.json -o all.csv", "lacks part 2/3"),
        (
            "1.json gone.json 3.json -o all.csv",
            "gone.json: No such file or directory. The sweep lacks part 2/3",
        ),
        ("1.json cut.json 3.json -o all.csv", "cut.json is not valid JSON"),
        ("1.json 2.json 3.json config.json -o all.csv", "config.json is not a part"),
        ("1.json other.json 3.json -o all.csv", "parts of different sweeps"),
        ("1.json 2.json 3.json -o ./1.json", "is one of the inputs"),
    ],
)
def test_a_merge_that_fails_changes_no_file(plan, parts, arguments, message):
    Path("all.csv").write_text("an earlier result")
    Path("cut.json").write_text(Path("2.json").read_text()[:-50])
    plan(". --sweep --sizes 4 --jobs 1 --part 2/3 --dtype fp16 -o other.json")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in plan(f"--merge {arguments}", fails=True)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("config.json --from tp=2", "Give both --from and --to"),
        ("config.json --from tp=3 --to tp=1", "tp=3 does not divide num_attention_heads"),
        ("config.json --from tp=2, dp=2 --to tp=1", "in quotes"),
        ("meta-llama/Llama --from tp=1 --to tp=1", "meta-llama/Llama does not exist"),
        (". --from tp=1 --to tp=1 --to-rank next", "--to-rank is 'next'"),
        (". --from tp=1 --to tp=1 --from-rank -1", "source_rank is -1"),
        (". --from tp=1 --to tp=1 --part 1/2", "--part needs --sweep"),
        (". --sweep --from tp=2", "--from does not go with --sweep"),
        (". --sweep --sizes 8,12", "include '12'"),
        (". --sweep --part 0/2", "counting from 1"),
        (". --sweep --part 1/2 -o part.csv", "A part is written as JSON"),
        (". --sweep -o config.json", "one of the inputs"),
        (". --sweep -o table.xlsx", "a .json or a .csv file"),
        (". --sweep -o nowhere/table.csv", "nowhere/table.csv"),
    ],
)
def test_a_mistake_is_one_line(plan, arguments, message):
    (line,) = plan(arguments, fails=True).splitlines()
    assert message in line


def test_deltas_and_relays_are_named_and_priced(plan):
    fleet = ". --from tp=2 --to dp=16 --to-rank after --delta 0.02 --relay"
    assert "With   deltas of 2% of the elements, and relays" in plan(fleet)
    found = json.loads(plan(f"{fleet} --json"))
    expected = estimate(LLAMA, "tp=2", "dp=16", target_rank="after", delta=0.02, relay=True)
    assert (found["delta"], found["relay"], found["seconds"]) == (0.02, True, expected.seconds)
    assert "0.02" in plan(". --from tp=2 --to dp=2 --delta 2", fails=True)
