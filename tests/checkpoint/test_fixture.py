"""A checkpoint of each format, which every later release must load.

Two ranks wrote each with `policy="in_place"`, from the state that `expected` describes. They are
never written again: a new format gets a folder of its own. Format 2's blocks have at most 8 bytes.
"""

from pathlib import Path

import pytest
import torch
from torch import nn

import spaces
from spaces.adapters.shards import BoxShard
from spaces_core.geometry.boxes import Box
from tests.checkpoint.stock import stock_load, writers
from tests.data import arange, same_bits


@pytest.fixture(params=[1, 2])
def folder(request):
    return Path(__file__).parent / f"format-{request.param}"


def expected():
    return {
        "model": {"weight": arange(3, 2), "bias": arange(3)},
        "optim": {
            "state": {
                "weight": {"momentum_buffer": arange(3, 2) / 2},
                "bias": {"momentum_buffer": arange(3) / 2},
            },
            "param_groups": [{"lr": 0.25, "momentum": 0.5, "params": ["weight", "bias"]}],
        },
        "tied": arange(3, 2),
        "half": arange(2, 2, dtype=torch.bfloat16),
        "scalar": torch.tensor(7),
        "empty": torch.empty(0, 3),
        "größe": {0: "rank 0", 1: "rank 1"},
        "list": [arange(1), (1, None)],
        "nothing": {},
    }


def test_it_loads_whole(folder):
    spaces.load(found := {}, folder)
    wanted = expected()
    (group,) = found["optim"]["param_groups"]
    found["optim"]["param_groups"] = [{key: group[key] for key in ("lr", "momentum", "params")}]
    assert {key: repr(value) for key, value in found.items()} == {
        key: repr(value) for key, value in wanted.items()
    }


def test_it_resumes_a_model_and_a_fresh_optimizer(folder):
    model = nn.Linear(2, 3)
    optimizer = torch.optim.SGD(model.parameters())
    spaces.load({"model": model, "optim": optimizer}, folder)
    assert torch.equal(model.weight, arange(3, 2)) and optimizer.param_groups[0]["lr"] == 0.25
    assert torch.equal(optimizer.state[model.bias]["momentum_buffer"], arange(3) / 2)


def test_stock_dcp_loads_it(folder):
    found = stock_load(folder)
    assert all(
        same_bits(found[key], expected()[key]) for key in ("tied", "half", "scalar", "empty")
    )
    assert (found["größe.1"], writers(folder)["model.weight"]) == ("rank 1", [0, 1])


def test_a_row_of_a_chunk_loads_alone(folder):
    row = BoxShard((3, 2), Box((1, 0), (1, 2)), torch.zeros(1, 2))
    report = spaces.load({"tied": row}, folder)
    assert row.tensor.tolist() == [[2, 3]]
    assert report.bytes_read == {"format-1": 16, "format-2": 8}[folder.name]
