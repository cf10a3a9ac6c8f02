"""Writes a checkpoint or a running space as a Hugging Face folder, from this process alone."""

from __future__ import annotations

import json
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import torch

from spaces.adapters import configs, huggingface, precision
from spaces.adapters.conversions import padding, windows
from spaces.adapters.peft import ADAPTER_CONFIG
from spaces.adapters.scales import is_quantized
from spaces.checkpoint import assignment
from spaces.checkpoint.assignment import LocalTensorMeta
from spaces.checkpoint.save.batches import WriteBatcher
from spaces.checkpoint.save.task import SaveTask
from spaces.checkpoint.writers.adapter import AdapterWriter
from spaces.checkpoint.writers.base import IndexContents, Write, WriteChunk
from spaces.checkpoint.writers.safetensors import HuggingFaceWriter, checked_files
from spaces.sources.source import Source
from spaces.storage.base import Location
from spaces_client.plan.views import View
from spaces_core.device.copying import copy_all
from spaces_core.device.devices import CPU
from spaces_core.dtypes import dtype_name
from spaces_core.errors import LayoutError, SettingError, TensorNotFoundError
from spaces_core.geometry.boxes import Box
from spaces_core.host.tensors import part_of, torch_dtype
from spaces_core.threads.prefetch import prefetch
from spaces_core.wording import abbreviate


class ModelExport(NamedTuple):
    """What goes into a Hugging Face folder. To read, its source has to be a pin on the views."""

    source: Source
    # What to write under each key.
    views: Mapping[str, View]
    # The text of the config files, by their names, and the packed companions.
    files: Mapping[str, str]
    dtype: torch.dtype | None = None
    # For each model that is only a part of the views, the text of its config by its keys' prefix.
    inner_configs: Mapping[str, str] = {}

    @property
    def is_adapter(self) -> bool:
        """Whether the views are a PEFT adapter under the keys of its file."""
        return ADAPTER_CONFIG in self.files and all(k.startswith("base_model.") for k in self.views)

    def as_pretrained(self, *, is_partial: bool, is_arranged: bool = False) -> ModelExport:
        """Rearrange the views as `save_pretrained` would for the model of the config.

        `is_partial` says that the user has left tensors out on purpose, and `is_arranged` that the
        views come from a model's files, and so only need the checks.
        """
        source, model = self.source, self._model()

        def are_one(*keys: str) -> bool:
            """Equal values count too, as stock DCP saves a tied tensor under each key."""
            one, other = (self.views[key] for key in keys)
            identity = source.catalog(fresh=False).identity
            return identity(one) == identity(other) or source.same_values(one, other)

        needed = model.state_dict().keys() - huggingface.ties(model).keys()
        if needed.isdisjoint(self.views) and not huggingface.own_keys(model, self.views):
            raise LayoutError(
                f"{type(model).__name__} has keys such as {min(needed)!r}, but {source} has "
                f"{min(self.views)!r}. Check --prefix and the config."
            )
        if not is_partial:
            self._check_complete(model)
        if is_arranged:
            return self
        return self._replace(views=huggingface.to_files(model, self.views, are_one))

    def _model(self) -> Any:
        return huggingface.without_weights(self.files[huggingface.CONFIG], len(self.views))

    def check_complete(self) -> None:
        """Raise if the config describes a model of which the views are only a part."""
        if huggingface.CONFIG not in self.files:
            return
        with suppress(SettingError):
            self._check_complete(self._model())

    def _check_complete(self, model: Any) -> None:
        # A quantized model's files have keys that its config alone does not tell.
        if is_quantized(getattr(model.config, "quantization_config", None), self.views.values()):
            return
        if missing := huggingface.missing_keys(model, self.views):
            raise TensorNotFoundError(
                f"{self.source} lacks {abbreviate(missing)}, which from_pretrained would make up "
                f"for {type(model).__name__}. Check --prefix and the config, and let a starting "
                "job finish publishing. To leave weights out on purpose, name them with --exclude."
            )

    def write(self, folder: Location, progress: Callable[[int, int], object]) -> int:
        """Write the folder, and give the tensors' bytes. A failure leaves all weights or none."""
        task = SaveTask(folder)
        # The writer would refuse a bad file too, but only after all the weights.
        checked_files(self.files)
        # The keys that come from one tensor follow each other, so that it is read once.
        keys = sorted(self.views, key=lambda k: [p.info.name for p in self.views[k].parts[:1]])
        metas = self._metas(keys)
        files = self._files(metas)

        def run() -> int:
            task.begin()
            with closing(
                (AdapterWriter if self.is_adapter else HuggingFaceWriter)(folder)
            ) as writer:
                return self._write(writer, task, metas, files, progress)

        try:
            task.start(run)
            return int(task.result())
        except BaseException as error:
            task.stop(error)
            raise

    def _write(
        self,
        writer: HuggingFaceWriter,
        task: SaveTask,
        metas: dict[str, LocalTensorMeta],
        files: Mapping[str, str],
        progress: Callable[[int, int], object],
    ) -> int:
        chosen = assignment.assign(assignment.agree([metas]), 1, assignment.majority)
        save_id = secrets.token_hex(8)
        writer.prepare(chosen, save_id)
        writes = writer.order([Write(key, metas[key], box) for key, box in chosen.writes[0]])
        source, catalog = self.source, self.source.catalog(fresh=False)
        # Where a part of a tensor takes as long as all of it, each tensor is read once and kept.
        read_whole = lru_cache(1)(lambda name: source.read([catalog.whole(name)])[0])

        def fetch(wanted: Sequence[tuple[str, Box, torch.Tensor]]) -> None:
            views = [self.views[key].crop(box) for key, box, _ in wanted]
            buffers = [buffer for _, _, buffer in wanted]
            for view, buffer in zip(views, buffers):
                if padding(view):
                    buffer.zero_()
            if source.reads_parts:
                source.read(views, buffers)
                return
            for name, box, window in chain.from_iterable(map(windows, views, buffers)):
                tensor = read_whole(name)
                copy_all([(window, part_of(tensor, Box.whole(tuple(tensor.shape)), box))])

        def counted(batches: Iterator[list[WriteChunk]]) -> Iterator[list[WriteChunk]]:
            done = 0
            for batch in batches:
                task.check()
                yield batch
                done += sum(len(chunk.data) for chunk in batch)
                progress(done, chosen.nbytes)

        batcher = WriteBatcher(writes, fetch, {}, {}, CPU)
        with closing(prefetch(batcher.batches(), "spaces-save")) as batches:
            report = writer.write(save_id, 0, writes, counted(batches))
        task.check()
        writer.commit(IndexContents(chosen, {}, {"": files}), [report])
        return chosen.nbytes

    def _metas(self, keys: Sequence[str]) -> dict[str, LocalTensorMeta]:
        kept, metas = self._kept_in_float32(self.dtype), {}
        for key in keys:
            view = self.views[key]
            dtype = precision.narrowed(torch_dtype(view.dtype), self.dtype, is_kept=key in kept)
            metas[key] = LocalTensorMeta(view.shape, dtype_name(dtype), [Box.whole(view.shape)])
        return metas

    def _kept_in_float32(self, dtype: torch.dtype | None) -> set[str]:
        """The keys that `from_pretrained` holds in float32 if it is asked for this dtype."""
        if not precision.narrows(dtype):
            return set()
        texts = dict(self.inner_configs)
        if huggingface.CONFIG in self.files:
            texts[""] = self.files[huggingface.CONFIG]
        kept, unknown = set[str](), set(self.views)
        for prefix, config in texts.items():
            model = huggingface.nearest_model(config, len(self.views))
            if model is None:
                continue
            keys = [key.removeprefix(prefix) for key in self.views if key.startswith(prefix)]
            filled = huggingface.own_keys(model, keys)
            own = {key: filled.get(key, [key]) for key in keys}
            wide = set(precision.kept_by_model(model, chain(*own.values()), dtype))
            kept.update(prefix + key for key in keys if wide.intersection(own[key]))
            unknown.difference_update(prefix + key for key in filled)
        return kept | precision.router_keys(unknown) | precision.scale_keys(self.views)

    def _model_dtype(self, metas: Mapping[str, LocalTensorMeta]) -> torch.dtype | None:
        """The one dtype of the floats, apart from those that transformers keeps in float32."""
        if self.dtype is not None:
            return self.dtype
        dtypes = {key: torch_dtype(meta.dtype) for key, meta in metas.items()}
        floats = {dtype for dtype in dtypes.values() if dtype.is_floating_point}
        if len(floats) == 2 and torch.float32 in floats:
            (other,) = floats - {torch.float32}
            wide = {key for key, dtype in dtypes.items() if dtype is torch.float32}
            return other if wide <= self._kept_in_float32(other) else None
        return floats.pop() if len(floats) == 1 else None

    def _files(self, metas: Mapping[str, LocalTensorMeta]) -> Mapping[str, str]:
        """The config files, with the dtype of the tensors, as `from_pretrained` loads in that."""
        if huggingface.CONFIG not in self.files:
            return self.files
        try:
            config = configs.parse(self.files[huggingface.CONFIG])
        except SettingError:
            return self.files
        dtype = self._model_dtype(metas)
        name = None if dtype is None else dtype_name(dtype)
        stale = [key for key in ("dtype", "torch_dtype") if config.get(key, name) != name]
        if name is None or not stale:
            return self.files
        config |= dict.fromkeys(stale, name)
        return {**self.files, huggingface.CONFIG: json.dumps(config, indent=2) + "\n"}
