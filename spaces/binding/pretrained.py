"""A published transformers model, under the names that its files would have."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

from spaces.adapters import huggingface
from spaces.adapters.conversions import without_padding
from spaces.adapters.scales import is_quantized
from spaces.sources.space import source_of
from spaces_client.plan.views import View
from spaces_client.tensor import RemoteTensor, views_of
from spaces_core.arguments import expect
from spaces_core.dtypes import dtype_name
from spaces_core.errors import LayoutError, TensorNotFoundError
from spaces_core.geometry.boxes import Shape
from spaces_core.manifest import TensorInfo
from spaces_core.wording import abbreviate

_LAYER = re.compile(r"^.*?\.\d+\.")


def pretrained_views(views: Mapping[str, RemoteTensor], config: str) -> dict[str, RemoteTensor]:
    """Give the views of a model's state dict the keys and shapes that `save_pretrained` would.

    Any process may call this, and no tensor data is read. `views` come from one space or one open
    checkpoint, and `config` is the text of the model's config.json. Keys that are not in the
    model's state dict stay as they are, as when they come from the model's files already. A head
    that the config ties is left out only if the source holds it as one tensor with the embedding.

    It raises for another shape than the config's, and for an incomplete layer.
    """
    expect(config, str, "config")
    return file_views(views, huggingface.without_weights(config, len(views)))


def file_views(
    views: Mapping[str, RemoteTensor], model: Any, optional: Collection[str] = ()
) -> dict[str, RemoteTensor]:
    """`pretrained_views` for a model with no weights. A layer may lack the `optional` keys."""
    if not views:
        return {}
    source = source_of(next(iter(views.values())))
    given = dict(zip(views, views_of(list(views.values()), source.begin())))
    if is_quantized(getattr(model.config, "quantization_config", None), given.values()):
        return dict(views)
    form = own = blank_views(model)

    def likeness(form: Mapping[str, View]) -> int:
        return sum(1 + (form[key].shape == given[key].shape) for key in form.keys() & given.keys())

    # The files' form cannot beat a perfect match, and takes long to work out for many experts.
    if likeness(own) < 2 * len(given):
        form = max(own, huggingface.to_files(model, own, lambda *_: True), key=likeness)
    ties = huggingface.ties(model)
    shapes = {key: view.shape for key, view in form.items()}
    optional = {*optional, *ties, *huggingface.never_saved(model)}
    _check(given, shapes, optional, type(model).__name__)

    def are_one(*keys: str) -> bool:
        """Equal values would not tell: weights that are apart may differ after the next step."""
        one, other = (source.catalog(fresh=False).identity(given[key]) for key in keys)
        return one == other

    if form is own:
        known = {key: given[key] for key in own if key in given}
        others = {key: view for key, view in given.items() if key not in own}
        converted = huggingface.to_files(model, known, are_one)
        given = others | {key: without_padding(view) for key, view in converted.items()}
    return {key: RemoteTensor(source.readable, key, view) for key, view in given.items()}


def blank_views(model: Any) -> dict[str, View]:
    """A view of each key of a model's state dict, with no source behind it."""
    return {
        key: View.whole(TensorInfo(key, tuple(tensor.shape), dtype_name(tensor.dtype)))
        for key, tensor in model.state_dict().items()
    }


def _check(
    given: Mapping[str, View], shapes: Mapping[str, Shape], optional: Collection[str], model: str
) -> None:
    """A loader that slices and fuses weights notices neither a larger one nor a missing one."""
    wrong = [
        f"{key!r} is {list(given[key].shape)}, not {list(shape)}"
        for key, shape in shapes.items()
        if key in given and given[key].shape != shape
    ]
    if wrong:
        raise LayoutError(
            f"The weights are not those of this {model}'s config: {abbreviate(wrong, '; ')}."
        )
    layer_of = {key: "".join(_LAYER.findall(key)) for key in shapes}
    layers = {layer_of[key] for key in given if key in shapes} - {""}
    missing = [k for k in shapes if k not in given and k not in optional and layer_of[k] in layers]
    if missing:
        raise TensorNotFoundError(f"{model} also has {abbreviate(missing)}. Publish those.")
