"""A published transformers model, under the names that its files would have."""

from __future__ import annotations

from collections.abc import Mapping

from spaces.adapters import huggingface
from spaces_client.locate.records import source_key
from spaces_client.tensor import RemoteTensor, client_of, view_of
from spaces_core.arguments import expect
from spaces_core.errors import TensorNotFoundError
from spaces_core.wording import some


def pretrained_views(views: Mapping[str, RemoteTensor], config: str) -> dict[str, RemoteTensor]:
    """The keys and shapes of `save_pretrained`, for the views of a model's state dict.

    `config` is the text of its config.json. Views that are not that model's state dict, as when
    they come from its files already, stay as they are. No tensor is read.
    """
    expect(config, str, "config")
    model = huggingface.without_weights(config)
    own = model.state_dict()
    if not views or any(key not in own or own[key].shape != views[key].shape for key in views):
        return dict(views)
    # A loader that fuses a block's weights would not notice that one of them is missing.
    blocks = {key.rsplit(".", 2)[0] for key in views}
    absent = (
        own.keys() - views.keys() - huggingface.ties(model).keys() - huggingface.never_saved(model)
    )
    if missing := sorted(key for key in absent if key.rsplit(".", 2)[0] in blocks):
        raise TensorNotFoundError(
            f"{type(model).__name__} also has {some(missing)}. Publish those."
        )
    client = client_of(next(iter(views.values())))
    bound = {key: view_of(tensor, client.begin()) for key, tensor in views.items()}

    def are_one(*keys: str) -> bool:
        return len({source_key(bound[key], client.directory) for key in keys}) == 1

    found = huggingface.to_files(model, bound, are_one)
    return {key: RemoteTensor(client, key, view) for key, view in found.items()}
