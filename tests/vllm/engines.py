"""Starts vLLM on a CPU, for the tests, the benchmark and the example's test."""

import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.ports import free_port

OPTIONS = {
    "enforce_eager": True,
    "max_model_len": 64,
    "max_num_seqs": 2,
    "kv_cache_memory_bytes": 64 << 20,
    "async_scheduling": False,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}


def environment(scratch):
    """Variables under which vLLM finds the stand-ins for its kernels, and reports to nobody."""
    plugin = Path(scratch, "cpu_kernels-0.dist-info")
    plugin.mkdir(exist_ok=True)
    (plugin / "METADATA").write_text("Metadata-Version: 2.1\nName: cpu_kernels\nVersion: 0\n")
    entry = "[vllm.general_plugins]\ncpu_kernels = tests.vllm.cpu_kernels:install\n"
    entry += "fp8_kernels = tests.vllm.fp8_kernels:install\n"
    (plugin / "entry_points.txt").write_text(entry)
    paths = str(scratch), str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")
    return {
        "PYTHONPATH": ":".join(filter(None, paths)),
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_CACHE_ROOT": f"{scratch}/cache",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }


def flags(**options):
    """The same options for `vllm serve`."""
    for name, value in (OPTIONS | options).items():
        name = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{name}" if value else f"--no-{name}"
        else:
            yield f"--{name}={json.dumps(value) if isinstance(value, dict) else value}"


def post(url, route, **body):
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/{route}", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=120) as answer:
        return json.loads(answer.read() or "null")


@contextmanager
def serving(model, log, **options):
    """Gives the URL of a `vllm serve` that is up."""
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [Path(sys.executable).with_name("vllm"), "serve", model]
    command += flags(host="127.0.0.1", port=port, **options)
    variables = os.environ | {"VLLM_SERVER_DEV_MODE": "1"}
    with open(log, "wb") as output:
        server = subprocess.Popen(
            command, env=variables, stdout=output, stderr=output, start_new_session=True
        )
    try:
        while server.poll() is None:
            with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
                break
            time.sleep(0.3)
        assert server.poll() is None, Path(log).read_text()[-5000:]
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@contextmanager
def offline(model, **options):
    from vllm import LLM

    llm = LLM(str(model), **OPTIONS | options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
