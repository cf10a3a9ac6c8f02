"""The demo and the FSDP example, run as the README says."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from spaces import connect
from spaces.cli.commands.demo import tell
from spaces.job import discovery
from tests.data import same_bits

EXAMPLE = Path(__file__).parents[2] / "examples" / "fsdp_training.py"


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_the_demo_saves_each_tensor_on_its_largest_holder_and_loads_it(tmp_path, capsys):
    from spaces.cli.demo_job import run

    report = run(tmp_path)
    assert (report.units, len(report.rows)) == (3, 10)
    assert all(row.identical for row in report.rows)
    assert all(row.shares[row.writer] == max(row.shares.values()) for row in report.rows)
    assert {row.writer for row in report.rows} == {0, 1, 2}
    assert sum(sum(routes.values()) for routes in report.save_bytes_by_route) == report.saved_bytes
    assert list(report.pull.bytes_by_route) == ["mapped"]
    tell(report)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "blocks.0.down.weight [512, 1536] 111111222222222222 2 with 67%" in lines
    assert lines[-1].endswith("bit for bit.")


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_training_job_is_listed_exported_and_compared(spaces, no_spaces, tmp_path):
    transformers = pytest.importorskip("transformers")
    command = [sys.executable, EXAMPLE, "--ranks", "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        try:
            next(line for line in job.stdout if line.startswith("version 1:"))
            listed = spaces("ls", "--json").json()
            assert listed["lm_head.weight"]["shape"] == [1024, 128]
            assert not any(entry["holes"] for entry in listed.values())
            (shares,) = spaces("locality", "transformer.wte.weight", "--json").json().values()
            assert len(shares) == 2 and sum(shares.values()) == 1

            version = spaces("export", tmp_path, "--json").json()["version"]
            model, loading = transformers.AutoModelForCausalLM.from_pretrained(
                tmp_path, output_loading_info=True
            )
            assert not any(loading.values())
            tied = model.lm_head.weight, model.transformer.wte.weight
            assert same_bits(*tied) and model(torch.arange(4)[None]).logits.isfinite().all()

            address = discovery.listings()[0].address
            with connect(address) as reader:
                reader.pull(model, min_version=version + 1)
            found = spaces("diff", address, tmp_path, "--json").json(status=1)
            assert found["versions"][0] > version
            assert {entry["status"] for entry in found["tensors"].values()} == {"different"}
        finally:
            os.kill(job.pid, signal.SIGINT)
    assert job.returncode == 0
