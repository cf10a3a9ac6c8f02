"""Starts SGLang on a CPU, for the tests, the benchmark and the example's test."""

import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

from tests.ports import free_port

# The server and those who update it both read this variable.
KEY = {"SGLANG_ADMIN_API_KEY": "a-key-for-tests"}
OPTIONS = {
    "device": "cpu",
    "dtype": "float32",
    "host": "127.0.0.1",
    "attention_backend": "torch_native",
    "lora_backend": "torch_native",
    "grammar_backend": "none",
    "skip_tokenizer_init": True,
    "skip_server_warmup": True,
    "disable_overlap_schedule": True,
    "disable_decode_cuda_graph": True,
    "disable_prefill_cuda_graph": True,
    "max_total_tokens": 512,
    "mem_fraction_static": 0.9,
    # An idle scheduler would otherwise spin.
    "sleep_on_idle": True,
}


def cores_for(options):
    """SGLang wants to be told a core for each worker."""
    cores = sorted(os.sched_getaffinity(0))
    count = options.get("tp_size", 1) * options.get("dp_size", 1)
    return {
        "SGLANG_CPU_OMP_THREADS_BIND": "|".join(str(cores[n % len(cores)]) for n in range(count))
    }


def flags(**options):
    """The same options for `sglang serve`."""
    for name, value in (OPTIONS | options).items():
        flag = f"--{name.replace('_', '-')}"
        if isinstance(value, list):
            yield from (flag, *value)
        elif value is not False:
            text = json.dumps(value) if isinstance(value, dict) else value
            yield flag if value is True else f"{flag}={text}"


def post(url, route, **body):
    headers = {"Content-Type": "application/json"}
    headers["Authorization"] = f"Bearer {KEY['SGLANG_ADMIN_API_KEY']}"
    request = urllib.request.Request(f"{url}/{route}", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=120) as answer:
        return json.load(answer)


def question(tokens, new_tokens=0):
    """The arguments of `generate` that ask for the log-probabilities of a prompt."""
    sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
    asked = {"input_ids": list(tokens), "sampling_params": sampling}
    return asked | {"return_logprob": True, "logprob_start_len": 0}


def log_probabilities(answer):
    """Those of each of the prompt's tokens but the first."""
    return [value for value, *_ in answer["meta_info"]["input_token_logprobs"][1:]]


def wait_until_up(url, is_alive):
    while is_alive():
        with suppress(OSError), urllib.request.urlopen(f"{url}/model_info", timeout=5):
            return True
        time.sleep(0.1)
    return False


@contextmanager
def serving(model, log, packages=None, **options):
    """Gives the URL of an SGLang server that is up. `packages` is a folder that holds SGLang."""
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [sys.executable, "-m", "tests.frameworks.sglang.cpu"]
    command += flags(model_path=model, port=port, **options)
    path = [packages, Path(__file__).parents[3], os.environ.get("PYTHONPATH")]
    variables = os.environ | cores_for(options) | KEY
    variables["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, path)))
    with open(log, "wb") as output:
        server = subprocess.Popen(
            command, env=variables, stdout=output, stderr=output, start_new_session=True
        )
    try:
        assert wait_until_up(url, lambda: server.poll() is None), Path(log).read_text()[-5000:]
        with mock.patch.dict(os.environ, KEY):
            yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def start_offline(me, model, options):
    """Run it in a process of `tests.ranks`. The engine's workers end with that process."""
    from tests.frameworks.sglang import cpu

    os.environ.update(cores_for(options))
    cpu.fork_workers()
    cpu.stand_in_for_a_gpu()
    me.engine = cpu.sglang.Engine(model_path=str(model), **OPTIONS | options)


def start_server(process, model, **options):
    """Like `serving`, in a process of `tests.ranks`, which may have imported SGLang already."""

    def serve(me, arguments):
        from tests.frameworks.sglang import cpu

        os.environ.update(cores_for(options))
        cpu.serve(arguments)

    url = f"http://127.0.0.1:{(port := free_port())}"
    process.start(serve, list(flags(model_path=model, port=port, **options)))
    assert wait_until_up(url, process.busy), process.result()
    return url


def count_bytes(me, folder):
    """Have each worker of this process's next engine note what it has read, after each write."""
    from spaces.integrations._engines.worker import Worker

    def counting(method):
        def counted(worker, *arguments):
            method(worker, *arguments)
            routes = worker.trainer.reader().stats().values()
            with open(Path(folder, f"{os.getpid()}.bytes"), "a") as file:
                print(sum(sum(ranks.values()) for ranks in routes), file=file)

        return counted

    Worker.write, Worker.load_first = counting(Worker.write), counting(Worker.load_first)


def last_moved(folder):
    """The bytes that each worker has read for its last update, or for its start."""
    totals = ([0, *map(int, path.read_text().split())] for path in Path(folder).glob("*.bytes"))
    return [counts[-1] - counts[-2] for counts in totals]
