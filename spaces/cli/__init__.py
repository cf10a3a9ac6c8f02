"""The `spaces` command. Its modules import torch only inside the commands that need it."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import typer

from spaces_protos.errors import SpacesError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    # Typer's own tracebacks can show local variables, and so the token.
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback()
def _spaces() -> None:
    """Look inside a tensor space, take tensors out of it, or serve a checkpoint as one."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit. A failure is one line on stderr, and the status 2."""
    try:
        app(arguments, prog_name="spaces")
    except (SpacesError, OSError) as error:
        print(f"spaces: {' '.join(str(error).split())}", file=sys.stderr)
        sys.exit(2)
