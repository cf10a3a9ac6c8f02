"""Compares this library with transformers on every architecture that builds tiny.

    python -m tests.architectures.sweep [CLASS ...]

Each is loaded, exported, exported in bfloat16, read through `pretrained_views`, and loaded and
converted as two pipeline stages.
"""

import copy
import json
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

import spaces
from tests.architectures import tiny


class Oracle:
    """What transformers itself makes of a tiny model. Its folders are `start` and `half`."""

    def __init__(self, name, folder):
        self.config = tiny.tiny_config(name)
        self.start, self.half = folder / "start", folder / "half"
        model = tiny.build(name, copy.deepcopy(self.config))
        self.kind = type(model)
        model.save_pretrained(self.start)
        self.model, notes = self.kind.from_pretrained(self.start, output_loading_info=True)
        if notes["missing_keys"]:
            raise ValueError(f"its own files lack {min(notes['missing_keys'])}")
        loaded = self.model.state_dict()
        if not all(torch.equal(loaded[key], one) for key, one in model.state_dict().items()):
            # from_pretrained has reset a constant that must not be random.
            self.model.save_pretrained(self.start)
        self.kind.from_pretrained(self.start, dtype=torch.bfloat16).save_pretrained(self.half)
        # transformers writes the dtype of the first weight, even if that one is kept in float32.
        config = self.half / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": "bfloat16"}))

    def on_meta(self):
        with torch.device("meta"):
            return self.kind(copy.deepcopy(self.config)).eval()


def emptied(model):
    """Give a model on the meta device memory that is full of garbage."""
    model.to_empty(device="cpu")
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.detach().fill_(float("nan") if tensor.is_floating_point() else 99)
    return model


def as_stage(model, number, count):
    """Replace the other stages' modules with None. Each stage has a run of consecutive modules."""

    def units(parent):
        for name, child in parent.named_children():
            is_whole = isinstance(parent, nn.ModuleList) or any(child._parameters)
            yield from [(parent, name)] if is_whole or any(child._buffers) else units(child)

    found = list(dict.fromkeys(units(model)))
    for index, (parent, name) in enumerate(found):
        if index * count // len(found) != number:
            setattr(parent, name, None)
    return model


def tensors_of(model):
    return dict(model.named_buffers(remove_duplicate=False)) | model.state_dict()


def assert_same_tensors(found, wanted):
    assert found.keys() == wanted.keys(), f"other keys: {sorted(found.keys() ^ wanted.keys())[:4]}"
    for key, tensor in wanted.items():
        assert found[key].dtype == tensor.dtype, f"{key} is {found[key].dtype}"
        assert torch.equal(found[key], tensor), f"{key} differs"


def weights_in(folder):
    files = folder.glob("*.safetensors")
    return {key: tensor for file in files for key, tensor in load_file(file).items()}


def assert_same_folder(ours, theirs):
    assert_same_tensors(weights_in(ours), weights_in(theirs))
    for file in theirs.glob("*config.json"):
        found, wanted = (_settings(folder / file.name) for folder in (ours, theirs))
        assert found == wanted, f"{file.name} differs in {sorted(set(found) ^ set(wanted))[:4]}"


def _settings(file):
    """`from_pretrained` notes a dtype in each part of a config. Only the outermost one is used."""

    def flat(prefix, value):
        if not isinstance(value, dict):
            return [f"{prefix}={value}"]
        kept = (key for key in value if key != "dtype" or not prefix)
        return [line for key in kept for line in flat(f"{prefix}.{key}", value[key])]

    return sorted(flat("", json.loads(file.read_text())))


def assert_views_are_files(checkpoint, folder):
    with spaces.open_checkpoint(checkpoint) as saved:
        own = {name: saved.get_tensor(name) for name in saved.names()}
        views = spaces.pretrained_views(own, (folder / "config.json").read_text())
        found = {key: torch.empty(view.shape, dtype=view.dtype) for key, view in views.items()}
        saved.pull(found, mapping=views)
    wanted = weights_in(folder)
    # A view lacks the zeros with which save_pretrained pads a head. from_pretrained drops them.
    for key in found.keys() & wanted.keys():
        if found[key].ndim and not wanted[key][len(found[key]) :].any():
            wanted[key] = wanted[key][: len(found[key])]
    assert_same_tensors(found, wanted)


def checks(oracle, folder):
    def load():
        report = spaces.load(model := emptied(oracle.on_meta()), oracle.start)
        assert not report.missing
        assert_same_tensors(tensors_of(model), tensors_of(oracle.model))

    def export():
        spaces.save(oracle.model, folder / "export", format="hf")
        assert_same_folder(folder / "export", oracle.start)

    def bfloat16():
        spaces.save(oracle.model, folder / "bfloat16", format="hf", dtype=torch.bfloat16)
        assert_same_folder(folder / "bfloat16", oracle.half)

    def views():
        spaces.save(oracle.model, folder / "dcp")
        assert_views_are_files(folder / "dcp", oracle.start)

    def stages():
        whole, wanted, written = tensors_of(oracle.model), weights_in(oracle.start), {}
        for number in range(2):
            spaces.load(stage := emptied(as_stage(oracle.on_meta(), number, 2)), oracle.start)
            own = tensors_of(stage)
            assert_same_tensors(own, {key: whole[key] for key in own})
            spaces.save(stage, folder / f"stage{number}", format="hf")
            written |= weights_in(folder / f"stage{number}")
        # A stage that saves alone cannot know that another has the weight that its own is tied to.
        assert_same_tensors({key: written[key] for key in wanted if key in written}, wanted)
        assert len(written) <= len(wanted) + len(oracle.model.all_tied_weights_keys)

    return load, export, bfloat16, views, stages


def sweep(name, folder):
    """Gives "right", "failed" or "skipped", and the reasons."""
    try:
        oracle = Oracle(name, folder)
    except Exception as error:
        return "skipped", [_one_line(error)]
    failures = []
    for check in checks(oracle, folder):
        try:
            check()
        except Exception as error:
            failures.append(f"{check.__name__}: {_one_line(error)}")
    return "failed" if failures else "right", failures


def _one_line(error):
    return " ".join("".join(traceback.format_exception_only(error)).split())[:400]


def main(names):
    import transformers

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    outcomes = Counter()
    for name in names or tiny.architectures():
        with tempfile.TemporaryDirectory() as folder:
            outcome, reasons = sweep(name, Path(folder))
        outcomes[outcome] += 1
        print(outcome, name, " | ".join(reasons), flush=True)
    print(
        f"transformers {transformers.__version__}: {outcomes['right']} right and "
        f"{outcomes['failed']} failed. Another {outcomes['skipped']} do not build tiny, or "
        "transformers cannot read its own files of them."
    )
    return 1 if outcomes["failed"] else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
