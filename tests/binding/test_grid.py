"""`pull` and `load` take the same mappings, from a space and from each kind of checkpoint."""

import itertools
import threading
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch import nn

import spaces
from spaces_core import faults
from tests.checkpoint.test_huggingface import TOKENS, build
from tests.checkpoint.test_safetensors import load_folder
from tests.data import arange

SOURCES = ("space", "dcp", "safetensors")
CALLS = {
    "pull": lambda target, source, **options: source.pull(target, **options),
    "load": spaces.load,
    # A plain value that is left alone keeps a load from running as a pull.
    "planned load": lambda target, source, **options: spaces.load(
        target | {"epoch": 0}, source, allow_missing=True, **options
    ),
}
SAVED = {"m.a": arange(6, 4), "m.b": arange(6, 4) + 100, "m.c": arange(4, 3) + 200}
KEPT = torch.full((6, 4), -1.0)


def merge(a, c, scale):
    return scale * a @ c


# Each takes `get_tensor` and the module with `cat`, and says where the entry "x" comes from.
VIEWS = {
    "whole": lambda get, lib: get("m.b"),
    "slice": lambda get, lib: get("m.b")[1:, 1:3],
    "steps": lambda get, lib: get("m.b")[::2, 1::2],
    "turned": lambda get, lib: get("m.b").T,
    "cat": lambda get, lib: lib.cat([get("m.b")[4:], get("m.c").T, get("m.a")[:2]]),
    "stack": lambda get, lib: lib.stack([get("m.b"), get("m.a")], 1),
    "reshape": lambda get, lib: get("m.b").reshape(3, 2, 4),
}


def cases(get):
    """Yields what a mapping gives "x", with the values that "x" must then have."""
    yield "m.b", SAVED["m.b"]
    yield "m.a", SAVED["m.a"]
    yield None, KEPT
    for view in VIEWS.values():
        yield view(get, spaces), view(SAVED.get, torch)
    yield spaces.apply(merge, get("m.a"), get("m.c"), 2), merge(SAVED["m.a"], SAVED["m.c"], 2)
    yield spaces.apply(torch.neg, get("m.b")[1:]), -SAVED["m.b"][1:]


def write(folder, state):
    for kind in SOURCES[1:]:
        spaces.save(state, folder / kind, format=kind)


@contextmanager
def opened(kind, folder, state):
    if kind == "space":
        with spaces.Spaces(timeout=20) as space:
            space.register_state_dict(state)
            yield space
    else:
        with spaces.open_checkpoint(folder / kind) as saved:
            yield saved


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write(path := tmp_path_factory.mktemp("grid"), SAVED)
    return path


@pytest.fixture(params=SOURCES)
def source(request, folder):
    with opened(request.param, folder, SAVED) as found:
        yield found


def check_every_mapping(call, source, blank, values_of):
    """The entry "a" is left out of the dicts, so it comes from its own name after the prefix."""
    for given, expected in cases(source.get_tensor):
        for mapping in ({"x": given}, {"x": given, "a": "m.a"}.get):
            for dtype in (torch.float32, torch.float64):
                target = {"x": blank(expected.shape, dtype), "a": blank((6, 4), dtype)}
                call(target, source, prefix="m.", mapping=mapping, cast=dtype != torch.float32)
                assert values_of(target["x"]).tolist() == expected.tolist(), given
                assert values_of(target["a"]).tolist() == SAVED["m.a"].tolist(), given


@pytest.mark.parametrize("call", CALLS)
def test_every_mapping_fills_a_plain_target(source, call):
    def blank(shape, dtype):
        return torch.full(shape, -1, dtype=dtype)

    check_every_mapping(CALLS[call], source, blank, torch.clone)


@pytest.mark.parametrize("kind", SOURCES)
def test_every_mapping_fills_a_sharded_target(group, folder, kind):
    def run(me):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import DTensor, Shard, full

        mesh = init_device_mesh("cpu", (2,))

        def blank(shape, dtype):
            # One dtype is cut into rows, and the other into columns.
            placements = [Shard(int(dtype == torch.float64))]
            return full(shape, -1, dtype=dtype, device_mesh=mesh, placements=placements)

        with opened(kind, folder, SAVED) as source:
            for call in CALLS.values():
                check_every_mapping(call, source, blank, DTensor.full_tensor)

    group(2).run(run)


@pytest.mark.parametrize("call", ["pull", "load"])
def test_an_empty_dict_takes_all_that_is_under_the_prefix(source, call):
    report = CALLS[call](target := {}, source, prefix="m.")
    assert {f"m.{key}": tensor.tolist() for key, tensor in target.items()} == {
        name: tensor.tolist() for name, tensor in SAVED.items()
    }
    assert report.unused == []


@pytest.mark.parametrize("kind", ["space", "dcp"])
def test_both_give_an_empty_dict_the_same_containers_and_values(tmp_path, kind):
    state = {"model": {"w": arange(2), "layers": [arange(1)]}, "step": 7}
    spaces.save(state, tmp_path / "dcp")
    with opened(kind, tmp_path, state) as source:
        source.pull(pulled := {})
        spaces.load(loaded := {}, source)
    assert pulled["step"] == 7 and repr(sorted(pulled.items())) == repr(sorted(loaded.items()))


def test_an_empty_dict_waits_for_a_name_unless_it_has_a_mapping(space):
    with pytest.raises(spaces.TensorNotFoundError, match=r"'m\.\*'"):
        space.pull({}, "m.", timeout=0.1)
    pulling = space.pull_async(target := {})
    space.register("w", arange(2))
    assert pulling.result().unused == [] and target["w"].tolist() == [0, 1]
    assert space.pull(nothing := {}, mapping={}).unused == ["w"] and not nothing


def test_an_empty_dict_takes_the_names_and_shapes_of_the_version_that_it_waits_for(space):
    space.snapshot({"kept": arange(2)}, version=1)
    newer, is_waiting = {"kept": arange(3), "added": arange(4)}, threading.Event()
    with faults.inject("directory.waiting", is_waiting.set):
        pulling = space.pull_async(target := {}, min_version=2)
        assert is_waiting.wait(20)
    space.snapshot(newer, version=2)
    report = pulling.result()
    assert (report.version, report.unused) == (2, [])
    torch.testing.assert_close(target, newer)


@pytest.mark.parametrize("kind", ["space", "dcp"])
@pytest.mark.parametrize("call", ["pull", "load"])
def test_inner_empty_dicts_take_what_is_under_their_keys_or_stay_empty(tmp_path, kind, call):
    state = {"model": {"w": arange(2), "step": 7}, "bias": arange(3), "other": arange(1)}
    spaces.save(state, tmp_path / "dcp")
    target = {"model": {}, "bias": torch.zeros(3), "none": {}}
    with opened(kind, tmp_path, state) as source:
        assert CALLS[call](target, source).unused == ["other"]
    torch.testing.assert_close(target, {"model": state["model"], "bias": arange(3), "none": {}})


def test_an_empty_dict_takes_the_names_that_appear_while_the_rest_is_waited_for(space):
    is_waiting = threading.Event()
    with faults.inject("directory.waiting", is_waiting.set):
        pulling = space.pull_async(target := {"w": torch.zeros(2), "extra": {}})
        assert is_waiting.wait(20)
    space.snapshot(state := {"w": arange(2), "extra": {"x": arange(3)}}, version=1)
    assert pulling.result().unused == []
    torch.testing.assert_close(target, state)


def test_a_dict_that_stayed_empty_takes_a_name_that_is_published_later(lab, space):
    reader = lab.keep(spaces.connect(space.address, space.token, timeout=20))
    target = {"extra": {}}
    for _ in range(2):
        assert reader.pull(target).unused == [] and target == {"extra": {}}
    space.register("extra.x", arange(3))
    reader.pull(target)
    torch.testing.assert_close(target, {"extra": {"x": arange(3)}})


def _register(me, name):
    me.space.register(name, arange(2))


def test_an_empty_dict_does_not_silently_lack_the_names_of_a_dead_rank(lab):
    job = lab.job(2)
    job[0].run(_register, "first")
    job[1].run(_register, "second")
    address, token = job[0].run(lambda me: (me.space.address, me.space.token))
    knowing, new = (lab.keep(spaces.connect(address, token, timeout=1)) for _ in range(2))
    assert knowing.names() == ["first", "second"]
    job[1].kill()
    for reader in (knowing, new):
        for call in (reader.pull, partial(spaces.load, source=reader)):
            with pytest.raises(spaces.PeerUnavailableError, match="Rank 1"):
                call({})
    for call in (new.pull, partial(spaces.load, source=new)):
        with pytest.raises(spaces.PeerUnavailableError, match="Rank 1"):
            call({"first": torch.zeros(2), "more": {}})
    with pytest.raises(spaces.PeerUnavailableError, match="Rank 1"):
        spaces.load({"first": torch.zeros(2), "second": torch.zeros(2)}, new, allow_missing=True)


def test_a_dict_that_a_pull_has_filled_can_be_pulled_into_again(tmp_path):
    spaces.save({"rng": spaces.RandomState(), "pair": (arange(2), 3)}, tmp_path)
    with spaces.open_checkpoint(tmp_path) as saved:
        saved.pull(target := {})
        before = repr(target)
        target["pair"] = (torch.zeros(2), 0)
        assert saved.pull(target).unused == [] and repr(target) == before


@pytest.mark.parametrize("call", ["pull", "load"])
def test_a_missing_name_that_the_mapping_gives_is_in_the_error(tmp_path, call):
    spaces.save({"w": arange(2)}, tmp_path)
    with spaces.open_checkpoint(tmp_path) as saved, pytest.raises(LookupError, match="'typo'"):
        CALLS[call]({"x": torch.zeros(2)}, saved, mapping={"x": "typo"})


def test_a_module_with_a_state_dict_hook_needs_one_of_its_tied_keys(space):
    space.register("0.weight", arange(2, 2))
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(2)))
    model[1].weight = model[0].weight
    model.register_state_dict_post_hook(lambda *_: None)
    assert spaces.load(model, space).missing == []
    assert torch.equal(model[1].weight, arange(2, 2))


@pytest.mark.parametrize("call", CALLS)
def test_tied_entries_need_one_source_and_refuse_two_that_differ(source, call):
    target = dict.fromkeys(("a", "head"), torch.zeros(6, 4))
    CALLS[call](target, source, prefix="m.")
    assert torch.equal(target["head"], SAVED["m.a"])
    with pytest.raises(spaces.LayoutError, match="'a' and 'head' share memory"):
        CALLS[call](target, source, prefix="m.", mapping={"head": "m.b"})
    assert torch.equal(target["head"], SAVED["m.a"])


@pytest.mark.parametrize("call", CALLS)
def test_bad_input_is_refused_before_anything_is_written(source, folder, call):
    get, target = source.get_tensor, {"a": torch.zeros(6, 4), "x": torch.zeros(6, 4), "n": 0}
    with spaces.open_checkpoint(folder / "dcp") as other:
        foreign = other.get_tensor("m.b")
    for mapping, kind, message in [
        ({"typo": "m.b"}, spaces.LayoutError, "'typo', which the target does not have"),
        ({"x": 3}, spaces.ArgumentError, "gives 'x' a int"),
        ({"x": "m.c"}, spaces.LayoutError, r"'x' has shape \[6, 4\], but its source has \[4, 3\]"),
        ({"x": get("m.b").T}, spaces.LayoutError, r"its source has \[4, 6\]"),
        ({"x": foreign}, spaces.LayoutError, "another space or checkpoint"),
        ({"x": spaces.apply(torch.neg, foreign)}, spaces.LayoutError, "another space or"),
        ({"n": spaces.apply(torch.neg, get("m.b"))}, spaces.DtypeError, "'n' is not a tensor"),
    ]:
        with pytest.raises(kind, match=message):
            CALLS[call](target, source, prefix="m.", mapping={"x": None, "n": None} | mapping)
    with pytest.raises(spaces.ArgumentError, match="a dict or a function"):
        CALLS[call](target, source, mapping=["m.a"])
    assert not target["a"].any()


def test_an_optimizer_cannot_follow_its_parameter_into_a_view(tmp_path):
    model = nn.Linear(2, 2)
    spaces.save(state := {"model": model, "optim": torch.optim.SGD(model.parameters())}, tmp_path)
    with spaces.open_checkpoint(tmp_path) as saved:
        mapping = {"model.weight": saved.get_tensor("model.weight").T}
        with pytest.raises(spaces.LayoutError, match="'weight' a view or an apply"):
            spaces.load(state, saved, mapping=mapping)


@pytest.mark.parametrize("model", ["llama", "mixtral"])
def test_a_transformers_model_is_found_under_the_names_of_its_files(tmp_path, model):
    """Mixtral's files keep the experts apart, and this Llama's lack the head."""
    (original := build(model)).save_pretrained(tmp_path / "safetensors")
    spaces.save(files := load_folder(tmp_path / "safetensors"), tmp_path / "dcp")
    for kind in SOURCES:
        with opened(kind, tmp_path, files) as source:
            for call, mapping in itertools.product(("pull", "load"), (None, lambda name: name)):
                new = build(model, seed=1)
                new.lm_head.weight = nn.Parameter(torch.zeros_like(new.lm_head.weight))
                assert CALLS[call](new, source, mapping=mapping).unused == []
                assert torch.equal(new(TOKENS).logits, original(TOKENS).logits), (kind, call)


def test_a_mapping_that_changes_a_model_s_prefix_keeps_its_conversions(space, tmp_path):
    (original := build("mixtral")).save_pretrained(tmp_path)
    space.register_state_dict(load_folder(tmp_path), "policy.")
    pulled, loaded = build("mixtral", seed=1), build("mixtral", seed=2)
    assert space.pull(pulled, mapping=lambda name: f"policy.{name}").unused == []
    spaces.load({"m": loaded}, space, mapping=lambda key: key.replace("m.", "policy.", 1))
    for new in (pulled, loaded):
        assert torch.equal(new(TOKENS).logits, original(TOKENS).logits)


def test_a_pull_waits_for_all_experts_and_takes_a_head_that_is_published_later(space, tmp_path):
    (original := build("mixtral")).save_pretrained(tmp_path)
    files, new = load_folder(tmp_path), build("mixtral", seed=1)
    space.register_state_dict({k: v for k, v in files.items() if ".experts.10." not in k}, "moe.")
    with pytest.raises(spaces.TensorNotFoundError, match="gate_up_proj"):
        space.pull(new, "moe.", timeout=0.2)
    space.register_state_dict({k: v for k, v in files.items() if ".experts.10." in k}, "moe.")
    space.pull(new, "moe.")
    assert torch.equal(new(TOKENS).logits, original(TOKENS).logits)

    state, new = build("llama").state_dict(), build("llama", seed=1)
    new.lm_head.weight = nn.Parameter(torch.zeros_like(head := state.pop("lm_head.weight")))
    space.register_state_dict(state)
    space.pull(new)
    assert torch.equal(new.lm_head.weight, head)
    space.register("lm_head.weight", -head)
    space.pull(new)
    assert torch.equal(new.lm_head.weight, -head)
