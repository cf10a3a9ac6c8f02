"""The Ray example, in namespaces of its own: Ray sees only loopback, and leaves no process."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[1] / "examples" / "ray_reshard.py"


def _isolated(*command):
    user = ["--map-root-user"] if os.geteuid() else []
    private = ["--net", "--pid", "--mount-proc", "--kill-child"]
    return ["unshare", *user, *private, "sh", "-c", 'ip link set lo up && "$@"', "sh", *command]


@pytest.mark.timeout(300)
def test_ray_actors_reshard_a_model():
    if importlib.util.find_spec("ray") is None:
        pytest.skip("needs ray")
    if not (shutil.which("unshare") and shutil.which("ip")):
        pytest.skip("needs unshare and ip, to keep Ray on loopback")
    if refusal := subprocess.run(_isolated("true"), capture_output=True, text=True).stderr:
        pytest.skip(f"needs a private network namespace: {refusal.strip()}")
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
            _isolated(sys.executable, EXAMPLE),
            env=environment,
            capture_output=True,
            text=True,
            timeout=280,
        )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("'local'") == 3 and "gives the same output" in done.stdout
