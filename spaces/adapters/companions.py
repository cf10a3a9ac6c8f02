"""The files that a model needs beside its weights: its tokenizer, processor and chat templates.

A model keeps those of the folder that it came from. Checkpoints and spaces pass their bytes on, and
never a path, so an export needs no access to that folder. Code is never among them.
"""

from __future__ import annotations

import base64
import os
import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgpack

from spaces_core.documents import read_file
from spaces_core.errors import CheckpointError, SettingError, SpacesError
from spaces_core.limits import check_amount
from spaces_core.wording import warn

# Among a model's config files, the entry that holds all its companions, as `Companions.packed`.
PACKED = "companions"
MAX_FILES, MAX_BYTES = 256, 128 << 20

TOKENIZER_CONFIG = "tokenizer_config.json"

_FOLDER = re.compile(r"additional_chat_templates|[a-z_]{1,40}_tokenizer")
_FILE = re.compile(
    r"(?=\w[\w.-]{0,99}\Z)(?!.*\.index\.json\Z)"
    r"(.*(token|vocab|merges|processor|chat_template).*\.(json|txt)"
    r"|.*\.(jinja|model|spm|tiktoken|tokenizer|codes)|tokenizer\.model\.v\w+"
    r"|(tekken|normalizer|emoji|byte_maps|word_shape|word_pronunciation)\.json|dict\.txt)",
    re.ASCII,
)
_LEGACY = ("special_tokens_map.json", "added_tokens.json")
_BLOCK_BYTES = 16 << 10
_ATTRIBUTE = "_spaces_companions"

Files = Mapping[str, bytes | bytearray]


def is_companion(name: object) -> bool:
    """Whether a name, which may come from outside, is one that an export may write."""
    if not isinstance(name, str):
        return False
    folder, slash, file = name.rpartition("/")
    return bool(_FILE.fullmatch(file) and (not slash or _FOLDER.fullmatch(folder)))


def collect(names_in: Callable[[str], Iterable[str]], read: Callable[[str], bytes]) -> Files:
    """Read a folder's companions. Both functions take a path inside the folder."""
    names = sorted(names_in(""))
    for folder in list(filter(_FOLDER.fullmatch, names))[:MAX_FILES]:
        names += (f"{folder}/{name}" for name in sorted(names_in(folder)))
    names = list(filter(is_companion, names))
    check_amount(len(names), MAX_FILES, "The tokenizer", "files")
    files: dict[str, bytes] = {}
    for name in names:
        with suppress(IsADirectoryError):
            files[name] = read(name)
        check_amount(sum(map(len, files.values())), MAX_BYTES, "The tokenizer", "bytes or more")
    if b'"added_tokens_decoder"' in files.get(TOKENIZER_CONFIG, b""):
        # transformers ignores these here. But if the user saves a changed tokenizer into the
        # export, they would stay, and override its special tokens.
        return {name: data for name, data in files.items() if name not in _LEGACY}
    return files


def pack(files: Files, *, compress: bool = False) -> str:
    """The files as one text, which can go wherever a config's text goes."""
    return base64.b64encode(zlib.compress(msgpack.packb(files), int(compress))).decode()


def unpack(text: str) -> dict[str, bytes]:
    """The files of `pack`. The text may come from outside."""
    what, stream = "The record of the model's tokenizer", zlib.decompressobj()
    try:
        data, packed = bytearray(), base64.b64decode(text, validate=True)
        # A block grows by at most a thousand times.
        for start in range(0, len(packed), _BLOCK_BYTES):
            data += stream.decompress(packed[start : start + _BLOCK_BYTES])
            # The names take room too.
            check_amount(len(data), MAX_BYTES + (1 << 20), what, "bytes or more")
        files = msgpack.unpackb(data, max_map_len=MAX_FILES, max_array_len=0, object_hook=_flat)
        if not stream.eof or not isinstance(files, dict):
            raise ValueError("it is cut short")
    except SpacesError:
        raise
    except (ValueError, TypeError, zlib.error) as error:
        raise CheckpointError(
            f"{what} is damaged: {error}. Pass --config with the model's folder."
        ) from None
    return files


def _flat(files: dict[Any, Any]) -> dict[Any, Any]:
    for name, data in files.items():
        if not is_companion(name) or not isinstance(data, bytes):
            raise ValueError(f"{name[:100]!r} is not a tokenizer's file")
    return files


class Companions:
    """One model's files, which never change. They come as `Files` or as the text of `pack`."""

    def __init__(self, given: Files | str) -> None:
        self._packed = given if isinstance(given, str) else None
        self._files = None if isinstance(given, str) else given

    def packed(self) -> str:
        if self._packed is None:
            self._packed = pack(self._files or {}, compress=True)
        return self._packed

    def files(self) -> Mapping[str, bytearray]:
        """The files in memory that can be published."""
        given = unpack(self.packed()) if self._files is None else self._files
        self._files = files = {
            name: data if isinstance(data, bytearray) else bytearray(data)
            for name, data in given.items()
        }
        return files

    def __deepcopy__(self, _: object) -> Companions:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model must open where this library is not installed."""
        return bool, ()


def keep(model: Any, given: Files | str) -> None:
    if given:
        vars(model)[_ATTRIBUTE] = Companions(given)


def keep_from(model: Any, where: object, read: Callable[[], Files]) -> None:
    """Give a model the files that `read` finds. Training does not need them, so it never raises."""
    try:
        keep(model, read())
    except (OSError, SpacesError) as error:
        vars(model)[_ATTRIBUTE] = Companions({})
        warn(f"The tokenizer in {where} cannot be read, so exports will lack it: {error}")


def kept(model: Any) -> Companions | None:
    return vars(model).get(_ATTRIBUTE) or None


def of(model: Any) -> Companions | None:
    """The files that a load has given the model, or else those where `from_pretrained` found it."""
    # Only from_pretrained sets these, and it removes the first if it dequantizes. Another model's
    # path may be any text from a config.json.
    is_pretrained = hasattr(model, "_weight_conversions") or "is_quantized" in vars(model)
    if kept(model) is None and is_pretrained and model.name_or_path:
        keep_from(model, model.name_or_path, partial(_at_origin, str(model.name_or_path)))
    return kept(model)


def _at_origin(name: str) -> Files:
    """The companions in a folder, or those of a model in this host's cache of the Hub."""
    if os.path.isdir(name):
        return _in_folder(Path(name))
    from huggingface_hub.constants import HF_HUB_CACHE

    snapshots = Path(HF_HUB_CACHE, "models--" + name.replace("/", "--"), "snapshots")
    found: dict[str, bytes | bytearray] = {}
    for folder in sorted(snapshots.glob("*")):
        for file, data in _in_folder(folder).items():
            if found.setdefault(file, data) != data:
                raise SettingError(
                    f"The cache has several revisions of {file}, and the model does not say which "
                    "is its own. Give from_pretrained the folder that snapshot_download returns."
                )
    return found


def _in_folder(folder: Path) -> Files:
    def names_in(inner: str) -> list[str]:
        return os.listdir(folder / inner) if (folder / inner).is_dir() else []

    return collect(names_in, lambda name: read_file(folder / name))
