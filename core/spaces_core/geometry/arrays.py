"""Arrays of integers, in which pieces and copies travel so that none needs an object of its own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

Ints = np.ndarray[Any, np.dtype[np.int64]]
NO_INTS: Ints = np.zeros(0, np.int64)


def ints(values: ArrayLike) -> Ints:
    return np.array(values, np.int64)


def signed(pointer: int) -> int:
    """A pointer as it stands in `Ints`. Intel's GPUs set the top bit, which makes it negative."""
    return pointer if pointer < 2**63 else pointer - 2**64


def addresses_of(pointers: Sequence[int]) -> Ints:
    """`signed`, for many pointers."""
    return np.array(pointers, np.uint64).view(np.int64)


def expand(counts: list[int], which: Ints) -> tuple[Ints, Ints]:
    """Replace each item with the members of its kind, as a join does.

    Kind k has `counts[k]` members, and all members are numbered in the order of the kinds. Item i
    is of kind `which[i]`. Gives the item and the member of each result.
    """
    items = np.arange(len(which))
    if counts.count(1) == len(counts):
        return items, which
    sizes = ints(counts)[which]
    items = items.repeat(sizes)
    return items, np.arange(len(items)) + (np.cumsum(counts)[which] - sizes.cumsum())[items]


def stretches(keys: NDArray[np.generic]) -> list[slice]:
    """The ranges in which the keys stay the same."""
    ends = [*((keys[1:] != keys[:-1]).nonzero()[0] + 1).tolist(), len(keys)]
    return list(map(slice, [0, *ends], ends)) if len(keys) else []


def batches(costs: Ints, limits: Sequence[int]) -> Iterator[slice]:
    """The longest ranges of rows whose sums keep within the limits. A larger row stands alone."""
    totals, start = costs.T.cumsum(1), 0
    while start < len(costs):
        reach = totals[:, start] - costs[start] + limits
        stop = min(int(total.searchsorted(most, "right")) for total, most in zip(totals, reach))
        stop = max(stop, start + 1)
        yield slice(start, stop)
        start = stop
