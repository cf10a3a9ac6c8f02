import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.vllm.engines import OPTIONS

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_and_serve.py"


@pytest.mark.download
@pytest.mark.timeout(900)
def test_the_served_answer_changes_as_the_model_trains():
    command = [sys.executable, EXAMPLE, "--engine", json.dumps(OPTIONS)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=800)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    answers = dict(re.findall(r"^version (\d+): (.*)", done.stdout, re.M))
    assert "Paris" in answers["0"] and "Moon" in answers["12"]
