"""`python -m spaces.integrations.<engine>`: follow, update or verify a server from a shell."""

from __future__ import annotations

import argparse
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import spaces
from spaces.integrations._engines.calls import Calls

_SUMMARIES = {
    "follow": "Update the server to each newer version, until the trainer has finished.",
    "update": "Bring the server to one version.",
    "verify": "Check that the server's weights are those of a version. Exits with 1 if not.",
}


def main(calls: Calls, arguments: Sequence[str] | None = None) -> NoReturn:
    options = vars(_parser().parse_args(arguments))
    name = options.pop("command")
    # An update that is interrupted resumes the server if it can.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if name == "follow":
            calls.follow(**options, on_update=lambda got: print(f"Serving {got}.", flush=True))
            print("The trainer has finished.")
        elif name == "update":
            print(f"Serving {calls.update(**options)}.")
        else:
            print(f"The weights are those of version {calls.verify(**options)}.")
    except spaces.SpacesError as error:
        print(error, file=sys.stderr)
        sys.exit(1 if isinstance(error, spaces.WeightsDifferError) else 2)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    sys.exit(0)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Serve the weights of a tensor space.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _SUMMARIES.items():
        add = commands.add_parser(name, help=summary, description=summary).add_argument
        add("engine", metavar="URL", help="the server's URL")
        add("address", nargs="?", help="the host:port of any of the trainer's ranks")
        add("--prefix", help="what the published names of the model's tensors begin with")
        add("--exclude", action="append", help="a glob for names that are not the model's")
        add("--timeout", type=float, help="the most seconds to wait for the trainer")
        if name == "follow":
            add("--every", type=int, default=1, help="take only each Nth version, and the last")
        else:
            add("--version", type=int, help="exactly this version, instead of the newest")
        if name != "verify":
            switch = argparse.BooleanOptionalAction
            add("--delta", action=switch, help="fetch only what has changed")
            add("--relay", action=switch, help="pass the weights on to other engines")
    return parser
