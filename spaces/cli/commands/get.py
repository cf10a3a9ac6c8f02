"""`spaces get`: print a range of a tensor, or write it to a file."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.text import Text

from spaces.cli import options
from spaces.cli.output import jsonable, print_json, printable, progress_bar, replacing, say, size
from spaces.cli.selection import select
from spaces_core.arguments import local_path
from spaces_core.documents import check_nesting
from spaces_core.dtypes import VALUE
from spaces_core.errors import DtypeError, LimitError, SettingError, SpacesError

if TYPE_CHECKING:
    import torch

_SUFFIXES = (".safetensors", ".npy", ".pt")


@options.with_connect_options
def get(
    connection: options.ConnectOptions,
    address: options.AddressOrCheckpoint = None,
    wanted: Annotated[
        str | None, typer.Argument(metavar="NAME", help="A name, or a range: 'weight[0:4, 2:]'.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help=f"Write {', '.join(_SUFFIXES)}."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Print a tensor or a range of it, or write it to a file."""
    address, (text,) = options.take_address(address, [] if wanted is None else [wanted], "NAME")
    output = output and local_path(output)
    if output is not None and output.suffix.lower() not in _SUFFIXES:
        raise SettingError(f"Cannot tell a format from {output}. End it in {', '.join(_SUFFIXES)}.")
    with connection.source(address) as (source, catalog), progress_bar("Reading") as progress:
        name, view = select(catalog, text)
        catalog.await_whole([view], source.begin(), wait=False)
        from spaces_client.readable import Meter, batch_of

        try:
            batch = batch_of([view])
        except (RuntimeError, MemoryError):
            raise LimitError(f"{text!r} does not fit in memory. Get a range of it.") from None
        outcome = source.fill(batch, source.begin(), meter=Meter(progress), once=True)
        tensor = batch.tensors[0]
        value = source.decode(name, tensor) if view.dtype == VALUE else None
    version = outcome.version if catalog.has_versions else None
    facts: dict[str, Any] = {"name": name, "version": version}
    if view.dtype == VALUE:
        if output is not None:
            raise DtypeError(f"{name!r} is a plain value, not a tensor. Print it whole.")
        check_nesting(value, repr(name))
        if as_json:
            print_json(facts | {"value": jsonable(value)})
        else:
            say(*repr(value).split("\n"))
        return
    facts |= {"shape": list(tensor.shape), "dtype": view.dtype}
    heading = printable(f"{text}  {facts['dtype']} {facts['shape']}")
    heading += "" if version is None else f", version {version}"
    if output is not None:
        _write(output, name, tensor)
    if as_json and output is not None:
        print_json(facts | {"file": str(output)})
    elif as_json:
        print_json(facts | {"values": jsonable(_numbers(tensor).tolist())})
    elif output is not None:
        say(f"{heading}: wrote {size(tensor.nbytes)} to {output}")
    else:
        say(Text(heading, "dim"), *str(_numbers(tensor).numpy()).split("\n"))


def _numbers(tensor: torch.Tensor) -> torch.Tensor:
    """The same values in a dtype that NumPy has. Packed ones are shown as their bytes."""
    import torch

    if tensor.dtype == torch.complex32:
        return tensor.to(torch.complex64)
    if str(tensor.dtype).endswith("_x2"):
        return tensor.view(torch.uint8)
    narrow = tensor.is_floating_point() and tensor.dtype != torch.float16 and tensor.itemsize < 4
    return tensor.float() if narrow else tensor


def _write(path: Path, name: str, tensor: torch.Tensor) -> None:
    import numpy as np
    import torch
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    suffix = path.suffix.lower()
    try:
        with replacing(path) as partial, partial.open("wb") as file:
            if suffix == ".npy":
                np.save(file, tensor.numpy())
            elif suffix == ".pt":
                torch.save(tensor, file)
            else:
                save_file({name: tensor}, partial, {"format": "pt"})
    except (TypeError, KeyError, ValueError):
        raise DtypeError(f"A {suffix} file cannot hold {tensor.dtype}. Write a .pt file.") from None
    except (OSError, RuntimeError, SafetensorError) as error:
        raise SpacesError(f"Cannot write {path}: {getattr(error, 'strerror', error)}.") from None
