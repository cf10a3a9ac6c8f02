"""Chooses the files of a Hugging Face folder that hold the weights, as `from_pretrained` does."""

from __future__ import annotations

import fnmatch
import re
from collections import Counter
from contextlib import suppress

from spaces.sources.formats import DCP_INDEX
from spaces.sources.safetensors.header import BUCKET_SHARD, SAFETENSORS_INDEX
from spaces.storage.base import DamageError, Location, unreadable
from spaces_core.documents import parse_json
from spaces_core.errors import CheckpointError, LimitError
from spaces_core.limits import MAX_CONFIG_BYTES, MAX_INDEX_BYTES, MAX_TENSORS, check_amount

MAX_FILES = 65536

# The names that transformers, PEFT and diffusers look for, each in its library's order.
STANDARD_NAMES = (
    *("model.safetensors", SAFETENSORS_INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json"),
    *("adapter_model.safetensors", "adapter_model.bin"),
    *("diffusion_pytorch_model.safetensors.index.json", "diffusion_pytorch_model.safetensors"),
    *("diffusion_pytorch_model.bin.index.json", "diffusion_pytorch_model.bin"),
)
# A model's config, and the field by which it names the file or the index of its weights.
_CONFIG, _OWN_NAME = "config.json", "transformers_weights"
_SHARD = re.compile(r"(.*)-\d+-of-(\d+)\.safetensors")

# Each file, with the names that an index expects in it.
Listed = dict[Location, list[str] | None]


def weight_files(path: Location, names: list[str]) -> Listed:
    """The files that a folder, an index or a file stands for. `names` are those in the folder."""
    if not names and _is_file(path):
        return _listed_by(path)
    if _CONFIG in names and (chosen := _named_by_config(path / _CONFIG)):
        return _listed_by(chosen)
    # Copies made on macOS bring a hidden ._ file along for each real one.
    names = sorted(name for name in names if not name.startswith("."))
    for name in STANDARD_NAMES:
        if name in names:
            return _listed_by(path / name)
    indexes = fnmatch.filter(names, "*.safetensors.index.json")
    if len(indexes) == 1:
        return _listed_by(path / indexes[0])
    files = [n for n in fnmatch.filter(names, "*.safetensors") if not BUCKET_SHARD.fullmatch(n)]
    if not files:
        others = [name for name in names if name.endswith((".bin", ".pt", ".pth", ".ckpt"))]
        raise CheckpointError(
            f"{path} holds no checkpoint: it holds no .safetensors file and no pytorch_model.bin, "
            f"and a finished DCP save would have {path / DCP_INDEX}."
            + (f" To read a file such as {others[0]!r}, give its own path." if others else "")
        )
    check_amount(len(files), MAX_FILES, str(path), "safetensors files")
    shards = Counter(match.groups() for name in files if (match := _SHARD.fullmatch(name)))
    for (stem, total), present in shards.items():
        if present < int(total):
            raise CheckpointError(
                f"{path} holds {present} of the {int(total)} files {stem}-*-of-{total}.safetensors."
                " Copy the whole folder."
            )
    return {path / name: None for name in files}


def read_small(file: Location, most: int = MAX_CONFIG_BYTES) -> bytes:
    """All of a file, which is refused unread if it has more than `most` bytes."""
    try:
        return file.read_bytes(most)
    except CheckpointError:
        raise
    except OSError as error:
        raise unreadable(file, error) from None


def _is_file(path: Location) -> bool:
    try:
        return path.size() >= 0
    except (IsADirectoryError, FileNotFoundError):
        return False


def _named_by_config(config: Location) -> Location | None:
    """A config that cannot be read names nothing, since the weights can be loaded without it."""
    name = None
    with suppress(CheckpointError, LimitError):
        text = read_small(config)
        if _OWN_NAME.encode() in text:
            settings = parse_json(text, str(config), CheckpointError)
            name = settings.get(_OWN_NAME) if isinstance(settings, dict) else None
    return _beside(config, name) if isinstance(name, str) else None


def _listed_by(path: Location) -> Listed:
    if not path.name.lower().endswith(".json"):
        return {path: None}
    text = read_small(path, MAX_INDEX_BYTES)
    listing = parse_json(text, str(path), DamageError, most=MAX_INDEX_BYTES)
    weights = listing.get("weight_map") if isinstance(listing, dict) else None
    if not isinstance(weights, dict) or not all(isinstance(v, str) for v in weights.values()):
        raise CheckpointError(f"{path} is no index of weights: it has no weight_map of file names.")
    check_amount(len(weights), MAX_TENSORS, str(path), "tensors")
    by_name: dict[str, list[str]] = {}
    for key, name in weights.items():
        by_name.setdefault(name, []).append(key)
    check_amount(len(by_name), MAX_FILES, str(path), "files")
    files: dict[Location, list[str]] = {}
    for name, keys in by_name.items():
        files.setdefault(_beside(path, name), []).extend(keys)
    return dict(files)


def _beside(listing: Location, name: str) -> Location:
    """The file that an index or a config names. It may be a link, as in the Hub's cache."""
    steps = [step for step in name.split("/") if step != "."]
    if not steps or {"", ".."} & set(steps) or not name.isprintable() or len(name) > 1024:
        raise CheckpointError(
            f"{listing} names the file {name[:200]!r}, which is not a path inside its folder. Get "
            "the folder again from its source."
        )
    return listing.parent / "/".join(steps)
