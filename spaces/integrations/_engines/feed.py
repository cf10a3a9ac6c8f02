"""`Feed`: the checkpoint that an engine loads, as it is made from what a trainer publishes."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import torch

import spaces
from spaces.adapters import huggingface
from spaces.adapters.scales import is_quantized
from spaces.binding.pretrained import file_views
from spaces.integrations._engines.heads import check_tied, setting, tied_heads
from spaces.integrations._engines.model import Model, Place, Slices, Spec
from spaces.sources.space import source_of
from spaces_client.plan.views import View
from spaces_client.tensor import views_of
from spaces_core.host.tensors import allocate, torch_dtype
from spaces_core.manifest import TensorInfo
from spaces_core.wording import abbreviate

Views = Mapping[str, spaces.RemoteTensor]
# Copies of boxes of a feed's sources, by which `verify` checks what an update has got.
Samples = list[tuple[str, Place]]

_SAMPLE_ELEMENTS = 8


class Fetch:
    """Reads a feed's sources at an update's version, and keeps a sample of all that it reads."""

    def __init__(self, pinned: spaces.Pinned, sources: Views, samples: Samples) -> None:
        self._pinned, self._sources, self.samples = pinned, sources, samples

    def __call__(self, key: str, box: Slices, out: torch.Tensor) -> torch.Tensor:
        self._pinned.read(self._sources[key][box], out)
        self.samples.append((key, sample_of(Place(box, out, ""))))
        return out

    def peek(self, views: Views) -> dict[str, torch.Tensor]:
        """Some small views of the sources, in one request. They are no samples."""
        return read_all(self._pinned, views)

    def all(self, keys: list[str], *, keep: bool = False) -> Iterator[torch.Tensor]:
        """Whole tensors in host memory, which are fetched ahead. With `keep`, they are samples."""
        for key, out in self._pinned.items(keys):
            place = Place(whole(out.shape), out, "")
            self.samples.append((key, place if keep else sample_of(place)))
            yield out


class Feed:
    """This kind passes the trainer's tensors on. Its subclasses compute some of theirs."""

    # Whether all that it reads from the space is kept whole, as samples.
    is_all_adapter = False

    def __init__(self, views: Views, heads: Views | None = None) -> None:
        # All that an update may read from the space.
        self.sources = self._views = views
        # The tensors that are sources as they are. All others come from `fill`.
        self.copied = set(views)
        found = looked_up(views).items()
        self.specs = in_order({name: Spec(v.shape, torch_dtype(v.dtype)) for name, v in found})
        # Heads that the engine ties, and that the trainer publishes as tensors of their own.
        self._heads = heads or {}

    def refresh(self, reader: spaces.Reader) -> None:
        """Check and prepare what depends on the trainer's values. The engine may still serve."""
        self.check_heads(reader)

    def check_heads(self, reader: spaces.Reader) -> None:
        for head in self._heads:
            check_tied(reader, {**self._views, **self._heads}, head)

    def start(self, fetch: Fetch) -> None:
        """Begin one version's reads."""

    def end(self) -> None:
        """Let go of what `start` and `fill` have kept."""

    def fill(self, name: str, box: Slices, out: torch.Tensor, fetch: Fetch) -> None:
        """Write a box of one of `specs` into a tensor of its shape and dtype."""
        fetch(name, box, out)

    def read(self, name: str, box: Slices, device: torch.device, fetch: Fetch) -> torch.Tensor:
        out = allocate(shape_of(box), self.specs[name].dtype, device)
        self.fill(name, box, out, fetch)
        return out


def looked_up(views: Views) -> dict[str, View]:
    """The shapes, dtypes and parts of some views, for which it asks the holders only once."""
    if not views:
        return {}
    listed = list(views.values())
    return dict(zip(views, views_of(listed, source_of(listed[0]).begin())))


def read_all(source: spaces.Reader | spaces.Pinned, views: Views) -> dict[str, torch.Tensor]:
    found = {n: torch.empty(v.shape, dtype=v.dtype, device="cpu") for n, v in views.items()}
    if found:
        source.pull(found, mapping=views)
    return found


def in_order(specs: Mapping[str, Spec]) -> dict[str, Spec]:
    """Sort by layer, as a loader may hold a layer's tensors back until it has all of them."""
    names = sorted(specs, key=partial(re.sub, r"\d+", lambda number: number[0].zfill(9)))
    return {name: specs[name] for name in names}


def whole(shape: tuple[int, ...]) -> Slices:
    return tuple(slice(0, length) for length in shape)


def shape_of(box: Slices) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in box)


def start_of(box: Slices, most: int = _SAMPLE_ELEMENTS) -> Slices:
    """The first few elements of a box."""
    lengths = [*[1] * (len(box) - 1), most]
    return tuple(slice(s.start, min(s.stop, s.start + n)) for s, n in zip(box, lengths))


def sample_of(place: Place) -> Place:
    """A copy of the first few elements. The tensor's rows may be shorter than the box's."""
    box = start_of(place.box, min(_SAMPLE_ELEMENTS, (1, *place.tensor.shape)[-1]))
    count = math.prod(shape_of(box))
    return Place(box, place.tensor[start_of(whole(place.tensor.shape), count)].clone(), "")


def has_codes(model: Model, tensors: Iterable[View | TensorInfo]) -> bool:
    """Whether the engine's checkpoint is quantized, and these tensors are too."""
    return is_quantized(setting(model.config, "quantization_config"), tensors)


@lru_cache(1)
def skeleton(config: str, tensors: int) -> Any:
    """The transformers model of a config, with no weights. None if transformers lacks it."""
    with suppress(spaces.SettingError):
        return huggingface.without_weights(config, tensors)
    return None


def plain_feed(views: Views, model: Model) -> Feed:
    """Give a state dict the names of the model's files. It raises if the engine cannot load it."""
    blank, views = skeleton(model.config, len(views)), dict(views)
    if blank is not None:
        views = _with_base_prefix(views, blank)
        needed = model.parameters_for(blank.state_dict())
        kept = {key for key, parameter in needed.items() if model.is_kept(parameter)}
        required = needed.keys() - kept
        if has_codes(model, looked_up(views).values()):
            # Each method has names of its own for a module's tensors.
            modules = {name.rpartition(".")[0] for name in views}
            required = {key for key in required if key.rpartition(".")[0] not in modules}
        else:
            _check_names(views, blank, model)
        _check_present(views, blank, required)
        views = file_views(views, blank, kept)
    heads = {name: views.pop(name) for name in tied_heads(views, model.config)}
    return Feed(views, heads)


def _with_base_prefix(views: Views, blank: Any) -> dict[str, spaces.RemoteTensor]:
    """`from_pretrained` takes names with one "model." too many or too few, and engines do not."""
    stem, own = f"{blank.base_model_prefix}.", blank.state_dict().keys()
    longer = {stem + name: view for name, view in views.items()}
    shorter = {name.removeprefix(stem): view for name, view in views.items()}
    for renamed in (longer, shorter):
        if len(renamed) == len(views) and renamed.keys() <= own and not views.keys() <= own:
            return renamed
    return dict(views)


def _check_names(views: Views, blank: Any, model: Model) -> None:
    """The engine's loader would find these faults only after it has overwritten other weights."""
    known = huggingface.own_keys(blank, views).keys() | model.parameters_for(views).keys()
    strays = [
        name
        for name in views
        if name not in known
        and not name.endswith("rotary_emb.inv_freq")
        and not huggingface.is_ignored(blank, name)
    ]
    if strays:
        advice = "Check `prefix` and `exclude`."
        if any(".lora_" in name for name in views):
            advice = "Publish the PEFT model itself, and give `update` that call's `prefix`."
        raise spaces.LayoutError(f"{type(blank).__name__} has no {abbreviate(strays)}. {advice}")


def _check_present(views: Views, blank: Any, needed: set[str]) -> None:
    if missing := [key for key in huggingface.missing_keys(blank, views) if key in needed]:
        raise spaces.TensorNotFoundError(
            f"The space has no weights for {abbreviate(missing)}. Check `prefix` and `exclude`."
        )
