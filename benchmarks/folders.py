"""Loads of fp8, MXFP4 and .bin folders and of views, beside the usual loaders."""

from __future__ import annotations

import json
import os
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

import spaces
from benchmarks.harness import Row, State, race
from benchmarks.load import bare_read

_PRETRAINED, _TORCH = "`from_pretrained`", "`torch.load` with `mmap`, and a copy"
_BARE, _MAPPED = "a bare read and CRC-32", "safetensors' `load_file`, and a copy"
_BLOCK = 128


def _config(kind: str, smoke: bool) -> Any:
    from transformers import AutoConfig

    width = _BLOCK if smoke else 1024
    sizes = {"hidden_size": width, "num_hidden_layers": 1, "vocab_size": 1024, "head_dim": 64}
    sizes |= {"num_attention_heads": width // 64, "num_key_value_heads": 2}
    own = {
        "llama": {"intermediate_size": 16 * width},
        "qwen3_moe": {"moe_intermediate_size": max(_BLOCK, width // 2), "num_experts": 32},
        "gpt_oss": {"intermediate_size": width, "num_local_experts": 16},
    }
    return AutoConfig.for_model(kind, **sizes, **own[kind], dtype="bfloat16")


def empty_model(config: Any) -> Any:
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    return model.to_empty(device="cpu")


def _write_quantized(config: Any, folder: Path) -> None:
    """The codes and scales are random, since any take equally long."""
    model = empty_model(config)
    for tensor in model.state_dict().values():
        tensor.fill_(1)
    model.save_pretrained(folder)
    tensors: State = {}
    for key, tensor in load_file(folder / "model.safetensors").items():
        if key.endswith("_proj"):
            grid = tensor.size(0), tensor.size(2), tensor.size(1) // 32
            tensors[f"{key}_blocks"] = torch.randint(256, (*grid, 16), dtype=torch.uint8)
            tensors[f"{key}_scales"] = torch.randint(115, 125, grid, dtype=torch.uint8)
        elif key.endswith("_proj.weight") and config.model_type != "gpt_oss":
            codes = torch.randint(127, tensor.shape, dtype=torch.uint8)
            tensors[key] = codes.view(torch.float8_e4m3fn)
            tensors[f"{key}_scale_inv"] = torch.rand([n // _BLOCK for n in tensor.shape])
        else:
            tensors[key] = tensor.clone()
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    scheme = {"quant_method": "fp8", "weight_block_size": [_BLOCK, _BLOCK]}
    scheme = {"quant_method": "mxfp4"} if config.model_type == "gpt_oss" else scheme
    settings = json.loads((folder / "config.json").read_text()) | {"quantization_config": scheme}
    (folder / "config.json").write_text(json.dumps(settings))


def _dequantizing(work: str, kind: str, folder: Path, smoke: bool) -> Row:
    """Both sides build the model and get new memory for it in each turn."""
    from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config

    config, last = _config(kind, smoke), list[Any]()
    _write_quantized(config, folder)
    scheme: Any = Mxfp4Config if kind == "gpt_oss" else FineGrainedFP8Config

    def theirs() -> None:
        options = {"dtype": torch.bfloat16, "quantization_config": scheme(dequantize=True)}
        last.append(AutoModelForCausalLM.from_pretrained(folder, **options))

    def ours() -> None:
        last.append(empty_model(config))
        spaces.load(last[-1], folder)

    theirs()
    wanted = last.pop().state_dict()

    def check(name: str) -> None:
        found = last.pop().state_dict()
        if not all(torch.equal(found[key], tensor) for key, tensor in wanted.items()):
            raise RuntimeError(f"{name} loaded other values")

    timings = race({"ours": ours, _PRETRAINED: theirs}, 2 if smoke else 3, len, check)
    return Row.of(work, timings, "ours", _PRETRAINED, 2)


def _from_bin(file: Path, smoke: bool) -> list[Row]:
    state = {f"w{at}": torch.rand(64 if smoke else 1024, 1024) for at in range(2 if smoke else 64)}
    torch.save(state, file)
    target = {key: torch.zeros_like(tensor) for key, tensor in state.items()}

    def theirs() -> None:
        for key, tensor in torch.load(file, mmap=True).items():
            target[key].copy_(tensor)

    def check(name: str) -> None:
        if not all(map(torch.equal, target.values(), state.values())):
            raise RuntimeError(f"{name} loaded other bytes")

    def reset(_: str) -> None:
        for tensor in target.values():
            tensor.zero_()

    theirs()
    cores, tensors = len(os.sched_getaffinity(0)), list(target.values())
    shares = [(tensors[at::cores], file.with_name(f"bare{at}")) for at in range(cores)]
    reads = [bare_read(*share, checked=True) for share in shares]
    with ThreadPoolExecutor(cores) as pool:
        contenders = {"ours": lambda: spaces.load(target, file), _TORCH: theirs}
        contenders[_BARE] = lambda: list(pool.map(lambda read: read(), reads))
        timings = race(contenders, 2 if smoke else 7, reset, check)
    return [
        Row.of("`pytorch_model.bin` of 256 MiB, with its checksums", timings, "ours", _TORCH),
        Row.of("The same, beside reading its bytes alone", timings, "ours", _BARE),
    ]


def _rearranged(file: Path, smoke: bool) -> list[Row]:
    """The peer maps the file, and leaves the view to torch."""
    rows = 128 if smoke else 4096
    save_file({"w": torch.rand(rows, rows)}, file)
    views: dict[str, Callable[[Any], Any]] = {
        "A cast to bf16": lambda w: w,
        "Every second row": lambda w: w[::2],
        "Every second column": lambda w: w[:, ::2],
        "Each head's even rows and then its odd rows": lambda w: (
            w.reshape(-1, 64, 2, rows).transpose(1, 2).reshape(rows, rows)
        ),
    }
    return [_with_view(f"{work} of 64 MiB", view, file, smoke) for work, view in views.items()]


def _with_view(work: str, view_of: Callable[[Any], Any], file: Path, smoke: bool) -> Row:
    dtype = torch.bfloat16 if "bf16" in work else torch.float32
    wanted = view_of(load_file(file)["w"]).to(dtype, copy=True)
    target = torch.zeros_like(wanted)

    def ours() -> None:
        with spaces.open_checkpoint(file) as saved:
            mapping = {"w": view_of(saved.get_tensor("w"))}
            spaces.load({"w": target}, saved, mapping=mapping, cast=True)

    def check(name: str) -> None:
        if not torch.equal(target, wanted):
            raise RuntimeError(f"{name} loaded other bytes")

    contenders = {"ours": ours, _MAPPED: lambda: target.copy_(view_of(load_file(file)["w"]))}
    timings = race(contenders, 2 if smoke else 7, lambda _: target.zero_(), check)
    return Row.of(work, timings, "ours", _MAPPED)


def prepare_process() -> None:
    """Give torch all cores, and keep transformers' messages out of the table."""
    from transformers.utils import logging

    warnings.simplefilter("ignore")
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    logging.disable_progress_bar()  # type: ignore[no-untyped-call]


def _in_one_process(smoke: bool) -> list[Row]:
    prepare_process()
    works = {
        "llama": "Block-scaled fp8 folder into bf16",
        "qwen3_moe": "The same with 32 experts to fuse",
        "gpt_oss": "MXFP4 folder into bf16",
    }
    with tempfile.TemporaryDirectory(prefix="spaces-folders-") as scratch:
        rows = [_dequantizing(work, k, Path(scratch, k), smoke) for k, work in works.items()]
        rows += _from_bin(Path(scratch, "pytorch_model.bin"), smoke)
        return rows + _rearranged(Path(scratch, "one.safetensors"), smoke)


def folders(smoke: bool) -> list[Row]:
    """Each quantized model has about 50 million weights. The files come from the page cache."""
    return spaces.dist_run(_in_one_process, 1, (smoke,))[0]
