"""Composed views equal the same operations in torch, and travel as handles."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import spaces
from spaces import LayoutError, SpacesError
from spaces_client import handles
from spaces_client.tensor import fixed_view
from tests import strategies
from tests.data import arange, same_bits

_names = (f"t{number}" for number in itertools.count())


@st.composite
def operations(draw, shape):
    """A function of (library, a, b) for two tensors or views of that shape."""
    ndim = len(shape)
    key, order = draw(strategies.keys(shape)), draw(st.permutations(range(ndim)))
    place = draw(st.integers(-ndim - 1, ndim))
    options = [
        lambda _, a, b: a[key],
        lambda _, a, b: a.permute(order),
        lambda library, a, b: library.stack([a, b, a], place),
    ]
    if ndim == 2:
        options.append(lambda _, a, b: a.T)
    if ndim:
        dim = draw(st.integers(-ndim, ndim - 1))
        start = draw(st.integers(-shape[dim], shape[dim]))
        length = draw(st.integers(0, -start if start < 0 else shape[dim] - start))
        chunks = draw(st.integers(1, 4))
        options += [
            lambda _, a, b: a.narrow(dim, start, length),
            lambda library, a, b: library.cat([a, b.narrow(dim, start, length)], dim),
            lambda library, a, b: library.cat(a.chunk(chunks, dim)[::-1], dim),
        ]
    return draw(st.sampled_from(options))


@pytest.fixture(scope="module")
def ends(module_lab):
    space, _ = module_lab.space(1, timeout=20)
    return space, module_lab.keep(spaces.connect(space.address, space.token, routes=["stream"]))


@settings(max_examples=100)
@given(shape=strategies.shapes, data=st.data())
def test_any_composition_equals_torch(ends, shape, data):
    space, reader = ends
    tensors, views = [arange(*shape), -1 - arange(*shape)], []
    for whole, name in zip(tensors, _names):
        for register in data.draw(strategies.layouts(whole)):
            register(space, name)
        views.append(space.get_tensor(name))
    for _ in range(data.draw(st.integers(1, 4))):
        apply = data.draw(operations(tuple(tensors[0].shape)))
        tensors = [apply(torch, *tensors), apply(torch, *tensors[::-1])]
        views = [apply(spaces, *views), apply(spaces, *views[::-1])]
    assert same_bits(views[0].local_copy(), tensors[0])
    target = {"x": data.draw(strategies.laid_out(torch.full_like(tensors[1], 0.5)))}
    report = reader.pull(target, mapping={"x": reader.from_handle(views[1].handle())})
    assert same_bits(target["x"], tensors[1])
    assert sum(report.bytes_by_route.values()) == tensors[1].nbytes


def test_views_that_do_not_fit_together_are_refused(space):
    views = space.register_state_dict({"a": arange(2, 3), "i": arange(2, 3, dtype=torch.int32)})
    a = views["a"]
    for compose, message in [
        (lambda: spaces.cat([a, a.T]), "other dimensions must be equal"),
        (lambda: spaces.cat([a, views["i"]]), "float32 and int32"),
        (lambda: spaces.cat([]), "one or more"),
        (lambda: spaces.stack([a, a[:1]]), "different shapes"),
        (lambda: spaces.stack([a, a], 3), "no dimension 3"),
        (lambda: a.narrow(1, 2, 2), "do not fit"),
        (lambda: a.permute(0, 0), "each dimension"),
        (lambda: a.chunk(0), "0 chunks"),
    ]:
        with pytest.raises(LayoutError, match=message):
            compose()


def test_a_handle_is_small_and_restores_in_another_rank(lab):
    space, (other,) = lab.space(2, timeout=20)
    early = space.get_tensor("w").handle()
    space.register("w", whole := arange(300, 300))
    sliced = space.get_tensor("w")[5:, ::7].T.handle()
    assert len(sliced) < 200 and space.token.encode() not in sliced
    read = other.run(lambda me: [me.space.from_handle(h).local_copy() for h in (early, sliced)])
    assert torch.equal(read[0], whole) and torch.equal(read[1], whole[5:, ::7].T)


def test_a_handle_fails_in_another_space_with_both_in_the_message(lab, space):
    handle = space.get_tensor("w").handle()
    with pytest.raises(LayoutError, match=r"'default'.*world size 1.*'other'.*world size 2"):
        lab.space(2, name="other")[0].from_handle(handle)
    with pytest.raises(LayoutError, match=r"'default' \(id \w+,.*'default' \(id \w+,"):
        lab.space(1)[0].from_handle(handle)


def test_a_damaged_handle_is_refused(space):
    space.register("w", arange(4))
    view = fixed_view(tensor := space.get_tensor("w"))
    good, (part,), roster = tensor.handle(), view.parts, space._client.directory.roster
    bad_views = [
        view._replace(shape=(5,)),
        view._replace(parts=(part._replace(origin=(1,)),)),
        view._replace(parts=(part._replace(spans=(part.spans[0]._replace(step=2),)),)),
    ]
    damaged = [good[:-1], good[:-1] + b"\x00", b"", "text", None]
    damaged += (handles.encode(handles.Handle("w", bad, False), roster) for bad in bad_views)
    for handle in damaged:
        with pytest.raises(SpacesError, match="not a whole handle"):
            space.from_handle(handle)


def test_layers_that_are_reshaped_alike_keep_their_own_values(ends):
    space, _ = ends

    def rotary(library, query, key):
        return library.cat([query, key, query]).reshape(6, 2, 2, 3).transpose(1, 2).reshape(24, 3)

    for layer in range(3):
        tensors = {name: arange(8, 3) + 100 * (2 * layer + at) for at, name in zip((0, 1), _names)}
        for name, tensor in tensors.items():
            space.register(name, tensor)
        view = rotary(spaces, *map(space.get_tensor, tensors))
        assert same_bits(view.local_copy(), rotary(torch, *tensors.values()))
