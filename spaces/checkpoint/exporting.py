"""Writes a checkpoint or a running space as a Hugging Face folder, from this process alone."""

from __future__ import annotations

import json
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import lru_cache
from typing import NamedTuple

import torch

from spaces.adapters import huggingface
from spaces.adapters.conversions import windows
from spaces.checkpoint import assignment
from spaces.checkpoint.assignment import LocalTensorMeta
from spaces.checkpoint.formats.prefetch import prefetch
from spaces.checkpoint.formats.reader import Source
from spaces.checkpoint.formats.safetensors_writer import HuggingFaceWriter
from spaces.checkpoint.formats.writer import Contents, Write, WriteChunk
from spaces.checkpoint.storage.base import Location
from spaces.checkpoint.write.batches import WriteBatcher
from spaces.checkpoint.write.task import SaveTask
from spaces_client.plan.views import View
from spaces_core.boxes import Box
from spaces_core.dtypes import dtype_name
from spaces_core.errors import LayoutError
from spaces_core.system.copying import copy_all
from spaces_core.system.devices import CPU
from spaces_core.system.tensors import cast_dtype, part_of, same_bits, torch_dtype
from spaces_core.wording import some


class Export(NamedTuple):
    source: Source
    # What to write under each key.
    views: Mapping[str, View]
    # The text of the config files, by their names.
    files: Mapping[str, str]
    dtype: torch.dtype | None = None

    def as_pretrained(self, tell: Callable[[str], None]) -> Export:
        """With the keys that `save_pretrained` gives the model that the config describes."""
        source, model = self.source, huggingface.without_weights(self.files[huggingface.CONFIG])

        def places(key: str) -> list[object]:
            names = (part.info.name for part in self.views[key].parts)
            return [source.place_of(name, c) for name in names for c in source.tensors[name].chunks]

        def are_one(*keys: str) -> bool:
            """Stock DCP saves a tied tensor under each of its keys."""
            one, other = map(places, keys)
            return one == other or same_bits(*(source.read_view(self.views[key]) for key in keys))

        needed = model.state_dict().keys() - huggingface.ties(model).keys()
        if needed.isdisjoint(self.views):
            raise LayoutError(
                f"{type(model).__name__} has keys such as {min(needed)!r}, but {source} has "
                f"{min(self.views)!r}. Check --prefix and the config."
            )
        if missing := sorted(needed - self.views.keys()):
            tell(f"The export lacks {some(missing)}, which from_pretrained will make up.")
        views = huggingface.to_files(model, self.views, are_one)
        return self._replace(views=views)

    def write(self, folder: Location, progress: Callable[[int, int], object]) -> int:
        """Gives the tensors' bytes. A failure leaves all of the weights or none."""
        task = SaveTask(folder)

        def run() -> int:
            task.begin()
            with closing(HuggingFaceWriter(folder)) as writer:
                return self._write(writer, task, progress)

        try:
            task.start(run)
            return int(task.result())
        except BaseException as error:
            task.stop(error)
            raise

    def _write(
        self, writer: HuggingFaceWriter, task: SaveTask, progress: Callable[[int, int], object]
    ) -> int:
        # The keys that come from one tensor follow each other, so that it is read once.
        keys = sorted(self.views, key=lambda k: [p.info.name for p in self.views[k].parts[:1]])
        metas = {key: self._meta(self.views[key]) for key in keys}
        chosen = assignment.assign(assignment.agree([metas]), 1, assignment.majority)
        writer.prepare(chosen, save_id := secrets.token_hex(8))
        writes = writer.order([Write(key, metas[key], box) for key, box in chosen.writes[0]])
        whole = lru_cache(1)(self.source.read_tensor)

        def fetch(wanted: Sequence[tuple[str, Box, torch.Tensor]]) -> None:
            pairs = [(self.views[key].crop(box), into) for key, box, into in wanted]
            if self.source.reads_parts:
                return self.source.read([c for pair in pairs for c in self.source.copies(*pair)])
            for name, box, into in (window for pair in pairs for window in windows(*pair)):
                tensor = whole(name)
                copy_all([(into, part_of(tensor, Box.whole(tuple(tensor.shape)), box))])
            return None

        def counted(batches: Iterator[list[WriteChunk]]) -> Iterator[list[WriteChunk]]:
            done = 0
            for batch in batches:
                task.check()
                yield batch
                progress(done := done + sum(len(chunk.data) for chunk in batch), chosen.nbytes)

        with closing(prefetch(WriteBatcher(writes, fetch, {}, {}, CPU).batches())) as batches:
            report = writer.write(save_id, 0, writes, counted(batches))
        task.check()
        writer.commit(Contents(chosen, {}, {"": self._files(metas)}), [report])
        return chosen.nbytes

    def _meta(self, view: View) -> LocalTensorMeta:
        dtype = dtype_name(cast_dtype(torch_dtype(view.dtype), self.dtype))
        return LocalTensorMeta(view.shape, dtype, [Box.whole(view.shape)])

    def _files(self, metas: Mapping[str, LocalTensorMeta]) -> Mapping[str, str]:
        """`from_pretrained` loads in the config's dtype, so that must be the tensors'."""
        floats = {m.dtype for m in metas.values() if torch_dtype(m.dtype).is_floating_point}
        with suppress(KeyError, ValueError, AttributeError):
            (dtype,), config = floats, json.loads(self.files[huggingface.CONFIG])
            if stale := [k for k in ("dtype", "torch_dtype") if config.get(k, dtype) != dtype]:
                config |= dict.fromkeys(stale, dtype)
                return {**self.files, huggingface.CONFIG: json.dumps(config, indent=2) + "\n"}
        return self.files
