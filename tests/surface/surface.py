"""Describes all that users can depend on by name, and finds what a change of it would break.

The description maps each name to a few facts. Run as a script, this prints it for whichever
`spaces` is installed, which is how released.json is made at a release:

    python tests/surface/surface.py > tests/surface/released.json
"""

import inspect
import json
import re
import sys
import typing
from abc import ABC
from concurrent.futures import Future
from importlib import import_module
from operator import attrgetter
from pathlib import Path

MODULES = ("spaces", "spaces.collectives", "spaces.cost")
PACKAGES = ("spaces", "spaces_client", "spaces_server", "spaces_protos", "spaces_core")
# Users hold these calls' results whatever their types are named, so they are known by the call.
RESULTS = (
    "compare",
    "init_distributed",
    "save_async",
    "Reader.pull_async",
    "RemoteTensor.to_local_async",
)
MADE_BY_THE_LIBRARY = ("Reader", "RemoteTensor", "Request", "SpacesFuture")
PROTOCOLS = {
    f"__{name}__" for name in ("enter", "exit", "await", "len", "bool", "iter", "getitem", "copy")
}
REQUIRED = "<required>"


def describe_function(function):
    facts = {"kind": "function", "positional": [], "defaults": {}, "accepts": []}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            facts["accepts"].append("*")
        elif parameter.kind is parameter.VAR_KEYWORD:
            facts["accepts"].append("**")
        elif name != "self":
            required = parameter.default is parameter.empty
            facts["defaults"][name] = REQUIRED if required else repr(parameter.default)
            if parameter.kind is not parameter.KEYWORD_ONLY:
                facts["positional"].append(name)
            if parameter.kind is parameter.POSITIONAL_ONLY:
                facts.setdefault("unnamed", []).append(name)
    return facts


def _is_ours(cls):
    return cls.__module__.partition(".")[0] in PACKAGES


def _bases(cls):
    """A base of ours counts if it is an error or is exported. Others are free to change."""
    exported = {name for module in MODULES for name in import_module(module).__all__}
    return [
        base.__name__
        for base in cls.__mro__[1:]
        if base not in (object, ABC, typing.Generic)
        and (not _is_ours(base) or issubclass(base, Exception) or base.__name__ in exported)
    ]


def describe_class(path, cls, constructor=True):
    """Members that come from torch or the builtins change with those, and are left out."""
    yield path, {"kind": "class", "bases": _bases(cls)}
    if constructor and inspect.isfunction(cls.__init__):
        yield f"{path}.__init__", describe_function(cls.__init__)
    owners = [cls, *(base for base in cls.__mro__ if _is_ours(base) or base is Future)]
    names = {name for owner in owners for name in (*vars(owner), *inspect.get_annotations(owner))}
    for name in names:
        member = getattr(cls, name, None)
        if name in PROTOCOLS:
            yield f"{path}.{name}", {"kind": "protocol"}
        elif not name.startswith("_"):
            is_method = inspect.isroutine(member) and callable(member)
            yield f"{path}.{name}", describe_function(member) if is_method else {"kind": "value"}


def _python():
    for module in map(import_module, MODULES):
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            if inspect.isclass(value):
                yield from describe_class(path, value, name not in MADE_BY_THE_LIBRARY)
            else:
                yield path, describe_function(value) if callable(value) else {"kind": "value"}
    for name in RESULTS:
        function = inspect.unwrap(attrgetter(name)(import_module("spaces")))
        result = eval(function.__annotations__["return"], function.__globals__)
        cls = typing.get_origin(result) or result
        yield from describe_class(f"spaces.{name}()", cls, constructor=False)


def _errors(cls):
    """Also those that are not exported: users catch their bases, and the wire carries names."""
    yield f"error {cls.__name__}", {"kind": "class", "bases": _bases(cls)}
    for subclass in filter(_is_ours, cls.__subclasses__()):
        yield from _errors(subclass)


def describe_command(path, command):
    required, position = [], 0
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            position += 1
            spellings = [f"argument {position}"]
        else:
            spellings = [*parameter.opts, *parameter.secondary_opts]
        required += spellings[:1] * parameter.required
        variables = parameter.envvar or []
        for spelling in spellings:
            yield (
                f"{path} {spelling}",
                {
                    "kind": "flag" if getattr(parameter, "is_flag", False) else "value",
                    "default": repr(parameter.default),
                    "repeats": parameter.multiple or parameter.nargs != 1,
                    "variables": [variables] if isinstance(variables, str) else list(variables),
                },
            )
    yield path, {"kind": "command", "required": required}
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from describe_command(f"{path} {name}", subcommand)


def _command_line():
    from typer.main import get_command

    from spaces.cli import app

    return describe_command("$ spaces", get_command(app))


def _variables():
    """Those that are read through the settings module, and not through an option."""
    folders = [Path(sys.modules[name].__file__).parent for name in PACKAGES if name in sys.modules]
    for file in (file for folder in folders for file in folder.rglob("*.py")):
        for name in re.findall(r'\b(?:variable|flag)\("([A-Z_]+)"', file.read_text("utf-8")):
            yield f"variable SPACES_{name}", {"kind": "variable"}


def describe():
    # In this order, since variables and errors are found in the modules that have been imported.
    found = dict(_python()) | dict(_command_line()) | dict(_variables())
    found |= dict(_errors(import_module("spaces").SpacesError))
    return dict(sorted(found.items()))


def _broken_calls(old, new):
    if new["positional"][: len(old["positional"])] != old["positional"]:
        yield f"took {old['positional']} by position, and now takes {new['positional']}"
    for name, default in old["defaults"].items():
        if name not in new["defaults"]:
            yield f"has lost the parameter {name}"
        elif default not in (REQUIRED, new["defaults"][name]):
            yield f"had the default {name}={default}, and now has {new['defaults'][name]}"
        elif name in new.get("unnamed", ()) and name not in old.get("unnamed", ()):
            yield f"no longer takes {name} by name"
    for name, default in new["defaults"].items():
        if default == REQUIRED and name not in old["defaults"]:
            yield f"requires the new parameter {name}"


def _changes(old, new):
    if old["kind"] != new["kind"]:
        yield f"was a {old['kind']}, and is now a {new['kind']}"
        return
    if old["kind"] == "function":
        yield from _broken_calls(old, new)
    for fact, value in old.items():
        if fact in ("bases", "accepts", "variables"):
            if lost := [item for item in value if item not in new[fact]]:
                yield f"has lost {lost} from its {fact}"
        elif fact == "required":
            if added := [item for item in new[fact] if item not in value]:
                yield f"now requires {added}"
        elif old["kind"] != "function" and new[fact] != value:
            yield f"had the {fact} {value}, and now has {new[fact]}"


def breaks(released, current):
    """One sentence for each thing that worked with `released` and does not with `current`."""
    return [
        f"{path} {change}"
        for path, facts in released.items()
        for change in (_changes(facts, current[path]) if path in current else ["is gone"])
    ]


if __name__ == "__main__":
    lines = (f"{json.dumps(path)}: {json.dumps(facts)}" for path, facts in describe().items())
    print("{\n" + ",\n".join(lines) + "\n}")
