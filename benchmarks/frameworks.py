"""An update of vLLM and a recovery under torchft, each beside the framework's own way."""

from __future__ import annotations

import os
import sys
import tempfile
from datetime import timedelta
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

import spaces
from benchmarks.checkpoints import model
from benchmarks.harness import Row, Table, Timings, race, slowest

_FILES, _HTTP = "`save_pretrained` and `reload_weights`", "torchft's `HTTPTransport`"
_WAIT = timedelta(seconds=120)


def vllm_update(smoke: bool) -> Table:
    """A Llama of 720 MB in bf16. vLLM runs on the tests' stand-ins for its CPU kernels."""
    from tests.vllm import engines

    with tempfile.TemporaryDirectory(prefix="spaces-vllm-") as scratch:
        variables = engines.environment(scratch)
        with mock.patch.dict(os.environ, variables), mock.patch("sys.path", [scratch, *sys.path]):
            timings = _race_updates(engines.offline, scratch, smoke)
    work = "vLLM update, from a step's end until the engine has it"
    return Table.of(
        [Row.of(f"{work}, {how}", timings, how, _FILES, 5.0) for how in ("live", "snapshot")]
    )


def _race_updates(offline: Any, folder: str, smoke: bool) -> Timings:
    from transformers import AutoModelForCausalLM, LlamaConfig

    from spaces.integrations.vllm import update

    width, layers, words = (192, 2, 512) if smoke else (960, 32, 49152)
    sizes = {"hidden_size": width, "intermediate_size": width * 8 // 3, "vocab_size": words}
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": width // 192}
    config = LlamaConfig(num_hidden_layers=layers, tie_word_embeddings=True, **sizes, **heads)
    trained = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    trained.save_pretrained(folder)
    options = {"weight_transfer_config": {"backend": "tensor_spaces"}, "skip_tokenizer_init": True}
    spaces.init_distributed("gloo")
    with (
        spaces.Spaces() as live,
        spaces.Spaces("frozen") as frozen,
        offline(folder, **options) as llm,
    ):
        live.register_module(trained)
        expected = llm.collective_rpc("compute_weight_checksums")

        def from_snapshot() -> None:
            frozen.snapshot(trained)
            update(llm)

        def from_files() -> None:
            trained.save_pretrained(folder)
            llm.collective_rpc("reload_weights")

        def reset(name: str) -> None:
            """As in a long run, the plan is made, and both snapshots' buffers are mapped."""
            for _ in range(0 if name == _FILES else 2):
                frozen.snapshot(trained)
                update(llm, (live if name == "live" else frozen).address)
            llm.collective_rpc("reset_weights")

        def check(name: str) -> None:
            if llm.collective_rpc("compute_weight_checksums") != expected:
                raise RuntimeError(f"{name} gave other weights")

        contenders = {"live": partial(update, llm), "snapshot": from_snapshot, _FILES: from_files}
        return race(contenders, 2 if smoke else 7, reset, check)


def _recoveries(width: int, layers: int, rounds: int) -> Timings:
    from torchft.checkpointing import HTTPTransport

    from spaces.integrations.torchft import SpacesTransport

    state, received = model(width, layers).state_dict(), dict[str, torch.Tensor]()
    # It would name this host as others know it.
    with mock.patch("socket.gethostname", lambda: "127.0.0.1"):
        transports = {"ours": SpacesTransport(), _HTTP: HTTPTransport(_WAIT, 0)}
        addresses = [{name: transport.metadata() for name, transport in transports.items()}]
    dist.broadcast_object_list(addresses)

    def recover(name: str) -> None:
        if dist.get_rank() == 0:
            transports[name].send_checkpoint([1], 1, state, _WAIT)
        else:
            received.update(transports[name].recv_checkpoint(0, addresses[0][name], 1, _WAIT))

    def check(name: str) -> None:
        transports[name].disallow_checkpoint()
        if dist.get_rank() and not all(torch.equal(received.pop(k), t) for k, t in state.items()):
            raise RuntimeError(f"{name} delivered other bytes")

    try:
        return race({name: partial(recover, name) for name in transports}, rounds, check=check)
    finally:
        for transport in transports.values():
            transport.shutdown()


def torchft_recovery(smoke: bool) -> Table:
    models = {"720 MB": (3000, 20, 7), "2,000 tensors, 361 MB": (300, 1000, 7)}
    rows = []
    for what, sizes in ({"a tiny model": (64, 2, 2)} if smoke else models).items():
        for routes, where in ("mapped,direct,stream", "same host"), ("stream", "on `stream`"):
            with mock.patch.dict(os.environ, SPACES_ROUTES=routes):
                timings = slowest(spaces.dist_run(_recoveries, 2, sizes))
            rows.append(Row.of(f"torchft recovery of {what}, {where}", timings, "ours", _HTTP, 2.0))
    return Table.of(rows)
