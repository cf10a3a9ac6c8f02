"""Shows that the GPU tests can fail: it removes each wait for a device in turn, and runs a test.

`make check-waits` runs it. An argument limits it to the waits whose names hold that text.

It finds the waits in the source, so a new one fails this check until waits.toml names its test.
"""

import ast
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import tomllib

ROOT = Path(__file__).parents[2]
PACKAGES = ["spaces", "core/spaces_core", "server/spaces_server", "client/spaces_client"]

# The calls that order the library's work with a device's, and what stands in for each. A pattern is
# matched against "file: function: call".
REMOVALS = {
    r".*: (devices\.wait|.*\.await_devices|finish_queued|.*synchronize)": "None",
    r".*: (.*pipeline\.wait(_for)?|streams\.adopt|cuda\.record_context)": "None",
    r"copy_threads.py: .*: (self|job)\.wait(_for)?": "None",
    r".*: (devices\.)?record": "[]",
    r".*: graphs\.between_captures": "((ARGUMENT)(), lambda: True)[1]",
    r".*relax_capture": "0",
}

# A removed wait leaves a race, which a busy machine may win by being slow.
TRIES = 3

TABLE = tomllib.loads(Path(__file__).with_name("waits.toml").read_text())
CAUGHT_BY, EXCUSED = TABLE["caught_by"], TABLE["excused"]


class Wait(NamedTuple):
    name: str
    path: Path
    call: ast.Call
    replacement: str


def _calls(node, function=""):
    """Each call, with the name of its outermost function. Those in an event wait are left out."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Call):
            yield function, child
            if ast.unparse(child.func) == "devices.wait":
                continue
        is_outermost = isinstance(child, ast.FunctionDef) and not function
        yield from _calls(child, child.name if is_outermost else function)


def find_waits():
    seen = Counter()
    for path in sorted(path for package in PACKAGES for path in (ROOT / package).rglob("*.py")):
        for function, call in _calls(ast.parse(path.read_text())):
            name = f"{path.name}: {function}: {ast.unparse(call.func)}"
            for pattern, replacement in REMOVALS.items():
                if re.fullmatch(pattern, name):
                    seen[name] += 1
                    number = f" #{seen[name]}" if seen[name] > 1 else ""
                    yield Wait(name + number, path.relative_to(ROOT), call, replacement)


def _without(wait):
    lines, call = (ROOT / wait.path).read_bytes().splitlines(keepends=True), wait.call
    before = b"".join(lines[: call.lineno - 1]) + lines[call.lineno - 1][: call.col_offset]
    after = lines[call.end_lineno - 1][call.end_col_offset :] + b"".join(lines[call.end_lineno :])
    argument = ast.unparse(call.args[0]) if call.args else ""
    return before + wait.replacement.replace("ARGUMENT", argument).encode() + after


def _run(tests, wait=None):
    """Runs tests on a copy of the tree, which lacks the wait if one is given."""
    with tempfile.TemporaryDirectory() as folder:
        for part in (*PACKAGES, "tests", "benchmarks"):
            shutil.copytree(ROOT / part, Path(folder, part))
        shutil.copy(ROOT / "pyproject.toml", folder)
        if wait is not None:
            Path(folder, wait.path).write_bytes(_without(wait))
        paths = [str(Path(folder, package).parent) for package in PACKAGES]
        environment = os.environ | {"PYTHONPATH": ":".join([*paths, os.environ["PYTHONPATH"]])}
        command = [sys.executable, "-m", "pytest", "-qx", "--timeout=60", *tests]
        return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def is_caught(wait):
    for _ in range(TRIES):
        run = _run([CAUGHT_BY[wait.name]], wait)
        # Any other outcome means that the test has passed, or has not run at all.
        if caught := run.returncode == 1 and "FAILED " in run.stdout:
            break
    print("caught" if caught else "MISSED", wait.name, flush=True)
    if not caught:
        print(run.stdout[-2000:], run.stderr[-2000:])
    return caught


def main(wanted=""):
    waits = list(find_waits())
    if unmatched := {wait.name for wait in waits} ^ {*CAUGHT_BY, *EXCUSED}:
        listed = "\n".join(sorted(unmatched))
        sys.exit(f"These waits are only in the source, or only in waits.toml:\n{listed}")
    waits = [wait for wait in waits if wait.name in CAUGHT_BY and wanted in wait.name]
    with ThreadPoolExecutor(2) as pool:
        control = pool.submit(_run, sorted({CAUGHT_BY[wait.name] for wait in waits}))
        caught = list(pool.map(is_caught, waits))
    if control.result().returncode:
        sys.exit(f"A test fails with no wait removed:\n{control.result().stdout}")
    print(f"A test caught {sum(caught)} of {len(caught)} removed waits.")
    sys.exit(not all(caught))


if __name__ == "__main__":
    main(*sys.argv[1:])
