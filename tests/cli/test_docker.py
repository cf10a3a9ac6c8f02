"""What can be checked of docker/ with no engine: the Compose file, and what its containers run."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from spaces.job import discovery
from tests.cli.conftest import Shell
from tests.cli.test_serve import free_port, stop

DOCKER = Path(__file__).parents[2] / "docker"


def _instruction(name):
    lines = (DOCKER / "Dockerfile").read_text().splitlines()
    return [line.removeprefix(name) for line in lines if line.startswith(f"{name} ")][-1].strip()


def _is_healthy(*flags, **variables):
    check = [sys.executable, DOCKER / "healthcheck.py", *flags]
    return not subprocess.run(check, env=os.environ | variables).returncode


def _await_listings(count, shells):
    while len(discovery.listings()) < count:
        for shell in shells:
            assert shell.process.busy(0.02), shell.result()


def test_the_health_check_follows_the_images_command(lab, no_spaces, tmp_path):
    save_file({"w": torch.ones(2)}, tmp_path / "model.safetensors")
    port, shell = str(free_port()), Shell(lab.process())
    assert json.loads(_instruction("ENTRYPOINT")) == ["spaces"] and int(_instruction("USER")) > 0
    command = [word.replace("/model", str(tmp_path)) for word in json.loads(_instruction("CMD"))]
    shell.start(*command, SPACES_PORT=port, SPACES_TOKEN="secret")
    _await_listings(1, [shell])
    assert _is_healthy(SPACES_PORT=port) and _is_healthy(SPACES_PORT="tcp://127.0.0.1:1")
    assert stop(shell).status == 0
    assert not _is_healthy(SPACES_PORT=port) and not _is_healthy()


@pytest.mark.slow
@pytest.mark.parametrize("lost", [0, 1])
def test_the_kubernetes_ranks_start_again_when_one_is_lost(lab, no_spaces, tmp_path, lost):
    """The test plays the kubelet: it restarts a container that ends or fails its liveness probe."""
    _, workload = pytest.importorskip("yaml").safe_load_all(
        (DOCKER / "kubernetes.yaml").read_text()
    )
    pod = workload["spec"]["template"]["spec"]
    assert workload["kind"] == "StatefulSet" and not pod["enableServiceLinks"]
    (container,) = pod["containers"]
    _, script, *flags = container["livenessProbe"]["exec"]["command"]
    assert f"COPY docker/healthcheck.py {script}\n" in (DOCKER / "Dockerfile").read_text()
    save_file({f"w{n}": torch.ones(n + 1) for n in range(5)}, tmp_path / "model.safetensors")
    command = [word.replace("/model", str(tmp_path)) for word in container["args"]]
    shared = {one["name"]: one.get("value", "secret") for one in container["env"]} | {
        **dict.fromkeys(["MASTER_ADDR", "SPACES_ADVERTISE", "SPACES_HOST"], "127.0.0.1"),
        "MASTER_PORT": str(free_port()),
    }
    ranks = range(workload["spec"]["replicas"])
    variables = [shared | {"RANK": str(rank), "SPACES_PORT": str(free_port())} for rank in ranks]
    shells = {}

    def start(rank):
        if rank in shells:
            shells[rank].process.kill()
        shells[rank] = Shell(lab.process())
        shells[rank].start(*command, **variables[rank])

    def run_until_all_are_alive():
        while True:
            started = {listing.rank for listing in discovery.listings()}
            failed = [rank for rank in started if not _is_healthy(*flags, **variables[rank])]
            if not failed and len(started) == len(ranks):
                return {listing.id for listing in discovery.listings()}
            for rank in ranks:
                if rank in failed or not shells[rank].process.busy(0.05):
                    start(rank)

    for rank in ranks:
        start(rank)
    (first,) = run_until_all_are_alive()
    start(lost)
    (second,) = run_until_all_are_alive()
    assert first != second
    address = f"127.0.0.1:{variables[0]['SPACES_PORT']}"
    compared = Shell(lab.process())("diff", address, tmp_path, "--token", "secret", "--wait", "60")
    assert compared.lines()[-1] == "Tensors: 5 identical."


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="needs docker-compose on PATH")
def test_the_compose_services_work_together(lab, no_spaces, tmp_path):
    save_file({f"w{n}": torch.rand(n + 1) for n in range(5)}, tmp_path / "model.safetensors")
    config = subprocess.check_output(
        ["docker-compose", "-f", DOCKER / "compose.yaml", "config", "--format", "json"],
        env=os.environ | {"MODEL": str(tmp_path), "SPACES_TOKEN": "secret"},
    )
    services = json.loads(config)["services"]
    shells, store, port = {}, str(free_port()), free_port()
    for name, service in services.items():
        # Each container is a simulated host on loopback, and so needs ports of its own.
        environment = service["environment"] | {"SPACES_HOST_ID": name, "SPACES_HOST": "127.0.0.1"}
        if "RANK" in environment:
            assert services[environment["MASTER_ADDR"]]["environment"]["RANK"] == "0"
            environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store}
            environment["SPACES_PORT"] = str(port if name == "rank0" else 0)
        (volume,) = service["volumes"]
        places = {volume["target"]: volume["source"], "rank0:7400": f"127.0.0.1:{port}"}
        command = service.get("command") or json.loads(_instruction("CMD"))
        shells[name] = Shell(lab.process())
        shells[name].start(*(places.get(word, word) for word in command), **environment)
    assert shells.pop("reader").result().lines()[-1] == "Tensors: 5 identical."
    assert [stop(shell).status for shell in shells.values()] == [0, 0, 0]
