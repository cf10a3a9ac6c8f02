"""Writes the folder of safetensors files that Hugging Face's `from_pretrained` opens.

The safetensors library needs all of a file's tensors in memory at once, so the format is written
here: a length, a JSON header, and the tensors' bytes with no gaps.
"""

from __future__ import annotations

import fnmatch
import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from spaces.adapters import companions, configs
from spaces.adapters.huggingface import CONFIG, GENERATION_CONFIG
from spaces.checkpoint.assignment import Assignment
from spaces.checkpoint.writers.base import CheckpointWriter, IndexContents, Write, WriteChunk
from spaces.sources.formats import DCP_INDEX
from spaces.sources.safetensors import header as safetensors_header
from spaces.sources.safetensors.header import BUCKET_SHARD, DTYPES, METADATA, SAFETENSORS_INDEX
from spaces.storage import files
from spaces.storage.base import Bytes
from spaces.storage.local import LocalPath
from spaces_core.dtypes import ITEMSIZE, VALUE
from spaces_core.errors import CheckpointError, DtypeError, LayoutError
from spaces_core.geometry.boxes import Shape
from spaces_core.wording import abbreviate

SHARD_BYTES = 5 * 10**9

_SINGLE = "model.safetensors"
_CONFIGS = (CONFIG, GENERATION_CONFIG, "adapter_config.json")
_OWN_FILES = (_SINGLE, SAFETENSORS_INDEX, "model-*-of-*.safetensors")


class SafetensorsWriter(CheckpointWriter):
    has_chunks, index_name = False, SAFETENSORS_INDEX
    # Patterns of the files that must not be in the folder. `load` prefers a DCP checkpoint.
    other_weights: ClassVar[Sequence[str]] = (DCP_INDEX, "__*.metadata")

    def prepare(
        self, chosen: Assignment, save_id: str, admit: Callable[[], None] = lambda: None
    ) -> None:
        if not chosen.contents or METADATA in chosen.contents:
            raise LayoutError(f"safetensors needs at least one tensor, and none named {METADATA}.")
        unfit = [
            f"{key!r} ({'not a tensor' if meta.dtype == VALUE else meta.dtype})"
            for key, meta in chosen.contents.items()
            if meta.dtype not in DTYPES
        ]
        if unfit:
            raise DtypeError(
                f"safetensors cannot hold {abbreviate(unfit)}. Leave them out, or use the DCP "
                "format."
            )
        self._refuse_other_weights(self.folder.names())
        # This comes before the next check, since it clears the shards of a save that died midway.
        super().prepare(chosen, save_id, admit)
        self._refuse_to_overwrite()

    def order(self, writes: list[Write]) -> list[Write]:
        """The widest elements first, which aligns every tensor for a reader that maps the file."""
        return sorted(writes, key=lambda write: -ITEMSIZE[write.meta.dtype])

    def write(
        self, save_id: str, rank: int, writes: Sequence[Write], batches: Iterator[list[WriteChunk]]
    ) -> list[tuple[int, list[str]]]:
        """Gives each file's size and keys."""
        shards: list[dict[str, tuple[Shape, str]]] = []
        sizes: list[int] = []
        for write in writes:
            nbytes = write.nbytes
            if not shards or sizes[-1] + nbytes > SHARD_BYTES:
                shards.append({})
                sizes.append(0)
            shards[-1][write.key] = write.meta[:2]
            sizes[-1] += nbytes
        shard_of = [number for number, shard in enumerate(shards) for _ in shard]
        parts = (
            (number, [chunk.data for chunk in chunks])
            for batch in batches
            for number, chunks in itertools.groupby(batch, lambda chunk: shard_of[chunk.write])
        )
        report = []
        for number, group in itertools.groupby(parts, lambda part: part[0]):
            head: list[Sequence[Bytes]] = [[safetensors_header.encode(shards[number])]]
            data = itertools.chain(head, (part for _, part in group))
            file = self.folder / self._first_name(save_id, rank, number)
            report.append((file.write(data, sizes[number]), list(shards[number])))
        return report

    def _commit(self, contents: IndexContents, reports: Sequence[Any]) -> None:
        self._refuse_to_overwrite()
        keys: dict[str, list[str]] = {}
        for rank, report in enumerate(reports):
            for number, (size, own) in enumerate(report):
                name = self._first_name(self.claim.save_id, rank, number)
                self._check_arrived(name, size, rank)
                keys[name] = own
        self._add_files(contents)

        def index(names: dict[str, str]) -> bytes:
            weights = {key: names.get(name, name) for name in keys for key in keys[name]}
            listing = {"metadata": {"total_size": contents.chosen.nbytes}, "weight_map": weights}
            return json.dumps(listing, indent=2, sort_keys=True).encode()

        if not isinstance(self.folder, LocalPath):
            self.claim.fill(index({}))
            self._publish(BUCKET_SHARD)
        elif len(keys) == 1:
            files.rename(self.folder.path / name, _SINGLE)
            files.sync_folder(self.folder.path)
        else:
            names = {
                name: f"model-{number:05}-of-{len(keys):05}.safetensors"
                for number, name in enumerate(keys, 1)
            }
            # The index is written first, so that it tells which shards to remove if this save
            # dies. It is named last: until then, no reader takes the folder for a model.
            self.claim.fill(index(names))
            for name, final in names.items():
                files.rename(self.folder.path / name, final)
            self.claim.publish()

    def _add_files(self, contents: IndexContents) -> None:
        """Write what must be beside the weights by the time that they appear."""

    def _first_name(self, save_id: str, rank: int, number: int) -> str:
        stem = f"model-{rank}-{number}.{save_id}"
        return f".{stem}.tmp" if isinstance(self.folder, LocalPath) else f"{stem}.safetensors"

    def _refuse_to_overwrite(self) -> None:
        # A listing is fresh, where a look-up by name may be answered from this host's cache.
        names = self.folder.names()
        self._refuse_other_weights(names)
        found = _matching(names, _OWN_FILES)
        if found:
            raise CheckpointError(
                f"{self.folder} already holds {abbreviate(found)}, and safetensors files cannot be "
                "replaced atomically. Remove them, or choose another folder."
            )

    def _refuse_other_weights(self, names: list[str]) -> None:
        own = {*_matching(names, _OWN_FILES), *filter(BUCKET_SHARD.fullmatch, names)}
        found = [name for name in _matching(names, self.other_weights) if name not in own]
        if found:
            raise CheckpointError(
                f"{self.folder} already holds other weights: {abbreviate(found)}. A folder is read "
                "as one model. Remove them, or choose another folder."
            )


def _matching(names: list[str], patterns: Sequence[str]) -> list[str]:
    return sorted({name for pattern in patterns for name in fnmatch.filter(names, pattern)})


class HuggingFaceWriter(SafetensorsWriter):
    """Also writes the config files, as `save_pretrained` does, and the model's tokenizer."""

    # The new config would replace the one that belongs to any of these.
    other_weights = (
        *SafetensorsWriter.other_weights,
        "[!.]*.safetensors",
        "[!.]*.safetensors.index*.json",
        "[!.]*.gguf",
        "*pytorch_model*.bin*",
        "adapter_model.bin",
        "tf_model*.h5",
        "flax_model*.msgpack",
    )

    def _add_files(self, contents: IndexContents) -> None:
        texts, others = checked_files(contents.models.get("", {}))
        if CONFIG in texts:
            texts[CONFIG] = configs.for_export(texts[CONFIG], contents.chosen.contents.values())
        if others and (self.folder / companions.TOKENIZER_CONFIG).exists():
            # The user has saved a tokenizer here, which must not be mixed with another.
            others = {name: data for name, data in others.items() if "processor" in name}
        # The tokenizer's config comes last, so that an export that was cut short can be repeated.
        for name in sorted(others, key=lambda name: name == companions.TOKENIZER_CONFIG):
            if not (self.folder / name).exists():
                self._add(name, others[name])
        for name, text in texts.items():
            self._add(name, text.encode(errors="replace"))

    def _add(self, name: str, data: bytes) -> None:
        file = self.folder / name
        if isinstance(file, LocalPath):
            file.path.parent.mkdir(exist_ok=True)
        file.replace(data)


def checked_files(given: Mapping[str, str]) -> tuple[dict[str, str], dict[str, bytes]]:
    """A model's config files and its companions. Their names may come from outside."""
    for name, text in given.items():
        if name not in (*_CONFIGS, companions.PACKED) or not isinstance(text, str):
            raise CheckpointError(
                f"The model is recorded with a file named {str(name)[:100]!r}, which is not a "
                "config that this library saves. The source is damaged, or was tampered with."
            )
    texts = dict(given)
    packed = texts.pop(companions.PACKED, None)
    return texts, {} if packed is None else companions.unpack(packed)
