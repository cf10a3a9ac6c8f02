"""A weight that an engine has rebuilt is loaded again into the memory that a graph has captured."""

import pytest
import torch
from torch import nn

from spaces.integrations.sglang.layouts import Staging, is_rebuilt, remember_layouts


def transpose(layer):
    layer.weight = nn.Parameter(layer.weight.data.t(), requires_grad=False)


def pack(layer):
    layer.weight = nn.Parameter(layer.weight.data.t().contiguous(), requires_grad=False)


def quantize(layer):
    scale = layer.weight.data.abs().amax(1, keepdim=True) / 127
    layer.weight = nn.Parameter((layer.weight.data / scale).to(torch.int8), requires_grad=False)
    layer.scale, layer.sums = nn.Parameter(scale, requires_grad=False), layer.weight.data.sum(1)


def started(weight, process):
    layer = nn.Linear(1024, 512, bias=False).requires_grad_(False)
    layer.quant_method, layer.weight.weight_loader = process, torch.Tensor.copy_
    remember_layouts(layer)
    layer.weight.copy_(weight)
    assert not is_rebuilt(layer)
    process(layer)
    assert is_rebuilt(layer)
    return layer


def tensors_of(layer):
    return {
        name: getattr(layer, name) for name in ("weight", "scale", "sums") if hasattr(layer, name)
    }


@pytest.mark.parametrize("process", [transpose, pack, quantize])
def test_an_update_gives_what_a_start_would_in_the_same_memory(process):
    layer = started(torch.randn(512, 1024), process)
    staging, captured = Staging(layer, torch.device("cpu")), tensors_of(layer)
    addresses = [tensor.data_ptr() for tensor in captured.values()]
    for weight in torch.randn(2, 512, 1024):
        staging.enter(on_meta=True)
        assert layer.weight.is_meta and layer.weight.shape == weight.shape
        staging.leave()
        staging.enter(on_meta=False)
        (loaded := layer.weight).weight_loader(loaded, weight)
        process(layer)
        staging.keep()
        staging.leave()
        now = tensors_of(layer)
        torch.testing.assert_close(now, tensors_of(started(weight, process)), rtol=0, atol=0)
        assert [tensor.data_ptr() for tensor in now.values()] == addresses
        # No second copy of the weight stays between updates.
        assert loaded.untyped_storage().data_ptr() in (0, layer.weight.data_ptr())
