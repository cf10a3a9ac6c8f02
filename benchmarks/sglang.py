"""An update of SGLang, beside its own updates from disk and from tensors.

It needs SGLang on the path, and takes the stand-ins for a GPU from the tests. The trainer is the
process that holds the engine, which is the only place where `update_weights_from_tensor` works.
"""

from __future__ import annotations

import importlib
import multiprocessing
import os
import tempfile
from typing import Any

import torch

import spaces
from benchmarks.harness import Row, Table, Timings, race
from spaces.integrations.sglang import update, verify

_DISK = "`save_pretrained`, `update_weights_from_disk`"
# A trainer that gathers its shards has new tensors each time, which SGLang copies to shared memory.
_NEW = "`update_weights_from_tensor`, new tensors"
_SHARED = "`update_weights_from_tensor`, tensors already in shared memory"


def _llama(smoke: bool) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    width, layers, words = (256, 2, 512) if smoke else (1024, 24, 49152)
    sizes = {"hidden_size": width, "intermediate_size": width * 3, "vocab_size": words}
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": max(2, width // 256)}
    config = LlamaConfig(num_hidden_layers=layers, tie_word_embeddings=True, **sizes, **heads)
    config.architectures = ["LlamaForCausalLM"]
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def _start(me: Any, folder: str, workers: int, smoke: bool) -> None:
    engines = importlib.import_module("tests.frameworks.sglang.engines")
    _llama(smoke).config.save_pretrained(folder)
    engines.count_bytes(me, folder)
    options = {"dtype": "bfloat16", "load_format": "dummy", "tp_size": workers}
    engines.start_offline(me, folder, options)


def _race(me: Any, folder: str, smoke: bool) -> tuple[Timings, int]:
    engine, trained = me.engine, _llama(smoke).to_empty(device="cpu")
    trained.tie_weights()
    # A descriptor for each tensor would need a call back to this process.
    torch.multiprocessing.set_sharing_strategy("file_system")
    for parameter in trained.parameters():
        parameter.data.view(torch.int16).random_(1 << 13)
    spaces.init_distributed("gloo")
    with spaces.Spaces() as live, spaces.Spaces("frozen") as frozen:
        live.register_module(trained)

        def from_snapshot() -> None:
            frozen.snapshot(trained)
            update(engine)

        def from_disk() -> None:
            trained.save_pretrained(folder)
            engine.update_weights_from_disk(folder, "auto")

        new: list[tuple[str, torch.Tensor]] = []
        shared = [(n, one.data.clone().share_memory_()) for n, one in trained.named_parameters()]

        def from_tensors(tensors: list[tuple[str, torch.Tensor]]) -> None:
            engine.begin_weight_update()
            engine.update_weights_from_tensor(tensors)
            engine.end_weight_update()

        def reset(name: str) -> None:
            """As in a long run, the plan is made. Then each tensor gets a new first element."""
            for _ in range({"live": 1, "snapshot": 2}.get(name, 0)):
                frozen.snapshot(trained)
                update(engine, (live if name == "live" else frozen).address)
            with live.update():
                for parameter, (_, copy) in zip(trained.parameters(), shared):
                    copy.view(-1)[0] = parameter.data.view(-1)[0] = torch.rand(())
            new[:] = [(key, one.clone()) for key, one in shared] if name == _NEW else []

        contenders = {"live": lambda: update(engine), "snapshot": from_snapshot, _DISK: from_disk}
        contenders |= {_NEW: lambda: from_tensors(new), _SHARED: lambda: from_tensors(shared)}
        timings = race(contenders, 2 if smoke else 4, reset, lambda _: verify(engine, live.address))
    return timings, sum(tensor.nbytes for _, tensor in shared)


def updates(smoke: bool) -> Table:
    """A Llama of 680 MB in bf16. After each turn, `verify` checks all of the engine's weights."""
    engines = importlib.import_module("tests.frameworks.sglang.engines")
    ranks = importlib.import_module("tests.ranks")
    rows, notes = [], []
    for workers in 1, 2:
        with tempfile.TemporaryDirectory(prefix="spaces-sglang-") as folder:
            token = os.environ.get("SPACES_TOKEN") or os.urandom(16).hex()
            process = ranks.Process(multiprocessing.get_context("spawn"), SPACES_TOKEN=token)
            try:
                process.run(_start, folder, workers, smoke)
                timings, nbytes = process.run(_race, folder, smoke)
                share = max(engines.last_moved(folder)) / nbytes
                process.run(lambda me: me.engine.shutdown())
            finally:
                process.kill()
        work = f"SGLang update, {nbytes / 1e6:.0f} MB, TP {workers}"
        for how in "live", "snapshot":
            for baseline, target in (_DISK, 10), (_NEW, 2), (_SHARED, 2):
                rows.append(Row.of(f"{work}, {how}", timings, how, baseline, target))
        if workers == 2:
            verdict = "met" if share <= 0.6 else "**missed**"
            notes.append(
                f"At TP 2 a worker moves {share:.3f} of the model. Target: 0.6, {verdict}."
            )
    return Table.of(rows)._replace(notes=notes)
