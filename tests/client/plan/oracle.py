"""What a plan must deliver, worked out element by element with NumPy and no box arithmetic."""

from collections import Counter

import numpy as np


def slices(box):
    return (*(slice(start, start + length) for start, length in zip(*box)), ...)


def arange(shape):
    """A tensor in which every element is its own index, so a misplaced one shows where it was."""
    return np.arange(np.prod(shape, dtype=int)).reshape(shape)


def memory_of(values, strides):
    """The flat memory of a dense tensor with these values and strides."""
    memory = np.empty(values.size, int)
    for cell in np.ndindex(values.shape):
        memory[np.dot(cell, strides).astype(int)] = values[cell]
    return memory


def nearest_holders(shape, boxes, distances):
    """For each element's index, the nearest ranks that hold it. Rank i holds `boxes[i]`."""
    whole, nearest = arange(shape), {}
    for element in range(whole.size):
        ranks = [rank for rank, box in enumerate(boxes) if element in whole[slices(box)]]
        least = min((distances[rank] for rank in ranks), default=None)
        nearest[element] = {rank for rank in ranks if distances[rank] == least}
    return nearest


def deliveries(wanted, strides, nearest):
    """Each (offset in the destination, element) that has a holder must be written just once."""
    listed = enumerate(memory_of(wanted, strides).tolist())
    return Counter((offset, element) for offset, element in listed if nearest[element])
