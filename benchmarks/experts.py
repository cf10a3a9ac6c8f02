"""A mixture of experts with thousands of small tensors, beside transformers' own load and save.

Each layer has 128 experts, and each of an expert's three weights has 16 KiB. So these rows measure
the cost of a tensor far more than that of a byte.
"""

from __future__ import annotations

import gc
import os
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load_file

import spaces
from benchmarks.folders import empty_model, prepare_process
from benchmarks.harness import Contenders, Row, State, Timings, race, race_reads

_PRETRAINED, _SAVE, _WRITE = "`from_pretrained`", "`save_pretrained` and a sync", "a write and sync"
_WARM, _WEIGHTS = "a warm pull", "model.safetensors"
_BY_HAND = "`load_file` and `torch.cat`"


def _model(layers: int, smoke: bool) -> Any:
    from transformers import AutoConfig

    sizes = {"hidden_size": 128, "moe_intermediate_size": 64, "vocab_size": 1024, "head_dim": 32}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"num_hidden_layers": 1 if smoke else layers, "num_experts": 8 if smoke else 128}
    model = empty_model(AutoConfig.for_model("qwen3_moe", **sizes, dtype="bfloat16"))
    model.config.architectures = [type(model).__name__]
    torch.manual_seed(0)
    for tensor in model.state_dict().values():
        tensor.uniform_()
    return model


def _check(name: str, found: State, wanted: State) -> None:
    if found.keys() != wanted.keys() or not all(torch.equal(found[k], wanted[k]) for k in wanted):
        raise RuntimeError(f"{name} gave other tensors")


def _collect(_: str) -> None:
    """Otherwise a turn pays at random for a full collection of what earlier turns have made."""
    gc.collect()


def _sync(folder: Path) -> None:
    for path in (*folder.iterdir(), folder):
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def _loads(model: Any, folder: Path, rounds: int) -> Timings:
    """Both sides build the model and get new memory for it in each turn."""
    last = list[Any]()

    def ours() -> None:
        last.append(empty_model(model.config))
        spaces.load(last[-1], folder)

    def by_hand() -> None:
        last.append(empty_model(model.config))
        own, saved = last[-1].state_dict(), load_file(folder / _WEIGHTS)
        for key, tensor in own.items():
            stem, _, kind = key.rpartition(".")
            if key in saved:
                tensor.copy_(saved[key])
                continue
            kinds = kind.split("_")[:-1]
            rows = [saved[f"{stem}.{n}.{k}_proj.weight"] for n in range(len(tensor)) for k in kinds]
            torch.cat(rows, out=tensor.flatten(0, 1))

    def check(name: str) -> None:
        _check(name, last.pop().state_dict(), model.state_dict())

    contenders = {"ours": ours, _PRETRAINED: lambda: last.append(model.from_pretrained(folder))}
    return race({**contenders, _BY_HAND: by_hand}, rounds, _collect, check)


def _exports(model: Any, saved: Path, folder: Path, rounds: int) -> Timings:
    """The third contender only writes the finished file's bytes, which no export can beat."""
    wanted, data = load_file(saved / _WEIGHTS), (saved / _WEIGHTS).read_bytes()

    def theirs() -> None:
        model.save_pretrained(folder)
        _sync(folder)

    def write() -> None:
        folder.mkdir()
        (folder / _WEIGHTS).write_bytes(data)
        _sync(folder)

    def check(name: str) -> None:
        _check(name, load_file(folder / _WEIGHTS), wanted)
        shutil.rmtree(folder)

    contenders = {"ours": lambda: spaces.save(model, folder, format="hf")}
    return race({**contenders, _SAVE: theirs, _WRITE: write}, rounds, _collect, check)


def _with_files(scratch: Path, rounds: int, smoke: bool) -> list[Row]:
    prepare_process()
    model, saved = _model(12, smoke), scratch / "saved"
    model.save_pretrained(saved)
    _sync(saved)
    count = len(load_file(saved / _WEIGHTS))
    loads, exports = _loads(model, saved, rounds), _exports(model, saved, scratch / "out", rounds)
    return [
        Row.of(f"Load a Hugging Face folder of {count:,} tensors", loads, "ours", _PRETRAINED, 4),
        Row.of("The same, beside a loader for this model alone", loads, "ours", _BY_HAND),
        Row.of("Export that model", exports, "ours", _SAVE, 1.5),
        Row.of("The same, beside writing its bytes alone", exports, "ours", _WRITE),
    ]


def _pulls(rounds: int, smoke: bool) -> tuple[Timings, int]:
    """Rank 1 publishes the model. Rank 0 pulls it under the keys of its files."""
    from transformers.core_model_loading import revert_weight_conversion

    prepare_process()
    model = _model(24, smoke)
    config, own = model.config.to_json_string(), model.state_dict()
    wanted = revert_weight_conversion(model, own) if dist.get_rank() == 0 else {}
    targets = {key: torch.zeros_like(tensor) for key, tensor in wanted.items()}
    with spaces.Spaces() as space, ExitStack() as stack:
        if space.rank == 1:
            space.register_module(model)
        dist.barrier()
        readers = [spaces.connect(space.address, space.token) for _ in range(2)]
        stack.callback(lambda: [reader.close() for reader in readers])

        def views(reader: spaces.Reader) -> Any:
            return spaces.pretrained_views({key: reader.get_tensor(key) for key in own}, config)

        def prepare(name: str) -> None:
            if name != _WARM:
                readers.pop().close()
                readers.append(spaces.connect(space.address, space.token))
            if name == "pull alone":
                ready.update(views(readers[1]))
            _collect(name)

        known, ready = views(readers[0]) if space.rank == 0 else {}, dict[str, Any]()
        contenders: Contenders = {
            "first": lambda: readers[1].pull(targets, mapping=views(readers[1])),
            "pull alone": lambda: readers[1].pull(targets, mapping=ready),
            _WARM: lambda: readers[0].pull(targets, mapping=known),
        }
        return race_reads(contenders, {}, rounds, wanted, targets, prepare), len(wanted)


def experts(smoke: bool) -> list[Row]:
    """The first pull includes `pretrained_views`, and uses a reader that has just connected."""
    rounds = 2 if smoke else 5
    with tempfile.TemporaryDirectory(prefix="spaces-experts-") as scratch:
        rows = spaces.dist_run(_with_files, 1, (Path(scratch), rounds, smoke))[0]
    timings, count = spaces.dist_run(_pulls, 2, (rounds, smoke))[0]
    work = f"First pull of {count:,} tensors through `pretrained_views`"
    return [
        *rows,
        Row.of(work, timings, "first", _WARM, 1 / 8),
        Row.of("The same, once the views have been made", timings, "pull alone", _WARM),
    ]
