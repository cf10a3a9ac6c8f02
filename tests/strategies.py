"""Hypothesis strategies for shapes, layouts and indices."""

from functools import partial

from hypothesis import strategies as st

shapes = st.lists(st.sampled_from([1, 2, 3, 5, 7, 7, 0]), max_size=4).map(tuple)


@st.composite
def keys(draw, shape):
    """A basic index that torch accepts for the shape."""
    items = []
    for size in shape:
        bound = st.none() | st.integers(-size - 2, size + 2)
        options = [
            st.just(slice(None)),
            st.builds(slice, bound, bound, st.none() | st.integers(1, 4)),
        ]
        if size:
            options.append(st.integers(-size, size - 1))
        items.append(draw(st.one_of(options)))
    first = draw(st.integers(0, len(items)))
    last = draw(st.integers(first, len(items)))
    items = draw(st.sampled_from([items, items[:first], [*items[:first], ..., *items[last:]]]))
    for _ in range(draw(st.integers(0, 2))):
        items.insert(draw(st.integers(0, len(items))), None)
    return tuple(items)


@st.composite
def laid_out(draw, tensor):
    """The same values in memory of another order, perhaps with gaps."""
    order = draw(st.permutations(range(tensor.ndim)))
    steps = [draw(st.sampled_from([1, 1, 2])) for _ in order]
    frame = tensor.new_full([tensor.shape[d] * s + 1 for d, s in zip(order, steps)], -2)
    if draw(st.booleans()):
        inside = frame[tuple(slice(1, None, step) for step in steps)]
    else:
        inside = frame.new_empty([tensor.shape[dim] for dim in order])
    return inside.permute([order.index(dim) for dim in range(tensor.ndim)]).copy_(tensor)


@st.composite
def tilings(draw, offset, length, depth=3):
    """Disjoint (offset, length) boxes that fill one, empty ones included."""
    if not length or not depth or not draw(st.integers(0, 4)):
        return [(offset, length)]
    dim = draw(st.integers(0, len(length) - 1))
    cut = draw(st.integers(0, length[dim]))

    def put(values, value):
        return (*values[:dim], value, *values[dim + 1 :])

    low = tilings(offset, put(length, cut), depth - 1)
    high = tilings(put(offset, offset[dim] + cut), put(length, length[dim] - cut), depth - 1)
    return draw(low) + draw(high)


@st.composite
def layouts(draw, whole, device="cpu"):
    """Functions of (space, name) that between them register the whole tensor, on that device."""
    shape, calls = tuple(whole.shape), []
    if draw(st.booleans()):
        for offset, length in draw(tilings((0,) * whole.ndim, shape)):
            part = draw(laid_out(whole[tuple(slice(a, a + n) for a, n in zip(offset, length))]))
            calls.append(("register_shard", offset, length, part))
    else:
        for (offset,), (length,) in draw(tilings((0,), (whole.numel(),))):
            part = draw(laid_out(whole.reshape(-1)[offset : offset + length]))
            calls.append(("register_linear", offset, length, part))

    def register(method, offset, length, part, space, name):
        getattr(space, method)(name, shape, offset, length, _moved(part, device))

    return [partial(register, *call) for call in calls]


def _moved(tensor, device):
    """With its offset and its gaps, which `Tensor.to` would drop."""
    memory = tensor.new_empty(0).set_(tensor.untyped_storage()).to(device)
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
