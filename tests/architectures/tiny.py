"""Builds any of transformers' architectures at a tiny size, by shrinking its default config."""

import itertools
import re

import torch

TASKS = ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM")

_MAX_ELEMENTS = 16_000_000
_LAYERS = re.compile(r"(^|_)(layers?|depth|blocks)$")
# The first pattern that matches a setting's name gives its largest value.
_COUNTS = {
    r"(token|_id|_ids|_idx|token_index)$": 3,
    r"unpadded": 64,
    r"vocab": 67,
    r"first_k_dense|dense_layers|shared_experts|n_group$|topk_group": 1,
    r"per_tok|top_?k": 2,
    r"experts": 4,
}
# The sizes differ, so that a weight that is transposed by mistake has another shape.
_WIDTHS = {
    r"(key_value|kv)_heads|n_groups": 2,
    r"(mamba_n|^num)_heads$": 8,
    r"heads?$": 4,
    r"head_(dim|size)|d_head|d_kv|kv_channels": 8,
    r"intermediate|ffn|d_ff|d_inner|mlp_dim": 48,
    r"(patch|kernel)_size": 4,
    r"": 32,
}
# Some defaults leave out a size that the model needs.
_UNSET = re.compile(
    r"^(head_dim|num_key_value_heads|vocab_size|n_\w+_experts|num_experts_per_tok)$"
)


def architectures():
    """The model type of each class for one of the tasks, by the name of the class."""
    from transformers.models.auto import modeling_auto

    found = {}
    for task in TASKS:
        for kind, name in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items():
            found.setdefault(name, kind)
    return dict(sorted(found.items()))


def tiny_config(name):
    """A config with which the class builds small. It raises if no way of shrinking gives one."""
    import transformers

    kind, failures = getattr(transformers, name), []
    defaults = kind.config_class().to_dict()
    # The later ways keep more of the ratios and lists on which a config may insist.
    for layers, divisor in itertools.product((2, None), (None, 32, 16, 8, 4, -16, -8, -4)):
        try:
            config = kind.config_class.from_dict(_shrunk(defaults, layers, divisor))
            with torch.device("meta"):
                elements = sum(one.numel() for one in kind(config).state_dict().values())
            if elements <= _MAX_ELEMENTS:
                return config
            failures.append(ValueError(f"it still has {elements} elements"))
        except Exception as error:
            failures.append(error)
    raise failures[0]


def build(name, config):
    """The model, with other random values in each weight, so that no two can be mixed up."""
    import transformers

    torch.manual_seed(0)
    model = getattr(transformers, name)(config).eval()
    for key, tensor in model.state_dict().items():
        if tensor.is_floating_point() and key not in (model._keys_to_ignore_on_save or ()):
            tensor.uniform_(-1, 1)
    return model


def _shrunk(settings, layers, divisor):
    """Widths shrink by their names, or else all large ones shrink alike by the `divisor`.

    A negative divisor keeps the size of each attention head.
    """
    counts = {n for key, n in settings.items() if _LAYERS.search(str(key)) and type(n) is int}
    sizes = _COUNTS if divisor else _COUNTS | _WIDTHS

    def shrink(key, value):
        if key == "per_layer_config" and value and layers:
            value = {at: one for at, one in value.items() if int(at) < layers}
        if isinstance(value, dict):
            return _shrunk(value, layers, divisor)
        if isinstance(value, (list, tuple)):
            if layers and len(value) in counts and len(value) > layers:
                value = _one_of_each_kind(value, layers)
            return type(value)(shrink(key, item) for item in value)
        if value is None and _UNSET.match(key) and not divisor:
            value = 128
        if type(value) is not int:
            return value
        if _LAYERS.search(key) and "dense" not in key:
            return min(value, layers or value)
        for pattern, largest in sizes.items():
            if re.search(pattern, key):
                return min(value, largest)
        # Either the number of heads shrinks, or the size of each.
        if divisor < 0 and "heads" in key:
            return max(1, value // -divisor)
        if divisor < 0 and "intermediate" in key:
            return min(value, 48)
        is_kept = re.search("heads" if divisor > 0 else "head_dim", key) or value < 64
        return value if is_kept else value // abs(divisor)

    return {key: shrink(str(key), value) for key, value in settings.items()}


def _one_of_each_kind(per_layer, count):
    kinds = [item for at, item in enumerate(per_layer) if item not in per_layer[:at]]
    return type(per_layer)((kinds + [kinds[-1]] * count)[:count])
