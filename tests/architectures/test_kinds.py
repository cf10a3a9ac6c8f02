"""One architecture for each kind of conversion that transformers has, sharded over three ranks."""

from contextlib import closing
from math import prod

import pytest
import torch

import spaces
from spaces.adapters import conversions
from spaces.sources.opening import open_files
from spaces.storage.locations import locate
from spaces_client.plan.views import View
from spaces_core.manifest import TensorInfo
from tests.architectures import sweep, tiny
from tests.data import arange

pytest.importorskip("transformers")


def kinds_of(name, model_type):
    """The class of each renaming, and the operations of each converter, that a model has."""
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

    keys = name, model_type, str(MODEL_MAPPING_NAMES.get(model_type))
    transforms = [one for key in keys for one in get_checkpoint_conversion_mapping(key) or ()]
    steps = (getattr(one, "operations", [one]) for one in transforms)
    return {tuple(type(step).__name__ for step in chain) for chain in steps}


def one_of_each_kind(folder):
    """Yields oracles, until every kind that any tiny model has is covered."""
    left = {name: kinds_of(name, kind) for name, kind in tiny.architectures().items()}
    while any(left.values()):
        name = max(left, key=lambda name: len(left[name]))
        covered = left.pop(name)
        try:
            oracle = sweep.Oracle(name, folder / name)
        except Exception:
            continue
        left = {other: kinds - covered for other, kinds in left.items()}
        yield oracle


def load_and_export(me, kind, config, folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    with torch.device("meta"):
        model = kind(config)
    # FSDP shards neither scalars nor integers.
    whole = {one for one in model.parameters() if not one.ndim or not one.is_floating_point()}
    fully_shard(model, mesh=init_device_mesh("cpu", (3,)), ignored_params=whole)
    spaces.load(sweep.emptied(model), folder / "start")
    spaces.save(model, folder / "export", format="hf")
    spaces.save(model, folder / "bfloat16", format="hf", dtype=torch.bfloat16)
    spaces.save(model, folder / "dcp")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_each_kind_of_conversion_loads_and_exports_sharded(group, tmp_path):
    from spaces.cli import main

    count = 0
    for count, oracle in enumerate(one_of_each_kind(tmp_path), 1):  # noqa: B007
        folder = oracle.start.parent
        # pytest shows this after a failure.
        print(oracle.kind.__name__)
        group(3).run(load_and_export, oracle.kind, oracle.config, folder)
        with spaces.open_checkpoint(folder / "dcp") as saved:
            wanted = oracle.model.state_dict()
            saved.pull(found := {key: torch.empty_like(one) for key, one in wanted.items()})
        sweep.assert_same_tensors(found, wanted)
        sweep.assert_same_folder(folder / "export", oracle.start)
        sweep.assert_same_folder(folder / "bfloat16", oracle.half)
        sweep.assert_views_are_files(folder / "dcp", oracle.start)
        for source, options in (("dcp", []), ("start", ["--config", str(oracle.start)])):
            with pytest.raises(SystemExit, match=r"^(0|None)$"):
                main(["export", str(folder / source), str(folder / f"from-{source}"), *options])
            sweep.assert_same_folder(folder / f"from-{source}", oracle.start)
    assert count > 5


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "Qwen3VLMoeForConditionalGeneration",  # Its conversion asks for a parameter's shape.
        "Molmo2ForConditionalGeneration",
        "Mamba2ForCausalLM",  # Its config holds infinity.
        "FalconH1ForCausalLM",  # The model computes a buffer of each layer.
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_an_unusual_architecture_passes_the_sweep(tmp_path, name):
    if name not in tiny.architectures():
        pytest.skip("this release of transformers lacks it")
    assert sweep.sweep(name, tmp_path) == ("right", [])


@pytest.mark.parametrize(("dim", "groups"), [(0, []), (1, []), (0, [2]), (1, [3])])
def test_rows_that_a_file_interleaves_are_read_as_two_ranges(tmp_path, dim, groups):
    """A part for each row would cost a large model's load a minute, and hundreds of MiB."""

    def parted(x):
        count = x.shape[dim] // 2 // prod(groups)
        pairs = x.reshape(*x.shape[:dim], *groups, count, 2, *x.shape[dim + 1 :])
        swapped = pairs.transpose(dim + len(groups), dim + len(groups) + 1)
        return {"joined": swapped.reshape(x.shape).contiguous(), "apart": swapped.select(dim, 1)}

    spaces.save({"x": (x := arange(12, 18, 3))}, tmp_path, format="safetensors")
    inputs = {"x": View.whole(TensorInfo("x", (12, 18, 3), "float32"))}
    views = conversions.trace(lambda given: parted(given["x"]), inputs, may_step=True)
    assert len(views["joined"].parts) == 2 * prod(groups)
    with closing(open_files(locate(tmp_path))) as source:
        found = dict(zip(views, source.read(list(views.values()))))
    sweep.assert_same_tensors(found, parted(x))
