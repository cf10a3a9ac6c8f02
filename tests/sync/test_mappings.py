"""What a real generator's mapping needs: more views, computed sources and casts at the holder."""

import time
import weakref
from math import prod

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import spaces
from tests.data import arange, same_bits
from tests.sync.jobs import KINDS, readers, train, trainer

WHOLE = arange(12, 6, 4)


@pytest.fixture(scope="module")
def sharded(module_lab):
    space, (other,) = module_lab.space(2)
    space.register_shard("w", WHOLE.shape, (0, 0, 0), (5, 6, 4), WHOLE[:5])
    other.run(lambda me: me.space.register_shard("w", (12, 6, 4), (5, 0, 0), (7, 6, 4), WHOLE[5:]))
    return space


@st.composite
def factors(draw, number):
    found = []
    for _ in range(draw(st.integers(0, 3))):
        rest = number // prod(found)
        found.append(draw(st.sampled_from([n for n in range(1, rest + 1) if not rest % n])))
    return [*found, draw(st.sampled_from([-1, number // prod(found)]))]


@given(st.data())
def test_any_chain_of_view_methods_gives_what_torch_gives(sharded, data):
    view, expected = sharded.get_tensor("w"), WHOLE
    for _ in range(data.draw(st.integers(1, 4))):
        dims = st.integers(-expected.ndim, expected.ndim - 1)
        dim, other, pick = data.draw(dims), data.draw(dims), data.draw(st.integers(0, 99))
        shape, sizes = (data.draw(factors(n)) for n in (expected.numel(), expected.shape[dim]))
        calls = [
            ("reshape", shape),
            ("unflatten", dim, sizes),
            ("transpose", dim, other),
            ("split", 1 + pick % 5, dim),
            ("__getitem__", slice(None, None, 2)),
            *[("unbind", dim)] * (expected.ndim > 1),
        ]
        name, *arguments = data.draw(st.sampled_from(calls))
        view, expected = (getattr(one, name)(*arguments) for one in (view, expected))
        if isinstance(expected, tuple):
            assert len(view) == len(expected)
            view, expected = view[pick % len(view)], expected[pick % len(view)]
        assert view.size() == expected.size() and view.size(-1) == expected.size(-1)
    assert torch.equal(sharded.from_handle(view.handle()).local_copy(), expected)


def test_split_takes_a_list_and_a_reshape_that_is_undone_costs_nothing(sharded):
    view = sharded.get_tensor("w")
    assert [part.shape[1] for part in view.split([1, 0, 5], 1)] == [1, 0, 5]
    assert view.unflatten(0, (3, 4)).reshape(12, 6, 4)._view == view._view


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda v: v.reshape(5, -1), r"cannot have the shape \[5, -1\]"),
        (lambda v: v.reshape(-1, -1), "cannot have the shape"),
        (lambda v: v.unflatten(0, (5, 2)), "12 elements"),
        (lambda v: v.split([1, 2]), "cannot be split"),
        (lambda v: v.split(0), "cannot be split"),
        (lambda v: v.transpose(0, 3), "no dimension 3"),
        (lambda v: v.size(3), "no dimension 3"),
    ],
)
def test_a_shape_that_does_not_fit_is_refused(sharded, call, message):
    with pytest.raises(spaces.IndexingError, match=message):
        call(sharded.get_tensor("w"))


def test_a_reshape_that_cannot_be_a_view_says_so_and_its_advice_works(space):
    space.register("w", whole := arange(20_000, 2))
    with pytest.raises(
        spaces.LayoutError, match=r"cannot be viewed .* spaces.apply\(torch.reshape"
    ):
        (view := space.get_tensor("w")).reshape(-1)
    flat = spaces.apply(torch.reshape, view, (-1,))
    space.pull(target := {"w": torch.empty(40_000)}, mapping={"w": flat})
    assert torch.equal(target["w"], whole.flatten())


def test_a_view_that_several_entries_use_is_fetched_once(sharded):
    view = sharded.get_tensor("w")
    mapping = {"a": "w", "b": view, "c": view[3], "d": view[3], "e": view[3]}
    target = {name: torch.zeros(WHOLE.shape if name in "ab" else (6, 4)) for name in mapping}
    target["e"] = torch.zeros(4, 6).T
    for _ in range(2):
        assert sharded.pull(target, mapping=mapping).wire_bytes == WHOLE.nbytes + WHOLE[3].nbytes
        assert all(
            torch.equal(t, WHOLE if name in "ab" else WHOLE[3]) for name, t in target.items()
        )


def test_lora_is_merged_and_fp8_weights_come_with_their_scales(space):
    def scale_of(w):
        return w.abs_().amax(1, keepdim=True) / 448

    def quantize(w):
        return (w / scale_of(w.clone())).to(torch.float8_e4m3fn)

    state = {"w": torch.randn(8, 6), "a": torch.randn(2, 6), "b": torch.randn(8, 2)}
    space.register_state_dict(state | {"v": torch.randn(3), "extra": torch.ones(1)})
    w, a, b = map(space.get_tensor, state)
    mapping = {
        "scale": spaces.apply(scale_of, w),
        "merged": spaces.apply(lambda w, a, b, alpha: w + alpha * b @ a, w, a, b, 0.5),
        "fp8": spaces.apply(quantize, w),
        "plain": "w",
    }
    expected = {
        "scale": scale_of(state["w"].clone()),
        "merged": state["w"] + 0.5 * state["b"] @ state["a"],
        "fp8": quantize(state["w"]),
        "plain": state["w"],
        "v": space.get_tensor("v").local_copy(),
    }
    target = {name: torch.empty_like(tensor) for name, tensor in expected.items()}
    seen = []
    report = space.pull(target, mapping=mapping, progress=lambda *numbers: seen.append(numbers))
    assert all(same_bits(target[name], expected[name]) for name in expected)
    nbytes = sum(tensor.nbytes for tensor in state.values()) + 12
    assert (report.wire_bytes, report.attempts, report.unused) == (nbytes, 1, ["extra"])
    assert {total for _, total in seen} == {nbytes}


def test_only_a_few_inputs_and_results_are_in_memory(space):
    def double(tensor):
        assert not [ref for ref in alive if ref() is not None]
        alive.extend(map(weakref.ref, (tensor, result := tensor * 2)))
        return result

    space.register_state_dict(state := {str(n): torch.full((4,), n) for n in range(9)})
    alive, target = [], {name: torch.empty_like(tensor) for name, tensor in state.items()}
    space.pull(target, mapping=lambda name: spaces.apply(double, space.get_tensor(name)))
    assert len(alive) == 18 and target["8"].tolist() == [16] * 4


@pytest.mark.parametrize("kind", KINDS)
def test_every_function_gets_the_pulls_version_while_training_goes_on(lab, kind):
    def sync(me):
        parts = me.reader.get_tensor("w").chunk(8)
        mapping = {n: spaces.apply(torch.neg, part) for n, part in zip("abcdefg", parts)}
        target = {name: torch.empty(parts[0].shape) for name in "abcdefgh"}
        versions = set()
        while len(versions) < 8:
            version = me.reader.pull(target, mapping=mapping | {"h": parts[7]}).version
            assert [t.unique().item() for t in target.values()] == [-version] * 7 + [version]
            versions.add(version)

    (job := trainer(lab, kind, ranks=2)).run(train, 0.002)
    readers(lab, job).run(sync)


def test_a_sharded_target_takes_its_part_of_a_result(lab):
    def sync(me):
        with spaces.Spaces() as space:
            space.register("w", arange(5, 3))
            mesh, w = init_device_mesh("cpu", (2,)), space.get_tensor("w")
            # The second rank has no part of these two.
            top = {name: spaces.apply(lambda w: w.amax()[None], w) for name in "ab"}
            shapes = {"w": (3, 5), "a": (1,), "b": (1,)}
            target = {
                n: distribute_tensor(torch.zeros(s), mesh, [Shard(0)]) for n, s in shapes.items()
            }
            space.pull(target, mapping={"w": spaces.apply(torch.t, w)} | top)
            whole = {name: tensor.full_tensor() for name, tensor in target.items()}
            return torch.equal(whole["w"], arange(5, 3).T) and whole["b"].item() == 14

    assert lab.group(2).run(sync) == [True, True]


@pytest.mark.parametrize(
    ("fn", "kind", "message"),
    [
        (lambda w: w[:1], spaces.LayoutError, r"'x' has shape \[2\], but its function gave \[1\]"),
        (lambda w: w.double(), spaces.DtypeError, "cast=True"),
        (lambda w: (w, w), spaces.LayoutError, "its function gave a tuple"),
        (lambda w: 1 / 0, ZeroDivisionError, "zero"),
    ],
)
def test_a_wrong_result_is_an_error_and_leaves_no_pin(space, fn, kind, message):
    space.register("w", torch.ones(2))
    with pytest.raises(kind, match=message):
        space.pull({"x": torch.ones(2)}, mapping={"x": spaces.apply(fn, space.get_tensor("w"))})
    assert space.metrics()["pins"] == 0


def test_a_function_that_outlasts_the_lease_is_named(lab, monkeypatch):
    def outlast(w):
        time.sleep(0.3)
        space.snapshot(state)
        return w

    monkeypatch.setenv("SPACES_LEASE", "0.2")
    space, state = lab.space(1)[0], {name: torch.ones(1) for name in "ab"}
    space.snapshot(state)
    with pytest.raises(spaces.VersionConflictError, match=r"'a' took .* SPACES_LEASE"):
        space.pull(state, mapping=lambda name: spaces.apply(outlast, space.get_tensor(name)))


def test_a_tied_target_has_one_source(space):
    space.register_state_dict({"embed": torch.ones(2), "head": torch.ones(2)})
    target = dict.fromkeys(("embed", "head"), torch.zeros(2))
    negated = spaces.apply(torch.neg, space.get_tensor("embed"))
    with pytest.raises(spaces.LayoutError, match="Map 'head' to None"):
        space.pull(target, mapping={"embed": negated})
    for head in (None, negated):
        space.pull(target, mapping={"embed": negated, "head": head})
        assert target["head"].tolist() == [-1, -1]


def test_apply_does_not_hide_that_targets_overlap(space):
    space.register_state_dict({"qkv": torch.ones(6), "q": torch.full((2,), 5.0)})
    q, memory = space.get_tensor("q"), torch.zeros(6)
    target = {"qkv": memory, "q": memory[:2], "top": torch.zeros(())}
    top = {"top": spaces.apply(torch.amax, q)}
    for mapping in (top, top | {"q": spaces.apply(torch.clone, q)}):
        with pytest.raises(spaces.LayoutError, match="share memory"):
            space.pull(target, mapping=mapping)


def test_a_tied_target_may_be_read_beside_a_function_of_it(space):
    space.register_state_dict(dict.fromkeys(("embed", "head"), torch.ones(2)))
    target = dict.fromkeys(("embed", "head"), torch.zeros(2)) | {"sum": torch.zeros(())}
    space.pull(target, mapping={"sum": spaces.apply(torch.sum, space.get_tensor("embed"))})
    assert (target["head"].tolist(), target["sum"].item()) == ([1, 1], 2)


def test_all_misspelt_inputs_are_listed(space):
    with pytest.raises(KeyError, match="'a', 'b'"):
        space.pull(
            {name: torch.zeros(1) for name in "ab"},
            mapping=lambda name: spaces.apply(torch.neg, space.get_tensor(name)),
            timeout=0.2,
        )


@pytest.mark.parametrize("route", ["stream", "grpc"])
def test_the_holder_makes_a_narrowing_cast(lab, space, route):
    def noise(*shape, dtype=torch.float32):
        values = torch.randn(shape, dtype=dtype) * 1e3
        values.view(-1)[:3] = torch.tensor([float("inf"), -0.0, 1e-40])
        return values

    pairs = {
        "large": (noise(1500, 1001), torch.bfloat16),
        "transposed": (noise(7, 300).T, torch.bfloat16),
        "columns": (noise(90, 70)[:, 5::3], torch.float16),
        "double": (noise(33, dtype=torch.float64), torch.bfloat16),
        "same": (noise(5), torch.float32),
        "wider": (noise(5), torch.float64),
        "negative": (torch._neg_view(noise(5)), torch.bfloat16),
    }
    space.register_state_dict({name: tensor for name, (tensor, _) in pairs.items()})
    reader = lab.keep(spaces.connect(space.address, space.token, routes=[route]))
    target = {name: torch.empty(t.shape, dtype=dtype) for name, (t, dtype) in pairs.items()}
    report = reader.pull(target, cast=True)
    assert all(same_bits(target[name], t.to(dtype)) for name, (t, dtype) in pairs.items())
    narrowed = sum(target[name].nbytes for name in ("large", "transposed", "columns", "double"))
    assert report.wire_bytes == report.bytes_by_route[route] == narrowed + 3 * 20
    copy = reader.get_tensor("large")[3:, 1::2].local_copy(dtype=torch.bfloat16)
    assert same_bits(copy, target["large"][3:, 1::2])
