"""Tensors in which a misplaced element shows its own index."""

from math import prod

import torch


def arange(*shape, dtype=torch.float32):
    return torch.arange(prod(shape)).to(dtype).reshape(shape)


def same_bits(one, other):
    def bits(tensor):
        dense = (
            tensor.detach()
            .resolve_conj()
            .resolve_neg()
            .clone(memory_format=torch.contiguous_format)
        )
        return dense.reshape(-1).view(torch.uint8)

    return (one.shape, one.dtype) == (other.shape, other.dtype) and torch.equal(
        bits(one), bits(other)
    )
