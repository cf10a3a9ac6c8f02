"""The Ray example, in namespaces of its own: Ray sees only loopback, and leaves no process."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from benchmarks.hosts import NoNamespacesError, isolated

EXAMPLE = Path(__file__).parents[1] / "examples" / "ray_reshard.py"


def run_on_loopback(*arguments):
    """Run a script that starts Ray, and give its output."""
    if importlib.util.find_spec("ray") is None:
        pytest.skip("needs ray")
    try:
        command = isolated(sys.executable, *arguments)
    except NoNamespacesError as error:
        pytest.skip(f"needs a private network namespace, to keep Ray on loopback: {error}")
    # Ray's socket paths would be too long under pytest's own temporary folder.
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ADDRESS": "local",
            "RAY_TMPDIR": folder,
            "SPACES_RUNTIME_DIR": f"{folder}/spaces",
        }
        done = subprocess.run(
            command,
            env=environment,
            capture_output=True,
            text=True,
            timeout=280,
        )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_ray_actors_reshard_a_model():
    output = run_on_loopback(EXAMPLE)
    assert output.count("'local'") == 3 and "gives the same output" in output
