"""A merged export and a merged snapshot of a LoRA model, beside PEFT's own merge."""

from __future__ import annotations

import copy
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch

import spaces
from benchmarks.harness import Row, Table, Timings, extra_mib, race

_SAVE = "`merge_and_unload` and `save_pretrained`"
_COPY = "`merge_adapter`, a snapshot and `unmerge_adapter`"


def _model(width: int, layers: int, words: int) -> Any:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = {"hidden_size": width, "intermediate_size": width * 8 // 3, "vocab_size": words}
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": width // 192}
    config = LlamaConfig(num_hidden_layers=layers, tie_word_embeddings=True, **sizes, **heads)
    with torch.device("meta"):
        base = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for tensor in base.to_empty(device="cpu").state_dict().values():
        tensor.copy_(torch.randn(tensor.shape[-1]) / 50)
    base.tie_weights()
    settings = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", init_lora_weights=False)
    return get_peft_model(base, settings)


def _race(width: int, layers: int, words: int, rounds: int) -> tuple[Timings, float]:
    from safetensors.torch import load_file
    from transformers.utils import logging

    logging.disable_progress_bar()
    model, spare = _model(width, layers, words), list[Any]()
    wanted = copy.deepcopy(model).merge_and_unload().state_dict()
    key = "model.layers.1.mlp.up_proj.weight"
    with tempfile.TemporaryDirectory(prefix="spaces-lora-") as scratch, spaces.Spaces() as space:
        folder = Path(scratch, "model")

        def merge_in_place() -> None:
            """What trainers do to publish. It leaves rounding errors in the base weights."""
            spare[0].merge_adapter()
            weights = spare[0].get_base_model().state_dict().items()
            space.snapshot(
                {k.replace(".base_layer", ""): t for k, t in weights if "lora_" not in k}
            )
            spare[0].unmerge_adapter()

        def reset(name: str) -> None:
            """PEFT changes its model, so it gets a copy, which is made outside the clock."""
            shutil.rmtree(folder, ignore_errors=True)
            spare.clear()
            if name in (_SAVE, _COPY):
                spare.append(copy.deepcopy(model))

        def check(name: str) -> None:
            if name in ("export", _SAVE):
                found = load_file(folder / "model.safetensors")[key]
            else:
                found = space.get_tensor(key).local_copy()
            torch.testing.assert_close(found, wanted[key])

        contenders = {
            "export": lambda: spaces.save(model, folder, format="hf", lora="merge"),
            _SAVE: lambda: spare[0].merge_and_unload().save_pretrained(folder),
            "snapshot": lambda: space.snapshot(model, lora="merge"),
            _COPY: merge_in_place,
        }
        timings = race(contenders, rounds, reset, check)
        reset("export")
        return timings, extra_mib(contenders["export"])


def merges(smoke: bool) -> Table:
    """A Llama in bf16, with adapters of rank 16 on all its linear layers."""
    models = {"a 3 MB model": (192, 4, 512, 7), "a 720 MB model": (960, 32, 49152, 4)}
    rows, notes = [], []
    for what, sizes in ({"a tiny model": (192, 2, 64, 2)} if smoke else models).items():
        ((timings, mib),) = spaces.dist_run(_race, 1, sizes)
        rows += [
            Row.of(f"Merged export of {what}", timings, "export", _SAVE),
            Row.of(f"Merged snapshot of {what}", timings, "snapshot", _SAVE),
            Row.of(f"Merged snapshot of {what}", timings, "snapshot", _COPY),
        ]
        notes.append(f"The export of {what} takes {mib:.0f} MiB of extra memory.")
    return Table.of(rows)._replace(notes=[*notes, "Only our export syncs its file to the disk."])
