"""The README and the manual: the code runs, the links resolve and the signatures are the real ones.

Every script runs in a process forked from one that has imported torch, so most take milliseconds.
"""

import __future__

import ast
import builtins
import inspect
import io
import os
import re
import shlex
import sys
import types
import typing
from collections import abc
from concurrent.futures import Future
from contextlib import AbstractContextManager, redirect_stdout
from functools import cache
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import torch
import typer
from markdown_it import MarkdownIt

import spaces
from spaces.cli import app
from tests.ports import free_port

ROOT = Path(__file__).parents[1]
README, TUTORIAL, API = (
    ROOT / "README.md",
    ROOT / "docs/tutorial.md",
    ROOT / "docs/reference/api.md",
)
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]
# A block that opens with one of these comments runs beside the other one of its page.
TRAINER, READER = "# trainer.py\n", "# reader.py\n"


def _label(page):
    return str(page.relative_to(ROOT))


@cache
def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def _fences(page, *languages):
    return [token for token in _tokens(page) if token.type == "fence" and token.info in languages]


# The code runs.

SCRIPTS = [
    pytest.param(
        fence.content,
        id=f"{_label(page)}:{fence.map[0] + 1}",
        # Spawned ranks have to import torch afresh.
        marks=[pytest.mark.slow] if "dist_run" in fence.content else [],
    )
    for page in PAGES
    for fence in _fences(page, "python", "py")
    if not fence.content.startswith((TRAINER, READER))
]
PAIRED_PAGES = [
    page
    for page in PAGES
    if any(fence.content.startswith((TRAINER, READER)) for fence in _fences(page, "python", "py"))
]


def _run_as_script(me, path, *arguments):
    """As `python script.py` would, so that the ranks of a dist_run can import the script too."""
    os.chdir(path.parent)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__, sys.argv = str(path), [str(path), *arguments]
    sys.path.insert(0, str(path.parent))
    with redirect_stdout(io.StringIO()) as output:
        exec(compile(path.read_text(encoding="utf-8"), path, "exec"), vars(main))
    return output.getvalue()


def _write_certificates(folder):
    import trustme

    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    for name in ("rank", "reader"):
        issued = authority.issue_cert("127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(folder / f"{name}.pem")
        issued.private_key_pem.write_to_path(folder / f"{name}.key")


@pytest.mark.parametrize("code", SCRIPTS)
def test_a_python_block_runs(lab, tmp_path, code):
    if "ca.pem" in code:
        _write_certificates(tmp_path)
    script = tmp_path / "script.py"
    script.write_text(code, encoding="utf-8")
    lab.process().run(_run_as_script, script)


class TwoTerminals:
    """A page's trainer, left running, and its reader. A free port stands in for the page's."""

    def __init__(self, lab, folder, page, **environment):
        port = str(free_port())
        self._lab, self._folder, self._address = lab, folder, f"127.0.0.1:{port}"
        for name, opening in ("trainer.py", TRAINER), ("reader.py", READER):
            blocks = (fence.content for fence in _fences(page, "python", "py"))
            (code,) = (block for block in blocks if block.startswith(opening))
            (folder / name).write_text(code.replace("7400", port), encoding="utf-8")
        self._trainer = lab.process(**environment)
        self._trainer.start(_run_as_script, folder / "trainer.py")

    def read(self, **environment):
        """Gives what the reader printed."""
        reader = self._lab.process(**environment)
        reader.start(_run_as_script, self._folder / "reader.py", self._address)
        while reader.busy(0.01):
            if not self._trainer.busy():
                pytest.fail(f"The trainer ended early: {self._trainer.result()}")
        return reader.result()


@pytest.mark.parametrize("page", PAIRED_PAGES, ids=_label)
def test_a_reader_on_the_trainers_host_needs_no_token(lab, tmp_path, page):
    assert re.search(r"(version|step) [1-9]", TwoTerminals(lab, tmp_path, page).read())


def test_the_tutorials_reader_on_another_host_needs_the_chosen_token(lab, tmp_path):
    terminals = TwoTerminals(
        lab, tmp_path, TUTORIAL, SPACES_TOKEN="chosen", SPACES_HOST="127.0.0.1"
    )
    elsewhere = {"SPACES_HOST_ID": "other-host", "SPACES_RUNTIME_DIR": str(tmp_path / "other")}

    output = terminals.read(SPACES_TOKEN="chosen", **elsewhere)
    pulls = re.findall(r"^version (\d+): (\[.*\]), read as \{'stream': 12\}$", output, re.M)
    versions = [int(version) for version, _ in pulls]
    assert len(versions) == 3 and versions == sorted(set(versions))
    assert pulls[0][1] != pulls[-1][1]

    with pytest.raises(spaces.AuthenticationError):
        terminals.read(SPACES_TOKEN="another", **elsewhere)


# The commands are the real ones.

COMMANDS = typer.main.get_command(app).commands
COMMAND_LINES = [
    line
    for page in PAGES
    for token in _tokens(page)
    if token.type == "code_block" or token.info in ("console", "sh")
    for line in re.findall(r"(?:^|^\$ | -m )spaces (\w+ .*)", token.content, re.M)
]


@pytest.mark.parametrize("line", COMMAND_LINES)
def test_a_command_line_parses(line):
    name, *arguments = shlex.split(line, comments=True)
    with COMMANDS[name].make_context(name, arguments) as context:
        assert not context.args


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_is_in_the_reference(name):
    page = ROOT / "docs/reference" / ("cost-model.md" if name == "plan" else "cli.md")
    shown = re.findall(r"`(--?[\w-]+)", page.read_text(encoding="utf-8"))
    options = [one.opts for one in COMMANDS[name].params if one.opts[0].startswith("-")]
    assert not [spellings for spellings in options if set(spellings).isdisjoint(shown)]


# The links resolve.


def _anchors(page):
    titles = (text.content for mark, text in pairwise(_tokens(page)) if mark.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def _relative_links(page):
    """Each as the path that it leads to, and its anchor."""
    for token in _tokens(page):
        for child in token.children or ():
            if child.type in ("link_open", "image"):
                scheme, host, path, _, anchor = urlsplit(
                    child.attrGet("href") or child.attrs["src"]
                )
                if not (scheme or host):
                    yield (page.parent / unquote(path or page.name)).resolve(), unquote(anchor)


@pytest.mark.parametrize("page", PAGES, ids=_label)
def test_relative_links_resolve(page):
    assert not [
        (path, anchor)
        for path, anchor in _relative_links(page)
        if not path.exists() or (anchor and path.suffix == ".md" and anchor not in _anchors(path))
    ]


def test_the_readme_links_to_every_page():
    linked = {path for path, _ in _relative_links(README)}
    assert not {page.resolve() for page in PAGES if page != README} - linked


# The API page is the real API.

STUBS = [node for fence in _fences(API, "pyi") for node in ast.parse(fence.content).body]
DEFINITIONS = [node for node in STUBS if isinstance(node, ast.FunctionDef | ast.ClassDef)]
# The library calls these, and users do not.
UNLISTED = {"SpacesFuture": {"fulfil"}}


@cache
def _exported():
    modules = spaces, spaces.collectives, spaces.cost
    return {name: getattr(module, name) for module in modules for name in module.__all__}


@cache
def _scope():
    """What the names in the page's signatures stand for."""
    from torch.distributed.checkpoint import DefaultSavePlanner

    scope = _exported() | {
        **{name: getattr(abc, name) for name in abc.__all__},
        "AbstractContextManager": AbstractContextManager,
        "Any": typing.Any,
        "DefaultSavePlanner": DefaultSavePlanner,
        "Future": Future,
        "Literal": typing.Literal,
        "Result": typing.TypeVar("Result"),
        "dist": torch.distributed,
        "nn": torch.nn,
        "os": os,
        "torch": torch,
    }
    for function in (spaces.apply, spaces.compare, spaces.init_distributed):
        returned = typing.get_type_hints(function)["return"]
        scope[returned.__name__] = returned
    return scope


@cache
def _aliases():
    return _define(*(node for node in STUBS if isinstance(node, ast.Assign)))


def _define(*nodes):
    module, defined = ast.Module(list(nodes), []), {}
    flags = __future__.annotations.compiler_flag
    exec(compile(module, API, "exec", flags), dict(_scope()), defined)
    return defined


def _evaluate(node):
    return eval(ast.unparse(node), _scope() | _aliases())


def _signature(function, scope):
    """With the types evaluated, so that an alias equals what it stands for."""
    hints = typing.get_type_hints(function, localns=scope)
    if inspect.isgeneratorfunction(getattr(function, "__wrapped__", None)):
        # `contextmanager` leaves the generator's annotation on the function.
        hints["return"] = AbstractContextManager[typing.get_args(hints["return"])[0]]
    parameters = inspect.signature(function).parameters.values()
    return [(p.name, p.kind, p.default, hints.get(p.name)) for p in parameters], hints["return"]


def _check_function(node, real):
    shown = _define(node)[node.name]
    assert _signature(shown, _scope() | _aliases()) == _signature(real, _scope()), node.name


def _check_attribute(node, cls):
    name, member = node.target.id, getattr(cls, node.target.id, None)
    if isinstance(member, property):
        real = typing.get_type_hints(member.fget)["return"]
    else:
        real = typing.get_type_hints(cls).get(name) or typing.get_type_hints(cls.__init__)[name]
    assert _evaluate(node.annotation) == real, name
    assert node.value is None or _evaluate(node.value) == member, name


@pytest.mark.parametrize("node", DEFINITIONS, ids=lambda node: node.name)
def test_a_signature_on_the_api_page_is_the_real_one(node):
    real = _scope()[node.name]
    if isinstance(node, ast.FunctionDef):
        _check_function(node, real)
        return
    for base in map(_evaluate, node.bases):
        assert issubclass(real, typing.get_origin(base) or base)
    for member in node.body:
        if isinstance(member, ast.FunctionDef):
            _check_function(member, getattr(real, member.name))
        else:
            _check_attribute(member, real)


def _documented_errors():
    """The table's rows, as each error's name and the names of its other bases."""
    rows = re.findall(r"^\| `(\w+Error)` \| ([^|]+) \|", API.read_text(encoding="utf-8"), re.M)
    return {name: re.findall(r"\w+", bases) for name, bases in rows}


def test_every_exported_name_is_on_the_api_page():
    documented = {node.name for node in DEFINITIONS} | {"SpacesError", *_documented_errors()}
    assert not _exported().keys() - documented


def test_every_public_member_is_on_the_api_page():
    shown = {}
    for node in DEFINITIONS:
        if isinstance(node, ast.ClassDef):
            names = (m.name if isinstance(m, ast.FunctionDef) else m.target.id for m in node.body)
            shown.setdefault(node.name, set()).update(names)
    for name, members in shown.items():
        cls = _scope()[name]
        own = {*vars(cls), *inspect.get_annotations(cls)}
        new = {one for one in own if not any(hasattr(base, one) for base in cls.__bases__)}
        assert not {one for one in new if one[0] != "_"} - members - UNLISTED.get(name, set()), name


def test_the_errors_have_the_bases_that_the_api_page_gives():
    for name, bases in _documented_errors().items():
        real = getattr(spaces, name)
        assert issubclass(real, spaces.SpacesError)
        shown = {getattr(builtins, base, None) or getattr(spaces, base) for base in bases}
        assert shown == set(real.__bases__) - {spaces.SpacesError}, name
