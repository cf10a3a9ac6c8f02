"""Taking weights out of a running job, and comparing them."""

import json
import os
import signal
import threading
import time
from contextlib import ExitStack

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

from spaces_core.faults import inject
from tests.cli.conftest import Shell
from tests.data import arange, same_bits

pytestmark = [
    pytest.mark.usefixtures("no_spaces"),
    pytest.mark.filterwarnings("ignore:torch.distributed is"),
]


def _state():
    return {
        "model.w": arange(4, 6),
        "model.b": arange(3, dtype=torch.bfloat16),
        "model.none": torch.zeros(0, 2),
        "optim.step": torch.tensor(3),
    }


def _publish(me):
    state = _state()
    half = state.pop("model.w").chunk(2, 1)[me.rank]
    me.space.register_shard("model.w", (4, 6), (0, 3 * me.rank), (4, 3), half)
    me.space.register_state_dict(state | {"model.config.json": '{"é": 1}', "lr": (0.1, None)})
    return me.space.address


def _train(me):
    """Fills every tensor with the version, as fast as it can."""
    tensors = [torch.zeros(1 << 18) for _ in range(8)]
    for number, tensor in enumerate(tensors):
        me.space.register_shard(f"t{number}", 2 << 18, me.rank << 18, 1 << 18, tensor)
        me.space.register_shard(f"copy.t{number}", 2 << 18, me.rank << 18, 1 << 18, tensor)

    def loop():
        while True:
            with me.space.update():
                for tensor in tensors:
                    tensor.add_(1)
            time.sleep(0.002)

    threading.Thread(target=loop, daemon=True).start()
    return me.space.address


@pytest.fixture
def job(lab):
    job = lab.job(2)
    job.address = job.run(_publish)[0]
    return job


def test_export_writes_every_tensor_and_no_value(spaces, job, tmp_path):
    facts = spaces("export", tmp_path / "a" / "b", "--json").json()
    assert (facts["version"], facts["tensors"], facts["bytes"]) == (0, 4, 96 + 6 + 8)
    assert os.listdir(tmp_path / "a" / "b") == ["model.safetensors"]
    written = load_file(tmp_path / "a" / "b" / "model.safetensors")
    assert written.keys() == _state().keys()
    assert all(same_bits(written[name], tensor) for name, tensor in _state().items())


def test_export_takes_a_prefix_and_its_config(spaces, job, tmp_path):
    spaces("export", job.address, tmp_path, "--prefix", "model.", "--exclude", "n*").lines()
    assert load_file(tmp_path / "model.safetensors").keys() == {"w", "b"}
    assert json.loads((tmp_path / "config.json").read_bytes()) == {"é": 1}
    assert "already holds model.safetensors" in spaces("export", tmp_path).failure()
    assert "under the prefix 'x.'" in spaces("export", tmp_path, "--prefix", "x.").failure()
    assert "DIR is missing" in spaces("export", job.address).failure()


def test_plain_values_are_listed_and_printed(spaces, job):
    assert spaces("ls", "lr").lines()[1].startswith("lr - value")
    assert spaces("get", "lr").lines() == ["(0.1, None)"]
    assert spaces("get", "lr", "--json").json()["value"] == [0.1, None]
    assert "plain value" in spaces("get", "lr[0]").failure()


def test_a_job_that_keeps_updating_gives_one_version(spaces, lab, tmp_path):
    address = lab.job(2).run(_train)[0]
    version = spaces("export", tmp_path, "--json").json()["version"]
    values = torch.cat(list(load_file(tmp_path / "model.safetensors").values()))
    assert values.unique().tolist() == [version]

    found = spaces("diff", address, tmp_path, "--json").json(status=1)
    steps = found["versions"][0] - version
    assert steps > 0 and found["versions"][1] is None
    assert {(t["min_error"], t["max_error"]) for t in found["tensors"].values()} == {(steps, steps)}
    same_space = ["--prefix-b", "copy.", "--exclude", "copy.*"]
    assert spaces("diff", address, address, *same_space).lines()[-1] == "Tensors: 8 identical."


def test_a_dead_rank_or_a_hole_stops_an_export(spaces, job, tmp_path):
    job[1].kill()
    out, skip = tmp_path / "out", ["--skip-dead-ranks", "--wait", 0.3]
    assert "Rank 1" in spaces("export", out, "--exclude", "model.w").failure()
    outcome = spaces("export", out, *skip)
    assert outcome.status == 2 and "no holder for [0:4, 3:6]" in outcome.err
    assert not out.exists()
    assert spaces("export", out, *skip, "--exclude", "model.w", "--json").json()["tensors"] == 3


def test_sigterm_during_an_export_leaves_nothing(lab, job, tmp_path):
    def terminate_while_writing(me):
        stopped = threading.Event()

        def terminate(*_):
            os.kill(os.getpid(), signal.SIGTERM)
            stopped.wait(60)

        me.faults = ExitStack()
        me.faults.enter_context(inject("storage.wrote", terminate))
        me.faults.enter_context(inject("save.stopped", stopped.set))

    shell = Shell(lab.process())
    shell.process.run(terminate_while_writing)
    assert shell("export", tmp_path / "out") == (128 + signal.SIGTERM, "", "")
    assert not list(tmp_path.iterdir())


def test_a_space_equals_its_checkpoints(spaces, job, tmp_path):
    save_file(_state(), tmp_path / "one.safetensors")
    dcp.save(_state() | {"epoch": 2}, checkpoint_id=tmp_path / "dcp", no_dist=True)
    assert spaces("diff", job.address, tmp_path / "dcp").lines() == [
        f"A: {job.address}, version 0",
        f"B: {tmp_path / 'dcp'}",
        "Tensors: 4 identical.",
    ]
    assert spaces("diff", tmp_path / "dcp", tmp_path, "--json").json()["identical"]


def test_diff_says_how_each_tensor_differs(spaces, job, tmp_path):
    changed = {"w": arange(4, 6), "b": arange(3), "none": torch.zeros(1), "new": torch.ones(1)}
    changed["w"][2, 4] += 3
    changed["w"][3, 0] -= 4
    save_file(changed, tmp_path / "model.safetensors")
    assert spaces("diff", job.address, tmp_path, "--prefix-a", "model.").lines(status=1)[3:] == [
        "b equal in value (bfloat16 and float32)",
        "new only in B",
        "none shape [0, 2] and [1]",
        "w 2 of 24 elements differ, first at [2, 4]; errors from -3 to 4, norm 5",
        "Tensors: 2 different, 1 equal, 1 only in B.",
    ]


def test_a_nan_on_one_side_differs_and_is_valid_json(spaces, tmp_path):
    for name, value in (("a", 1.0), ("b", float("nan"))):
        save_file({"w": torch.tensor([0.0, value])}, tmp_path / name)
    entry = spaces("diff", tmp_path / "a", tmp_path / "b", "--json").json(status=1)["tensors"]["w"]
    assert (entry["status"], entry["first_index"], entry["norm"]) == ("different", [1], "nan")


def test_diff_keeps_many_tensors_of_mixed_dtypes_apart(spaces, tmp_path):
    dtypes = torch.uint8, torch.float64, torch.bfloat16
    state = {f"w{at:03}": torch.full((at % 7,), at % 100).to(dtypes[at % 3]) for at in range(600)}
    state["w300"] = arange(3 << 20)
    save_file(state, tmp_path / "a")
    save_file(state | {name: state[name] + 1 for name in ("w255", "w256", "w599")}, tmp_path / "b")
    found = spaces("diff", tmp_path / "a", tmp_path / "b", "--json").json(status=1)["tensors"]
    differing = [name for name, entry in found.items() if entry["status"] != "identical"]
    assert differing == ["w255", "w256", "w599"]
