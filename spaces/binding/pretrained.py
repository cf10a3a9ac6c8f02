"""A published transformers model, under the names that its files would have."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from spaces.adapters import huggingface
from spaces_client.directory.records import source_key
from spaces_client.plan.views import View
from spaces_client.tensor import RemoteTensor, client_of, view_of
from spaces_core.arguments import expect
from spaces_core.dtypes import dtype_name
from spaces_core.errors import LayoutError, TensorNotFoundError
from spaces_core.geometry.boxes import Shape
from spaces_core.manifest import TensorInfo
from spaces_core.wording import abbreviate

_LAYER = re.compile(r".*?\.\d+\.")


def pretrained_views(views: Mapping[str, RemoteTensor], config: str) -> dict[str, RemoteTensor]:
    """The keys and shapes of `save_pretrained`, for the views of a model's state dict.

    `config` is the text of its config.json. Keys that are not in that state dict, as when they come
    from the model's files already, stay as they are. Another shape than the config's and an
    incomplete layer are errors. A head that the config ties is left out only if the trainer holds
    it as one tensor with the embedding. No tensor data is read.
    """
    expect(config, str, "config")
    model = huggingface.without_weights(config)
    if not views or getattr(model.config, "quantization_config", None):
        return dict(views)
    client = client_of(next(iter(views.values())))
    given = {key: view_of(tensor, client.begin()) for key, tensor in views.items()}
    own = {
        key: View.whole(TensorInfo(key, tuple(tensor.shape), dtype_name(tensor.dtype)))
        for key, tensor in model.state_dict().items()
    }
    in_files = huggingface.to_files(model, own, lambda *_: True)

    def likeness(form: Mapping[str, View]) -> int:
        return sum(1 + (form[key].shape == given[key].shape) for key in form.keys() & given.keys())

    form, ties = max(own, in_files, key=likeness), huggingface.ties(model)
    shapes = {key: view.shape for key, view in form.items()}
    _check(given, shapes, {*ties, *huggingface.never_saved(model)}, type(model).__name__)

    def are_one(*keys: str) -> bool:
        """Equal values would not tell: weights that are apart may differ after the next step."""
        one, other = (source_key(given[key], client.directory) for key in keys)
        return one == other

    if form is own:
        known = {key: given[key] for key in own if key in given}
        others = {key: view for key, view in given.items() if key not in own}
        given = others | huggingface.to_files(model, known, are_one)
    return {key: RemoteTensor(client, key, view) for key, view in given.items()}


def _check(
    given: Mapping[str, View], shapes: Mapping[str, Shape], optional: Collection[str], model: str
) -> None:
    """A loader that slices and fuses weights notices neither a larger one nor a missing one."""
    if wrong := [
        f"{key!r} is {list(given[key].shape)}, not {list(shape)}"
        for key, shape in shapes.items()
        if key in given and given[key].shape != shape
    ]:
        raise LayoutError(
            f"The weights are not those of this {model}'s config: {abbreviate(wrong, '; ')}."
        )
    layers = {found[0] for key in given if key in shapes and (found := _LAYER.match(key))}
    absent = (key for key in shapes if key not in given and key not in optional)
    if missing := [key for key in absent if (found := _LAYER.match(key)) and found[0] in layers]:
        raise TensorNotFoundError(f"{model} also has {abbreviate(missing)}. Publish those.")
