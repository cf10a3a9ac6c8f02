"""Valid files to mutate, and the property that must hold for any bytes in their place."""

import io
import json
import zipfile

import torch
from safetensors.torch import save

import spaces
from tests.data import arange

INDEX = "model.safetensors.index.json"


def _torch_save(is_zip):
    base, stream = arange(4, 6), io.BytesIO()
    state = {"a": {"w": base, "T": base.T[1:]}, 3: [{"lr": 0.5}, base[0]], "t": (1, base, b"x")}
    state |= {"p": torch.nn.Parameter(arange(2)), "size": base.shape}
    state |= {"new": arange(2).to(torch.uint16)} if is_zip else {}
    torch.save(state, stream, _use_new_zipfile_serialization=is_zip)
    return stream.getvalue()


TENSORS = save({"w": arange(2, 3), "b": arange(4).bfloat16(), "none": arange(0)})
ARCHIVE = _torch_save(True)
_CODES = {"w": arange(4, 4).to(torch.float8_e4m3fn), "w_scale_inv": arange(2, 2)}
_CODES |= {"e_proj_blocks": arange(1, 2, 1, 16).byte(), "e_proj_scales": arange(1, 2, 1).byte()}
_CONFIG = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [2, 2]}}


def _header_of(data):
    return data[8 : 8 + int.from_bytes(data[:8], "little")]


def _with_header(data, header):
    return len(header).to_bytes(8, "little") + header + data[8 + len(_header_of(data)) :]


def with_pickle(pickled):
    """An archive with right checksums, so that a changed pickle is still parsed."""
    stream = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(ARCHIVE)) as old, zipfile.ZipFile(stream, "w") as new:
        for name in old.namelist():
            new.writestr(name, pickled if name.endswith("data.pkl") else old.read(name))
    return stream.getvalue()


# For each parser: a valid input, and the files that any input stands for.
PARSERS = {
    "safetensors": (TENSORS, lambda data: {"model.safetensors": data}),
    "header": (_header_of(TENSORS), lambda data: {"x.safetensors": _with_header(TENSORS, data)}),
    "index": (
        json.dumps({"weight_map": {"w": "a/x.safetensors", "b": "./a/x.safetensors"}}).encode(),
        lambda data: {INDEX: data, "a/x.safetensors": TENSORS},
    ),
    "config": (
        json.dumps(
            _CONFIG | {"dtype": "float32", "transformers_weights": "x.safetensors"}
        ).encode(),
        lambda data: {"config.json": data, "x.safetensors": save(_CODES)},
    ),
    "zip": (ARCHIVE, lambda data: {"pytorch_model.bin": data}),
    "pickle": (
        zipfile.ZipFile(io.BytesIO(ARCHIVE)).read("archive/data.pkl"),
        lambda data: {"pytorch_model.bin": with_pickle(data)},
    ),
    "old format": (_torch_save(False), lambda data: {"pytorch_model.bin": data}),
}


def loads(parser, data, folder):
    """Whether the files load. The only other outcome that is allowed is a `SpacesError`."""
    folder = folder / parser
    for name, contents in PARSERS[parser][1](data).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents)
    wide = {"w": torch.zeros(4, 4), "e_proj": torch.zeros(1, 32, 2)}
    try:
        spaces.load(wide if parser == "config" else {}, folder, cast=True)
    except spaces.SpacesError:
        return False
    return True
