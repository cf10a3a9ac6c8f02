"""Plans `spaces export` for a checkpoint of a PEFT model, from the record that it holds."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from spaces.adapters.huggingface import CONFIG
from spaces.adapters.lora_record import RECORD, count_of
from spaces.adapters.merging import Merge, Update, fits
from spaces.adapters.peft import ADAPTER_CONFIG, check_mode
from spaces.checkpoint.exporting import ModelExport
from spaces.checkpoint.state.per_rank import OWN_BUFFERS
from spaces.cli.selection import Selection
from spaces.sources.checkpoint import CheckpointSource
from spaces.sources.merged import MergedSource
from spaces.sources.source import Source
from spaces.storage.base import DamageError, damaged
from spaces_core.documents import parse_json
from spaces_core.errors import LayoutError, SettingError, SpacesError


def plan_adapted(
    source: Source, chosen: Selection, mode: str | None, *, has_config: bool
) -> ModelExport | None:
    """None if the selection is no PEFT model of a checkpoint, and no `mode` asks for one."""
    check_mode(mode)
    models = source.catalog().models if isinstance(source, CheckpointSource) else {}
    stem, stems = chosen.prefix, [stem for stem, files in models.items() if RECORD in files]
    if stem not in stems:
        if mode is None:
            return None
        raise SettingError(
            f"Choose the PEFT model with --prefix: {', '.join(map(repr, stems))}."
            if stems
            else f"--lora needs a checkpoint that was saved with a PEFT model, which {source} is "
            "not. For a running job, take the snapshot with lora= instead."
        )
    if chosen.exclude or has_config:
        raise SettingError("A PEFT model is exported whole. Leave out --exclude and --config.")
    where = f"The record of the adapters in {source}"
    record = parse_json(models[stem][RECORD], where, DamageError)
    try:
        entry = record[mode or "adapter"]
        if isinstance(entry, str):
            raise LayoutError(entry)
        if mode == "merge":
            return _merged(source, stem, entry, models[stem + entry["prefix"]])
        names = source.catalog().names()
        saved = (n for n in names if n.startswith(stem) and not n.startswith(OWN_BUFFERS))
        if count_of(entry["name"], saved) > entry["tensors"]:
            raise LayoutError(
                f"{source} was saved by ranks with different parts of the adapter, as pipeline "
                "stages have. Load it into the whole model, and export that with spaces.save."
            )
        views = {key: source.catalog().whole(stem + own) for key, own in entry["keys"].items()}
        return ModelExport(source, views, {ADAPTER_CONFIG: entry["config"]})
    except SpacesError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise damaged(where, repr(error)) from None


def _merged(
    source: Source, stem: str, entry: Mapping[str, Any], files: Mapping[str, str]
) -> ModelExport:
    merges, whole = {}, source.catalog().whole
    for name, (base, fields) in entry["merges"].items():
        updates = [
            Update(kind, [stem + key for key in keys], *rest) for kind, keys, *rest in fields
        ]
        merges[name] = Merge(stem + base, updates)
        for update in updates:
            if not fits(update, whole(stem + base).shape, [whole(k).shape for k in update.keys]):
                raise ValueError(f"the adapter of {name!r} does not fit it")
    files = {name: text for name, text in files.items() if name != RECORD}
    if entry["unties"]:
        config = parse_json(files[CONFIG], f"The {CONFIG} of {source}", DamageError)
        for settings in (config, config.get("text_config", {})):
            if settings.get("tie_word_embeddings", settings is config):
                settings["tie_word_embeddings"] = False
        files[CONFIG] = json.dumps(config, indent=2, sort_keys=True) + "\n"
    merged = MergedSource(source, merges)
    views = {name: merged.catalog().whole(name) for name in merges}
    return ModelExport(merged, views, files).as_pretrained(is_partial=False)
