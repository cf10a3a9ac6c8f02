"""The pure match of a target with a catalog. Nothing here opens a socket or a file."""

import pytest
import torch

from spaces import DtypeError, IncompleteTensorError, LayoutError
from spaces.adapters.fingerprint import TensorPointers
from spaces.adapters.shards import BoxShard
from spaces.binding.binding import Binding, raise_if_any
from spaces.binding.mapping import Inputs
from spaces.binding.target import LocalTarget
from spaces.sources.catalog import CheckpointCatalog
from spaces_client.plan.views import View
from spaces_core.dtypes import VALUE
from spaces_core.geometry.boxes import Box
from spaces_core.manifest import TensorInfo

W, V, TWIN, HOLED = (TensorInfo(name, (4, 3), "float32") for name in ("w", "v", "twin", "holed"))
STEP = TensorInfo("step", (9,), VALUE)
TOP, BOTTOM = Box((0, 0), (2, 3)), Box((2, 0), (2, 3))


class Listed(CheckpointCatalog):
    """'twin' is stored as one with 'w', and 'holed' lacks its bottom half."""

    def __init__(self):
        super().__init__("a list")
        for info in (W, V, TWIN, STEP):
            self.add(info)
        self.add(HOLED, [TOP])

    def place_of(self, name, chunk):
        return "w" if name == "twin" else name, chunk


def bind(leaves, origins, cast=False):
    target = LocalTarget(leaves, TensorPointers(leaves.values()))
    return Binding(target, origins, Listed(), cast)


def copies(binding):
    return {binding.target.names[at]: view for at, view in binding.copies.items()}


def zeros(*names):
    return {name: torch.zeros(4, 3) for name in names}


def half_of(box):
    return BoxShard((4, 3), box, torch.zeros(2, 3))


def test_each_window_gets_its_part_of_its_source():
    turned = View.whole(V).permute((1, 0))
    leaves = {"whole": torch.zeros(4, 3), "shard": half_of(BOTTOM), "turned": torch.zeros(3, 4)}
    origins = {"whole": "w", "shard": "v", "turned": turned, "n": "step"}
    binding = bind(leaves | zeros("left alone"), origins)
    expected = {"whole": View.whole(W), "shard": View.of_box(V, BOTTOM), "turned": turned}
    assert (copies(binding), binding.values) == (expected, {"n": View.whole(STEP)})
    assert (binding.problems, binding.missing, binding.infos) == ([], [], [W, V, STEP])


def test_what_the_source_lacks_is_listed_and_is_no_problem():
    origins = {"a": "typo", "b": None, "c": Inputs(("w", "typo"), 0), "d": "w"}
    binding = bind(zeros(*origins), origins)
    assert (binding.missing, binding.problems, list(copies(binding))) == ([*"abc"], [], ["d"])


@pytest.mark.parametrize(
    ("origins", "read", "missing"),
    [
        ({"a": "w", "b": "typo"}, "a", ""),
        ({"a": None, "b": "w"}, "b", ""),
        ({"a": "w", "b": "twin"}, "b", ""),
        ({"a": "w", "b": "v"}, "ab", ""),
        ({"a": "typo", "b": "typo"}, "", "ab"),
    ],
)
def test_tied_entries_are_read_once_for_each_source_that_is_stored_apart(origins, read, missing):
    binding = bind(dict.fromkeys("ab", torch.zeros(4, 3)), origins)
    assert (list(copies(binding)), binding.missing) == (list(read), list(missing))
    assert binding.tied == set("ab") - set(read + missing)
    assert binding.overlaps == ([[0, 1]] if read == "ab" else [])


def test_the_same_elements_are_read_once_for_each_dtype():
    leaves = zeros("a", "b") | {"c": torch.zeros(4, 3).half()}
    binding = bind(leaves, {"a": "w", "b": View.whole(W), "c": "w"}, cast=True)
    assert (list(copies(binding)), binding.repeats) == (["a", "c"], {1: 0})
    assert binding.casts == {"c": "float32"}


def test_an_entry_that_a_function_needs_anyway_is_not_read_again():
    binding = bind(zeros(*"abc"), {"a": "w", "b": Inputs(("w",), 0), "c": "v"})
    assert [entry.name for entry in binding.computed] == ["a", "b"]
    assert (binding.inputs, list(copies(binding))) == ([View.whole(W)], ["c"])


@pytest.mark.parametrize(
    ("leaves", "origin", "kind", "text"),
    [
        ({"x": torch.zeros(3, 4)}, "w", LayoutError, "has shape [3, 4], but its source has [4, 3]"),
        ({"x": torch.zeros(4, 3).half()}, "w", DtypeError, "float16, but its source is float32"),
        (zeros("x"), "step", DtypeError, "is a tensor, but its source is a plain value"),
        ({}, "w", DtypeError, "is a plain value, but its source is a tensor"),
        (zeros("x"), Inputs(("step",), 0), DtypeError, "computed from a plain value"),
        (zeros("x"), "holed", IncompleteTensorError, "'holed' [2:4, 0:3] was not saved"),
        (zeros("x"), Inputs(("holed",), 0), IncompleteTensorError, "'holed'"),
    ],
)
def test_a_problem_is_a_record(leaves, origin, kind, text):
    (problem,) = bind(leaves, {"x": origin}).problems
    assert problem.kind is kind and text in problem.text


def test_a_hole_outside_this_process_s_shard_is_no_problem():
    assert not bind({"x": half_of(TOP)}, {"x": "holed"}).problems


def test_one_error_names_a_few_problems_of_every_kind_and_gives_each_advice_once():
    leaves = {f"half{n}": torch.zeros(4, 3).half() for n in range(10)} | {"flat": torch.zeros(12)}
    with pytest.raises(LayoutError, match="^No: 'flat' .*; 'half0' .* and 2 more") as caught:
        raise_if_any(bind(leaves, dict.fromkeys(leaves, "w")).problems, "No")
    assert type(caught.value) is LayoutError and str(caught.value).count("cast=True") == 1
