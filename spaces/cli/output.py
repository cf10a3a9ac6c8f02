"""How commands print: data on stdout, and warnings and progress on stderr.

Any text may come from a checkpoint or a peer, so every line is made `printable` here.
"""

from __future__ import annotations

import json
import logging
import math
import os
import secrets
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

from rich import filesize, progress
from rich.cells import cell_len
from rich.console import Console
from rich.segment import Segment, Segments
from rich.text import Text

from spaces_core.wording import printable as printable


class Terminated(BaseException):
    """SIGTERM, raised in the main thread so that a command cleans up as it does on Ctrl-C."""


class _PrintableRecord(logging.LogRecord):
    def getMessage(self) -> str:
        return printable(super().getMessage())


def escape_logs() -> None:
    """Make the logs and the warnings of every library in this process `printable`."""
    logging.setLogRecordFactory(_PrintableRecord)
    warnings.showwarning = lambda message, *_, **__: warn(str(message))


def print_traceback() -> None:
    """Print the error that is being handled, whose text may quote a file or a peer."""
    print(printable(traceback.format_exc(), keep="\n"), end="", file=sys.stderr)


def say(*lines: Text | str) -> None:
    """Print lines as they are: never wrapped, cut or read as markup or as terminal codes."""
    console, newline, segments = Console(soft_wrap=True), Segment.line(), list[Segment]()
    for line in map(_line, lines):
        if isinstance(line, str):
            segments += Segment(line), newline
        else:
            # `render` shows only the styles of spans, and `assemble` makes a line's own style one.
            segments += *Text.assemble(line).render(console), newline
    console.print(Segments(segments))


def _line(text: Text | str) -> Text | str:
    if isinstance(text, str):
        return printable(text)
    return text if text.plain.isprintable() else Text(printable(text.plain), text.style)


def warn(message: str) -> None:
    print(f"spaces: {printable(' '.join(message.split()))}", file=sys.stderr)


def print_json(data: object) -> None:
    print(json.dumps(data, allow_nan=False), flush=True)


def jsonable(value: Any) -> Any:
    """Replace what JSON lacks, such as NaN, complex numbers and bytes, by text or lists."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, complex):
        return jsonable([value.real, value.imag])
    if isinstance(value, (list, tuple)):
        return [jsonable(item) for item in value]
    if isinstance(value, dict):
        return {str(key): jsonable(item) for key, item in value.items()}
    return value if value is None or isinstance(value, (int, str)) else repr(value)


def print_table(header: Sequence[str], rows: Iterable[Sequence[Text | str]]) -> None:
    say(*table(header, rows))


def table(header: Sequence[str], rows: Iterable[Sequence[Text | str]]) -> list[Text | str]:
    """One line for each row, however long, so that the output suits grep.

    A row without styles stays a `str`. rich takes seconds for the names of a large model.
    """
    cells: list[list[Text | str]] = [[Text(title, "bold") for title in header]]
    cells += (list(map(_line, row)) for row in rows)
    widths = [max(map(_width, column)) + 2 for column in zip(*cells)]
    return [_padded(row, widths) for row in cells]


def _width(cell: Text | str) -> int:
    return len(cell) if isinstance(cell, str) and cell.isascii() else cell_len(str(cell))


def _padded(row: Sequence[Text | str], widths: Sequence[int]) -> Text | str:
    parts: list[Any] = []
    for cell, width in zip(row, widths):
        parts += cell, " " * (width - _width(cell))
    if Text not in map(type, row):
        return "".join(parts).rstrip()
    line = Text.assemble(*parts)
    line.rstrip()
    return line


def size(nbytes: int) -> str:
    return filesize.decimal(nbytes)


def count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def spans(numbers: Iterable[int]) -> str:
    """Write numbers as ranges: 0, 1, 2 and 5 become "0-2,5"."""
    runs = [
        [number for _, number in run]
        for _, run in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    ]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a function that takes the bytes done and their total. Only a terminal shows the bar."""
    console = Console(stderr=True)
    with progress.Progress(
        progress.TextColumn(label),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a file that takes the path's place once it is whole. A bad path fails at the start."""
    temporary = path.with_name(f".{secrets.token_hex(8)}{path.suffix.lower()}")
    try:
        temporary.touch(exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        yield temporary
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
