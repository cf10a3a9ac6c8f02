import json
import os
import sys
import tempfile
from typing import NamedTuple

import pytest


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def json(self, status=0):
        assert self.status == status, self.err
        return json.loads(self.out, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))

    def lines(self, status=0):
        assert self.status == status, self.err
        return [" ".join(line.split()) for line in self.out.splitlines()]

    def failure(self):
        """The one line that a failed command prints."""
        assert (self.status, self.out) == (2, ""), self
        assert self.err.count("\n") == 1, self.err
        return self.err


def run_command(me, arguments, environment):
    """Descriptors are captured, so that what gRPC's own code logs counts as output too."""
    from spaces.cli import main

    os.environ.clear()
    os.environ.update(environment)
    # The test's own process sets this when it first uses a space. A user's shell does not.
    os.environ.pop("GRPC_VERBOSITY", None)
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        os.dup2(out.fileno(), 1)
        os.dup2(err.fileno(), 2)
        with pytest.raises(SystemExit) as end:
            main([str(argument) for argument in arguments])
        sys.stdout.flush()
        sys.stderr.flush()
        out.seek(0)
        err.seek(0)
        return end.value.code, out.read(), err.read()


class Shell:
    """Runs the command in a process that has torch loaded already."""

    def __init__(self, process):
        self.process = process

    def __call__(self, *arguments, **environment):
        self.start(*arguments, **environment)
        return self.result()

    def start(self, *arguments, **environment):
        self.process.start(run_command, arguments, os.environ | environment)

    def result(self):
        return Outcome(*self.process.result())


@pytest.fixture(scope="module")
def spaces(module_lab):
    return Shell(module_lab.process())


@pytest.fixture
def no_spaces(tmp_path_factory, monkeypatch):
    """From here on, the user has no space on this host."""
    monkeypatch.setenv("SPACES_RUNTIME_DIR", str(tmp_path_factory.mktemp("runtime")))
