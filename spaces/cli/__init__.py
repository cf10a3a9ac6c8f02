"""The `spaces` command. Its modules import torch only inside the commands that need it."""

from __future__ import annotations

import atexit
import gc
import os
import signal
import sys
from collections.abc import Sequence
from typing import Annotated, Any, NoReturn

import typer

from spaces.cli.commands.demo import demo
from spaces.cli.commands.diff import diff
from spaces.cli.commands.doctor import doctor
from spaces.cli.commands.export import export
from spaces.cli.commands.get import get
from spaces.cli.commands.locality import locality
from spaces.cli.commands.ls import ls
from spaces.cli.commands.memory import memory
from spaces.cli.commands.metrics import metrics
from spaces.cli.commands.plan import plan
from spaces.cli.commands.serve import serve
from spaces.cli.commands.top import top
from spaces.cli.commands.verify import verify
from spaces.cli.output import Terminated, escape_logs, print_traceback, warn
from spaces_core.errors import SpacesError
from spaces_core.limits import PROTOCOL

# Typer raises click's class or its own copy of it, depending on the release, and exports neither.
_UsageError: Any = typer.BadParameter.__base__
# As with diff and grep, 1 is an answer: the tensors differ, or a rank cannot be reached.
_FAILED = 2
# With Python's 700, collections take a quarter of a command's time on a large checkpoint.
_OBJECTS_PER_COLLECTION = 50_000

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    # Typer's own tracebacks can show local variables, and so the token.
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    help="Look inside a tensor space or a checkpoint, take tensors out, or serve a checkpoint.",
)
_ON_DATA = demo, ls, locality, get, export, diff, verify, memory, serve
for _command in (*_ON_DATA, top, doctor, metrics, plan):
    app.command()(_command)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib import metadata

        print(f"tensor-spaces {metadata.version('tensor-spaces')}, protocol {PROTOCOL}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a command and exit. A failure is one line on stderr."""
    arguments = sys.argv[1:] if arguments is None else arguments
    signal.signal(signal.SIGTERM, _terminate)
    escape_logs()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    # Python's last collections take 0.2 s after torch's import, and a command leaves nothing open.
    atexit.register(gc.freeze)
    # gRPC logs a failed bind or handshake itself, beside the error that it raises.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        status = app(list(arguments) or ["--help"], prog_name="spaces", standalone_mode=False)
    except _UsageError as error:
        command = error.ctx.command_path if error.ctx else "spaces"
        warn(f"{error.format_message().rstrip('.')}. See '{command} --help'.")
        status = _FAILED
    except (SpacesError, OSError) as error:
        warn(str(error))
        status = _FAILED
    except (KeyboardInterrupt, typer.Abort):
        status = 128 + signal.SIGINT
    except Terminated:
        status = 128 + signal.SIGTERM
    except Exception:
        print_traceback()
        status = _FAILED
    sys.exit(status or 0)


def _terminate(*_: object) -> NoReturn:
    # A second signal would interrupt the cleaning up.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise Terminated
