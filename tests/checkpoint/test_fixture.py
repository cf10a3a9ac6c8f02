"""A checkpoint of format 1, which every later release must load.

Two ranks wrote it with `policy="in_place"`, from the state that `expected` describes. It is never
written again: a new format gets a folder of its own.
"""

from pathlib import Path

import torch
from torch import nn

import spaces
from tests.checkpoint.stock import stock_load, writers
from tests.data import arange, same_bits

FOLDER = Path(__file__).parent / "format-1"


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


def test_it_loads_whole():
    spaces.load(found := {}, FOLDER)
    wanted = expected()
    (group,) = found["optim"]["param_groups"]
    found["optim"]["param_groups"] = [{key: group[key] for key in ("lr", "momentum", "params")}]
    assert {key: repr(value) for key, value in found.items()} == {
        key: repr(value) for key, value in wanted.items()
    }


def test_it_resumes_a_model_and_a_fresh_optimizer():
    model = nn.Linear(2, 3)
    optimizer = torch.optim.SGD(model.parameters())
    spaces.load({"model": model, "optim": optimizer}, FOLDER)
    assert torch.equal(model.weight, arange(3, 2)) and optimizer.param_groups[0]["lr"] == 0.25
    assert torch.equal(optimizer.state[model.bias]["momentum_buffer"], arange(3) / 2)


def test_stock_dcp_loads_it():
    found = stock_load(FOLDER)
    assert all(
        same_bits(found[key], expected()[key]) for key in ("tied", "half", "scalar", "empty")
    )
    assert (found["größe.1"], writers(FOLDER)["model.weight"]) == ("rank 1", [0, 1])
