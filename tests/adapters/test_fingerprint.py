"""A fingerprint notices every change that matters, also once torch's guard answers for it."""

import gc
import weakref

import pytest
import torch

from spaces.adapters.fingerprint import Fingerprint, TensorPointers, quick_check


def _tensors(tied):
    tensors = [torch.zeros(4, 4, dtype=torch.complex64) for _ in range(40)]
    return [*tensors, tensors[0]] if tied else tensors


def _warm(tensors):
    fingerprint = Fingerprint(TensorPointers(tensors))
    assert fingerprint.fits(TensorPointers(tensors)) and fingerprint.fits(TensorPointers(tensors))
    return fingerprint


@pytest.mark.parametrize("tied", [False, True])
def test_this_torch_has_the_guard_and_it_passes_aliases(tied):
    tensors = _tensors(tied)
    aliases = {id(tensor): tensor.detach() for tensor in tensors}
    assert quick_check(tensors)([aliases[id(tensor)] for tensor in tensors])


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.T,
        lambda t: t[:3],
        lambda t: t.view(16),
        lambda t: t.conj(),
        torch._neg_view,
        lambda t: t.view(torch.float64),
        lambda t: t.clone(),
        lambda t: t.to_sparse(),
        lambda t: t.to("meta"),
        lambda t: t.t_(),
        lambda t: (t.untyped_storage().resize_(0), t)[1],
    ],
)
def test_a_change_to_one_tensor_is_noticed(tied, change):
    fingerprint = _warm(tensors := _tensors(tied))
    tensors[-1] = change(tensors[-1])
    assert not fingerprint.fits(TensorPointers(tensors))


def test_modes_and_requires_grad_are_no_change():
    fingerprint = _warm(tensors := _tensors(tied=False))
    tensors[3].requires_grad_()
    assert fingerprint.fits(TensorPointers(tensors))
    with torch.inference_mode():
        assert fingerprint.fits(TensorPointers(tensors))


def test_it_keeps_no_tensor_alive():
    fingerprint = _warm(tensors := _tensors(tied=True))
    storage = weakref.ref(tensors[0].untyped_storage())
    del tensors
    gc.collect()
    assert storage() is None and not fingerprint.fits(TensorPointers([]))
