"""What registration accepts, what it refuses, and what ranks may disagree about."""

import copy
import pickle
import warnings

import pytest
import torch

from spaces import IncompleteTensorError, LayoutError, SpacesError, TensorNotFoundError
from tests.data import arange


def read(space, name, **options):
    return space.get_tensor(name).local_copy(**options)


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("register_shard", ((4,), (3,), (2,), arange(2)), "outside its global size"),
        ("register_shard", ((4,), (-1,), (2,), arange(2)), "cannot be negative"),
        ("register_shard", ((4,), (0,), (3,), arange(2)), r"local tensor has shape \[2\]"),
        ("register_shard", ((4, 4), (0, 0), (2, 3), arange(3, 2)), "local tensor has shape"),
        ("register_shard", ((4, 4), (0,), (2,), arange(2)), "every dimension"),
        ("register_shard", ((4,), (0.5,), (2,), arange(2)), "whole numbers"),
        ("register_shard", ((4,), (0,), (0,), arange(2)), "local tensor has shape"),
        ("register_linear", ((2, 2), 3, 2, arange(2)), "outside its 4 elements"),
        ("register_linear", ((2, 2), -1, 2, arange(2)), "cannot be negative"),
        ("register_linear", ((2, 2), 0, 3, arange(2)), "has 2 elements"),
        ("register_linear", ((2, 2), (0, 0), (2, 1), arange(2)), "one number each"),
        ("register_linear", ((2, 3), 0, 6, arange(3, 2).T), "without a copy"),
    ],
)
def test_a_piece_that_does_not_fit_is_refused(space, method, arguments, message):
    with pytest.raises(LayoutError, match=message) as caught:
        getattr(space, method)("x", *arguments)
    assert "'x'" in str(caught.value) and isinstance(caught.value, ValueError)
    assert space.names() == []


def freed():
    tensor = arange(4)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: arange(3).to_sparse(), "to_dense"),
        (lambda: arange(3, 3).to_sparse_csr(), "to_dense"),
        (lambda: torch.quantize_per_tensor(arange(3), 1.0, 0, torch.qint8), "quantized"),
        (lambda: torch.nested.nested_tensor([arange(2), arange(3)]), "nested"),
        (lambda: torch.nested.nested_tensor([arange(2), arange(3)], layout=torch.jagged), "nested"),
        (lambda: torch.empty(3, device="meta"), "meta"),
        (lambda: torch.nn.LazyLinear(2).weight, "lazy module"),
        (lambda: torch.empty((1,) * 65), "limit is 64"),
        (lambda: arange(3).numpy(), "must be a torch.Tensor"),
        (freed, "freed"),
    ],
)
def test_a_tensor_without_plain_memory_is_refused(space, make, message):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tensor = make()
    with pytest.raises(SpacesError, match=message):
        space.register("x", tensor)


def test_names_are_any_text_up_to_the_limit(lab):
    space, (other,) = lab.space(2)
    names = ["", "a/b c\n\0", "重み.0", "é" * 2048]
    other.run(lambda me: [me.space.register(name, torch.tensor(len(name))) for name in names])
    assert [read(space, name).item() for name in names] == list(map(len, names))
    assert space.names() == sorted(names)
    for name, message in [
        ("é" * 2049, "limit is 4096"),
        (7, "must be a str"),
        ("\ud800", "Unicode"),
    ]:
        with pytest.raises(SpacesError, match=message):
            space.register(name, arange(1))


def test_registering_copies_nothing_and_changes_nothing(space):
    parameter = torch.nn.Parameter(arange(4))
    space.register("x", parameter)
    parameter.data.add_(1)
    assert torch.equal(read(space, "x"), arange(4) + 1)
    assert parameter.untyped_storage().resizable()
    torch.utils.swap_tensors(parameter, torch.nn.Parameter(arange(4)))


def test_the_same_box_replaces_a_disjoint_one_adds_and_the_rest_is_refused(space):
    space.register_shard("x", 6, 0, 3, torch.zeros(3))
    space.register_shard("x", 6, 3, 3, torch.ones(3))
    space.register_shard("x", 6, 0, 3, torch.full((3,), 2.0))
    for arguments, message in [
        ((6, 2, 2, arange(2)), "partly overlaps"),
        ((7, 6, 1, arange(1)), "Unregister the name first"),
        ((6, 0, 3, arange(3).double()), "float64"),
    ]:
        with pytest.raises(LayoutError, match=message):
            space.register_shard("x", *arguments)
    assert read(space, "x").tolist() == [2, 2, 2, 1, 1, 1]


def test_a_new_shape_needs_unregistering_and_old_views_notice(space):
    space.register("x", arange(4))
    old = space.get_tensor("x")
    with pytest.raises(LayoutError, match="Unregister the name first"):
        space.register("x", arange(6))
    space.unregister("x")
    space.register("x", arange(6))
    assert torch.equal(read(space, "x"), arange(6))
    for use in (old.local_copy, old.locality, old.localities):
        with pytest.raises(LayoutError, match="Get a new view"):
            use()


def test_a_refused_linear_piece_leaves_none_of_its_boxes(space):
    space.register_shard("x", (3, 3), (2, 0), (1, 1), arange(1, 1))
    with pytest.raises(LayoutError, match="partly overlaps"):
        space.register_linear("x", (3, 3), 1, 7, arange(7))
    assert space.get_tensor("x").localities() == {0: 1 / 9}


@pytest.mark.parametrize("lengths", [(2, 2, 2, 0), (3, 2, 2), (1, 0), (0, 5, 0)])
def test_uneven_and_empty_pieces(lab, lengths):
    def publish_and_read(me):
        total, start = sum(lengths), sum(lengths[: me.rank])
        part = arange(total)[start : start + lengths[me.rank]]
        me.space.register_shard("box", (total,), (start,), part.shape, part)
        me.space.register_linear("line", (total, 1), start, len(part), part)
        me.space.register_shard("past the end", (1,), (9,), (0,), part[:0])
        return read(me.space, "box"), read(me.space, "line"), me.space.get_tensor("box").locality()

    for length, (box, line, share) in zip(lengths, lab.job(len(lengths)).run(publish_and_read)):
        assert torch.equal(box, arange(sum(lengths))) and torch.equal(line[:, 0], box)
        assert share == length / sum(lengths)


def test_padding_of_flat_parameters_never_shows(lab):
    def publish_and_read(me):
        for name, shape in {"a": (5,), "b": (2, 3)}.items():
            padded = torch.full((8,), -1.0)
            padded[: arange(*shape).numel()] = arange(*shape).flatten()
            length = min(4, arange(*shape).numel() - 4 * me.rank)
            me.space.register_linear(
                name, shape, 4 * me.rank, length, padded.chunk(2)[me.rank][:length]
            )
        return read(me.space, "a").tolist(), read(me.space, "b").tolist()

    assert lab.job(2).run(publish_and_read) == [([0, 1, 2, 3, 4], [[0, 1, 2], [3, 4, 5]])] * 2


def test_coverage_counts_and_not_attendance(lab):
    space, (holder, bystander) = lab.space(3, timeout=600)
    holder.run(lambda me: me.space.register("x", arange(3)))
    bystander.freeze()
    assert torch.equal(read(space, "x"), arange(3))


@pytest.mark.parametrize(
    ("size", "dtype", "message"),
    [
        (6, torch.float32, r"Rank 0 registered 'x' float32 \[4\], but rank 1 .* float32 \[6\]"),
        (4, torch.int32, r"Rank 0 registered 'x' float32 \[4\], but rank 1 .* int32 \[4\]"),
    ],
)
def test_ranks_that_disagree_are_named_and_can_make_up(lab, size, dtype, message):
    space, (other,) = lab.space(2, timeout=600)
    space.register_shard("x", 4, 0, 2, arange(2))
    other.run(lambda me: me.space.register_shard("x", size, 2, 2, arange(2, dtype=dtype)))
    with pytest.raises(LayoutError, match=message):
        read(space, "x")
    other.run(
        lambda me: (me.space.unregister("x"), me.space.register_shard("x", 4, 2, 2, arange(2)))
    )
    assert read(space, "x").tolist() == [0, 1, 0, 1]


def test_an_unknown_name_gets_a_suggestion(space):
    space.register("layers.0.weight", arange(2))
    view = space.get_tensor("layer.0.weight")
    with pytest.raises(TensorNotFoundError, match="^No rank .* 'layers.0.weight'") as caught:
        view.local_copy(timeout=0.1)
    assert isinstance(caught.value, KeyError)
    with pytest.raises(TensorNotFoundError, match="holds no piece"):
        space.unregister("other")


def test_a_hole_names_the_range_and_the_rank_to_check(lab):
    space, _ = lab.space(2)
    space.register_shard("x", (4, 3), (0, 0), (3, 3), arange(3, 3))
    space.names()
    with pytest.raises(IncompleteTensorError, match=r"'x' \[4, 3\] .* \[3:4, 0:3\].* on rank 1"):
        read(space, "x", timeout=0.2)


def test_a_read_cannot_overwrite_its_own_source(space):
    square = arange(64, 64)
    space.register("x", square)
    view = space.get_tensor("x")
    for source, out in [(view.T, square), (view[:-1], square[1:])]:
        with pytest.raises(LayoutError, match="its own source"):
            source.local_copy(out)
    view.local_copy(square)
    view[:32].local_copy(square[32:])
    assert torch.equal(square, arange(32, 64).repeat(2, 1))


def test_autograd_notices_a_read_into_a_saved_tensor(space):
    space.register("x", arange(3))
    weight = torch.ones(3, requires_grad=True)
    loss = (weight * weight).sum()
    read(space, "x", out=weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.deepcopy])
def test_a_view_is_not_taken_for_its_data(space, duplicate):
    with pytest.raises(SpacesError, match="holds no data"):
        duplicate({"x": space.get_tensor("x")})


@pytest.mark.parametrize(
    "key",
    [
        4,
        -5,
        (0, 0, 0),
        slice(None, None, -1),
        slice(0, 2, 0),
        slice(0.5),
        [0, 1],
        True,
        (..., ...),
        torch.tensor([1]),
        "a",
    ],
    ids=str,
)
def test_an_index_that_is_not_basic_or_not_inside_is_refused(space, key):
    space.register("x", arange(4, 3))
    with pytest.raises(IndexError) as caught:
        space.get_tensor("x")[key]
    assert isinstance(caught.value, SpacesError)


def test_an_argument_in_the_wrong_place_is_named(space):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    for call, argument in [
        (lambda: space.register_module(model.state_dict()), "model"),
        (lambda: space.register_optimizer(optimizer, model), "model"),
        (lambda: space.track(model), "optimizer"),
        (lambda: space.pull(model, {"weight": "w"}), "prefix"),
        (lambda: space.snapshot(model, torch.bfloat16), "prefix"),
    ]:
        with pytest.raises(SpacesError, match=f"`{argument}` must be"):
            call()
