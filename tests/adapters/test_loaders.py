"""A rehearsal of a loader changes nothing, and its copies do what the loader does."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import spaces
from spaces.adapters.loaders import rehearse

CHECKPOINT = {
    "a": torch.arange(24.0).view(4, 6),
    "b": 100 + torch.arange(12.0).view(2, 6),
    "c": 200 + torch.arange(6.0),
}
SPECS = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in CHECKPOINT.items()}


class Model(nn.Module):
    def __init__(self, load_a_and_b):
        super().__init__()
        self.fused, self.norm = nn.Parameter(torch.rand(6, 6)), nn.Parameter(torch.rand(6))
        self.register_buffer("derived", torch.rand(6, 6))
        self.load_a_and_b = load_a_and_b

    def load(self, weights):
        found = dict(weights)
        self.norm.data.copy_(found["c"])
        self.load_a_and_b(self, self.fused.data, found["a"], found["b"])


def slices(model, fused, a, b):
    fused[:2].copy_(a.narrow(0, 2, 2))
    fused[2:3] = b.chunk(2)[1]
    fused[3:].zero_()


def in_a_thread(model, fused, a, b):
    with ThreadPoolExecutor() as pool:
        pool.submit(fused[:4].copy_, a).result()


def through_scratch(model, fused, a, b):
    padded = torch.zeros(6, 6)
    padded[:4] = a
    fused.copy_(padded)


def rebinding(model, fused, a, b):
    model.fused.data = torch.cat([a, b])


def reshaping(model, fused, a, b):
    model.fused.data = fused.view(36)
    model.fused.data[:24].copy_(a.view(24))


# Each loader, and the tensors that a rehearsal may take over from it.
LOADERS = {
    "slices and padding": (slices, "abc"),
    "joined and transposed": (lambda m, f, a, b: f.copy_(torch.cat([a.clone(), b]).t()), "abc"),
    "ignored": (lambda m, f, a, b: f[:, :4].copy_(a.to(f.device).T.contiguous()), "abc"),
    "computed": (lambda m, f, a, b: (f[:4].copy_(a + 1), f[4:].copy_(b)), "c"),
    "changed in place": (lambda m, f, a, b: f[:4].copy_(a.clone().mul_(2)), "bc"),
    "rounded": (lambda m, f, a, b: f[:4].copy_(a.bfloat16()), "bc"),
    "every other row": (lambda m, f, a, b: f[:2].copy_(a[::2]), "bc"),
    "broadcast": (lambda m, f, a, b: f.copy_(a[0]), "bc"),
    "a number": (lambda m, f, a, b: f.fill_(a[0, 1].item()), "bc"),
    "derived": (lambda m, f, a, b: (f[:4].copy_(a), m.derived.copy_(f).add_(1)), "bc"),
    "scaled afterwards": (lambda m, f, a, b: f[:4].copy_(a).mul_(2), "bc"),
    "overwritten": (lambda m, f, a, b: (f[:4].copy_(a), f[:2].copy_(b)), "c"),
    "zeroed afterwards": (lambda m, f, a, b: (f[:4].copy_(a), f[3].zero_()), "bc"),
    "kept": (lambda m, f, a, b: setattr(m, "derived", a), "bc"),
    "through scratch": (through_scratch, "bc"),
    "as numpy": (lambda m, f, a, b: a.numpy(), ""),
    "in a thread": (in_a_thread, ""),
    "rebinding": (rebinding, ""),
    "reshaping": (reshaping, ""),
}


@pytest.mark.parametrize("case", LOADERS)
def test_only_what_is_plainly_copied_is_traced(case):
    loader, traced = LOADERS[case]
    model = Model(loader)
    oracle = copy.deepcopy(model)
    found = rehearse(model, model.load, SPECS)
    torch.testing.assert_close(model.state_dict(), oracle.state_dict(), rtol=0, atol=0)
    assert "".join(found.copies) == traced
    oracle.load(CHECKPOINT.items())
    owners = dict(model.named_parameters())
    for region in found.zeros:
        region.of(owners[region.owner]).zero_()
    for name, copies in found.copies.items():
        for box, region in copies:
            part = CHECKPOINT[name][tuple(slice(at, at + n) for at, n in zip(*box))]
            region.of(owners[region.owner]).copy_(part)
    assert ("fused" in found.layouts) == (traced == "abc")
    for name in found.layouts:
        assert torch.equal(owners[name], getattr(oracle, name))


@pytest.mark.parametrize(
    "loader",
    [
        lambda m, f, a, b: f[:3].copy_(a),
        lambda m, f, a, b: f[:4].copy_(a.narrow(0, 2, 4)),
        lambda m, f, a, b: {}["no such parameter"],
    ],
)
def test_what_the_loader_would_refuse_is_refused_with_nothing_written(loader):
    model = Model(loader)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(spaces.LayoutError, match="refuses"):
        rehearse(model, model.load, SPECS)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
