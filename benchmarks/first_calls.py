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
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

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
{imports}
imported = time.perf_counter()
{work}
ended = time.perf_counter()
assert all(tensor.all() for tensor in state.values())
print(ended - started, ended - imported, flush=True)
os._exit(0)
"""
_TENSORS = "{} = {{f'w{{at}}': torch.{}({}, 1024) for at in range(86)}}\n"
_TRANSFORMERS = """
from transformers import LlamaConfig, LlamaForCausalLM, logging
logging.disable_progress_bar()
"""
_COPY = "for key, tensor in {}.items(): state[key].copy_(tensor)"
_INTO_MODEL = """
with torch.device('meta'):
    model = LlamaForCausalLM(LlamaConfig.from_pretrained('folder'))
load(model.to_empty(device='cpu'), 'folder')
state = model.state_dict()
"""
_FROM_PRETRAINED = """
state = LlamaForCausalLM.from_pretrained('folder').state_dict()
first_uses = [tensor.view(-1)[::1024].sum() for tensor in state.values()]
"""
_TORCH_SAVE = """
with open(f'new-{os.getpid()}', 'wb') as file:
    torch.save(state, file)
    file.flush()
    os.fsync(file.fileno())
"""
_PULL = "space = Spaces(); space.register_state_dict(sources); space.pull(state)"
_GLOO = """
os.environ['GLOO_SOCKET_IFNAME'] = 'lo'
dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)
for key, tensor in sources.items(): dist.all_gather([state[key]], tensor)
"""

_OURS, _OURS_IMPORTED, _IMPORT = "ours", "ours, once imported", "`import torch`"
_KINDS = {
    "ours": "our checkpoint",
    "stock": "a stock DCP checkpoint",
    "model.safetensors": "a safetensors file",
    "model.pt": "a `torch.save` file",
    "folder": "a Hugging Face folder",
}


class _Call(NamedTuple):
    name: str
    imports: str
    work: str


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


def _race_calls(calls: Sequence[_Call], prepare: str, scratch: Path, rounds: int) -> Timings:
    """A round's processes start together, and then make their calls one after another."""
    timings: Timings = {name: [] for name in (_OURS_IMPORTED, *(call.name for call in calls))}
    for _ in range(rounds):
        with ExitStack() as stack:
            waiting = {}
            for name, imports, work in random.sample(calls, len(calls)):
                program = _PROGRAM.format(prepare=prepare, imports=imports, work=work)
                command, pipe = [sys.executable, "-W", "ignore", "-c", program], subprocess.PIPE
                started = subprocess.Popen(command, cwd=scratch, stdin=pipe, stdout=pipe)
                waiting[name] = stack.enter_context(started)
            if not all(one.stdout and one.stdout.readline() for one in waiting.values()):
                raise RuntimeError("a process did not start")
            for name, process in waiting.items():
                seconds, once_imported = map(float, process.communicate(b"\n")[0].split())
                timings[name].append(seconds)
                if name == _OURS:
                    timings[_OURS_IMPORTED].append(once_imported)
        _remove_new_files(scratch)
    return timings


def _race_commands(commands: Mapping[str, list[str]], scratch: Path, rounds: int) -> Timings:
    timings: Timings = {name: [] for name in commands}
    for _ in range(rounds):
        for name in random.sample(list(commands), len(commands)):
            timings[name].append(_time_command(commands[name], scratch))
        _remove_new_files(scratch)
    return timings


def _time_command(arguments: list[str], scratch: Path) -> float:
    """Until the command ends, or until `serve` says that it is ready."""
    started, command = time.perf_counter(), [sys.executable, *arguments]
    if "serve" not in arguments:
        subprocess.run(command, cwd=scratch, stdout=subprocess.DEVNULL, check=True)
        return time.perf_counter() - started
    with subprocess.Popen(command, cwd=scratch, stdout=subprocess.PIPE) as server:
        try:
            if not (server.stdout and server.stdout.readline()):
                raise RuntimeError("`serve` did not start")
            return time.perf_counter() - started
        finally:
            server.terminate()


def _remove_new_files(scratch: Path) -> None:
    for path in scratch.glob("new-*"):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def _calls(scratch: Path, rows: int, rounds: int) -> list[Row]:
    empty, full = _TENSORS.format("state", "zeros", rows), _TENSORS.format("state", "ones", rows)
    table: list[Row] = []

    def add(
        title: str, prepare: str, name: str, work: str, peer: _Call, target: float | None = None
    ) -> Timings:
        ours = _Call(_OURS, f"from spaces import {name}", work)
        timings = _race_calls([ours, peer], prepare, scratch, rounds)
        table.append(Row.of(title, timings, _OURS, peer.name, target))
        return timings

    def add_load(path: str, peer: _Call, target: float | None = None) -> Timings:
        title = f"First `load` of {_KINDS[path]}"
        return add(title, empty, "load", f"load(state, {path!r})", peer, target)

    copy = _COPY.format("load_file('model.safetensors')")
    peer = _Call("`load_file` and a copy", "from safetensors.torch import load_file", copy)
    timings = add_load("model.safetensors", peer, 0.6)
    title = "The same, after `from spaces import load`"
    table.append(Row.of(title, timings, _OURS_IMPORTED, peer.name, 0.6))

    copy = _COPY.format("torch.load('model.pt', mmap=True)")
    add_load("model.pt", _Call("`torch.load` with `mmap`, and a copy", "", copy))

    imports = "import torch.distributed.checkpoint as dcp"
    add_load("ours", _Call("`dcp.load`", imports, "dcp.load(state, checkpoint_id='ours')"))

    peer = _Call("`from_pretrained`, which only maps the file", "", _FROM_PRETRAINED)
    add(f"First `load` of {_KINDS['folder']}", _TRANSFORMERS, "load", _INTO_MODEL, peer)

    peer = _Call("`torch.save` with an fsync", "", _TORCH_SAVE)
    add("First `save`", full, "save", "save(state, f'new-{os.getpid()}')", peer)

    peer = _Call("a new gloo group", "import torch.distributed as dist", _GLOO)
    both = empty + _TENSORS.format("sources", "ones", rows)
    add("First `Spaces()`, register and pull", both, "Spaces", _PULL, peer)
    return table


def _commands(scratch: Path, count: int, rounds: int) -> list[Row]:
    """The commands from `get` on make tensors, so they import torch."""
    spaces.save({f"w{at}": torch.ones(16, 16) for at in range(count)}, scratch / "many")
    with spaces.Spaces() as space:
        space.register("w", torch.ones(8))
        running = f"{space.address} --token {space.token}"
        quick = {f"`ls` of {kind}": f"ls {name}" for name, kind in _KINDS.items()}
        checks = {f"`verify` of {kind}": f"verify {name}" for name, kind in _KINDS.items()}
        others = {
            f"`ls` of {count:,} tensors": "ls many",
            f"`verify` of {count:,} tensors": "verify many",
            "`--help`": "--help",
            "`ls` of a space": f"ls {running}",
            "`get` from a space": f"get {running} w",
            "`get` from our checkpoint": "get ours w0",
            "`export` of our checkpoint": "export ours new-folder",
            "`serve` of our checkpoint, until it is ready": "serve ours",
            f"`diff` of {count:,} tensors": "diff many many",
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
    """On the same files. `verify`, `export`, `serve` and `diff` read every byte."""
    rows, count, rounds = (1, 20, 2) if smoke else (1024, 20_000, 3)
    with tempfile.TemporaryDirectory(prefix="spaces-first-") as scratch:
        _write_files(Path(scratch), rows)
        return _commands(Path(scratch), count, rounds)
