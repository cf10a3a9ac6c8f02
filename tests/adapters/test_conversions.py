"""The arithmetic that is kept from one layer for the next must not leak between tensors."""

import torch

from spaces.adapters import conversions
from spaces.adapters.shards import LocalShards
from spaces_client.plan.views import View
from spaces_core.geometry.boxes import Box
from spaces_core.host.tensors import part_of
from spaces_core.manifest import TensorInfo

_SHAPE = (4, 6, 2)


def _split(fused):
    return {
        f"{name}.{half}.{number}": expert.squeeze(-3).t()
        for name, tensor in fused.items()
        for half, rows in enumerate(tensor.chunk(2, 1))
        for number, expert in enumerate(rows.chunk(4))
    }


def test_layers_of_one_shape_keep_their_own_names_strides_and_offsets():
    data = torch.arange(200.0)
    fused = {
        "plain": data[:48].view(_SHAPE),
        "offset": data[48:96].view(_SHAPE),
        "transposed": data[96:144].view(2, 6, 4).permute(2, 1, 0),
        "gaps": data[100:196].view(4, 6, 4)[..., ::2],
    }
    inputs = {name: View.whole(TensorInfo(name, _SHAPE, "float32")) for name in fused}
    whole = Box.whole(_SHAPE)
    boxes = [whole.with_range(1, 0, 2), whole.with_range(1, 2, 4)]
    held = {
        name: LocalShards(_SHAPE, tensor.dtype, [(b, part_of(tensor, whole, b)) for b in boxes])
        for name, tensor in fused.items()
    }
    views, wanted = conversions.trace(_split, inputs), _split(fused)
    assert views.keys() == wanted.keys()
    for key, view in views.items():
        written = torch.zeros(view.shape)
        for box, tensor in conversions.held_of(views, held)[key].boxes:
            part_of(written, Box.whole(view.shape), box).copy_(tensor)
        assert torch.equal(written, wanted[key])
        for read in (torch.zeros(2, 3), torch.zeros(5, 4).t()[1:3, 2:]):
            for name, box, window in conversions.windows(view, read):
                window.copy_(part_of(fused[name], whole, box))
            assert torch.equal(read, wanted[key])
