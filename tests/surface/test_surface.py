"""Every public name, argument, command and variable still works, and the check catches breaks."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import pytest
import typer
from typer.main import get_command

from tests.surface import surface

RELEASED = json.loads((Path(__file__).parent / "released.json").read_text(encoding="utf-8"))


def test_the_released_surface_is_kept():
    assert not surface.breaks(RELEASED, surface.describe())


@pytest.mark.parametrize(
    "path",
    [
        "spaces.Spaces.__init__",
        "spaces.RemoteTensor.local_copy",
        "spaces.PullReport.unused",
        "spaces.save_async().result",
        "spaces.collectives.Request.wait",
        "spaces.cost.estimate",
        "error CheckpointError",
        "$ spaces serve --port",
        "variable SPACES_TOKEN",
    ],
)
def test_a_removal_is_caught(path):
    current = {name: facts for name, facts in RELEASED.items() if name != path}
    assert surface.breaks(RELEASED, current) == [f"{path} is gone"]


def _check(old, new, complaint):
    found = surface.breaks(dict(old), dict(new))
    assert complaint in "\n".join(found) if complaint else not found


@pytest.mark.parametrize(
    ("changed", "complaint"),
    [
        (lambda a, b=1, *, c=2, **rest: 0, None),
        (lambda a=0, b=1, new=3, *, c=2, newer=4, **rest: 0, None),
        (lambda a, b=1, c=2, **rest: 0, None),
        (lambda a, renamed=1, *, c=2, **rest: 0, "lost the parameter b"),
        (lambda a, b=1, *, renamed=2, **rest: 0, "lost the parameter c"),
        (lambda b=1, a=0, *, c=2, **rest: 0, "now takes ['b', 'a']"),
        (lambda a, new=0, b=1, *, c=2, **rest: 0, "now takes ['a', 'new', 'b']"),
        (lambda a, *, b=1, c=2, **rest: 0, "now takes ['a']"),
        (lambda a, /, b=1, *, c=2, **rest: 0, "no longer takes a by name"),
        (lambda a, b=1.5, *, c=2, **rest: 0, "had the default b=1, and now has 1.5"),
        (lambda a, b=1, *, c, **rest: 0, "had the default c=2"),
        (lambda a, b=1, *, c=2, new, **rest: 0, "requires the new parameter new"),
        (lambda a, b=1, *, c=2: 0, "has lost ['**']"),
    ],
)
def test_a_signature_may_only_grow(changed, complaint):
    released = surface.describe_function(lambda a, b=1, *, c=2, **rest: 0)
    _check({"f": released}, {"f": surface.describe_function(changed)}, complaint)


def test_a_class_keeps_its_bases_fields_and_kinds_of_member():
    @dataclass
    class Old(KeyError):
        field: int

        @property
        def size(self): ...

    @dataclass
    class New(LookupError):
        def size(self): ...

    old, new = (dict(surface.describe_class("C", cls, constructor=False)) for cls in (Old, New))
    assert sorted(surface.breaks(old, new)) == [
        "C has lost ['KeyError'] from its bases",
        "C.field is gone",
        "C.size was a value, and is now a function",
    ]


def _command(*spellings, default=1, variable="N", required=False):
    def run(n: Annotated[int, typer.Option(*spellings, envvar=variable)] = default): ...

    def run_with_argument(path: str, n: Annotated[int, typer.Option("--n", envvar="N")] = 1): ...

    app = typer.Typer(add_completion=False)
    app.command()(run_with_argument if required else run)
    return surface.describe_command("$", get_command(app))


@pytest.mark.parametrize(
    ("changed", "complaint"),
    [
        (_command("--n", "-n"), None),
        (_command("--number"), "$ --n is gone"),
        (_command("--n", default=2), "had the default 1, and now has 2"),
        (_command("--n", variable="M"), "has lost ['N']"),
        (_command(required=True), "now requires ['argument 1']"),
    ],
)
def test_a_command_may_only_grow(changed, complaint):
    _check(_command("--n"), changed, complaint)
