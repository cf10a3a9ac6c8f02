"""What a pull checks, what it moves and what it reports, the first time and every time after."""

import gc
import weakref
from concurrent.futures import CancelledError

import pytest
import torch
from torch import nn

import spaces
from spaces import (
    IncompleteTensorError,
    LayoutError,
    PeerUnavailableError,
    TensorNotFoundError,
    VersionConflictError,
)
from spaces_core import faults
from tests.adapters.models import TOKENS, Net
from tests.data import arange, same_bits


@pytest.fixture
def reader(lab, space):
    """Reads `space` from outside."""
    return lab.keep(spaces.connect(space.address, space.token, timeout=20))


def assert_same_state(one, other):
    assert all(map(same_bits, one.state_dict().values(), other.state_dict().values()))


def test_tied_weights_move_once(space, reader):
    space.register_module(source := Net(), "policy.")
    space.register("policy.extra", arange(1))
    space.register("elsewhere", arange(1))
    for target in (model := Net(seed=1), Net(seed=2).state_dict()):
        report = reader.pull(target, "policy.")
        nbytes = sum(tensor.nbytes for tensor in (*source.parameters(), source.shift))
        assert (sum(report.bytes_by_route.values()), report.unused) == (nbytes, ["policy.extra"])
        assert report.version == 0 and report.seconds > 0
    assert_same_state(model, source)


@pytest.mark.parametrize("dropped", ["embed.weight", "head.weight"])
def test_a_source_may_have_one_of_two_tied_names_and_register_it_late(space, reader, dropped):
    transfer = reader.pull_async(target := Net(seed=1))
    assert reader.names() == []
    space.register_state_dict({k: v for k, v in Net().state_dict().items() if k != dropped})
    transfer.result()
    assert_same_state(target, Net())


@pytest.mark.parametrize("kind", [dict, lambda mapping: lambda name: mapping.get(name, name)])
def test_a_mapping_renames_composes_and_skips(space, reader, kind):
    space.register_state_dict({"q": arange(2, 3), "k": -arange(1, 3), "same": arange(2), "n": 5})
    q, k = reader.get_tensor("q"), reader.get_tensor("k")
    mapping = {"a.0": "k", "a.1": spaces.cat([q, k]).T, "kept": None, "count": "n"}
    target = {"a": [torch.zeros(1, 3), torch.zeros(3, 3)], "kept": torch.ones(1), "count": 0}
    report = reader.pull(target := target | {"same": torch.zeros(2)}, mapping=kind(mapping))
    assert torch.equal(target["a"][0], -arange(1, 3))
    assert torch.equal(target["a"][1], torch.cat([arange(2, 3), -arange(1, 3)]).T)
    assert (target["kept"], target["count"], target["same"].tolist()) == (1, 5, [0, 1])
    assert report.unused == []


def test_a_bad_mapping_or_target_is_refused(space, reader):
    space.register("w", arange(2))
    for target, mapping, message in [
        ({"w": arange(2)}, {"typo": "w"}, "'typo', which the target does not have"),
        ({"w": arange(2)}, {"w": space.get_tensor("w")}, "another space"),
        ({"w": torch.zeros(1).expand(2)}, None, "share memory"),
        ({"w": torch.zeros(2, device="meta")}, None, "meta tensor"),
        (nn.LazyLinear(2), None, "lazy module"),
        (arange(2), None, "a module or a state dict"),
    ]:
        with pytest.raises(LayoutError, match=message):
            reader.pull(target, mapping=mapping)
    with pytest.raises(spaces.ArgumentError, match="gives 'w' a Tensor"):
        reader.pull({"w": arange(2)}, mapping={"w": arange(2)})


@pytest.mark.parametrize(
    ("bad", "cast", "error", "message"),
    [
        ({"w": torch.zeros(4, 3, dtype=torch.bfloat16)}, False, TypeError, "'w'.*cast=True"),
        ({"w": torch.zeros(4, 2)}, False, LayoutError, r"'w' has shape \[4, 2\].*\[4, 3\]"),
        ({"w": torch.zeros(4, 2)}, True, LayoutError, r"'w' has shape \[4, 2\].*\[4, 3\]"),
        ({"w": torch.zeros(1), "half": torch.zeros(1)}, False, LayoutError, "'w'.*'half'"),
        ({"ww": torch.zeros(4, 3)}, False, TensorNotFoundError, "'ww'.*Similar names: 'w'"),
        ({"half": torch.zeros(4)}, False, IncompleteTensorError, r"'half'.*\[2:4\]"),
    ],
)
def test_nothing_is_written_unless_everything_fits(space, bad, cast, error, message):
    space.register_state_dict({"good": arange(2) + 1, "step": 1, "w": arange(4, 3)})
    space.register_shard("half", 4, 0, 2, arange(2))
    target = {"good": torch.zeros(2), "step": 0, **bad}
    with pytest.raises(error, match=message) as caught:
        space.pull(target, cast=cast, timeout=0.1)
    assert not target["good"].any() and not target["step"]
    assert "incomplete" not in str(caught.value)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int8, torch.bool])
@pytest.mark.filterwarnings("ignore:cast=True drops")
def test_cast_converts_as_to_does(space, reader, dtype):
    space.register("w", source := arange(4, 3) / 3 - 1)
    reader.pull(target := {"w": torch.zeros(3, 4, dtype=dtype).T}, cast=True)
    assert same_bits(target["w"], source.to(dtype))


@pytest.mark.parametrize("dtypes", [(torch.float16, torch.float32), (torch.float32, torch.float16)])
def test_a_cast_from_or_into_a_negative_view_keeps_the_sign(space, dtypes):
    values = torch.tensor([1.5, 2, 3], dtype=dtypes[0])
    space.register("plain", values)
    space.snapshot({"negative": torch._neg_view(-values)}, dtype=dtypes[1])
    target = {"plain": torch._neg_view(torch.zeros(3, dtype=dtypes[1])), "negative": torch.zeros(3)}
    space.pull(target, cast=True)
    assert [tensor.resolve_neg().tolist() for tensor in target.values()] == [[1.5, 2, 3]] * 2


def test_targets_may_be_of_several_subclasses(space):
    space.register_state_dict({"a": arange(3, 4), "b": arange(3, 4)})
    target = {n: torch.zeros(4, 3).T.as_subclass(type(n, (torch.Tensor,), {})) for n in "ab"}
    space.pull(target)
    assert all(tensor.tolist() == arange(3, 4).tolist() for tensor in target.values())


@pytest.mark.slow
def test_a_pull_that_fails_midway_says_that_the_target_is_incomplete(lab):
    space, owners = lab.space(3, timeout=20)
    owners.run(lambda me: me.space.register(f"w{me.rank}", arange(4)))
    space.pull(target := {"w1": torch.zeros(4), "w2": torch.zeros(4)})
    owners[1].kill()
    with pytest.raises(PeerUnavailableError, match=r"Rank 2.*The target is incomplete"):
        space.pull(target, timeout=2)


async def test_min_version_waits_and_a_pull_can_be_awaited_or_cancelled(space, reader):
    space.register("w", source := torch.zeros(2))
    target = {"w": torch.full((2,), -1.0)}
    with pytest.raises(VersionConflictError, match="version 2"):
        reader.pull(target, min_version=2, timeout=0.1)
    cancelled = reader.pull_async(target, min_version=2)
    assert cancelled.cancel()
    with pytest.raises(CancelledError):
        cancelled.result()
    assert target["w"].tolist() == [-1, -1]
    transfer = reader.pull_async(target, min_version=2)
    for _ in range(2):
        with space.update():
            source += 1
    assert (await transfer).version == 2 and target["w"].tolist() == [2, 2]


def test_autograd_notices_a_pull_and_inference_tensors_take_one(space, reader):
    space.register_module(Net())
    loss = (target := Net(seed=1))(TOKENS).sum()
    reader.pull(target)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        target = Net(seed=1).double()
    reader.pull_async(target, cast=True).result()
    assert_same_state(target, Net().double())


def test_a_repeated_pull_matches_its_target_once(space, reader):
    space.snapshot(Net())
    reader.pull(target := Net(seed=9))
    with faults.inject("pull.bind", lambda: pytest.fail("The target was matched again.")):
        for seed in (1, 2):
            space.snapshot(Net(seed))
            assert reader.pull(target, min_version=seed).version == seed
            assert_same_state(target, Net(seed))


def _set(change):
    return lambda target: setattr(target["w"], "data", change(target["w"].data))


@pytest.mark.parametrize(
    ("change", "refusal"),
    [
        (lambda target: target["w"].t_(), None),
        (lambda target: target.update(w=target["w"].conj()), None),
        (lambda target: target.update(w=target["w"]._neg_view()), None),
        (lambda target: target.update(w=target.pop("v"), v=target["w"]), None),
        (lambda target: target["w"].share_memory_(), None),
        (_set(torch.zeros_like), None),
        (_set(lambda w: w.view(4)), "has shape"),
        (_set(lambda w: w.view(torch.int64)), "cast=True"),
        (_set(lambda w: w[:1].expand(2, 2)), "share memory"),
        (lambda target: target["w"].untyped_storage().resize_(0), "no memory"),
        (lambda target: target["w"].untyped_storage().resize_(0).resize_(8), "no memory"),
        (lambda target: target.update(w=target["w"].to_sparse()), "to_dense"),
    ],
)
def test_a_repeated_pull_notices_a_changed_target(space, reader, change, refusal):
    source = {"w": arange(2, 2) * (1 + 2j), "v": arange(2, 2) * 3j}
    space.register_state_dict(source)
    reader.pull(target := {name: torch.zeros_like(value) for name, value in source.items()})
    change(target)
    if refusal:
        with pytest.raises(LayoutError, match=refusal):
            reader.pull(target)
    else:
        reader.pull(target)
        assert all(same_bits(target[name], source[name]) for name in source)


def test_a_repeated_pull_notices_changed_arguments_and_sources(space, reader):
    space.register_state_dict(source := {"a.w": arange(2), "b.w": arange(2) + 5})
    target = {"w": torch.zeros(2)}

    def pulled(*args, **options):
        reader.pull(target, *args, **options)
        return target["w"].tolist()

    assert [pulled("a."), pulled("b."), pulled("a.")] == [[0, 1], [5, 6], [0, 1]]
    assert [pulled(mapping={"w": name}) for name in source] == [[0, 1], [5, 6]]
    with space.update():
        source["a.w"] = arange(2, dtype=torch.int32) + 7
    assert pulled("a.", cast=True) == [7, 8]
    with pytest.raises(LayoutError, match="cast=True"):
        pulled("a.")
    with space.update():
        source.update({"a.w": arange(2, dtype=torch.int8), "a.new": 1, "b.w": arange(3)})
    assert pulled("a.", cast=True) == [0, 1]
    assert reader.pull(target, "a.", cast=True).unused == ["a.new"]
    with pytest.raises(LayoutError, match="has shape"):
        pulled("b.")


def test_a_reader_does_not_keep_a_target_alive(space):
    space.register("w", arange(2))
    space.pull(target := {"w": torch.zeros(2)})
    storage = weakref.ref(target.pop("w").untyped_storage())
    gc.collect()
    assert storage() is None
