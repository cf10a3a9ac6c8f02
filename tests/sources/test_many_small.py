"""Neighbouring tensors of a safetensors file are read with one system call."""

import os
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

import spaces
from spaces_core.faults import inject
from spaces_core.host.iovec import MAX_VECTORS


@pytest.fixture
def saved(tmp_path):
    state = {f"w{at:04}": torch.arange(1 + at % 5) + 10 * at for at in range(MAX_VECTORS + 9)}
    save_file(state, tmp_path / "model.safetensors")
    return state, tmp_path / "model.safetensors"


@pytest.mark.parametrize("step", [1, 2])
def test_more_tensors_than_one_call_takes_arrive_with_and_without_gaps(saved, step):
    state, file = saved
    target = {key: torch.zeros_like(state[key]) for key in list(state)[::step]}
    spaces.load(target, file, strict=False)
    assert all(torch.equal(tensor, state[key]) for key, tensor in target.items())


def test_a_file_that_is_cut_short_meanwhile_is_refused(saved):
    state, file = saved
    target = {key: torch.zeros_like(tensor) for key, tensor in state.items()}
    cut = partial(os.truncate, file, file.stat().st_size - 8)
    with inject("load.fill", cut), pytest.raises(spaces.CheckpointError):
        spaces.load(target, file)
