"""One architecture for each kind of conversion that transformers has, sharded over three ranks."""

import pytest
import torch

import spaces
from tests.architectures import sweep, tiny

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
