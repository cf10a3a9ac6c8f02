"""What a new process pays for its first call, and what a command takes from its start to its end.

A call's time includes the import of its library, but not that of torch or transformers.
"""

from __future__ import annotations

import random
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import spaces
from benchmarks.harness import Row, Timings

_PROGRAM = """
import os, time, torch
{prepare}
print(flush=True)
input()
started = time.perf_counter()
{call}
seconds = time.perf_counter() - started
assert all(tensor.all() for tensor in state.values())
print(seconds, flush=True)
os._exit(0)
"""
_TENSORS = "{} = {{f'w{{at}}': torch.{}({}, 1024) for at in range(86)}}\n"
_COPY = "for key, tensor in {}.items(): state[key].copy_(tensor)"
_SAFETENSORS = "from safetensors.torch import load_file\n" + _COPY.format(
    "load_file('model.safetensors')"
)
_TORCH_LOAD = _COPY.format("torch.load('model.pt', mmap=True)")
_DCP_LOAD = "import torch.distributed.checkpoint as dcp; dcp.load(state, checkpoint_id='ours')"
_TORCH_SAVE = """
with open(f'new-{os.getpid()}', 'wb') as file:
    torch.save(state, file)
    file.flush()
    os.fsync(file.fileno())
"""
_PULL = """
import spaces
space = spaces.Spaces()
space.register_state_dict(sources)
space.pull(state)
"""
_GLOO = """
import torch.distributed as dist
os.environ['GLOO_SOCKET_IFNAME'] = 'lo'
dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)
for key, tensor in sources.items(): dist.all_gather([state[key]], tensor)
"""
_MODEL = """
from transformers import LlamaConfig, LlamaForCausalLM as Model
from transformers.utils import logging
logging.disable_progress_bar()
"""
_INTO_MODEL = """
import spaces
with torch.device('meta'):
    model = Model(LlamaConfig.from_pretrained('folder'))
spaces.load(model.to_empty(device='cpu'), 'folder')
state = model.state_dict()
"""
# It only maps the file, so the sum stands for the first use of each page.
_PRETRAINED = """
state = Model.from_pretrained('folder').state_dict()
sum(tensor.view(-1)[::1024].sum() for tensor in state.values())
"""

_OURS = "ours"
_IMPORT = "`import torch`"
_KINDS = {
    "ours": "our checkpoint",
    "stock": "a stock DCP checkpoint",
    "model.safetensors": "a safetensors file",
    "model.pt": "a `torch.save` file",
    "folder": "a Hugging Face folder",
}


def _write_files(scratch: Path, rows: int) -> None:
    from transformers import LlamaConfig, LlamaForCausalLM
    from transformers.utils import logging

    state = {f"w{at}": torch.ones(rows, 1024) for at in range(86)}
    spaces.save(state, scratch / "ours")
    save_file(state, scratch / "model.safetensors")
    torch.save(state, scratch / "model.pt")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save(state, checkpoint_id=scratch / "stock")  # type: ignore[attr-defined]
    sizes = {"hidden_size": max(64, rows), "intermediate_size": 2 * rows, "vocab_size": 2048}
    config = LlamaConfig(**sizes, num_hidden_layers=8)
    with torch.device("meta"):
        model = LlamaForCausalLM(config)  # type: ignore[no-untyped-call]
    for tensor in model.to_empty(device="cpu").state_dict().values():
        tensor.fill_(1)
    logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    model.save_pretrained(scratch / "folder")


def _race_calls(calls: Mapping[str, str], prepare: str, scratch: Path, rounds: int) -> Timings:
    """A round's processes start together, and then make their calls one after another."""
    timings: Timings = {name: [] for name in calls}
    for _ in range(rounds):
        with ExitStack() as stack:
            waiting = {}
            for name in random.sample(list(calls), len(calls)):
                program = _PROGRAM.format(prepare=prepare, call=calls[name])
                command, pipe = [sys.executable, "-W", "ignore", "-c", program], subprocess.PIPE
                started = subprocess.Popen(command, cwd=scratch, stdin=pipe, stdout=pipe)
                waiting[name] = stack.enter_context(started)
            for process in waiting.values():
                assert process.stdout and process.stdout.readline()
            for name, process in waiting.items():
                timings[name].append(float(process.communicate(b"\n")[0]))
        _remove_new_files(scratch)
    return timings


def _race_commands(commands: Mapping[str, list[str]], scratch: Path, rounds: int) -> Timings:
    timings: Timings = {name: [] for name in commands}
    for _ in range(rounds):
        for name in random.sample(list(commands), len(commands)):
            started = time.perf_counter()
            command = [sys.executable, *commands[name]]
            subprocess.run(command, cwd=scratch, stdout=subprocess.DEVNULL, check=True)
            timings[name].append(time.perf_counter() - started)
        _remove_new_files(scratch)
    return timings


def _remove_new_files(scratch: Path) -> None:
    for path in scratch.glob("new-*"):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def _calls(scratch: Path, rows: int, rounds: int) -> list[Row]:
    empty, full = _TENSORS.format("state", "zeros", rows), _TENSORS.format("state", "ones", rows)

    def row(
        work: str, prepare: str, ours: str, peer: str, theirs: str, target: float | None = None
    ) -> Row:
        timings = _race_calls({_OURS: ours, peer: theirs}, prepare, scratch, rounds)
        return Row.of(work, timings, _OURS, peer, target)

    def load(name: str, peer: str, theirs: str, target: float | None = None) -> Row:
        ours = f"import spaces; spaces.load(state, {name!r})"
        return row(f"First `load` of {_KINDS[name]}", empty, ours, peer, theirs, target)

    save = "import spaces; spaces.save(state, f'new-{os.getpid()}')"
    both = empty + _TENSORS.format("sources", "ones", rows)
    return [
        load("model.safetensors", "`load_file` and a copy", _SAFETENSORS, 0.6),
        load("model.pt", "`torch.load` with `mmap`, and a copy", _TORCH_LOAD),
        load("ours", "`dcp.load`", _DCP_LOAD),
        row(
            f"First `load` of {_KINDS['folder']}",
            _MODEL,
            _INTO_MODEL,
            "`from_pretrained`",
            _PRETRAINED,
        ),
        row("First `save`", full, save, "`torch.save` with an fsync", _TORCH_SAVE),
        row("First `Spaces()`, register and pull", both, _PULL, "a new gloo group", _GLOO),
    ]


def _commands(scratch: Path, rounds: int) -> list[Row]:
    """Those that make tensors import torch, so they cannot be faster than that."""
    with spaces.Spaces() as space:
        space.register("w", torch.ones(8))
        running = f"{space.address} --token {space.token}"
        quick = {f"`ls` of {kind}": f"ls {name}" for name, kind in _KINDS.items()}
        checks = {f"`verify` of {kind}": f"verify {name}" for name, kind in _KINDS.items()}
        others = {
            "`--help`": "--help",
            "`ls` of a space": f"ls {running}",
            "`get` from a space": f"get {running} w",
            "`get` from our checkpoint": "get ours w0",
            "`export` of our checkpoint": "export ours new-folder",
        }
        lines = quick | checks | others
        commands = {work: ["-m", "spaces", *line.split()] for work, line in lines.items()}
        timings = _race_commands(commands | {_IMPORT: ["-c", "import torch"]}, scratch, rounds)
    targets = dict.fromkeys(quick | checks, 2.0)
    return [Row.of(work, timings, work, _IMPORT, targets.get(work)) for work in lines]


def calls(smoke: bool) -> list[Row]:
    """Each state has 360 MB. The files come from the page cache."""
    rows, rounds = (1, 2) if smoke else (1024, 3)
    with tempfile.TemporaryDirectory(prefix="spaces-first-") as scratch:
        _write_files(Path(scratch), rows)
        return _calls(Path(scratch), rows, rounds)


def commands(smoke: bool) -> list[Row]:
    """On the same files. `verify` and `export` read all of them."""
    rows, rounds = (1, 2) if smoke else (1024, 3)
    with tempfile.TemporaryDirectory(prefix="spaces-first-") as scratch:
        _write_files(Path(scratch), rows)
        return _commands(Path(scratch), rounds)
